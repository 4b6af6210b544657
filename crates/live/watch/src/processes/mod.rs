//! Follows processes through their records, and gives each sample to the program that was running.
//!
//! Nothing is read of a process until it is sampled or forks, and it is forgotten once it is dead or
//! idle, so memory follows what runs now.

mod files;
mod process;

use std::collections::VecDeque;

use coreglass_analysis::mix::Measure;
use coreglass_linux::procfs::Procfs;
use coreglass_model::order::Order;
use coreglass_model::units::SECOND;
use coreglass_perf::record::{Body, RawSample, Record};
use coreglass_sampler::stream::{Setup, TIMER};
use files::Files;
use foldhash::HashMap;
use process::Process;

use crate::evidence::Scale;
use crate::interval::{MixSum, Row};
use crate::names::Kinds;
use crate::services;

/// A process is still sampled while the kernel takes it apart.
const AFTERLIFE_NS: u64 = SECOND / 4;
const IDLE_NS: u64 = 60 * SECOND;
const MAX_ANCESTORS: usize = 8;

pub struct Processes {
    procfs: Procfs,
    counts_instructions: bool,
    sees_kernel: bool,
    by_pid: HashMap<u32, Process>,
    /// When each first thread ended, with its pid and serial number.
    ended: VecDeque<(u64, u32, u64)>,
    /// The rows of programs that have ended in this interval.
    finished: Vec<Row>,
    files: Files,
    kinds: Kinds,
    serial: u64,
    /// The number of the interval's samples for the mix, and their weight.
    weighed: (u64, f64),
    pub lost: u64,
}

impl Processes {
    pub fn new(procfs: Procfs, setup: &Setup) -> Self {
        Self {
            procfs,
            counts_instructions: setup.counts_instructions,
            sees_kernel: setup.sees_kernel,
            by_pid: HashMap::default(),
            ended: VecDeque::new(),
            finished: Vec::new(),
            files: Files::default(),
            kinds: Kinds::default(),
            serial: 0,
            weighed: (0, 0.0),
            lost: 0,
        }
    }

    /// Takes records in order of time, soon after they were written.
    pub fn follow(&mut self, records: Vec<Record>, now_ns: u64) {
        let mut generating = Vec::new();
        for Record { time_ns, pid, tid, body } in records {
            match body {
                Body::Sample(sample) => {
                    // The kernel gives no id to a process that is dead or in another namespace.
                    let pid = if pid == u32::MAX { 0 } else { pid };
                    generating
                        .extend(self.take_sample(time_ns, (pid, tid), &sample).then_some(pid));
                }
                Body::Fork { parent_pid, parent_tid } if pid == tid && pid != 0 => {
                    let (serial, procfs) = (self.next_serial(), self.procfs.clone());
                    let child = self.known(parent_pid, time_ns).forked(
                        &procfs,
                        parent_tid,
                        (serial, pid),
                        time_ns,
                    );
                    self.replace(child);
                }
                Body::Name { name, exec: true } if pid != 0 => {
                    let serial = self.next_serial();
                    let process = self.known(pid, time_ns).executed(serial, name, time_ns);
                    self.replace(process);
                }
                Body::Lost { count, .. } => {
                    self.lost += count;
                    self.by_pid.values_mut().for_each(|process| process.is_stale = true);
                }
                body => match (self.by_pid.get_mut(&pid).filter(|_| pid != 0), body) {
                    (Some(process), Body::Map(map)) => process.map(*map, time_ns),
                    (Some(process), Body::Name { name, .. }) if pid == tid => {
                        process.row.name = name
                    }
                    (Some(process), Body::Exit) if pid == tid => {
                        self.ended.push_back((time_ns, pid, process.row.serial));
                    }
                    _ => {}
                },
            }
        }
        for pid in generating {
            self.by_pid.get_mut(&pid).map(Process::read_generated_code);
        }
        while let Some((_, pid, serial)) =
            self.ended.pop_front_if(|ended| ended.0 + AFTERLIFE_NS < now_ns)
        {
            // Its other threads may live on.
            let is_over = |ended: &Process| {
                ended.row.serial == serial && ended.active_ns + AFTERLIFE_NS / 2 < now_ns
            };
            if self.by_pid.get(&pid).is_some_and(is_over) {
                let process = self.by_pid.remove(&pid);
                self.finished.extend(process.and_then(|mut it| it.take_row()));
            }
        }
    }

