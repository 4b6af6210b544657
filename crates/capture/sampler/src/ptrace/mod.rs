//! Capture through ptrace, for machines that deny perf events.
//!
//! At each tick every thread is looked at through `/proc`. The guardian stops one that is running for
//! as long as it takes to copy its registers and stack, so no thread ever waits for the recorder. One
//! that is asleep is left alone.

mod thread;

use std::os::fd::BorrowedFd;

use coreglass_linux::procfs::{Mapping, Procfs};
use coreglass_linux::system::monotonic_ns;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{self, Counted, Finish, Mechanism, WaitMethod};
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_perf::record::{Body, Record};
use coreglass_recorder::moved_text::code_maps;
use coreglass_recorder::threads::{Birth, Home, Interest, Report, Threads};
use coreglass_recorder::{Run, Source, Stop};
use foldhash::{HashMap, HashSet};
use thread::{Look, Thread};

use crate::pipeline::{BATCH_INTERVAL_NS, batch_gap_ns};
use crate::session::{Setting, Setup};
use crate::stack_size::{SIZES, StackSizer};
use crate::{Error, Obstacle, access};

/// A stop costs the thread far more than a timer interrupt does.
pub const DEFAULT_RATE_HZ: u64 = 241;
const MAX_RATE_HZ: u64 = 10_000;
const SOURCE_ID: u32 = 1;
/// A process's mappings are read again after a quarter of its age, or after this long.
const LONGEST_STALENESS_NS: u64 = 100 * MILLISECOND;

/// The executable mappings of a process that have been reported.
struct Mappings {
    reported: HashSet<Mapping>,
    born_ns: u64,
    read_ns: u64,
}

/// What all threads share, and write their observations to.
struct Log<'a> {
    procfs: &'a Procfs,
    records: Vec<Record>,
    mappings: HashMap<u32, Mappings>,
    /// The guardian has told of every birth and `exec` up to this time.
    heard_ns: u64,
    interval_ns: u64,
    off_cpu: bool,
}

impl Log<'_> {
    fn is_c_library(&self, pid: u32, address: u64) -> bool {
        let holds = |mapping: &Mapping| {
            (mapping.start..mapping.end).contains(&address) && mapping.is_c_library()
        };
        self.mappings.get(&pid).is_some_and(|mappings| mappings.reported.iter().any(holds))
    }

    /// Reports a process's new mappings, if there may be any or if `address` is in none.
    fn update_mappings(&mut self, pid: u32, tid: u32, address: Option<u64>) {
        let time_ns = monotonic_ns();
        let new = || Mappings { reported: HashSet::default(), born_ns: time_ns, read_ns: 0 };
        let Mappings { reported, born_ns, read_ns } = self.mappings.entry(pid).or_insert_with(new);
        let is_stale = time_ns - *read_ns >= ((time_ns - *born_ns) / 4).min(LONGEST_STALENESS_NS);
        let is_known = |address| {
            reported.iter().any(|mapping| (mapping.start..mapping.end).contains(&address))
        };
        if address.map_or(is_stale, |address| !is_known(address))
            && let all @ [_, ..] = &code_maps(self.procfs, tid)[..]
        {
            let current = HashSet::from_iter(all.iter().cloned());
            let new = current
                .difference(reported)
                .map(|mapping| Body::Map(Box::new(mapping.clone().into())));
            self.records.extend(new.map(|body| Record { time_ns: self.heard_ns, pid, tid, body }));
            (*reported, *read_ns) = (current, time_ns);
        }
    }
}

pub struct PtraceCapture<'a> {
    setting: &'a Setting<'a>,
    ptrace: Threads,
    threads: HashMap<u32, Thread>,
    log: Log<'a>,
    sizer: StackSizer,
    next_sample_ns: u64,
    next_batch_ns: u64,
    is_abandoned: bool,
}

impl<'a> PtraceCapture<'a> {
    /// `fallback` is what stands in the way of perf events, unless ptrace was asked for.
    pub fn seize(setting: &'a Setting, fallback: Option<Obstacle>) -> Result<(Self, Setup), Error> {
        let blocked = |obstacle: Obstacle| Error::Blocked {
            action: match &fallback {
                Some(Obstacle { cause, fix }) => {
                    format!("use perf events ({cause}; {fix}) or ptrace")
                }
                None => "use ptrace".into(),
            },
            obstacle,
        };
        let only_commands =
            || Obstacle::new("it is only used on a launched command", "give one after --");
        let pid = setting.child_pid.ok_or_else(|| blocked(only_commands()))?;
        let mut ptrace =
            Threads::start(Home::Process, None).map_err(Error::while_trying("start a process"))?;
        ptrace
            .seize(pid, Interest::Samples)
            .map_err(|error| blocked(access::ptrace_obstacle(&setting.procfs, &error)))?;
        let rate_hz = setting.options.rate_hz.unwrap_or(DEFAULT_RATE_HZ).min(MAX_RATE_HZ);
        let source = event::Source {
            id: SOURCE_ID,
            name: "ptrace".into(),
            counted: Counted::Nanoseconds.into(),
            mechanism: Mechanism::Ptrace.into(),
            rate_hz,
            includes_kernel: true,
        };
        let caveat = fallback.map(|Obstacle { cause, fix }| Caveat::Ptrace { cause, fix });
        let log = Log {
            procfs: &setting.procfs,
            records: Vec::new(),
            mappings: HashMap::default(),
            heard_ns: monotonic_ns(),
            interval_ns: SECOND / rate_hz,
            off_cpu: setting.options.off_cpu,
        };
        let capture = Self {
            setting,
            ptrace,
            threads: HashMap::default(),
            log,
            sizer: StackSizer::new(usize::MAX),
            next_sample_ns: 0,
            next_batch_ns: 0,
            is_abandoned: false,
        };
        let setup = Setup {
            timing: None,
            sources: vec![source],
            wait_method: WaitMethod::Polling,
            has_accesses: false,
            caveats: caveat.into_iter().collect(),
        };
        Ok((capture, setup))
    }

