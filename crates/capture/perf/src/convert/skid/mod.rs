//! Finds the callers of a precise sample, whose stack was taken too late.
//!
//! PEBS and IBS name an instruction, and the interrupt comes some way further on, perhaps after calls
//! and returns. The call chain and the contents of the stack are always the interrupt's. So are the
//! registers, apart from the instruction pointer, except that PEBS from Ice Lake on gives those just
//! after the sampled instruction, on kernels that pass them on. A sample does not say which it has.
//!
//! So each stack is checked against the code, and callers are kept only where the code bears them
//! out. What no sample shows is taken in the way that needs the least skid: an interrupt further on
//! in the sampled function is in the same call of it, even if the function is recursive.

mod code;
mod function;
mod rewind;
mod search;

use code::Code;
use coreglass_model::event::Cut;
use coreglass_symbols::kernel::KernelSymbols;
use search::Search;

use super::Converter;
use super::jit::Surroundings;
use super::samples::Stack;
use super::tasks::{Region, TaskId};
use crate::record::{RawSample, Skid};

/// How many frames from the interrupt the sampled function is looked for, and how many are checked.
const MAX_DEPTH: usize = 6;

/// What is read only once a precise sample needs it.
#[derive(Default)]
pub struct Caches {
    functions: code::Functions,
    kernel: Option<KernelSymbols>,
}

impl Converter {
    /// The kernel's own callers of a sample there, innermost first; `None` if they are not known.
    pub(super) fn kernel_callers(&mut self, raw: &RawSample) -> Option<Vec<u64>> {
        let calls = (0..).zip(&raw.kernel_chain).map(|(depth, at)| at.wrapping_sub(depth.min(1)));
        let frames = Vec::from_iter(calls);
        // Another kernel's frames get no names, so there is no wrong one to show.
        if raw.skid == Skid::None || frames.is_empty() || !self.modules.names_kernel(&self.context)
        {
            return Some(frames.into_iter().skip(1).collect());
        }
        let load = || KernelSymbols::load(&self.context.procfs).unwrap_or_default();
        let symbols = self.skid.kernel.get_or_insert_with(load);
        callers_by_owner(raw.address, &frames, |at| symbols.find(at).map(|symbol| symbol.start))
    }

    /// The stack of a precise sample in user mode.
    pub(super) fn precise_stack(&mut self, time_ns: u64, task: TaskId, raw: &RawSample) -> Stack {
        let Self { context, output, .. } = self;
        let process = self.tasks.processes.entry(task.pid).or_default();
        if let Some(Region::Generated) = process.regions.get(raw.address) {
            let root = process.root.clone();
            let surroundings = Surroundings { context, root: &root };
            process.jit(context, task).catch_up(&surroundings, output, time_ns);
        }
        let code = Code { process, functions: &mut self.skid.functions };
        let found = Search { raw, code, unwinder: &mut self.unwinder }.callers();
        let Stack { frames, cut } = found.unwrap_or(Stack { frames: Vec::new(), cut: Cut::Skid });
        Stack { frames: [vec![raw.address], frames].concat(), cut }
    }
}

/// For code that cannot be read: the frames beyond the first that has the same owner as `sampled`.
fn callers_by_owner<T: PartialEq>(
    sampled: u64,
    later: &[u64],
    owner: impl Fn(u64) -> T,
) -> Option<Vec<u64>> {
    let wanted = owner(sampled);
    let depth = later.iter().take(MAX_DEPTH).position(|&at| owner(at) == wanted)?;
    Some(later[depth + 1..].to_vec())
}
