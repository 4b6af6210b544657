//! Every instruction that the threads of another process run, as Intel PT packets.
//!
//! They come from the CPU where it has Intel PT, and otherwise from a translator. Each thread has a
//! ring that keeps its newest packets, which libipt or any other decoder can read.
//!
//! ```no_run
//! use coreglass::trace::{Engine, Options, Tracer};
//!
//! let tracer = Tracer::attach(4242, Engine::Auto)?;
//! let id = tracer.start_process(Options::new().buffer_size(1 << 20))?;
//! std::thread::sleep(std::time::Duration::from_millis(100));
//! let packets = tracer.read_data(id, Some(4242), 0, usize::MAX)?;
//! tracer.stop(id)?;
//! # Ok::<(), coreglass::trace::Error>(())
//! ```

mod error;
mod worker;

use coreglass_control::{Config, Owner, Part, part_at};
pub use error::Error;
use worker::Worker;

/// What makes the packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// The CPU if it can, and otherwise the translator.
    Auto,
    /// The CPU.
    IntelPt,
    /// The translator, which slows the process from attaching on.
    Software,
}

/// What one start has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TraceId(u64);

/// How to trace. Sizes are rounded up to a power of two, of at least a page and at most 1 GiB.
#[derive(Clone, Copy, Debug)]
pub struct Options(Config);

impl Options {
    /// 64 KiB of packets for each thread, with time stamps.
    pub fn new() -> Self {
        Self(Config::of_size(64 << 10))
    }

    /// The bytes of packets to keep for each thread.
    pub fn buffer_size(self, buffer_size: usize) -> Self {
        Self(Config { buffer_size, ..self.0 })
    }

    /// The bytes of metadata to keep for each thread.
    pub fn metadata_size(self, metadata_size: usize) -> Self {
        Self(Config { metadata_size, ..self.0 })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// How a trace is being made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Configuration {
    /// It is never [`Engine::Auto`].
    pub engine: Engine,
    /// As it was rounded.
    pub buffer_size: usize,
    /// Likewise.
    pub metadata_size: usize,
    /// Those that are in it now.
    pub threads: Vec<u32>,
    /// The family, model and stepping, whose errata a decoder must heed. The translator has none.
    pub cpu: Option<(u32, u32, u32)>,
}

/// Holds a process by ptrace. Dropping it lets the process go, and so does the caller's death.
///
/// The process is halted for a moment by each request. A small child of the caller holds it. Where
/// Yama allows only the caller itself to, a thread does: the caller's death may then harm the
/// process, and the caller must not wait for it meanwhile, as that would take its stops.
pub struct Tracer {
    worker: Worker,
    engine: Engine,
}

impl Tracer {
    /// Takes hold of another process. Nothing is kept until a start.
    pub fn attach(pid: u32, engine: Engine) -> Result<Self, Error> {
        use coreglass_control::Engine as Inner;
        if pid == std::process::id() {
            return Err(Error::Unsupported("a process cannot trace itself".into()));
        }
        let (engine, inner) = match engine {
            Engine::IntelPt => (engine, Inner::IntelPt),
            Engine::Auto if Inner::best().0 == Inner::IntelPt => (Engine::IntelPt, Inner::IntelPt),
            _ => (Engine::Software, Inner::Software),
        };
        Ok(Self { worker: Worker::start(inner, pid)?, engine })
    }

    /// Starts to trace one thread.
    pub fn start_thread(&self, tid: u32, options: Options) -> Result<TraceId, Error> {
        self.worker
            .run(move |traces, recorder| traces.start(recorder, Some(tid), options.0))
            .map(TraceId)
    }

    /// Starts to trace all threads that there are and will be.
    pub fn start_process(&self, options: Options) -> Result<TraceId, Error> {
        self.worker
            .run(move |traces, recorder| traces.start(recorder, None, options.0))
            .map(TraceId)
    }

    /// Ends a trace, and drops its packets.
    pub fn stop(&self, id: TraceId) -> Result<(), Error> {
        self.worker.run(move |traces, recorder| traces.stop(recorder, id.0, None))
    }

    /// The same for one of its threads.
    pub fn stop_thread(&self, id: TraceId, tid: u32) -> Result<(), Error> {
        self.worker.run(move |traces, recorder| traces.stop(recorder, id.0, Some(tid)))
    }

    /// At most `length` bytes of a thread's packets, from `offset` after the oldest. A trace of one
    /// thread needs no `tid`. The ring moves on between calls, and may start inside a packet.
    pub fn read_data(
        &self,
        id: TraceId,
        tid: Option<u32>,
        offset: usize,
        length: usize,
    ) -> Result<Vec<u8>, Error> {
        self.read(Part::Packets, (id, tid), offset, length)
    }

    /// The same of the kernel's perf records of its mappings and names. The translator has none.
    pub fn read_metadata(
        &self,
        id: TraceId,
        tid: Option<u32>,
        offset: usize,
        length: usize,
    ) -> Result<Vec<u8>, Error> {
        self.read(Part::Metadata, (id, tid), offset, length)
    }

    fn read(
        &self,
        part: Part,
        (id, tid): (TraceId, Option<u32>),
        offset: usize,
        length: usize,
    ) -> Result<Vec<u8>, Error> {
        self.worker.run(move |traces, recorder| {
            Ok(part_at(
                &traces.read(recorder, id.0, tid.map(Owner::Thread), part)?,
                offset,
                length,
            )?
            .into())
        })
    }

    /// How a trace is being made.
    pub fn configuration(&self, id: TraceId) -> Result<Configuration, Error> {
        let engine = self.engine;
        self.worker.run(move |traces, recorder| {
            let (trace, cpu) = (traces.get(id.0, None)?, recorder.processor());
            let tid =
                |owner: &Owner| if let Owner::Thread(tid) = *owner { Some(tid) } else { None };
            Ok(Configuration {
                engine,
                buffer_size: trace.config.buffer_size,
                metadata_size: trace.config.metadata_size,
                threads: trace.owners.iter().filter_map(tid).collect(),
                cpu: (cpu.family != 0).then_some((cpu.family, cpu.model, cpu.stepping)),
            })
        })
    }
}
