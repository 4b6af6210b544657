//! Makes the fragments that a thread will probably need next, so that it need not ask for each.
//!
//! A file's [trail](crate::space::trail) says best which those are. Code that has none is guessed at from the
//! ways out of the fragment that was asked for.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Arrival, Translator};
use crate::modules::Region;
use crate::space::trail::{Hint, Start};
use crate::translate::{Tier, is_call};

/// Unless both sides spin, a visit to the gate costs about as much as making so many fragments.
const GUESSES: usize = 8;
/// How far along a trail to go while the thread waits, at least and at most.
const STRIDES: [u32; 2] = [8, 256];
/// While it runs, a trail is followed until so many fragments in a row are unused.
const LEAD: u32 = 1024;

/// A place on the trail of a region's file.
struct Cursor {
    region: Arc<Region>,
    /// In the file's own terms.
    address: u64,
    /// So many more steps may be taken before it is asked whether they are of use.
    credit: u32,
    /// The first fragment of the steps that were last allowed.
    first: u32,
}

#[derive(Default)]
pub struct Foresight {
    /// The one that was last asked about is last.
    cursors: Vec<Cursor>,
    pub hint: Hint,
    /// Where a thread may go after the fragments of the present request.
    likely: VecDeque<Start>,
    /// By module, the last stride along its trail, and the fragments that it made.
    strides: HashMap<u32, (u32, Range<u32>)>,
}

impl Translator {
    /// The cold fragment `id` has just been made for a thread that waits.
    pub(super) fn foresee(&mut self, id: u32, others_epoch: u32) {
        let start = self.cache.steps(id)[0].address;
        let Some(region) = self.code.region(start).cloned() else { return };
        let address = start.wrapping_sub(region.bias);
        if region
            .file
            .as_ref()
            .and_then(|file| file.trail().after(address, &mut Hint::default()))
            .is_some()
        {
            self.foresight.cursors.retain(|cursor| cursor.region.module != region.module);
            let module = region.module;
            self.foresight.cursors.push(Cursor { region, address, credit: LEAD, first: id });
            if !self.is_prompt {
                self.stride(module, others_epoch);
            }
        } else if !self.is_prompt {
            self.foresight.likely.clear();
            self.note_ways_out(id);
            let mut guesses = GUESSES;
            while guesses > 0
                && let Some(start) = self.foresight.likely.pop_front()
            {
                if let Some(id) = self.try_guess(start, others_epoch) {
                    self.note_ways_out(id);
                    guesses -= 1;
                }
            }
        }
    }

    /// Follows a trail further than the last time if most of that was of use, and otherwise less far. A server that
    /// has been running for long does not go the way that a new process does.
    fn stride(&mut self, module: u32, others_epoch: u32) {
        let [least, most] = STRIDES;
        let steps = self.foresight.strides.get(&module).map_or(least, |(steps, made)| {
            let unused = made.clone().filter(|&id| self.cache.is_unused(id)).count();
            if 2 * unused <= made.len() { 2 * steps } else { steps / 2 }.clamp(least, most)
        });
        let first = self.cache.fragments.len() as u32;
        let _ = (0..steps).all(|_| self.follow_trail(others_epoch));
        self.foresight.strides.insert(module, (steps, first..self.cache.fragments.len() as u32));
    }

    /// Of the fragment that was made last.
    fn note_ways_out(&mut self, id: u32) {
        let (likely, steps) = (&mut self.foresight.likely, self.cache.steps(id));
        let start = |address, is_computed| Start { address, is_computed, branches: 0 };
        // A cold fragment ends at its first call, which will nearly always return. A copy has no plan.
        if let Some(last) = self.plan.instructions.last().map(|last| &last.instruction)
            && is_call(last)
            && steps.last().is_some_and(|step| step.address == last.ip())
        {
            likely.push_front(start(last.next_ip(), true));
        }
        likely.extend(self.cache.targets(id).map(|address| start(address, false)));
    }

    pub fn has_trail(&self) -> bool {
        !self.foresight.cursors.is_empty()
    }

    /// Takes one step, and gives whether there may be more. No thread is in an earlier epoch than `others_epoch`.
    pub fn follow_trail(&mut self, others_epoch: u32) -> bool {
        let Some(cursor) = self.foresight.cursors.last_mut() else { return false };
        let made = self.cache.fragments.len() as u32;
        if cursor.credit == 0 && (cursor.first..made).any(|id| !self.cache.is_unused(id)) {
            (cursor.credit, cursor.first) = (LEAD, made);
        }
        let Cursor { region, address, credit, .. } = cursor;
        let next = region
            .file
            .as_ref()
            .filter(|_| *credit > 0)
            .and_then(|file| file.trail().after(*address, &mut self.foresight.hint));
        let Some(next) = next else {
            self.foresight.cursors.pop();
            return self.has_trail();
        };
        (*address, *credit) = (next.address, *credit - 1);
        let start = Start { address: next.address.wrapping_add(region.bias), ..next };
        if self.code.region(start.address).is_some_and(|there| there.module == region.module) {
            self.try_guess(start, others_epoch);
        }
        true
    }

    /// Gives the fragment, if it has made one.
    fn try_guess(
        &mut self,
        Start { address, is_computed, .. }: Start,
        others_epoch: u32,
    ) -> Option<u32> {
        // What follows in changeable memory may not be code yet.
        self.code.region(address).filter(|region| !region.changeable && !self.cache.is_full())?;
        if self.cache.find(address, false).is_some() {
            is_computed.then(|| self.cache.ensure_landing(address));
            return None;
        }
        self.code.look_again();
        self.translate(
            address,
            Tier::Cold,
            Arrival { computed: is_computed, single: false, is_guess: true, others_epoch },
        )
        .ok()
    }

    /// Tells each file which way the process went through it.
    pub fn leave_trails(&self) {
        let (made, bytes) = (self.cache.fragments.len(), self.cache.size());
        log::debug!("{made} fragments in {bytes} bytes, of which {} were copied", self.reused);
        let mut by_module = HashMap::<u32, (_, Vec<Start>)>::default();
        for start in self.cache.starts_run() {
            let Some(region) = self.code.region(start.address) else { continue };
            let Some(file) = &region.file else { continue };
            let start = Start { address: start.address.wrapping_sub(region.bias), ..start };
            by_module.entry(region.module).or_insert((file, Vec::new())).1.push(start);
        }
        by_module.values().for_each(|(file, starts)| file.trail_mut().learn(starts));
    }
}
