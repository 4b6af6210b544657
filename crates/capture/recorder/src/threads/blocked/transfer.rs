//! Makes the rest of a transfer in parts, and tells a part that was cut from one that ended the call.
//!
//! A TCP socket keeps its error for the next call if the present one has moved anything. A part that had
//! moved nothing would take that error. So there a part that would have to wait follows a poll.

use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{SystemCall, was_woken};
use coreglass_linux::system::monotonic_ns;
use coreglass_linux::{descriptor, memory};
use coreglass_model::units::SECOND;

use super::messages::Message;
use super::units::{Quirk, Units, lone_message, read_words, timespec_ns};

/// What a part does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// It is the program's own call again.
    Whole,
    /// It moves so many units.
    Units(u64),
    /// It moves so many bytes of a message that is counted already.
    Tail(u64),
    /// It waits until the socket is ready.
    Poll,
    /// It moves nothing, because the rest cannot be moved.
    Nothing,
}

pub struct Transfer {
    pid: u32,
    tid: u32,
    units: Units,
    /// How many have been moved.
    pub done: u64,
    /// What its descriptor was of.
    file: Option<(u64, u64)>,
    /// Where a part's arguments go.
    scratch: u64,
    part: Part,
    /// The socket was ready when it was last polled, and nothing has been tried since.
    is_ready: bool,
    /// When its countdown reaches 0.
    end_ns: u64,
}

impl Transfer {
    pub fn new(
        procfs: &Procfs,
        (pid, tid): (u32, u32),
        units: Units,
        done: u64,
        scratch: u64,
    ) -> Self {
        let file = units.descriptor.and_then(|number| descriptor::identity(procfs, tid, number));
        Self { pid, tid, units, done, file, scratch, part: Part::Whole, is_ready: false, end_ns: 0 }
    }

    /// Gives whether it has one. The time of the last message is unknown, and is taken to be the call's
    /// start, so that it never waits for a message that it would not have.
    pub fn start_countdown(&mut self, began_ns: impl FnOnce() -> u64) -> bool {
        let left_ns = self.units.countdown.and_then(|address| timespec_ns(self.tid, address));
        self.end_ns = left_ns.map_or(0, |left_ns| began_ns().saturating_add(left_ns));
        left_ns.is_some()
    }

    /// Whether a call that has moved what this one has could have gone on.
    pub fn is_unfinished(&self) -> bool {
        let Units { least, call, quirk, countdown, .. } = &self.units;
        // A call ends with the bytes that ancillary data has come with.
        let has_no_data = |[.., control_size, flags]: [u64; 7]| {
            control_size == 0 && flags as i32 & libc::MSG_CTRUNC == 0
        };
        !self.cut_messages().is_empty()
            || self.done < *least
                && countdown.is_none_or(|address| timespec_ns(self.tid, address) != Some(0))
                && (*quirk != Some(Quirk::TakesDescriptors)
                    || read_words(self.tid, call.arguments[1]).is_some_and(has_no_data))
    }

    /// The call that the thread is to make next, in place of its `own`.
    pub fn next_part(&mut self, procfs: &Procfs, own: SystemCall) -> SystemCall {
        if let Some(address) = self.units.countdown {
            let left_ns = self.end_ns.saturating_sub(monotonic_ns());
            self.write(address, &[left_ns / SECOND, left_ns % SECOND]);
        }
        let nothing = (Part::Nothing, SystemCall::new(own.number, &[u64::from(u32::MAX)]));
        let call;
        (self.part, call) = match self.done {
            0 => (Part::Whole, own),
            _ => self.prepare_part(procfs).unwrap_or(nothing),
        };
        call
    }

