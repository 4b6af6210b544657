//! The one mapping that a traced process shares with us, and what lies where in it.
//!
//! Offsets count from the mapping's first 2 MiB boundary. Each thread has a *thread area*, which its GS
//! base points to: slots for registers and for talking to the gate, then its log or its counters.
//!
//! After the part that the process maps comes the table of points, in order of offset. By that the
//! guardian takes threads out of translated code, whatever has become of us.

use std::borrow::Borrow;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use coreglass_linux::shared::SharedMemory;
use coreglass_recorder::threads::Layout;

use crate::tokens::PASSING;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A byte for each system call number, which is not zero if the call needs the gate.
pub const WATCHED_CALLS: usize = 512 * KIB;
/// One of [`bell`].
pub const BELL: usize = 576 * KIB;
/// The kernel marks this word if we are killed.
pub const OWNER: usize = BELL + 64;
/// A `timespec`: how long a thread sleeps in the gate before it looks at [`OWNER`].
pub const PATIENCE: usize = OWNER + 16;
/// How often a thread in the gate looks for its answer before it gives up its CPU.
pub const SPINS: usize = PATIENCE + 16;
pub const CODE: usize = MIB;

/// A log is full once its position is just past a multiple of this, which takes no flags to test.
pub const LOG_BOUNDARY: usize = 2 * MIB;
/// How far past the boundary a full log may have been written.
pub const LOG_SLACK: usize = 8 * KIB;
const LOG_SIZE: usize = 1024 * KIB;
/// The area before may write into the start of this one.
const SLOTS: usize = 64 * KIB;

/// An entry of the table is the two words of a point, the second of which has an offset in the code as
/// its high half. The first entry is only the number of the others.
const ENTRY_SIZE: usize = 16;

/// Where computed branches go, by the low bits of their target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JumpTable {
    /// By 13 bits.
    #[default]
    Small,
    /// By 16.
    Large,
}

impl JumpTable {
    /// Each is aligned to its size.
    pub fn offsets(self) -> Range<usize> {
        if self == Self::Small { 640 * KIB..704 * KIB } else { 0..WATCHED_CALLS }
    }

    /// The offset of a target's word.
    pub fn place(self, target: u64) -> usize {
        self.offsets().start + (target as usize).wrapping_mul(8) % self.offsets().len()
    }
}

/// Offsets from the GS base.
pub mod slot {
    /// The address at which the log goes on. R11 has a copy while its own value is saved.
    pub const POSITION: u32 = 0;
    /// For a register that stands in for RIP.
    pub const BORROWED: u32 = 8;
    /// AX after `lahf` and `seto al`.
    pub const FLAGS: u32 = 16;
    pub const EPOCH: u32 = 24;
    /// The original address that a thread in the gate is at, or that it returns to from a handler.
    pub const ADDRESS: u32 = 192;
    /// The translated address at which it goes on.
    pub const RESUME: u32 = 200;
    pub const REQUEST: u32 = 208;
    /// The GS base itself.
    pub const AREA: u32 = 216;
    /// The CPU that it came to the gate on, in the low 12 bits.
    pub const CPU: u32 = 224;
    /// The time-stamp counter when it last came to the gate.
    pub const ENTERED: u32 = 232;
    /// The same when it last left.
    pub const LEFT: u32 = 240;
    pub const WAITING: u32 = 256;
    pub const ASLEEP: u32 = 260;
    /// Where a thread that has no log puts the time of each system call.
    pub const STAMP: u32 = 320;
    /// RCX before the last `rep` instruction.
    pub const ROUNDS: u32 = 336;
    /// It tells which question has been answered, and is 0 once the thread has taken the answer.
    pub const ANSWERED: u32 = 344;
    /// That answer: a word for each of the first four registers.
    pub const ANSWER: u32 = 352;
    /// Where the guardian may send it for a signal's handler, or 0 if it may not.
    pub const HANDLER_ENTRY: u32 = 384;
    pub const INTERRUPTIONS_WRITTEN: u32 = 392;
    pub const INTERRUPTIONS_TAKEN: u32 = 400;
    /// The translated address at which it was last sent on from a stop.
    pub const SENT_TO: u32 = 408;
    /// A copy of the `ucontext` with which it returns from a signal's handler.
    pub const CONTEXT: u32 = 1024;
    /// The ring in which the guardian notes where signals have found it.
    pub const INTERRUPTIONS: u32 = 1344;
    pub const COUNTERS: u32 = 4096;

