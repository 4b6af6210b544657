//! What fragments have counted says which have run, which way their branches go, and which are to be made again.

use super::{Cache, Fragment};
use crate::space::trail::Start;
use crate::space::tuning::Sample;
use crate::translate::{Counted, Passed, Step, Tier};

/// So many runs of a branch say which way it usually goes.
const TELLING_RUNS: i64 = 64;

impl Cache {
    /// Whether a fragment is known not to have run yet. A system call can be entered after its count.
    pub fn is_unused(&self, id: u32) -> bool {
        let fragment = &self.fragments[id as usize];
        let is_cold = fragment.tier == Tier::Cold && fragment.around_call == [0; 2];
        is_cold && fragment.heat().is_some_and(|words| self.heat.runs(words) == 0)
    }

    /// Where the cold fragments that have run start, in the order in which they were made.
    pub fn starts_run(&self) -> impl Iterator<Item = Start> {
        let cold = self.fragments.iter().filter(|fragment| fragment.tier == Tier::Cold);
        cold.filter_map(|fragment| {
            let words = fragment.heat().filter(|&words| self.heat.runs(words) > 0)?;
            let steps = fragment.steps(&self.steps);
            Some(Start {
                address: steps[0].address,
                is_computed: fragment.is_computed,
                branches: self.heat.branches_reached(words, steps),
            })
        })
    }

    /// Goes by the cold fragments that start nearest to the branch on the path.
    pub fn is_mostly_taken(&self, path: &[Step], address: u64) -> Option<bool> {
        if let Some(&taken) =
            self.tuning.biases.get(&(path.first().map_or(address, |first| first.address), address))
        {
            return Some(taken);
        }
        let mut ways = [0, 0];
        for start in [address].into_iter().chain(path.iter().rev().map(|step| step.address)) {
            let Some(cold) = self.places.get(&start).and_then(|place| place.cold) else { continue };
            let cold = &self.fragments[cold.get() as usize];
            let more = self.heat.ways(cold.heat()?, cold.steps(&self.steps), address);
            ways = [ways[0] + more[0], ways[1] + more[1]];
            if ways[0] + ways[1] >= TELLING_RUNS {
                break;
            }
        }
        (ways != [0, 0]).then_some(ways[1] > ways[0])
    }

    /// Goes by the warm fragment that has the most of the path.
    pub fn usual_target(&self, path: &[Step]) -> Option<u64> {
        (0..path.len()).find_map(|first| {
            let warm = &self.fragments[*self.warm.get(&path[first].address)? as usize];
            let is_same = warm
                .steps(&self.steps)
                .iter()
                .map(|step| step.address)
                .eq(path[first..].iter().map(|step| step.address));
            self.heat.usual_target(warm.heat().filter(|_| is_same)?)
        })
    }

    /// Retires a fragment that has run so often that it is to have the next tier. Gives that, and whether it had a landing.
    pub fn retire_if_hot(&mut self, id: u32) -> Option<(Tier, bool)> {
        let fragment = &self.fragments[id as usize];
        fragment.heat().filter(|&words| self.heat.is_hot(words))?;
        let had_landing = fragment.is_computed;
        let tier = if fragment.tier == Tier::Cold { Tier::Warm } else { Tier::Hot };
        self.unlink(id);
        Some((tier, had_landing))
    }

    /// The way out that a counter or a stored token stands for.
    pub fn way_out(&self, number: usize) -> Option<(u32, Passed)> {
        let &(id, Counted::Path(passed)) = self.counters.get(number)? else { return None };
        Some((id, passed))
    }

    pub fn tune(&mut self, sample: Sample) {
        for ((id, passed), times) in sample {
            if let Some(hot @ Fragment { tier: Tier::Hot, live: true, .. }) =
                self.fragments.get(id as usize)
                && let steps = hot.steps(&self.steps)
                && (1..=steps.len()).contains(&passed.steps.into())
                && self.tuning.note(id, steps, passed, times)
            {
                self.unlink(id);
            }
        }
    }
}
