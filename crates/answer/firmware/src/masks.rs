//! How long software kept interrupts masked, followed from the instructions that set the mask.

use std::ops::Range;

use coreglass_isa::system::Masking;
use coreglass_model::flow::Exit;
use foldhash::HashMap;

use super::blocks::{Blocks, NONE};
use super::lengths::Lengths;
use super::watcher::Now;

/// A reading of the mask is saved for later if the mask is set within so many instructions.
const SAVING_INSTRUCTIONS: u64 = 16;
const MAX_SAVED: usize = 64;

#[derive(Default)]
struct State {
    /// The block that masked them, and the one that had just called its function, if any had.
    masked_by: Option<[u32; 2]>,
    /// Since when, if the context has a CPU.
    since: Option<Now>,
    layers: [Layer; 2],
    /// The last block that had to do with the mask, and those just before it, the latest first.
    trail: [u32; 4],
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
        let was_just_read =
            self.read_at.is_some_and(|read| instructions.wrapping_sub(read) <= SAVING_INSTRUCTIONS);
        // Code that saves a clear mask and then writes it is entering a critical section.
        let enters = matches!(masking, Masking::Write(_)) && was_just_read && !self.is_set;
        let masking = if enters { Masking::SaveAndSet } else { masking };
        self.read_at.take_if(|_| masking != Masking::Save);
        match masking {
            Masking::Save => self.read_at = Some(instructions),
            Masking::Set(false) => {
                self.is_set = false;
                self.saved.clear();
            }
            Masking::Set(true) | Masking::SaveAndSet => {
                let saves = masking == Masking::SaveAndSet || was_just_read;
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
    /// By context, and by the block that masked them with its caller.
    pub spans: HashMap<(u32, [u32; 2]), Lengths>,
    pub unknown_writes: u64,
}

impl Masks {
    pub fn new(window_ps: Range<u64>, instruction_ps: u64) -> Self {
        Self { window_ps, instruction_ps, ..Self::default() }
    }

    pub fn time_after(&self, now: Now, instructions: u32) -> u64 {
        now.time_ps.saturating_add(self.instruction_ps.saturating_mul(instructions.into()))
    }

    /// A context runs `block` after `before`.
    pub fn run(&mut self, blocks: &Blocks, now: Now, before: u32, block: u32) {
        self.states.resize_with(self.states.len().max(now.context as usize + 1), State::default);
        let trail = match self.states[now.context as usize].trail {
            [latest, second, third, _] if latest == before => [block, before, second, third],
            _ => [block, before, NONE, NONE],
        };
        for &mask_use in &blocks.get(block).masking {
            let instructions = now.instructions + u64::from(mask_use.index);
            let at = Now { instructions, time_ps: self.time_after(now, mask_use.index), ..now };
            let state = &mut self.states[now.context as usize];
            let was_masked = state.masked_by.is_some();
            let masking =
                mask_use.masking(trail[1..].iter().map(|&earlier| &blocks.get(earlier).leaves));
            state.trail = trail;
            self.unknown_writes +=
                u64::from(state.layers[mask_use.layer].apply(masking, instructions));
            let is_masked = state.layers.iter().any(|layer| layer.is_set);
            if is_masked && !was_masked {
                let function = blocks.get(block).function;
                let outside =
                    trail.into_iter().find(|&earlier| blocks.get(earlier).function != function);
                let caller =
                    outside.filter(|&earlier| blocks.get(earlier).block.exit == Exit::Call);
                (state.masked_by, state.since) = (Some([block, caller.unwrap_or(NONE)]), Some(at));
            } else if was_masked && !is_masked {
                self.close(now.context, at.instructions);
                self.states[now.context as usize].masked_by = None;
            }
        }
    }

    /// Sleep does not count, as an interrupt ends it even when masked.
    pub fn close(&mut self, context: u32, instructions: u64) {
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

    /// A task takes its mask with it, unless the one `before` it has cleared that and `is_direct`ly followed by it.
    pub fn switch(&mut self, now: Now, before: u32, is_direct: bool) {
        self.close(before, now.instructions);
        let has_cleared = |state: &State| state.masked_by.is_none() && state.trail[0] != NONE;
        if is_direct && self.states.get(before as usize).is_some_and(has_cleared) {
            self.end(now);
        }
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
