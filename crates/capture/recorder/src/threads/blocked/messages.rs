//! The messages of `sendmmsg` and `recvmmsg` on a stream, any of which a wake-up may leave short.

use coreglass_linux::memory;
use coreglass_linux::ptrace::SystemCall;

use super::units::{MESSAGE_SIZE, Packing, Units, read_words};

const LENGTH_OFFSET: u64 = std::mem::offset_of!(libc::mmsghdr, msg_len) as u64;

/// A `mmsghdr` in a thread's memory.
pub struct Message {
    tid: u32,
    address: u64,
    bytes: Units,
    /// How many of those have been moved.
    length: u64,
}

impl Message {
    /// It is `None` if it takes ancillary data, which ends it, and would be lost in a second part.
    pub fn read(tid: u32, call: SystemCall, address: u64) -> Option<Self> {
        let [_, _, vectors, count, control, _, flags] = read_words(tid, address)?;
        let is_plain = call.number == libc::SYS_sendmmsg
            || control == 0 && flags as i32 & libc::MSG_CTRUNC == 0;
        let length = memory::read(tid, address + LENGTH_OFFSET, 4).try_into().ok()?;
        let bytes = Units::scattered(tid, call, Packing::Message, [vectors, count])?;
        is_plain.then_some(Self { tid, address, bytes, length: u32::from_ne_bytes(length).into() })
    }

    /// Those of the call's first `done` from the first short one on, as far as they can be made whole.
    pub fn unfinished(tid: u32, call: SystemCall, done: u64) -> Vec<Self> {
        let read =
            |index| Self::read(tid, call, call.arguments[1].wrapping_add(index * MESSAGE_SIZE));
        let mut messages = Vec::from_iter((0..done).rev().map_while(read));
        let first_short =
            messages.iter().rposition(|message| (1..message.bytes.least).contains(&message.length));
        messages.truncate(first_short.map_or(0, |index| index + 1));
        messages.reverse();
        messages
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// The address and the length of its next bytes, within one buffer. The length is 0 if it is whole.
    pub fn next_span(&self) -> [u64; 2] {
        self.bytes.next_span(self.length, 1)
    }

    pub fn lengthen(&mut self, more: u64) {
        self.length += more;
        memory::write(self.tid, self.address + LENGTH_OFFSET, &(self.length as u32).to_ne_bytes());
    }

    /// The kernel goes on to the next message after one that is cut. This moves the bytes of later ones
    /// up, and drops those that are then empty.
    pub fn close_ranks(messages: &mut Vec<Self>) {
        let mut bytes = Vec::new();
        for message in messages.iter_mut().skip(1) {
            let length = std::mem::take(&mut message.length);
            while let [start, room @ (1..)] = message.next_span()
                && message.length < length
            {
                let count = room.min(length - message.length);
                bytes.extend(memory::read(message.tid, start, count as usize));
                message.length += count;
            }
            message.length = 0;
        }
        let mut rest = &bytes[..];
        messages.retain_mut(|message| {
            let is_used = message.length > 0 || !rest.is_empty();
            while let [start, room @ (1..)] = message.next_span()
                && let Some(piece @ [_, ..]) = rest.split_off(..rest.len().min(room as usize))
            {
                memory::write(message.tid, start, piece);
                message.lengthen(piece.len() as u64);
            }
            is_used
        });
    }
}
