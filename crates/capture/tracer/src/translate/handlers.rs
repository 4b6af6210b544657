//! How the guardian sends a thread into a signal's handler without waiting for us.
//!
//! The thread goes there as by a computed branch. Where the signal found it is left in a ring in its
//! area, and is worked into its account before anything that it has logged since. Whatever is out of
//! the ordinary is refused here, and reported to the engine like any other stop.

use std::borrow::Borrow;
use std::sync::atomic::Ordering;

use bytemuck::{Pod, Zeroable};
use coreglass_linux::ptrace::RawRegisters;
use coreglass_linux::shared::SharedMemory;
use coreglass_linux::system::time_stamp;
use coreglass_pt::rounds::Repetition;
use coreglass_recorder::threads::View;

use super::{Held, Point, Step, StepKind, Until};
use crate::arena::{Arena, LOG_BOUNDARY, LOG_SLACK, Shape, slot};
use crate::registers::{ALIGNMENT_CHECK, R11, RAX, RCX, RSP, Registers, TRAP_FLAG};

const RING_LENGTH: u64 =
    (slot::COUNTERS - slot::INTERRUPTIONS) as u64 / size_of::<Interruption>() as u64;

/// How things stood when a thread was taken out of translated code.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Interruption {
    pub translated_at: u64,
    /// The original address.
    pub address: u64,
    /// How far RCX has fallen since the last `rep` instruction began.
    pub rounds: u64,
    pub flags: u64,
    pub stack: u64,
    /// The target's address at which the log goes on.
    pub position: u64,
    /// The time stamp that is there, which is that of the system call if the thread was in one.
    pub call_ticks: u64,
    pub ticks: u64,
    /// The original address at which it goes on, if the guardian has sent it on.
    pub handler: u64,
}

impl Interruption {
    /// For the thread of this `area`, which has stopped at `translated_at` and has its original `registers`.
    pub fn of(
        arena: &Arena<impl Borrow<SharedMemory>>,
        area: usize,
        (translated_at, ticks): (u64, u64),
        registers: &Registers,
    ) -> Self {
        let read = |slot: u32| arena.word(area + slot as usize).load(Ordering::Acquire);
        let position = read(slot::POSITION);
        Self {
            translated_at,
            address: registers.rip(),
            rounds: read(slot::ROUNDS).wrapping_sub(registers[RCX]),
            flags: registers.flags(),
            stack: registers[RSP],
            position,
            call_ticks: arena.stamp_for(position).unwrap_or(0),
            ticks,
            handler: 0,
        }
    }

    /// What the thread had done of a `rep` instruction, if it was in one at this `point` of a fragment with these `steps`.
    pub fn repetition(&self, point: Point, steps: &[Step]) -> Option<Repetition> {
        let index = point.begun?;
        let step = steps[usize::from(index)];
        let StepKind::Repeat { is_narrow, until } = step.kind else { return None };
        let rounds = self.rounds & u64::MAX >> (32 * u32::from(is_narrow));
        let is_finished = index < point.passed.steps;
        let ran_out = is_finished
            && until.is_some_and(|until| Until::has_run_out(rounds, until.is_met(self.flags)));
        Some(Repetition { address: step.address, rounds: rounds + u64::from(ran_out), is_finished })
    }

    /// Takes the oldest from an area's ring.
    pub fn take(arena: &Arena, area: usize) -> Option<Self> {
        let [written, taken] = counts(arena, area)?;
        let mut bytes = Vec::new();
        (taken != written).then(|| {
            arena.read(place(area, taken)..place(area, taken) + size_of::<Self>(), &mut bytes);
            let count = arena.word(area + slot::INTERRUPTIONS_TAKEN as usize);
            count.store(taken.wrapping_add(1), Ordering::Release);
            bytemuck::pod_read_unaligned(&bytes)
        })
    }

    /// Gives `None` if the ring is full.
    fn add(&self, arena: &Arena<&SharedMemory>, area: usize) -> Option<()> {
        let [written, _] = counts(arena, area)
            .filter(|&[written, taken]| written.wrapping_sub(taken) < RING_LENGTH)?;
        arena.write(place(area, written), bytemuck::bytes_of(self));
        let count = arena.word(area + slot::INTERRUPTIONS_WRITTEN as usize);
        count.store(written.wrapping_add(1), Ordering::Release);
        Some(())
    }
}

/// How many have been written and taken, unless the program has scribbled on that.
fn counts(arena: &Arena<impl Borrow<SharedMemory>>, area: usize) -> Option<[u64; 2]> {
    let [written, taken] = [slot::INTERRUPTIONS_WRITTEN, slot::INTERRUPTIONS_TAKEN]
        .map(|slot| arena.word(area + slot as usize).load(Ordering::Acquire));
    (written.wrapping_sub(taken) <= RING_LENGTH).then_some([written, taken])
}

fn place(area: usize, count: u64) -> usize {
    area + slot::INTERRUPTIONS as usize + (count % RING_LENGTH) as usize * size_of::<Interruption>()
}

/// The guardian's [`coreglass_recorder::threads::Translation::enter_handler`].
pub fn enter_handler(
    (memory, start, layout): View,
    interrupted: RawRegisters,
    delivered: RawRegisters,
) -> Option<RawRegisters> {
    let arena = Arena::new(memory, start, Shape::of(layout)?);
    let (mut before, mut registers) = (Registers(interrupted), Registers(delivered));
    let (area, translated_at) = (arena.area_at(before.gs_base())?, before.rip());
    let word = |slot: u32| arena.word(area + slot as usize);
    let (point, _) = Point::find(&arena, translated_at)?;
    point.restore(&mut before, |slot| word(slot).load(Ordering::Acquire));
    let interruption = Interruption::of(&arena, area, (translated_at, time_stamp()), &before);
    let entry = word(slot::HANDLER_ENTRY).load(Ordering::Acquire);
    let has_frame = registers[RSP] != before[RSP];
    // A fragment takes it that there is room for its record.
    let has_room = interruption.position as usize % LOG_BOUNDARY >= LOG_SLACK;
    let is_trapping = (before.flags() | registers.flags()) & (TRAP_FLAG | ALIGNMENT_CHECK) != 0;
    // The server may be answering a thread that is in the gate, and the engine must hear of one that signals starve.
    let has_run =
        point.held != Held::InGate && word(slot::SENT_TO).load(Ordering::Acquire) != translated_at;
    if entry == 0 || !has_frame || !has_room || is_trapping || !has_run {
        return None;
    }
    Interruption { handler: registers.rip(), ..interruption }.add(&arena, area)?;
    for register in [RAX, RCX, R11] {
        word(slot::saved(register)).store(registers[register], Ordering::Release);
    }
    (registers[RAX], registers[R11]) = (registers.rip(), interruption.position);
    registers.forget_call();
    registers.set_gs_base(arena.address(area));
    registers.set_rip(entry);
    word(slot::SENT_TO).store(entry, Ordering::Release);
    Some(registers.0)
}
