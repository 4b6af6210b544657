//! Finds which lock a sleeping thread waits for, and who holds it meanwhile.
//!
//! A look at a waiter also reads the lock. If that keeps its owner, the holder's stack is that of its own
//! sleep, or its nearest sample since the lock last changed hands. If not, the holder is taken to be the thread
//! that ran when a waiter next woke, provided that one thread stands out as having done so each time.

mod futex;
mod history;

use std::collections::VecDeque;

use coreglass_model::event::{Cut, Holding, Lock, LockKind};
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_symbols::data::Owner;
use coreglass_symbols::unwind::CodeAt;
use foldhash::{HashMap, HashSet};
pub use futex::Futex;
use futex::Layout;
use history::{History, Stack};

use super::Converter;
use super::tasks::TaskId;
use super::waits::OpenWait;

/// A process counts as contended for so long after a thread of it was found waiting for a lock.
const CONTENDED_NS: u64 = SECOND;
/// A holder is looked for once the records have come so far past the look, or so far if its wake-up must show who it is.
const SETTLING_NS: [u64; 2] = [5 * MILLISECOND, 500 * MILLISECOND];
/// What a look stands for if it is a thread's first.
const USUAL_INTERVAL_NS: u64 = 20 * MILLISECOND;
/// A function that waits is among so many of a stack's innermost.
const TELLING_FRAMES: usize = 6;
const MOST_KNOWN: usize = 1 << 14;

/// The lock that a wait is for.
#[derive(Clone, Copy)]
pub struct Contended {
    lock: u32,
    layout: Layout,
}

/// A waiter, as one look has found it.
struct Sighting {
    time_ns: u64,
    weight_ns: u64,
    lock: u32,
    waiter: TaskId,
    stack: u32,
    since_ns: u64,
    holder: Option<TaskId>,
    is_inferred: bool,
}

/// What has been seen of one lock's threads.
#[derive(Default)]
struct Users {
    waiters: HashSet<u32>,
    /// By thread: at how many wake-ups it had just run, and how much more that marks it out there than in the midst of waits.
    votes: HashMap<u32, (u32, i32)>,
}

/// One process's.
#[derive(Default)]
struct Contention {
    seen_ns: u64,
    history: History,
    users: HashMap<u32, Users>,
    /// Those whose holder has yet to be written.
    sightings: VecDeque<Sighting>,
}

#[derive(Default)]
pub struct Locks {
    /// By process, address and kind.
    ids: HashMap<(u32, u64, LockKind), u32>,
    last_id: u32,
    /// By module and address.
    layouts: HashMap<(u32, u64), Option<Layout>>,
    /// By process.
    contention: HashMap<u32, Contention>,
}

impl Users {
    /// Which of the threads that had just run has woken a waiter, if that can be told. `bystanders` are the same in the
    /// middle of the wait, and show who is there by chance.
    fn choose(&mut self, candidates: &[(u32, bool)], bystanders: &[(u32, bool)]) -> Option<u32> {
        for (threads, sign) in [(candidates, 1), (bystanders, -1)] {
            for &(tid, has_switched) in threads {
                let (runs, excess) = self.votes.entry(tid).or_default();
                (*runs, *excess) =
                    (*runs + u32::from(sign > 0), *excess + sign * (1 + i32::from(has_switched)));
            }
        }
        // A thread that is only sometimes there, and never waits for the lock, is passing by.
        let most = self.votes.values().map(|&(runs, _)| runs).max()?;
        let is_regular = |tid: &u32| self.waiters.contains(tid) || 3 * self.votes[tid].0 > 2 * most;
        let regulars = Vec::from_iter(candidates.iter().map(|&(tid, _)| tid).filter(is_regular));
        let best = *regulars.iter().max_by_key(|tid| self.votes[tid].1)?;
        let (runs, excess) = self.votes[&best];
        let is_rival = |&other: &u32| {
            other != best && 4 * (excess - self.votes[&other].1) <= runs.max(4) as i32
        };
        (!regulars.iter().any(is_rival)).then_some(best)
    }
}

