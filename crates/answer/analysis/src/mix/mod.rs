//! The instruction mix: which sorts of instruction ran, and which held the time.

mod estimate;
mod frequency;

use std::collections::BTreeMap;
use std::rc::Rc;

pub use crate::listing::Listing;
use coreglass_isa::Instruction;
use coreglass_model::event::{Counted, ModuleKind, Source};
use coreglass_model::order::Order;
use coreglass_model::units::{counted, percent};
pub use estimate::{Hit, Measure};

use crate::Selection;
use crate::catalog::Address;
use crate::hot_code::{Reach, Routine, Spot};
use crate::samples::{SampleKey, Tally};
use crate::selection::describe_sources;

/// How to group instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// By the part of the CPU that they exercise.
    Class,
    /// By how much data they work on at once.
    Width,
    /// By the CPU feature that they need.
    Extension,
    /// By what they do.
    Category,
    /// By name.
    Mnemonic,
}

impl Grouping {
    /// The group that an instruction belongs to.
    pub fn of(self, instruction: &Instruction) -> &'static str {
        match self {
            Self::Class => instruction.class.name(),
            Self::Width => instruction.width.name(),
            Self::Extension => instruction.extension,
            Self::Category => instruction.category.name(),
            Self::Mnemonic => instruction.mnemonic,
        }
    }
}

/// One group's part of the whole, each from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shares {
    /// Of the instructions that could be decoded; `None` for the groups of those that could not.
    pub instructions: Option<f64>,
    /// Of all sampled time.
    pub time: f64,
}

pub(crate) struct Mix {
    pub groups: BTreeMap<&'static str, Shares>,
    pub method: String,
}

pub(crate) fn counts_instructions(source: &Source) -> bool {
    matches!(source.counted(), Counted::Instructions | Counted::Operations)
}

/// Samples sorted into the listings that they fell in, and the weight of the rest by cause.
#[derive(Default)]
struct Placed {
    listings: BTreeMap<Address, (Rc<Listing>, Vec<Hit>)>,
    undecoded: BTreeMap<&'static str, f64>,
    /// The average weight of a sample.
    unit: f64,
}