    /// Where added code keeps a register while it uses it.
    pub const fn saved(register: crate::registers::Register) -> u32 {
        32 + 8 * register.0 as u32
    }
}

/// What the word at [`BELL`] says.
pub mod bell {
    pub const QUIET: u32 = 0;
    pub const RUNG: u32 = 1;
    /// Whoever rings must also wake the server.
    pub const SERVER_ASLEEP: u32 = 2;
}

/// How large the parts are. Only pages that are touched take memory.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub code: usize,
    /// After the code, where cold fragments count.
    heat: usize,
    pub areas: usize,
    area: usize,
}

impl Shape {
    /// From ample to frugal, for when address space is limited.
    pub fn choices(counting: bool) -> [Self; 3] {
        let (area, areas) = if counting { (16 * MIB, 2048) } else { (4 * MIB, 4096) };
        [
            Self { code: 479 * MIB, heat: 32 * MIB, areas, area },
            Self { code: 59 * MIB, heat: 4 * MIB, areas: 64, area: 4 * MIB },
            Self { code: 14 * MIB, heat: MIB, areas: 4, area: 4 * MIB },
        ]
    }

    /// The length of the mapping.
    pub fn size(self) -> usize {
        LOG_BOUNDARY + self.heat().end + self.areas * self.area + SLOTS
    }

    /// How many points there is room for.
    pub fn points(self) -> usize {
        self.code / ENTRY_SIZE * 2
    }

    pub fn layout(self) -> Layout {
        Layout {
            mapped: self.size() as u64,
            size: (self.size() + (1 + self.points()) * ENTRY_SIZE) as u64,
            code: CODE as u64..(CODE + self.code) as u64,
            alignment: LOG_BOUNDARY as u64,
        }
    }

    /// The one that has this layout.
    pub fn of(layout: &Layout) -> Option<Self> {
        [false, true].into_iter().flat_map(Self::choices).find(|shape| shape.layout() == *layout)
    }

    pub fn heat(self) -> Range<usize> {
        CODE + self.code..CODE + self.code + self.heat
    }

    pub fn counters(self) -> usize {
        (self.area - SLOTS - slot::COUNTERS as usize) / 8
    }

    /// The offset of the GS base.
    pub fn area(self, index: usize) -> usize {
        self.heat().end + index * self.area + SLOTS
    }

    /// One of the two buffers of the area at this offset, without its slack. The payload of
    /// its first record is aligned, for a thread that has alignment checks on.
    pub fn log(area: usize, buffer: usize) -> Range<usize> {
        let end = area - SLOTS + (buffer + 1) * LOG_BOUNDARY;
        end - LOG_SIZE - PASSING..end
    }
}

/// Our view of the mapping.
pub struct Arena<Memory = SharedMemory> {
    memory: Memory,
    /// Where the target has it.
    pub mapped: Range<u64>,
    /// How far into the mapping offset 0 is.
    origin: usize,
    pub shape: Shape,
}

impl Arena {
    pub fn map(file: &File, start: u64, shape: Shape) -> std::io::Result<Self> {
        Ok(Self::new(SharedMemory::map(file)?, start, shape))
    }
}

impl<Memory: Borrow<SharedMemory>> Arena<Memory> {
    pub fn new(memory: Memory, start: u64, shape: Shape) -> Self {
        let origin = (start.next_multiple_of(LOG_BOUNDARY as u64) - start) as usize;
        Self { memory, mapped: start..start + shape.size() as u64, origin, shape }
    }

    /// The target's address for an offset.
    pub fn address(&self, offset: usize) -> u64 {
        self.mapped.start + (self.origin + offset) as u64
    }

    /// The offset of a target's address. It is meaningless if that is outside.
    pub fn offset(&self, address: u64) -> usize {
        address.wrapping_sub(self.address(0)) as usize
    }

    /// The offset of a thread's area, if its GS base is one.
    pub fn area_at(&self, gs_base: u64) -> Option<usize> {
        let (offset, shape) = (self.offset(gs_base), self.shape);
        let index = offset.wrapping_sub(shape.area(0)) / shape.area;
        (index < shape.areas && shape.area(index) == offset).then_some(offset)
    }

    pub fn half(&self, offset: usize) -> &AtomicU32 {
        self.memory.borrow().half(self.origin + offset)
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.memory.borrow().word(self.origin + offset)
    }

    pub fn read(&self, range: Range<usize>, out: &mut Vec<u8>) {
        self.memory.borrow().read(self.origin + range.start..self.origin + range.end, out);
    }

