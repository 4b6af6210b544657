//! How deep each task's stack gets, with what interrupts and switches put on it.
//!
//! A stack reaches as far as its task's accesses through the stack pointer do. A handler that saves the
//! task's registers there makes such accesses too, until it loads another pointer. But a frame may be
//! used through any register, and a Cortex-M saves one by itself, unseen. So the pointer is followed from
//! instruction to instruction.

use std::ops::Range;

use coreglass_isa::system::StackUse;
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
    /// Its pointer once the block at hand is over, and the lowest that this has been.
    pointer: Option<u64>,
    floor: Option<u64>,
    /// The [drift](coreglass_isa::system::StackUse::drift) since an access last showed where the pointer is.
    drift: u8,
    /// It has had a frame whose size nothing showed.
    has_drifted: bool,
    /// The emulator says where its pointer is.
    is_told: bool,
    uses_float: bool,
    /// Where its first registers were loaded from, until its own accesses show that to be its stack.
    initial: Option<Range<u64>>,
}

impl Stack {
    pub fn may_be_deeper(&self) -> bool {
        self.has_drifted || self.drift >= 2 || !self.is_told && self.floor.is_none()
    }

    fn move_to(&mut self, pointer: u64, facts: &Facts) {
        let lowest = pointer.saturating_sub(facts.stack_dip.into());
        let floor = self.floor.filter(|floor| floor.abs_diff(lowest) <= LARGEST_FRAME);
        (self.pointer, self.floor) =
            (Some(pointer), Some(floor.map_or(lowest, |floor| floor.min(lowest))));
    }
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
    fn reach(&mut self, context: u32, addresses: Range<u64>) {
        let Stack { own, whole, initial, .. } = self.all.entry(context).or_default();
        initial
            .take()
            .filter(|frame| touch(frame, &addresses))
            .into_iter()
            .for_each(|frame| whole.reach(frame));
        own.reach(addresses.clone());
        whole.reach(addresses);
    }

    /// The emulator says where a context's pointer is.
    pub fn tell(&mut self, context: u32, pointer: u64) {
        self.reach(context, pointer..pointer);
        let stack = self.all.entry(context).or_default();
        stack.is_told = true;
        // It says so only between blocks, and a frame may come and go within one.
        if stack.pointer.is_none_or(|expected| pointer < expected) {
            stack.drift = 0;
        }
    }

    /// A context starts a block.
    pub fn run(&mut self, context: u32, facts: &Facts) {
        self.last = None;
        if facts.stack_use != StackUse::default()
            || facts.stack_dip > 0
            || facts.loads_stack.is_some()
        {
            let stack = self.all.entry(context).or_default();
            if facts.loads_stack.is_some() && !facts.is_arm() {
                stack.pointer = None;
            } else if let Some(old) = stack.pointer {
                stack.move_to(old.wrapping_add_signed(facts.stack_use.moves.into()), facts);
            }
            stack.drift = stack.drift.saturating_add(facts.stack_use.drift);
            stack.uses_float |= facts.stack_use.uses_float;
        }
    }

    /// A context makes an access through another register, which may point into a frame.
    pub fn access_otherwise(&mut self, context: u32, address: u64) {
        let is_in_frame = |stack: &Stack| {
            let top = stack.own.present.end;
            stack.floor.is_some_and(|floor| {
                (floor..top).contains(&address) && top - floor <= LARGEST_FRAME
            })
        };
        if self.all.get(&context).is_some_and(is_in_frame) {
            self.reach(context, word_at(address & !(WORD - 1)));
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
            && let Some(&(_, StackUse { leaves_at: Some(offset), drift, .. })) =
                facts.stack_anchors.iter().find(|&&(index, _)| index == instruction)
        {
            let (stack, pointer) =
                (self.all.entry(context).or_default(), address.wrapping_add_signed(offset.into()));
            let earlier_drift = std::mem::replace(&mut stack.drift, drift).saturating_sub(drift);
            stack.has_drifted |=
                earlier_drift >= 2 && stack.pointer.is_some_and(|expected| pointer >= expected);
            // A task may start on the stack of the code that started it.
            stack.floor = stack.floor.filter(|_| facts.loads_stack.is_none());
            stack.move_to(pointer, facts);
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
        let stack = self.all.get_mut(&task).filter(|_| is_cortex_m);
        let frame = stack.and_then(|stack| {
            stack.has_drifted |= stack.drift >= 2;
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
