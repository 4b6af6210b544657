//! The recording that all sources of a run write to, with its clock, ids and names.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Finish, Progress};
use coreglass_model::recording::Writer;
use coreglass_symbols::describe::{Request, Worker};

use crate::lock;

/// Sources hold an event back for at most 600 ms, so that the file is never a second behind.
const FLUSH_INTERVAL: Duration = Duration::from_millis(350);

struct Measured(File, Arc<AtomicU64>);

impl Write for Measured {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| _ = self.1.fetch_add(written as u64, Relaxed))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

enum Sink {
    File(Box<Writer<Measured>>),
    Memory(Vec<Event>),
    /// After an error nothing more is written, so that what is there stays readable.
    Closed(io::Result<()>),
}

struct Inner {
    sink: Mutex<Sink>,
    /// It is started by the first request.
    names: Mutex<Option<io::Result<Worker>>>,
    is_file: bool,
    /// Where [`Recording::rewind`] goes back to: the file's size, and how many events it had.
    mark: Mutex<Option<(u64, u64)>>,
    is_closed: AtomicBool,
    size: Arc<AtomicU64>,
    start_ns: AtomicU64,
    /// Up to when the events are complete, unless that has been written.
    reached_ns: AtomicU64,
    modules: AtomicU32,
    threads: AtomicU32,
}

/// A recording that is being made. Any thread may use a clone of it.
#[derive(Clone)]
pub struct Recording(Arc<Inner>);

impl Recording {
    /// One that goes into `file`.
    pub fn create(file: File) -> io::Result<Self> {
        let size = Arc::<AtomicU64>::default();
        Ok(Self::new(Sink::File(Writer::new(Measured(file, size.clone()))?.into()), size))
    }

    /// One whose events wait for [`Self::take`].
    pub fn in_memory() -> Self {
        Self::new(Sink::Memory(Vec::new()), Arc::default())
    }

    /// The same, with no answers to [`Self::describe`].
    pub fn nameless() -> Self {
        let recording = Self::in_memory();
        *lock(&recording.0.names) = Some(Err(io::ErrorKind::Unsupported.into()));
        recording
    }

    fn new(sink: Sink, size: Arc<AtomicU64>) -> Self {
        let (names, mark, is_closed, reached_ns, modules, threads) = Default::default();
        let (is_file, start_ns) = (matches!(sink, Sink::File(_)), monotonic_ns().into());
        let sink = Mutex::new(sink);
        Self(Arc::new(Inner {
            sink,
            names,
            is_file,
            mark,
            is_closed,
            size,
            start_ns,
            reached_ns,
            modules,
            threads,
        }))
    }

    /// Makes `start_ns` on the monotonic clock its time zero, and keeps the file up to date from now on.
    pub fn start(&self, start_ns: u64) -> io::Result<()> {
        self.0.start_ns.store(start_ns, Relaxed);
        self.flush();
        if let Sink::Closed(outcome) = &mut *lock(&self.0.sink) {
            return std::mem::replace(outcome, Ok(()));
        }
        let weak = Arc::downgrade(&self.0);
        let flush = move || {
            std::thread::sleep(FLUSH_INTERVAL);
            weak.upgrade()
                .map(Self)
                .inspect(Self::flush)
                .is_some_and(|recording| !recording.is_closed())
        };
        std::thread::Builder::new().name("flusher".into()).spawn(move || while flush() {}).map(drop)
    }

    /// Its time zero, on the monotonic clock.
    pub fn start_ns(&self) -> u64 {
        self.0.start_ns.load(Relaxed)
    }

    /// The time since then.
    pub fn now_ns(&self) -> u64 {
        monotonic_ns().saturating_sub(self.start_ns())
    }

    /// An id that no other module has.
    pub fn new_module_id(&self) -> u32 {
        self.0.modules.fetch_add(1, Relaxed) + 1
    }

    /// An id that no other thread has.
    pub fn new_thread_id(&self) -> u32 {
        self.0.threads.fetch_add(1, Relaxed) + 1
    }

    /// Adds an event.
    pub fn write(&self, event: impl Into<Event>) {
        self.write_all([event.into()]);
    }

    /// Adds events.
    pub fn write_all(&self, events: impl IntoIterator<Item = Event>) {
        let mut sink = lock(&self.0.sink);
        let outcome = match &mut *sink {
            Sink::File(writer) => events.into_iter().try_for_each(|event| writer.write(&event)),
            Sink::Memory(kept) => return kept.extend(events),
            Sink::Closed(_) => return,
        };
        outcome.unwrap_or_else(|error| self.close(&mut sink, Err(error)));
    }

