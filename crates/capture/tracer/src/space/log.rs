//! One thread's trace, from the tokens in its two buffers to the output.
//!
//! A full buffer is lent to a packer. What a stopped thread has logged is turned into packets here, and our
//! own are added to those.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};

use coreglass_linux::system::time_stamp;
use coreglass_model::event::Packets;
use coreglass_pt::packet::{Address, Packet};
use coreglass_pt::rounds::Repetition;
use coreglass_pt::stretch;

use super::cache::Cache;
use super::tuning::{self, SPARSENESS, Sample};
use crate::arena::{Arena, LOG_SLACK, Shape, slot};
use crate::output::{Loan, Output, Stretch};
use crate::tokens::{Between, Meanings, Reader};
use crate::translate::{Interruption, Path};

/// A stretch is closed at the next chance once it holds this much.
const STRETCH_TARGET: usize = 512 << 10;

/// One moment, in the recording's nanoseconds and by the time-stamp counter.
type Time = (u64, u64);

pub struct Log {
    arena: Arc<Arena>,
    output: Output,
    area: usize,
    buffer: usize,
    /// The arena's offset up to which tokens have been taken out, what the last of them left open, and when that was.
    taken: usize,
    between: Between,
    pub taken_ticks: u64,
    /// The last place at which the open stretch could end: its size there, and the thread's address.
    place: Option<(usize, u64)>,
    /// The open stretch's description and packets. There are none while tracing is off.
    header: Packets,
    open: Vec<u8>,
    /// Where the open stretch starts, and how long its sync point is.
    start: (u64, usize),
    /// It was begun while the thread was in the gate, and really starts when the thread leaves that.
    starts_on_leaving: bool,
    /// It gives the open stretch's number, once the other buffer is free again.
    lent: Option<Receiver<u64>>,
}

impl Log {
    pub fn new(arena: Arc<Arena>, output: Output, area: usize, thread: u32, space: u32) -> Self {
        let header = Packets { thread, space, ..Packets::default() };
        let (buffer, taken, between, taken_ticks, place, open, start, starts_on_leaving, lent) =
            Default::default();
        let mut log = Self {
            arena,
            output,
            area,
            buffer,
            taken,
            between,
            taken_ticks,
            place,
            header,
            open,
            start,
            starts_on_leaving,
            lent,
        };
        log.rewind();
        log
    }

    /// The arena's offset at which the thread's next record goes.
    pub fn position(&self) -> usize {
        self.offset_of(self.arena.word(self.area + slot::POSITION as usize).load(Ordering::Acquire))
    }

    fn offset_of(&self, position: u64) -> usize {
        let end = Shape::log(self.area, self.buffer).end;
        // A program that scribbles on the area spoils its trace, and nothing else.
        self.arena.offset(position).clamp(self.taken, end + LOG_SLACK - 16)
    }

    /// If the buffer is full, how fragments were left in a small part of it.
    pub fn sample(&self, cache: &Cache) -> Sample {
        let (logged, mut tokens) = (self.taken..self.position(), Vec::new());
        if logged.end < Shape::log(self.area, self.buffer).end {
            return Sample::default();
        }
        self.arena.read(logged.start..logged.start + logged.len() / SPARSENESS, &mut tokens);
        let numbers = Reader::new(&cache.meanings, &tokens, self.between, 0..0).stored_tokens();
        tuning::count(numbers.filter_map(|number| cache.way_out(number)))
    }

    /// Starts the buffer afresh. All must have been taken from it, and the thread must not be running.
    pub fn rewind(&mut self) {
        self.taken = Shape::log(self.area, self.buffer).start;
        let position = self.arena.word(self.area + slot::POSITION as usize);
        position.store(self.arena.address(self.taken), Ordering::Release);
    }

    /// Adds what the thread has logged to the open stretch, and to more if there is so much.
    fn take(&mut self, meanings: &Meanings) {
        let end = self.position();
        self.take_until(meanings, end, self.arena.stamp_at(end), time_stamp());
    }

