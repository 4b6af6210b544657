//! Turns a raw sample into a sample with its stack.

use coreglass_model::event::{Cut, Sample};
use coreglass_model::stacks::ReturnAddress;
use coreglass_runtimes::Calls;
use coreglass_symbols::unwind::{CodeAt, Snapshot, Unwinder, Unwound};

use super::Converter;
use super::jit::Surroundings;
use super::output::Frame;
use super::runtimes::Unwoven;
use super::tasks::{Process, Region, TaskId};
use crate::record::{RawSample, Skid};

/// A thread's frames in user mode.
pub(super) struct Stack {
    /// Run-time addresses, innermost first. A caller's lies inside its call.
    pub frames: Vec<u64>,
    pub cut: Cut,
}

impl Converter {
    pub(super) fn sample(&mut self, time_ns: u64, task: TaskId, mut raw: RawSample) -> Sample {
        let (thread, output) = self.thread(task);
        let thread = thread.id(output);
        self.seen_running(time_ns, task);
        // Inside `exec` the user registers are still the old program's, and say nothing of loss.
        self.ensure_mapped(time_ns, task, Some(raw.address).filter(|_| !raw.in_kernel));

        let mut frames = Vec::new();
        let mut cut = Cut::Skid;
        let kernel_callers =
            if raw.in_kernel { self.kernel_callers(&raw) } else { Some(Vec::new()) };
        if raw.in_kernel {
            for &address in [raw.address].iter().chain(kernel_callers.iter().flatten()) {
                frames.push(self.modules.kernel_frame(&self.context, &mut self.output, address));
            }
        }
        if kernel_callers.is_some() {
            let (user, stack_pointers) = self.user_stack(time_ns, task, &raw);
            let mut native = Unwoven {
                addresses: &user.frames,
                stack_pointers: &stack_pointers,
                frames: Vec::new(),
                cut: user.cut,
            };
            self.add_user_frames(time_ns, task, &user.frames, !raw.in_kernel, &mut native.frames);
            let calls = raw.reading.take().map(|mut reading| {
                // A system call stores its results on the stack, so only return addresses show that it has ended.
                let word = |&address: &u64| raw.snapshot.as_ref()?.word_at(address);
                let is_return = |word: u64| user.frames.contains(&ReturnAddress(word).call());
                reading
                    .changed
                    .retain(|address| !raw.in_kernel || word(address).is_some_and(is_return));
                (reading.calls, reading.changed)
            });
            let (in_kernel, woven) = (frames.len(), self.weave(task.pid, native, calls));
            frames.extend(woven.0);
            cut = woven.1;
            if self.locks.is_contended(task.pid, time_ns) && frames.len() > in_kernel {
                self.locks.note_sample(
                    task,
                    time_ns,
                    (self.output.stack(&frames[in_kernel..]), cut),
                );
            }
            if raw.is_switch && frames.len() > in_kernel {
                self.thread(task).0.wait.leaving =
                    Some((self.output.stack(&frames[in_kernel..]), cut));
            }
        }
        let callers = self.output.stack(&frames[1..]);
        let access = self.access(task, thread, &raw);
        Sample {
            time_ns: self.output.elapsed(time_ns),
            thread,
            source: raw.source,
            weight: raw.weight,
            module: frames[0].module,
            address: frames[0].address,
            callers,
            cut: cut.into(),
            exact: raw.exact,
            cpu: raw.cpu,
            access,
            inferred: false,
        }
    }

    /// The id of a sleeping thread's stack, and the run-time addresses of its native frames.
    pub(super) fn blocked_stack(
        &mut self,
        time_ns: u64,
        task: TaskId,
        snapshot: &Snapshot,
        calls: Option<Calls>,
    ) -> ((u32, Cut), Vec<u64>) {
        self.ensure_mapped(time_ns, task, Some(snapshot.registers.instruction));
        let (mut addresses, mut frames) = (Vec::new(), Vec::new());
        let Unwound { cut, stack_pointers, .. } =
            self.unwind((time_ns, task), snapshot, &[], &mut addresses);
        self.add_user_frames(time_ns, task, &addresses, false, &mut frames);
        let native =
            Unwoven { addresses: &addresses, stack_pointers: &stack_pointers, frames, cut };
        let (frames, cut) = self.weave(task.pid, native, calls.map(|calls| (calls, Vec::new())));
        ((self.output.stack(&frames), cut), addresses)
    }

