//! Counts touched pages on a thread of its own, because walking a large process takes long.

mod meter;

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::Event;
use coreglass_model::units::MILLISECOND;
use coreglass_session::Supervisor;
use meter::Meter;

use crate::Target;
use crate::pipeline::Inlet;
use crate::session::Setting;

/// A process takes its page tables with it when it ends, so they are also looked at within an
/// interval: this soon at the earliest, and for at most this share of the time.
const SOONEST_LOOK_NS: u64 = 5 * MILLISECOND;
const LOOKS_TAKE_ONE_PART_IN: u64 = 50;
/// What SIGUSR1 prints is made from at most this many of the latest events.
const MAX_REMEMBERED: usize = 4096;

enum Order {
    /// The target runs.
    Begin,
    Reset,
}

pub struct WorkingSet {
    orders: Sender<Order>,
    /// What had been counted at each reset.
    counts: Receiver<Vec<Event>>,
    has_begun: std::cell::Cell<bool>,
    thread: JoinHandle<()>,
}

impl WorkingSet {
    pub fn start(
        setting: &Setting,
        start_ns: u64,
        interval_ns: u64,
        inlet: Inlet,
    ) -> io::Result<Self> {
        let target =
            setting.child_pid.map_or(setting.target.clone(), |pid| Target::Processes(vec![pid]));
        // A command that has only just started has touched nothing before.
        let is_fresh = setting.child_pid.is_some() && setting.options.delay_ns == 0;
        let meter = Meter::new(setting.procfs.clone(), target, start_ns, interval_ns);
        let ((orders, inbox), (counted, counts)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("working set".into()).spawn(move || {
            if wait_for_start(&inbox, start_ns) {
                measure(meter, is_fresh, &inbox, &inlet, &counted);
            }
        })?;
        Ok(Self { orders, counts, has_begun: false.into(), thread })
    }

    /// Passes on the start of the target and SIGUSR1, and the answer to that.
    pub fn attend(&self, supervisor: &mut Supervisor) {
        // Sending fails only if the thread has panicked.
        if supervisor.has_started() && !self.has_begun.replace(true) {
            let _ = self.orders.send(Order::Begin);
        }
        if supervisor.take_mark() && self.has_begun.get() {
            let _ = self.orders.send(Order::Reset);
        }
        self.counts.try_iter().for_each(|events| supervisor.listener.show_working_set(events));
    }

    /// Counts the last interval.
    pub fn finish(self) {
        drop(self.orders);
        let _ = self.thread.join();
    }
}

fn next_order(inbox: &Receiver<Order>, until_ns: u64) -> Result<Order, RecvTimeoutError> {
    inbox.recv_timeout(Duration::from_nanos(until_ns.saturating_sub(monotonic_ns())))
}

/// False if the recording ends first.
fn wait_for_start(inbox: &Receiver<Order>, start_ns: u64) -> bool {
    let mut order = inbox.recv().map_err(RecvTimeoutError::from);
    // Before the start there is nothing to reset, but a reset just after it must not be lost.
    while order.is_ok() && monotonic_ns() < start_ns {
        order = next_order(inbox, start_ns);
    }
    !matches!(order, Err(RecvTimeoutError::Disconnected))
}

fn measure(
    mut meter: Meter,
    is_fresh: bool,
    inbox: &Receiver<Order>,
    inlet: &Inlet,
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
        let order = next_order(inbox, meter.due_ns().min(now_ns + pause_ns));
        let looked_ns = monotonic_ns();
        meter.look();
        cost_ns = monotonic_ns() - looked_ns;
        if matches!(order, Err(RecvTimeoutError::Timeout)) && looked_ns < meter.due_ns() {
            continue;
        }
        let events = meter.events();
        remembered.extend(events.iter().cloned());
        remembered.drain(..remembered.len().saturating_sub(MAX_REMEMBERED));
        inlet.send(events);
        match order {
            Err(RecvTimeoutError::Disconnected) => return,
            Ok(Order::Reset) => {
                meter.resets += 1;
                meter.begin_interval();
                let _ = counted.send(std::mem::take(&mut remembered).into());
            }
            _ => meter.begin_interval(),
        }
    }
}
