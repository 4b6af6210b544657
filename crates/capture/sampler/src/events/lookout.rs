//! Learns what perf records leave out about a process: its command line, and how it ended.
//!
//! Both must be asked for while it exists, which may be for a millisecond. So a small ring for each
//! CPU serves as a doorbell: it wakes the recorder at every `fork` and `exec`. A wake-up costs the
//! target about 50 us in a VM, even with a CPU idle, so they are rationed.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::pidfd::Pidfd;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::system;
use coreglass_model::units::{MICROSECOND, MILLISECOND, SECOND};
use coreglass_perf::Sorter;
use coreglass_perf::record::{Body, Record};
use foldhash::HashMap;

use super::plan::Planner;

/// `exec` is reported before the new program has its arguments, so they are tried again this soon.
const RETRY_NS: u64 = 100 * MICROSECOND;
const MOST_TRIES: u32 = 10;
const MOST_HANDLES: usize = 256;
/// On average, wake-ups are this far apart. A second's worth can be saved up.
const RATION_NS: u64 = 2 * MILLISECOND;

#[derive(Default)]
pub struct Lookout {
    doorbells: Vec<Ring>,
    /// The time up to which the ration is used.
    spent_ns: u64,
    /// By pid, when it began its program, and how often its arguments have been tried.
    unread: HashMap<u32, (u64, u32)>,
    retry_ns: Option<u64>,
    /// By pid, with whether its first thread has ended.
    handles: HashMap<u32, (Pidfd, bool)>,
}

impl Lookout {
    /// It does without doorbells if locked memory has no room for them.
    pub fn new(planner: &Planner) -> Self {
        let idle = planner.idle_event();
        let attr = Attr { flags: idle.flags | flag::WATERMARK, wakeup: 1, ..idle };
        let map = |&cpu: &u32| {
            Ring::map(PerfEvent::open(&attr, Scope::Caller, Some(cpu))?, system::page_size())
        };
        let doorbells =
            planner.cpus().iter().map(map).collect::<io::Result<_>>().unwrap_or_default();
        Self { doorbells, ..Self::default() }
    }

    /// The event that rings, and each CPU with its doorbell.
    pub fn event(&self, planner: &Planner) -> (Attr, Vec<(u32, RawFd)>) {
        let (idle, rings) =
            (planner.idle_event(), self.doorbells.iter().map(|ring| ring.as_fd().as_raw_fd()));
        (
            Attr { flags: idle.flags | flag::COMM, read_format: 0, ..idle },
            planner.cpus().iter().copied().zip(rings).collect(),
        )
    }

    fn is_rationed(&self, now_ns: u64) -> bool {
        self.spent_ns > now_ns
    }

    /// One that is not heeded fills up, and then costs the target nothing.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let is_heeded = !self.is_rationed(system::monotonic_ns());
        self.doorbells.iter().filter(move |_| is_heeded).map(Ring::as_fd)
    }

    pub fn due_ns(&self) -> u64 {
        let ration_ns = self.is_rationed(system::monotonic_ns()).then_some(self.spent_ns);
        ration_ns.or(self.retry_ns).unwrap_or(u64::MAX)
    }

    /// Takes each record of the target.
    pub fn see(&mut self, &Record { time_ns, pid, tid, ref body }: &Record) {
        match *body {
            Body::Fork { parent_pid, .. }
                if parent_pid != pid && self.handles.len() < MOST_HANDLES =>
            {
                self.handles.extend(Pidfd::open(pid).map(|handle| (pid, (handle, false))));
            }
            Body::Name { exec: true, .. } => _ = self.unread.insert(pid, (time_ns, 0)),
            Body::Exit if pid == tid => {
                _ = self.handles.entry(pid).and_modify(|(_, has_ended)| *has_ended = true)
            }
            _ => {}
        }
    }

    /// For a process that was running already.
    pub fn add(&mut self, pid: u32) {
        self.unread.insert(pid, (0, 0));
    }

    /// Adds records for what can be learnt now. Call it after the target's rings have been emptied.
    pub fn attend(&mut self, procfs: &Procfs, sorter: &mut Sorter) {
        let now_ns = system::monotonic_ns();
        let has_rung = !self.is_rationed(now_ns)
            && self.doorbells.iter_mut().map(|ring| ring.drain(|_| {})).sum::<usize>() > 0;
        if has_rung {
            self.spent_ns = self.spent_ns.max(now_ns.saturating_sub(SECOND)) + RATION_NS;
        }
        self.unread.retain(|&pid, (time_ns, tries)| match procfs.command_line(pid) {
            Some(command) if command.is_empty() => {
                *tries += 1;
                *tries < MOST_TRIES
            }
            found => {
                found.into_iter().for_each(|command| {
                    sorter.push(Record {
                        time_ns: *time_ns,
                        pid,
                        tid: pid,
                        body: Body::Command(command),
                    })
                });
                false
            }
        });
        self.retry_ns =
            self.unread.values().map(|&(_, tries)| now_ns + (RETRY_NS << (tries - 1))).min();
        self.handles.retain(|&pid, (handle, has_ended)| match has_ended.then(|| handle.status()) {
            None | Some(Ok(None)) => true,
            Some(Ok(Some(status))) => {
                sorter.push(Record { time_ns: now_ns, pid, tid: pid, body: Body::Status(status) });
                false
            }
            Some(Err(_)) => false,
        });
    }
}
