//! Takes threads' packets to the recording: it compresses them on other CPUs, or keeps them in rings.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use coreglass_linux::system::Ticks;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Packets};
use coreglass_pt::stretch::Packer;
use coreglass_pt::{Image, joined};
use coreglass_recorder::Recording;

use crate::arena::Arena;
use crate::lock;
use crate::rings::{Rings, Stretch};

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

/// Packets that are still in a thread's buffer, which it must leave alone until this is dropped.
pub(crate) struct Loan {
    pub arena: Arc<Arena>,
    pub range: Range<usize>,
    pub _returned: Sender<()>,
}

/// A stretch to pack, whose packets go on in the loan.
type Job = (Stretch, Option<Loan>);

#[derive(Default)]
struct Inner {
    /// A thread's stretches all go to one packer, which keeps them in order. `None` ends it.
    queues: OnceLock<Vec<SyncSender<Option<Job>>>>,
    packers: Mutex<Vec<JoinHandle<()>>>,
    /// Set if only each thread's last packets are kept: how many bytes of them.
    ring_size: Option<AtomicU64>,
    rings: Mutex<Rings>,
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
        let inner = Inner { ring_size: ring_size.map(Into::into), ..Inner::default() };
        Self { recording, ticks: Ticks::start(), inner: inner.into() }
    }

    /// Keeps only code and each thread's last packets, in memory.
    pub fn in_memory() -> Self {
        let inner =
            Inner { ring_size: Some(0.into()), image: Some(Mutex::default()), ..Inner::default() };
        Self { recording: Recording::nameless(), ticks: Ticks::start(), inner: inner.into() }
    }

    fn start_packer(&self) -> io::Result<SyncSender<Option<Job>>> {
        let (queue, stretches) = mpsc::sync_channel::<Option<Job>>(QUEUE);
        let (recording, mut packer) = (self.recording.clone(), Packer::new()?);
        let thread = std::thread::Builder::new().name("packer".into()).spawn(move || {
            let mut packets = Vec::new();
            while let Ok(Some(((header, start), loan))) = stretches.recv() {
                packets.clear();
                packets.extend(start);
                loan.into_iter().for_each(|loan| loan.arena.read(loan.range, &mut packets));
                match packer.pack(&packets) {
                    Ok(packed) => recording.write(Packets { packed, ..header }),
                    Err(error) => recording.fail(error),
                }
            }
        })?;
        lock(&self.inner.packers).push(thread);
        Ok(queue)
    }

    /// Makes every ring hold at least so many bytes.
    pub fn widen_rings(&self, size: u64) {
        self.inner
            .ring_size
            .iter()
            .for_each(|ring_size| _ = ring_size.fetch_max(size, Ordering::Relaxed));
    }

    /// The last `size` bytes of a thread's ring and its `open` stretch, as one stream.
    pub(crate) fn tail(&self, thread: u32, open: Option<Stretch>, size: usize) -> Vec<u8> {
        let Some(image) = &self.inner.image else { return Vec::new() };
        let rings = lock(&self.inner.rings);
        let closed = rings.newest_first(thread);
        let newest_first =
            open.iter().chain(closed).map(|(header, packets)| (header.clone(), packets));
        joined::tail(&*lock(image), newest_first, size)
    }

    pub(crate) fn empty_ring(&self, thread: u32) {
        lock(&self.inner.rings).empty(thread);
    }

    /// Keeps a thread's stretches from the `first` on, whatever the size of its ring.
    pub(crate) fn pin(&self, thread: u32, first: Option<u64>) {
        lock(&self.inner.rings).pin(thread, first);
    }

    pub(crate) fn copy_stretches(&self, thread: u32, range: Range<u64>) -> Vec<Packets> {
        let copied = lock(&self.inner.rings).copy(thread, range);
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

    pub(crate) fn packets(&self, header: Packets, mut packets: Vec<u8>, loan: Option<Loan>) {
        let Some(ring_size) = &self.inner.ring_size else {
            return self.pack((header, packets), loan);
        };
        let ring_size = ring_size.load(Ordering::Relaxed);
        loan.into_iter().for_each(|loan| loan.arena.read(loan.range, &mut packets));
        lock(&self.inner.rings).add((header, packets), ring_size);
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
        match std::mem::take(&mut *lock(&self.inner.rings)).finish(kept) {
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
