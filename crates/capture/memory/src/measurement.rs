//! Keeps the rings of sampled threads drained, from one thread for the whole process.
//!
//! It is one for all because some programs start a measurement in every new thread, ours included.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use coreglass_linux::signals;
use coreglass_linux::system::{Waker, Watchlist, thread_id};

use crate::PerProcess;
use crate::thread::{Drained, Method, ThreadSampler};

/// How long a sample waits in a ring that is far from full.
const INTERVAL: Duration = Duration::from_millis(10);

/// A panic in a caller's handler leaves nothing half done that matters here.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Pump {
    watchlist: Watchlist,
    waker: Waker,
    measurements: Mutex<Vec<Weak<Measurement>>>,
    has_thread: AtomicBool,
    /// It sleeps until it is woken.
    is_idle: AtomicBool,
}

impl Pump {
    fn running() -> io::Result<&'static Self> {
        static PUMP: PerProcess<Pump> = PerProcess::new();
        let pump = PUMP.get(|| {
            let (watchlist, waker) = (Watchlist::new()?, Waker::new()?);
            watchlist.add(waker.as_fd())?;
            let (measurements, has_thread, is_idle) = Default::default();
            io::Result::Ok(Self { watchlist, waker, measurements, has_thread, is_idle })
        })?;
        if !pump.has_thread.swap(true, Ordering::SeqCst) {
            let builder = std::thread::Builder::new().name("coreglass".into());
            signals::while_blocked(|| builder.spawn(|| pump.run()))
                .inspect_err(|_| pump.has_thread.store(false, Ordering::SeqCst))?;
        }
        Ok(pump)
    }

    fn run(&self) {
        coreglass_linux::system::prefer_prompt_wakeups();
        loop {
            self.is_idle.store(true, Ordering::SeqCst);
            self.waker.clear();
            let mut enabled =
                Vec::from_iter(lock(&self.measurements).iter().filter_map(Weak::upgrade));
            enabled.retain(|measurement| measurement.is_enabled.load(Ordering::SeqCst));
            let timeout = (!enabled.is_empty()).then_some(INTERVAL);
            self.is_idle.store(timeout.is_none(), Ordering::SeqCst);
            enabled.into_iter().for_each(|measurement| {
                drop(catch_unwind(AssertUnwindSafe(|| measurement.deliver())))
            });
            // It fails only if the program has closed our descriptor.
            if self.watchlist.wait(timeout).is_err() {
                std::thread::sleep(INTERVAL);
            }
        }
    }
}

/// Takes what has come of the thread with this index. It may use the measurement.
pub type Sink = Box<dyn FnMut(usize, Drained) + Send>;

/// Some threads that are being sampled.
pub struct Measurement {
    pump: &'static Pump,
    pid: u32,
    samplers: Mutex<Vec<ThreadSampler>>,
    is_enabled: AtomicBool,
    sink: Mutex<Sink>,
    /// The thread that is in the sink, or 0.
    deliverer: AtomicU32,
}

impl Measurement {
    /// It starts switched off.
    pub fn open(method: &Method, tids: &[u32], sink: Sink) -> io::Result<Arc<Self>> {
        let samplers: Vec<_> =
            tids.iter().map(|&tid| method.open(tid)).collect::<io::Result<_>>()?;
        let pump = Pump::running()?;
        let mut descriptors = samplers.iter().flat_map(ThreadSampler::descriptors);
        descriptors.try_for_each(|descriptor| pump.watchlist.add(descriptor))?;
        drop(descriptors);
        let (samplers, sink, pid) = (Mutex::new(samplers), Mutex::new(sink), std::process::id());
        let (is_enabled, deliverer) = Default::default();
        let measurement = Arc::new(Self { pump, pid, samplers, is_enabled, sink, deliverer });
        let mut all = lock(&pump.measurements);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&measurement));
        Ok(measurement)
    }

    /// A forked child has the same events, and must leave them to its parent.
    fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }

    /// The first event of each thread.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let first =
            |sampler: &ThreadSampler| sampler.descriptors().next().map_or(-1, |fd| fd.as_raw_fd());
        lock(&self.samplers).iter().map(first).collect()
    }

    /// Once it has been switched off, the sink has had every sample and is not running.
    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        if self.is_inherited() {
            return Ok(());
        }
        self.is_enabled.store(enabled, Ordering::SeqCst);
        let outcome =
            lock(&self.samplers).iter_mut().try_for_each(|sampler| sampler.set_enabled(enabled));
        if !enabled {
            self.deliver();
        } else if self.pump.is_idle.load(Ordering::SeqCst) {
            self.pump.waker.wake();
        }
        outcome
    }

    /// Whether the sink is what called this.
    pub fn is_in_sink(&self) -> bool {
        self.deliverer.load(Ordering::SeqCst) == thread_id()
    }

    /// Passes what waits to the sink. Called from the sink, it does nothing.
    pub fn deliver(&self) {
        struct Leaving<'a>(&'a AtomicU32);
        impl Drop for Leaving<'_> {
            fn drop(&mut self) {
                self.0.store(0, Ordering::SeqCst);
            }
        }

        if self.is_inherited() || self.is_in_sink() {
            return;
        }
        let mut sink = lock(&self.sink);
        self.deliverer.store(thread_id(), Ordering::SeqCst);
        let _leaving = Leaving(&self.deliverer);
        let drained = Vec::from_iter(lock(&self.samplers).iter_mut().map(ThreadSampler::drain));
        for (index, drained) in drained.into_iter().enumerate() {
            if drained != Drained::default() {
                sink(index, drained);
            }
        }
    }
}
