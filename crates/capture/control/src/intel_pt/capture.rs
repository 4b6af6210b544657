//! Intel PT as a source of a run. The target is never stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use coreglass_linux::launch::find_program;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{self, monotonic_ns};
use coreglass_model::caveat::{self, Caveat};
use coreglass_model::event::{Event, Finish};
use coreglass_model::units::MILLISECOND;
use coreglass_perf::convert::{Buffers, Converter, find_mapped_file};
use coreglass_perf::journal::Journal;
use coreglass_perf::record::{Body, Map, Record};
use coreglass_perf::{Sorter, describe_running};
use coreglass_recorder::modules::Roots;
use coreglass_recorder::{Error, Listener, Obstacle, Outcome, Run, Source, Stop, Target, access};
use coreglass_tracer::{Mode, Options};

use super::streams::Streams;
use super::{Request, Timing, Unit};
use crate::Owner;

const USUAL_SIZE: u64 = 4 << 20;
/// An ordinary user's locked memory must do for threads that are yet to come.
const USUAL_FOR_THREAD: u64 = 512 << 10;
const MOST_LISTINGS: usize = 4;
/// New threads and mappings wait at most this long.
const CHECK_INTERVAL_NS: u64 = 2 * MILLISECOND;

/// Traces into `file`. See [`Run::record`].
pub fn trace(
    unit: Unit,
    options: &Options,
    request: &Request,
    file: File,
    listener: &mut dyn Listener,
) -> Result<Outcome, Error> {
    let run = Run::new(&options.plan, &[], file, listener)?;
    let streams =
        prepare(&unit, options, request, &run.plan.target, &run.procfs).map_err(|cause| {
            run.blocked("trace", Obstacle::new(cause, "--engine software has no such limit"))
        })?;
    system::raise_locked_memory_limit();
    let (converter, sorter, caveats, triggers) = Default::default();
    let (procfs, stage) = (&run.procfs.clone(), Stage::Waiting);
    let mut capture = Capture {
        options,
        procfs,
        streams,
        converter,
        sorter,
        caveats,
        triggers,
        stage,
        is_marked: false,
    };
    let child = run.supervisor.child_pid();
    capture.open(&run.plan.target, child).map_err(|(pid, error)| match error.kind() {
        io::ErrorKind::PermissionDenied if child.is_none() => {
            run.blocked("trace", access::process_obstacle(procfs, pid))
        }
        _ => Error::System { action: "open Intel PT's events", cause: error },
    })?;
    run.recording.write(run.session());
    run.record(vec![Box::new(capture)])
}

fn prepare(
    unit: &Unit,
    options: &Options,
    request: &Request,
    target: &Target,
    procfs: &Procfs,
) -> Result<Streams, String> {
    let program = match target {
        Target::Command(words) => find_program(&words[0]),
        Target::Processes(pids) => procfs.path(pids[0], "exe").read_link().ok(),
        _ => None,
    };
    let filters = request.filters(program.as_deref())?;
    if filters.len() > unit.filter_count() {
        return Err(format!(
            "--only needs {} address filters, and this CPU has {}",
            filters.len(),
            unit.filter_count()
        ));
    }
    let timing = if options.mode == Mode::TimedFlow { Timing::Cycles } else { Timing::Crystal };
    let cpus = (!request.per_thread).then(|| Sysfs::default().online_cpus());
    let overwrites = options.limits.ring_size.is_some();
    let mut streams = Streams::new(unit, timing, cpus, buffer_size(options, request), overwrites)
        .map_err(|error| coreglass_linux::error_text(&error))?;
    streams.buffers.filters = filters;
    streams.buffers.journal = (!overwrites).then(Journal::default);
    Ok(streams)
}

/// The bytes that are asked for, for each buffer.
pub fn buffer_size(options: &Options, request: &Request) -> usize {
    let usual =
        if request.per_thread && system::user_id() != 0 { USUAL_FOR_THREAD } else { USUAL_SIZE };
    let size = options.limits.ring_size.or(request.buffer_size).unwrap_or(usual);
    size.clamp(2 * system::page_size() as u64, 1 << 30).next_power_of_two() as usize
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The delay is not over.
    Waiting,
    Tracing,
    Stopped,
}

struct Capture<'a> {
    options: &'a Options,
    procfs: &'a Procfs,
    streams: Streams,
    /// It is made once the recording's clock is set.
    converter: Option<Converter>,
    sorter: Sorter,
    caveats: Vec<Caveat>,
    /// Where each process has the trigger function.
    triggers: BTreeMap<u32, Vec<u64>>,
    stage: Stage,
    /// The recording knows where the journal starts.
    is_marked: bool,
}