    /// The same up to the offset `end`, at which the thread was at so many `ticks`. If it was waiting in a
    /// system call, it had got there by the `stamp` that it left for the call's record.
    fn take_until(&mut self, meanings: &Meanings, end: usize, stamp: u64, ticks: u64) {
        let (logged, mut tokens) = (self.taken..end, Vec::new());
        self.taken = end;
        let known = self.header.start_ticks.max(self.taken_ticks);
        let until = if (known..ticks).contains(&stamp) { stamp } else { ticks.max(known) };
        let since = std::mem::replace(&mut self.taken_ticks, until).max(self.header.start_ticks);
        if self.open.is_empty() || logged.is_empty() {
            return;
        }
        self.arena.read(logged, &mut tokens);
        let mut reader = Reader::new(meanings, &tokens, self.between, since..until);
        while let Some(cut) =
            reader.expand(&mut self.open, |size, address| self.place = Some((size, address)))
        {
            self.cut(cut.address, self.header.epoch, [self.time_at(cut.ticks); 2], None);
        }
        self.between = reader.between;
    }

    fn add(&mut self, packets: &[Packet]) {
        if !self.open.is_empty() {
            packets.iter().for_each(|packet| packet.write(&mut self.open));
        }
    }

    /// Starts tracing a thread that is at `address`.
    pub fn start(&mut self, address: u64, epoch: u32) {
        let resumes = self.sequence() > 0;
        self.between = Between::default();
        self.begin(address, epoch, self.now());
        if resumes {
            self.add(&[Packet::Overflow, Packet::Fup(Address::whole(address))]);
        }
    }

    fn begin(&mut self, address: u64, epoch: u32, (now_ns, ticks): Time) {
        (self.header.epoch, self.header.start_ns, self.header.start_ticks) = (epoch, now_ns, ticks);
        stretch::begin(ticks, address, &mut self.open);
        (self.start, self.place) = ((address, self.open.len()), None);
    }

    /// The number of the open stretch.
    pub fn sequence(&mut self) -> u64 {
        if let Some(lent) = self.lent.take() {
            // It fails only if the packer has.
            self.header.sequence = lent.recv().unwrap_or(self.header.sequence);
        }
        self.header.sequence
    }

    /// When that starts.
    pub fn start_ns(&self) -> u64 {
        self.header.start_ns
    }

    /// A moment that has passed, but none before the open stretch.
    pub fn time_at(&self, ticks: u64) -> Time {
        let since_start = ticks.saturating_sub(self.header.start_ticks);
        (
            self.header.start_ns + self.output.ticks.span_ns(since_start),
            self.header.start_ticks + since_start,
        )
    }

    fn settle_start(&mut self) {
        let left = self.arena.word(self.area + slot::LEFT as usize).load(Ordering::Acquire);
        if std::mem::take(&mut self.starts_on_leaving) && !self.open.is_empty() {
            (self.header.start_ns, self.header.start_ticks) = self.time_at(left);
            let mut sync_point = Vec::new();
            stretch::begin(self.header.start_ticks, self.start.0, &mut sync_point);
            self.open[..self.start.1].copy_from_slice(&sync_point);
        }
    }

    fn now(&self) -> Time {
        (self.output.now_ns(), time_stamp())
    }

    fn close(&mut self, end_address: Option<u64>, (end_ns, end_ticks): Time, loan: Option<Loan>) {
        let (sequence, packets) = (self.sequence(), std::mem::take(&mut self.open));
        let header = Packets { sequence, end_ns, end_ticks, end_address, ..self.header.clone() };
        self.output.packets((header, packets), loan);
        self.header.sequence += 1;
    }

    fn cut(&mut self, address: u64, epoch: u32, [end, start]: [Time; 2], loan: Option<Loan>) {
        if !self.open.is_empty() {
            // The two clocks may disagree by a little.
            self.close(Some(address), (end.0.min(start.0), end.1), loan);
            self.begin(address, epoch, start);
        }
    }

