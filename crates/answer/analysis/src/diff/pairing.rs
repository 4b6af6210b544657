//! Says which function of one run is which of the other, although the program was edited between.
//!
//! Functions are paired by ever fewer facts. Lines are never among those, as an edit moves them; they
//! only give the order of functions that nothing else tells apart. Namesakes that cannot be paired one
//! to one are pooled, which is less to say but is never wrong.

use std::collections::BTreeMap;

use coreglass_model::event::Identity;
use coreglass_model::order::{Order, ordered_set};
use coreglass_model::stacks::FunctionId;
use coreglass_model::table::KeyPart;
use coreglass_model::text::base_name;

use super::{Side, closures};
use crate::catalog::identity::Known;

/// The name of the row that stands for all that is selected.
const WHOLE: &str = "[all]";

/// Functions that are compared as one. A function that only one run has is alone in its pair.
#[derive(Default)]
pub(super) struct Pair {
    pub members: [Vec<FunctionId>; 2],
    pub label: String,
    pub module: Option<String>,
}

pub(super) struct Pairing {
    pub pairs: Vec<Pair>,
    /// For each side, each function's place among those.
    places: [Vec<Option<usize>>; 2],
}

/// The facts that one round of pairing goes by.
type Facts<'k> = ([&'k str; 4], [u64; 3]);

type Round = (Several, fn(&Known) -> Facts);

/// What a round does with several functions on each side that agree in its facts.
#[derive(Clone, Copy, PartialEq)]
enum Several {
    Leave,
    /// They are paired in order of line, if there are as many on each side.
    InOrder,
    /// Failing that, they are pooled.
    InOrderOrPooled,
    Pooled,
}

fn module(known: &Known) -> &str {
    known.module.as_deref().unwrap_or_default()
}

fn path(known: &Known) -> &str {
    if known.identity.path.is_empty() { &known.name } else { &known.identity.path }
}

fn file(known: &Known) -> &str {
    base_name(&known.identity.file)
}

impl Pairing {
    pub fn of(sides: [&Side; 2]) -> Self {
        let mut pairing =
            Self { pairs: Vec::new(), places: sides.map(|side| vec![None; side.functions.len()]) };
        let is_same_build = |known: &Known| {
            let [one, other] = sides.map(|side| side.builds.get(module(known)));
            one.is_some() && one == other
        };
        // In one build, functions that differ in anything are different functions.
        let has_facts = sides
            .iter()
            .all(|side| side.functions.iter().any(|known| known.identity != Identity::default()));
        let may_differ = |known: &Known| !(known.is_unnamed || has_facts && is_same_build(known));
        let exactly = |known| {
            let known: &Known = known;
            let Identity { arguments, file, line, column, instance, .. } = &known.identity;
            let position =
                [(*line).into(), (*column).into(), if *line == 0 { *instance } else { 0 }];
            (is_same_build(known) && (has_facts || known.is_unnamed))
                .then_some(([module(known), path(known), arguments, file], position))
        };
        // Copies of one declaration may have symbols of their own, while an inlined call has none.
        pairing.round(sides, Several::Leave, exactly);
        pairing.round(sides, Several::Leave, |known| {
            exactly(known).map(|([module, _, arguments, file], position)| {
                ([module, &known.name, arguments, file], position)
            })
        });
        pairing.pool(sides, |known| known.is_unnamed && !is_same_build(known), Some("[unnamed]"));
        pairing.pool_folded(sides);
        pairing.pair_renumbered(sides, may_differ);
        let rounds: [Round; 9] = [
            (Several::Leave, |known| {
                (
                    [module(known), &known.name, &known.identity.arguments, file(known)],
                    [known.identity.instance, 0, 0],
                )
            }),
            (Several::InOrder, |known| {
                (
                    [module(known), path(known), &known.identity.arguments, &known.identity.file],
                    [0; 3],
                )
            }),
            (Several::InOrder, |known| {
                ([module(known), path(known), &known.identity.arguments, file(known)], [0; 3])
            }),
            (Several::InOrderOrPooled, |known| {
                (["", path(known), &known.identity.arguments, file(known)], [0; 3])
            }),
            (Several::Leave, |known| {
                (["", &known.name, &known.identity.arguments, file(known)], [0; 3])
            }),
            (Several::Leave, |known| (["", path(known), &known.identity.arguments, ""], [0; 3])),
            (Several::Leave, |known| (["", &known.name, "", file(known)], [0; 3])),
            (Several::Leave, |known| ([module(known), &known.name, "", ""], [0; 3])),
            (Several::Pooled, |known| (["", &known.name, "", ""], [0; 3])),
        ];
        for (index, (several, facts)) in rounds.into_iter().enumerate() {
            // A declaration says more than a symbol's instance, which may change by chance.
            let is_fit = |known: &Known| index > 0 || known.identity.line == 0;
            pairing.round(sides, several, |known| {
                (may_differ(known) && is_fit(known)).then(|| facts(known))
            });
        }
        for (side, id, _) in Vec::from_iter(pairing.unpaired(sides)) {
            let mut members: [Vec<_>; 2] = Default::default();
            members[side].push(id);
            pairing.add(sides, members, None);
        }
        pairing
    }

