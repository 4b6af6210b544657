//! The call that moves the rest of a transfer.
//!
//! It has the number of the program's own call, unless the thread's seccomp filters allow a better one.

use coreglass_linux::memory;
use coreglass_linux::ptrace::SystemCall;
use coreglass_model::units::SECOND;

/// The most that one call moves.
pub const LARGEST_TRANSFER: u64 = 0x7fff_f000;
pub const MOST_VECTORS: u64 = 1024;
pub const MESSAGE_SIZE: u64 = size_of::<libc::mmsghdr>() as u64;

/// How a call is told where its units go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    /// By the argument that points to them, with a unit's size; that which says how many to wait for;
    /// and that, if another, which says how many there is room for.
    Arguments(Option<(usize, u64)>, usize, Option<usize>),
    /// By an array of `iovec`.
    Vectors,
    /// By a `msghdr`.
    Message,
}

/// What has to be minded between the parts of a transfer on a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    /// Each part sees the same bytes again, and so is the whole call.
    Peeks,
    /// Descriptors may come with later bytes. The kernel has overwritten the size of the room for
    /// them, so the call has to end before those bytes.
    TakesDescriptors,
    /// The units are messages on a stream, and those that are counted may be short.
    CutsMessages,
}

/// The bytes, messages or events of a transfer.
pub struct Units {
    /// How many it waits for.
    pub least: u64,
    /// How many it takes if they are there by then, as a read with a low-water mark does.
    pub most: u64,
    pub call: SystemCall,
    /// The address and the number of units of each buffer.
    pub buffers: Vec<(u64, u64)>,
    pub packing: Packing,
    /// The descriptor that it blocks on.
    pub descriptor: Option<u32>,
    /// The socket keeps its error for the next call, if this one has moved anything. TCP's does.
    pub keeps_error: bool,
    /// The event of `poll` that a part waits for first.
    pub awaits: Option<i16>,
    /// Where `recvmmsg` has its own timeout, from which it takes the time up to each message.
    pub countdown: Option<u64>,
    pub quirk: Option<Quirk>,
}

impl Units {
    /// Of a call whose first argument is its descriptor.
    pub fn new(call: SystemCall, pointer: Option<(usize, u64)>, count: usize) -> Self {
        let start = pointer.map_or(0, |(index, _)| call.arguments[index]);
        let least = call.arguments[count].min(LARGEST_TRANSFER);
        Self {
            least,
            most: 0,
            call,
            buffers: vec![(start, least)],
            packing: Packing::Arguments(pointer, count, None),
            descriptor: Some(call.arguments[0] as u32),
            keeps_error: false,
            awaits: None,
            countdown: None,
            quirk: None,
        }
    }

    /// The bytes of an array of `iovec` in the memory of thread `tid`.
    pub fn scattered(
        tid: u32,
        call: SystemCall,
        packing: Packing,
        [vectors, count]: [u64; 2],
    ) -> Option<Self> {
        let bytes = memory::read(tid, vectors, 16 * count.min(MOST_VECTORS) as usize);
        let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        let buffers =
            Vec::from_iter(words.as_chunks().0.iter().map(|&[start, length]| (start, length)));
        let total = buffers.iter().try_fold(0u64, |sum, &(_, length)| sum.checked_add(length))?;
        Some(Self {
            least: total.min(LARGEST_TRANSFER),
            buffers,
            packing,
            ..Self::new(call, None, 2)
        })
    }

    /// The address and the length of what follows the first `done`, within one buffer.
    pub fn next_span(&self, done: u64, unit_size: u64) -> [u64; 2] {
        let (mut skipped, mut buffers) = (done, self.buffers.iter());
        let (start, length) = loop {
            match buffers.next() {
                Some(&(_, length)) if skipped >= length => skipped -= length,
                other => break other.copied().unwrap_or((0, skipped)),
            }
        };
        [
            start.wrapping_add(skipped * unit_size),
            (length - skipped).min(self.least.saturating_sub(done)),
        ]
    }

    /// The call that moves a `count` after those that are `done`, and the words that it needs at `scratch`.
    pub fn after(&self, done: u64, count: u64, scratch: u64) -> (SystemCall, Vec<u64>) {
        let mut call = self.call;
        let span = |unit_size| [self.next_span(done, unit_size)[0], count];
        let words = match self.packing {
            Packing::Arguments(pointer, least, room) => {
                let [start, _] = span(pointer.map_or(0, |(_, size)| size));
                pointer.into_iter().for_each(|(index, _)| call.arguments[index] = start);
                call.arguments[least] = count;
                room.into_iter().for_each(|room| call.arguments[room] -= done);
                Vec::new()
            }
            Packing::Vectors => {
                call.arguments[1..3].copy_from_slice(&[scratch, 1]);
                span(1).into()
            }
            Packing::Message => {
                call.arguments[1] = scratch;
                lone_message(scratch, span(1))
            }
        };
        (call, words)
    }
}

/// A `mmsghdr`, which starts with a `msghdr`, followed by its one `iovec`.
pub fn lone_message(address: u64, [start, length]: [u64; 2]) -> Vec<u64> {
    vec![0, 0, address + MESSAGE_SIZE, 1, 0, 0, 0, 0, start, length]
}

pub fn timespec_ns(tid: u32, address: u64) -> Option<u64> {
    let [seconds, ns] = read_words(tid, address)?;
    seconds.checked_mul(SECOND)?.checked_add(ns)
}

pub fn read_words<const COUNT: usize>(tid: u32, address: u64) -> Option<[u64; COUNT]> {
    let bytes = memory::read(tid, address, 8 * COUNT);
    let words = <[[u8; 8]; COUNT]>::try_from(bytes.as_chunks().0).ok()?;
    Some(words.map(u64::from_ne_bytes))
}
