//! Follows the runtimes that live processes load, and adds what they know to stacks.

use std::ops::RangeInclusive;
use std::sync::{Arc, PoisonError, RwLock};

use coreglass_linux::memory;
use coreglass_model::caveat::{Caveat, RuntimeFault};
use coreglass_model::event::{Cut, Toolchain};
use coreglass_runtimes::{Calls, Reader, Runtime};
use coreglass_symbols::unwind::{FrameLayout, GeneratedFrame, Snapshot, Unwound, Visit};
use foldhash::HashMap;

use super::Converter;
use super::jit::Surroundings;
use super::output::{Frame, Output};
use super::tasks::{Process, Region, TaskId, code_at};
use super::weave::{Native, place};

/// A runtime that has failed so often, and more often than not, is read no further.
const MANY_FAULTS: u64 = 20;
/// The kernel copies no more of a stack.
const LARGEST_COPY: u64 = 64 << 10;
/// Now and then a thread is caught halfway through changing its frames.
const NOTABLE_SHARE: f64 = 0.05;

/// By pid, the runtimes whose calls must be read as each sample is taken.
#[derive(Clone, Default)]
pub struct Interpreters(Arc<RwLock<HashMap<u32, Runtime>>>);

impl Interpreters {
    /// That of a process.
    pub fn get(&self, pid: u32) -> Option<Runtime> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(&pid).copied()
    }

    /// Gives a process one, or none.
    pub fn set(&self, pid: u32, runtime: Option<Runtime>) {
        let mut all = self.0.write().unwrap_or_else(PoisonError::into_inner);
        match runtime {
            Some(runtime) => all.insert(pid, runtime),
            None => all.remove(&pid),
        };
    }

    /// The processes that have one.
    pub fn pids(&self) -> Vec<u32> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).keys().copied().collect()
    }
}

/// A runtime in one process.
pub struct Followed {
    /// The id of its module.
    module: u32,
    language: Toolchain,
    /// It has none if it cannot be read.
    source: Option<(Runtime, Box<dyn Reader>)>,
    attempts: u64,
    faults: u64,
    last_fault: Option<RuntimeFault>,
}

impl Followed {
    pub fn new(module: u32, found: Result<Runtime, (Toolchain, RuntimeFault)>) -> Self {
        let (language, last_fault) = found.map_or_else(
            |(language, fault)| (language, Some(fault)),
            |runtime| (runtime.language(), None),
        );
        let source = found.ok().map(|runtime| (runtime, runtime.reader()));
        Self { module, language, source, attempts: 0, faults: 0, last_fault }
    }

    /// Whether the two are one, whose file has been found twice.
    pub fn is_same(&self, other: &Self) -> bool {
        let runtime = |followed: &Self| followed.source.as_ref().map(|&(runtime, _)| runtime);
        self.module == other.module || runtime(self).is_some() && runtime(self) == runtime(other)
    }

    /// The same in a child.
    pub fn forked(&self) -> Self {
        let source = self.source.as_ref().map(|&(runtime, _)| (runtime, runtime.reader()));
        Self { source, attempts: 0, faults: 0, ..*self }
    }

    fn interpreter(&self) -> Option<Runtime> {
        self.source.as_ref().map(|&(runtime, _)| runtime).filter(Runtime::keeps_calls_apart)
    }

    fn count(&mut self, fault: Option<RuntimeFault>) {
        self.attempts += 1;
        self.faults += u64::from(fault.is_some());
        self.last_fault = fault.or(self.last_fault);
        if self.faults >= MANY_FAULTS && 2 * self.faults > self.attempts {
            self.source = None;
        }
    }

    pub fn finish(&self, output: &mut Output) {
        if let Some(fault) = self.last_fault
            && self.faults > 2
            && self.faults as f64 >= NOTABLE_SHARE * self.attempts as f64
        {
            output.push(Caveat::RuntimeUnread { language: self.language, fault });
        }
    }
}

impl Process {
    pub fn interpreter(&self) -> Option<Runtime> {
        self.runtimes.iter().find_map(Followed::interpreter)
    }

    /// [`Reader::calls`], if it has an interpreter.
    pub fn calls(&mut self, tid: u32, stack_pointer: u64) -> Option<Calls> {
        let followed =
            self.runtimes.iter_mut().find(|followed| followed.interpreter().is_some())?;
        Some(followed.source.as_mut()?.1.calls(tid, stack_pointer))
    }
}

/// The kernel's copy of a stack takes no page fault, so it stops at a page that was never written, as
/// in a large unused buffer. Reading that page maps the shared page of zeros there, which costs the target
/// no memory, and later copies go through.
fn make_readable(tid: u32, untouched: RangeInclusive<u64>) {
    let length = untouched.end().saturating_sub(*untouched.start()) + 1;
    if length <= LARGEST_COPY {
        memory::read(tid, *untouched.start(), length as usize);
    }
}

/// A native stack in user mode, innermost first.
pub struct Unwoven<'a> {
    pub addresses: &'a [u64],
    pub stack_pointers: &'a [u64],
    pub frames: Vec<Frame>,
    pub cut: Cut,
}

