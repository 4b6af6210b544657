//! How long software kept interrupts masked, followed from the instructions that set the mask.

use std::ops::Range;

use coreglass_isa::system::{Masking, Role};
use foldhash::HashMap;

use super::blocks::{Facts, resolve};
use super::lengths::Lengths;
use super::watcher::Now;

/// A reading of the mask is saved for later if the mask is set within so many instructions.
const SAVING_INSTRUCTIONS: u64 = 16;
const MAX_SAVED: usize = 64;

#[derive(Default)]
struct State {
    /// The block that masked them.
    masked_by: Option<u32>,
    /// Since when, if the context has a CPU.
    since: Option<Now>,
    layers: [Layer; 2],
}

/// The mask, or the threshold of priority.
#[derive(Default)]
struct Layer {
    is_set: bool,
    /// The count of instructions at which it was last read.
    read_at: Option<u64>,
    saved: Vec<bool>,
}

impl Layer {
    /// Says whether the write may have set it unnoticed.
    fn apply(&mut self, masking: Masking, instructions: u64) -> bool {
        let is_doubtful = !self.is_set && self.saved.is_empty();
        match masking {
            Masking::Save => self.read_at = Some(instructions),
            Masking::Set(false) => {
                self.is_set = false;
                self.saved.clear();
            }
            Masking::Set(true) | Masking::SaveAndSet => {
                let is_near = |read: u64| instructions.wrapping_sub(read) <= SAVING_INSTRUCTIONS;
                let saves =
                    masking == Masking::SaveAndSet || self.read_at.take().is_some_and(is_near);
                self.saved.extend((saves && self.saved.len() < MAX_SAVED).then_some(self.is_set));
                self.is_set = true;
            }
            Masking::Write(_) | Masking::Restore => self.is_set = self.saved.pop().unwrap_or(false),
            Masking::Clear(..) => {}
        }
        is_doubtful && matches!(masking, Masking::Write(_) | Masking::Clear(..))
    }
}

#[derive(Default)]
pub struct Masks {
    window_ps: Range<u64>,
    instruction_ps: u64,
    /// By context.
    states: Vec<State>,
    /// Where each CPU has got to.
    latest: HashMap<u32, Now>,
    /// By context, and by the block that masked them.
    pub spans: HashMap<(u32, u32), Lengths>,
    pub unknown_writes: u64,
}

impl Masks {
    pub fn new(window_ps: Range<u64>, instruction_ps: u64) -> Self {
        Self { window_ps, instruction_ps, ..Self::default() }
    }

    pub fn time_after(&self, now: Now, instructions: u32) -> u64 {
        now.time_ps.saturating_add(self.instruction_ps.saturating_mul(instructions.into()))
    }

    /// `before` is the role of the instruction that ran before the block.
    pub fn run(&mut self, now: Now, before: Role, block: u32, facts: &Facts) {
        for &(index, layer, masking) in &facts.masking {
            let instructions = now.instructions + u64::from(index);
            let at = Now { instructions, time_ps: self.time_after(now, index), ..now };
            self.states
                .resize_with(self.states.len().max(now.context as usize + 1), State::default);
            let state = &mut self.states[now.context as usize];
            let was_masked = state.masked_by.is_some();
            let masking = resolve(masking, [before].iter().filter(|_| index == 0));
            self.unknown_writes += u64::from(state.layers[layer].apply(masking, instructions));
            let is_masked = state.layers.iter().any(|layer| layer.is_set);
            if is_masked && !was_masked {
                (state.masked_by, state.since) = (Some(block), Some(at));
            } else if was_masked && !is_masked {
                self.close(now.context, at.instructions);
                self.states[now.context as usize].masked_by = None;
            }
        }
    }

    /// Sleep does not count, as an interrupt ends it even when masked.
    fn close(&mut self, context: u32, instructions: u64) {
        if let Some(State { masked_by: Some(block), since, .. }) =
            self.states.get_mut(context as usize)
            && let Some(since) = since.take().filter(|mask| self.window_ps.contains(&mask.time_ps))
        {
            let length_ps =
                instructions.saturating_sub(since.instructions).saturating_mul(self.instruction_ps);
            let span_ps = since.time_ps..since.time_ps.saturating_add(length_ps);
            self.spans.entry((context, *block)).or_default().add(span_ps);
        }
    }

    pub fn pause(&mut self, now: Now) {
        self.latest.insert(now.cpu, now);
    }

    /// A task takes its mask with it.
    pub fn switch(&mut self, now: Now, before: u32) {
        self.close(before, now.instructions);
        if let Some(state) = self.states.get_mut(now.context as usize) {
            state.since = state.masked_by.map(|_| now);
        }
    }

    /// A handler's return restores the mask.
    pub fn end(&mut self, now: Now) {
        self.close(now.context, now.instructions);
        self.states
            .get_mut(now.context as usize)
            .into_iter()
            .for_each(|state| *state = State::default());
    }

    pub fn finish(&mut self) {
        let open = (0..)
            .zip(&self.states)
            .filter_map(|(context, state)| Some((context, state.since?.cpu)));
        for (context, cpu) in Vec::from_iter(open) {
            self.close(context, self.latest.get(&cpu).map_or(0, |now| now.instructions));
        }
    }
}
