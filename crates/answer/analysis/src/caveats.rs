//! What a report must say about its own reliability: each loss and gap that changes what it shows.

use std::collections::BTreeMap;

use coreglass_model::caveat::{Caveat, Effect, Nameless, StackRemedy};
use coreglass_model::event::{Cut, LossCause, ModuleKind, NameOrigin};
use coreglass_model::order::Order;
use coreglass_model::table::Totals;
use foldhash::HashSet;

use crate::Selection;
use crate::catalog::Address;
use crate::findings::heaviest;

/// With fewer samples, a share of a half is uncertain by more than ten points.
pub(crate) const FEW_SAMPLES: u64 = 100;
/// A doubt about less than this share of the whole moves no figure by more than sampling does.
pub(crate) const NOTABLE_SHARE: f64 = 0.01;
/// Kernel time that was not sampled is worth a caveat from this share of all CPU time.
const NOTABLE_KERNEL_SHARE: f64 = 0.05;
/// Less is only the cost of starting and ending.
const NOTABLE_KERNEL_NS: u64 = 20_000_000;
/// Stacks that are borrowed from like threads are worth a caveat from this share.
const NOTABLE_INFERRED_SHARE: f64 = 0.05;
/// As much of a short run can pass before its interpreter has been recognised.
const USUAL_UNMATCHED_SHARE: f64 = 0.05;
const MODULES_LISTED: usize = 3;