    fn unpaired<'k>(
        &self,
        sides: [&'k Side; 2],
    ) -> impl Iterator<Item = (usize, FunctionId, &'k Known)> {
        let of = move |side: usize| {
            (0..).zip(&sides[side].functions).map(move |(id, known)| (side, FunctionId(id), known))
        };
        of(0)
            .chain(of(1))
            .filter(|&(side, FunctionId(id), _)| self.places[side][id as usize].is_none())
    }

    fn round<'k>(
        &mut self,
        sides: [&'k Side; 2],
        several: Several,
        facts: impl Fn(&'k Known) -> Option<Facts<'k>>,
    ) {
        let mut groups: BTreeMap<Facts, [Vec<_>; 2]> = BTreeMap::new();
        for (side, id, known) in self.unpaired(sides) {
            if let Some(facts) = facts(known) {
                groups.entry(facts).or_default()[side].push((
                    known.identity.line,
                    known.identity.column,
                    id,
                ));
            }
        }
        for mut group in
            groups.into_values().filter(|group| group.iter().all(|side| !side.is_empty()))
        {
            group.iter_mut().for_each(|side| side.order());
            let [before, after] =
                group.each_ref().map(|side| Vec::from_iter(side.iter().map(|&(.., id)| id)));
            let has_order = matches!(several, Several::InOrder | Several::InOrderOrPooled)
                && group.iter().all(|side| side[0].0 > 0);
            if before.len() == after.len() && (before.len() == 1 || has_order) {
                before
                    .into_iter()
                    .zip(after)
                    .for_each(|(one, other)| self.add(sides, [vec![one], vec![other]], None));
            } else if matches!(several, Several::InOrderOrPooled | Several::Pooled) {
                self.add(sides, [before, after], None);
            }
        }
    }

    fn pool(&mut self, sides: [&Side; 2], wanted: impl Fn(&Known) -> bool, label: Option<&str>) {
        let mut members: [Vec<_>; 2] = Default::default();
        self.unpaired(sides)
            .filter(|(.., known)| wanted(known))
            .for_each(|(side, id, _)| members[side].push(id));
        if members.iter().any(|side| !side.is_empty()) {
            self.add(sides, members, label);
        }
    }

    /// Where the closures of one scope have other numbers in the second run, they are paired in order
    /// if there are as many, and otherwise pooled.
    fn pair_renumbered(&mut self, sides: [&Side; 2], wanted: impl Fn(&Known) -> bool) {
        let mut families: BTreeMap<_, [Vec<_>; 2]> = BTreeMap::new();
        for (side, id, known) in self.unpaired(sides).filter(|(.., known)| wanted(known)) {
            if let Some((family, numbers)) = closures::family(known) {
                families.entry((family, file(known))).or_default()[side].push((numbers, id));
            }
        }
        for mut family in
            families.into_values().filter(|sides| sides.iter().all(|side| !side.is_empty()))
        {
            family.iter_mut().for_each(|side| side.order());
            let [before, after] = family.each_ref().map(|side| side.iter().map(|&(_, id)| id));
            if before.len() != after.len() {
                let label =
                    closures::unnumbered(&sides[1].functions[family[1][0].1.0 as usize].label).0;
                self.add(sides, [before, after].map(Vec::from_iter), Some(&label));
            } else if family[0].iter().zip(&family[1]).any(|(one, other)| one.0 != other.0) {
                before
                    .zip(after)
                    .for_each(|(one, other)| self.add(sides, [vec![one], vec![other]], None));
            }
        }
    }

    /// Code that only one build folds is set against all of its owners in the other.
    fn pool_folded(&mut self, sides: [&Side; 2]) {
        let folded =
            |side: usize| sides[side].functions.iter().filter(|known| !known.owners.is_empty());
        for side in 0..2 {
            let alike = ordered_set(folded(1 - side).map(|known| &known.owners));
            for Known { owners, label, .. } in
                folded(side).filter(|known| !alike.contains(&known.owners))
            {
                let is_owner = |name: &String| owners.binary_search(name).is_ok();
                let is_one = |known: &Known| {
                    known.owners.iter().any(is_owner)
                        || is_owner(&known.name) && known.inlined_as.is_none()
                };
                self.pool(sides, is_one, Some(label));
            }
        }
    }

    fn add(&mut self, sides: [&Side; 2], members: [Vec<FunctionId>; 2], label: Option<&str>) {
        let mut all = Vec::new();
        for side in 0..2 {
            for &FunctionId(id) in &members[side] {
                self.places[side][id as usize] = Some(self.pairs.len());
                all.push(&sides[side].functions[id as usize]);
            }
        }
        // One side may have had more namesakes to tell it from.
        let Some(&fullest) = all.iter().max_by_key(|known| known.label.len()) else { return };
        let is_one = members.iter().all(|side| side.len() < 2)
            && all.iter().all(|known| {
                known.identity.arguments == fullest.identity.arguments || known.label == known.name
            });
        let module = all[all.len() - 1]
            .module
            .clone()
            .filter(|_| label.is_none() && members.iter().all(|side| side.len() < 2));
        let label = label.unwrap_or(if is_one { &fullest.label } else { &fullest.name }).into();
        self.pairs.push(Pair { members, label, module });
    }

    pub fn place(&self, side: usize, FunctionId(id): FunctionId) -> usize {
        self.places[side][id as usize].unwrap_or_default()
    }

    /// A key of one side's, with each function's id replaced by its pair's place.
    pub fn shared(&self, side: usize, key: &[KeyPart]) -> Vec<KeyPart> {
        let pair = |&id: &FunctionId| FunctionId(self.place(side, id) as u32);
        let part = |part: &KeyPart| match part {
            KeyPart::Function(id) => KeyPart::Function(pair(id)),
            KeyPart::Stack(ids) => KeyPart::Stack(ids.iter().map(pair).collect()),
            KeyPart::Heap(id, file) => KeyPart::Heap(pair(id), file.clone()),
            other => other.clone(),
        };
        key.iter().map(part).collect()
    }

    /// What to call the row of a shared key, and its function's module.
    pub fn name(&self, key: &[KeyPart]) -> (String, Option<&str>) {
        let pair = |&FunctionId(place): &FunctionId| &self.pairs[place as usize];
        let words = |part: &KeyPart| match part {
            KeyPart::Whole => WHOLE.into(),
            KeyPart::Name(name) => name.clone(),
            KeyPart::Function(id) => pair(id).label.clone(),
            KeyPart::Stack(ids) => {
                Vec::from_iter(ids.iter().rev().map(|id| pair(id).label.as_str())).join(" < ")
            }
            KeyPart::Heap(id, file) => format!("heap: {} ({file})", pair(id).label),
            KeyPart::Anonymous(size) => format!("anonymous {size}"),
        };
        let module = key.iter().find_map(|part| {
            if let KeyPart::Function(id) = part { pair(id).module.as_deref() } else { None }
        });
        (Vec::from_iter(key.iter().map(words)).join(", "), module)
    }
}
