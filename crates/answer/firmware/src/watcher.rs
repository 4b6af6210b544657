//! What a pass over a guest's steps tells, once it has been worked out which context ran each.

use std::ops::Range;

use coreglass_model::flow::{Exit, Gap};
use coreglass_model::steps::TaskChange;

use super::blocks::Blocks;

/// Where and when something happens.
#[derive(Clone, Copy, Default)]
pub struct Now {
    pub cpu: u32,
    pub context: u32,
    pub time_ps: u64,
    /// Those that the CPU has run.
    pub instructions: u64,
    /// The context only waits for something to do.
    pub is_idle: bool,
}

/// The handlers that run between two runs of tasks.
#[derive(Clone, Copy)]
pub struct Episode {
    pub start_ps: u64,
    /// The task asked for it, as it does in order to block.
    pub is_requested: bool,
}

/// One activation of a handler, which is over.
pub struct Handled {
    pub entered_ps: u64,
    /// How much of the time since then it has been idle.
    pub idle_ps: u64,
    pub is_requested: bool,
    /// A block of the function that it called by a pointer, or else of the first that it called.
    pub callee: u32,
}

/// Blocks that often run one after another in one context.
#[derive(Default)]
pub struct Sequence {
    pub blocks: Vec<u32>,
    pub instructions: u64,
    /// Each notable step: the instructions before it, and the two blocks.
    pub notable: Vec<(u32, [u32; 2])>,
}

impl Sequence {
    pub fn push(&mut self, blocks: &Blocks, before: u32, block: u32) {
        if blocks.is_notable_step(before, block) {
            self.notable.push((self.instructions as u32, [before, block]));
        }
        self.blocks.push(block);
        self.instructions += u64::from(blocks.briefs[block as usize].instructions);
    }
}

/// Each method concerns the context that `Now` names.
pub trait Watcher {
    /// It starts a block, having last run the block `before`.
    fn run(&mut self, _blocks: &Blocks, _now: Now, _before: u32, _block: u32) {}
    /// It runs a sequence, which has this number throughout the pass. A watcher that has `run` needs this.
    fn run_sequence(&mut self, _blocks: &Blocks, _now: Now, _sequence: &Sequence, _number: u32) {}
    /// See [`coreglass_model::flow::Visitor::amend`].
    fn amend(&mut self, _now: Now, _exit: Exit) {}
    /// All its calls are over, and it starts afresh.
    fn restarted(&mut self, _blocks: &Blocks, _now: Now) {}
    /// Its stack is lost.
    fn gap(&mut self, _now: Now, _gap: Gap) {}
    /// What comes next is of another context or CPU, or after a sleep.
    fn pause(&mut self, _blocks: &Blocks, _now: Now) {}
    /// It has had a CPU for this time. Nobody has one that sleeps.
    fn occupied(&mut self, _cpu: u32, _context: u32, _time_ps: Range<u64>) {}
    /// It is a task, and gets the CPU after the task `before`, which may be itself.
    fn scheduled(&mut self, _now: Now, _before: u32, _episode: Option<Episode>) {}
    /// It is the task that has this id in the kernel. This comes before [`Self::scheduled`].
    fn bound(&mut self, _now: Now, _task: u32) {}
    /// It has the kernel change a task. If it is a handler, `cause_ps` is when it began.
    fn task_changed(&mut self, _now: Now, _task: u32, _change: TaskChange, _cause_ps: u64) {}
    /// It has the kernel bring an object to a level.
    fn level(&mut self, _now: Now, _object: u32, _level: u64) {}
    /// It enters the function at `start`, which releases some task. `cause_ps` is as above.
    fn released(&mut self, _now: Now, _start: u64, _cause_ps: u64) {}
    /// It is a task, and gives up its CPU by its own code. `place` is a digest of its stack.
    fn yielded(&mut self, _now: Now, _place: u64) {}
    /// It leaves its CPU by a switch of stacks, though it may be a handler.
    fn switched_out(&mut self, _now: Now) {}
    /// Its CPU has slept for a time that nothing tells.
    fn lost_time(&mut self) {}
    /// It has begun or ceased to be idle.
    fn idled(&mut self, _now: Now) {}
    /// It is a handler, and has returned.
    fn handled(&mut self, _now: Now, _handled: Handled) {}
    /// It is a task, and a handler is about to start.
    fn interrupted(&mut self, _now: Now, _is_cortex_m: bool) {}
    /// An instruction of `block` loads or stores.
    fn access(&mut self, _blocks: &Blocks, _now: Now, _access: Access, _pointer: Pointer) {}
    /// Its stack pointer has this value.
    fn stack(&mut self, _now: Now, _address: u64) {}
}

/// For a pass that only learns.
impl Watcher for () {}

/// What is known of the stack pointer at an access.
#[derive(Clone, Copy)]
pub struct Pointer {
    /// It is false in the midst of a switch.
    pub is_own: bool,
    /// For a handler, whether it is still the pointer that the CPU had on leaving the task.
    pub is_as_entered: Option<bool>,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub block: u32,
    pub instruction: u32,
    pub stores: bool,
    pub address: u64,
}
