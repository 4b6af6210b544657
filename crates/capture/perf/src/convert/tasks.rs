//! The life of processes and threads: birth, mappings, `exec` and death.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use coreglass_linux::files::Root;
use coreglass_linux::files::undeleted;
use coreglass_model::event::{self, HeapEnd};
use coreglass_model::units::SECOND;
use coreglass_recorder::moved_text::{code_maps, has_copy};
use coreglass_symbols::AddressSpace;
use coreglass_symbols::data::{DataSpace, is_anonymous};
use coreglass_symbols::jit::Publisher;
use coreglass_symbols::unwind::CodeAt;
use foldhash::HashMap;

use super::heap::{Calls, Census};
use super::jit::{Jit, Surroundings};
use super::modules::LoadedModule;
use super::output::Output;
use super::runtimes::Followed;
use super::waits::WaitState;
use super::{Context, Converter};
use crate::record::Map;

/// A dying thread runs on in the kernel after its exit record, and whole-machine sampling sees it.
const AFTERLIFE_NS: u64 = SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskId {
    pub pid: u32,
    pub tid: u32,
}

#[derive(Default)]
pub struct Tasks {
    pub processes: HashMap<u32, Process>,
    pub threads: HashMap<u32, Thread>,
    /// When each dead thread died, with its tid and its id in the recording.
    dead: VecDeque<(u64, u32, u32)>,
}

pub struct Thread {
    pub description: event::Thread,
    announced: bool,
    pub exited: bool,
    pub wait: WaitState,
}

impl Thread {
    /// Its id in the recording, where it is written on first use.
    pub fn id(&mut self, output: &mut Output) -> u32 {
        if !std::mem::replace(&mut self.announced, true) {
            output.push(self.description.clone());
        }
        self.description.id
    }
}

#[derive(Clone)]
pub enum Region {
    /// Adding `to_offset` to an address gives the offset in the file.
    File {
        module: Arc<LoadedModule>,
        to_offset: u64,
    },
    Generated,
}

#[derive(Default)]
pub struct Process {
    /// Shared with the parent until either changes it.
    pub regions: Arc<AddressSpace<Region>>,
    /// Likewise. Unless memory is followed, it has only the files and what a lock has needed.
    pub data: Arc<DataSpace>,
    pub data_reread_ns: Option<u64>,
    pub calls: Calls,
    pub census: Option<Box<Census>>,
    /// When the last of its threads ended so far, once its first has.
    exited_ns: Option<u64>,
    pub root: Arc<Root>,
    pub jit: Option<Box<Jit>>,
    pub runtimes: Vec<Followed>,
    /// The module that it mapped first, which is its program.
    program: Option<u32>,
    born: Option<SystemTime>,
    known_threads: usize,
    /// When its mappings were last read from `/proc`.
    reread_ns: Option<u64>,
}

pub fn code_at(regions: &AddressSpace<Region>, address: u64) -> CodeAt<'_> {
    match regions.get(address) {
        None => CodeAt::Nothing,
        Some(Region::Generated) => CodeAt::Opaque,
        Some(Region::File { module, to_offset }) => match module
            .locate(address.wrapping_add(*to_offset))
        {
            Some((binary, address)) => CodeAt::File { key: module.description.id, binary, address },
            None => CodeAt::Opaque,
        },
    }
}

impl Process {
    pub fn code_at(&self, address: u64) -> CodeAt<'_> {
        code_at(&self.regions, address)
    }

    /// Whether anonymous code is a copy of the file's code that was there. Unmappings are not reported, so
    /// where the memory cannot be read that is taken to be so only of the program, which is never unloaded.
    fn has_moved_text(&self, context: &Context, tid: u32, map: &Map, has_file: bool) -> bool {
        let Some(Region::File { module, to_offset }) = self.regions.get(map.start) else {
            return false;
        };
        let file = module
            .binary
            .as_ref()
            .and_then(|binary| binary.bytes().get(map.start.wrapping_add(*to_offset) as usize..));
        let is_copy = file
            .filter(|_| context.is_live())
            .and_then(|file| has_copy(tid, map.start..map.end, file));
        is_copy.unwrap_or(!has_file && self.program == Some(module.description.id))
    }

    pub fn jit(&mut self, context: &Context, task: TaskId) -> &mut Jit {
        self.jit.get_or_insert_with(|| Box::new(Jit::new(context, task, self.born)))
    }

    /// Its heap comes to this `end` at `now_ns`, unless it has exited before.
    pub fn finish(&mut self, context: &Context, output: &mut Output, end: HeapEnd, now_ns: u64) {
        if let Some(census) = &mut self.census {
            let (end, end_ns) =
                self.exited_ns.map_or((end, now_ns), |exited_ns| (HeapEnd::Exit, exited_ns));
            census.write(output, output.elapsed(end_ns), Some(end));
        }
        if let Some(jit) = &mut self.jit {
            jit.finish(&Surroundings { context, root: &self.root }, output);
        }
        self.runtimes.iter().for_each(|followed| followed.finish(output));
    }
}