    /// The time stamp that follows the token of a record at this offset.
    pub fn stamp_at(&self, offset: usize) -> u64 {
        let mut stamp = Vec::new();
        self.read(offset + PASSING..offset + PASSING + 8, &mut stamp);
        stamp.try_into().map_or(0, u64::from_le_bytes)
    }

    /// The same for the `position` in a thread's slot, which the target may have scribbled on.
    pub fn stamp_for(&self, position: u64) -> Option<u64> {
        let offset = self.offset(position);
        (offset < self.shape.area(self.shape.areas) - 16).then(|| self.stamp_at(offset))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.memory.borrow().write(self.origin + offset, bytes);
    }

    pub fn wait_while(&self, offset: usize, value: u32) {
        self.memory.borrow().wait_while(self.origin + offset, value);
    }

    pub fn wake(&self, offset: usize) {
        self.memory.borrow().wake(self.origin + offset);
    }

    /// Runs `work`, during which threads in the gate can tell that somebody will answer.
    pub fn vouch_during(&self, work: impl FnOnce()) {
        self.memory.borrow().vouch_during(self.origin + OWNER, work);
    }

    fn table_word(&self, entry: usize, word: usize) -> &AtomicU64 {
        self.memory.borrow().word(self.shape.size() + entry * ENTRY_SIZE + 8 * word)
    }

    pub fn point_count(&self) -> usize {
        self.table_word(0, 0).load(Ordering::Acquire) as usize
    }

    /// Empties the table. No thread may be in the code.
    pub fn clear_points(&self) {
        self.table_word(0, 0).store(0, Ordering::Release);
    }

    /// Adds points, before any thread can reach their code.
    pub fn add_points(&self, points: &[[[u8; 8]; 2]]) {
        let count = self.point_count();
        let end = self.shape.size() + (1 + count) * ENTRY_SIZE;
        self.memory.borrow().write(end, points.as_flattened().as_flattened());
        self.table_word(0, 0).store((count + points.len()) as u64, Ordering::Release);
    }

    /// The last point at or before a target's address, if that is in the code, and how far before.
    pub fn point_at(&self, address: u64) -> Option<([u64; 2], u64)> {
        let offset =
            Some(self.offset(address)).filter(|at| (CODE..CODE + self.shape.code).contains(at))?;
        let word = |entry, word| self.table_word(entry, word).load(Ordering::Relaxed);
        let (mut found, mut last) = (0, self.point_count().min(self.shape.points()));
        while found < last {
            let middle = (found + last).div_ceil(2);
            if word(middle, 1) >> 32 <= offset as u64 { found = middle } else { last = middle - 1 }
        }
        let words = [word(found, 0), word(found, 1)];
        (found > 0).then(|| (words, offset as u64 - (words[1] >> 32)))
    }

    /// Gives memory to so many bytes of code from `offset`, and to the points that will go with them. That is
    /// quicker than a fault for each page, and lets each of the target's own faults map many.
    pub fn prepare(&self, offset: usize, length: usize) {
        let (memory, table) =
            (self.memory.borrow(), self.shape.size() + self.point_count() * ENTRY_SIZE);
        memory.populate(self.origin + offset..self.origin + offset + length);
        memory.populate(table..table + length);
    }

    /// Points the jump whose displacement is at `link` to the offset `target`.
    pub fn redirect(&self, link: usize, target: usize) {
        let (word, shift) = (self.word(link & !7), link % 8 * 8);
        let distance = u64::from(target.wrapping_sub(link + 4) as u32);
        let others = word.load(Ordering::Relaxed) & !(u64::from(u32::MAX) << shift);
        word.store(others | distance << shift, Ordering::Release);
    }

    /// Makes a place of a jump table lead to an offset.
    pub fn lead_place(&self, place: usize, offset: usize) {
        self.word(place).store(self.address(offset), Ordering::Release);
    }

    /// The same for all its places.
    pub fn fill_jump_table(&self, table: JumpTable, offset: usize) {
        let places = table.offsets();
        self.memory.borrow().populate(self.origin + places.start..self.origin + places.end);
        places.step_by(8).for_each(|place| self.lead_place(place, offset));
    }

    /// Zeroes the area at this offset, and frees its memory.
    pub fn clear_area(&self, area: usize) -> std::io::Result<()> {
        let start = self.origin + area;
        self.memory.borrow().release(start..start + self.shape.area - SLOTS + LOG_SLACK)
    }
}
