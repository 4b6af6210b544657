//! What is particular to the runtimes of languages, each in a module of its own.
//!
//! A runtime hides the user's code from a native profiler in two ways. It keeps frames off the native
//! stack, as CPython does, or it generates code that has neither names nor unwind rules, as the JVM
//! does. A [`Reader`] undoes both by reading the runtime's own structures, and changes nothing in the
//! target. Those structures may be damaged or half written, so every length, count and chain that is
//! read has a bound of ours.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod hotspot;
mod memory;
pub mod node;
mod python;

use std::sync::Arc;

use coreglass_model::caveat::RuntimeFault;
use coreglass_model::event::Toolchain;
use coreglass_symbols::elf::Binary;
use coreglass_symbols::jit::JitFunction;
use coreglass_symbols::unwind::{FrameLayout, Visit};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// A runtime, with the addresses at which reading it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtime {
    kind: Kind,
    /// What loading has added to those addresses.
    bias: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Python(python::Build),
    HotSpot(hotspot::Build),
}

impl Runtime {
    /// The one that a binary is, or else its language and why it cannot be read.
    pub fn find(binary: &Binary) -> Option<Result<Self, (Toolchain, RuntimeFault)>> {
        let kind = match python::Build::find(binary) {
            Some(found) => found.map(Kind::Python).map_err(|fault| (Toolchain::Python, fault)),
            None => Ok(Kind::HotSpot(hotspot::Build::find(binary)?)),
        };
        Some(kind.map(|kind| Self { kind, bias: 0 }))
    }

    /// Whether a file of this name is likely to be one that [`Self::keeps_calls_apart`].
    pub fn is_likely_interpreter(file_name: &str) -> bool {
        file_name.trim_start_matches("lib").starts_with("python")
    }

    /// The same in a process, where loading has added `bias` to the binary's addresses.
    pub fn loaded(self, bias: u64) -> Self {
        Self { bias, ..self }
    }

    /// Its language.
    pub fn language(&self) -> Toolchain {
        match self.kind {
            Kind::Python(_) => Toolchain::Python,
            Kind::HotSpot(_) => Toolchain::Java,
        }
    }

    /// Whether its calls are off the stack, and so must be read while the thread stands still.
    pub fn keeps_calls_apart(&self) -> bool {
        matches!(self.kind, Kind::Python(_))
    }

    /// Whether this address is in the native function that runs such calls.
    pub fn evaluates(&self, address: u64) -> bool {
        matches!(self.kind, Kind::Python(build) if build.evaluates(address.wrapping_sub(self.bias)))
    }

    /// A reader for one process, which remembers what it has learnt.
    pub fn reader(&self) -> Box<dyn Reader> {
        match self.kind {
            Kind::Python(build) => Box::new(python::Interpreter::new(build, self.bias)),
            Kind::HotSpot(build) => Box::new(hotspot::Machine::new(build, self.bias)),
        }
    }
}

/// Reads the runtime of one process, through any of its threads.
pub trait Reader: Send {
    /// The calls that a thread keeps off its stack. It must stand still, at this stack pointer.
    fn calls(&mut self, _tid: u32, _stack_pointer: u64) -> Calls {
        Ok(Vec::new())
    }

    /// What is known of a frame of generated code, from the recent past.
    fn generated(&mut self, tid: u32, frame: &Visit) -> Result<Generated, RuntimeFault>;
}

/// A thread's calls, innermost first.
pub type Calls = Result<Vec<Evaluation>, RuntimeFault>;

/// The calls that one native frame of an interpreter runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evaluation {
    /// An address inside that frame. There is none where too many calls came before it.
    pub anchor: Option<u64>,
    /// Innermost first, each with the line that it is at.
    pub calls: Vec<(Arc<Function>, u32)>,
}

/// A function that an interpreter runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    /// Its name, with the class and the functions around it if the runtime keeps those.
    pub name: String,
    /// Its file, as the runtime has it.
    pub file: String,
    /// The lowest and the highest of its lines.
    pub lines: [u32; 2],
}

/// A frame of generated code.
#[derive(Default)]
pub struct Generated {
    /// The code that it is in.
    pub code: Option<Arc<JitFunction>>,
    /// The function that this code is interpreting. Its address is that of the runtime's record of it.
    pub interpreted: Option<Arc<JitFunction>>,
    /// Where its caller's frame is.
    pub layout: Option<FrameLayout>,
}

/// The readers of all the processes that one thread of ours looks at.
#[derive(Default)]
pub struct Readers(HashMap<u32, (Runtime, Box<dyn Reader>)>);

impl Readers {
    /// [`Reader::calls`], in the process `pid`.
    pub fn calls(&mut self, runtime: Runtime, pid: u32, tid: u32, stack_pointer: u64) -> Calls {
        // Nothing tells it when a process ends.
        const MOST: usize = 64;
        if self.0.get(&pid).is_some_and(|(known, _)| *known != runtime) || self.0.len() > MOST {
            self.0.clear();
        }
        let (_, reader) = self.0.entry(pid).or_insert_with(|| (runtime, runtime.reader()));
        reader.calls(tid, stack_pointer)
    }
}