impl Source for Capture<'_> {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        self.converter.insert(Converter::live(&run.recording, run.procfs.clone())).expect_flow();
        self.attend(run)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.streams.watchlist.as_fd()]
    }

    fn due_ns(&self) -> u64 {
        monotonic_ns() + CHECK_INTERVAL_NS
    }

    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        if self.stage == Stage::Waiting && run.is_past_delay() {
            self.stage = Stage::Tracing;
            self.streams.set_enabled(true).map_err(Error::while_trying("start tracing"))?;
        }
        let collected = self.streams.watchlist.wait(Some(Duration::ZERO));
        collected
            .and_then(|()| self.collect(CHECK_INTERVAL_NS))
            .unwrap_or_else(|error| run.recording.fail(error));
        self.write_journal(run);
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.streams.buffers.trigger.is_some() || self.is_full()
    }

    fn stop(&mut self, run: &mut Run, _: Stop) {
        self.stage = Stage::Stopped;
        let bytes = self.options.limits.file_size;
        self.caveats.extend(self.is_full().then_some(Caveat::SizeLimit { bytes, at_ns: None }));
        let stored = self.streams.set_enabled(false).and(self.collect(0));
        stored.and(self.streams.close_all()).unwrap_or_else(|error| run.recording.fail(error));
        self.write_journal(run);
        self.caveats
            .extend(self.streams.decoder.was_suppressed().then_some(Caveat::TraceSuppressed));
    }

    fn finish(mut self: Box<Self>, run: &mut Run, _: &mut Finish) {
        match (&self.options.setup.trigger, &self.streams.buffers.trigger) {
            (Some(it), None) if self.triggers.values().all(Vec::is_empty) => {
                self.caveats.push(Caveat::TriggerUnknown { function: it.function.clone() })
            }
            (Some(_), None) => self.caveats.push(Caveat::TriggerNotFired),
            _ => {}
        }
        let Some(mut converter) = self.converter.take() else { return };
        let (recording, occupancy) = (&run.recording, self.streams.decoder.take_occupancy());
        let write = &mut |event: &Event| {
            recording.write(event.clone());
            Ok(())
        };
        let converted = converter.convert_flow(&self.streams.buffers, &occupancy, false, write);
        converted.unwrap_or_else(|error| recording.fail(error));
        recording.write_all(self.caveats.into_iter().map(Into::into));
        converter.finish(monotonic_ns());
    }
}

