//! The call that moves the rest of a transfer.
//!
//! It always has the number of the program's own call, which is all that a seccomp filter may allow.

use coreglass_linux::ptrace::SystemCall;

/// The most that one call moves.
pub const LARGEST_TRANSFER: u64 = 0x7fff_f000;

/// How a call is told where its units go.
#[derive(Clone, Copy)]
pub enum Packing {
    /// By the argument that points to them, with a unit's size; that which says how many to wait for;
    /// and that, if another, which says how many there is room for.
    Arguments(Option<(usize, u64)>, usize, Option<usize>),
    /// By an array of `iovec`.
    Vectors,
    /// By a `msghdr`.
    Message,
}

/// The bytes, messages or events of a transfer.
pub struct Units {
    /// How many it waits for.
    pub least: u64,
    pub call: SystemCall,
    /// The address and the number of units of each buffer.
    pub buffers: Vec<(u64, u64)>,
    pub packing: Packing,
    /// On a socket, the event of `poll` after which more can move.
    pub awaits: Option<i16>,
}

impl Units {
    pub fn new(call: SystemCall, pointer: Option<(usize, u64)>, count: usize) -> Self {
        let start = pointer.map_or(0, |(index, _)| call.arguments[index]);
        let least = call.arguments[count].min(LARGEST_TRANSFER);
        let packing = Packing::Arguments(pointer, count, None);
        Self { least, call, buffers: vec![(start, least)], packing, awaits: None }
    }

    /// The call that goes on after so many, within one buffer, and the words that it needs at `scratch`.
    pub fn after(&self, done: u64, scratch: u64) -> (SystemCall, Vec<u64>) {
        let (mut call, mut skipped, mut buffers) = (self.call, done, self.buffers.iter());
        let (start, length) = loop {
            match buffers.next() {
                Some(&(_, length)) if skipped >= length => skipped -= length,
                other => break other.copied().unwrap_or((0, skipped)),
            }
        };
        let count = (length - skipped).min(self.least - done);
        let vector = [start.wrapping_add(skipped), count];
        let words = match self.packing {
            Packing::Arguments(pointer, least, room) => {
                if let Some((index, size)) = pointer {
                    call.arguments[index] = start.wrapping_add(skipped * size);
                }
                call.arguments[least] = count;
                room.into_iter().for_each(|room| call.arguments[room] -= done);
                Vec::new()
            }
            Packing::Vectors => {
                call.arguments[1..3].copy_from_slice(&[scratch, 1]);
                vector.into()
            }
            Packing::Message => {
                call.arguments[1] = scratch;
                [&[0, 0, scratch + size_of::<libc::msghdr>() as u64, 1, 0, 0, 0][..], &vector]
                    .concat()
            }
        };
        (call, words)
    }
}