impl Converter {
    /// The thread, which is taken to have existed all along if nothing was heard of it.
    pub(super) fn thread(&mut self, task: TaskId) -> (&mut Thread, &mut Output) {
        if !self.tasks.threads.contains_key(&task.tid) {
            let name = match task.tid {
                0 => Some("idle or outside".into()),
                _ if self.context.is_live() => {
                    self.context.procfs.stat(task.tid).map(|stat| stat.name)
                }
                _ => self.tasks.threads.get(&task.pid).map(|main| main.description.name.clone()),
            };
            self.start_thread(task, name.unwrap_or_default());
        }
        (self.tasks.threads.get_mut(&task.tid).expect("it was just added"), &mut self.output)
    }

    /// Its id in the recording, where it is written on first use.
    pub(super) fn thread_id(&mut self, task: TaskId) -> u32 {
        let (thread, output) = self.thread(task);
        thread.id(output)
    }

    fn start_thread(&mut self, TaskId { pid, tid }: TaskId, name: String) {
        let description =
            event::Thread { id: self.output.recording.new_thread_id(), pid, tid, name };
        self.history
            .iter_mut()
            .for_each(|history| history.add_thread(self.now_ns, description.clone()));
        let thread =
            Thread { description, announced: false, exited: false, wait: WaitState::default() };
        self.tasks.processes.entry(pid).or_default().known_threads += 1;
        if let Some(former) = self.tasks.threads.insert(tid, thread) {
            self.leave_process(former.description.pid);
        }
    }

    fn leave_process(&mut self, pid: u32) {
        if let Some(process) = self.tasks.processes.get_mut(&pid) {
            process.known_threads = process.known_threads.saturating_sub(1);
            if process.known_threads == 0 {
                process.finish(&self.context, &mut self.output, HeapEnd::Exit, self.now_ns);
                self.tasks.processes.remove(&pid);
                self.announce_interpreter(pid);
            }
        }
    }

    /// Gives `pid` a new address space, as `fork` and `exec` do.
    fn replace_process(&mut self, pid: u32, mut new: Process) {
        let old = self.tasks.processes.entry(pid).or_default();
        old.finish(&self.context, &mut self.output, HeapEnd::Exec, self.now_ns);
        self.locks.forget(pid);
        new.known_threads = old.known_threads;
        *old = new;
        self.announce_interpreter(pid);
    }

    pub(super) fn fork(&mut self, time_ns: u64, child: TaskId, parent: TaskId) {
        // Two events may both report it; and perf describes running threads in this way.
        if self
            .tasks
            .threads
            .get(&child.tid)
            .is_some_and(|known| !known.exited && known.description.pid == child.pid)
        {
            return;
        }
        let name = self.thread(parent).0.description.name.clone();
        if child.pid != parent.pid {
            self.ensure_mapped(time_ns, parent, None);
            let Process { regions, data, root, runtimes, program, .. } =
                self.tasks.processes.entry(parent.pid).or_default();
            let born = self.context.wall_time(time_ns).filter(|_| self.context.is_live());
            let process = Process {
                regions: regions.clone(),
                data: data.clone(),
                root: root.clone(),
                runtimes: runtimes.iter().map(Followed::forked).collect(),
                program: *program,
                born,
                ..Process::default()
            };
            self.replace_process(child.pid, process);
            self.history
                .iter_mut()
                .for_each(|history| history.new_space(child.pid, Some(parent.pid)));
        }
        self.start_thread(child, name);
    }

    pub(super) fn exec(&mut self, task: TaskId, name: String) {
        self.switch_in(self.now_ns, task);
        let old = self.tasks.processes.entry(task.pid).or_default();
        let live_root =
            self.context.is_live().then(|| self.modules.roots.of(&self.context.procfs, task.tid));
        let root = live_root.flatten().unwrap_or_else(|| old.root.clone());
        let born = self.context.wall_time(self.now_ns).filter(|_| self.context.is_live());
        self.replace_process(task.pid, Process { root, born, ..Process::default() });
        self.history.iter_mut().for_each(|history| history.new_space(task.pid, None));
        self.start_thread(task, name);
    }

    pub(super) fn rename(&mut self, task: TaskId, name: String) {
        let (thread, output) = self.thread(task);
        thread.description.name = name;
        let description = thread.description.clone();
        if thread.announced {
            output.push(description.clone());
        }
        self.history.iter_mut().for_each(|history| history.rename(&description));
    }

