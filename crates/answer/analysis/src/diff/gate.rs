//! The limits that a comparison is held to, on exact counts alone.
//!
//! A gate fails closed. It passes only when both runs are known to be whole, to have ended alike and
//! to be filtered alike, and when all of the work that it holds for is counted. Otherwise it refuses.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::caveat::{Caveat, Kind};
use coreglass_model::event::Identity;
use coreglass_model::order::ordered_set;
use coreglass_model::stacks::FunctionId;
use coreglass_model::table::Cell;
use coreglass_model::units::{grouped, percent};

use super::pairing::Pairing;
use super::side::Evidence;
use super::{Mismatch, Side, different_endings, relative};
use crate::Filter;
use crate::flow::costs::{Cost, Work};

/// [`Gated::Functions`] leaves out those with less than this share of the work.
const MINOR: f64 = 0.01;

/// What a gate looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gated {
    /// All selected instructions, or those of each named function with what it calls.
    Instructions,
    /// Each function's own instructions.
    Functions,
    /// The share of vector instructions, in all or in each named function.
    Vector,
}

/// A limit.
pub struct Gate {
    /// The part by which a count may rise, and the points by which a share may fall.
    most: f64,
    gated: Vec<Gated>,
    filter: Filter,
}

/// Something that is held to the limit: some functions of each run, or with none all that is selected.
struct Subject {
    name: String,
    members: Option<[Vec<FunctionId>; 2]>,
}

/// What has gone past the limit for which subject, and that in words.
type Failure = ((Gated, String), String);

