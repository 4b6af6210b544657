//! One thread's packets, from its two buffers in the arena to the output.
//!
//! We never write packets into those buffers. What a stopped thread has logged is taken out, and
//! our own packets are added to that copy.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};

use coreglass_linux::system::time_stamp;
use coreglass_model::event::Packets;
use coreglass_pt::packet::{Address, Packet, TSC_MASK};
use coreglass_pt::rounds::Repetition;
use coreglass_pt::stretch;

use crate::arena::{Arena, LOG_SLACK, Shape, slot};
use crate::output::{Loan, Output};
use crate::rings::Stretch;
use crate::translate::{Path, StepKind};

/// A stretch is closed at the next chance once it holds this much.
const STRETCH_TARGET: usize = 512 << 10;

/// One moment, in the recording's nanoseconds and by the time-stamp counter.
type Time = (u64, u64);

pub struct Log {
    arena: Arc<Arena>,
    output: Output,
    area: usize,
    buffer: usize,
    /// The arena's offset up to which packets have been taken out.
    taken: usize,
    /// The open stretch's description and packets. There are none while tracing is off.
    header: Packets,
    open: Vec<u8>,
    /// Where the open stretch starts, and how long its sync point is.
    start: (u64, usize),
    /// It was begun while the thread was in the gate, and really starts when the thread leaves that.
    starts_on_leaving: bool,
    /// It hangs up once the other buffer is free again.
    lent: Option<Receiver<()>>,
}

