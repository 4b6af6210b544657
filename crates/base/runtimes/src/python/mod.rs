//! CPython, from 3.10.
//!
//! A thread's state is found by where its native frames are, and not by its id: 3.10 does not keep the
//! kernel's, and in a container or after a `fork` the one that is kept is not the one that we know.

mod build;
mod code;
mod frames;
mod lines;
#[cfg(test)]
mod tests;

pub use build::Build;
use code::Codes;
use coreglass_linux::memory as target;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::caveat::RuntimeFault;
use coreglass_model::event::Arch;
use coreglass_model::units::MILLISECOND;
use coreglass_symbols::unwind::{FrameLayout, MAX_FRAMES, Visit};
use foldhash::HashMap;
use frames::{Group, chain};

use crate::memory::{Memory, Read, check};
use crate::{Calls, Evaluation, Generated, Reader};

const MOST_INTERPRETERS: usize = 256;
const MOST_THREADS: usize = 4096;
const MOST_TRAMPOLINES: usize = 1 << 17;
/// How much native stack may lie inside the evaluator when a thread is first found.
const DEEPEST_NATIVE: u64 = 1 << 20;
/// A thread that runs no Python is searched for again after this long for each state that was looked at.
const REST_NS: u64 = MILLISECOND / 2;
/// Meanwhile so many of the newest states are still looked at, as a callback from C makes a new one.
const NEWEST_THREADS: usize = 2;

enum Thread {
    Found {
        state: u64,
        /// Tells whether the state's memory has gone to another thread.
        id: u64,
        /// What its last reading used of memory.
        blocks: Vec<u64>,
    },
    Missing {
        until_ns: u64,
    },
}

pub struct Interpreter {
    build: Build,
    /// The address of `_PyRuntime` in the process.
    runtime: u64,
    threads: HashMap<u32, Thread>,
    /// What the first reading of the newest thread used. The next one is likely to have its memory.
    newest_blocks: Vec<u64>,
    codes: Codes,
    /// By return address, whether a trampoline saves the frame pointer. The last samples of a process
    /// are unwound when it has gone.
    trampolines: HashMap<u64, bool>,
}

impl Interpreter {
    pub fn new(build: Build, bias: u64) -> Self {
        let runtime = build.runtime.wrapping_add(bias);
        Self {
            build,
            runtime,
            threads: HashMap::default(),
            newest_blocks: Vec::new(),
            codes: Codes::default(),
            trampolines: HashMap::default(),
        }
    }

    /// The state of the thread whose stack this is, among the `most` newest, or else how many others there are.
    fn search(
        &self,
        memory: &mut Memory,
        tid: u32,
        stack_pointer: u64,
        most: usize,
    ) -> Read<Result<u64, u64>> {
        let mut others = 0;
        let Self { build, runtime, .. } = self;
        let start = memory.field(*runtime, 0u32).map_err(|_| RuntimeFault::Unreadable)?;
        check(build.minor < 13 || start == *build::COOKIE)?;
        // A guard page, which cannot be read, lies between one thread's stack and the next.
        let is_on_stack = |anchor: u64| {
            let depth = anchor.wrapping_sub(stack_pointer);
            depth < DEEPEST_NATIVE
                && target::read(tid, stack_pointer, depth as usize).len() as u64 == depth
        };
        let first = memory.word(*runtime, build.runtime_interpreters)?;
        for interpreter in chain(memory, first, build.interpreter_next, MOST_INTERPRETERS)? {
            let mut state = memory.word(interpreter, build.interpreter_threads)?;
            for _ in 0..most {
                if state == 0 {
                    break;
                }
                let has_id =
                    build.minor > 10 && memory.word(state, build.thread_id + 8)? == u64::from(tid);
                // Other threads run on meanwhile, so theirs may well make no sense.
                // The first is the newest, and the likeliest.
                let apart = &mut Memory::of(tid);
                let groups = frames::groups(build, if others == 0 { memory } else { apart }, state);
                match groups.as_deref() {
                    Ok([first, ..]) if first.anchor.map_or(has_id, is_on_stack) => {
                        return Ok(Ok(state));
                    }
                    Err(&fault) if has_id => return Err(fault),
                    _ => (state, others) = (memory.word(state, build.thread_next)?, others + 1),
                }
            }
        }
        Ok(Err(others))
    }

    /// The groups of the state that the thread had before, if it still has that and it has any.
    fn known_groups(&self, memory: &mut Memory, tid: u32) -> Read<Option<Vec<Group>>> {
        let Some(&Thread::Found { state, id, .. }) = self.threads.get(&tid) else {
            return Ok(None);
        };
        if memory.word(state, self.build.thread_id) != Ok(id) {
            return Ok(None);
        }
        Ok(Some(self.all_groups(memory, state, id)?).filter(|groups| !groups.is_empty()))
    }

