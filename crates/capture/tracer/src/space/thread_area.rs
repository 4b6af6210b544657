//! One thread's part of the arena, and the account of where it has been.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use coreglass_linux::system::time_stamp;

use super::cache::Cache;
use super::counters::Counters;
use super::log::Log;
use super::stopwatch::Stopwatch;
use super::storm::Storm;
use super::tuning::{self, SPARSENESS, Sample};
use crate::arena::{Arena, slot};
use crate::memory::AccessLog;
use crate::output::Output;
use crate::registers::{R11, Registers, SYSCALL_LENGTH};
use crate::runs::Runs;
use crate::tokens::PASSING;
use crate::translate::gate::KEPT;
use crate::translate::{Interruption, Mode, Path, Step, StepKind};
use crate::trigger::Reading;

enum Ledger {
    Log(Box<Log>),
    Counters(Counters),
    Accesses(AccessLog),
}

/// Where the account has a thread that is out of translated code.
#[derive(Clone, Copy)]
struct Whereabouts {
    address: u64,
    /// It has made the system call before that address, at this time. The call is not yet in the
    /// account, because it may still be repeated.
    call_ticks: Option<u64>,
    /// It has run an instruction in place since.
    skipped: bool,
}

pub struct ThreadArea {
    arena: Arc<Arena>,
    /// The arena's offset of the GS base.
    pub offset: usize,
    /// The thread's id in the recording.
    pub thread: u32,
    ledger: Ledger,
    output: Output,
    /// What has been counted, unless the ledger is a log of packets.
    runs: Runs,
    outside: Option<Whereabouts>,
    tracing: bool,
    pub epoch: u32,
    /// It waits in the gate for something that only ptrace can do.
    pub escalated: bool,
    /// It is running a single instruction.
    pub stepping: bool,
    /// It is in a call that is being timed, so its stretches leave out its visits to the gate.
    pub is_timed: bool,
    pub storm: Storm,
    stopwatch: Stopwatch,
    /// Since when it has done nothing but go from one ptrace stop to the next.
    held_since: Option<u64>,
}

impl ThreadArea {
    pub fn new(
        arena: Arc<Arena>,
        output: Output,
        mode: Mode,
        offset: usize,
        (thread, space): (u32, u32),
    ) -> Self {
        arena.word(offset + slot::AREA as usize).store(arena.address(offset), Ordering::Relaxed);
        let stamp = arena.address(offset + slot::STAMP as usize);
        arena.word(offset + slot::POSITION as usize).store(stamp, Ordering::Relaxed);
        let ledger = match mode {
            Mode::Counts => Ledger::Counters(Counters::new(arena.clone(), offset)),
            Mode::Memory(_) | Mode::Stores => Ledger::Accesses(AccessLog::new(
                arena.clone(),
                offset,
                thread,
                mode == Mode::Stores,
            )),
            _ => Ledger::Log(Log::new(arena.clone(), output.clone(), offset, thread, space).into()),
        };
        Self {
            arena,
            offset,
            thread,
            ledger,
            output,
            runs: Runs::new(thread, space),
            outside: None,
            tracing: false,
            epoch: 0,
            escalated: false,
            stepping: false,
            is_timed: false,
            storm: Storm::default(),
            stopwatch: Stopwatch::default(),
            held_since: None,
        }
    }

    pub fn read(&self, slot: u32) -> u64 {
        self.arena.word(self.offset + slot as usize).load(Ordering::Acquire)
    }

    pub fn write(&self, slot: u32, value: u64) {
        self.arena.word(self.offset + slot as usize).store(value, Ordering::Release);
    }

    /// Its number and when it starts, if the thread has stretches.
    pub fn open_stretch(&mut self) -> Option<(u64, u64)> {
        let Ledger::Log(log) = &mut self.ledger else { return None };
        Some((log.sequence(), log.start_ns()))
    }

    pub fn accesses(&mut self) -> Option<&mut AccessLog> {
        match &mut self.ledger {
            Ledger::Accesses(log) => Some(log),
            _ => None,
        }
    }

    /// It is of a log that is full, or of counters that have been read.
    pub fn sample(&mut self, cache: &Cache) -> Sample {
        match &mut self.ledger {
            Ledger::Log(log) => log.sample(cache),
            Ledger::Counters(counters) => std::mem::take(&mut counters.sample),
            Ledger::Accesses(log) => tuning::count(log.first_ways(SPARSENESS).into_iter()),
        }
    }