    /// Puts the arguments of the next part in the thread's memory, unless it cannot go on.
    fn prepare_part(&mut self, procfs: &Procfs) -> Option<(Part, SystemCall)> {
        let mut messages = self.cut_messages();
        self.done -= messages.len() as u64;
        Message::close_ranks(&mut messages);
        self.done += messages.len() as u64;
        let &mut Self { pid, tid, done, scratch, ref units, .. } = self;
        let number = units.descriptor.unwrap_or_default();
        // Another thread may have closed the descriptor, and opened something else.
        if self.file.is_some() && self.file != descriptor::identity(procfs, tid, number) {
            return None;
        }
        let is_due = |&event: &i16| {
            !self.is_ready && (event == libc::POLLIN || descriptor::is_full(pid, number))
        };
        let (part, (call, words)) = if let Some(event) = units.awaits.filter(is_due) {
            let entry = u64::from(number) | (event as u64) << 32;
            (Part::Poll, (SystemCall::new(libc::SYS_ppoll, &[scratch, 1]), vec![entry]))
        } else if let Some(span @ [_, length @ (1..)]) = messages.last().map(Message::next_span) {
            let arguments = [number.into(), scratch, 1, units.call.arguments[3]];
            (
                Part::Tail(length),
                (SystemCall::new(units.call.number, &arguments), lone_message(scratch, span)),
            )
        } else if units.quirk == Some(Quirk::Peeks) {
            (Part::Whole, (units.call, Vec::new()))
        } else {
            let [_, mut count] = units.next_span(done, 0);
            if units.quirk == Some(Quirk::TakesDescriptors) {
                count = descriptor::plain_bytes(pid, number, count)?;
            }
            (Part::Units(count), units.after(done, count, scratch))
        };
        (words.is_empty() || self.write(scratch, &words)).then_some((part, call))
    }

    /// Takes a part's result, and gives whether the call goes on. A part that has moved less than it was
    /// asked to has ended it, unless it `was_disturbed`.
    pub fn goes_on_after(&mut self, result: i64, was_disturbed: impl FnOnce() -> bool) -> bool {
        self.is_ready = self.part == Part::Poll && result > 0 && !self.has_socket_ended();
        let moved = result as u64;
        let is_whole = match self.part {
            _ if result <= 0 => return was_woken(result),
            Part::Poll | Part::Nothing => return self.is_ready,
            Part::Whole => {
                self.done = moved;
                false
            }
            Part::Units(asked) => {
                self.done += moved;
                self.claim_waiting_bytes();
                moved >= asked && self.cut_messages().is_empty()
            }
            Part::Tail(asked) => match self.count_tail() {
                // At the end of the stream, the other messages are empty.
                None => {
                    self.units.quirk = None;
                    true
                }
                Some(moved) => moved >= asked,
            },
        };
        self.is_unfinished() && (is_whole || was_disturbed())
    }

    /// Once a read has all that it waits for, this adds what has come with the last of that.
    fn claim_waiting_bytes(&mut self) {
        let Units { least, most, descriptor, .. } = &mut self.units;
        if (*least..*most).contains(&self.done) {
            let waiting = descriptor.and_then(|number| descriptor::bytes_waiting(self.pid, number));
            *least = std::mem::take(most).min(self.done + waiting.unwrap_or(0));
        }
    }

    /// Whether the last part was meant to move anything.
    pub fn is_moving(&self) -> bool {
        !matches!(self.part, Part::Poll | Part::Nothing)
    }

    /// Whether a send has taken an error that no later call will tell of.
    pub fn has_taken_error(&self, result: i64) -> bool {
        let is_send = [libc::SYS_write, libc::SYS_writev, libc::SYS_sendto, libc::SYS_sendmsg]
            .contains(&self.units.call.number);
        result == -libc::ECONNRESET as i64 && self.units.keeps_error && is_send
    }

    /// Whether the last poll has found that the call would end now, with what it has moved.
    fn has_socket_ended(&self) -> bool {
        let entry = memory::read(self.tid, self.scratch + 4, 4);
        let &[awaited, found] = entry.as_chunks().0 else { return true };
        let [awaited, found] = [awaited, found].map(i16::from_ne_bytes);
        // POLLERR by itself tells of the error queue, which ends no call.
        self.units.keeps_error
            && found & libc::POLLHUP != 0
            && (awaited == libc::POLLOUT || found & libc::POLLERR != 0)
    }

    fn cut_messages(&self) -> Vec<Message> {
        match self.units.quirk {
            Some(Quirk::CutsMessages) => Message::unfinished(self.tid, self.units.call, self.done),
            _ => Vec::new(),
        }
    }

    /// Adds what a tail has moved to its message's length, and gives that unless it is nothing.
    fn count_tail(&self) -> Option<u64> {
        let tail = Message::read(self.tid, self.units.call, self.scratch)?.length();
        self.cut_messages().last_mut()?.lengthen(tail);
        (tail > 0).then_some(tail)
    }

    fn write(&self, address: u64, words: &[u64]) -> bool {
        memory::write(
            self.tid,
            address,
            &Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes())),
        )
    }
}
