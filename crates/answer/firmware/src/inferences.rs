//! What one pass over a guest's steps learns for the next.

use std::hash::Hash;

use foldhash::{HashMap, HashSet};

/// Things that turn out to be so. Learning one that was denied before makes the pass stale.
#[derive(Clone)]
pub struct Known<T> {
    all: HashSet<T>,
    denied: HashSet<T>,
    is_stale: bool,
}

impl<T> Default for Known<T> {
    fn default() -> Self {
        Self { all: HashSet::default(), denied: HashSet::default(), is_stale: false }
    }
}

impl<T: Copy + Eq + Hash> Known<T> {
    pub fn has(&mut self, thing: T) -> bool {
        self.all.contains(&thing) || {
            self.denied.insert(thing);
            false
        }
    }

    /// Unlike [`Self::has`], it denies nothing.
    pub fn is_learnt(&self, thing: T) -> bool {
        self.all.contains(&thing)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn learn(&mut self, thing: T) {
        self.is_stale |= self.all.insert(thing) && self.denied.contains(&thing);
    }

    /// For a thing that every pass must know from its start.
    pub fn learn_too_late(&mut self, thing: T) {
        self.is_stale |= self.all.insert(thing);
    }

    fn take_staleness(&mut self) -> bool {
        self.denied.clear();
        std::mem::take(&mut self.is_stale)
    }
}

/// A handler that comes at a fixed rate, by which the length of a sleep can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tick {
    pub entry: u64,
    pub period_ps: u64,
}

/// How many ticks a kernel has counted for each sleep, by its number, and for one period of the [`Tick`].
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Counts {
    pub by_sleep: HashMap<u64, u64>,
    pub usual: u64,
}

/// A *path* is a digest of the functions that handlers called between two runs of tasks.
#[derive(Clone, Default)]
pub struct Inferences {
    /// Addresses at which handlers start.
    pub handlers: Known<u64>,
    /// The end of a block that jumps or calls by a pointer, and somewhere that it goes.
    pub edges: Known<(u64, u64)>,
    /// Paths that have led back to the same task, and to another.
    pub stays: Known<u64>,
    pub switches: Known<u64>,
    /// Paths of traps whose own instruction the trace leaves out.
    pub requested: Known<u64>,
    /// Where the functions start that [are schedulers](crate::context::Identity::is_scheduler).
    pub schedulers: Known<u64>,
    /// The blocks in which boot code has moved to the stack of the kernel's first task, to go on as that.
    pub adoptions: Known<u64>,
    /// Handlers have been switched away from, as they are where each task has a stack in the kernel. They then
    /// always return to what they interrupted.
    pub has_kernel_stacks: bool,
    /// The context that was taken each time that several fitted.
    pub choices: Vec<u32>,
    pub tick: Option<Tick>,
    pub counts: Counts,
    /// One of the last three has been corrected.
    pub is_revised: bool,
    /// It has only now learnt of kernel stacks.
    pub is_void: bool,
}

impl Inferences {
    /// Whether the pass that has just ended would go differently if it ran again.
    pub fn take_staleness(&mut self) -> bool {
        // What else was learnt without knowing of these may be wrong.
        if self.schedulers.take_staleness()
            | self.adoptions.take_staleness()
            | std::mem::take(&mut self.is_void)
        {
            let Self { schedulers, adoptions, has_kernel_stacks, tick, .. } = std::mem::take(self);
            *self = Self { schedulers, adoptions, has_kernel_stacks, tick, ..Self::default() };
            return true;
        }
        let reshaped = self.handlers.take_staleness() | self.edges.take_staleness();
        let reweighed = self.stays.take_staleness() | self.switches.take_staleness();
        if reshaped || reweighed {
            self.choices.clear();
        }
        reshaped
            | reweighed
            | self.requested.take_staleness()
            | std::mem::take(&mut self.is_revised)
    }
}
