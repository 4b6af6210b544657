//! Works out from `/proc` what a traced thread's samples weigh, and how long it waited.

use coreglass_linux::procfs::Stat;
use coreglass_linux::system::monotonic_ns;
use coreglass_perf::record::{Body, RawSample, Record};

use super::{Log, Thread};

/// Shorter waits cannot be told from the cost of being traced.
const SHORTEST_WAIT_NS: u64 = 200_000;
/// Kernel time is reported in steps of this size, which later samples work off one by one.
const STAT_STEP_NS: u64 = 10_000_000;
const LONGEST_UNSAMPLED_NS: u64 = 60_000_000;

impl Thread {
    pub(super) fn log_sample(&mut self, sample: Option<(u64, RawSample)>, log: &mut Log) {
        let Some((time_ns, mut sample)) = sample else { return };
        let Some(stat) = self.update_name(time_ns, log) else { return };
        let times = log.procfs.scheduler_times(self.tracee.0).filter(|times| times.running_ns > 0);
        let user_ns =
            times.map_or(stat.user_ns, |times| times.running_ns.saturating_sub(stat.system_ns));
        // On a crowded CPU we may only ever get to run while the thread is stopped at a call. Letting
        // it run free ends that. Failing this, the call's own stack is the best that is known.
        let unsampled_ns =
            self.sampled_ns.map_or(0, |[sampled_ns, _]| user_ns.saturating_sub(sampled_ns));
        self.pace.starved = sample.in_kernel && unsampled_ns > STAT_STEP_NS + 2 * log.interval_ns;
        if let Some(snapshot) = sample
            .snapshot
            .as_ref()
            .filter(|_| self.pace.starved && unsampled_ns > LONGEST_UNSAMPLED_NS)
        {
            (sample.address, sample.in_kernel) = (snapshot.registers.instruction, false);
        }
        sample.weight = self.weigh([user_ns, stat.system_ns], sample.in_kernel, log.interval_ns);
        if let Some(times) = times.filter(|_| !sample.in_kernel) {
            let (since_ns, before) = std::mem::replace(&mut self.accounted, (time_ns, times));
            let queued_ns = times.queued_ns.saturating_sub(before.queued_ns);
            self.log_wait(log, since_ns.max(time_ns.saturating_sub(queued_ns))..time_ns, true);
        }
        if sample.weight > 0 {
            self.log(log, time_ns, Body::Sample(Box::new(sample)));
        }
    }

    /// A sample's weight, or 0 to drop it, given the thread's CPU time in user mode and the kernel.
    ///
    /// Ticks also pass while a thread waits for a CPU, or for us at the edge of a system call. So
    /// a sample counts only if the thread has used CPU time of its kind that none stands for yet.
    fn weigh(&mut self, used_ns: [u64; 2], in_kernel: bool, interval_ns: u64) -> u64 {
        let kind = usize::from(in_kernel);
        let first = used_ns.map(|used_ns| used_ns.saturating_sub(interval_ns));
        let sampled_ns = &mut self.sampled_ns.get_or_insert(first)[kind];
        let owed_ns = used_ns[kind].saturating_sub(*sampled_ns);
        let weight =
            if owed_ns == 0 { 0 } else { interval_ns.max(owed_ns.saturating_sub(STAT_STEP_NS)) };
        *sampled_ns += weight;
        weight
    }

    fn update_name(&mut self, time_ns: u64, log: &mut Log) -> Option<Stat> {
        let stat = log.procfs.stat(self.tracee.0)?;
        if stat.name != self.name {
            self.name = stat.name.clone();
            self.log(log, time_ns, Body::Name { name: self.name.clone(), exec: false });
        }
        Some(stat)
    }

    pub(super) fn fall_asleep(&mut self, since_ns: u64, log: &mut Log) {
        self.asleep = true;
        if log.off_cpu {
            self.update_name(since_ns, log);
            log.update_mappings(since_ns, self.pid, self.tracee.0);
            self.log(log, since_ns, Body::SwitchOut { preempted: false });
        }
    }

    /// Ends a reported wait; or, on leaving a call that no tick found asleep, works out its wait.
    pub(super) fn wake(&mut self, leaving_call: bool, log: &mut Log) {
        let now_ns = monotonic_ns();
        let was_asleep = std::mem::take(&mut self.asleep);
        let long_call = leaving_call && now_ns - self.call_entered_ns >= SHORTEST_WAIT_NS;
        if !log.off_cpu || !(was_asleep || long_call) {
            return;
        }
        let times = log.procfs.scheduler_times(self.tracee.0).unwrap_or_default();
        let (since_ns, before) = std::mem::replace(&mut self.accounted, (now_ns, times));
        if was_asleep {
            self.log(log, now_ns, Body::SwitchIn);
        } else {
            let runnable_ns = (times.running_ns + times.queued_ns)
                .saturating_sub(before.running_ns + before.queued_ns);
            self.log_wait(log, self.call_entered_ns.max(since_ns + runnable_ns)..now_ns, false);
        }
    }

    fn log_wait(&self, log: &mut Log, span: std::ops::Range<u64>, preempted: bool) {
        if log.off_cpu && span.end.saturating_sub(span.start) >= SHORTEST_WAIT_NS {
            self.log(log, span.start, Body::SwitchOut { preempted });
            self.log(log, span.end, Body::SwitchIn);
        }
    }

    pub(super) fn log(&self, log: &mut Log, time_ns: u64, body: Body) {
        log.records.push(Record { time_ns, pid: self.pid, tid: self.tracee.0, body });
    }
}