impl Log {
    pub fn new(arena: Arc<Arena>, output: Output, area: usize, thread: u32, space: u32) -> Self {
        let header = Packets { thread, space, ..Packets::default() };
        let (buffer, taken, open, start, starts_on_leaving, lent) = Default::default();
        let mut log = Self {
            arena,
            output,
            area,
            buffer,
            taken,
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
        let end = Shape::log(self.area, self.buffer).end;
        let position = self.arena.word(self.area + slot::POSITION as usize).load(Ordering::Acquire);
        // A program that scribbles on the area spoils its trace, and nothing else.
        self.arena.offset(position).clamp(self.taken, end + LOG_SLACK - 8)
    }

    fn rewind(&mut self) {
        self.taken = Shape::log(self.area, self.buffer).start;
        let position = self.arena.word(self.area + slot::POSITION as usize);
        position.store(self.arena.address(self.taken), Ordering::Release);
    }

    fn take(&mut self, range: Range<usize>) {
        if !self.open.is_empty() {
            self.arena.read(range, &mut self.open);
        }
    }

    fn add(&mut self, packets: &[Packet]) {
        if !self.open.is_empty() {
            packets.iter().for_each(|packet| packet.write(&mut self.open));
        }
    }

    /// Starts tracing a thread that is at `address`.
    pub fn start(&mut self, address: u64, epoch: u32) {
        let resumes = self.header.sequence > 0;
        self.begin(address, epoch, self.now());
        if resumes {
            self.add(&[Packet::Overflow, Packet::Fup(Address::whole(address))]);
        }
    }

    fn begin(&mut self, address: u64, epoch: u32, (now_ns, ticks): Time) {
        (self.header.epoch, self.header.start_ns, self.header.start_ticks) = (epoch, now_ns, ticks);
        stretch::begin(ticks, address, &mut self.open);
        self.start = (address, self.open.len());
    }

    /// The number of the open stretch.
    pub fn sequence(&self) -> u64 {
        self.header.sequence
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

    /// When the thread got as far as it has logged. If it waits in a system call, that is the time
    /// that it left for the call's record.
    fn logged_until(&self) -> Time {
        let ((now_ns, now_ticks), Packets { start_ns, start_ticks, .. }) =
            (self.now(), &self.header);
        let since_start = |ticks: u64| ticks.wrapping_sub(*start_ticks) & TSC_MASK;
        let (part, whole) = (since_start(self.arena.stamp_at(self.taken)), since_start(now_ticks));
        if part >= whole {
            return (now_ns, now_ticks);
        }
        let passed_ns =
            u128::from(now_ns.saturating_sub(*start_ns)) * u128::from(part) / u128::from(whole);
        (start_ns + passed_ns as u64, start_ticks + part)
    }

    fn close(&mut self, end_address: Option<u64>, (end_ns, end_ticks): Time, loan: Option<Loan>) {
        let packets = std::mem::take(&mut self.open);
        self.output.packets(
            Packets { end_ns, end_ticks, end_address, ..self.header.clone() },
            packets,
            loan,
        );
        self.header.sequence += 1;
    }

    fn cut(&mut self, address: u64, epoch: u32, [end, start]: [Time; 2], loan: Option<Loan>) {
        if !self.open.is_empty() {
            self.close(Some(address), end, loan);
            self.begin(address, epoch, start);
        }
    }

    /// Readies the log of a thread that waits at `address`. With `cut_ticks` its stretch ends then, and
    /// the next starts when it runs again.
    pub fn pass(&mut self, address: u64, epoch: u32, cut_ticks: Option<u64>) {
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
        let mut loan = None;
        if full {
            self.await_other_buffer();
            let (returned, lent) = mpsc::channel();
            loan = Some(Loan { arena: self.arena.clone(), range: logged, _returned: returned });
            (self.buffer, self.lent) = (self.buffer ^ 1, Some(lent));
        } else {
            self.take(logged);
        }
        self.rewind();
        let now = self.now();
        self.cut(address, epoch, [cut_ticks.map_or(now, |ticks| self.time_at(ticks)), now], loan);
        self.header.epoch = epoch;
    }

    fn await_other_buffer(&mut self) {
        let _ = self.lent.take().map(|lent| lent.recv());
    }

    /// The thread has stopped at `address`, after a `path` and `rounds` that it has not logged.
    pub fn stopped(&mut self, path: Path, rounds: Option<Repetition>, address: u64) {
        self.settle_start();
        self.take(self.taken..self.position());
        self.rewind();
        if !self.open.is_empty() {
            rounds.into_iter().for_each(|rounds| rounds.write(&mut self.open));
            path.write_packets(&mut self.open);
        }
        if path.steps.last().is_some_and(|step| step.kind == StepKind::Computed) {
            self.add(&[Packet::Tip(Address::whole(address))]);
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
    }

    /// The stretch of a stopped thread so far, as if it ended at `address` or else in a system call.
    pub fn open_stretch(&self, address: Option<u64>) -> Option<Stretch> {
        let mut packets = Some(self.open.clone()).filter(|open| !open.is_empty())?;
        Packet::Tsc(time_stamp()).write(&mut packets);
        address.is_none().then(|| Packet::Disable(Address::SUPPRESSED).write(&mut packets));
        Some((Packets { end_address: address, ..self.header.clone() }, packets))
    }

    /// Makes the next start that of a new trace, with no gap before it.
    pub fn forget(&mut self) {
        self.header.sequence = 0;
        self.output.empty_ring(self.header.thread);
    }

    /// Ends the trace, where it is.
    pub fn stop(&mut self) {
        self.take(self.taken..self.position());
        self.rewind();
        if !self.open.is_empty() {
            self.close(None, self.now(), None);
        }
        self.await_other_buffer();
    }

    /// Sends what a running thread has logged since before `older_than_ns`, as far as can be done.
    pub fn flush(&mut self, older_than_ns: u64) {
        if self.open.is_empty() || self.header.start_ns > older_than_ns {
            return;
        }
        self.settle_start();
        let logged = self.taken..self.position();
        self.taken = logged.end;
        self.take(logged);
        if let Some((offset, address)) = stretch::last_known_place(&self.open) {
            let rest = self.open.split_off(offset);
            self.cut(address, self.header.epoch, [self.logged_until(); 2], None);
            self.open.extend(rest);
        }
    }
}
