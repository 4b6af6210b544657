//! Follows one thread's steps, at a cost for each that does not depend on how many came before.

use std::collections::VecDeque;
use std::ops::Range;

use coreglass_model::crossing::{Call, Step};
use coreglass_model::event::CallKind;
use foldhash::{HashMap, HashSet};

use super::stats::{NEAR_NS, Page, Stats, Waits, widen};

/// Only calls that go through this many other enclaves and back could be missed.
const GATE_SEARCH_DEPTH: usize = 64;

struct Frame {
    call: Call,
    /// Its place among the thread's sums, unless it began outside the window.
    slot: Option<usize>,
    start_ns: u64,
    inner_ns: u64,
    exits: u64,
    /// The latest call inside it, and when that ended.
    last: Option<(Call, u64)>,
    wait_ns: Option<u64>,
    wake: Option<(u32, u64)>,
}

/// A call that ended so lately that its caller's end may be near.
struct Recent {
    depth: usize,
    slot: usize,
    end_ns: u64,
}

#[derive(Default)]
pub struct Walker {
    pub keeps_points: bool,
    pub calls: Vec<(Call, Stats)>,
    /// By the ecall that waited and the thread that woke it.
    pub waits: HashMap<(Option<Call>, Option<u32>), Waits>,
    /// The depth and start of each call whose end was not seen.
    pub unfinished: HashSet<(usize, u64)>,
    /// Steps are missing, so a call may have a caller that we do not know.
    pub is_adrift: bool,
    slots: HashMap<Call, usize>,
    frames: Vec<Frame>,
    last: Option<(Call, u64)>,
    recent: VecDeque<Recent>,
}

impl Walker {
    #[inline]
    pub fn take(
        &mut self,
        time_ns: u64,
        step: Step,
        window_ns: &Range<u64>,
        pages: &mut HashMap<(u32, u64), Page>,
    ) {
        match step {
            Step::Enter { call, is_switchless } => {
                let slot =
                    window_ns.contains(&time_ns).then(|| self.count(call, time_ns, is_switchless));
                let (last, wait_ns, wake) = Default::default();
                self.frames.push(Frame {
                    call,
                    slot,
                    start_ns: time_ns,
                    inner_ns: 0,
                    exits: 0,
                    last,
                    wait_ns,
                    wake,
                });
            }
            Step::Return(status) => self.end_call(time_ns, status),
            Step::Break => {
                self.abandon_calls();
                self.is_adrift = true;
            }
            step => self.note(time_ns, step, pages),
        }
    }

    fn count(&mut self, call: Call, time_ns: u64, is_switchless: bool) -> usize {
        let slot = *self.slots.entry(call).or_insert_with(|| {
            self.calls.push((call, Stats::default()));
            self.calls.len() - 1
        });
        let (stats, caller) = (&mut self.calls[slot].1, self.frames.last());
        stats.calls += 1;
        widen(&mut stats.span_ns, (time_ns, time_ns));
        let nested = stats.callers.entry(caller.map(|caller| caller.call)).or_default();
        nested.calls += 1;
        caller.into_iter().for_each(|caller| nested.from_start.add(time_ns - caller.start_ns));
        let last = caller.map_or(self.last, |caller| caller.last);
        if let Some((forerunner, end_ns)) = last.filter(|(other, _)| other.kind == call.kind) {
            let sequel = stats.forerunners.entry(forerunner).or_default();
            sequel.calls += 1;
            sequel.gaps.add(time_ns - end_ns);
        }
        // Only a worker makes an ocall without having entered the enclave.
        let is_by_worker = call.kind == CallKind::Ocall && caller.is_none() && !self.is_adrift;
        stats.switchless += u64::from(is_switchless || is_by_worker);
        if call.kind == CallKind::Ecall {
            let mut outer =
                self.frames.iter().rev().take(GATE_SEARCH_DEPTH).map(|frame| frame.call);
            let gate =
                outer.find(|open| open.enclave == call.enclave && open.kind == CallKind::Ocall);
            // Under a switchless ocall the thread is a worker, and enters the enclave afresh.
            let gate = gate.filter(|_| {
                outer.any(|open| open.enclave == call.enclave && open.kind == CallKind::Ecall)
            });
            gate.into_iter().for_each(|gate| *stats.gates.entry(gate.index).or_default() += 1);
        }
        slot
    }

