//! Every instruction that threads ran, for any architecture and from any source.
//!
//! Flow is far too large to pass as events, so a decoder drives a [`Visitor`], or hands over
//! counts in one batch.

use std::any::Any;
use std::io;
use std::ops::Range;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::event::Arch;

/// Instructions that ran one after another, with a transfer of control only at the end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The module that holds it.
    pub module: u32,
    /// Its address in that module.
    pub address: u64,
    /// Its instruction set.
    pub arch: Arch,
    /// Its instructions. There are none if the thread was interrupted on arriving.
    pub code: Box<[u8]>,
    /// How many they are.
    pub instructions: u32,
    /// How control leaves it.
    pub exit: Exit,
}

impl Block {
    /// The address that follows it.
    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.code.len() as u64)
    }

    /// An address inside its last instruction, or its own if it has none.
    pub fn last_byte(&self) -> u64 {
        self.address.wrapping_add(self.code.len().saturating_sub(1) as u64)
    }
}

/// How control leaves a [`Block`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Exit {
    /// Straight on, or by a jump whose target is in the instruction.
    Direct,
    /// By a jump to a computed address.
    Computed,
    /// By a call.
    Call,
    /// By a return.
    Return,
    /// Into the kernel, by a system call or an interrupt, usually to come back to its end.
    Kernel,
}

/// Why some of a thread's flow is unknown.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    prost::Enumeration,
    Serialize,
    Deserialize,
)]
#[repr(i32)]
pub enum Gap {
    /// The thread ran with tracing off.
    Untraced = 0,
    /// A stretch of the trace is not in the recording.
    Missing = 1,
    /// The trace is malformed, or does not fit the code.
    Damaged = 2,
    /// The code that ran is not in the recording.
    NoCode = 3,
    /// Packets came faster than they could be stored.
    Overflow = 4,
}

impl Gap {
    /// Each of them, in the order of their numbers.
    pub const ALL: [Self; 5] =
        [Self::Untraced, Self::Missing, Self::Damaged, Self::NoCode, Self::Overflow];

    /// The cause in a few words.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Untraced => "ran untraced",
            Self::Missing => "part of the trace is missing",
            Self::Damaged => "the trace is damaged",
            Self::NoCode => "code is missing from the recording",
            Self::Overflow => "the CPU's buffer overflowed, or tracing was off",
        }
    }
}

/// A reading of a thread's two clocks, or the difference between two readings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    /// Instructions that it has run.
    pub instructions: u64,
    /// The time.
    pub time_ns: u64,
}

impl Moment {
    /// What has passed since an earlier one.
    pub fn since(self, earlier: Self) -> Self {
        let instructions = self.instructions.saturating_sub(earlier.instructions);
        Self { instructions, time_ns: self.time_ns.saturating_sub(earlier.time_ns) }
    }

    /// The moment at which `span` more has passed.
    pub fn after(self, span: Self) -> Self {
        let instructions = self.instructions.saturating_add(span.instructions);
        Self { instructions, time_ns: self.time_ns.saturating_add(span.time_ns) }
    }
}

/// A part of one thread's flow.
#[derive(Clone, Copy, Debug)]
pub struct Stretch<'a> {
    /// The thread.
    pub thread: u32,
    /// Its place among the thread's stretches, where they are numbered.
    pub sequence: u64,
    /// When it starts and ends.
    pub time_ns: [u64; 2],
    /// From its start to its end, counting its own instructions; empty unless the visitor wants time.
    pub moments: &'a [Moment],
    /// The rounds of each `rep` instruction that runs in it, in order, if the visitor wants those.
    pub rounds: &'a [u64],
}

/// Follows flow block by block. Each thread's stretches come in order, mixed with others'.
pub trait Visitor {
    /// Whether a stretch that starts and ends so needs its moments, which doubles the cost of decoding.
    fn wants_time(&self, time_ns: [u64; 2]) -> bool;
    /// Whether stretches need their rounds.
    fn wants_rounds(&self) -> bool {
        false
    }
    /// Introduces a block before it first runs. Ids count up from 0.
    fn define(&mut self, block: &Block);
    /// What follows belongs to this stretch.
    fn stretch(&mut self, stretch: Stretch);
    /// A block ran.
    fn run(&mut self, block: u32);
    /// Introduces one or more blocks that often run one after another, and gives an id for that path.
    fn define_path(&mut self, blocks: &[u32]) -> u32;
    /// The blocks of a path ran.
    fn run_path(&mut self, path: u32);
    /// Something ran that is unknown.
    fn gap(&mut self, gap: Gap);
    /// The last block was left in another way than its last instruction suggests.
    fn amend(&mut self, _exit: Exit) {}
    /// All of the thread's calls have returned, as those of a handler have at its end.
    fn return_all(&mut self) {}
    /// The thread is a CPU, and from now on works on this stack.
    fn change_stack(&mut self, _stack: u32) {}
}

