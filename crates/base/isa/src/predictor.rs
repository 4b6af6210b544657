//! A model of a branch predictor, of the kind and size that Cachegrind has, so that the figures compare.
//!
//! A real CPU does better on long patterns. A branch that this gets wrong often is one that depends on data.

const HISTORY_BITS: u32 = 7;
const ADDRESS_BITS: u32 = 7;
const TARGETS: usize = 512;
/// The next value of a counter, by its value and then by the way that the branch went.
const NEXT: [u8; 8] = [0, 1, 0, 2, 1, 3, 2, 3];

/// One thread's predictor. Returns are taken to be predicted always.
#[derive(Clone)]
pub struct Predictor {
    /// Counters of two bits, by the latest outcomes and the low bits of the branch's address.
    counters: Box<[u8; 1 << (HISTORY_BITS + ADDRESS_BITS)]>,
    history: usize,
    /// Where the computed branch with these low bits last went.
    targets: Box<[u64; TARGETS]>,
}

impl Default for Predictor {
    fn default() -> Self {
        Self { counters: Box::new([0; _]), history: 0, targets: Box::new([0; _]) }
    }
}

impl Predictor {
    /// Takes a run of the conditional branch at `address`, and gives whether it was mispredicted.
    #[inline(always)]
    pub fn branch(&mut self, address: u64, taken: bool) -> bool {
        let index = self.history << ADDRESS_BITS | (address as usize % (1 << ADDRESS_BITS));
        let counter = &mut self.counters[index % (1 << (HISTORY_BITS + ADDRESS_BITS))];
        let before =
            std::mem::replace(counter, NEXT[(usize::from(*counter) * 2 + usize::from(taken)) % 8]);
        self.history = self.history << 1 | usize::from(taken);
        (before >= 2) != taken
    }

    /// The same for a computed jump or call.
    #[inline(always)]
    pub fn computed(&mut self, address: u64, target: u64) -> bool {
        std::mem::replace(&mut self.targets[address as usize % TARGETS], target) != target
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_learnt_whole_only_if_its_rounds_fit_the_history() {
        for (rounds, wrong_each_time) in [(3, 0), (8, 0), (9, 1), (100, 1)] {
            let mut predictor = Predictor::default();
            let mut run =
                || (1..=rounds).filter(|&round| predictor.branch(0x1234, round < rounds)).count();
            let wrong = Vec::from_iter(std::iter::repeat_with(&mut run).take(10));
            assert_eq!(wrong[5..], [wrong_each_time; 5], "{rounds}");
        }
    }
}
