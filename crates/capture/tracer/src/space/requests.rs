//! What a thread may ask for: the fragment at an address, or leave to make a system call.

use std::sync::atomic::Ordering;

use super::translator::{Arrival, Translator};
use super::{Need, Space};
use crate::Reason;
use crate::arena::{Arena, WATCHED_CALLS, slot};
use crate::calls::{self, Call, Verdict};
use crate::registers::{ARGUMENTS, R14, RAX, RCX, RDX, RSP, Register};
use crate::repeatable::{DEVICES, READS, random_buffer};
use crate::translate::StepKind;
use crate::translate::gate::Request;

/// The registers of a thread that matter where it must come to the gate.
#[derive(Clone, Copy)]
pub struct Seen {
    pub stack: u64,
    pub r14: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
}

impl Seen {
    pub fn of(read: impl Fn(Register) -> u64) -> Self {
        let [stack, r14, rax, rcx, rdx] = [RSP, R14, RAX, RCX, RDX].map(read);
        Self { stack, r14, rax, rcx, rdx }
    }
}

impl Space {
    /// Answers every thread that waits in the gate. Gives the CPU that the last of them is on.
    pub(super) fn serve(&mut self, is_prompt: bool) -> Option<u32> {
        let mut cpu = None;
        self.translator.is_prompt = is_prompt;
        let asking: Vec<_> =
            self.areas.iter().filter(|(_, area)| area.is_asking()).map(|(&tid, _)| tid).collect();
        for tid in asking {
            let address = self.area(tid).read(slot::ADDRESS);
            cpu = Some(self.area(tid).read(slot::CPU) as u32 & 0xfff);
            self.tune(tid);
            match self.consider(tid, address) {
                Some(entry) => {
                    self.make_room_for_accesses(tid);
                    let Translator { code, cache, .. } = &self.translator;
                    self.areas
                        .entry(tid)
                        .and_modify(|area| area.answer(address, entry, code.epoch, cache));
                }
                // The engine stops it, and finds the same need when it tries to let it go on.
                None => {
                    self.area(tid).escalated = true;
                    self.shared.remote.interrupt(tid);
                }
            }
        }
        cpu
    }

    /// Takes one step while threads run, and gives whether there may be more.
    pub(super) fn follow_trail(&mut self) -> bool {
        let has_epochs = self.translator.code.epoch > 0;
        let earliest = has_epochs.then(|| self.areas.values().map(|area| area.epoch).min());
        self.translator.follow_trail(earliest.flatten().unwrap_or(0))
    }

    pub(super) fn tune(&mut self, tid: u32) {
        let cache = &mut self.translator.cache;
        self.areas.entry(tid).and_modify(|area| cache.tune(area.sample(cache)));
    }

    /// Where a thread that is in the gate at `address` goes on, unless it needs the engine.
    fn consider(&mut self, tid: u32, address: u64) -> Option<usize> {
        let area = &self.areas[&tid];
        let saved = |register| area.read(slot::saved(register));
        let request = area.read(slot::REQUEST) as u32;
        let arrival = Arrival { computed: request == Request::Land as u32, ..self.arrival(tid) };
        if area.stepping {
            return None;
        } else if request != Request::SystemCall as u32 {
            let seen = Seen::of(saved);
            let id = self.fragment(tid, address, arrival, Some(seen)).ok()?;
            return Some(self.translator.cache.fragments[id as usize].entry());
        }
        let arguments = std::array::from_fn(|index| saved(ARGUMENTS[index]));
        self.judge(tid, &Call { number: (saved(RAX) as i32).into(), arguments }).ok()?;
        let id = self.fragment(tid, address, arrival, None).ok()?;
        let fragment = &self.translator.cache.fragments[id as usize];
        Some(if self.translator.cache.steps(id)[0].kind == StepKind::SystemCall {
            fragment.around_call()[0]
        } else {
            fragment.entry()
        })
    }

    /// With what has been `seen` of the thread, this counts as its arrival at any breakpoint there.
    pub(super) fn fragment(
        &mut self,
        tid: u32,
        address: u64,
        arrival: Arrival,
        seen: Option<Seen>,
    ) -> Result<u32, Need> {
        self.translator.code.tid = tid;
        self.translator.discover(address)?;
        if let Some(Seen { stack, r14, .. }) = seen {
            if self.translator.breakpoints.contains(&address) {
                return Err(Need::Breakpoint);
            }
            self.watch(tid, address, [stack, r14])?;
            self.follow_calls(tid, address, stack);
        }
        let id = self.translator.fragment(address, arrival)?;
        if let Some((question, seen)) =
            self.translator.cache.fragments[id as usize].question.zip(seen)
        {
            self.answer_question(tid, address, question, seen);
        }
        Ok(id)
    }

    pub(super) fn arrival(&self, tid: u32) -> Arrival {
        let others = self.areas.iter().filter(|&(&other, _)| other != tid);
        let others_epoch = others.map(|(_, area)| area.epoch).min().unwrap_or(u32::MAX);
        Arrival { others_epoch, ..Arrival::default() }
    }

    pub(super) fn judge(&mut self, tid: u32, call: &Call) -> Result<(), Need> {
        self.note_call(tid, call)?;
        let (code, ours) = (&self.translator.code, &self.arena.mapped);
        let ranges = call.remaps(|address| Some(code.region(address)?.range.clone()));
        if ranges.iter().any(|range| range.start < ours.end && ours.start < range.end) {
            return Err(Need::Leave(Reason::TouchesArena));
        }
        // Another thread may be first to run the code, just as the call changes what it is.
        let may_race = self.areas.len() > 1 && call.makes_executable();
        let peek = &|address, bytes: &mut [u8]| code.peek(address, bytes);
        if self.shared.setup.is_repeatable {
            if call
                .opened_path(peek)
                .is_some_and(|path| DEVICES.map(str::as_bytes).contains(&&*path))
            {
                self.shared.has_open_random.store(true, Ordering::Relaxed);
                watch(&self.arena, READS);
            } else if random_buffer(call, &self.shared.procfs, tid).is_some() {
                return Err(Need::Supervision(*call));
            }
        }
        match call.verdict(&self.shared.procfs, tid, peek) {
            Verdict::Confine(sandbox) => {
                self.sandbox = self.sandbox.max(sandbox);
                Ok(())
            }
            Verdict::Sign(signature) => {
                self.shared.signature.store(signature, Ordering::Relaxed);
                Ok(())
            }
            Verdict::WatchWrites => {
                self.shared.has_open_memory.store(true, Ordering::Relaxed);
                // Any write may now be one to code, through `/proc`.
                watch(&self.arena, calls::WRITES);
                Ok(())
            }
            Verdict::Allow if !ranges.iter().any(|range| may_race || code.overlaps(range)) => {
                Ok(())
            }
            Verdict::Allow | Verdict::Supervise => Err(Need::Supervision(*call)),
            Verdict::Leave(reason) => Err(Need::Leave(reason)),
            Verdict::LeaveOther(other, reason) => Err(Need::LeaveOther(*call, other, reason)),
        }
    }
}

/// From now on a thread comes to the gate for each of these calls.
pub(super) fn watch(arena: &Arena, numbers: impl IntoIterator<Item = i64>) {
    numbers.into_iter().for_each(|number| arena.write(WATCHED_CALLS + number as usize, &[1]));
}