impl Converter {
    /// Has it keep `interpreters` up to date.
    pub fn announce_interpreters(&mut self, interpreters: Interpreters) {
        self.interpreters = interpreters;
    }

    pub(super) fn announce_interpreter(&self, pid: u32) {
        let runtime = self.tasks.processes.get(&pid).and_then(Process::interpreter);
        if self.interpreters.get(pid) != runtime {
            self.interpreters.set(pid, runtime);
        }
    }

    /// Unwinds through generated code too, by what its runtime or its jitdump says of it.
    pub(super) fn unwind(
        &mut self,
        (time_ns, task): (u64, TaskId),
        snapshot: &Snapshot,
        kernel_walk: &[u64],
        addresses: &mut Vec<u64>,
    ) -> Unwound {
        let Self { context, output, unwinder, .. } = self;
        let process = self.tasks.processes.entry(task.pid).or_default();
        let (regions, root) = (process.regions.clone(), process.root.clone());
        let ask = &mut |visit: &Visit| {
            if !matches!(regions.get(visit.address), Some(Region::Generated)) {
                return GeneratedFrame::default();
            }
            // The sampled thread may have ended by now.
            let is_alive = || context.procfs.stat(task.pid).is_some_and(|stat| stat.state != 'Z');
            let mut answers = process.runtimes.iter_mut().filter_map(|followed| {
                let answer = followed.source.as_mut()?.1.generated(task.pid, visit);
                if followed.interpreter().is_none() && (answer.is_ok() || is_alive()) {
                    followed.count(answer.as_ref().err().copied());
                }
                answer.ok().filter(|answer| answer.layout.is_some())
            });
            let answer = answers.next().unwrap_or_default();
            let jit = process.jit(context, task);
            jit.catch_up(&Surroundings { context, root: &root }, output, time_ns);
            let interpreted = answer.interpreted.as_ref().map(|function| function.symbol.start);
            answer
                .code
                .into_iter()
                .chain(answer.interpreted)
                .for_each(|function| jit.add(function, output));
            let described =
                || jit.function(visit.address).filter(|function| !function.unwind_table.is_empty());
            let layout = answer.layout.or_else(|| described().cloned().map(FrameLayout::Described));
            GeneratedFrame { layout, interpreted }
        };
        let code_at = |at| code_at(&regions, at);
        let unwound = unwinder.unwind_generated(snapshot, kernel_walk, code_at, ask, addresses);
        if let Some(untouched) = unwound.untouched.clone().filter(|_| context.is_live()) {
            make_readable(task.tid, untouched);
        }
        unwound
    }

    /// Adds an interpreter's calls to a stack, or else says that they are missing. With the
    /// calls come the addresses of the stack that had changed when they were read.
    pub(super) fn weave(
        &mut self,
        pid: u32,
        native: Unwoven,
        calls: Option<(Calls, Vec<u64>)>,
    ) -> (Vec<Frame>, Cut) {
        let Unwoven { addresses, stack_pointers, frames, cut } = native;
        let Self { scripts, output, .. } = self;
        let process = self.tasks.processes.entry(pid).or_default();
        for followed in process.runtimes.iter_mut().filter(|followed| followed.source.is_none()) {
            if frames.iter().any(|frame| frame.module == followed.module) {
                followed.count(followed.last_fault);
            }
        }
        let found = process
            .runtimes
            .iter_mut()
            .find_map(|followed| Some((followed.interpreter()?, followed)));
        let Some((runtime, followed)) = found else { return (frames, cut) };
        let is_evaluating = addresses.iter().any(|&address| runtime.evaluates(address));
        if is_evaluating && let Some((calls, _)) = &calls {
            followed.count(calls.as_ref().err().copied());
        }
        let (evaluations, changed) = match calls {
            Some((Err(_), _)) => {
                self.announce_interpreter(pid);
                return (frames, cut);
            }
            Some((Ok(evaluations), changed)) => (evaluations, changed),
            None => Default::default(),
        };
        let is_interpreter = &|index: usize| matches!(process.regions.get(addresses[index]), Some(Region::File { module, .. }) if module.description.is_interpreter);
        let native = Native { stack_pointers, depth: frames.len(), cut, is_interpreter };
        let anchors = Vec::from_iter(evaluations.iter().map(|evaluation| evaluation.anchor));
        let places = place(&native, &anchors, &changed);
        let Some(places) = places else {
            return (frames, if is_evaluating { Cut::CallsUnmatched } else { cut });
        };
        let mut evaluations = places.after.into_iter().zip(evaluations).peekable();
        let mut woven = Vec::new();
        for (index, &frame) in frames.iter().enumerate().take(places.depth) {
            // What calls the evaluator from generated code is a trampoline, which names the call once more.
            let is_trampoline = index > 0
                && runtime.evaluates(addresses[index - 1])
                && matches!(process.regions.get(addresses[index]), Some(Region::Generated));
            woven.extend((!is_trampoline).then_some(frame));
            while let Some((_, evaluation)) = evaluations.next_if(|&(after, _)| after == index + 1)
            {
                let calls = evaluation.calls.iter();
                woven.extend(calls.map(|(function, line)| {
                    scripts.frame(output, runtime.language(), function, *line)
                }));
            }
        }
        (woven, places.cut)
    }
}
