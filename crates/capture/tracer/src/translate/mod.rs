//! Turns original code into *fragments*: copies that also log, or count, the way that they went.
//!
//! A fragment has one entry and follows one path. Code that turns out to be hot is translated again
//! along its usual path: through jumps, calls and returns, round short loops, and through computed branches
//! that mostly go one way. Nothing is logged while a thread stays on that path. Each way out knows the whole
//! path so far, and so logs just one [token](crate::tokens).
//!
//! R11, which compilers use least, holds the log's position, and its own value is in a slot. It is handed
//! back only to an instruction that needs it, and so are RAX and RCX after a computed branch. Added code
//! never touches the stack. It changes the flags only if it has saved them, or if the next instruction will
//! replace them. Every address in a fragment has a [`Point`] that leads back to the original registers.

mod assembler;
mod emit;
pub mod gate;
pub mod gather;
mod guard;
mod handlers;
mod landing;
mod operands;
mod plan;
mod point;
mod script;
pub mod sequences;
mod template;

use coreglass_memory::caches::Geometry;
use coreglass_pt::packet::{Address, Outcomes, Packet};
pub use emit::{Counted, Emitted, Setting, TARGETS, emit};
pub use handlers::{Interruption, enter_handler};
use iced_x86::{Code, Instruction};
pub use landing::{Landing, emit_landing};
pub use plan::{Plan, Question, Source, Tier, Untranslatable, build_tables, plan};
pub use point::{Held, Passed, Point, restore};
pub use script::{
    Addressing, Allocator, Comparison, Deed, Header, Line, Operand, Role, Script, Test, Value,
    call_words,
};
pub use template::{Site, Template, Templates};

/// What fragments do besides running the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// They log packets.
    Flow,
    /// They also take the time at each call and return.
    TimedFlow,
    /// They count how often each way out was taken.
    Counts,
    /// They log what is needed to count, and to run every load and store through such caches.
    Memory(Geometry),
    /// They log their way, their stores and the times of their atomic instructions, for a debugger.
    Stores,
}

impl Mode {
    /// Whether a path may go on through a computed branch. Times and allocations need a record of their own at each return.
    pub fn follows_computed(self) -> bool {
        matches!(self, Self::Flow | Self::Counts | Self::Stores)
    }
}

pub fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}

fn repeats(instruction: &Instruction) -> bool {
    (instruction.has_rep_prefix() || instruction.has_repne_prefix())
        && instruction.is_string_instruction()
}

/// What ends a repeated comparison before its count does.
///
/// One that runs out instead has one more round, which finds that none is left. So it always has as many as Valgrind runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Different,
    Equal,
}

impl Until {
    fn of(instruction: &Instruction) -> Option<Self> {
        let until = if instruction.has_repne_prefix() { Self::Equal } else { Self::Different };
        (repeats(instruction) && instruction.rflags_written() != 0).then_some(until)
    }

    /// Its number in `jcc` and `setcc`.
    fn condition(self) -> u8 {
        if self == Self::Equal { 4 } else { 5 }
    }

    /// Whether these flags say so. They say nothing after no round at all.
    pub fn is_met(self, flags: u64) -> bool {
        (flags & 0x40 != 0) == (self == Self::Equal)
    }

    /// Whether one that has finished after so many `rounds` has run out, given what [`Self::is_met`] says then.
    pub fn has_run_out(rounds: u64, is_met: bool) -> bool {
        rounds == 0 || !is_met
    }
}

pub fn is_return(instruction: &Instruction) -> bool {
    matches!(instruction.code(), Code::Retnq | Code::Retnq_imm16)
}

/// One original instruction on a fragment's path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub address: u64,
    pub length: u8,
    pub kind: StepKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    Plain,
    /// A string instruction with `rep`, which counts in ECX if it is narrow.
    Repeat {
        is_narrow: bool,
        until: Option<Until>,
    },
    /// A direct jump or call.
    Jump,
    /// One that closes a loop with no packet in it, whose rounds could not otherwise be counted.
    Spin {
        /// In bytes, so that a step is no larger than two words.
        distance: [u8; 4],
    },
    Branch {
        taken: bool,
    },
    /// Unless it is the last step, the path goes on only if it leads to the next.
    Computed,
    SystemCall,
}

impl Step {
    /// Whether it is a branch that can go more than one way.
    pub fn has_packet(&self) -> bool {
        matches!(self.kind, StepKind::Branch { .. } | StepKind::Computed)
    }

    pub fn end(&self) -> u64 {
        self.address + u64::from(self.length)
    }
}

/// The part of a fragment's path that a thread went along.
#[derive(Clone, Copy)]
pub struct Path<'a> {
    pub steps: &'a [Step],
    /// The last step is a branch that went the other way.
    pub turned: bool,
}

impl Path<'_> {
    /// Each step, with the way that it really went.
    pub fn iter(self) -> impl Iterator<Item = Step> {
        self.steps.iter().enumerate().map(move |(index, &step)| match step.kind {
            StepKind::Branch { taken } if self.turned && index + 1 == self.steps.len() => {
                Step { kind: StepKind::Branch { taken: !taken }, ..step }
            }
            _ => step,
        })
    }

    /// Appends its packets. A computed branch at its end gets one only with a `target`, and a system call never.
    pub fn write_packets(self, target: Option<u64>, out: &mut Vec<u8>) {
        let mut outcomes = Outcomes::NONE;
        for (index, step) in self.steps.iter().enumerate() {
            let next = self.steps.get(index + 1).map(|next| next.address);
            match (step.kind, next.or(target)) {
                (StepKind::Branch { taken }, _) => {
                    outcomes = outcomes.then(taken != (self.turned && next.is_none()))
                }
                (StepKind::Computed, Some(target)) => {
                    Packet::Tnt(std::mem::replace(&mut outcomes, Outcomes::NONE)).write(out);
                    Packet::Tip(Address::whole(target)).write(out);
                }
                _ => {}
            }
        }
        Packet::Tnt(outcomes).write(out);
        if let Some(&Step { address, kind: StepKind::Spin { distance }, .. }) = self.steps.last() {
            // An interrupt brings a decoder up to the jump, and a pause in tracing takes it over.
            let here = Address::whole(address);
            let there =
                Address::whole(address.wrapping_add_signed(i32::from_le_bytes(distance).into()));
            for packet in [
                Packet::Fup(here),
                Packet::Tip(here),
                Packet::Disable(there),
                Packet::Enable(there),
            ] {
                packet.write(out);
            }
        }
    }
}