    /// The groups of a state, with those that its thread has in other interpreters of the process.
    fn all_groups(&self, memory: &mut Memory, state: u64, id: u64) -> Read<Vec<Group>> {
        let build = &self.build;
        let mut groups = frames::groups(build, memory, state)?;
        let first = memory.word(self.runtime, build.runtime_interpreters)?;
        let interpreters = chain(memory, first, build.interpreter_next, MOST_INTERPRETERS)?;
        if interpreters.len() > 1 {
            for interpreter in interpreters {
                let newest = memory.word(interpreter, build.interpreter_threads)?;
                for other in chain(memory, newest, build.thread_next, MOST_THREADS)? {
                    if other != state && memory.word(other, build.thread_id)? == id {
                        groups.extend(frames::groups(build, memory, other)?);
                        check(groups.len() <= 2 * MAX_FRAMES)?;
                    }
                }
            }
            groups.sort_by_key(|group| group.anchor.unwrap_or(u64::MAX));
        }
        Ok(groups)
    }

    fn groups(&mut self, memory: &mut Memory, tid: u32, stack_pointer: u64) -> Read<Vec<Group>> {
        let known = self.known_groups(memory, tid);
        if let Ok(Some(groups)) = known {
            return Ok(groups);
        }
        let now_ns = monotonic_ns();
        let is_resting = matches!(self.threads.get(&tid), Some(&Thread::Missing { until_ns }) if now_ns < until_ns);
        if self.threads.len() >= MOST_THREADS {
            self.threads.clear();
        }
        let most = if is_resting { NEWEST_THREADS } else { MOST_THREADS };
        let state = match self.search(memory, tid, stack_pointer, most)? {
            Ok(state) => state,
            Err(_) if is_resting => return Ok(Vec::new()),
            Err(others) => {
                known?;
                self.threads.insert(tid, Thread::Missing { until_ns: now_ns + others * REST_NS });
                return Ok(Vec::new());
            }
        };
        let id = memory.word(state, self.build.thread_id)?;
        self.threads.insert(tid, Thread::Found { state, id, blocks: Vec::new() });
        self.all_groups(memory, state, id)
    }
}

impl Reader for Interpreter {
    fn calls(&mut self, tid: u32, stack_pointer: u64) -> Calls {
        let memory = &mut match self.threads.get(&tid) {
            Some(Thread::Found { blocks, .. }) => Memory::expecting(tid, blocks),
            Some(Thread::Missing { .. }) => Memory::of(tid),
            None => Memory::expecting(tid, &self.newest_blocks),
        };
        let is_new = !self.threads.contains_key(&tid);
        let mut evaluations = Vec::new();
        for Group { anchor, frames } in self.groups(memory, tid, stack_pointer)? {
            let calls = frames.into_iter().map(|frame| self.codes.call(&self.build, memory, frame));
            let calls = calls.filter_map(Result::transpose).collect::<Read<_>>()?;
            evaluations.push(Evaluation { anchor, calls });
        }
        if let Some(Thread::Found { blocks, .. }) = self.threads.get_mut(&tid) {
            *blocks = memory.used();
            if is_new {
                self.newest_blocks.clone_from(blocks);
            }
        }
        Ok(evaluations)
    }

    /// With `-X perf` or `-X perf_jit` each call goes through a trampoline of one word's frame. Its unwind
    /// rule is in no file, or in one that the interpreter writes out only when it ends.
    fn generated(&mut self, tid: u32, frame: &Visit) -> Result<Generated, RuntimeFault> {
        let registers = frame.registers;
        let next = target::read(tid, registers.instruction, 5);
        let saves_frame_pointer = match next[..] {
            _ if registers.arch != Arch::X86_64 => None,
            // add $8, %rsp; ret
            [0x48, 0x83, 0xc4, 8, 0xc3] => Some(false),
            // pop %rbp; ret
            [0x5d, 0xc3, ..] => Some(true),
            [] => self.trampolines.get(&registers.instruction).copied(),
            _ => None,
        };
        if self.trampolines.len() < MOST_TRAMPOLINES {
            self.trampolines
                .extend(saves_frame_pointer.map(|saves| (registers.instruction, saves)));
        }
        let layout = saves_frame_pointer
            .map(|saves_frame_pointer| FrameLayout::Sized { bytes: 16, saves_frame_pointer });
        Ok(Generated { layout, ..Generated::default() })
    }
}
