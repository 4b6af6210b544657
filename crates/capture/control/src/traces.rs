//! Which threads are traced under which id, whatever does the tracing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use coreglass_linux::error_text;
use coreglass_linux::system::page_size;
use coreglass_model::event::Processor;
use coreglass_model::order::ordered_set;

use crate::Owner;

const LARGEST_BUFFER: usize = 1 << 30;

/// It is never given twice, and never 0.
pub type TraceId = u64;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Error {
    #[error("thread {0} is already traced")]
    AlreadyTraced(u32),
    #[error("thread {0} is not traced")]
    NotTraced(u32),
    #[error("no trace has the id {0}")]
    UnknownId(TraceId),
    #[error("the offset {offset} is past the end of the {size} bytes that there are")]
    BadOffset { offset: usize, size: usize },
    #[error("{0}")]
    Unsupported(String),
    #[error("the process has no thread {0}")]
    NoSuchThread(u32),
    #[error("{}", error_text(.0))]
    System(#[from] io::Error),
}

/// How to trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The bytes of packets that each buffer keeps.
    pub buffer_size: usize,
    /// The same for the kernel's records about it.
    pub metadata_size: usize,
    /// A buffer for each CPU, rather than for each thread.
    pub per_cpu: bool,
    /// With time stamps. The translator always has them.
    pub timestamps: bool,
    /// A sync point comes about every 2 to the power of 11 and this bytes.
    pub psb_period: Option<u32>,
    /// The most bytes for all buffers of a process. A new thread that would pass it is not traced.
    pub total_limit: Option<usize>,
}

impl Config {
    /// Buffers for threads, with time stamps.
    pub fn of_size(buffer_size: usize) -> Self {
        Self {
            buffer_size,
            metadata_size: 0,
            per_cpu: false,
            timestamps: true,
            psb_period: None,
            total_limit: None,
        }
    }

    fn rounded(self) -> Result<Self, Error> {
        let round = |size: usize| match size {
            ..=LARGEST_BUFFER => Ok(size.max(page_size()).next_power_of_two()),
            _ => Err(Error::Unsupported(format!("a buffer holds at most 1 GiB, not {size} bytes"))),
        };
        Ok(Self {
            buffer_size: round(self.buffer_size)?,
            metadata_size: round(self.metadata_size)?,
            ..self
        })
    }
}

/// What a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Intel PT packets.
    Packets,
    /// The kernel's records: of mappings for a thread, and of switches for a CPU.
    Metadata,
}

/// Keeps buffers. The threads concerned are halted for each call.
pub trait Recorder {
    /// The process's threads.
    fn threads(&self) -> Vec<u32>;
    /// The CPUs, if each can have a buffer.
    fn cpus(&self) -> Result<Vec<u32>, Error> {
        Err(Error::Unsupported(
            "a buffer for each CPU needs Intel PT; trace threads instead".into(),
        ))
    }
    /// The CPU that the packets are of.
    fn processor(&self) -> Processor {
        Processor::default()
    }
    /// The process runs on, or has halted. Buffers for CPUs would fill with other programs then.
    fn set_running(&mut self, _is_running: bool) {}
    /// Starts an empty buffer.
    fn start(&mut self, owner: Owner, config: &Config) -> Result<(), Error>;
    /// Drops it. Its thread may have ended.
    fn stop(&mut self, owner: Owner);
    /// All that it holds, oldest byte first.
    fn read(&mut self, owner: Owner, part: Part, config: &Config) -> Result<Vec<u8>, Error>;
}

/// What one start has begun.
#[derive(Clone, Debug)]
pub struct Trace {
    /// With its sizes as they were rounded.
    pub config: Config,
    /// It is of the whole process, and takes in new threads.
    pub is_whole: bool,
    /// Its buffers.
    pub owners: BTreeSet<Owner>,
}

/// The traces of one process.
#[derive(Default)]
pub struct Traces {
    /// By id.
    pub all: BTreeMap<TraceId, Trace>,
    /// New threads that could not be traced, with why.
    pub warnings: BTreeMap<u32, String>,
    /// With this, each new thread is traced from its birth, in case the debugger asks for it once it has heard of it.
    anticipated: Option<Config>,
    /// The threads that are traced only for that.
    unclaimed: BTreeSet<u32>,
    last_id: TraceId,
    known: BTreeSet<u32>,
}

impl Traces {
    /// The trace that has this buffer.
    pub fn id_of(&self, owner: Owner) -> Option<TraceId> {
        self.all.iter().find(|(_, trace)| trace.owners.contains(&owner)).map(|(&id, _)| id)
    }

    /// That of the whole process.
    pub fn whole(&self) -> Option<TraceId> {
        self.all.iter().find(|(_, trace)| trace.is_whole).map(|(&id, _)| id)
    }

    /// A trace, if `tid` is among its threads or is `None`.
    pub fn get(&self, id: TraceId, tid: Option<u32>) -> Result<&Trace, Error> {
        let trace = self.all.get(&id).ok_or(Error::UnknownId(id))?;
        tid.filter(|&tid| !trace.owners.contains(&Owner::Thread(tid)))
            .map_or(Ok(trace), |tid| Err(Error::NotTraced(tid)))
    }