    /// Ends the writing because a source has failed.
    pub fn fail(&self, error: io::Error) {
        self.flush();
        let mut sink = lock(&self.0.sink);
        if !matches!(*sink, Sink::Closed(_)) {
            self.close(&mut sink, Err(error));
        }
    }

    fn close(&self, sink: &mut Sink, outcome: io::Result<()>) {
        outcome.iter().for_each(|()| log::debug!("the recording is complete"));
        outcome.as_ref().err().into_iter().for_each(|error| log::warn!("writing failed: {error}"));
        *sink = Sink::Closed(outcome);
        self.0.is_closed.store(true, Relaxed);
    }

    /// Has names, lines and code looked up in the background, and adds those that are ready.
    pub fn describe(&self, requests: Vec<Request>) {
        let (mut names, mut events) = (lock(&self.0.names), Vec::new());
        if !requests.is_empty() {
            names.get_or_insert_with(|| Worker::start(Procfs::default(), self.0.is_file));
        }
        if let Some(Ok(worker)) = &*names {
            worker.exchange(requests, &mut events);
        }
        self.write_all(events);
    }

    /// Waits for all that has been asked of [`Self::describe`].
    pub fn finish_names(&self) {
        let names = lock(&self.0.names).take();
        let finish = |worker: Worker| worker.finish(|events| self.write_all(events));
        if names.is_some_and(|names| !names.is_ok_and(finish)) {
            self.write(Caveat::SymbolsFailed);
        }
    }

    /// Says that all events up to this time of the recording have been written.
    pub fn reach(&self, time_ns: u64) {
        self.0.reached_ns.store(time_ns, Relaxed);
    }

    /// Hands all that is ready to the operating system.
    pub fn flush(&self) {
        self.describe(Vec::new());
        if let time_ns @ 1.. = self.0.reached_ns.swap(0, Relaxed) {
            self.write(Progress { time_ns });
        }
        let mut sink = lock(&self.0.sink);
        if let Sink::File(writer) = &mut *sink {
            writer.flush().unwrap_or_else(|error| self.close(&mut sink, Err(error)));
        }
    }

    /// Notes how far it has got, for [`Self::rewind`]. Gives whether it can go back, which a pipe cannot.
    pub fn mark(&self) -> bool {
        self.flush();
        let Sink::File(writer) = &mut *lock(&self.0.sink) else { return false };
        let count = writer.count();
        let is_plain = writer.rewind(count).0.metadata().is_ok_and(|file| file.is_file());
        *lock(&self.0.mark) = is_plain.then(|| (self.size(), count));
        is_plain
    }

    /// Takes back all that has been written since any mark.
    pub fn rewind(&self) {
        let mut sink = lock(&self.0.sink);
        if let (Sink::File(writer), Some((size, count))) = (&mut *sink, lock(&self.0.mark).take()) {
            let Measured(file, written) = writer.rewind(count);
            written.store(size, Relaxed);
            let outcome = file.set_len(size).and_then(|()| file.seek(SeekFrom::Start(size)));
            outcome.map(drop).unwrap_or_else(|error| self.close(&mut sink, Err(error)));
        }
    }

    /// The events so far, if it is in memory.
    pub fn take(&self) -> Vec<Event> {
        if let Sink::Memory(events) = &mut *lock(&self.0.sink) {
            std::mem::take(events)
        } else {
            Vec::new()
        }
    }

    /// The size of the file.
    pub fn size(&self) -> u64 {
        self.0.size.load(Relaxed)
    }

    /// The most that its size can be after a flush.
    pub fn size_when_flushed(&self) -> u64 {
        let sink = lock(&self.0.sink);
        self.size() + if let Sink::File(writer) = &*sink { writer.unflushed() as u64 } else { 0 }
    }

    /// Whether nothing more is written. Before [`Self::finish`], that is because writing has failed.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed.load(Relaxed)
    }

    /// Writes the last event, and gives the first error that writing has met.
    pub fn finish(&self, finish: Finish) -> io::Result<()> {
        self.0.reached_ns.store(0, Relaxed);
        self.write(finish);
        self.flush();
        let mut sink = lock(&self.0.sink);
        if let Sink::Closed(outcome) = &mut *sink {
            return std::mem::replace(outcome, Ok(()));
        }
        self.close(&mut sink, Ok(()));
        Ok(())
    }
}
