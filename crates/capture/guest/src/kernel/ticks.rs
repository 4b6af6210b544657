//! Follows a kernel's count of ticks, which tells how long it has slept and what it has put off.

use coreglass_model::steps::Step;

use super::layout::Field;
use super::memory::{Memory, Store};

/// The last values of the two [counts](super::layout::Layout::ticks).
#[derive(Default)]
pub struct Ticks([u64; 2]);

impl Ticks {
    pub fn store(&mut self, memory: &Memory, store: Store, steps: &mut Vec<Step>) {
        for (index, field) in memory.layout.ticks.into_iter().enumerate() {
            // A count of 64 bits may be stored in halves, and its low half says enough.
            let Some(field) = field.map(|field| Field { size: field.size.min(4), ..field }) else {
                continue;
            };
            let is_stored = store.owners(Some(field)).any(|owner| owner == 0);
            let Some(new) = is_stored.then(|| memory.read(0, field)).flatten() else { continue };
            let range = 1 << (8 * field.size);
            let more = new.wrapping_sub(std::mem::replace(&mut self.0[index], new)) % range;
            if (1..range / 2).contains(&more) {
                steps.push(Step::Ticks(if index == 0 { more as u32 } else { 0 }));
            }
        }
    }
}
