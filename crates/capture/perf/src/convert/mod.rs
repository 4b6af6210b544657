//! Follows processes through their records, in time order, and writes what it sees as events.

mod accesses;
mod brief;
mod files;
mod flow;
mod heap;
mod jit;
mod lineage;
mod locks;
mod looks;
mod modules;
mod output;
mod places;
mod runtimes;
mod samples;
mod scripts;
mod skid;
mod tasks;
mod waits;
mod weave;

use std::sync::Arc;
use std::time::SystemTime;

pub use accesses::{MemoryOptions, Placement};
pub use brief::{IN_BURST, Timing};
use coreglass_linux::procfs::Procfs;
use coreglass_model::event::{Arch, Event, HeapEnd, Loss};
use coreglass_recorder::Recording;
use coreglass_symbols::data::Objects;
use coreglass_symbols::elf::Binary;
use coreglass_symbols::unwind::Unwinder;
pub use files::find_mapped_file;
pub use flow::{Buffers, Filter, Owner};
use foldhash::HashMap;
use modules::Modules;
use output::Output;
pub use runtimes::Interpreters;
use tasks::Tasks;

use crate::record::{Body, FileIdentity, Record};

/// Where records come from, which decides what else may be consulted.
enum Origin {
    /// From processes that are running now, on `CLOCK_MONOTONIC`.
    Live,
    /// From a file, which may be old or from another machine.
    File(FileOrigin),
}

/// What tells whether this machine's files are the ones that a perf.data file means.
#[derive(Default)]
pub struct FileOrigin {
    /// The build id that the file gives for each path.
    pub build_ids: HashMap<std::path::PathBuf, Vec<u8>>,
    /// Binaries that the user supplied.
    pub supplied: Vec<Arc<Binary>>,
    /// Those that came with the file, each for just one identity.
    pub bundled: HashMap<FileIdentity, Arc<Binary>>,
    /// Whether it names this host; `None` if it names none.
    pub same_host: Option<bool>,
    /// When it was last written.
    pub written: Option<SystemTime>,
    /// Whose it is.
    pub owner: Option<u32>,
    /// Its times are on the clock that JIT compilers use.
    pub monotonic: bool,
}

/// What the parts of a converter share about their surroundings.
struct Context {
    origin: Origin,
    procfs: Procfs,
    arch: Arch,
}

impl Context {
    fn is_live(&self) -> bool {
        matches!(self.origin, Origin::Live)
    }

    fn is_supplied(&self, binary: &Arc<Binary>) -> bool {
        matches!(&self.origin, Origin::File(file) if file.supplied.iter().any(|given| Arc::ptr_eq(given, binary)))
    }

    /// The wall-clock time of a live record; for a file, a time that is after all of its records.
    fn wall_time(&self, time_ns: u64) -> Option<SystemTime> {
        match &self.origin {
            Origin::Live => coreglass_linux::system::wall_time(time_ns),
            Origin::File(file) => file.written,
        }
    }
}

/// Turns records into events.
pub struct Converter {
    context: Context,
    tasks: Tasks,
    lineage: lineage::Lineage,
    modules: Modules,
    unwinder: Unwinder,
    interpreters: Interpreters,
    scripts: scripts::Scripts,
    skid: skid::Caches,
    waits: waits::Watchlist,
    output: Output,
    brief: Option<brief::Ledger>,
    /// The module that stands for time of which nothing was sampled.
    unsampled_module: Option<u32>,
    stack_needs: Vec<u64>,
    memory: Option<accesses::Memory>,
    objects: Objects,
    allocations: Option<heap::Allocations>,
    places: Option<places::Places>,
    locks: locks::Locks,
    history: Option<flow::History>,
    /// The newest record's time.
    now_ns: u64,
}

impl Converter {
    /// For the records of a file, whose events are then taken. `arch` is that of their machine.
    pub fn of_file(origin: FileOrigin, procfs: Procfs, arch: Arch) -> Self {
        Self::new(Origin::File(origin), procfs, arch, Output::new(Recording::in_memory(), None))
    }

    /// For records of this moment, whose events go into a recording that has started.
    pub fn live(recording: &Recording, procfs: Procfs) -> Self {
        let output = Output::new(recording.clone(), Some(recording.start_ns()));
        Self::new(Origin::Live, procfs, Arch::host(), output)
    }

    fn new(origin: Origin, procfs: Procfs, arch: Arch, output: Output) -> Self {
        Self {
            context: Context { origin, procfs, arch },
            tasks: Tasks::default(),
            lineage: lineage::Lineage::default(),
            modules: Modules::default(),
            unwinder: Unwinder::default(),
            interpreters: Interpreters::default(),
            scripts: scripts::Scripts::default(),
            skid: skid::Caches::default(),
            waits: waits::Watchlist::default(),
            output,
            stack_needs: Vec::new(),
            brief: None,
            unsampled_module: None,
            memory: None,
            objects: Objects::default(),
            allocations: None,
            places: None,
            locks: locks::Locks::default(),
            history: None,
            now_ns: 0,
        }
    }