    /// Whether it waits in the gate for the server.
    pub fn is_asking(&self) -> bool {
        !self.escalated
            && self.arena.half(self.offset + slot::WAITING as usize).load(Ordering::SeqCst) != 0
    }

    /// Sends a thread that waits in the gate at `address` on to the arena's offset `entry`.
    pub fn answer(&mut self, address: u64, entry: usize, epoch: u32, cache: &Cache) {
        let [left, entered] = [slot::LEFT, slot::ENTERED].map(|slot| self.read(slot));
        self.pass(address, epoch, self.is_timed.then_some(entered), cache);
        let (arena, area, answered) = (&self.arena, self.offset, time_stamp());
        arena.word(area + slot::RESUME as usize).store(arena.address(entry), Ordering::Release);
        arena.half(area + slot::WAITING as usize).store(0, Ordering::SeqCst);
        let has_slept = arena.half(area + slot::ASLEEP as usize).swap(0, Ordering::SeqCst) != 0;
        if has_slept {
            arena.wake(area + slot::WAITING as usize);
        }
        self.stopwatch.note_visit([left, entered, answered], has_slept);
    }

    fn pass(&mut self, address: u64, epoch: u32, cut_ticks: Option<u64>, cache: &Cache) {
        self.catch_up(cache);
        self.epoch = epoch;
        self.arena.half(self.offset + slot::EPOCH as usize).store(epoch, Ordering::Release);
        if let Ledger::Log(log) = &mut self.ledger {
            log.pass(&cache.meanings, address, epoch, cut_ticks);
        }
    }

    /// When a thread that is in the gate came there.
    fn waiting_since(&self) -> Option<u64> {
        (self.escalated || self.is_asking()).then(|| self.read(slot::ENTERED))
    }

    /// When a thread that is in the gate or stopped last ran for itself.
    fn last_run(&self) -> u64 {
        self.waiting_since().or(self.held_since).unwrap_or_else(time_stamp)
    }

    /// The thread has stopped at so many `ticks`. Time is ours from then on, if it is not already.
    pub fn hold(&mut self, ticks: u64) {
        self.held_since.get_or_insert(ticks);
    }

    /// Time is the thread's own again.
    pub fn release(&mut self) {
        if let Some(since) = self.held_since.take() {
            self.stopwatch.note_visit([self.read(slot::LEFT), since, time_stamp()], true);
        }
    }

    /// For a thread that is in the gate or stopped.
    pub fn stopwatch_reading(&mut self) -> Reading {
        let (ticks, own_ticks) = (self.last_run(), self.stopwatch.read(self.read(slot::LEFT)));
        Reading {
            time_ns: self.output.now_ns(),
            ticks: ticks.saturating_sub(own_ticks[0]),
            own_ticks,
        }
    }

    /// Starts a stretch for such a thread, which is at `address`, and gives its number.
    pub fn start_stretch(&mut self, address: u64, epoch: u32, cache: &Cache) -> u64 {
        if self.outside.is_some() || !self.tracing {
            self.arrive(address, epoch, true, cache);
        }
        self.pass(address, epoch, Some(self.last_run()), cache);
        self.open_stretch().map_or(0, |(sequence, _)| sequence)
    }

    /// The thread has stopped at `translated_at` and at so many `ticks`, and now has its original `registers`.
    pub fn stopped(
        &mut self,
        (translated_at, ticks): (u64, u64),
        registers: &Registers,
        cache: &Cache,
    ) {
        self.catch_up(cache);
        if let Some(entered) = self.waiting_since() {
            self.stopwatch.note_visit([self.read(slot::LEFT), entered, ticks], true);
            self.pass(registers.rip(), self.epoch, self.is_timed.then_some(entered), cache);
        }
        self.arena.half(self.offset + slot::WAITING as usize).store(0, Ordering::SeqCst);
        (self.escalated, self.held_since) = (false, Some(ticks));
        let now = (translated_at, time_stamp());
        self.interrupted(&Interruption::of(&self.arena, self.offset, now, registers), cache);
        match &mut self.ledger {
            Ledger::Log(log) => log.rewind(),
            Ledger::Counters(_) => {}
            Ledger::Accesses(log) => log.rewind(),
        }
    }