impl Locks {
    pub fn is_contended(&self, pid: u32, time_ns: u64) -> bool {
        self.contention
            .get(&pid)
            .is_some_and(|contention| time_ns < contention.seen_ns + CONTENDED_NS)
    }

    /// The process has a new address space.
    pub fn forget(&mut self, pid: u32) {
        self.ids.retain(|&(owner, ..), _| owner != pid);
    }

    pub fn note_stay(&mut self, task: TaskId, time_ns: u64, begins: bool) {
        if let Some(contention) = self.contention.get_mut(&task.pid) {
            contention.history.note_stay(task.tid, time_ns, begins);
        }
    }

    pub fn note_sample(&mut self, task: TaskId, time_ns: u64, stack: Stack) {
        if let Some(contention) = self.contention.get_mut(&task.pid) {
            contention.history.note_sample(task.tid, time_ns, stack);
        }
    }

    /// A look at this time, and so long after the last, has found a thread in its `open` wait.
    pub fn note_look(
        &mut self,
        task: TaskId,
        open: &OpenWait,
        (time_ns, interval_ns): (u64, Option<u64>),
        futex: Option<Futex>,
    ) -> Option<()> {
        let stack = open.stack?;
        let contention = match open.contended {
            Some(_) => self.contention.entry(task.pid).or_default(),
            None => self.contention.get_mut(&task.pid)?,
        };
        contention.history.note_sleep(task.tid, open.since_ns, stack);
        let Contended { lock, layout } = open.contended?;
        contention.seen_ns = contention.seen_ns.max(time_ns);
        contention.users.entry(lock).or_default().waiters.insert(task.tid);
        contention.sightings.push_back(Sighting {
            time_ns,
            weight_ns: interval_ns.unwrap_or(USUAL_INTERVAL_NS),
            lock,
            waiter: task,
            stack: stack.0,
            since_ns: open.since_ns,
            holder: futex?.owner(layout),
            is_inferred: false,
        });
        Some(())
    }

    /// A thread's wait ends. Gives who woke it, if that is known, and how long ago that thread last ran.
    pub fn note_wake(
        &mut self,
        task: TaskId,
        open: &OpenWait,
        time_ns: u64,
    ) -> Option<(TaskId, u64)> {
        let Contention { history, users, sightings, .. } = self.contention.get_mut(&task.pid)?;
        history.note_wake(task.tid, time_ns);
        let lock = open.contended?.lock;
        let wakers =
            |time_ns| Vec::from_iter(history.wakers(time_ns).filter(|&(tid, _)| tid != task.tid));
        let candidates = wakers(time_ns);
        let is_own =
            |sighting: &&Sighting| sighting.waiter == task && sighting.since_ns == open.since_ns;
        let owner = sightings
            .iter()
            .rfind(is_own)
            .filter(|last| !last.is_inferred)
            .and_then(|last| last.holder);
        if let Some(owner) = owner {
            return candidates
                .iter()
                .any(|&(tid, _)| tid == owner.tid)
                .then(|| Some((owner, history.lead_ns(owner.tid, time_ns)?)))?;
        }
        let users = users.get_mut(&lock)?;
        let holder = TaskId {
            tid: users.choose(&candidates, &wakers(open.since_ns.midpoint(time_ns)))?,
            ..task
        };
        // It is known to have had the lock only since another waiter last woke.
        let held_ns =
            history.between_wakes(users.waiters.iter().copied(), time_ns.saturating_sub(1)).start;
        for sighting in sightings
            .iter_mut()
            .filter(|sighting| sighting.lock == lock && sighting.holder.is_none())
        {
            if sighting.time_ns >= held_ns && sighting.waiter != holder {
                (sighting.holder, sighting.is_inferred) = (Some(holder), true);
            }
        }
        None
    }
}

impl Converter {
    /// Whether any process has contention now.
    pub fn has_contention(&self) -> bool {
        self.locks.contention.keys().any(|&pid| self.locks.is_contended(pid, self.now_ns))
    }