    /// Notes a build id that a stream gives only as it goes.
    pub fn add_build_id(&mut self, path: std::path::PathBuf, build_id: Vec<u8>) {
        if let Origin::File(file) = &mut self.context.origin {
            file.build_ids.insert(path, build_id);
        }
    }

    /// Takes the next record.
    pub fn convert(&mut self, Record { time_ns, pid, tid, body }: Record) {
        self.now_ns = self.now_ns.max(time_ns);
        self.output.start_clock(time_ns);
        // The ptrace sampler dates other records by when it looks, which can be after an `exec` that
        // it has yet to hear of. That would wipe the new program's first blocks.
        if let Body::Sample(_)
        | Body::Map(_)
        | Body::Fork { .. }
        | Body::Name { exec: true, .. }
        | Body::Exit = body
        {
            self.apply_allocations(time_ns);
        }
        let task = tasks::TaskId { pid, tid };
        self.account_for(time_ns, task, &body);
        self.trace_lineage(time_ns, task, &body);
        match body {
            Body::Sample(mut raw) => {
                let in_burst = raw.source & IN_BURST != 0;
                raw.source &= !IN_BURST;
                let sample = self.sample(time_ns, task, *raw);
                self.pass_on(task, sample, in_burst);
            }
            Body::Map(map) if map.in_kernel => self.modules.note_kernel_map(&self.context, &map),
            Body::Map(map) => self.map(time_ns, task, &map),
            Body::Name { name, exec: true } => self.exec(task, name),
            Body::Name { name, exec: false } => self.rename(task, name),
            Body::Fork { parent_pid, parent_tid } => {
                self.fork(time_ns, task, tasks::TaskId { pid: parent_pid, tid: parent_tid });
            }
            Body::Exit => self.exit(time_ns, task),
            Body::SwitchOut { preempted } if self.keeps_waits() => {
                self.switch_out(time_ns, task, preempted)
            }
            Body::SwitchOut { .. }
            | Body::Pause
            | Body::Timer { .. }
            | Body::Burst { .. }
            | Body::Thinned { .. } => {}
            Body::Command(_) | Body::Status(_) => {}
            Body::SwitchIn => self.switch_in(time_ns, task),
            Body::Lost { count, cause } => {
                let time_ns = self.output.elapsed(time_ns);
                self.output.push(Loss { time_ns, count, cause: cause.into() });
            }
        }
    }

    /// The events of a file so far.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.write_events(0);
        self.output.recording.take()
    }

    /// Writes the events so far. Every record up to `complete_ns` must have been converted.
    pub fn write_events(&mut self, complete_ns: u64) {
        self.now_ns = self.now_ns.max(complete_ns);
        self.apply_allocations(complete_ns);
        self.release_samples(false);
        self.announce_long_waits();
        self.find_holders(false);
        let now_ns = self.elapsed_ns();
        if self.allocations.is_some() {
            let all =
                self.tasks.processes.values_mut().filter_map(|process| process.census.as_mut());
            all.for_each(|census| census.write(&mut self.output, now_ns, None));
        }
        self.forget_the_dead();
        self.modules.sweep(self.now_ns);
        self.output.write();
    }

    /// For each live stack since the last call, how many bytes of stack it needed at least.
    pub fn take_stack_needs(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.stack_needs)
    }

    /// The time reached, on the clock of the records.
    pub fn now_ns(&self) -> u64 {
        self.now_ns
    }

    /// The time reached, as the recording counts it.
    pub fn elapsed_ns(&self) -> u64 {
        self.output.elapsed(self.now_ns)
    }

    /// Ends the waits that are open at `end_ns`, and writes all remaining events. It gives a file's.
    pub fn finish(mut self, end_ns: u64) -> Vec<Event> {
        self.now_ns = self.now_ns.max(end_ns);
        self.release_samples(true);
        self.read_allocations(u64::MAX);
        self.apply_allocations(end_ns);
        self.end_all_waits(end_ns);
        self.find_holders(true);
        self.end_lineage(end_ns);
        for process in self.tasks.processes.values_mut() {
            process.finish(&self.context, &mut self.output, HeapEnd::None, end_ns);
        }
        if let Some(allocations) = &self.allocations {
            allocations.caveats().for_each(|caveat| self.output.push(caveat));
        }
        self.write_events(end_ns);
        if !self.context.is_live() {
            self.output.recording.finish_names();
        }
        self.output.recording.take()
    }
}
