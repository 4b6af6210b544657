//! How deep each task's stack gets, with what interrupts and switches put on it.
//!
//! A stack reaches as far as its task's accesses through the stack pointer do. A handler that saves the
//! task's registers there makes such accesses too, until it loads another pointer. But a Cortex-M saves a
//! frame by itself, unseen, so there the pointer is followed from instruction to instruction.

use std::ops::Range;

use foldhash::HashMap;

use super::blocks::Facts;
use super::lengths::length;
use super::watcher::Access;

/// A context whose stack pointer moves further than this at once has gone to another stack.
const LARGEST_FRAME: u64 = 1 << 16;
/// An access is taken to be of a word, the least that a stack holds.
const WORD: u64 = 4;
/// A handler's first access is on the task's stack if it is no further than this below the rest.
const LARGEST_CONTEXT: u64 = 1024;
/// A frame that is restored may end in so many bytes that are not loaded.
const LARGEST_GAP: u64 = 512;
/// A Cortex-M's frames, without and with floating-point registers. They start at a multiple of 8.
const EXCEPTION_FRAMES: [u64; 2] = [32, 104];

/// Addresses of the stack that is in use, and of the largest that has been.
#[derive(Clone, Default)]
pub struct Extent {
    present: Range<u64>,
    pub deepest: Range<u64>,
}

impl Extent {
    fn reach(&mut self, Range { start, end }: Range<u64>) {
        let Self { present, deepest } = self;
        let is_near = start.saturating_add(LARGEST_FRAME) >= present.start
            && start <= present.end.saturating_add(LARGEST_FRAME);
        *present = match is_near && present.end > 0 {
            true => present.start.min(start)..present.end.max(end),
            false => start..end,
        };
        if length(present) >= length(deepest) {
            *deepest = present.clone();
        }
    }
}

/// A context's stack.
#[derive(Clone, Default)]
pub struct Stack {
    /// What it has used itself, and that with what handlers have.
    pub own: Extent,
    pub whole: Extent,
    /// On a Cortex-M, its pointer once the block at hand is over.
    pointer: Option<u64>,
    uses_float: bool,
    /// Where its first registers were loaded from, until its own accesses show that to be its stack.
    initial: Option<Range<u64>>,
}

/// The handlers that have taken a CPU from a task.
struct Interruption {
    task: u32,
    /// On a Cortex-M, where what has been saved so far starts, and the latest stores one after another.
    saved: Option<(u64, Range<u64>)>,
    /// They run on the task's own stack.
    shares_stack: bool,
}

#[derive(Default)]
pub struct Stacks {
    /// By context.
    pub all: HashMap<u32, Stack>,
    /// By CPU.
    interruptions: HashMap<u32, Interruption>,
    /// The last access through the pointer. Only an instruction's first says where that is.
    last: Option<(u32, u32)>,
    /// By CPU, what has been loaded through a stack pointer that is no context's yet.
    restored: HashMap<u32, Range<u64>>,
}

impl Stacks {
    /// A context uses these addresses as its stack.
    pub fn reach(&mut self, context: u32, addresses: Range<u64>) {
        let Stack { own, whole, initial, .. } = self.all.entry(context).or_default();
        initial
            .take()
            .filter(|frame| touch(frame, &addresses))
            .into_iter()
            .for_each(|frame| whole.reach(frame));
        own.reach(addresses.clone());
        whole.reach(addresses);
    }

    /// A context starts a block.
    pub fn run(&mut self, context: u32, facts: &Facts) {
        self.last = None;
        if facts.stack_use.moves != 0 || facts.stack_use.uses_float {
            let Stack { pointer, uses_float, .. } = self.all.entry(context).or_default();
            *pointer = pointer.map(|old| old.wrapping_add_signed(facts.stack_use.moves.into()));
            *uses_float |= facts.stack_use.uses_float;
        }
    }

    /// A context makes an access through the pointer of its own stack.
    pub fn access(
        &mut self,
        context: u32,
        facts: &Facts,
        Access { block, instruction, address, .. }: Access,
    ) {
        self.reach(context, word_at(address));
        if self.last.replace((block, instruction)) != Some((block, instruction))
            && let Some(&(_, offset)) =
                facts.stack_anchors.iter().find(|&&(index, _)| index == instruction)
        {
            self.all.entry(context).or_default().pointer =
                Some(address.wrapping_add_signed(offset.into()));
        }
    }

    /// A switch loads through the stack pointer that it has set.
    pub fn restore(&mut self, cpu: u32, address: u64) {
        let known = self.restored.remove(&cpu).filter(|known| touch(known, &word_at(address)));
        let known = known.unwrap_or(word_at(address));
        self.restored.insert(cpu, known.start.min(address)..known.end.max(word_at(address).end));
    }

    /// A task gets a CPU. The frame that it was restored from may have been made through any register.
    pub fn resume(&mut self, cpu: u32, task: u32) {
        let (Some(frame), stack) = (self.restored.remove(&cpu), self.all.entry(task).or_default())
        else {
            return;
        };
        match stack.whole.present.is_empty() {
            true => stack.initial = Some(frame),
            false if touch(&frame, &stack.whole.present) => stack.whole.reach(frame),
            false => {}
        }
    }

    /// A handler takes the CPU from a task.
    pub fn interrupt(&mut self, cpu: u32, task: u32, is_cortex_m: bool) {
        let stack = self.all.get(&task).filter(|_| is_cortex_m);
        let frame = stack.and_then(|stack| {
            Some(
                stack.pointer?.saturating_sub(EXCEPTION_FRAMES[usize::from(stack.uses_float)]) & !7,
            )
        });
        frame
            .into_iter()
            .for_each(|start| self.all.entry(task).or_default().whole.reach(word_at(start)));
        let saved = frame.map(|start| (start, 0..0));
        self.interruptions.insert(cpu, Interruption { task, saved, shares_stack: false });
    }

    /// A handler stores. `is_pushed` if that is through the stack pointer, which it has not changed for another.
    pub fn store_in_handler(&mut self, cpu: u32, address: u64, is_pushed: bool) {
        let Some(Interruption { task, saved, shares_stack }) = self.interruptions.get_mut(&cpu)
        else {
            return;
        };
        let Some(Stack { whole, .. }) = self.all.get_mut(task) else { return };
        let present = &whole.present;
        let start = match saved {
            _ if *shares_stack && is_pushed => address,
            Some((lowest, run)) => {
                *run = if run.end == address { run.start } else { address }..word_at(address).end;
                if run.end != *lowest {
                    return;
                }
                *lowest = run.start;
                run.start
            }
            None if is_pushed
                && (present.start.saturating_sub(LARGEST_CONTEXT)..present.end)
                    .contains(&address) =>
            {
                address
            }
            None => return,
        };
        *shares_stack |= is_pushed;
        whole.reach(word_at(start));
    }
}

/// Whether two ranges are so near that they are parts of one stack.
fn touch(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start <= other.end.saturating_add(LARGEST_CONTEXT)
        && other.start <= one.end.saturating_add(LARGEST_GAP)
}

fn word_at(address: u64) -> Range<u64> {
    address..address.saturating_add(WORD)
}
