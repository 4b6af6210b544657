//! Finds hot fragments that follow the wrong path.
//!
//! A path is chosen from its first runs, which are often unlike the rest: a file's header, or a table that is
//! still empty. Logs and counters tell at no cost how hot fragments are left, so one that is mostly left early
//! is retired, and made again the other way.

use foldhash::HashMap;

use crate::translate::{Passed, Step, StepKind};

/// One in so many of a thread's ways out is looked at.
pub const SPARSENESS: usize = 256;
/// So many of those say how a fragment is left.
const TELLING_RUNS: u64 = 4096;
/// A program whose phases differ would otherwise have its fragments made again for ever.
const MOST_RETRIES: u8 = 8;

/// How often fragments were left in each way, of the few times that were looked at.
pub type Sample = HashMap<(u32, Passed), u64>;

pub fn count(ways: impl Iterator<Item = (u32, Passed)>) -> Sample {
    let mut sample = Sample::default();
    ways.for_each(|way| *sample.entry(way).or_default() += 1);
    sample
}

#[derive(Default)]
pub struct Tuning {
    /// By fragment: its runs since it was last judged, and those that ended with each number of steps by turning off.
    runs: HashMap<u32, (u64, Vec<u64>)>,
    /// Whether a branch is mostly taken, by the start of its fragment and its own address.
    pub biases: HashMap<(u64, u64), bool>,
    /// By start.
    retries: HashMap<u64, u8>,
}

impl Tuning {
    /// The hot fragment `id` has been left so many `times` after it had `passed` some of its `steps`. Gives
    /// whether it should be made again.
    pub fn note(&mut self, id: u32, steps: &[Step], passed: Passed, times: u64) -> bool {
        let (runs, turns) = self.runs.entry(id).or_insert_with(|| (0, vec![0; steps.len()]));
        let last = usize::from(passed.steps) - 1;
        *runs += times;
        if (passed.turned && steps[last].has_packet())
            || (steps[last].kind == StepKind::Computed && last + 1 < steps.len())
        {
            turns[last] += times;
        }
        if *runs < TELLING_RUNS {
            return false;
        }
        let Some((runs, turns)) = self.runs.remove(&id) else { return false };
        // A loop that is unrolled has each branch several times.
        let (mut left, mut by_branch) = (runs, HashMap::<u64, [u64; 2]>::default());
        for (step, &turned) in steps.iter().zip(&turns).filter(|(step, _)| step.has_packet()) {
            let [reached, all_turned] = by_branch.entry(step.address).or_default();
            (*reached, *all_turned, left) = (*reached + left, *all_turned + turned, left - turned);
        }
        let is_wrong =
            |&[reached, turned]: &[u64; 2]| 3 * turned > 2 * reached && 4 * turned > runs;
        let Some(wrong) =
            steps.iter().find(|step| by_branch.get(&step.address).is_some_and(is_wrong))
        else {
            return false;
        };
        if let StepKind::Branch { taken } = wrong.kind {
            self.biases.insert((steps[0].address, wrong.address), !taken);
        }
        let retries = self.retries.entry(steps[0].address).or_default();
        *retries = retries.saturating_add(1);
        *retries <= MOST_RETRIES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_is_turned_round_only_if_all_its_copies_together_mostly_leave_the_path() {
        let step = |address, taken| Step { address, length: 2, kind: StepKind::Branch { taken } };
        let steps = [step(10, false), step(12, true), step(10, false), step(12, true)];
        for (first, second, is_wrong) in [(3000, 0, false), (3600, 300, true), (100, 3900, false)] {
            let mut tuning = Tuning::default();
            let ways =
                [(1, true, first), (3, true, second), (4, false, TELLING_RUNS - first - second)];
            let verdicts = ways.map(|(count, turned, times)| {
                tuning.note(1, &steps, Passed { steps: count, turned }, times)
            });
            assert_eq!(verdicts, [false, false, is_wrong]);
            assert_eq!(tuning.biases.get(&(10, 10)), is_wrong.then_some(&true));
        }
    }
}
