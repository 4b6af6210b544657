//! Costs by function and line, from samples, counts and simulations. A replay adds them in `flow::call_costs`.

use std::collections::BTreeMap;

use coreglass_isa::{Flow, Instruction};
use coreglass_model::costs::{Calls, Costs, Counter, Routine, Sheet, Spot};
use coreglass_model::event::{Served, Simulated};
use coreglass_model::flow::{RoundsByPlace, Tallies};
use coreglass_model::stacks::Frame;
use foldhash::{HashMap, HashSet};

use crate::Selection;
use crate::catalog::{Address, Catalog};

/// By thread and [part](coreglass_model::event::Region::part).
pub type Sheets<'a> = BTreeMap<(u32, u32), Sheet<'a>>;

/// Names the places of costs.
pub struct Namer<'a> {
    catalog: &'a Catalog,
    /// Modules' paths by their names.
    paths: HashMap<&'a str, &'a str>,
}

impl<'a> Namer<'a> {
    /// For the frames of this catalog.
    pub fn new(catalog: &'a Catalog) -> Self {
        let modules = BTreeMap::from_iter(&catalog.modules).into_values().rev();
        Self {
            catalog,
            paths: modules.map(|module| (catalog.module_name(module.id), &*module.path)).collect(),
        }
    }

    pub(crate) fn routine(&self, frame: &Frame<'a>) -> Routine<'a> {
        let object = frame.module.map_or("", |name| self.paths.get(name).copied().unwrap_or(name));
        let identity = &self.catalog.functions().get(frame.function).identity;
        // A symbol table's name of a source file has no folder, and no line is in that.
        let file =
            if identity.line > 0 || !frame.line.file.is_empty() { &*identity.file } else { "" };
        Routine { object, file, name: frame.name, line: identity.line }
    }

    /// `frames` are a function and what is inlined in it at one place, innermost first.
    pub(crate) fn place(&self, frames: &[Frame<'a>], address: u64) -> (Routine<'a>, Spot<'a>) {
        let line = frames.first().map(|frame| frame.line).unwrap_or_default();
        let routine = self.routine(frames.last().unwrap_or(&Frame::default()));
        (routine, Spot { file: line.file, line: line.number, address })
    }
}

/// What a `rep` instruction's rounds add to its one run. Valgrind runs it for each, and once more to find
/// that none is left. A comparison may end without that, so the translator counts it among its rounds.
pub(crate) fn further_runs(instruction: &Instruction, rounds: u64, runs: u64) -> u64 {
    let compares =
        ["cmps", "scas"].iter().any(|start| instruction.mnemonic.to_lowercase().starts_with(start));
    rounds.saturating_sub(if compares { runs } else { 0 })
}

impl<'a> Selection<'a> {
    /// The weight of the samples. A call's count is the samples that fell in it.
    pub fn sampled_costs(&self) -> Sheet<'a> {
        let (namer, mut sheet, mut seen) =
            (Namer::new(self.catalog), Sheet::default(), HashSet::default());
        let Ok(()) = self.stacks(|stack| {
            let functions = stack.frames.split_inclusive(|frame| !frame.inlined);
            let places = Vec::from_iter(functions.map(|frames| namer.place(frames, 0)));
            places.iter().take(1).for_each(|&(routine, spot)| {
                sheet.own(routine, spot).add(Counter::Ir, stack.weight)
            });
            seen.clear();
            // A recursion's weight counts once.
            for &[(callee, _), caller] in places.array_windows() {
                if seen.insert((callee.name, caller.0.name)) {
                    sheet.add_calls(
                        caller,
                        callee,
                        Calls {
                            count: stack.samples.unwrap_or(1),
                            inclusive: Costs::from_values(&[stack.weight]),
                        },
                    );
                }
            }
            Ok::<_, std::convert::Infallible>(())
        });
        sheet
    }

    /// Those of counters and of what was `simulated` meanwhile, in caches of so many `levels`. An access that reads
    /// and writes is a write to Callgrind, and a read to Cachegrind.
    pub fn counted_costs(
        &self,
        (tallies, mut rounds): (Tallies, RoundsByPlace),
        simulated: &[Simulated],
        levels: usize,
        modifying_is_writing: bool,
    ) -> Sheet<'a> {
        let (namer, mut sheet) = (Namer::new(self.catalog), Sheet::default());
        let mut add = |(module, offset): (u32, u64), counter, amount| {
            let frames = self.frames.at(Address { module, offset });
            if amount > 0 && (self.functions.is_none() || self.has_stack(&frames)) {
                let (routine, spot) = namer.place(&frames, offset);
                sheet.own(routine, spot).add(counter, amount);
            }
        };
        let mut runs = BTreeMap::<(u32, u64), (Instruction, u64)>::new();
        for (block, counted) in &tallies.runs {
            for instruction in coreglass_isa::decode_all(block.arch, &block.code, block.address) {
                let (_, sum) =
                    runs.entry((block.module, instruction.address)).or_insert((instruction, 0));
                *sum = sum.saturating_add(counted.times);
            }
        }
        for (&at, (instruction, times)) in &runs {
            let further =
                rounds.remove(&at).map_or(0, |rounds| further_runs(instruction, rounds, *times));
            add(at, Counter::Ir, times.saturating_add(further));
            add(at, Counter::Bc, further);
            match instruction.flow {
                Flow::Branch(_) => add(at, Counter::Bc, *times),
                Flow::Jump(None) | Flow::Call(None) => add(at, Counter::Bi, *times),
                _ => {}
            }
        }
        for Simulated { by_instruction, fetches, mispredicted, .. } in simulated {
            for Served { module, address, reads, writes, counts, .. } in
                by_instruction.iter().chain(fetches)
            {
                let counters =
                    Counter::of_access(*reads, *writes && (modifying_is_writing || !*reads));
                for (counter, nearer) in counters.into_iter().zip([0, 1, levels]) {
                    let amount = counts
                        .iter()
                        .skip(nearer)
                        .fold(0, |sum: u64, &count| sum.saturating_add(count));
                    counter
                        .into_iter()
                        .for_each(|counter| add((*module, *address), counter, amount));
                }
            }
            for wrong in mispredicted {
                let at = (wrong.module, wrong.address);
                // A computed call is judged only after it, which may be when collection has begun.
                let Some((branch, _)) = runs.get(&at) else { continue };
                let is_computed = !matches!(branch.flow, Flow::Branch(_));
                add(at, if is_computed { Counter::Bim } else { Counter::Bcm }, wrong.times);
            }
        }
        for calls in simulated.iter().flat_map(|simulated| &simulated.calls) {
            let place =
                |module, offset| namer.place(&self.frames.at(Address { module, offset }), offset);
            let (count, inclusive) = (calls.count, Costs::from_values(&calls.costs));
            let callee = place(calls.callee_module, calls.callee_address).0;
            if self.functions.is_none() && inclusive[Counter::Ir] > 0 {
                let caller = place(calls.module, calls.address);
                sheet.add_calls(caller, callee, Calls { count, inclusive });
            }
        }
        sheet
    }
}