impl Capture<'_> {
    /// Not until the target runs, as the file's start is then noted and must never change.
    fn write_journal(&mut self, run: &Run) {
        let journal = &mut self.streams.buffers.journal;
        if run.supervisor.has_started() {
            let is_first = !std::mem::replace(&mut self.is_marked, true);
            journal.take_if(|_| is_first && !run.recording.mark());
            journal.iter_mut().for_each(|journal| run.recording.write_all(journal.take()));
        }
    }

    fn is_full(&self) -> bool {
        self.streams.buffers.size() >= self.options.limits.file_size
    }

    /// A failure comes with its process.
    fn open(&mut self, target: &Target, child: Option<u32>) -> Result<(), (u32, io::Error)> {
        let (wanted_size, members) = (self.streams.size, target.members(self.procfs));
        if let Some(pid) = child {
            if self.options.plan.delay_ns == 0 {
                self.stage = Stage::Tracing;
            }
            self.streams
                .open(pid, Some(self.stage == Stage::Tracing))
                .map_err(|error| (pid, error))?;
        }
        // A thread may be born of one that has no events yet, so they are listed more than once.
        let mut seen = BTreeSet::new();
        for _ in 0..MOST_LISTINGS {
            let all = members
                .iter()
                .flat_map(|&pid| self.procfs.threads(pid).into_iter().map(move |tid| (pid, tid)));
            for (pid, tid) in Vec::from_iter(all.filter(|&thread| seen.insert(thread))) {
                match self.streams.open(tid, None) {
                    // It has ended, or has inherited the events just now.
                    Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH)) => {}
                    Err(error)
                        if error.raw_os_error() == Some(libc::EBUSY)
                            && self.streams.any_ring().is_some() => {}
                    outcome => outcome.map_err(|error| (pid, error))?,
                }
            }
        }
        let shift_ns = self.streams.learn_time();
        if self.streams.buffers.setting.processor.time_multiplier == 0
            && !self.streams.is_per_thread()
        {
            return Err((
                0,
                io::Error::other(
                    "the kernel does not keep time by the TSC, so use --buffers thread",
                ),
            ));
        } else if self.streams.size < wanted_size {
            self.caveats.push(Caveat::BuffersShrunk {
                bytes: self.streams.size as u64,
                cause: "locked memory is limited".into(),
                fix: "raise ulimit -l".into(),
            });
        }
        let Buffers { journal, setting, filters, .. } = &mut self.streams.buffers;
        journal.iter_mut().for_each(|journal| journal.describe(setting, filters, shift_ns));
        let mut records = Vec::new();
        describe_running(self.procfs, &members, false, |record| records.push(record));
        records.into_iter().for_each(|record| self.take_own(record));
        Ok(())
    }

    /// Takes a record that did not come from the kernel.
    fn take_own(&mut self, record: Record) {
        self.streams.buffers.journal.iter_mut().for_each(|journal| journal.add_own(&record));
        self.take(record);
    }

    /// Acts at once on what cannot wait for the records to be put in order.
    fn take(&mut self, record: Record) {
        let Record { time_ns, pid, tid, .. } = record;
        match (&record.body, &self.options.setup.trigger) {
            (Body::Sample(_), Some(trigger)) => {
                if self.stage == Stage::Tracing {
                    self.streams.buffers.trigger.get_or_insert((
                        time_ns,
                        tid,
                        format!("reached {}", trigger.function),
                    ));
                }
                return;
            }
            (Body::Map(map), Some(trigger)) => {
                self.arm(&trigger.function, (time_ns, pid, tid), map)
            }
            (&Body::Fork { parent_pid, .. }, _) if self.streams.is_per_thread() => {
                self.sorter.push(record);
                return self.adopt(parent_pid, (time_ns, pid, tid));
            }
            (Body::Lost { .. }, _) if !self.streams.is_per_thread() => {
                caveat::merge(&mut self.caveats, [Caveat::SwitchesLost]);
            }
            _ => {}
        }
        self.sorter.push(record);
    }

    /// Gives a buffer to a new thread. It has been running for a moment, in which it may have called
    /// `exec` or started others without a record.
    fn adopt(&mut self, parent_pid: u32, (time_ns, pid, tid): (u64, u32, u32)) {
        if self.streams.has_buffer(tid) {
            return;
        }
        let addresses = self.triggers.get(&parent_pid).cloned().unwrap_or_default();
        self.streams.buffers.note_loss(Owner::Thread(tid));
        let opened = self
            .streams
            .open(tid, None)
            .and_then(|()| self.streams.set_enabled(self.stage == Stage::Tracing));
        let armed = opened.and_then(|()| {
            addresses.iter().try_for_each(|&address| self.streams.set_trigger(tid, address))
        });
        self.note_failure(|cause| Caveat::ThreadUntraced { cause }, armed);
        self.triggers.insert(pid, addresses);
        if pid != tid || !self.streams.has_buffer(tid) {
            return;
        }
        let mut records = Vec::new();
        describe_running(self.procfs, &[pid], false, |record| records.push(record));
        for mut record in records {
            if let Body::Name { exec, .. } = &mut record.body {
                *exec = record.tid == pid;
            }
            self.take_own(Record { time_ns: time_ns + 1, ..record });
        }
        for member in self.procfs.with_descendants(&[pid]) {
            for other in self.procfs.threads(member) {
                if !self.streams.has_buffer(other) {
                    let body = Body::Fork { parent_pid: pid, parent_tid: tid };
                    self.take_own(Record { time_ns: time_ns + 2, pid: member, tid: other, body });
                }
            }
        }
    }

    fn arm(&mut self, function: &str, (time_ns, pid, tid): (u64, u32, u32), map: &Map) {
        let root = Roots::default().of(self.procfs, tid).unwrap_or_default();
        let Ok(found) = find_mapped_file(self.procfs, (time_ns, tid, map), &root) else { return };
        let bias = found.binary.bias(map.start, map.offset).unwrap_or(0);
        for address in
            found.binary.functions_named(function).into_iter().map(|start| start.wrapping_add(bias))
        {
            self.triggers.entry(pid).or_default().push(address);
            for tid in self.procfs.threads(pid) {
                let outcome = self.streams.set_trigger(tid, address);
                self.note_failure(|cause| Caveat::TriggerPartlySet { cause }, outcome);
            }
        }
    }

    fn note_failure(&mut self, caveat: fn(String) -> Caveat, outcome: io::Result<()>) {
        let error = outcome.err().filter(|error| error.raw_os_error() != Some(libc::ESRCH));
        caveat::merge(
            &mut self.caveats,
            error.map(|error| caveat(coreglass_linux::error_text(&error))),
        );
    }

    /// Records newer than `margin_ns` are held back, as older ones may yet come.
    fn collect(&mut self, margin_ns: u64) -> io::Result<()> {
        let (mut records, now_ns) = (Vec::new(), monotonic_ns());
        self.streams.drain(self.stage == Stage::Tracing, |record| records.push(record))?;
        records.into_iter().for_each(|record| self.take(record));
        for record in
            self.sorter.release_until(if margin_ns == 0 { u64::MAX } else { now_ns - margin_ns })
        {
            if record.body == Body::Exit {
                self.streams.close(Owner::Thread(record.tid))?;
            }
            if let Some(converter) = &mut self.converter {
                converter.convert(record);
            }
        }
        Ok(())
    }
}
