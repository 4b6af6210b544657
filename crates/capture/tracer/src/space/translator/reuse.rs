//! Copies cold fragments from one address space to another, across `fork`, `exec` and unrelated processes.
//!
//! The first process to run a file keeps nothing, as most large programs run only once. Later ones keep what
//! they translate, on the file's [trail](crate::space::trail).

use std::sync::atomic::Ordering;

use super::{Arrival, Translator};
use crate::space::code::pages_of;
use crate::space::trail::{Kept, Start};
use crate::translate::sequences::USUAL_SIGNATURE;
use crate::translate::{Mode, Source, Step, Template};

/// The most memory that all kept fragments take. A C compiler's take half of that.
const MOST_BYTES: usize = 128 << 20;

impl Translator {
    /// Makes the cold fragment at `address` from one that was kept, if that is right for this process. Otherwise
    /// it gives the [`Start::branches`] of the one to be translated.
    pub(super) fn reuse(&mut self, address: u64, arrival: Arrival) -> Result<u32, u8> {
        // The fetches of instructions that are simulated go by fragments, and must not depend on earlier runs.
        let region =
            self.code.region(address).filter(|_| !matches!(self.shared.mode, Mode::Memory(_)));
        let (file, bias) =
            region.and_then(|region| Some((region.file.clone()?, region.bias))).ok_or(0)?;
        let trail = file.trail();
        let (branches, kept) = trail.at(address.wrapping_sub(bias), self.foresight.hint);
        let Kept { template, contents } = kept.ok_or(branches)?;
        let (template, mut steps) =
            (trail.templates.get(template), std::mem::take(&mut self.plan.steps));
        steps.clear();
        steps.extend(template.steps(address));
        let id = self.copy(&template, (&steps, contents), arrival);
        self.plan.steps = steps;
        id.ok_or(branches)
    }

    fn copy(
        &mut self,
        template: &Template,
        (steps, contents): (&[Step], [u32; 2]),
        arrival: Arrival,
    ) -> Option<u32> {
        let is_same = self.contents(steps) == Some(contents);
        self.retire_changed();
        let epoch = self.code.latest_epoch(steps);
        if !is_same
            || epoch > arrival.others_epoch
            || self.signature() != USUAL_SIGNATURE
            || steps.iter().any(|step| self.is_barrier(step.address))
        {
            return None;
        }
        let id = self.cache.add_copy(template, steps, epoch)?;
        if arrival.computed {
            self.cache.ensure_landing(steps[0].address);
        }
        self.unnamed.push(id);
        self.reused += 1;
        Some(id)
    }

    /// Keeps the cold fragment that has just been made, which has no script, guard or barrier.
    pub(super) fn keep(&mut self, steps: &[Step], is_computed: bool) -> Option<()> {
        let region = self.code.region(steps[0].address)?;
        let file =
            region.file.as_ref().filter(|file| file.users.load(Ordering::Relaxed) > 1)?.clone();
        let address = steps[0].address.wrapping_sub(region.bias);
        let has_room = self.shared.kept_bytes.load(Ordering::Relaxed) < MOST_BYTES;
        // A client request that this process no longer asks about may matter in another.
        (has_room && self.idle_requests.is_empty()).then_some(())?;
        let (contents, mut trail) = (self.contents(steps)?, file.trail_mut());
        let (template, size) = trail.templates.add(self.cache.last_code(), steps)?;
        self.shared.kept_bytes.fetch_add(size, Ordering::Relaxed);
        trail.keep(Start { address, is_computed, branches: 0 }, Kept { template, contents });
        Some(())
    }

    /// See [`Kept::contents`]. `None` unless the steps lie in at most two pages, neither of which can change.
    fn contents(&mut self, steps: &[Step]) -> Option<[u32; 2]> {
        let first = pages_of(steps).next()?;
        let mut others = pages_of(steps).filter(|&page| page != first);
        let second = others.next().unwrap_or(first);
        others.all(|page| page == second).then_some(())?;
        let content = self.code.content(first)?;
        Some([content, if second == first { content } else { self.code.content(second)? }])
    }
}
