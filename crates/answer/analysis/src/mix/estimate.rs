//! Two estimates from the samples that fell in one listing: where the time went, and what ran.
//!
//! An interrupt is taken once the instruction that holds the pipeline has retired, so the sampled
//! address is the one after it. The time belongs to the predecessor. How often an instruction ran
//! is another matter, which `frequency` estimates.

use std::collections::BTreeMap;

use coreglass_isa::{Category, Flow, Instruction};

use super::Listing;

/// The samples at one instruction of a listing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    /// The instruction's index.
    pub index: usize,
    /// How many, where one of the average weight counts as 1.
    pub samples: f64,
    /// The hardware named this very instruction.
    pub exact: bool,
}

/// What a sample's weight measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// Nanoseconds or cycles.
    Time,
    /// Retired instructions.
    Instructions,
}

/// Whom a part of a sample is blamed on.
enum Culprit {
    Listed(usize),
    /// A call, return or computed jump whose own address is unknown, and where it led.
    Elsewhere(Flow, usize),
}

impl Listing {
    /// Passes on each instruction with the time that it held, and gives how much of that time
    /// could have belonged to more than one.
    pub fn blame_time(&self, hits: &[Hit], mut credit: impl FnMut(&Instruction, f64)) -> f64 {
        self.blame(hits, |culprit, _, weight| match culprit {
            Culprit::Listed(index) => credit(&self.instructions[index], weight),
            Culprit::Elsewhere(flow, _) => coreglass_isa::typical(self.arch, flow)
                .iter()
                .for_each(|typical| credit(typical, weight)),
        })
    }

    /// The time that each instruction held, by the hit that it is from. What belongs to an unknown one stays where it fell.
    pub(super) fn time_by_instruction(&self, hits: &[Hit]) -> Vec<Vec<(Hit, f64)>> {
        let mut times = vec![Vec::new(); self.instructions.len()];
        self.blame(
            hits,
            |(Culprit::Listed(index) | Culprit::Elsewhere(_, index)), &hit, weight| {
                times[index].push((hit, weight));
            },
        );
        times
    }

    /// Passes on each instruction with a number in proportion to how often it ran.
    pub fn count_executions(
        &self,
        hits: &[Hit],
        measure: Measure,
        mut credit: impl FnMut(&Instruction, f64),
    ) {
        let is_counted = |hit: &Hit| hit.exact && measure == Measure::Instructions;
        let (counted, others): (Vec<_>, Vec<_>) = hits.iter().copied().partition(is_counted);
        counted.iter().for_each(|hit| credit(&self.instructions[hit.index], hit.samples));
        self.frequencies(&others, measure, |block, frequency| {
            block.iter().for_each(|instruction| credit(instruction, frequency));
        });
    }

    /// Where several instructions lead to the sampled one, each is blamed by how hot its block is.
    fn blame(&self, hits: &[Hit], mut blame: impl FnMut(Culprit, &Hit, f64)) -> f64 {
        let mut heat: BTreeMap<usize, f64> = BTreeMap::new();
        for hit in hits {
            *heat.entry(self.block(hit.index).start).or_default() += hit.samples;
        }
        let heat_of = |index: usize| {
            let block = self.block(index);
            // Padding after a jump seems to fall through, but never runs.
            let is_padding =
                self.instructions[block.clone()].iter().all(|i| i.category == Category::Nop);
            heat.get(&block.start)
                .map_or(if is_padding { 1e-12 } else { 1e-6 }, |weight| weight / block.len() as f64)
        };
        let mut ambiguous = 0.0;
        for hit in hits {
            let follows_call =
                hit.index > 0 && matches!(self.instructions[hit.index - 1].flow, Flow::Call(_));
            let candidates: Vec<(usize, f64)> =
                self.predecessors(hit.index).map(|index| (index, heat_of(index))).collect();
            let total: f64 = candidates.iter().map(|&(_, heat)| heat).sum();
            if hit.exact || self.instructions[hit.index].repeats {
                blame(Culprit::Listed(hit.index), hit, hit.samples);
            } else if follows_call && total < 1.0 {
                blame(Culprit::Elsewhere(Flow::Return, hit.index), hit, hit.samples);
            } else if total < 1e-9 {
                let flow = if hit.index == 0 { Flow::Call(None) } else { Flow::Jump(None) };
                blame(Culprit::Elsewhere(flow, hit.index), hit, hit.samples);
            } else {
                if candidates.len() + usize::from(follows_call || hit.index == 0) > 1 {
                    ambiguous += hit.samples;
                }
                for (index, heat) in candidates {
                    blame(Culprit::Listed(index), hit, hit.samples * heat / total);
                }
            }
        }
        ambiguous
    }
}