    /// For a sample in user mode it has at least that one frame. With it comes where its frames start.
    fn user_stack(&mut self, time_ns: u64, task: TaskId, raw: &RawSample) -> (Stack, Vec<u64>) {
        let has_stack = raw.snapshot.is_some() || !raw.user_chain.is_empty();
        if raw.skid != Skid::None && !raw.in_kernel && has_stack {
            return (self.precise_stack(time_ns, task, raw), Vec::new());
        }
        let (Stack { mut frames, mut cut }, mut stack_pointers) = match &raw.snapshot {
            Some(snapshot) => {
                let mut frames = Vec::new();
                let unwound = self.unwind((time_ns, task), snapshot, &raw.user_chain, &mut frames);
                if self.context.is_live() {
                    self.stack_needs.push(unwound.needed_bytes);
                }
                (Stack { frames, cut: unwound.cut }, unwound.stack_pointers)
            }
            None => {
                let process = self.tasks.processes.entry(task.pid).or_default();
                (walk_chain(raw, process, &mut self.unwinder), Vec::new())
            }
        };
        if raw.is_for_caller && frames.len() > 1 {
            frames.remove(0);
            stack_pointers.drain(..stack_pointers.len().min(1));
        } else if !raw.in_kernel {
            frames.splice(..frames.len().min(1), [raw.address]);
        } else if frames.is_empty() && !matches!(cut, Cut::NotRecorded | Cut::Skid) {
            cut = Cut::NoUserStack;
        }
        (Stack { frames, cut }, stack_pointers)
    }

    pub(super) fn add_user_frames(
        &mut self,
        time_ns: u64,
        task: TaskId,
        addresses: &[u64],
        mut running: bool,
        frames: &mut Vec<Frame>,
    ) {
        let Self { context, output, .. } = self;
        let process = self.tasks.processes.entry(task.pid).or_default();
        for &address in addresses {
            // An interpreted method goes by the address of its runtime's record of it.
            let is_method =
                || process.jit.as_ref().is_some_and(|jit| jit.function(address).is_some());
            frames.push(match process.regions.get(address) {
                None if !is_method() => Frame { module: 0, address },
                Some(Region::File { module, to_offset }) => {
                    output.file_frame(module, address.wrapping_add(*to_offset), running)
                }
                Some(Region::Generated) | None => {
                    let root = process.root.clone();
                    let jit = process.jit(context, task);
                    jit.catch_up(&Surroundings { context, root: &root }, output, time_ns);
                    jit.frame(context, output, task.tid, address, running)
                }
            });
            running = false;
        }
    }
}

/// The frames of the kernel's own chain, as far as they are in mapped code.
pub(super) fn walk_chain(raw: &RawSample, process: &Process, unwinder: &mut Unwinder) -> Stack {
    let callers = raw.user_chain.iter().skip(1).map(|&address| ReturnAddress(address).call());
    let calls = raw.user_chain.first().copied().into_iter().chain(callers);
    let frames = Vec::from_iter(calls.take_while(|&at| process.regions.get(at).is_some()));
    // In a file that cannot be read there is no telling.
    let named = frames.last().is_some_and(|&at| matches!(process.code_at(at), CodeAt::File { .. }));
    let ends_early = raw.without_snapshot == Cut::Whole
        && named
        && !unwinder.reaches_root(&frames, |at| process.code_at(at));
    Stack { frames, cut: if ends_early { Cut::ChainEnds } else { raw.without_snapshot } }
}
