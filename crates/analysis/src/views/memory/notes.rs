//! What the memory view says in words: its method, its caveats and its findings.

use coreglass_model::event::{AddressOrigin, Caches, ObjectKind};
use coreglass_model::table::Cell;
use coreglass_model::units::{percent, size};

use super::{Figures, MemoryKey, accesses};
use crate::Selection;
use crate::findings::{Finding, MIN_SAMPLES, NOTABLE, heaviest};
use crate::memory::{Entry, Evidence};

/// With fewer, a share of a half is uncertain by more than ten points.
const FEW_SAMPLES: u64 = 100;
/// A mean latency beyond that of the inner caches.
const SLOW_CYCLES: f64 = 50.0;
const FREQUENT_MISSES: f64 = 0.05;

pub(super) fn unit(figures: &Figures) -> &'static str {
    match figures.evidence {
        Evidence::Computed => "share of the time on loads and stores; counts are samples",
        Evidence::Hardware if figures.whole.timed == 0 => "share of accesses; counts are samples",
        Evidence::Hardware => {
            "share of latency; counts are samples, and latency is the mean in cycles"
        }
        Evidence::Simulated(caches) if caches.levels.is_empty() => "share of loads and stores",
        Evidence::Simulated(_) => "share of simulated cost; loads and stores are exact",
    }
}

pub(super) fn method(figures: &Figures, key: MemoryKey) -> String {
    match figures.evidence {
        Evidence::Computed => {
            let share = Some(figures.whole.weight / figures.all_time).filter(|it| it.is_finite());
            let share =
                share.map(|it| format!("; loads and stores held {} of the time", percent(it)));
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
    let levels = levels.map(|(number, it)| format!("L{number} {} {}-way", size(it.size), it.ways));
    format!("{}, {}-byte lines", levels.collect::<Vec<_>>().join(", "), caches.line_size)
}

pub(crate) fn warnings(selection: &Selection) -> Vec<String> {
    let (entries, whole, _) = accesses(selection);
    let share_of = |wanted: &dyn Fn(&Entry) -> bool| {
        let weight: f64 = entries.iter().filter(|it| wanted(it)).map(|it| it.cost.weight).sum();
        Some(weight / whole.weight).filter(|&share| share > 0.0)
    };
    let object = |entry: &Entry| selection.catalog.objects.get(&entry.object);
    let mut warnings = Vec::new();
    let is_sampled = selection.profile.memory.is_recorded()
        && !matches!(selection.evidence(), Evidence::Simulated(_));
    if is_sampled && whole.count < FEW_SAMPLES && selection.total.count >= FEW_SAMPLES {
        warnings.push(format!(
            "only {} of the samples are of loads and stores, so their shares are rough",
            whole.count
        ));
    }
    if let Some(share) = share_of(&|entry| entry.origin == AddressOrigin::Unrecoverable) {
        let cause = match selection.evidence() {
            Evidence::Computed => {
                "the instruction had overwritten a register that it needed; trace --memory sees all"
            }
            _ => "the hardware gave none",
        };
        warnings.push(format!(
            "{} of the accesses have no recoverable address: {cause}",
            percent(share)
        ));
    }
    if let Some(share) = share_of(&|entry| object(entry).is_some_and(|it| it.sampled)) {
        warnings.push(format!(
            "{} of the accesses are to heap blocks whose site is estimated from sampled allocations",
            percent(share)
        ));
    }
    let is_bare = |entry: &Entry| {
        object(entry).is_some_and(|it| {
            it.kind() == ObjectKind::Mapping
                && (it.name == "[heap]" || it.name.starts_with("anonymous "))
        })
    };
    let is_explained = selection.profile.notices.iter().any(|text| text.starts_with("heap blocks"));
    if let Some(share @ NOTABLE..) = share_of(&is_bare).filter(|_| !is_explained) {
        warnings.push(format!(
            "{} of the accesses are known only by their mapping: that memory did not come from a malloc or new that was seen, as in a static program or one started without LD_PRELOAD",
            percent(share)
        ));
    }
    warnings
}

pub(crate) fn findings(selection: &Selection) -> Vec<Finding> {
    let (entries, whole, _) = accesses(selection);
    let mut findings = Vec::new();
    if whole.count < MIN_SAMPLES || selection.profile.is_guest() {
        return findings;
    }
    let name_of = |entry: &Entry| selection.object_name(entry.object, entry.origin).text;
    let source_by = |weight: &dyn Fn(&Entry) -> f64| {
        let hottest = heaviest(entries.iter().map(|entry| (entry.instruction, weight(entry))));
        hottest.map(|at| selection.frames.at(at)[0].source())
    };
    let objects = super::sums(selection, MemoryKey::Object);
    // The timer measures time. The others measure the cost of accesses, so those must be slow.
    let top = objects.rows.first().and_then(|row| {
        let number = |key| objects.cell(row, key).number();
        let misses = number("last_level_misses").zip(number("accesses")).map(|(it, all)| it / all);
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
        Some((&row[0], share, measure))
    });
    if let Some((Cell::Text(name), share @ NOTABLE.., measure)) = top
        && !name.starts_with("[")
    {
        findings.push(Finding {
            rule: "waits-on-object",
            claim: format!("{} of {measure} is on loads and stores of {name}", percent(share)),
            source: source_by(&|entry| if name_of(entry) == *name { entry.cost.weight } else { 0.0 }),
            action: "Go through it in order, make it smaller, or keep together what is used together; --view memory --by line shows each use.".into(),
        });
    }
    let [local, remote] = whole.placed.map(|count| count as f64);
    if let share @ NOTABLE.. = remote / (local + remote) {
        let far = |entry: &Entry| entry.cost.placed[1] as f64;
        findings.push(Finding {
            rule: "remote-pages",
            claim: format!(
                "{} of the accesses are to another NUMA node than their thread's, most of all to {}",
                percent(share),
                heaviest(entries.iter().map(|entry| (name_of(entry), far(entry)))).unwrap_or_default()
            ),
            source: source_by(&far),
            action: "Let the thread that uses it touch it first, or bind both with numactl; see --view memory --by node.".into(),
        });
    }
    findings
}
