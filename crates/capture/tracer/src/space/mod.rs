//! One traced address space: its translated code, and an area for each of its threads.
//!
//! Two of our threads use it, in turn. Its server answers the gate, and the engine's thread deals
//! with ptrace stops.

mod accesses;
mod cache;
mod code;
mod counters;
mod heat;
mod landings;
mod log;
mod pace;
mod places;
mod questions;
mod regions;
mod requests;
mod server;
mod stopwatch;
mod storm;
mod switch;
mod thread_area;
mod trail;
mod translator;
mod tuning;
mod watch;
mod writers;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cache::Cache;
use code::Code;
use coreglass_linux::system::time_stamp;
use foldhash::HashMap;
pub use regions::Regions;
use requests::Seen;
pub use server::Server;
pub use storm::Starving;
use storm::Storm;
use thread_area::ThreadArea;
pub use trail::Trail;
use translator::{Arrival, Translator};
pub use writers::{LastWrite, Place, Writer};

use crate::arena::{Arena, BELL, PATIENCE, slot};
use crate::calls::{self, Call};
use crate::memory::{Feed, Inheritance};
use crate::registers::{ALIGNMENT_CHECK, RAX, Registers, SYSCALL_LENGTH, TRAP_FLAG};
use crate::sandbox::Sandbox;
use crate::translate::{Held, Mode, StepKind};
use crate::{Reason, Shared, repeatable};

const PAGE: u64 = 4096;
/// Each costs a ptrace stop.
const MOST_CHECKED_STEPS: u32 = 10_000;
/// How long a thread sleeps in the gate before it checks that we are alive.
const PATIENCE_NS: u64 = 200_000_000;

/// What must happen before a thread can go on in translated code.
#[derive(Clone, Debug)]
pub enum Need {
    /// Its instruction must be stepped where it is.
    RunInPlace,
    /// Its system call must be made in place.
    Supervision(Call),
    /// All threads must be out of the cache, so that it can be emptied.
    Room,
    /// It is at a breakpoint.
    Breakpoint,
    /// It has fired the trigger.
    Trigger,
    Leave(Reason),
    /// Its call is about to make the thread with this id impossible to trace.
    LeaveOther(Call, u32, Reason),
}

/// How a stopped thread is to go on.
#[derive(Clone, Copy, Default)]
pub struct Resumption {
    /// For one instruction.
    pub single: bool,
    /// It has been reported at the breakpoint that it is at.
    pub past_breakpoint: bool,
    /// What it does is not to be kept.
    pub untraced: bool,
    /// It is after a system call that the guardian will go on with.
    pub is_in_call: bool,
}

/// Where in translated code a thread has stopped.
#[derive(Clone, Copy, Default)]
pub struct Whereabouts {
    /// It was waiting in the gate for that.
    pub is_escalated: bool,
    /// It was comparing changeable code with its translation.
    pub is_guarding: bool,
    /// It has run an instruction since it was last sent on, and since any signal's handler returned.
    pub has_run: bool,
}

pub struct Space {
    shared: Arc<Shared>,
    id: u32,
    arena: Arc<Arena>,
    translator: Translator,
    areas: HashMap<u32, ThreadArea>,
    /// Offsets of areas that were used and have been cleared.
    spare_areas: Vec<usize>,
    areas_used: usize,
    /// Instructions that have run with alignment checks on.
    checked_steps: u32,
    /// What the seccomp filters that its threads have installed leave room for.
    pub sandbox: Sandbox,
    /// Where stores are kept: by their ids in the recording, the id and the last name of the threads that have ended.
    ended: HashMap<u32, (u32, String)>,
}