#[cfg(test)]
mod tests {
    use coreglass_model::event::Arch;

    use super::*;

    /// vdivpd; add; add; dec; jne to the start; call; add; ret
    const CODE: &[u8] =
        b"\xc5\xfd\x5e\xc1\x01\xd8\x01\xd8\xff\xc9\x75\xf4\xe8\0\x10\0\0\x01\xd8\xc3";

    fn by_mnemonic(
        estimate: impl FnOnce(&Listing, &mut dyn FnMut(&Instruction, f64)),
    ) -> BTreeMap<&'static str, f64> {
        let mut totals = BTreeMap::new();
        estimate(&Listing::new(Arch::X86_64, CODE, 0x1000), &mut |instruction, weight| {
            *totals.entry(instruction.mnemonic).or_default() += weight;
        });
        totals
    }

    fn hit(index: usize, exact: bool) -> [Hit; 1] {
        [Hit { index, samples: 120.0, exact }]
    }

    #[test]
    fn time_goes_to_the_instruction_that_ran_before() {
        for (index, exact, culprit) in
            [(1, false, "vdivpd"), (1, true, "add"), (0, false, "jne"), (6, false, "ret")]
        {
            let blamed = by_mnemonic(|listing, credit| {
                listing.blame_time(&hit(index, exact), credit);
            });
            assert_eq!(blamed, [(culprit, 120.0)].into());
        }
    }

    #[test]
    fn all_instructions_of_a_block_run_equally_often() {
        let counts = by_mnemonic(|listing, credit| {
            listing.count_executions(&hit(1, false), Measure::Time, credit)
        });
        let once = counts["vdivpd"];
        assert_eq!([counts["dec"], counts["jne"]], [once; 2]);
        assert!((2.0..2.1).contains(&(counts["add"] / once)), "{counts:?}");
    }

    #[test]
    fn a_stall_in_one_block_of_a_loop_is_not_taken_for_more_rounds() {
        // mov (%rax),%rax; test; je to the end; xor; xor; xor; dec; jne to the start; ret
        let code = b"\x48\x8b\0\x85\xc0\x74\x0a\x31\xd2\x31\xd2\x31\xd2\xff\xc9\x75\xef\xc3";
        let samples = [20.0, 5000.0, 10.0, 20.0, 10.0, 10.0, 10.0, 10.0];
        let hits = (0..).zip(samples).map(|(index, samples)| Hit { index, samples, exact: false });
        let mut counts = BTreeMap::new();
        Listing::new(Arch::X86_64, code, 0).count_executions(
            &Vec::from_iter(hits),
            Measure::Time,
            |instruction, count| _ = counts.insert(instruction.mnemonic, count),
        );
        // Spread evenly, the load would seem to run 140 times as often.
        assert!((1.0..2.0).contains(&(counts["mov"] / counts["dec"])), "{counts:?}");
    }

    #[test]
    fn precise_instruction_samples_are_counted_where_they_fall() {
        let counts = by_mnemonic(|listing, credit| {
            listing.count_executions(&hit(3, true), Measure::Instructions, credit)
        });
        assert_eq!(counts, [("dec", 120.0)].into());
    }
}