impl Selection<'_> {
    /// The counts that every report carries.
    pub fn totals(&self) -> Totals {
        let losses =
            self.profile.losses.iter().filter(|&(&cause, _)| cause != LossCause::Throttled);
        let threads: HashSet<_> =
            self.catalog.threads.values().map(|thread| (thread.pid, thread.tid)).collect();
        let count = |has: &dyn Fn(Cut, Address) -> bool| {
            self.samples
                .iter()
                .filter(|(key, _)| has(key.cut, self.frames.leaf(key)))
                .map(|(_, tally)| tally.count)
                .sum()
        };
        Totals {
            samples: self.profile.sample_counts.values().sum(),
            selected_samples: self.total.count,
            instructions: None,
            selected_instructions: None,
            lost: losses.fold(0, |sum: u64, (_, &count)| sum.saturating_add(count)),
            threads: threads.len() as u64,
            cut_stacks: count(&|cut, _| cut.cause().is_some()),
            unnamed_samples: count(&|_, leaf| !self.is_named(leaf)),
            duration_ns: self.profile.end_ns,
        }
    }

    /// Leaves out those that do not change what a view says. Some effects bear only on views that list
    /// them among their `doubts`. A function filter needs names and stacks, whatever the view.
    pub fn keep_bearing(&self, doubts: &[Effect], caveats: &mut Vec<Caveat>) {
        caveats.retain(|caveat| match caveat.effect() {
            effect if doubts.contains(&effect) => true,
            Effect::StacksDoubtful | Effect::NamesMissing => self.functions.is_some(),
            Effect::DataDoubtful | Effect::Fallback => false,
            _ => true,
        });
    }

    /// The caveats that hold whatever is made from the recording.
    pub fn recording_caveats(&self) -> Vec<Caveat> {
        let profile = self.profile;
        let unfinished =
            profile.finish.is_none().then_some(Caveat::Unfinished { end_ns: profile.end_ns });
        profile.caveats.iter().chain(&self.filter_caveats).cloned().chain(unfinished).collect()
    }

    /// The caveats of a report or an export. One that is not made `from_samples` has none on those.
    pub fn caveats(&self, from_samples: bool) -> Vec<Caveat> {
        let mut caveats = self.recording_caveats();
        caveats.extend(self.losses());
        caveats.extend(self.unsampled_kernel_time());
        if from_samples {
            caveats.extend(self.few_samples());
            caveats.extend(self.brief_threads());
            caveats.extend(self.cut_stacks());
            let places = Vec::from_iter(
                self.samples.iter().map(|(key, tally)| (self.frames.leaf(key), tally.weight)),
            );
            caveats.extend(self.missing_names(&places));
        }
        caveats.extend(self.other_events());
        caveats
    }

    /// Those on the stacks in which threads waited.
    pub(crate) fn wait_caveats(&self) -> Vec<Caveat> {
        let caught = self.profile.waits.iter().filter(|(key, _)| self.has_thread(key.thread));
        let places = caught.filter_map(|(key, tally)| {
            Some((self.frames.shown(key.stack).next()?, tally.blocked_ns as f64))
        });
        self.missing_names(&Vec::from_iter(places))
    }

    /// A few samples that are lost among many leave the shares as they are.
    pub fn losses(&self) -> impl Iterator<Item = Caveat> {
        let few = NOTABLE_SHARE * self.profile.sample_counts.values().sum::<u64>() as f64;
        let is_notable = move |&(&cause, &count): &(&LossCause, &u64)| {
            !matches!(cause, LossCause::RingFull | LossCause::Hardware)
                || count as f64 >= few
                || self.profile.tracing().is_some()
        };
        self.profile
            .losses
            .iter()
            .filter(is_notable)
            .map(|(&cause, &count)| Caveat::Lost { cause, count })
    }

    fn few_samples(&self) -> Option<Caveat> {
        let profile = self.profile;
        match self.total.count {
            0 if self.sources.is_empty() && profile.lacks_samples.is_some() => {
                profile.lacks_samples.clone()
            }
            0 if profile.caveats.contains(&Caveat::OnlyCounters) => None,
            0 if profile.sample_counts.values().all(|&count| count == 0) => {
                let is_early =
                    profile.finish.as_ref()?.time_ns == 0 && profile.session.delay_ns > 0;
                Some(if is_early { Caveat::EndedBeforeStart } else { Caveat::NoSamples })
            }
            0 => Some(Caveat::NothingSelected),
            samples @ ..FEW_SAMPLES => Some(Caveat::FewSamples { samples }),
            _ => None,
        }
    }

    fn brief_threads(&self) -> Option<Caveat> {
        let all = self.profile.samples.iter().filter(|(key, _)| self.reports_on(key.source));
        let inferred = self.profile.inferred.iter().filter(|&(&source, _)| self.reports_on(source));
        let share = inferred.map(|(_, weight)| weight).sum::<f64>()
            / all.map(|(_, tally)| tally.weight).sum::<f64>();
        (share >= NOTABLE_INFERRED_SHARE).then_some(Caveat::BriefThreads { share })
    }

    fn cut_stacks(&self) -> Option<Caveat> {
        if self.profile.detail.is_for_accesses {
            return None;
        } else if !self.samples.is_empty()
            && self.samples.iter().all(|(key, _)| key.cut == Cut::NotRecorded)
        {
            return Some(Caveat::NoStacks);
        }
        let unmatched = self.samples.iter().filter(|(key, _)| key.cut == Cut::CallsUnmatched);
        let is_usual = unmatched.map(|(_, tally)| tally.weight).sum::<f64>()
            < USUAL_UNMATCHED_SHARE * self.total.weight;
        let counts = |cut: Cut| cut.cause().is_some() && !(cut == Cut::CallsUnmatched && is_usual);
        let cut = || self.samples.iter().filter(|(key, _)| counts(key.cut));
        let share = cut().map(|(_, tally)| tally.weight).sum::<f64>() / self.total.weight;
        let mut causes: BTreeMap<Cut, u64> = BTreeMap::new();
        cut().for_each(|(key, tally)| *causes.entry(key.cut).or_default() += tally.count);
        let ends = cut().map(|(key, tally)| {
            let outermost = self.catalog.stack(key.callers).last().unwrap_or(key.leaf);
            ((key.cut, outermost.module), (outermost, tally.weight))
        });
        let ends = Vec::from_iter(ends);
        let usual = heaviest(ends.iter().map(|&(kind, (_, weight))| (kind, weight)))?;
        let at = heaviest(ends.iter().filter(|(kind, _)| *kind == usual).map(|&(_, end)| end))?;
        let remedy = self.remedy(usual.0, at);
        (share >= NOTABLE_SHARE).then(|| Caveat::CutStacks {
            share,
            causes: causes.into_iter().collect(),
            remedy,
        })
    }

    /// For stacks that stop at this address.
    fn remedy(&self, cut: Cut, at: Address) -> Option<StackRemedy> {
        let module = self.catalog.modules.get(&at.module)?;
        match cut {
            Cut::ChainEnds => Some(StackRemedy::StackCopies),
            Cut::CallsUnmatched => Some(StackRemedy::Ptrace),
            Cut::Skid => Some(StackRemedy::PlainEvent),
            Cut::NoUnwindInfo | Cut::UnknownCode
                if module.kind() == ModuleKind::File && module.unreadable.is_some() =>
            {
                Some(StackRemedy::File(self.catalog.module_name(at.module).into()))
            }
            Cut::CopyTooSmall | Cut::UntouchedPage | Cut::NoUnwindInfo => {
                Some(StackRemedy::FramePointers(self.catalog.toolchain(at)))
            }
            _ => None,
        }
    }

    fn is_named(&self, place: Address) -> bool {
        self.catalog.function(place).is_some_and(|function| function.origin() == NameOrigin::Symbol)
    }

    fn why_nameless(&self, place: Address) -> Nameless {
        let Some(module) = self.catalog.modules.get(&place.module) else {
            return Nameless::Unmapped;
        };
        match (&module.unreadable, module.kind()) {
            (Some(cause), _) => Nameless::Unreadable(cause.clone()),
            (_, ModuleKind::File) if module.path == "[vdso]" => Nameless::Vdso,
            (_, ModuleKind::File | ModuleKind::Script) => Nameless::Stripped,
            (_, ModuleKind::Kernel) if place.offset == 0 => Nameless::BeyondPtrace,
            (_, ModuleKind::Kernel) => Nameless::Unlisted,
            (_, ModuleKind::Jit) => Nameless::Generated(self.catalog.toolchain(place)),
        }
    }

    /// `places` are where all of the weight is.
    pub(crate) fn missing_names(&self, places: &[(Address, f64)]) -> Vec<Caveat> {
        let total: f64 = places.iter().map(|&(_, weight)| weight).sum();
        let mut modules: BTreeMap<&str, (Address, f64)> = BTreeMap::new();
        for &(place, weight) in
            places.iter().filter(|&&(place, weight)| weight > 0.0 && !self.is_named(place))
        {
            modules.entry(self.catalog.module_name(place.module)).or_insert((place, 0.0)).1 +=
                weight / total;
        }
        let mut modules = Vec::from_iter(modules);
        modules.order_by(|(_, (_, one)), (_, (_, other))| other.total_cmp(one));
        let is_notable = |(_, (_, share)): &&(_, (_, f64))| *share >= NOTABLE_SHARE;
        let (listed, rest) =
            modules.split_at(modules.iter().take(MODULES_LISTED).take_while(is_notable).count());
        let is_traced = self.profile.tracing().is_some();
        let one = |&(module, (place, share)): &(&str, (Address, f64))| Caveat::Unnamed {
            share,
            is_traced,
            module: module.into(),
            cause: self.why_nameless(place),
        };
        let share = rest.iter().map(|(_, (_, share))| share).sum();
        let last = match rest {
            _ if share < NOTABLE_SHARE => None,
            [only] => Some(one(only)),
            _ => Some(Caveat::UnnamedElsewhere {
                share,
                is_traced,
                modules: rest.len() as u64,
                example: rest[0].0.into(),
            }),
        };
        listed.iter().map(one).chain(last).collect()
    }

    pub(crate) fn unsampled_kernel_time(&self) -> Option<Caveat> {
        let finish = self.profile.finish.as_ref()?;
        let system_ns = finish.system_ns?;
        let share = system_ns as f64 / (system_ns as f64 + finish.user_ns? as f64);
        let unsampled = self.profile.tracing().is_none()
            && self.sources.iter().all(|source| !source.includes_kernel);
        (unsampled && share >= NOTABLE_KERNEL_SHARE && system_ns >= NOTABLE_KERNEL_NS)
            .then_some(Caveat::KernelUnsampled { share, system_ns })
    }

    fn other_events(&self) -> Option<Caveat> {
        // The mix uses the instruction samples, and the memory view those of accesses.
        let others = self.catalog.sources.values().filter(|source| {
            !self.reports_on(source.id)
                && !crate::mix::counts_instructions(source)
                && !self.profile.memory.sources.contains(&source.id)
        });
        let names = Vec::from_iter(others.map(|source| source.name.clone()).take(16));
        (!names.is_empty()
            && self.profile.filter.event.is_none()
            && !self.profile.detail.is_for_accesses)
            .then_some(Caveat::OtherEvents { names })
    }
}