    pub(super) fn exit(&mut self, time_ns: u64, task: TaskId) {
        self.switch_in(time_ns, task);
        if let Some(thread) = self.tasks.threads.get_mut(&task.tid) {
            thread.exited = true;
            if let Some(process) = self.tasks.processes.get_mut(&task.pid) {
                process.exited_ns =
                    process.exited_ns.or((task.tid == task.pid).then_some(0)).map(|_| time_ns);
                process.census.iter_mut().for_each(|census| census.forget_thread(task.tid));
            }
            self.tasks.dead.push_back((time_ns, task.tid, thread.description.id));
        }
    }

    pub(super) fn forget_the_dead(&mut self) {
        let long_ago = self.now_ns.saturating_sub(AFTERLIFE_NS);
        while let Some((_, tid, id)) =
            self.tasks.dead.pop_front_if(|(died_ns, ..)| *died_ns < long_ago)
        {
            // The tid may have been given out again.
            if self.tasks.threads.get(&tid).is_some_and(|thread| thread.description.id == id)
                && let Some(thread) = self.tasks.threads.remove(&tid)
            {
                self.leave_process(thread.description.pid);
            }
        }
    }

    pub(super) fn map(&mut self, time_ns: u64, task: TaskId, map: &Map) {
        const NO_FILE: [&str; 3] = ["[anon", "[heap", "[stack"];
        // A process that is first heard of by a new mapping has older ones too.
        if !self.tasks.processes.contains_key(&task.pid) {
            self.thread(task);
            self.ensure_mapped(time_ns, task, None);
        }
        if self.memory.is_some() {
            self.map_data(task, map);
        }
        if !map.executable {
            return;
        }
        let process = self.tasks.processes.entry(task.pid).or_default();
        let path = map.file.path.to_string_lossy();
        if Publisher::is_dump(&map.file.path) {
            return process.jit(&self.context, task).publisher.note_mapping(&map.file.path);
        }
        let (mut region, mut loaded) = (Region::Generated, None);
        let has_file =
            !is_anonymous(&path) && !NO_FILE.iter().any(|prefix| path.starts_with(prefix));
        if (!has_file || undeleted(&map.file.path).1)
            && process.has_moved_text(&self.context, task.tid, map, has_file)
        {
            return;
        } else if has_file {
            let module = self.modules.load(
                &self.context,
                &mut self.output,
                (time_ns, task.tid, map),
                &mut process.root,
            );
            self.modules.touch(&module);
            process.program.get_or_insert(module.description.id);
            process.census.iter_mut().for_each(|census| census.forget_stacks());
            if let Some(binary) =
                module.binary.as_ref().filter(|_| self.memory.is_some() || self.context.is_live())
            {
                Arc::make_mut(&mut process.data).load(binary, map.start, map.offset);
            }
            let bias = module.binary.as_ref().and_then(|binary| binary.bias(map.start, map.offset));
            let followed = module.runtime.zip(bias).map(|(found, bias)| {
                Followed::new(module.description.id, found.map(|runtime| runtime.loaded(bias)))
            });
            if let Some(new) =
                followed.filter(|new| !process.runtimes.iter().any(|known| known.is_same(new)))
            {
                process.runtimes.push(new);
                self.interpreters.set(task.pid, process.interpreter());
            }
            loaded = module.binary.clone().zip(bias);
            // .NET and others generate code into a memfd, but a memfd may also hold a program.
            if module.is_readable() || !path.starts_with("/memfd:") {
                region = Region::File { module, to_offset: map.offset.wrapping_sub(map.start) };
            }
        }
        self.history
            .iter_mut()
            .for_each(|history| history.map(task.pid, time_ns, map.start..map.end, &region));
        Arc::make_mut(&mut process.regions).insert(map.start..map.end, region);
        loaded.into_iter().for_each(|(binary, bias)| self.place_globals(task.pid, &binary, bias));
    }

    /// Reads a live process's mappings from `/proc` if none is known at `address`, or none at all.
    ///
    /// That serves processes which were running before we came, and mends the loss of a record.
    pub(super) fn ensure_mapped(&mut self, time_ns: u64, task: TaskId, address: Option<u64>) {
        let process = self.tasks.processes.entry(task.pid).or_default();
        let range = address.map_or(0..u64::MAX, |address| address..address.saturating_add(1));
        let recent = process.reread_ns.is_some_and(|last| time_ns.saturating_sub(last) < SECOND);
        if !self.context.is_live() || recent || process.regions.overlaps(&range) {
            return;
        }
        process.reread_ns = Some(time_ns);
        let now_ns = coreglass_linux::system::monotonic_ns();
        let known = process.regions.clone();
        for mapping in code_maps(&self.context.procfs, task.tid) {
            // What the records said is right for this sample's time; `/proc` is a little later.
            if known.get(mapping.start).is_none() {
                self.map(now_ns, task, &mapping.into());
            }
        }
    }
}
