//! Makes fragments' ways out lead to one another, and back to the gate when one is retired.

use std::num::NonZeroU32;
use std::ops::Range;

use super::{Cache, Link, Place};
use crate::arena::Arena;
use crate::space::PAGE;
use crate::space::code::pages_of;
use crate::translate::{Step, Tier};

impl Cache {
    /// Retires every fragment that has an instruction in `range`.
    pub fn retire(&mut self, range: Range<u64>) {
        let (indexed, by_page) = &mut self.by_page;
        for (id, fragment) in (*indexed as u32..).zip(&self.fragments[*indexed..]) {
            for page in pages_of(fragment.steps(&self.steps)) {
                let ids = by_page.entry(page).or_default();
                ids.extend(Some(id).filter(|id| ids.last() != Some(id)));
            }
        }
        *indexed = self.fragments.len();
        let overlaps = |step: &Step| step.address < range.end && range.start < step.end();
        let mut retired = Vec::new();
        for (_, ids) in by_page.range_mut(range.start / PAGE..range.end.div_ceil(PAGE)) {
            ids.retain(|&id| {
                let fragment = &mut self.fragments[id as usize];
                if fragment.live && fragment.steps(&self.steps).iter().any(overlaps) {
                    fragment.live = false;
                    retired.push(id);
                }
                fragment.live
            });
        }
        retired.into_iter().for_each(|id| self.unlink(id));
    }

    pub(super) fn unlink(&mut self, id: u32) {
        let fragment = &mut self.fragments[id as usize];
        fragment.live = false;
        let start = fragment.steps(&self.steps)[0].address;
        self.links[fragment.links()].iter().for_each(|link| link.lead(&self.arena, None));
        if fragment.tier == Tier::Single {
            self.singles.remove(&start);
        } else {
            self.lead(start, None).fragment = None;
            self.landings.remove(start);
        }
    }

    /// Makes the links to an original address lead to an entry, or else to the gate.
    pub(super) fn lead(&mut self, address: u64, entry: Option<NonZeroU32>) -> &mut Place {
        let place = self.places.entry(address).or_default();
        place.entry = entry;
        // The list is made anew, without the links of fragments that have been retired.
        let mut next = place.link.take();
        while let Some(index) = next {
            let link = &mut self.links[index.get() as usize];
            next = link.earlier;
            if self.fragments[link.fragment as usize].live {
                link.earlier = place.link.replace(index);
                link.lead(&self.arena, entry);
            }
        }
        place
    }
}

impl Link {
    /// Makes it lead to an entry, or else to the gate.
    pub(super) fn lead(&self, arena: &Arena, entry: Option<NonZeroU32>) {
        arena.redirect(self.at as usize, entry.map_or(self.at + 4, u32::from) as usize);
    }
}
