//! What the memory view says beside its rows: its method, its caveats and its findings.

use coreglass_model::caveat::{Caveat, Kind};
use coreglass_model::event::{AddressOrigin, Caches, ObjectKind};
use coreglass_model::units::{percent, size};

use super::{Figures, MemoryKey, accesses};
use crate::Selection;
use crate::accesses::{Entry, Evidence};
use crate::caveats::{FEW_SAMPLES, NOTABLE_SHARE};
use crate::findings::{Finding, MIN_SAMPLES, NOTABLE, Place, Rule, heaviest};

/// A mean latency beyond that of the inner caches.
const SLOW_CYCLES: f64 = 50.0;
const FREQUENT_MISSES: f64 = 0.05;

pub(super) fn unit(figures: &Figures) -> &'static str {
    match figures.evidence {
        Evidence::Computed => "share of the time on loads and stores; counts are samples",
        Evidence::Hardware => {
            match (figures.whole.latency.is_measured(), figures.whole.has_stores_apart()) {
                (false, false) => "share of accesses; counts are samples",
                (false, true) => "share of loads; stores are sampled apart",
                (true, false) => {
                    "share of latency; counts are samples, and latency is the mean in cycles"
                }
                (true, true) => {
                    "share of the latency of loads, whose mean is in cycles; stores are sampled apart"
                }
            }
        }
        Evidence::Simulated(caches) if caches.levels.is_empty() => "share of loads and stores",
        Evidence::Simulated(_) => "share of simulated cost; loads and stores are exact",
    }
}

pub(super) fn method(figures: &Figures, key: MemoryKey) -> String {
    match figures.evidence {
        Evidence::Computed => {
            let share =
                Some(figures.whole.weight / figures.all_time).filter(|share| share.is_finite());
            let share = share
                .map(|share| format!("; loads and stores held {} of the time", percent(share)));
            format!(
                "addresses computed from sampled registers; level and latency not measured{}",
                share.unwrap_or_default()
            )
        }
        Evidence::Hardware => {
            "addresses, levels and latencies as the hardware reported them".into()
        }
        Evidence::Simulated(caches) if caches.levels.is_empty() => {
            "every access, with no model of caches".into()
        }
        Evidence::Simulated(caches) => {
            let only = if key == MemoryKey::Page {
                "; only accesses that missed L1 are counted"
            } else {
                ""
            };
            format!("misses simulated in {}, with no prefetching{only}", geometry(caches))
        }
    }
}

fn geometry(caches: &Caches) -> String {
    let levels = (1..).zip(caches.levels.iter().take(8));
    let levels =
        levels.map(|(number, cache)| format!("L{number} {} {}-way", size(cache.size), cache.ways));
    let instructions =
        caches.instructions.map(|cache| format!("I1 {} {}-way", size(cache.size), cache.ways));
    format!(
        "{}, {}-byte lines",
        levels.chain(instructions).collect::<Vec<_>>().join(", "),
        caches.line_size
    )
}

