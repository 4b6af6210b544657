//! Sampled stacks with whole numbers, as flame graph tools take them.

use std::collections::BTreeMap;

use coreglass_model::table::FoldedStack;

use crate::Selection;

/// With a smaller sum, one count would be more than a hundredth of the whole.
const LEAST_SUM: f64 = 100.0;
/// What sums of floats may be off by.
const ROUNDING: f64 = 1e-6;

impl<'a> Selection<'a> {
    /// Each distinct stack under its thread's name, in alphabetical order.
    ///
    /// A count is the stack's weight in samples of the mean weight. What rounding leaves over goes on
    /// to the next stack, so that every subtree is right to within one.
    pub fn folded(&self) -> Vec<FoldedStack<'a>> {
        let mut counts: BTreeMap<Vec<&str>, f64> = BTreeMap::new();
        let samples = (self.total.count as f64).max(1.0);
        self.for_each_stack(|key, frames, tally| {
            let names = frames.iter().rev().map(|frame| frame.name);
            let stack = [self.catalog.thread_name(key.thread)].into_iter().chain(names).collect();
            *counts.entry(stack).or_default() += tally.weight / self.total.weight * samples;
        });
        let is_whole = counts.values().all(|count| (count - count.round()).abs() < ROUNDING);
        let scale = if is_whole || samples >= LEAST_SUM { 1.0 } else { LEAST_SUM };
        let mut sum = 0.0f64;
        let rounded = counts.into_iter().map(|(frames, count)| {
            let before = sum.round();
            sum += count * scale;
            FoldedStack { frames, count: (sum.round() - before) as u64 }
        });
        rounded.filter(|stack| stack.count > 0).collect()
    }
}
