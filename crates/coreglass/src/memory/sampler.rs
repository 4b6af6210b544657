//! Starting, pausing and stopping.

use std::io;
use std::sync::{Arc, Mutex};

use coreglass_linux::sysfs::Sysfs;
use coreglass_memory::events::{Pace, Wish};
use coreglass_memory::measurement::{Measurement, lock};
use coreglass_memory::thread::{self, Drained};

use super::{Method, Profile, Sample};

const USUAL_RATE_HZ: u64 = 997;

type Handler = Box<dyn FnMut(&[Sample]) + Send>;

/// What to sample. By default that is the calling thread's loads and stores, 997 times a second.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    wish: Wish,
    tids: Option<Vec<u32>>,
}

impl Default for Options {
    fn default() -> Self {
        let pace = Pace::Hertz(USUAL_RATE_HZ);
        Self { wish: Wish { loads: true, stores: true, min_latency: None, pace }, tids: None }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// These threads instead, each by its [`thread_id`](crate::thread_id).
    pub fn threads(self, tids: impl IntoIterator<Item = u32>) -> Self {
        Self { tids: Some(tids.into_iter().collect()), ..self }
    }

    /// Whether to sample loads.
    pub fn loads(self, loads: bool) -> Self {
        Self { wish: Wish { loads, ..self.wish }, ..self }
    }

    /// Whether to sample stores.
    pub fn stores(self, stores: bool) -> Self {
        Self { wish: Wish { stores, ..self.wish }, ..self }
    }

    /// About how often a second to sample each thread. The timer goes up to 4,000.
    pub fn rate_hz(self, rate_hz: u32) -> Self {
        Self { wish: Wish { pace: Pace::Hertz(rate_hz.max(1).into()), ..self.wish }, ..self }
    }

    /// Hardware is to sample only loads that take at least so many cycles. On Intel it is 30 unless set.
    pub fn min_latency(self, cycles: u32) -> Self {
        Self { wish: Wish { min_latency: Some(cycles), ..self.wish }, ..self }
    }

    /// Starts sampling, and keeps the samples until they are taken.
    pub fn start(&self) -> io::Result<Sampler> {
        self.open(None)
    }

    /// Starts sampling, and hands over the samples as they come, one thread's at a time. `handler`
    /// runs on a thread of the library's, or within a call to the sampler.
    pub fn start_with(
        &self,
        handler: impl FnMut(&[Sample]) + Send + 'static,
    ) -> io::Result<Sampler> {
        self.open(Some(Box::new(handler)))
    }

    fn open(&self, mut handler: Option<Handler>) -> io::Result<Sampler> {
        let tids = self.tids.clone().unwrap_or_else(|| vec![crate::thread_id()]);
        if tids.is_empty() || !(self.wish.loads || self.wish.stores) {
            let cause = "there is nothing to sample: no thread, or neither loads nor stores";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        let chosen = thread::Method::choose(&Sysfs::default(), self.wish, libc::CLOCK_MONOTONIC)
            .usable_on(&tids);
        let method = Method::of(chosen.unit.clone());
        let profile = Arc::new(Mutex::new(empty(method)));
        let own = profile.clone();
        let sink = move |_, Drained { samples, lost, without_address, .. }| {
            let mut samples = Vec::from_iter(samples.into_iter().map(Sample::of));
            if let Some(handler) = handler.as_mut().filter(|_| !samples.is_empty()) {
                handler(&std::mem::take(&mut samples));
            }
            let mut profile = lock(&own);
            profile.samples.extend(samples);
            profile.lost += lost;
            profile.without_address += without_address;
        };
        let measurement = Measurement::open(&chosen, &tids, Box::new(sink)).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot sample threads {tids:?}: {error}"))
        })?;
        measurement.set_enabled(true)?;
        Ok(Sampler { measurement, profile })
    }
}

fn empty(method: Method) -> Profile {
    Profile { method, samples: Vec::new(), lost: 0, without_address: 0 }
}

/// Threads that are being sampled. Dropping it stops that.
#[must_use = "dropping it stops the sampling"]
pub struct Sampler {
    measurement: Arc<Measurement>,
    profile: Arc<Mutex<Profile>>,
}

impl Sampler {
    /// How it samples.
    pub fn method(&self) -> Method {
        lock(&self.profile).method.clone()
    }

    /// Takes no more samples until [`Self::resume`].
    pub fn pause(&self) -> io::Result<()> {
        self.measurement.set_enabled(false)
    }

    /// Goes on after [`Self::pause`].
    pub fn resume(&self) -> io::Result<()> {
        self.measurement.set_enabled(true)
    }

    /// All since the start, or since this was last called.
    pub fn take(&self) -> Profile {
        self.measurement.deliver();
        let fresh = empty(self.method());
        let mut profile = std::mem::replace(&mut *lock(&self.profile), fresh);
        profile.samples.sort_by_key(|sample| sample.time_ns);
        profile
    }

    /// Ends the sampling, and gives what has not been taken.
    pub fn stop(self) -> io::Result<Profile> {
        self.pause().map(|()| self.take())
    }
}

impl std::fmt::Debug for Sampler {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Sampler").field("method", &self.method()).finish_non_exhaustive()
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        let _ = self.pause();
    }
}