/// Two runs that have been found fit to be gated.
struct Runs<'s> {
    sides: [&'s Side; 2],
    evidence: [&'s Evidence; 2],
    pairing: &'s Pairing,
}

impl Gate {
    /// Changes the filter to what a gate needs. The sides must be made with it after that.
    pub fn new(most: f64, gated: Vec<Gated>, filter: &mut Filter) -> Result<Self, Mismatch> {
        if filter.window_ns != Filter::default().window_ns {
            return Err(Mismatch::Window);
        } else if let Some(id) =
            filter.threads.iter().find(|thread| thread.trim().parse::<u32>().is_ok())
        {
            return Err(Mismatch::ThreadId(id.clone()));
        }
        // A task that spins while idle runs that much less for all that the others run more.
        (filter.tail_calls, filter.without_idle) = (true, true);
        Ok(Self { most, gated, filter: filter.clone() })
    }

    /// The failures between two `sides` that there also are between any two of all their `runs`.
    pub(super) fn failures_beyond_spread(
        &self,
        sides: [&Side; 2],
        runs: [&[Side]; 2],
    ) -> Result<Vec<String>, Mismatch> {
        let mut failures = self.failures(sides)?;
        for pair in runs[0].iter().flat_map(|one| runs[1].iter().map(move |other| [one, other])) {
            if !(0..2).all(|side| std::ptr::eq(pair[side], sides[side])) {
                let theirs = self.failures(pair)?;
                failures.retain(|(key, _)| theirs.iter().any(|(other, _)| other == key));
            }
        }
        let mut seen = BTreeSet::new();
        Ok(failures
            .into_iter()
            .map(|(_, claim)| claim)
            .filter(|claim| seen.insert(claim.clone()))
            .collect())
    }

    fn failures(&self, sides: [&Side; 2]) -> Result<Vec<Failure>, Mismatch> {
        let pairing = &Pairing::of(sides);
        let runs = self.admit(sides, pairing)?;
        let (named, mut failures, mut doubted) = (self.named(&runs)?, Vec::new(), false);
        for gated in &self.gated {
            let subjects =
                if *gated == Gated::Functions { &runs.major_functions() } else { &named };
            for subject in subjects {
                let failure = |claim| ((*gated, subject.name.clone()), claim);
                let work = match gated {
                    Gated::Instructions => runs.total(subject)?,
                    Gated::Functions => runs.work(subject, |cost| cost.own),
                    Gated::Vector => {
                        failures.extend(
                            self.fall(subject, runs.work(subject, |cost| cost.body))?.map(failure),
                        );
                        continue;
                    }
                };
                let rounds =
                    self.rise("instructions and rep rounds", subject, work.map(with_rounds));
                // Rounds that the first run did not count may be all of the rise.
                let is_doubted = runs.evidence[0].costs.uncounted.is_some();
                doubted |= is_doubted && rounds.is_some();
                let instructions =
                    self.rise("instructions", subject, work.map(|work| work.instructions));
                failures.extend(instructions.or(rounds.filter(|_| !is_doubted)).map(failure));
            }
        }
        let needs_rounds = [doubted, self.gated.iter().any(|&gated| gated != Gated::Vector)];
        for side in (0..2).filter(|&side| failures.is_empty() && needs_rounds[side]) {
            if let Some(FunctionId(id)) = runs.evidence[side].costs.uncounted {
                let function = sides[side].functions[id as usize].label.clone();
                return Err(Mismatch::NotWhole(
                    sides[side].own(Caveat::RoundsUncounted { function }),
                ));
            }
        }
        if failures.is_empty() && self.gated.contains(&Gated::Instructions) {
            for subject in named.iter().filter(|subject| runs.may_be_inlined_unseen(subject)) {
                let [before, after] = runs.outside();
                if after.saturating_sub(before) as f64
                    > runs.total(subject)?[0].instructions as f64 * self.most
                {
                    return Err(Mismatch::MaybeInlined(subject.name.clone()));
                }
            }
        }
        Ok(failures)
    }

    fn admit<'s>(&self, sides: [&'s Side; 2], pairing: &'s Pairing) -> Result<Runs<'s>, Mismatch> {
        let [Some(before), Some(after)] = sides.map(|side| side.evidence.as_ref()) else {
            return Err(Mismatch::NotExact);
        };
        let evidence = [before, after];
        let find = |kind: Kind| {
            (0..2).find_map(|side| {
                Some(
                    sides[side].own(
                        evidence[side]
                            .costs
                            .caveats
                            .iter()
                            .find(|caveat| caveat.kind() == kind)?
                            .clone(),
                    ),
                )
            })
        };
        if before.setup != after.setup {
            return Err(Mismatch::Setups);
        } else if let Some(caveat) = find(Kind::NoSuchThread) {
            return Err(Mismatch::Empty(Some(caveat)));
        } else if let Some(caveat) =
            (0..2).find_map(|side| Some(sides[side].own(evidence[side].shortfall.clone()?)))
        {
            return Err(Mismatch::NotWhole(caveat));
        } else if let Some(caveat) = different_endings(sides) {
            return Err(Mismatch::Endings(caveat));
        }
        for side in sides {
            if let Some((ended, signal)) =
                side.endings.iter().find_map(|ending| Some((ending, ending.signal?)))
            {
                let (recording, process) = (side.name.clone(), ended.child.clone());
                return Err(Mismatch::Killed { recording, process, signal });
            }
        }
        let last =
            [0, 1].map(|side| evidence[side].last_function.map(|id| pairing.place(side, id)));
        if last[0] != last[1] {
            let name = |place: Option<usize>| {
                place.map_or("a run of coreglass guest".into(), |place| {
                    pairing.pairs[place].label.clone()
                })
            };
            return Err(Mismatch::LastFunctions(last.map(name)));
        }
        let doubts = [
            (Kind::StackGuessed, &self.filter.functions),
            (Kind::ResumesDoubtful, &self.filter.threads),
        ];
        if let Some(caveat) = doubts
            .into_iter()
            .filter(|(_, filter)| !filter.is_empty())
            .find_map(|(kind, _)| find(kind))
        {
            return Err(Mismatch::StacksDoubtful(caveat));
        }
        Ok(Runs { sides, evidence, pairing })
    }

    /// Each function that the filter names, or with none the whole.
    fn named(&self, runs: &Runs) -> Result<Vec<Subject>, Mismatch> {
        let mut subjects = Vec::new();
        for name in &self.filter.functions {
            let called = |side: usize| {
                let ran = runs.evidence[side].costs.functions.keys().copied();
                ran.filter(move |&FunctionId(id)| {
                    runs.sides[side].functions[id as usize].is_called(name)
                })
            };
            let all = [0, 1].map(|side| Vec::from_iter(called(side)));
            if all.iter().any(Vec::is_empty) {
                return Err(Mismatch::NoFunction(name.clone()));
            } else if runs.hides_inlined_calls(&all, self.filter.inlined) {
                return Err(Mismatch::HiddenInlining(name.clone()));
            }
            // Namesakes are held to it each by itself too, as a rise in a small one would be lost in the sum.
            let places = [0, 1]
                .map(|side| ordered_set(all[side].iter().map(|&id| runs.pairing.place(side, id))));
            let common = places[0]
                .intersection(&places[1])
                .filter(|_| all.iter().any(|side| side.len() > 1));
            subjects.extend(common.map(|&place| runs.subject(place)));
            subjects.push(Subject { name: name.clone(), members: Some(all) });
        }
        if runs.evidence.iter().any(|evidence| evidence.costs.whole.instructions == 0) {
            return Err(Mismatch::Empty(None));
        }
        subjects
            .extend(subjects.is_empty().then(|| Subject { name: String::new(), members: None }));
        Ok(subjects)
    }

    fn limit(&self) -> String {
        format!("{}%", (self.most * 1e8).round() / 1e6)
    }

    fn rise(&self, what: &str, subject: &Subject, [before, after]: [u64; 2]) -> Option<String> {
        let by = Some(relative(before as f64, after as f64)).filter(|by| *by != Cell::Missing);
        (after.saturating_sub(before) as f64 > before as f64 * self.most).then(|| {
            format!(
                "{what}{} rose from {} to {} ({}), past the limit of {}",
                subject.of(),
                grouped(before),
                grouped(after),
                by.map_or("new".into(), |by| by.to_string()),
                self.limit()
            )
        })
    }

    fn fall(&self, subject: &Subject, work: [Work; 2]) -> Result<Option<String>, Mismatch> {
        let [before, after] = work.map(|work| work.vector as f64 / work.instructions.max(1) as f64);
        let is_named = subject.members.is_none() || self.filter.functions.contains(&subject.name);
        if is_named && before.max(after) <= self.most {
            return Err(Mismatch::NoVectors(
                subject.members.as_ref().map_or("the whole".into(), |_| subject.name.clone()),
            ));
        }
        Ok((before - after > self.most).then(|| {
            format!(
                "the vector share{} fell from {} to {}, past the limit of {}",
                subject.of(),
                percent(before),
                percent(after),
                self.limit()
            )
        }))
    }
}

