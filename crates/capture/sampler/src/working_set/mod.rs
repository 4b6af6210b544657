//! Counts touched pages on a thread of its own, because walking a large process takes long.

mod meter;

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::Event;
use coreglass_model::units::MILLISECOND;
use coreglass_recorder::{Error, Recording, Run, Source, Stop};
use meter::Meter;

use crate::Target;

/// A process takes its page tables with it when it ends, so they are also looked at within an
/// interval: this soon at the earliest, and for at most this share of the time.
const SOONEST_LOOK_NS: u64 = 5 * MILLISECOND;
const LOOKS_TAKE_ONE_PART_IN: u64 = 50;
/// What SIGUSR1 prints is made from at most this many of the latest events.
const MAX_REMEMBERED: usize = 4096;

/// Asks for the count to start afresh.
struct Reset;

struct Counter {
    thread: JoinHandle<()>,
    resets: Sender<Reset>,
    /// What had been counted at each reset.
    counts: Receiver<Vec<Event>>,
}

pub struct WorkingSet {
    interval_ns: u64,
    /// It is started once the target runs.
    running: Option<Counter>,
}

impl WorkingSet {
    pub fn new(interval_ns: u64) -> Self {
        Self { interval_ns, running: None }
    }
}

impl Source for WorkingSet {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        self.attend(run)
    }

    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        if self.running.is_none() && run.supervisor.has_started() && run.is_past_delay() {
            let child = run.supervisor.child_pid();
            let target = child.map_or(run.plan.target.clone(), |pid| Target::Processes(vec![pid]));
            // A command that has only just started has touched nothing before.
            let is_fresh = child.is_some() && run.plan.delay_ns == 0;
            let recording = run.recording.clone();
            let meter =
                Meter::new(run.procfs.clone(), target, recording.start_ns(), self.interval_ns);
            let ((resets, inbox), (counted, counts)) = (mpsc::channel(), mpsc::channel());
            let builder = std::thread::Builder::new().name("working set".into());
            let thread =
                builder.spawn(move || measure(meter, is_fresh, &inbox, &recording, &counted));
            let thread = thread.map_err(Error::while_trying("start a thread"))?;
            self.running = Some(Counter { thread, resets, counts });
        }
        let is_marked = run.supervisor.take_mark();
        if let Some(Counter { resets, counts, .. }) = &self.running {
            // Sending fails only if the thread has panicked.
            let _ = is_marked.then(|| resets.send(Reset));
            counts.try_iter().for_each(|events| run.supervisor.listener.show_working_set(events));
        }
        Ok(())
    }

    /// Counts the last interval.
    fn stop(&mut self, _: &mut Run, _: Stop) {
        if let Some(Counter { thread, resets, .. }) = self.running.take() {
            drop(resets);
            let _ = thread.join();
        }
    }
}

fn measure(
    mut meter: Meter,
    is_fresh: bool,
    inbox: &Receiver<Reset>,
    recording: &Recording,
    counted: &Sender<Vec<Event>>,
) {
    if !is_fresh {
        meter.look();
        meter.begin_interval();
    }
    let (began_ns, mut cost_ns, mut remembered) = (monotonic_ns(), 0, VecDeque::new());
    loop {
        let now_ns = monotonic_ns();
        // The older a process is, the less likely it is to end soon.
        let by_age_ns = ((now_ns - began_ns) / 8).min(meter.interval_ns / 4);
        let pause_ns = SOONEST_LOOK_NS.max(by_age_ns).max(cost_ns * LOOKS_TAKE_ONE_PART_IN);
        let order = inbox.recv_timeout(Duration::from_nanos(
            meter.due_ns().saturating_sub(now_ns).min(pause_ns),
        ));
        let looked_ns = monotonic_ns();
        meter.look();
        cost_ns = monotonic_ns() - looked_ns;
        if matches!(order, Err(RecvTimeoutError::Timeout)) && looked_ns < meter.due_ns() {
            continue;
        }
        let events = meter.events();
        remembered.extend(events.iter().cloned());
        remembered.drain(..remembered.len().saturating_sub(MAX_REMEMBERED));
        recording.write_all(events);
        match order {
            Err(RecvTimeoutError::Disconnected) => return,
            Ok(Reset) => {
                meter.resets += 1;
                meter.begin_interval();
                let _ = counted.send(std::mem::take(&mut remembered).into());
            }
            _ => meter.begin_interval(),
        }
    }
}
