//! Decides when the trigger function has been reached, and which of its calls have been slow.

use std::ops::Range;

use coreglass_linux::procfs::SchedulerTimes;
use coreglass_model::event::{Packets, SlowCall};
use foldhash::{HashMap, HashSet};

use crate::calls::{Peek, word};

/// When to stop tracing.
#[derive(Clone, Debug)]
pub struct Trigger {
    /// The function, by its name in reports.
    pub function: String,
    /// Only when a call of it returns after at least this long.
    pub slower_than_ns: Option<u64>,
    /// Never, but keep this many of the slowest of those calls.
    pub count: Option<usize>,
}

/// A thread's clocks at one moment.
#[derive(Clone, Copy)]
pub struct Reading {
    /// The time of the recording.
    pub time_ns: u64,
    /// The time-stamp counter, less all the time that the thread has waited for us.
    pub ticks: u64,
    /// That time, and how much of it the thread was ready to run.
    pub own_ticks: [u64; 2],
}

/// A place in a stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// The goroutine whose stack it is, or 0.
    goroutine: u64,
    /// Its address. Go moves a stack to make it larger, so there this counts from the stack's top.
    position: u64,
}

impl Place {
    /// Go keeps the running goroutine in R14, and that starts with the bounds of its stack.
    pub fn of([stack, r14]: [u64; 2], peek: Peek) -> Self {
        let bound = |offset| word(peek, r14.wrapping_add(offset));
        match bound(0).filter(|&low| low > 0 && low <= stack).and_then(|_| bound(8)) {
            Some(high) if stack < high => {
                Self { goroutine: r14, position: stack.wrapping_sub(high) }
            }
            _ => Self { goroutine: 0, position: stack },
        }
    }

    /// Where the stack pointer is after a return from here.
    pub fn returned(self) -> Self {
        Self { position: self.position.wrapping_add(8), ..self }
    }
}

/// A call of the function that has not returned.
pub struct OpenCall {
    pub returns_to: u64,
    /// The stack pointer once it has.
    pub stack: Place,
    pub start: Reading,
    pub scheduler: Option<SchedulerTimes>,
    /// Its first stretch.
    pub sequence: u64,
    /// How long its goroutine has waited for us, on whichever thread.
    pub waited_ticks: u64,
    /// Its goroutine has gone on to another thread.
    pub has_moved: bool,
}

impl OpenCall {
    /// Its event, were it to return now. `span_ns` turns ticks into time.
    pub fn measure(
        &self,
        end: Reading,
        scheduler: Option<SchedulerTimes>,
        span_ns: impl Fn(u64) -> u64,
    ) -> SlowCall {
        let start_ns = self.start.time_ns;
        if self.has_moved {
            // The two readings are of different threads' clocks, and only the counter is common to them.
            let [start, end] = [self.start, end].map(|at| at.ticks + at.own_ticks[0]);
            let duration_ns = span_ns(end.saturating_sub(start + self.waited_ticks));
            let own_ns = span_ns(self.waited_ticks);
            return SlowCall { start_ns, duration_ns, own_ns, ..SlowCall::default() };
        }
        let duration_ns = span_ns(end.ticks.saturating_sub(self.start.ticks));
        let [own_ns, own_queued_ns] =
            [0, 1].map(|kind| span_ns(end.own_ticks[kind] - self.start.own_ticks[kind]));
        let split = self.scheduler.zip(scheduler).map(|(before, after)| {
            let running_ns = after.running_ns.saturating_sub(before.running_ns).min(duration_ns);
            let queued_ns = after.queued_ns.saturating_sub(before.queued_ns + own_queued_ns);
            (running_ns, queued_ns.min(duration_ns - running_ns))
        });
        let (running_ns, preempted_ns) = split.unzip();
        SlowCall { start_ns, duration_ns, own_ns, running_ns, preempted_ns, ..SlowCall::default() }
    }
}

/// The trigger's breakpoints in one process.
#[derive(Default)]
pub struct Watch {
    pub entries: HashSet<u64>,
    /// Where calls of the function have been made from.
    pub returns: HashSet<u64>,
    /// By thread, outermost first.
    open: HashMap<u32, Vec<OpenCall>>,
    /// By thread, its R14 when it last came to us, and how long it had waited for us before that.
    visits: HashMap<u32, (u64, u64)>,
}