impl Selection<'_> {
    pub(crate) fn mix(&self, grouping: Grouping) -> Mix {
        let mut groups: BTreeMap<&str, Shares> = BTreeMap::new();
        let timed = self.place(&self.samples);
        let mut ambiguous = 0.0;
        for (listing, hits) in timed.listings.values() {
            ambiguous += listing.blame_time(hits, |instruction, weight| {
                let shares = groups.entry(grouping.of(instruction)).or_default();
                shares.time += weight * timed.unit / self.total.weight;
                shares.instructions.get_or_insert(0.0);
            });
        }
        for (&name, weight) in &timed.undecoded {
            groups.insert(name, Shares { instructions: None, time: weight / self.total.weight });
        }

        // Instruction samples carry no stacks, so a function filter cannot be applied to them.
        let counters: Vec<_> = self
            .catalog
            .sources
            .values()
            .filter(|s| counts_instructions(s) && self.functions.is_none())
            .collect();
        let counted_samples =
            self.samples_where(|id| counters.iter().any(|source| source.id == id));
        let by_counter =
            Some(self.place(&counted_samples)).filter(|placed| !placed.listings.is_empty());
        let measure = if by_counter.is_some() { Measure::Instructions } else { Measure::Time };
        let mut total = 0.0;
        for (listing, hits) in by_counter.as_ref().unwrap_or(&timed).listings.values() {
            listing.count_executions(hits, measure, |instruction, executions| {
                *groups
                    .entry(grouping.of(instruction))
                    .or_default()
                    .instructions
                    .get_or_insert(0.0) += executions;
                total += executions;
            });
        }
        groups
            .values_mut()
            .filter_map(|shares| shares.instructions.as_mut())
            .for_each(|share| *share /= total);

        let count_method = match measure {
            Measure::Time => {
                "from the samples of each basic block and its neighbours, with stalls discounted"
                    .into()
            }
            Measure::Instructions => format!(
                "from {} of {}, {}",
                counted(counted_samples.iter().map(|(_, tally)| tally.count).sum(), "sample"),
                describe_sources(&counters),
                if mostly_exact(&counted_samples) {
                    "each counted where it fell"
                } else {
                    "each spread over its basic block"
                }
            ),
        };
        let time_method = if mostly_exact(&self.samples) {
            "blamed on the instruction that the hardware named".into()
        } else {
            let shared = percent(ambiguous * timed.unit / self.total.weight.max(1.0));
            format!(
                "blamed on the instruction before the sampled one ({shared} fell on branch targets, and is shared among the ways there)"
            )
        };
        Mix {
            groups,
            method: format!("two estimates. Instructions: {count_method}. Time: {time_method}"),
        }
    }

    /// The functions with most samples, the first first.
    pub fn hot_code(&self, reach: Reach) -> Vec<Routine> {
        let Placed { listings, unit, .. } = self.place(&self.samples);
        let is_covered = |(start, (listing, _)): &(Address, (Rc<Listing>, _))| {
            let at = |instruction: &Instruction| Address { offset: instruction.address, ..*start };
            listing.instructions.iter().any(|instruction| reach.covers(self, at(instruction)))
        };
        let mut listings = Vec::from_iter(listings.into_iter().filter(is_covered));
        let samples = |hits: &[Hit]| hits.iter().map(|hit| hit.samples).sum::<f64>();
        listings.order_by(|(_, (_, a)), (_, (_, b))| samples(b).total_cmp(&samples(a)));
        let routine = |(start, (listing, hits)): (Address, (Rc<Listing>, Vec<Hit>))| {
            let code = self.catalog.code(start)?;
            let spot = |(&instruction, parts): (&Instruction, Vec<(Hit, f64)>)| Spot {
                share: parts.iter().fold(0.0, |sum, (_, time)| sum + time) * unit
                    / self.total.weight,
                blamed: Vec::from_iter(parts.iter().map(|(hit, time)| {
                    (
                        listing.instructions[hit.index].address,
                        hit.exact,
                        (time / hit.samples) as f32,
                    )
                })),
                ..Spot::new(listing.arch, &code.bytes, code.start, instruction)
            };
            let timed = listing.instructions.iter().zip(listing.time_by_instruction(&hits));
            Some(Routine { module: start.module, spots: timed.map(spot).collect() })
        };
        listings.into_iter().filter_map(routine).take(reach.routines()).collect()
    }

    fn place(&self, samples: &[(SampleKey, Tally)]) -> Placed {
        let mut weights: BTreeMap<(Address, bool), f64> = BTreeMap::new();
        for (key, tally) in samples {
            *weights.entry((key.leaf, key.exact)).or_default() += tally.weight;
        }
        let count: f64 = samples.iter().map(|(_, tally)| tally.count as f64).sum();
        let unit = (weights.values().sum::<f64>() / count).max(f64::MIN_POSITIVE);
        let mut placed = Placed { unit, ..Placed::default() };
        for ((address, exact), weight) in weights {
            if let Some((start, listing, index)) = self.frames.listings.find(address) {
                let (_, hits) = placed.listings.entry(start).or_insert((listing, Vec::new()));
                hits.push(Hit { index, samples: weight / unit, exact });
                continue;
            }
            let cause = match self.catalog.modules.get(&address.module) {
                Some(module) if module.kind() == ModuleKind::Kernel => "[kernel]",
                _ if self.catalog.code(address).is_some() => "[undecodable]",
                _ => "[code not available]",
            };
            *placed.undecoded.entry(cause).or_default() += weight;
        }
        placed
    }
}

fn mostly_exact(samples: &[(SampleKey, Tally)]) -> bool {
    let count = |exact| {
        samples
            .iter()
            .filter(|(key, _)| key.exact == exact)
            .map(|(_, tally)| tally.count)
            .sum::<u64>()
    };
    count(true) > count(false)
}
