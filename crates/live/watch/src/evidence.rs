//! The samples that fell in one file or one copy of generated code, and what ran according to them.
//!
//! Only the code near samples is decoded, so no symbols are needed to say where a function starts.

use std::rc::Rc;

use coreglass_analysis::mix::{Hit, Listing, Measure};
use coreglass_isa::{Instruction, decode, decode_all};
use coreglass_model::event::Arch;
use coreglass_model::order::Order;
use foldhash::HashMap;

use crate::code::{Code, CodeFile, Snapshot};

/// How many bytes on each side of a sample are decoded.
const MARGIN: u64 = 96;
/// Samples that are nearer than this are estimated together, as branches may join their blocks.
const NEIGHBOURHOOD: u64 = 2048;
/// A bound on one estimate's code, and so on its memory.
const MAX_SPAN: u64 = 32 << 10;
/// Blocks near a sample all get some count. This little means that nothing says they ran.
const NEGLIGIBLE: f64 = 1e-3;
const LONGEST_INSTRUCTION: u64 = 15;

pub enum Origin {
    File(Rc<CodeFile>),
    Memory(Snapshot),
}

/// The samples at one offset.
#[derive(Clone, Copy, Default)]
struct Tally {
    count: u64,
    weight: f64,
    exact: bool,
}

pub struct Evidence {
    pub origin: Origin,
    tallies: HashMap<u64, Tally>,
}

/// How to weigh samples.
#[derive(Clone, Copy)]
pub struct Scale {
    pub measure: Measure,
    /// The average weight of a sample.
    pub unit: f64,
}

impl Evidence {
    pub fn new(origin: Origin) -> Self {
        Self { origin, tallies: HashMap::default() }
    }

    pub fn add(&mut self, offset: u64, weight: u64, exact: bool) {
        let tally = self.tallies.entry(offset).or_default();
        *tally = Tally { count: tally.count + 1, weight: tally.weight + weight as f64, exact };
    }

    pub fn arch(&self) -> Arch {
        match &self.origin {
            Origin::File(file) => file.arch,
            Origin::Memory(_) => Arch::host(),
        }
    }

    /// Passes on instructions, at their offsets, each with a number in proportion to how often it
    /// ran. Gives how many samples are of code that could not be read or decoded.
    pub fn estimate(&self, scale: Scale, mut credit: impl FnMut(&Instruction, f64)) -> u64 {
        let code: &dyn Code = match &self.origin {
            Origin::File(file) if !file.is_unchanged() => {
                return self.tallies.values().map(|tally| tally.count).sum();
            }
            Origin::File(file) => &**file,
            Origin::Memory(snapshot) => snapshot,
        };
        let mut offsets = Vec::from_iter(self.tallies.keys().copied());
        offsets.order();
        let mut undecoded = 0;
        for group in offsets.chunk_by(|a, b| b - a < NEIGHBOURHOOD && a / MAX_SPAN == b / MAX_SPAN)
        {
            let mut instructions = Vec::new();
            for run in group.chunk_by(|a, b| b - a < 2 * MARGIN + LONGEST_INSTRUCTION) {
                decode_around(self.arch(), code, run, &mut instructions);
            }
            let (listing, mut hits) = (Listing::of(self.arch(), instructions), Vec::new());
            for &offset in group {
                let Tally { count, weight, exact } = self.tallies[&offset];
                match listing.index_of(offset) {
                    Some(index) => hits.push(Hit { index, samples: weight / scale.unit, exact }),
                    None => undecoded += count,
                }
            }
            if !hits.is_empty() {
                listing.count_executions(&hits, scale.measure, |instruction, count| {
                    if count > NEGLIGIBLE {
                        credit(instruction, count);
                    }
                });
            }
        }
        undecoded
    }
}

/// Adds the instructions from a little before the first of `sampled` to a little after the last.
fn decode_around(arch: Arch, code: &dyn Code, sampled: &[u64], out: &mut Vec<Instruction>) {
    let (Some(&first), Some(&last)) = (sampled.first(), sampled.last()) else { return };
    let (start, bytes) =
        code.read(first.saturating_sub(MARGIN)..last.saturating_add(MARGIN), first);
    let from = |offset: u64| bytes.get((offset - start) as usize..).unwrap_or_default();
    // A decode from a wrong start soon falls into step, so the first try mostly serves.
    let known = out.len();
    for guess in start..first.min(start + LONGEST_INSTRUCTION) {
        out.extend(
            decode_all(arch, from(guess), guess)
                .take_while(|instruction| instruction.end() <= first),
        );
        if out[known..].last().is_some_and(|instruction| instruction.end() == first) {
            break;
        }
        out.truncate(known);
    }
    // Each sample is sure to be at an instruction's start, whatever lies between them.
    let limits = sampled[1..].iter().copied().chain([u64::MAX]);
    for (mut offset, limit) in sampled.iter().copied().zip(limits) {
        let own = offset;
        while offset < limit
            && let Some(it) = decode(arch, from(offset), offset)
                .filter(|instruction| instruction.end() <= limit || offset == own)
        {
            out.push(it);
            offset = it.end();
        }
    }
}