    /// Lets the guardian send the thread into signal handlers by the arena's offset `entry`, or else not.
    pub fn let_handlers_in(&self, entry: Option<usize>) {
        self.write(slot::HANDLER_ENTRY, entry.map_or(0, |entry| self.arena.address(entry)));
    }

    /// Accounts for the handlers into which the guardian has sent the thread. That may be running.
    fn catch_up(&mut self, cache: &Cache) {
        while let Some(interruption) = Interruption::take(&self.arena, self.offset) {
            self.storm.note_progress(interruption.stack);
            self.interrupted(&interruption, cache);
            let ticks = match &self.ledger {
                Ledger::Log(log) => log.taken_ticks.max(interruption.ticks),
                _ => interruption.ticks,
            };
            self.cross_kernel(interruption.handler, false, ticks);
        }
    }

    /// Brings the account up to where the thread was taken out of translated code.
    fn interrupted(&mut self, interruption: &Interruption, cache: &Cache) {
        let &Interruption { translated_at, address, call_ticks, .. } = interruption;
        let Some((id, point)) = cache.locate(translated_at) else { return };
        let (mut path, epoch) = (cache.path(id, point.passed), cache.fragments[id as usize].epoch);
        let rounds = interruption.repetition(point, cache.steps(id));
        let start = path.steps.first().map_or(address, |first| first.address);
        let call = path.steps.last().filter(|step| step.kind == StepKind::SystemCall);
        if call.is_some() {
            path.steps = &[];
        }
        match &mut self.ledger {
            Ledger::Log(log) => log.interrupted(&cache.meanings, interruption, start, path, rounds),
            Ledger::Counters(_) => {
                self.runs.add(path, epoch, 1);
                rounds.into_iter().for_each(|repetition| {
                    self.runs.add_rounds(repetition.address, epoch, repetition.rounds)
                });
            }
            Ledger::Accesses(_) => {}
        }
        let address = call.map_or(address, Step::end);
        self.outside =
            Some(Whereabouts { address, call_ticks: call.map(|_| call_ticks), skipped: false });
    }

    /// The arena's offset of the record in which the thread takes the time before a system call.
    fn stamp(&self) -> usize {
        match &self.ledger {
            Ledger::Log(log) => log.position(),
            Ledger::Accesses(log) => log.position(),
            Ledger::Counters(_) => self.offset + slot::STAMP as usize,
        }
    }

    /// The thread, which is at a `syscall`, now makes that call in place.
    pub fn calls_in_place(&mut self) {
        let ticks = self.log_ticks();
        if let Some(outside) = &mut self.outside {
            (outside.address, outside.call_ticks) = (outside.address + SYSCALL_LENGTH, Some(ticks));
        }
    }

    /// The time for the log, which stands still while a thread that is being timed is held.
    fn log_ticks(&self) -> u64 {
        match (&self.ledger, self.held_since) {
            (Ledger::Log(log), Some(ticks)) if self.is_timed => log.time_at(ticks).1,
            _ => time_stamp(),
        }
    }

    /// The thread has run an instruction in place.
    pub fn skipped(&mut self) {
        self.outside.iter_mut().for_each(|outside| outside.skipped = true);
    }

    /// The thread's last system call is to be made again, and so has not been made yet.
    pub fn repeats_call(&mut self) -> Option<u64> {
        let outside = self.outside.as_mut()?;
        let ticks = outside.call_ticks.take()?;
        outside.address -= SYSCALL_LENGTH;
        Some(ticks)
    }

    /// Brings the account up to a thread that is to go on at `address`.
    pub fn arrive(&mut self, address: u64, epoch: u32, traced: bool, cache: &Cache) {
        let moved =
            |was: &Whereabouts| was.address != address || was.call_ticks.is_some() || was.skipped;
        if self.tracing && !traced {
            self.finish(cache);
        } else if let Some(was) = self.outside.filter(moved) {
            self.cross_kernel(address, was.skipped, self.log_ticks());
        }
        if traced && !self.tracing {
            match &mut self.ledger {
                Ledger::Log(log) => log.start(address, epoch),
                Ledger::Counters(_) => self.send_counts(cache),
                Ledger::Accesses(log) => log.is_kept = true,
            }
            self.tracing = true;
        }
        self.outside = Some(Whereabouts { address, call_ticks: None, skipped: false });
        self.pass(address, epoch, self.held_since.filter(|_| self.is_timed), cache);
    }