    /// Starts to trace one thread, or with `None` all that there are and will be.
    pub fn start(
        &mut self,
        recorder: &mut dyn Recorder,
        tid: Option<u32>,
        config: Config,
    ) -> Result<TraceId, Error> {
        self.follow(recorder);
        let config = config.rounded()?;
        if let Some(id) = tid
            .filter(|tid| self.unclaimed.remove(tid))
            .and_then(|tid| self.id_of(Owner::Thread(tid)))
        {
            return Ok(id);
        }
        let threads = match tid {
            Some(tid) if !self.known.contains(&tid) => return Err(Error::NoSuchThread(tid)),
            Some(_) if config.per_cpu => {
                return Err(Error::Unsupported("buffers for CPUs go with a whole process".into()));
            }
            Some(tid) => vec![tid],
            None => Vec::from_iter(self.known.iter().copied()),
        };
        let is_covered =
            self.whole().is_some_and(|id| tid.is_none() || self.all[&id].config.per_cpu);
        if let Some(&tid) =
            threads.iter().find(|&&tid| is_covered || self.id_of(Owner::Thread(tid)).is_some())
        {
            return Err(Error::AlreadyTraced(tid));
        }
        let owners: BTreeSet<_> = match config.per_cpu {
            true => recorder.cpus()?.into_iter().map(Owner::Cpu).collect(),
            false => threads.into_iter().map(Owner::Thread).collect(),
        };
        check_limit(&config, owners.len())?;
        for (index, &owner) in owners.iter().enumerate() {
            recorder.start(owner, &config).inspect_err(|_| {
                owners.iter().take(index).for_each(|&started| recorder.stop(started))
            })?;
        }
        self.last_id += 1;
        self.all.insert(self.last_id, Trace { config, is_whole: tid.is_none(), owners });
        Ok(self.last_id)
    }

    /// Stops one thread of a trace, or with `None` all of it.
    pub fn stop(
        &mut self,
        recorder: &mut dyn Recorder,
        id: TraceId,
        tid: Option<u32>,
    ) -> Result<(), Error> {
        let is_partial = self.get(id, tid)?.is_whole && tid.is_some();
        for owner in self.get(id, None)?.owners.clone() {
            if tid.is_none_or(|tid| owner == Owner::Thread(tid)) {
                recorder.stop(owner);
                self.all.entry(id).and_modify(|trace| _ = trace.owners.remove(&owner));
            }
        }
        self.all.retain(|&other, _| other != id || is_partial);
        Ok(())
    }

    /// All of a buffer. A trace of one thread needs no `owner`.
    pub fn read(
        &self,
        recorder: &mut dyn Recorder,
        id: TraceId,
        owner: Option<Owner>,
        part: Part,
    ) -> Result<Vec<u8>, Error> {
        let trace = self.get(id, None)?;
        match owner.or(trace.owners.first().copied().filter(|_| !trace.is_whole)) {
            Some(owner) if trace.owners.contains(&owner) => {
                recorder.read(owner, part, &trace.config)
            }
            Some(Owner::Thread(tid)) => Err(Error::NotTraced(tid)),
            Some(Owner::Cpu(cpu)) => Err(Error::Unsupported(format!("CPU {cpu} has no buffer"))),
            None => Err(Error::Unsupported(
                "the trace is of a whole process, so a thread must be named".into(),
            )),
        }
    }

    /// Has new threads traced in this way before they are asked for, or with `None` no longer.
    pub fn anticipate(&mut self, recorder: &mut dyn Recorder, config: Option<Config>) {
        self.anticipated = config;
        for tid in self.unclaimed.extract_if(.., |_| config.is_none()).collect::<Vec<_>>() {
            let _ = self.id_of(Owner::Thread(tid)).map(|id| self.stop(recorder, id, Some(tid)));
        }
    }

    /// Takes in new threads, and drops those that have ended.
    pub fn follow(&mut self, recorder: &mut dyn Recorder) {
        let alive = ordered_set(recorder.threads());
        let before = std::mem::replace(&mut self.known, alive.clone());
        for &tid in before.difference(&alive) {
            self.warnings.remove(&tid);
            self.unclaimed.remove(&tid);
            let _ = self.id_of(Owner::Thread(tid)).map(|id| self.stop(recorder, id, Some(tid)));
        }
        for (&tid, config) in alive.difference(&before).zip(self.anticipated.into_iter().cycle()) {
            // If it fails, it will again when the debugger asks, which then hears why.
            if self.start(recorder, Some(tid), config).is_ok() {
                self.unclaimed.insert(tid);
            }
        }
        let Some(trace) =
            self.all.values_mut().find(|trace| trace.is_whole && !trace.config.per_cpu)
        else {
            return;
        };
        for &tid in alive.difference(&before) {
            let owner = Owner::Thread(tid);
            match check_limit(&trace.config, trace.owners.len() + 1)
                .and_then(|()| recorder.start(owner, &trace.config))
            {
                Ok(()) => _ = trace.owners.insert(owner),
                Err(error) => {
                    _ = self.warnings.insert(tid, format!("thread {tid} is not traced: {error}"))
                }
            }
        }
    }
}

fn check_limit(config: &Config, buffers: usize) -> Result<(), Error> {
    match config.total_limit.filter(|&limit| buffers.saturating_mul(config.buffer_size) > limit) {
        Some(limit) => Err(Error::Unsupported(format!(
            "{buffers} buffers of {} bytes pass the limit of {limit}",
            config.buffer_size
        ))),
        None => Ok(()),
    }
}

/// At most `length` bytes from `offset`, which may be the very end.
pub fn part_at(bytes: &[u8], offset: usize, length: usize) -> Result<&[u8], Error> {
    let rest = bytes.get(offset..).ok_or(Error::BadOffset { offset, size: bytes.len() })?;
    Ok(&rest[..rest.len().min(length)])
}