    fn end_call(&mut self, time_ns: u64, status: u32) {
        let Some(frame) = self.frames.pop() else { return };
        let (length_ns, depth) = (time_ns - frame.start_ns, self.frames.len());
        while let Some(inner) = self.recent.pop_back_if(|recent| recent.depth > depth) {
            let nested = self.calls[inner.slot].1.callers.entry(Some(frame.call)).or_default();
            nested.to_end.add(time_ns - inner.end_ns);
        }
        let caller = self.frames.last_mut();
        let outer = caller.as_ref().map(|caller| caller.call);
        let last = caller.map_or(&mut self.last, |caller| {
            caller.inner_ns += length_ns;
            &mut caller.last
        });
        *last = Some((frame.call, time_ns));
        let Some(slot) = frame.slot else { return };
        let stats = &mut self.calls[slot].1;
        stats.lengths.add(length_ns);
        stats.own_ns = stats.own_ns.saturating_add(length_ns - frame.inner_ns);
        stats.failed += u64::from(status != 0);
        stats.with_calls += u64::from(frame.last.is_some());
        widen(&mut stats.exit_range, (frame.exits, frame.exits));
        let nested = stats.callers.entry(outer).or_default();
        nested.total_ns = nested.total_ns.saturating_add(length_ns);
        if self.keeps_points {
            stats.points.push((time_ns, length_ns));
        }
        if outer.is_some() {
            while self.recent.pop_front_if(|recent| time_ns - recent.end_ns >= NEAR_NS).is_some() {}
            self.recent.push_back(Recent { depth, slot, end_ns: time_ns });
        }
        if let Some(wait_ns) = frame.wait_ns {
            let (waker, wake_ns) = frame.wake.unzip();
            let waits = self.waits.entry((outer, waker)).or_default();
            // The wake may come first, and then the thread does not sleep at all.
            waits.until_wake.add(wake_ns.unwrap_or(time_ns).saturating_sub(wait_ns));
            waits.blocked_ns = waits.blocked_ns.saturating_add(time_ns - wait_ns);
        }
    }

    /// Takes a step that belongs to the innermost call.
    fn note(&mut self, time_ns: u64, step: Step, pages: &mut HashMap<(u32, u64), Page>) {
        let Some((slot, frame)) =
            self.frames.last_mut().and_then(|frame| Some((frame.slot?, frame)))
        else {
            return;
        };
        let (stats, mut exits) = (&mut self.calls[slot].1, 0);
        match step {
            Step::Exit => exits = 1,
            Step::Exits(count) => exits = count,
            Step::PageIn(page) => {
                stats.page_ins = stats.page_ins.saturating_add(1);
                *pages
                    .entry((frame.call.enclave, page))
                    .or_default()
                    .loads
                    .entry(frame.call)
                    .or_default() += 1;
            }
            Step::PageIns(count) => stats.page_ins = stats.page_ins.saturating_add(count),
            Step::Wait => frame.wait_ns = Some(time_ns),
            Step::Woken { waker, ago_ns } => {
                frame.wake = Some((waker, time_ns.saturating_sub(ago_ns)))
            }
            _ => {}
        }
        stats.syncs += u64::from(matches!(step, Step::Wait | Step::Wake));
        (frame.exits, stats.exits) =
            (frame.exits.saturating_add(exits), stats.exits.saturating_add(exits));
    }

    /// The calls that are open stay so for good.
    pub fn abandon_calls(&mut self) {
        self.unfinished.extend(self.frames.drain(..).map(|frame| frame.start_ns).enumerate());
        self.recent.clear();
        self.last = None;
    }
}
