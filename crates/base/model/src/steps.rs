//! What a guest's CPUs do, as 32-bit words. The QEMU plugin writes the same.
//!
//! A word without its top bit is a block that ran: the id in 22 bits, and above them how many of its
//! instructions ran, or 0 for all. Any other has a kind in the next four bits and a number in the
//! rest, and some kinds are followed by one or two 64-bit values.

use std::io;

use crate::event::Steps;

/// Ids of blocks are below this.
pub const MAX_BLOCKS: u32 = 1 << ID_BITS;
/// Ids of CPUs are below this.
pub const MAX_CPUS: u32 = 4096;
/// A kernel's ids of tasks and of objects are below this.
pub const MAX_TASKS: u32 = 1 << TASK_BITS;
/// No block has more instructions.
pub const LONGEST_BLOCK: usize = 512;
/// No event holds more bytes of steps.
pub const MAX_UNPACKED: usize = 4 << 20;

const ID_BITS: u32 = 22;
const TASK_BITS: u32 = 20;
const KIND_SHIFT: u32 = 27;
const STORE_BIT: u32 = 1 << 9;
const EVENT_TARGET: usize = 1 << 20;
/// Steps are so alike that more effort gains little.
const ZSTD_LEVEL: i32 = 1;

/// One thing that happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A block ran.
    Run(u32),
    /// Only so many of a block's instructions ran.
    Cut(u32, u32),
    /// What follows is on this CPU.
    Cpu(u32),
    /// An instruction of the last block, by its index, loaded or stored.
    Access {
        /// The index.
        instruction: u32,
        /// It stored.
        stores: bool,
        /// Where.
        address: u64,
    },
    /// The stack pointer has this value as the last block starts.
    Stack(u64),
    /// The CPU has slept for so many nanoseconds.
    Slept(u64),
    /// Something ran that is unknown.
    Gap,
    /// The CPU's thread has ended, and another may take its number.
    End,
    /// The task that is named after this block's function runs now.
    Task(u32),
    /// The interrupt that is named after this block's function begins.
    Interrupt(u32),
    /// The innermost interrupt is over.
    Resume,
    /// The last block has stored so many bytes. The recorder takes these out again.
    Stored {
        /// From 1 to 8.
        size: u32,
        /// Where.
        address: u64,
        /// What.
        value: u64,
    },
    /// The guest's kernel has made this change to the task that has this id.
    Kernel(TaskChange, u32),
    /// The kernel's object that has this id is now at this [level](crate::event::KernelObjectKind).
    Level(u32, u64),
    /// The kernel has counted so many ticks. With none, it has put one off until later.
    Ticks(u32),
}

/// What a kernel does with a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskChange {
    /// It is the one to run from now on. With an id of 0, none is.
    Runs,
    /// It may run.
    Ready,
    /// It waits, and not for a mutex.
    Waits,
    /// It waits for the mutex that has this id, or 0 if that is unknown. After [`Self::Waits`], it is
    /// what that wait has turned out to be.
    WaitsForMutex(u32),
    /// This is its own priority from now on.
    Priority(i32),
}

impl Step {
    /// Appends its words.
    pub fn encode(self, out: &mut Vec<u8>) {
        let tagged = |kind: u32, number: u32| (16 + kind) << KIND_SHIFT | number;
        let (word, value) = match self {
            Self::Run(block) => (block, None),
            Self::Cut(block, ran) => (ran << ID_BITS | block, None),
            Self::Cpu(cpu) => (tagged(0, cpu), None),
            Self::Access { instruction, stores, address } => {
                (tagged(1, instruction | if stores { STORE_BIT } else { 0 }), Some(address))
            }
            Self::Stack(address) => (tagged(2, 0), Some(address)),
            Self::Slept(ns) => (tagged(3, 0), Some(ns)),
            Self::Gap => (tagged(4, 0), None),
            Self::End => (tagged(5, 0), None),
            Self::Task(block) => (tagged(6, block), None),
            Self::Interrupt(block) => (tagged(7, block), None),
            Self::Resume => (tagged(8, 0), None),
            Self::Stored { size, address, .. } => (tagged(9, size), Some(address)),
            Self::Kernel(change, task) => {
                let (code, value) = match change {
                    TaskChange::Runs => (0, None),
                    TaskChange::Ready => (1, None),
                    TaskChange::Waits => (2, None),
                    TaskChange::WaitsForMutex(mutex) => (3, Some(mutex.into())),
                    TaskChange::Priority(priority) => (4, Some(priority as u64)),
                };
                (tagged(10, code << TASK_BITS | task), value)
            }
            Self::Level(object, level) => (tagged(11, object), Some(level)),
            Self::Ticks(count) => (tagged(12, count.min((1 << KIND_SHIFT) - 1)), None),
        };
        out.extend(word.to_le_bytes());
        out.extend(value.into_iter().flat_map(u64::to_le_bytes));
        if let Self::Stored { value, .. } = self {
            out.extend(value.to_le_bytes());
        }
    }
}

/// The steps in some bytes. Any that makes no sense is a [`Step::Gap`].
pub struct Decoder<'a>(std::slice::Iter<'a, [u8; 4]>);