    /// The id of what a thread with these native frames sleeps on, and whether that is contention.
    pub(super) fn identify_lock(
        &mut self,
        task: TaskId,
        futex: &Futex,
        addresses: &[u64],
        time_ns: u64,
    ) -> (u32, Option<Contended>) {
        let Locks { ids, layouts, last_id, .. } = &mut self.locks;
        if ids.len().max(layouts.len()) > MOST_KNOWN {
            (*ids, *layouts) = Default::default();
        }
        let process = self.tasks.processes.entry(task.pid).or_default();
        let layout = futex.layout(|| {
            addresses.iter().take(TELLING_FRAMES).find_map(|&at| {
                let CodeAt::File { key, binary, address } = process.code_at(at) else {
                    return None;
                };
                *layouts
                    .entry((key, address))
                    .or_insert_with(|| Layout::of_function(&binary.symbol(address)?.name))
            })
        });
        // What idle threads sleep on is often made for one wait, and needs no name.
        let (kind, known) = (layout.kind(), *last_id);
        let address = if kind.is_contention() { layout.start(futex.address) } else { 0 };
        // Locks of unknown address are told apart by who calls for them.
        let place = match layout {
            Layout::Parked(_) => addresses
                .iter()
                .take(TELLING_FRAMES)
                .fold(1 << 63, |sum: u64, &at| (sum.wrapping_mul(31) ^ at) | 1 << 63),
            _ => address,
        };
        let id = *ids.entry((task.pid, place, kind)).or_insert(known + 1);
        if id > known {
            *last_id = id;
            let (owner, offset) =
                if address == 0 { (None, None) } else { self.owner_of(task, address, time_ns) };
            let object = owner.map_or(0, |owner| self.object_id(&owner));
            self.output.push(Lock { id, kind: kind.into(), object, offset, address });
        }
        (id, kind.is_contention().then_some(Contended { lock: id, layout }))
    }

    /// With how far into it `address` is.
    fn owner_of(
        &mut self,
        task: TaskId,
        address: u64,
        time_ns: u64,
    ) -> (Option<Owner>, Option<u64>) {
        self.apply_allocations(time_ns);
        self.ensure_data_mapped(task, address);
        let first_thread = self.thread_id(TaskId { tid: task.pid, ..task });
        let process = self.tasks.processes.entry(task.pid).or_default();
        if let Some((site, start)) =
            process.census.as_ref().and_then(|census| census.small_block(address))
        {
            return (Some(Owner::Heap { site, is_sampled: false }), Some(address - start));
        }
        let found = process.data.find(address, first_thread);
        (found.owner, found.offset)
    }

    /// Writes the holders that the records have come far enough for; at the end, all.
    pub(super) fn find_holders(&mut self, is_end: bool) {
        let (now_ns, mut found) = (self.now_ns, Vec::new());
        self.locks.contention.retain(|_, Contention { seen_ns, history, users, sightings }| {
            sightings.retain(|sighting| {
                let is_due = is_end
                    || now_ns
                        >= sighting.time_ns + SETTLING_NS[usize::from(sighting.holder.is_none())];
                if let Some(holder) = sighting.holder.filter(|_| is_due) {
                    let held = history.between_wakes(
                        users[&sighting.lock].waiters.iter().copied(),
                        sighting.time_ns,
                    );
                    let stack = history.stack_at(
                        holder.tid,
                        sighting.time_ns,
                        held.start.max(sighting.since_ns)..held.end,
                    );
                    found.push((Sighting { ..*sighting }, holder, stack));
                }
                !is_due
            });
            history.forget_before(now_ns.saturating_sub(SETTLING_NS[1] + SETTLING_NS[0]));
            now_ns < *seen_ns + CONTENDED_NS || !sightings.is_empty()
        });
        for (
            Sighting { time_ns, weight_ns, lock, waiter, stack: waiter_stack, is_inferred, .. },
            holder,
            stack,
        ) in found
        {
            let ((stack, cut), time_ns) =
                (stack.unwrap_or((0, Cut::Whole)), self.output.elapsed(time_ns));
            let [waiter, holder] = [waiter, holder].map(|task| self.thread_id(task));
            self.output.push(Holding {
                time_ns,
                weight_ns,
                lock,
                waiter,
                waiter_stack,
                holder,
                stack,
                cut: cut.into(),
                is_inferred,
            });
        }
    }
}