impl Space {
    fn new(
        shared: Arc<Shared>,
        arena: Arc<Arena>,
        memory: File,
        id: u32,
        tid: u32,
        inheritance: Option<Inheritance>,
    ) -> io::Result<Self> {
        let feed = Feed::start(shared.clone(), id, inheritance)?;
        let wanted = [
            (true, &calls::WATCHED[..]),
            (matches!(shared.mode, Mode::Memory(_)), &[calls::BRK]),
            (shared.has_open_memory.load(Ordering::Relaxed), &calls::WRITES),
            (shared.setup.is_repeatable, &[repeatable::GETRANDOM]),
            (shared.has_open_random.load(Ordering::Relaxed), &repeatable::READS),
        ];
        requests::watch(
            &arena,
            wanted.iter().filter(|wanted| wanted.0).flat_map(|wanted| wanted.1).copied(),
        );
        arena.word(PATIENCE + 8).store(PATIENCE_NS, Ordering::Relaxed);
        let cache = Cache::new(arena.clone(), shared.mode, shared.has_rdtscp);
        let translator = Translator::new(
            shared.clone(),
            Code::open(shared.clone(), id, tid, memory)?,
            cache,
            feed,
        );
        Ok(Self {
            shared,
            id,
            arena,
            translator,
            areas: HashMap::default(),
            spare_areas: Vec::new(),
            areas_used: 0,
            checked_steps: 0,
            sandbox: Sandbox::Open,
            ended: HashMap::default(),
        })
    }

    /// Gives thread `tid` an area, unless it has one. `thread` is its id in the recording.
    pub fn admit(&mut self, tid: u32, thread: u32) -> Result<(), Reason> {
        if self.areas.contains_key(&tid) {
            return Ok(());
        }
        let shape = self.arena.shape;
        let offset = match self.spare_areas.pop() {
            Some(offset) => offset,
            None if self.areas_used == shape.areas => {
                return Err(Reason::TooManyThreads(shape.areas));
            }
            None => {
                self.areas_used += 1;
                shape.area(self.areas_used - 1)
            }
        };
        let output = self.shared.output.clone();
        self.areas.insert(
            tid,
            ThreadArea::new(
                self.arena.clone(),
                output,
                self.shared.mode,
                offset,
                (thread, self.id),
            ),
        );
        self.begin_region(tid);
        Ok(())
    }

    /// Ends a thread's trace, and frees its area.
    pub fn dismiss(&mut self, tid: u32) {
        self.translator.watch.forget(tid);
        self.translator.regions.forget(tid);
        self.drain_accesses();
        let Some(mut area) = self.areas.remove(&tid) else { return };
        if self.shared.mode == Mode::Stores {
            self.ended.insert(area.thread, (tid, self.name_of(tid)));
        }
        match self.shared.output.is_in_memory() {
            true => area.forget_history(&self.translator.cache),
            false => area.finish(&self.translator.cache),
        }
        if area.is_timed {
            self.shared.output.pin(area.thread, None);
        }
        self.translator.feed.iter_mut().for_each(|feed| feed.end(area.thread));
        // The last thread's goes with the arena.
        if !self.areas.is_empty() && self.arena.clear_area(area.offset).is_ok() {
            self.spare_areas.push(area.offset);
        }
        self.flush_names();
    }

    /// Ends all traces, and leaves the areas to threads that may still use them.
    pub fn disown(&mut self) {
        self.drain_accesses();
        std::mem::take(&mut self.areas)
            .values_mut()
            .for_each(|area| area.finish(&self.translator.cache));
        self.flush_names();
    }

    /// Accounts for a thread that has stopped at a translated `address` at so many `ticks`, and now
    /// has its original `registers`.
    pub fn recover(
        &mut self,
        tid: u32,
        (address, ticks): (u64, u64),
        registers: &Registers,
    ) -> Whereabouts {
        self.drain_accesses();
        let (Some((id, point)), Some(area)) =
            (self.translator.cache.locate(address), self.areas.get_mut(&tid))
        else {
            return Whereabouts::default();
        };
        let cache = &self.translator.cache;
        let (steps, path) = (cache.steps(id), cache.path(id, point.passed));
        // It may have rung the bell and not yet woken the server, which no later ring would do.
        if point.held == Held::InGate {
            self.arena.wake(BELL);
        }
        let has_returned = point.held == Held::InGate && !steps.is_empty();
        let whereabouts = Whereabouts {
            is_escalated: area.escalated,
            is_guarding: point.flags_saved,
            has_run: !has_returned && address != area.read(slot::SENT_TO),
        };
        // A system call is a fragment of its own, and is not counted until it is sure to be over.
        if let Some((feed, log)) = self.translator.feed.as_mut().zip(area.accesses())
            && steps.first().is_some_and(|step| step.kind != StepKind::SystemCall)
        {
            feed.stopped(log, id, point, registers);
        }
        let call = path.steps.last().filter(|step| step.kind == StepKind::SystemCall);
        let stopped_at = call.map_or(registers.rip(), |call| call.address);
        self.translator.feed.iter_mut().for_each(|feed| feed.note_stop(area.thread, stopped_at));
        area.stopped((address, ticks), registers, cache);
        whereabouts
    }