fn with_rounds(work: Work) -> u64 {
    work.instructions.saturating_add(work.rounds)
}

impl Subject {
    fn of(&self) -> String {
        if self.members.is_some() { format!(" of {}", self.name) } else { String::new() }
    }
}

impl Runs<'_> {
    fn subject(&self, place: usize) -> Subject {
        let pair = &self.pairing.pairs[place];
        Subject { name: pair.label.clone(), members: Some(pair.members.clone()) }
    }

    fn costs<'c>(
        &'c self,
        side: usize,
        members: &'c [Vec<FunctionId>; 2],
    ) -> impl Iterator<Item = &'c Cost> {
        members[side].iter().filter_map(move |id| self.evidence[side].costs.functions.get(id))
    }

    fn work(&self, subject: &Subject, part: impl Fn(&Cost) -> Work) -> [Work; 2] {
        [0, 1].map(|side| {
            let Some(members) = &subject.members else { return self.evidence[side].costs.whole };
            let mut sum = Work::default();
            self.costs(side, members).for_each(|cost| sum += part(cost));
            sum
        })
    }

    /// With all that it calls. Counts have no stacks, so there it must call nothing.
    fn total(&self, subject: &Subject) -> Result<[Work; 2], Mismatch> {
        if let Some(members) = &subject.members
            && (0..2).any(|side| {
                !self.evidence[side].has_stacks && self.costs(side, members).any(|cost| cost.leaves)
            })
        {
            return Err(Mismatch::NoStacks(subject.name.clone()));
        }
        Ok(self.work(subject, |cost| cost.total.unwrap_or(cost.body)))
    }

    /// Those that have a notable share of the second run, each by itself and with its namesakes.
    fn major_functions(&self) -> Vec<Subject> {
        let mut by_name: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
        for &id in self.evidence[1].costs.functions.keys() {
            by_name
                .entry(&self.sides[1].functions[id.0 as usize].name)
                .or_default()
                .insert(self.pairing.place(1, id));
        }
        let places = ordered_set(by_name.values().flatten().copied());
        let together = by_name.iter().filter(|(_, places)| places.len() > 1).map(|(&name, _)| {
            let of = |side: usize| {
                (0..)
                    .zip(&self.sides[side].functions)
                    .filter(|(_, known)| known.name == name)
                    .map(|(id, _)| FunctionId(id))
                    .collect()
            };
            Subject { name: format!("all that are named {name}"), members: Some([0, 1].map(of)) }
        });
        let whole = self.evidence[1].costs.whole;
        let is_major = |subject: &Subject| {
            let [_, own] = self.work(subject, |cost| cost.own);
            own.instructions as f64 >= MINOR * whole.instructions as f64
                || with_rounds(own) as f64 >= MINOR * with_rounds(whole) as f64
        };
        places
            .into_iter()
            .map(|place| self.subject(place))
            .chain(together)
            .filter(is_major)
            .collect()
    }

    /// The instructions that the function filter leaves out.
    fn outside(&self) -> [u64; 2] {
        [0, 1].map(|side| {
            let all = self.sides[side].heading.totals.instructions.unwrap_or(0);
            all.saturating_sub(self.evidence[side].costs.whole.instructions)
        })
    }

    /// Whether it lacks the debug information that would show its inlined calls.
    fn may_be_inlined_unseen(&self, subject: &Subject) -> bool {
        let Some(members) = &subject.members else { return false };
        (0..2).filter(|&side| !self.evidence[side].is_told).any(|side| {
            let (functions, with_lines) =
                (&self.sides[side].functions, &self.evidence[side].modules_with_lines);
            let has_identities =
                functions.iter().any(|known| known.identity != Identity::default());
            members[side].iter().map(|id| &functions[id.0 as usize]).any(|known| {
                match has_identities {
                    true => known.identity.line == 0 && known.inlined_as.is_none(),
                    false => {
                        known.module.as_ref().is_some_and(|module| !with_lines.contains(module))
                    }
                }
            })
        })
    }

    /// Whether one of these is inlined somewhere, and such calls cannot be seen in both runs.
    fn hides_inlined_calls(&self, functions: &[Vec<FunctionId>; 2], shows_inlined: bool) -> bool {
        let known = |side: usize| {
            functions[side]
                .iter()
                .map(move |&FunctionId(id)| &self.sides[side].functions[id as usize])
        };
        let is_blind = |side: usize| {
            !known(side)
                .filter_map(|known| known.module.as_ref())
                .all(|module| self.evidence[side].modules_with_lines.contains(module))
        };
        (0..2).flat_map(known).any(|known| known.inlined_as.is_some())
            && (!shows_inlined || (0..2).any(is_blind))
    }
}