    fn stack_size(&self) -> usize {
        SIZES[self.sizer.choice()] as usize
    }

    fn take_reports(&mut self, run: &mut Run) {
        let (log, now_ns) = (&mut self.log, monotonic_ns());
        while let Some(report) = self.ptrace.next_report() {
            match report {
                Report::Sampled(sample) => {
                    log.heard_ns = sample.time_ns;
                    self.threads
                        .entry(sample.tid)
                        .and_modify(|thread| thread.sampled(*sample, log));
                }
                Report::Born(Birth { parent, tid, pid, time_ns, .. }) => {
                    log.heard_ns = time_ns;
                    let parent_pid = self.threads.get(&parent).map_or(parent, |parent| parent.pid);
                    self.setting.pipeline.inherit_interpreter(pid, parent_pid);
                    let body = Body::Fork { parent_pid, parent_tid: parent };
                    log.records.push(Record { time_ns, pid, tid, body });
                    self.threads.insert(tid, Thread::new(pid, tid, false, log));
                }
                Report::Replaced { pid, former, time_ns } => {
                    log.heard_ns = time_ns;
                    self.threads.remove(&former);
                    log.mappings.remove(&pid);
                    self.threads.insert(pid, Thread::new(pid, pid, true, log));
                    let record =
                        |command| Record { time_ns, pid, tid: pid, body: Body::Command(command) };
                    log.records.extend(log.procfs.command_line(pid).map(record));
                }
                Report::Ended(tid, _) | Report::Left(tid) => {
                    if let Report::Ended(pid, status) = report
                        && self.threads.get(&tid).is_some_and(|thread| thread.pid == pid)
                    {
                        log.records.push(Record {
                            time_ns: monotonic_ns(),
                            pid,
                            tid,
                            body: Body::Status(status),
                        });
                    }
                    self.threads.remove(&tid).into_iter().for_each(|thread| thread.ended(log));
                    log.mappings.remove(&tid);
                }
                Report::Abandoned(why) => {
                    run.warn(Caveat::Abandoned {
                        at_ns: run.recording.now_ns(),
                        cause: why.to_string(),
                    });
                    self.is_abandoned = true;
                }
                Report::Stopped(_) | Report::Entered(_) => {}
            }
        }
        log.heard_ns = log.heard_ns.max(now_ns);
    }

    fn flush(&mut self) {
        self.setting.pipeline.send(std::mem::take(&mut self.log.records), self.log.heard_ns);
    }
}

impl Source for PtraceCapture<'_> {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        self.next_sample_ns = run.recording.start_ns();
        Ok(())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::from_iter(self.ptrace.descriptor())
    }

    fn due_ns(&self) -> u64 {
        self.next_sample_ns.min(self.next_batch_ns)
    }

    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        self.take_reports(run);
        let (now_ns, pipeline, interval_ns) =
            (monotonic_ns(), &self.setting.pipeline, self.log.interval_ns);
        let (is_sample_due, is_batch_due) =
            (now_ns >= self.next_sample_ns, now_ns >= self.next_batch_ns);
        if is_sample_due {
            self.next_sample_ns = (self.next_sample_ns + interval_ns).max(now_ns + interval_ns / 2);
        }
        // The guardian must hear of sleeps even while samples are far apart.
        if is_sample_due || (is_batch_due && self.next_sample_ns > now_ns + BATCH_INTERVAL_NS) {
            let stack_size =
                Some(self.stack_size()).filter(|_| is_sample_due && !pipeline.is_full());
            for (&tid, thread) in &mut self.threads {
                match (thread.look(&mut self.log), stack_size) {
                    (Look::Running, Some(size)) => {
                        let interpreter = pipeline.interpreters.get(thread.pid);
                        self.ptrace.sample(tid, thread.ask(size, &mut self.log), interpreter)
                    }
                    (Look::FastAsleep, _) => self.ptrace.note_sleep(tid),
                    _ => {}
                }
            }
        }
        if is_batch_due {
            self.next_batch_ns = now_ns + batch_gap_ns(now_ns);
            pipeline.stack_needs().for_each(|needs| self.sizer.note_needs(needs));
            self.flush();
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.is_abandoned
    }

    fn stop(&mut self, run: &mut Run, _: Stop) {
        self.take_reports(run);
        self.flush();
        self.ptrace.remote.leave_all();
    }

    fn finish(mut self: Box<Self>, _: &mut Run, finish: &mut Finish) {
        finish.recorder_ns = Some(self.ptrace.close());
    }
}