/// How often a block ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Runs {
    /// In all.
    pub times: u64,
    /// How many of them ended by taking its direct branch or jump. A guest counts only those that lead to the
    /// start of their own function.
    pub taken: u64,
}

impl std::ops::AddAssign for Runs {
    fn add_assign(&mut self, other: Self) {
        self.times = self.times.saturating_add(other.times);
        self.taken = self.taken.saturating_add(other.taken);
    }
}

/// Flow, added up.
#[derive(Debug, Default)]
pub struct Tallies {
    /// Every block that ran, in any thread.
    pub runs: HashMap<Block, Runs>,
    /// By thread, the sum of the weights of the blocks that it ran.
    pub threads: HashMap<u32, u64>,
    /// How many gaps there were of each kind.
    pub gaps: HashMap<Gap, u64>,
}

impl Tallies {
    /// Adds to a thread's sum.
    pub fn add_weight(&mut self, thread: u32, weight: u64) {
        let sum = self.threads.entry(thread).or_default();
        *sum = sum.saturating_add(weight);
    }

    /// Adds those of another part of the flow.
    pub fn merge(&mut self, other: Self) {
        other
            .runs
            .into_iter()
            .for_each(|(block, runs)| *self.runs.entry(block).or_default() += runs);
        other.threads.into_iter().for_each(|(thread, weight)| self.add_weight(thread, weight));
        other.gaps.into_iter().for_each(|(gap, count)| *self.gaps.entry(gap).or_default() += count);
    }
}

/// Says what one run of a block adds to its thread's sum.
pub type Weigh<'a> = &'a (dyn Fn(&Block) -> u32 + Sync);

/// What a [`Digester`] makes of one part. Its type is known only to that and to whoever joins them.
pub type Digest = Box<dyn Any + Send>;

/// A visitor that is shown only some parts of the flow, and makes a digest of each.
pub trait Digester: Visitor {
    /// The part is over.
    fn digest(&mut self) -> Digest;
}

/// What each worker of a parallel replay does. It makes a visitor, passes that to the function that
/// it is given, which shows it the worker's share of the flow, and then keeps what it has found.
pub type Visit<'a> = &'a (dyn Fn(&mut dyn FnMut(&mut dyn Visitor)) + Sync);
/// The same with a digester.
pub type Digesting<'a> = &'a (dyn Fn(&mut dyn FnMut(&mut dyn Digester)) + Sync);

/// The rounds of `rep` instructions, by module and address.
pub type RoundsByPlace = HashMap<(u32, u64), u64>;

/// Says whether a thread's flow is wanted.
pub type Wanted<'a> = &'a dyn Fn(u32) -> bool;

/// Some stretches of each thread, by their [`Stretch::sequence`].
pub type Sequences = HashMap<u32, Vec<Range<u64>>>;

/// A recording's flow, which can be gone through any number of times.
pub trait Flow {
    /// Counts the blocks, which is far quicker than visiting them.
    fn tally(&mut self, wanted: Wanted, weigh: Weigh) -> io::Result<Tallies>;
    /// The rounds of `rep` instructions, where the trace counts those.
    fn rounds(&mut self, _wanted: Wanted) -> io::Result<RoundsByPlace> {
        Ok(HashMap::default())
    }
    /// From now on replays have only these stretches, or with `None` all again. It is asked only of
    /// flow whose stretches are numbered.
    fn narrow(&mut self, _stretches: Option<Sequences>) {}
    /// Shows the threads to one visitor.
    fn replay(&mut self, wanted: Wanted, visitor: &mut dyn Visitor) -> io::Result<()>;
    /// Shares the threads out among workers.
    fn replay_in_parallel(&mut self, wanted: Wanted, work: Visit) -> io::Result<()> {
        let mut outcome = Ok(());
        work(&mut |visitor| outcome = self.replay(wanted, visitor));
        outcome
    }
    /// Cuts the flow into parts, and shares those out. `join` gets the digests in order, each with
    /// the number of its worker.
    fn replay_in_parts(
        &mut self,
        wanted: Wanted,
        work: Digesting,
        join: &mut dyn FnMut(usize, Digest),
    ) -> io::Result<()>;
}