    /// See [`ThreadArea::hold`] and, for `None`, [`ThreadArea::release`].
    pub fn hold(&mut self, tid: u32, ticks: Option<u64>) {
        self.areas.entry(tid).and_modify(|area| match ticks {
            Some(ticks) => area.hold(ticks),
            None => area.release(),
        });
    }

    /// Changes original registers so that the thread goes on in translated code.
    ///
    /// On an error they are still original ones, though perhaps moved back to repeat a call.
    pub fn enter(
        &mut self,
        tid: u32,
        registers: &mut Registers,
        mut resumption: Resumption,
    ) -> Result<(), Need> {
        // The JVM turns these on for a moment, to identify the CPU.
        let checks_alignment = registers.flags() & ALIGNMENT_CHECK != 0;
        resumption.single |= checks_alignment;
        self.checked_steps += u32::from(checks_alignment);
        if registers.gs_base() != 0 {
            return Err(Need::Leave(Reason::UsesGs));
        } else if registers.flags() & TRAP_FLAG != 0 || self.checked_steps > MOST_CHECKED_STEPS {
            return Err(Need::Leave(Reason::WatchesItself));
        }
        // The kernel steps back by itself, and so would skip the gate for a watched call.
        let mut in_call = None;
        if resumption.is_in_call && checks_alignment && !registers.restarts() {
            registers.forget_call();
        } else if resumption.is_in_call || registers.restarts() {
            in_call = Some(self.area(tid).repeats_call().unwrap_or_else(time_stamp));
            if checks_alignment
                || registers.call_number().is_some_and(|number| calls::WATCHED.contains(&number))
            {
                registers.step_back();
                in_call = None;
            }
        }
        let address =
            registers.rip().wrapping_sub(if in_call.is_some() { SYSCALL_LENGTH } else { 0 });
        let arrival = Arrival { single: resumption.single, ..self.arrival(tid) };
        let seen = (in_call.is_none() && !resumption.past_breakpoint)
            .then(|| Seen::of(|register| registers[register]));
        let found = self.fragment(tid, address, arrival, seen);
        self.note_resumption(tid, registers);
        let Translator { code, cache, .. } = &self.translator;
        let area = self.areas.get_mut(&tid).ok_or(Need::RunInPlace)?;
        if in_call.is_some() {
            area.release();
        }
        area.arrive(address, code.epoch, !resumption.untraced, cache);
        let id = found?;
        let (fragment, gate) = (&cache.fragments[id as usize], cache.gate);
        let mut entry = match (cache.steps(id)[0].kind, in_call) {
            (StepKind::SystemCall, Some(_)) => fragment.around_call()[1],
            (StepKind::SystemCall, None) => {
                let (permitted, call) =
                    (fragment.around_call()[0], Call::new(registers[RAX], registers));
                self.judge(tid, &call)?;
                if checks_alignment {
                    return Err(Need::Supervision(call));
                }
                permitted
            }
            (_, Some(_)) => return Err(Need::Leave(Reason::OddSystemCall)),
            (_, None) => fragment.entry(),
        };
        // A trigger takes our time out of the calls that it times, and a simulator needs all registers.
        let needs_stops = self.shared.setup.trigger.is_some() || self.translator.feed.is_some();
        let area = self.area(tid);
        area.let_handlers_in((!needs_stops && !resumption.single).then_some(gate.small_table));
        area.depart(in_call);
        if let Some((ticks, log)) = in_call.zip(area.accesses().filter(|log| log.is_always_kept)) {
            log.repeat_call(ticks, registers.call_number().unwrap_or(-1) as u64);
        }
        if area.is_timed && in_call.is_none() && !resumption.single {
            area.leave_by_gate(registers, std::mem::replace(&mut entry, gate.leave));
        } else if in_call.is_none() {
            area.take_r11(registers);
        }
        area.stepping = resumption.single;
        let offset = area.offset;
        registers.set_gs_base(self.arena.address(offset));
        registers.set_rip(self.arena.address(entry));
        self.area(tid).write(slot::SENT_TO, registers.rip());
        Ok(())
    }

