//! Runs a [`Describer`] on its own thread, so that loading symbols never holds up samples.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::thread_cpu_ns;
use coreglass_model::event::Event;
use coreglass_model::units::MILLISECOND;

use super::{Describer, Request};

/// While every CPU is busy, slow work may use this share of one; the rest waits for the end.
const BUSY_SHARE: f64 = 0.005;
/// What the next piece of slow work is assumed to cost, as it cannot be stopped half-way.
const ASSUMED_COST_NS: u64 = 100 * MILLISECOND;
const SLICE: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(200);

/// A describer at work in the background.
pub struct Worker {
    requests: Sender<Vec<Request>>,
    events: Receiver<Vec<Event>>,
    thread: JoinHandle<()>,
}

impl Worker {
    /// `considerate` holds slow work back while it would take a CPU from a running target, and keeps
    /// what system libraries answer for later runs.
    pub fn start(procfs: Procfs, considerate: bool) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel();
        let (outbox, events) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("symbols".into())
            .spawn(move || serve(procfs, considerate, &inbox, &outbox))?;
        Ok(Self { requests, events, thread })
    }

    /// Hands over `requests`, and adds the events that are ready to `out`.
    pub fn exchange(&self, requests: Vec<Request>, out: &mut Vec<Event>) {
        if !requests.is_empty() {
            // It fails only if the thread has died, which `finish` reports.
            let _ = self.requests.send(requests);
        }
        out.extend(self.events.try_iter().flatten());
    }

    /// Passes on the remaining events as they become ready. False if the thread died early.
    pub fn finish(self, each: impl FnMut(Vec<Event>)) -> bool {
        drop(self.requests);
        self.events.into_iter().for_each(each);
        self.thread.join().is_ok()
    }
}

fn serve(
    procfs: Procfs,
    considerate: bool,
    inbox: &Receiver<Vec<Request>>,
    outbox: &Sender<Vec<Event>>,
) {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let started = Instant::now();
    let mut last_busy = started;
    let mut may_work = || {
        // This thread is itself among the runnable ones. One look may fall into a mere pause.
        if procfs.runnable_threads().is_none_or(|runnable| runnable > cpus) {
            last_busy = Instant::now();
        }
        let budget_ns = started.elapsed().as_nanos() as f64 * BUSY_SHARE;
        !considerate
            || last_busy.elapsed() > RETRY * 3 / 2
            || (thread_cpu_ns() + ASSUMED_COST_NS) as f64 <= budget_ns
    };
    let mut describer = Describer {
        procfs: procfs.clone(),
        stored: considerate.then(Default::default),
        ..Describer::default()
    };
    let mut patience = RETRY;
    loop {
        let mut events = Vec::new();
        let closed = match inbox.recv_timeout(patience) {
            Ok(requests) => {
                requests.into_iter().for_each(|request| describer.request(request, &mut events));
                false
            }
            Err(error) => error == RecvTimeoutError::Disconnected,
        };
        // Names go out before slow work starts, so that they are stored within the second.
        let working = events.is_empty() && describer.has_slow_work() && (closed || may_work());
        let slice = Instant::now();
        while working && describer.has_slow_work() && slice.elapsed() < SLICE {
            describer.work(&mut events);
        }
        patience = match describer.has_slow_work() {
            true if working || !events.is_empty() => Duration::ZERO,
            true => RETRY,
            false => Duration::MAX,
        };
        let heard = events.is_empty() || outbox.send(events).is_ok();
        if !heard || (closed && !describer.has_slow_work()) {
            return;
        }
    }
}
