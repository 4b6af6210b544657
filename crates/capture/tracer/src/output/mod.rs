//! Takes threads' packets to the recording: it compresses them on other CPUs, or keeps them in rings.

mod packer;
mod rings;

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use coreglass_linux::system::Ticks;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Packets};
use coreglass_pt::{Image, joined};
use coreglass_recorder::Recording;
use packer::Packer;
use rings::Rings;
pub(crate) use rings::Stretch;

use crate::arena::Arena;
use crate::lock;
use crate::tokens::{Between, Meanings};

const MAX_PACKERS: usize = 8;
/// Stretches that may wait for a packer. A thread that gets further ahead waits in the gate.
const QUEUE: usize = 4;

/// How much to keep.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Tracing should stop once the file is this large.
    pub file_size: u64,
    /// Keep only this many bytes of each thread's last packets.
    pub ring_size: Option<u64>,
}

/// Tokens that are still in a thread's buffer, which it must leave alone until it hears from `returned`.
pub(crate) struct Loan {
    pub arena: Arc<Arena>,
    pub range: Range<usize>,
    pub meanings: Meanings,
    pub between: Between,
    /// When the thread began to log them.
    pub since_ticks: u64,
    /// It takes the number of the thread's next stretch.
    pub returned: Sender<u64>,
}

/// A stretch to pack. With a loan, that is its start, and there may be enough for several.
type Job = (Stretch, Option<Loan>);

#[derive(Default)]
struct SharedRings {
    /// Set if only each thread's last packets are kept: how many bytes of them.
    size: Option<AtomicU64>,
    stretches: Mutex<Rings>,
}

impl SharedRings {
    fn new(size: Option<u64>) -> Arc<Self> {
        Arc::new(Self { size: size.map(Into::into), ..Self::default() })
    }

    /// Gives the stretch back if there are no rings.
    fn take(&self, stretch: Stretch) -> Option<Stretch> {
        let Some(size) = &self.size else { return Some(stretch) };
        lock(&self.stretches).add(stretch, size.load(Ordering::Relaxed));
        None
    }
}

#[derive(Default)]
struct Inner {
    /// A thread's stretches all go to one packer, which keeps them in order. `None` ends it.
    queues: OnceLock<Vec<SyncSender<Option<Job>>>>,
    packers: Mutex<Vec<JoinHandle<()>>>,
    rings: Arc<SharedRings>,
    /// Where there is no file: the code, which is needed to cut a stretch short.
    image: Option<Mutex<Image>>,
}

/// The way to a recording for packets. Any thread may use a clone of it.
#[derive(Clone)]
pub struct Output {
    pub(crate) recording: Recording,
    pub(crate) ticks: Ticks,
    inner: Arc<Inner>,
}

impl Output {
    /// With a `ring_size`, only each thread's last packets are written, at the end.
    pub fn new(recording: Recording, ring_size: Option<u64>) -> Self {
        let inner = Inner { rings: SharedRings::new(ring_size), ..Inner::default() };
        Self { recording, ticks: Ticks::start(), inner: inner.into() }
    }

    /// Keeps only code and each thread's last packets, in memory.
    pub fn in_memory() -> Self {
        let inner = Inner {
            rings: SharedRings::new(Some(0)),
            image: Some(Mutex::default()),
            ..Inner::default()
        };
        Self { recording: Recording::nameless(), ticks: Ticks::start(), inner: inner.into() }
    }

    fn start_packer(&self) -> io::Result<SyncSender<Option<Job>>> {
        let (queue, jobs) = mpsc::sync_channel::<Option<Job>>(QUEUE);
        let (recording, rings) = (self.recording.clone(), self.inner.rings.clone());
        let thread = std::thread::Builder::new().name("packer".into()).spawn(move || {
            let work = |mut packer: Packer| {
                jobs.iter().map_while(|job| job).try_for_each(|job| packer.work_on(job))
            };
            Packer::new(&recording, &rings)
                .and_then(work)
                .unwrap_or_else(|error| recording.fail(error));
        })?;
        lock(&self.inner.packers).push(thread);
        Ok(queue)
    }

    /// Makes every ring hold at least so many bytes.
    pub fn widen_rings(&self, size: u64) {
        self.inner
            .rings
            .size
            .iter()
            .for_each(|ring_size| _ = ring_size.fetch_max(size, Ordering::Relaxed));
    }

    /// The last `size` bytes of a thread's ring and its `open` stretch, as one stream.
    pub(crate) fn tail(&self, thread: u32, open: Option<Stretch>, size: usize) -> Vec<u8> {
        let Some(image) = &self.inner.image else { return Vec::new() };
        let rings = lock(&self.inner.rings.stretches);
        let closed = rings.newest_first(thread);
        let newest_first =
            open.iter().chain(closed).map(|(header, packets)| (header.clone(), packets));
        joined::tail(&*lock(image), newest_first, size)
    }

    pub(crate) fn empty_ring(&self, thread: u32) {
        lock(&self.inner.rings.stretches).empty(thread);
    }

    /// Keeps a thread's stretches from the `first` on, whatever the size of its ring.
    pub(crate) fn pin(&self, thread: u32, first: Option<u64>) {
        lock(&self.inner.rings.stretches).pin(thread, first);
    }

    pub(crate) fn copy_stretches(&self, thread: u32, range: Range<u64>) -> Vec<Packets> {
        let copied = lock(&self.inner.rings.stretches).copy(thread, range);
        copied.map_err(|error| self.recording.fail(error)).unwrap_or_default()
    }

    pub(crate) fn is_in_memory(&self) -> bool {
        self.inner.image.is_some()
    }

    /// The time since the recording began.
    pub fn now_ns(&self) -> u64 {
        self.recording.now_ns()
    }

    /// Adds an event.
    pub fn write(&self, event: impl Into<Event>) {
        let event = event.into();
        match &self.inner.image {
            Some(image) => drop(lock(image).take(event)),
            None => self.recording.write(event),
        }
    }

    pub(crate) fn packets(&self, stretch: Stretch, loan: Option<Loan>) {
        let unkept = if loan.is_some() { Some(stretch) } else { self.inner.rings.take(stretch) };
        if let Some(stretch) = unkept {
            self.pack(stretch, loan);
        }
    }

    fn pack(&self, stretch: Stretch, loan: Option<Loan>) {
        let queues = self.inner.queues.get_or_init(|| {
            let cpus = std::thread::available_parallelism().map_or(1, usize::from);
            let started = (0..cpus.min(MAX_PACKERS)).map(|_| self.start_packer());
            started
                .collect::<io::Result<_>>()
                .map_err(|error| self.recording.fail(error))
                .unwrap_or_default()
        });
        if let Some(index) = (stretch.0.thread as usize).checked_rem(queues.len()) {
            // It fails only once the recording is finished.
            let _ = queues[index].send(Some((stretch, loan)));
        }
    }

    /// Writes the rings and the stretches that were `kept` beside them, and waits until all packets
    /// are in the recording.
    pub(crate) fn finish(&self, kept: Vec<Packets>) {
        match std::mem::take(&mut *lock(&self.inner.rings.stretches)).finish(kept) {
            Ok(stretches) => self.recording.write_all(stretches.map(Event::from)),
            Err(error) => self.recording.fail(error),
        }
        self.inner.queues.get().into_iter().flatten().for_each(|queue| drop(queue.send(None)));
        let packers = std::mem::take(&mut *lock(&self.inner.packers));
        if packers.into_iter().filter_map(|packer| packer.join().err()).count() > 0 {
            self.write(Caveat::RecorderFailed);
        }
    }
}