    /// Forgets the code whose mapping a call may change.
    pub fn forget_remapped(&mut self, call: &Call) {
        let code = &self.translator.code;
        for range in call.remaps(|address| Some(code.region(address)?.range.clone())) {
            self.translator.forget(range);
        }
    }

    /// Empties the cache. No thread may be in it.
    pub fn start_afresh(&mut self) {
        self.flush(0);
        self.translator.feed.iter_mut().for_each(Feed::forget_fragments);
        self.translator.replace_cache(Cache::new(
            self.arena.clone(),
            self.shared.mode,
            self.shared.has_rdtscp,
        ));
    }

    /// Sends on what threads have done since before `older_than_ns`, and asks for names.
    pub fn flush(&mut self, older_than_ns: u64) {
        self.areas.values_mut().for_each(|area| area.flush(&self.translator.cache, older_than_ns));
        if self.shared.mode == Mode::Counts {
            Vec::from_iter(self.areas.keys().copied()).into_iter().for_each(|tid| self.tune(tid));
        }
        self.drain_accesses();
        self.translator.feed.iter_mut().for_each(Feed::flush);
        self.flush_names();
    }

    fn flush_names(&mut self) {
        self.translator.ask_for_names(0..0);
    }

    /// Sets or clears a breakpoint.
    pub fn set_breakpoint(&mut self, address: u64, set: bool) {
        let breakpoints = &mut self.translator.breakpoints;
        if if set { breakpoints.insert(address) } else { breakpoints.remove(&address) } {
            self.translator.cache.retire(address..address.saturating_add(1));
        }
    }

    /// See [`ThreadArea::history`].
    pub fn history(&mut self, tid: u32, size: usize) -> Vec<u8> {
        match (self.areas.get_mut(&tid), &mut self.translator.feed) {
            (Some(area), Some(feed)) => feed.history(area.thread, size),
            (area, _) => area.map(|area| area.history(size)).unwrap_or_default(),
        }
    }

    /// See [`ThreadArea::forget_history`].
    pub fn forget_history(&mut self, tid: u32) {
        if let Some(area) = self.areas.get_mut(&tid) {
            area.forget_history(&self.translator.cache);
            self.translator.feed.iter_mut().for_each(|feed| feed.forget_history(area.thread));
        }
    }

    /// Something outside the process has written to `range`.
    pub fn forget_code(&mut self, range: std::ops::Range<u64>) {
        self.translator.forget(range);
    }

    /// The area of a thread that has been admitted.
    pub fn area(&mut self, tid: u32) -> &mut ThreadArea {
        self.areas.get_mut(&tid).expect("the thread has been admitted")
    }

    /// A new thread has none, though it may start in translated code.
    pub fn storm(&mut self, tid: u32) -> Option<&mut Storm> {
        Some(&mut self.areas.get_mut(&tid)?.storm)
    }

    /// Whether an alignment fault of this thread may be the fault of added code.
    pub fn may_be_unaligned(&self, tid: u32) -> bool {
        self.areas.get(&tid).is_some_and(|area| !area.stepping)
    }

    /// Whether the end of a thread's trace needs the process: for the owners of accesses, or the names of generated code.
    pub fn reads_process(&self) -> bool {
        self.translator.feed.is_some() || self.jit_module().is_some()
    }

    /// The module of the process's generated code, if it has run any.
    pub fn jit_module(&self) -> Option<u32> {
        self.translator.code.jit_module
    }
}
