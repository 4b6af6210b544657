//! How long another thread has been asleep.
//!
//! No interface says so. But the scheduler shows when each thread last ran, on a clock that is each
//! CPU's own, and a thread of ours on that CPU shows the same clock's present reading.

use std::collections::BTreeMap;

use rustix::thread::{sched_getaffinity, sched_setaffinity, sched_yield};

use crate::procfs::Procfs;
use crate::system::{monotonic_ns, stay_on_cpu, thread_id};

/// A thread's sleep, as it was seen before anything woke it.
#[derive(Clone, Copy, Debug)]
pub struct Sleep {
    seen_ns: u64,
    /// How often the thread had given up its CPU by then.
    switches: u32,
    /// Its CPU, and when it began by that CPU's clock. It needs `CONFIG_SCHED_DEBUG`.
    start: Option<(u32, u64)>,
}

impl Sleep {
    /// `None` if the thread is not asleep.
    pub fn of(procfs: &Procfs, tid: u32) -> Option<Self> {
        let (switches, last_run_ns) = (procfs.voluntary_switches(tid)?, last_run_ns(procfs, tid));
        let (state, cpu) = procfs.state_and_cpu(tid)?;
        let start = last_run_ns.map(|last_run_ns| (cpu, last_run_ns));
        (state == 'S').then_some(Self { seen_ns: monotonic_ns(), switches, start })
    }

    /// When it began, on the monotonic clock. The thread has since been woken and has made one ptrace
    /// stop. If it has slept again as well, its present call is a later one, and that gives `None`.
    pub fn began_ns(self, procfs: &Procfs, tid: u32, clocks: &mut CpuClocks) -> Option<u64> {
        procfs.voluntary_switches(tid).filter(|&switches| switches <= self.switches + 1)?;
        let began_ns =
            self.start.and_then(|(cpu, start_ns)| clocks.monotonic_ns(procfs, cpu, start_ns));
        Some(began_ns.unwrap_or(u64::MAX).min(self.seen_ns))
    }
}

/// For each CPU, a reading of its clock and the monotonic clock's at the same moment.
#[derive(Default)]
pub struct CpuClocks(BTreeMap<u32, (u64, u64)>);

impl CpuClocks {
    /// A reading means waiting for that CPU, so one serves all times before it.
    fn monotonic_ns(&mut self, procfs: &Procfs, cpu: u32, time_ns: u64) -> Option<u64> {
        let known = self.0.get(&cpu).copied().filter(|&(own_ns, _)| own_ns >= time_ns);
        let (own_ns, now_ns) = known.or_else(|| read_clocks(procfs, cpu))?;
        self.0.insert(cpu, (own_ns, now_ns));
        now_ns.checked_sub(own_ns.checked_sub(time_ns)?)
    }
}

fn read_clocks(procfs: &Procfs, cpu: u32) -> Option<(u64, u64)> {
    let allowed = sched_getaffinity(None).ok()?;
    stay_on_cpu(cpu);
    // This brings our own figures up to date.
    sched_yield();
    let (own_ns, now_ns) = (last_run_ns(procfs, thread_id()), monotonic_ns());
    let own_cpu = procfs.state_and_cpu(thread_id()).map(|(_, cpu)| cpu);
    let _ = sched_setaffinity(None, &allowed);
    Some((own_ns.filter(|_| own_cpu == Some(cpu))?, now_ns))
}

/// When the thread last ran, by its CPU's clock.
fn last_run_ns(procfs: &Procfs, tid: u32) -> Option<u64> {
    let text = procfs.thread_text(tid, "sched")?;
    let line = text.lines().find(|line| line.starts_with("se.exec_start"))?;
    // It is in milliseconds, with six decimals.
    line.rsplit(' ').next()?.replace('.', "").parse().ok().filter(|&time_ns| time_ns > 0)
}
