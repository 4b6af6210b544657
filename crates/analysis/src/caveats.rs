//! What a report must say about its own reliability: each loss and gap, with its cause.

use std::collections::BTreeMap;

use coreglass_model::event::{Cut, LossCause, ModuleKind, NameOrigin};
use coreglass_model::table::Totals;
use coreglass_model::units::{counted, duration, grouped, percent};
use foldhash::HashSet;

use crate::Selection;
use crate::catalog::Address;

/// With fewer samples, a share of a half is uncertain by more than ten points.
const FEW_SAMPLES: u64 = 100;
/// Kernel time that was not sampled is worth a warning from this share of all CPU time.
const NOTABLE_KERNEL_SHARE: f64 = 0.05;
/// Less is only the cost of starting and ending.
const NOTABLE_KERNEL_NS: u64 = 20_000_000;
const MODULES_LISTED: usize = 3;

impl Selection<'_> {
    /// The counts that every report carries.
    pub fn totals(&self) -> Totals {
        let losses =
            self.profile.losses.iter().filter(|&(&cause, _)| cause != LossCause::Throttled);
        let threads: HashSet<_> =
            self.catalog.threads.values().map(|thread| (thread.pid, thread.tid)).collect();
        Totals {
            samples: self.profile.sample_counts.values().sum(),
            selected_samples: self.total.count,
            instructions: None,
            selected_instructions: None,
            lost: losses.fold(0, |sum: u64, (_, &count)| sum.saturating_add(count)),
            threads: threads.len() as u64,
            cut_stacks: self.cuts().values().sum(),
            unnamed_samples: self
                .unnamed(&self.sampled_places())
                .iter()
                .map(|&(_, count)| count)
                .sum(),
            duration_ns: self.profile.end_ns,
        }
    }

    /// The warnings that hold whatever is made from the recording.
    pub(crate) fn recording_warnings(&self) -> Vec<String> {
        let profile = self.profile;
        let mut warnings = [&profile.notices[..], &self.filter_warnings].concat();
        if profile.finish.is_none() {
            let end = duration(profile.end_ns);
            warnings.push(format!("the recording is incomplete and stops after {end}: it was cut short, or is still being written"));
        }
        warnings
    }

    /// The warnings for a report or an export. One that is not made `from_samples` needs none.
    pub fn warnings(&self, from_samples: bool) -> Vec<String> {
        let mut warnings = self.recording_warnings();
        warnings.extend(self.profile.losses.iter().map(|(&cause, &count)| loss(cause, count)));
        warnings.extend(self.unsampled_kernel_time().map(|(_, warning)| warning));
        warnings.extend(self.few_samples().filter(|_| from_samples));
        warnings.extend(self.cut_stacks());
        warnings.extend(self.missing_names(&self.sampled_places(), "samples"));
        warnings.extend(self.other_events());
        warnings
    }

    fn share_of_samples(&self, count: u64) -> String {
        percent(count as f64 / self.total.count as f64)
    }

    fn few_samples(&self) -> Option<String> {
        match self.total.count {
            0 if self.sources.is_empty() && self.profile.enclaves.is_recorded() => {
                Some("there are no samples, only enclave calls; see --view enclave".into())
            }
            0 if self.profile.sample_counts.is_empty() => Some(match self.profile.finish.as_ref()?.time_ns {
                0 => "there are no samples: the target ended before recording began".into(),
                _ => "there are no samples: the target hardly ran; try a higher -F, or --view off-cpu".into(),
            }),
            0 => Some("no samples pass the filters".into()),
            count @ ..FEW_SAMPLES => Some(format!(
                "only {}, so shares are rough; record for longer, or with a higher -F",
                counted(count, "sample")
            )),
            _ => None,
        }
    }

    fn cuts(&self) -> BTreeMap<Cut, u64> {
        let mut cuts = BTreeMap::new();
        for (key, tally) in self.samples.iter().filter(|(key, _)| key.cut.cause().is_some()) {
            *cuts.entry(key.cut).or_default() += tally.count;
        }
        cuts
    }

    fn cut_stacks(&self) -> Option<String> {
        if self.profile.is_for_accesses {
            return None;
        } else if !self.samples.is_empty()
            && self.samples.iter().all(|(key, _)| key.cut == Cut::NotRecorded)
        {
            return Some(
                "no stacks were recorded, so totals leave out the functions called".into(),
            );
        }
        let cuts = self.cuts();
        let causes: Vec<_> = cuts
            .iter()
            .filter_map(|(cut, &count)| Some(format!("{}: {}", cut.cause()?, grouped(count))))
            .collect();
        let remedy = match cuts.iter().max_by_key(|&(_, count)| count)?.0 {
            Cut::ChainEnds => "; use perf record --call-graph dwarf, or coreglass record",
            Cut::CopyTooSmall | Cut::UntouchedPage | Cut::NoUnwindInfo => {
                "; frame pointers would help (-fno-omit-frame-pointer, java -XX:+PreserveFramePointer)"
            }
            _ => "",
        };
        let share = self.share_of_samples(cuts.values().sum());
        Some(format!("{share} of stacks are cut ({}){remedy}", causes.join(", ")))
    }

    fn sampled_places(&self) -> Vec<(Address, u64)> {
        self.samples.iter().map(|(key, tally)| (key.leaf, tally.count)).collect()
    }

    /// The counts of places with no real name, by module and cause, most first.
    fn unnamed(&self, places: &[(Address, u64)]) -> Vec<((&str, &str), u64)> {
        let mut counts: BTreeMap<(&str, &str), u64> = BTreeMap::new();
        for &(place, count) in places {
            let module = self.catalog.modules.get(&place.module);
            let cause = match (self.catalog.function(place), module) {
                (Some(function), _) if function.origin() == NameOrigin::Symbol => continue,
                (_, None) => "no mapping is known at the address",
                (_, Some(module)) => module.unreadable.as_deref().unwrap_or(match module.kind() {
                    ModuleKind::File if module.path == "[vdso]" => "the kernel strips it",
                    ModuleKind::File => "it is stripped; install its debug symbols and record again, or give them with --elf",
                    ModuleKind::Kernel if place.offset == 0 => "ptrace cannot see inside it",
                    ModuleKind::Kernel => "it is unlisted code, or /proc/kallsyms is hidden; see coreglass doctor",
                    ModuleKind::Jit => "the runtime wrote no perf map or jitdump for it; try node --perf-prof or java -XX:+DumpPerfMapAtExit",
                }),
            };
            let total = counts.entry((self.catalog.module_name(place.module), cause)).or_default();
            *total = total.saturating_add(count);
        }
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        counts
    }

    /// `places` are where the `things`, such as samples, are.
    pub(crate) fn missing_names(&self, places: &[(Address, u64)], things: &str) -> Vec<String> {
        let unnamed = self.unnamed(places);
        let total: f64 = places.iter().map(|&(_, count)| count as f64).sum();
        // A module gets a line of its own only if it matters.
        let notable = |&&(_, count): &&(_, u64)| count as f64 * 100.0 >= total;
        let listed = unnamed.iter().take(MODULES_LISTED).take_while(notable).count();
        let line = |&((module, cause), count): &((&str, &str), u64)| {
            format!(
                "{} of {things} have no function name in {module}: {cause}",
                percent(count as f64 / total)
            )
        };
        let mut warnings: Vec<_> = unnamed[..listed].iter().map(line).collect();
        match &unnamed[listed..] {
            [] => {}
            [only] => warnings.push(line(only)),
            rest => warnings.push(format!(
                "{} of {things} have no function name in {} such as {}",
                percent(rest.iter().map(|&(_, count)| count as f64).sum::<f64>() / total),
                counted(rest.len() as u64, "minor module"),
                rest[0].0.0
            )),
        }
        warnings
    }

    /// Its share of the CPU time, and a sentence on it.
    pub(crate) fn unsampled_kernel_time(&self) -> Option<(f64, String)> {
        let finish = self.profile.finish.as_ref()?;
        let system_ns = finish.system_ns?;
        let share = system_ns as f64 / (system_ns as f64 + finish.user_ns? as f64);
        let unsampled = self.profile.tracing().is_none()
            && self.sources.iter().all(|source| !source.includes_kernel);
        let (part, time) = (percent(share), duration(system_ns));
        let warning = format!(
            "{part} of the CPU time ({time}) was in the kernel and is left out, as this user may not sample it; see coreglass doctor"
        );
        (unsampled && share >= NOTABLE_KERNEL_SHARE && system_ns >= NOTABLE_KERNEL_NS)
            .then_some((share, warning))
    }

    fn other_events(&self) -> Option<String> {
        // The mix uses the instruction samples, and the memory view those of accesses.
        let others = self.catalog.sources.values().filter(|source| {
            !self.reports_on(source.id)
                && !crate::mix::counts_instructions(source)
                && !self.profile.memory.sources.contains(&source.id)
        });
        let names: Vec<_> = others.map(|source| source.name.as_str()).take(16).collect();
        (!names.is_empty() && self.profile.filter.event.is_none() && !self.profile.is_for_accesses)
            .then(|| format!("--event chooses among the other events: {}", names.join(", ")))
    }
}

pub(crate) fn loss(cause: LossCause, count: u64) -> String {
    let records = counted(count, "record");
    match cause {
        LossCause::RingFull => {
            format!("lost {records} because a ring buffer was full; lower -F, or raise ulimit -l")
        }
        LossCause::Hardware => {
            format!("lost {} in the PMU or its driver", counted(count, "sample"))
        }
        LossCause::EnclaveLog => format!(
            "lost {} of enclave calls, because the hook's log was full or could not grow",
            counted(count, "record")
        ),
        LossCause::Malformed => format!("lost {records} that could not be parsed"),
        LossCause::Throttled => format!(
            "the kernel paused sampling {} for taking too long; lower -F",
            counted(count, "time")
        ),
    }
}