    /// The thread goes into translated code. With `call_ticks`, it goes on in a system call.
    pub fn depart(&mut self, call_ticks: Option<u64>) {
        self.outside = None;
        self.release();
        if let Some(ticks) = call_ticks {
            self.arena.write(self.stamp() + PASSING, &ticks.to_le_bytes());
        }
    }

    /// Readies the gate's last part, which takes the time, to send a thread with these original
    /// `registers` on to the arena's offset `entry`.
    pub fn leave_by_gate(&self, registers: &Registers, entry: usize) {
        let saved = KEPT.into_iter().map(|register| (slot::saved(register), registers[register]));
        let way = [(slot::ADDRESS, registers.rip()), (slot::RESUME, self.arena.address(entry))];
        saved.chain(way).for_each(|(slot, value)| self.write(slot, value));
    }

    /// Changes original registers to those with which a thread enters a fragment.
    pub fn take_r11(&self, registers: &mut Registers) {
        let saved = self.arena.word(self.offset + slot::saved(R11) as usize);
        saved.store(
            std::mem::replace(&mut registers[R11], self.read(slot::POSITION)),
            Ordering::Release,
        );
    }

    /// The kernel has taken the thread from where the account has it `to` another address.
    fn cross_kernel(&mut self, to: u64, skipped: bool, ticks: u64) {
        self.enter_kernel(ticks);
        if let Ledger::Log(log) = &mut self.ledger {
            log.leave_kernel(to, skipped, ticks);
        }
    }

    fn enter_kernel(&mut self, ticks: u64) {
        let Some(Whereabouts { address, call_ticks, .. }) = self.outside.take() else { return };
        match &mut self.ledger {
            Ledger::Log(log) => {
                log.enter_kernel(address, call_ticks.unwrap_or(ticks), call_ticks.is_some())
            }
            _ if call_ticks.is_some() && self.tracing => {
                let (address, length) = (address - SYSCALL_LENGTH, SYSCALL_LENGTH as u8);
                let steps = &[Step { address, length, kind: StepKind::SystemCall }];
                self.runs.add(Path { steps, turned: false }, self.epoch, 1);
            }
            _ => {}
        }
    }

    /// Ends the account.
    pub fn finish(&mut self, cache: &Cache) {
        self.catch_up(cache);
        self.enter_kernel(self.log_ticks());
        match &mut self.ledger {
            Ledger::Log(log) => log.stop(&cache.meanings),
            Ledger::Counters(_) => {}
            Ledger::Accesses(log) => log.is_kept = log.is_always_kept,
        }
        self.send_counts(cache);
        self.tracing = false;
    }

    /// The last `size` bytes of a stopped thread's packets.
    pub fn history(&mut self, size: usize) -> Vec<u8> {
        let Ledger::Log(log) = &mut self.ledger else { return Vec::new() };
        let end = |was: Whereabouts| was.call_ticks.is_none().then_some(was.address);
        self.output.tail(self.thread, self.outside.and_then(|was| log.open_stretch(end(was))), size)
    }

    /// Drops all packets of a thread that is stopped or gone.
    pub fn forget_history(&mut self, cache: &Cache) {
        self.finish(cache);
        if let Ledger::Log(log) = &mut self.ledger {
            log.forget();
        }
    }

    /// Sends on what has waited since before `older_than_ns`. The thread may be running.
    pub fn flush(&mut self, cache: &Cache, older_than_ns: u64) {
        // Any interruption before this place is in the ring by now.
        let position = self.read(slot::POSITION);
        self.catch_up(cache);
        match &mut self.ledger {
            Ledger::Log(log) => log.flush(&cache.meanings, position, older_than_ns),
            _ => self.send_counts(cache),
        }
    }

    fn send_counts(&mut self, cache: &Cache) {
        if let Ledger::Counters(counters) = &mut self.ledger {
            counters.read(cache, &mut self.runs);
        }
        if self.tracing { self.runs.send(&self.output) } else { self.runs.discard() }
    }
}