    /// Readies the log of a thread that waits at `address`. With `cut_ticks` its stretch ends then, and
    /// the next starts when it runs again.
    pub fn pass(&mut self, meanings: &Meanings, address: u64, epoch: u32, cut_ticks: Option<u64>) {
        self.settle_start();
        self.starts_on_leaving = cut_ticks.is_some();
        let logged = self.taken..self.position();
        let full = logged.end >= Shape::log(self.area, self.buffer).end;
        let is_empty = logged.is_empty() && self.start == (address, self.open.len());
        if is_empty && cut_ticks.is_some() {
            self.open.clear();
            return self.begin(address, epoch, self.now());
        } else if !full
            && epoch == self.header.epoch
            && self.open.len() < STRETCH_TARGET
            && cut_ticks.is_none()
        {
            return;
        }
        let (mut loan, mut lent) = (None, None);
        if full && !self.open.is_empty() {
            let (returned, receiver) = mpsc::channel();
            let (arena, between) = (self.arena.clone(), std::mem::take(&mut self.between));
            let since_ticks = self.taken_ticks.max(self.header.start_ticks);
            loan = Some(Loan {
                arena,
                range: logged,
                meanings: meanings.clone(),
                between,
                since_ticks,
                returned,
            });
            (self.buffer, lent) = (self.buffer ^ 1, Some(receiver));
        } else {
            self.take(meanings);
            self.arrive(address);
        }
        self.rewind();
        self.sequence();
        let now = self.now();
        self.cut(address, epoch, [cut_ticks.map_or(now, |ticks| self.time_at(ticks)), now], loan);
        (self.header.epoch, self.lent) = (epoch, lent);
    }

    fn arrive(&mut self, address: u64) {
        if !self.open.is_empty() {
            self.between.arrive(address, &mut self.open);
        }
    }

    /// The thread was interrupted after a `path` and `rounds` that it has not logged. It came to their
    /// fragment at `start`.
    pub fn interrupted(
        &mut self,
        meanings: &Meanings,
        &Interruption { address, position, call_ticks, ticks, .. }: &Interruption,
        start: u64,
        path: Path,
        rounds: Option<Repetition>,
    ) {
        self.settle_start();
        self.take_until(meanings, self.offset_of(position), call_ticks, ticks);
        self.arrive(start);
        if !self.open.is_empty() {
            rounds.into_iter().for_each(|rounds| rounds.write(&mut self.open));
            path.write_packets(Some(address), &mut self.open);
        }
    }

    /// The kernel took over at so many `ticks`: by a system call, or else at `from`.
    pub fn enter_kernel(&mut self, from: u64, ticks: u64, is_call: bool) {
        self.add(&[Packet::Tsc(ticks)]);
        if !is_call {
            self.add(&[Packet::Fup(Address::whole(from))]);
        }
        self.add(&[Packet::Disable(Address::SUPPRESSED)]);
    }

    /// The thread goes on at `to`. `skipped` says that it ran something in between.
    pub fn leave_kernel(&mut self, to: u64, skipped: bool, ticks: u64) {
        if skipped {
            self.add(&[Packet::Overflow]);
        }
        self.add(&[Packet::Tsc(ticks), Packet::Enable(Address::whole(to))]);
        self.place = Some((self.open.len(), to));
    }

    /// The stretch of a stopped thread so far, as if it ended at `address` or else in a system call.
    pub fn open_stretch(&mut self, address: Option<u64>) -> Option<Stretch> {
        self.sequence();
        let mut packets = Some(self.open.clone()).filter(|open| !open.is_empty())?;
        Packet::Tsc(time_stamp()).write(&mut packets);
        address.is_none().then(|| Packet::Disable(Address::SUPPRESSED).write(&mut packets));
        Some((Packets { end_address: address, ..self.header.clone() }, packets))
    }

    /// Makes the next start that of a new trace, with no gap before it.
    pub fn forget(&mut self) {
        self.sequence();
        self.header.sequence = 0;
        self.output.empty_ring(self.header.thread);
    }

    /// Ends the trace, where it is.
    pub fn stop(&mut self, meanings: &Meanings) {
        self.take(meanings);
        self.rewind();
        if !self.open.is_empty() {
            self.close(None, self.now(), None);
        }
        self.sequence();
    }

    /// Sends what a running thread has logged up to `position` since before `older_than_ns`, as far as can be done.
    pub fn flush(&mut self, meanings: &Meanings, position: u64, older_than_ns: u64) {
        if self.open.is_empty() || self.header.start_ns > older_than_ns {
            return;
        }
        self.settle_start();
        let end = self.offset_of(position);
        self.take_until(meanings, end, self.arena.stamp_at(end), time_stamp());
        if let Some((size, address)) = self.place.take() {
            let rest = self.open.split_off(size);
            self.cut(address, self.header.epoch, [self.time_at(self.taken_ticks); 2], None);
            self.open.extend(rest);
        }
    }
}