impl Watch {
    pub fn covers(&self, address: u64) -> bool {
        self.entries.contains(&address) || self.returns.contains(&address)
    }

    pub fn forget(&mut self, tid: u32) {
        self.open.remove(&tid);
        self.visits.remove(&tid);
    }

    /// Whether any goroutine has called the function.
    pub fn has_goroutines(&self) -> bool {
        !self.visits.is_empty()
    }

    /// A thread has come to us with this R14. Its last wait counts for the goroutine that it ran then.
    pub fn note_visit(&mut self, tid: u32, r14: u64, own_ticks: u64) {
        let Some((goroutine, before)) = self.visits.insert(tid, (r14, own_ticks)) else { return };
        for call in
            self.open.values_mut().flatten().filter(|call| call.stack.goroutine == goroutine)
        {
            call.waited_ticks += own_ticks.saturating_sub(before);
        }
    }

    pub fn outermost(&self, tid: u32) -> Option<&OpenCall> {
        self.open.get(&tid)?.iter().find(|call| !call.has_moved)
    }

    /// Whether a thread that is at this place is within a call.
    pub fn is_within(&self, tid: u32, Place { goroutine, .. }: Place) -> bool {
        self.open
            .get(&tid)
            .is_some_and(|open| open.iter().any(|call| call.stack.goroutine == goroutine))
    }

    /// A thread is at `address`. Gives the call that has thereby returned, and drops those that were
    /// unwound: they are deeper than the thread now is, or their return address has been overwritten.
    pub fn close(&mut self, tid: u32, address: u64, stack: Place, peek: Peek) -> Option<OpenCall> {
        let is_over = |call: &mut OpenCall| {
            call.stack.goroutine == stack.goroutine && call.stack.position <= stack.position
        };
        if stack.goroutine != 0 {
            let is_its_own = |call: &mut OpenCall| call.stack.goroutine == stack.goroutine;
            let others = self.open.iter_mut().filter(|&(&other, _)| other != tid);
            let moved =
                others.flat_map(|(_, open)| Vec::from_iter(open.extract_if(.., is_its_own)));
            let moved = Vec::from_iter(moved.map(|call| OpenCall { has_moved: true, ..call }));
            self.open.entry(tid).or_default().extend(moved);
        }
        let open = self.open.get_mut(&tid)?;
        let mut over = Vec::from_iter(open.extract_if(.., is_over));
        let is_overwritten = |call: &mut OpenCall| {
            call.stack.goroutine == 0
                && word(peek, call.stack.position.wrapping_sub(8)) != Some(call.returns_to)
        };
        while open.pop_if(is_overwritten).is_some() {}
        over.extract_if(.., |call| (call.returns_to, call.stack) == (address, stack)).next()
    }

    /// Gives whether the call is from a new place.
    pub fn open(&mut self, tid: u32, call: OpenCall) -> bool {
        if call.stack.goroutine != 0 {
            self.visits.insert(tid, (call.stack.goroutine, call.start.own_ticks[0]));
        }
        let (open, returns_to) = (self.open.entry(tid).or_default(), call.returns_to);
        open.retain(|other| other.stack != call.stack);
        open.push(call);
        self.returns.insert(returns_to)
    }
}

/// The slowest calls so far, slowest first, each with its stretches.
#[derive(Default)]
pub struct Slowest(pub Vec<(SlowCall, Vec<Packets>)>);

impl Slowest {
    /// Keeps a call if it is among the `most` slowest.
    pub fn offer(
        &mut self,
        call: SlowCall,
        most: usize,
        stretches: impl FnOnce(Range<u64>) -> Vec<Packets>,
    ) {
        let rank = self.0.partition_point(|(other, _)| other.duration_ns >= call.duration_ns);
        if rank < most {
            // The one before shows who made the call.
            let stretches = stretches(call.first_stretch.saturating_sub(1)..call.end_stretch);
            self.0.insert(rank, (call, stretches));
            self.0.truncate(most);
        }
    }
}