    /// Where the kernel is not sampled, a process that runs only there would never be heard of.
    pub fn adopt(&mut self, pid: u32, now_ns: u64) {
        if !self.sees_kernel {
            self.known(pid, now_ns);
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn known(&mut self, pid: u32, time_ns: u64) -> &mut Process {
        let serial = self.next_serial();
        let load = || Process::load(&self.procfs, serial, pid, time_ns);
        let process = self.by_pid.entry(pid).or_insert_with(load);
        process.active_ns = time_ns;
        process
    }

    fn replace(&mut self, process: Process) {
        let earlier = self.by_pid.insert(process.row.pid, process);
        self.finished.extend(earlier.and_then(|mut it| it.take_row()));
    }

    /// The thread and its nearest ancestors, which can stand in for it once it has ended.
    fn relatives(&self, pid: u32, tid: u32) -> Vec<u32> {
        let parent = |pid: &u32| {
            self.by_pid.get(pid).map(|process| process.parent).filter(|&parent| parent != 0)
        };
        [tid]
            .into_iter()
            .chain(std::iter::successors(parent(&pid), parent).take(MAX_ANCESTORS))
            .collect()
    }

    /// Gives whether it is the first that waits for its process's generated code to be read.
    fn take_sample(&mut self, time_ns: u64, (pid, tid): (u32, u32), sample: &RawSample) -> bool {
        self.known(pid, time_ns);
        let relatives = self.relatives(pid, tid);
        let Some(process) = self.by_pid.get_mut(&pid) else { return false };
        if process.row.service.is_empty() {
            let cgroup = relatives.iter().find_map(|&id| self.procfs.cgroup(id));
            process.row.service = services::of_cgroup(&cgroup.unwrap_or_default());
        }
        let row = &mut process.row;
        if sample.source == TIMER {
            *if sample.in_kernel { &mut row.kernel_ns } else { &mut row.user_ns } += sample.weight;
            if self.counts_instructions {
                return false;
            }
        }
        row.samples += 1;
        row.kernel_samples += u64::from(sample.in_kernel);
        self.weighed = (self.weighed.0 + 1, self.weighed.1 + sample.weight as f64);
        if sample.in_kernel {
            return false;
        }
        let mapped = process.mapped_at(&self.procfs, tid, sample.address, time_ns);
        let place = mapped.and_then(|mapping| {
            self.files.locate(&self.procfs, &relatives, &mapping, sample.address)
        });
        process.add(tid, place, sample)
    }

    /// Ends an interval. Gives its rows, with their evidence if that is to be kept.
    pub fn take_rows(&mut self, now_ns: u64, keeps_evidence: bool) -> (Vec<Row>, Scale) {
        let (count, weight) = std::mem::take(&mut self.weighed);
        let measure = if self.counts_instructions { Measure::Instructions } else { Measure::Time };
        let scale = Scale { measure, unit: (weight / count.max(1) as f64).max(1.0) };
        let mut rows = std::mem::take(&mut self.finished);
        for process in self.by_pid.values_mut() {
            if !self.sees_kernel && process.count_kernel_time(&self.procfs) {
                process.active_ns = process.active_ns.max(now_ns.saturating_sub(IDLE_NS / 2));
            }
            rows.extend(process.take_row());
        }
        for row in &mut rows {
            if row.service.is_empty() {
                row.service = services::of_cgroup(&self.procfs.cgroup(row.pid).unwrap_or_default());
            }
            let mut mix = MixSum::default();
            for evidence in &row.evidence {
                row.undecoded_samples += evidence.estimate(scale, |instruction, count| {
                    mix.add(self.kinds.of(evidence.arch(), instruction), count);
                });
            }
            row.mix = mix.finish();
            row.evidence.retain(|_| keeps_evidence);
        }
        rows.order_by_key(|row| (std::cmp::Reverse((row.samples, row.cpu_ns())), row.serial));
        self.by_pid.retain(|_, process| process.active_ns + IDLE_NS > now_ns);
        self.files.sweep();
        (rows, scale)
    }
}