impl<'a> Decoder<'a> {
    /// Starts at the first.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.as_chunks().0.iter())
    }

    /// How many bytes are left.
    pub fn left(&self) -> usize {
        self.0.len() * 4
    }

    /// Those bytes.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0.as_slice().as_flattened()
    }

    /// Passes over so many steps, which must all be [`Step::Run`].
    #[inline]
    pub fn skip_runs(&mut self, count: usize) {
        self.0 = self.0.as_slice()[count..].iter();
    }

    /// Passes over the blocks that come next, whole or cut.
    #[inline]
    pub fn skip_blocks(&mut self) {
        self.skip_runs(self.0.clone().take_while(|[.., top]| top & 0x80 == 0).count());
    }

    fn rare(&mut self, word: u32) -> Option<Step> {
        let number = word & ((1 << KIND_SHIFT) - 1);
        let mut half = || Some(u64::from(u32::from_le_bytes(*self.0.next()?)));
        let mut value = || Some(half()? | half()? << 32);
        Some(match (word >> KIND_SHIFT).checked_sub(16) {
            None => Step::Cut(word % MAX_BLOCKS, word >> ID_BITS),
            Some(0) if number < MAX_CPUS => Step::Cpu(number),
            Some(1) => Step::Access {
                instruction: number % STORE_BIT,
                stores: number & STORE_BIT != 0,
                address: value()?,
            },
            Some(2) => Step::Stack(value()?),
            Some(3) => Step::Slept(value()?),
            Some(5) => Step::End,
            Some(6) => Step::Task(number),
            Some(7) => Step::Interrupt(number),
            Some(8) => Step::Resume,
            Some(9) => {
                Step::Stored { size: number.clamp(1, 8), address: value()?, value: value()? }
            }
            Some(10) => {
                let change = match number >> TASK_BITS {
                    0 => TaskChange::Runs,
                    1 => TaskChange::Ready,
                    2 => TaskChange::Waits,
                    3 => TaskChange::WaitsForMutex(value()? as u32),
                    4 => TaskChange::Priority(value()? as i32),
                    _ => return None,
                };
                Step::Kernel(change, number % MAX_TASKS)
            }
            Some(11) => Step::Level(number, value()?),
            Some(12) => Step::Ticks(number),
            _ => return None,
        })
    }
}

impl Iterator for Decoder<'_> {
    type Item = Step;

    #[inline]
    fn next(&mut self) -> Option<Step> {
        let word = u32::from_le_bytes(*self.0.next()?);
        Some(if word < MAX_BLOCKS { Step::Run(word) } else { self.rare(word).unwrap_or(Step::Gap) })
    }
}

/// Makes events of steps.
pub struct Packer {
    pending: Vec<u8>,
    cpu: u32,
    sequence: u64,
    compressor: zstd::bulk::Compressor<'static>,
}

impl Packer {
    /// Starts on CPU 0.
    pub fn new() -> io::Result<Self> {
        let compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        Ok(Self { pending: Vec::new(), cpu: 0, sequence: 0, compressor })
    }

    /// Adds a step to the next event.
    #[inline]
    pub fn push(&mut self, step: Step) {
        if self.pending.is_empty() {
            Step::Cpu(self.cpu).encode(&mut self.pending);
        }
        if let Step::Cpu(cpu) = step {
            self.cpu = cpu;
        }
        step.encode(&mut self.pending);
    }

    /// Whether it is time for [`Self::take`].
    pub fn is_full(&self) -> bool {
        self.pending.len() >= EVENT_TARGET
    }

    /// The event of the steps that were pushed, if any were.
    pub fn take(&mut self) -> io::Result<Option<Steps>> {
        let mut pending = std::mem::take(&mut self.pending);
        let event = (!pending.is_empty()).then(|| self.pack(&pending)).transpose();
        pending.clear();
        self.pending = pending;
        event
    }

    /// The steps that were pushed, for [`Self::pack`].
    pub fn take_unpacked(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.pending)
    }

    /// The event of steps that are encoded already, and start with their CPU.
    pub fn pack(&mut self, bytes: &[u8]) -> io::Result<Steps> {
        self.sequence += 1;
        Ok(Steps { sequence: self.sequence - 1, packed: self.compressor.compress(bytes)? })
    }

    /// The last event will not be stored after all.
    pub fn withdraw(&mut self) {
        self.sequence -= 1;
    }
}

/// Reads events of steps, in order.
pub struct Unpacker {
    bytes: Vec<u8>,
    sequence: u64,
    decompressor: zstd::bulk::Decompressor<'static>,
}

impl Unpacker {
    /// Expects the first.
    pub fn new() -> io::Result<Self> {
        let decompressor = zstd::bulk::Decompressor::new()?;
        Ok(Self { bytes: Vec::with_capacity(MAX_UNPACKED), sequence: 0, decompressor })
    }

    /// The steps, and whether any before them are missing.
    pub fn unpack(&mut self, steps: &Steps) -> (Decoder<'_>, bool) {
        let follows = steps.sequence == self.sequence;
        self.sequence = steps.sequence.wrapping_add(1);
        self.bytes.clear();
        let is_whole =
            self.decompressor.decompress_to_buffer(&steps.packed, &mut self.bytes).is_ok();
        (Decoder::new(if is_whole { &self.bytes } else { &[] }), !(follows && is_whole))
    }
}