/// What is doubtful about these figures.
pub fn caveats(selection: &Selection) -> Vec<Caveat> {
    let (entries, whole, _) = accesses(selection);
    let share_of = |wanted: &dyn Fn(&Entry) -> bool| {
        let weight: f64 =
            entries.iter().filter(|entry| wanted(entry)).map(|entry| entry.cost.weight).sum();
        Some(weight / whole.weight).filter(|&share| share >= NOTABLE_SHARE)
    };
    let object = |entry: &Entry| selection.catalog.objects.get(&entry.object);
    let is_sampled = selection.profile.memory.is_recorded()
        && !matches!(selection.evidence(), Evidence::Simulated(_));
    let samples = whole.weighed_samples();
    let are_few = is_sampled && samples < FEW_SAMPLES && selection.total.count >= FEW_SAMPLES;
    let is_computed = selection.evidence() == Evidence::Computed;
    // `[heap]` is the kernel's name for the mapping that `brk` grows.
    let is_bare = |entry: &Entry| {
        object(entry).is_some_and(|object| {
            object.anonymous_bytes.is_some()
                || object.kind() == ObjectKind::Mapping && object.name == "[heap]"
        })
    };
    let is_explained =
        selection.profile.caveats.iter().any(|caveat| caveat.kind() == Kind::HeapUnfollowed);
    let caveats = [
        are_few.then_some(Caveat::FewAccesses { samples }),
        share_of(&|entry| entry.origin == AddressOrigin::Unrecoverable)
            .map(|share| Caveat::NoAddress { share, is_computed }),
        share_of(&|entry| object(entry).is_some_and(|object| object.sampled))
            .map(|share| Caveat::SitesEstimated { share }),
        share_of(&is_bare)
            .filter(|&share| share >= NOTABLE && !is_explained)
            .map(|share| Caveat::OnlyMappings { share }),
    ];
    caveats.into_iter().flatten().collect()
}

/// What stands out in them.
pub fn findings(selection: &Selection) -> Vec<Finding> {
    let (entries, whole, _) = accesses(selection);
    let mut findings = Vec::new();
    if whole.weighed_samples() < MIN_SAMPLES || selection.profile.is_emulated() {
        return findings;
    }
    let name_of = |entry: &Entry| selection.object_name(entry.object, entry.origin);
    let source_by = |weight: &dyn Fn(&Entry) -> f64| {
        let hottest = heaviest(entries.iter().map(|entry| (entry.instruction, weight(entry))));
        hottest.map(|at| Place::from(&selection.frames.at(at)[0]))
    };
    let objects = super::sums(selection, MemoryKey::Object);
    // The timer measures time. The others measure the cost of accesses, so those must be slow.
    let top = objects.rows.first().and_then(|row| {
        let number = |key| objects.cell(row, key).number();
        let misses =
            number("last_level_misses").zip(number("accesses")).map(|(missed, all)| missed / all);
        let (share, measure) = match (number("time_share"), number("latency_cycles"), misses) {
            (Some(share), ..) => (share, "the time".into()),
            (_, Some(cycles @ SLOW_CYCLES..), _) => {
                (number("share")?, format!("the latency, at {cycles} cycles a load,"))
            }
            (.., Some(rate @ FREQUENT_MISSES..)) => (
                number("share")?,
                format!("the simulated cost, with {} missing every cache,", percent(rate)),
            ),
            _ => return None,
        };
        Some((share, measure))
    });
    let costliest = heaviest(entries.iter().map(|entry| (name_of(entry), entry.cost.weight)));
    if let Some((share @ NOTABLE.., measure)) = top
        && let Some(object) = costliest.filter(|object| object.kind.is_some())
    {
        findings.push(Finding {
            rule: Rule::WaitsOnObject,
            claim: format!("{} of {measure} is on loads and stores of {}", percent(share), object.text),
            source: source_by(&|entry| if name_of(entry) == object { entry.cost.weight } else { 0.0 }),
            action: "Go through it in order, make it smaller, or keep together what is used together; --view memory --by line shows each use.".into(),
        });
    }
    let [local, remote] = whole.placed;
    if let share @ NOTABLE.. = remote / (local + remote) {
        let far = |entry: &Entry| entry.cost.placed[1];
        findings.push(Finding {
            rule: Rule::RemotePages,
            claim: format!(
                "{} of the {} are to another NUMA node than their thread's, most of all to {}",
                percent(share),
                if whole.has_stores_apart() { "sampled loads" } else { "accesses" },
                heaviest(entries.iter().map(|entry| (name_of(entry), far(entry)))).unwrap_or_default().text
            ),
            source: source_by(&far),
            action: "Let the thread that uses it touch it first, or bind both with numactl; see --view memory --by node.".into(),
        });
    }
    findings
}
