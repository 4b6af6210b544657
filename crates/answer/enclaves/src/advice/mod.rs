//! Advice on an enclave's interface, each piece with its evidence and what it would save.

mod exposure;
mod memory;
mod narrowed;
mod timing;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use coreglass_model::caveat::{Caveat, Unmeasured};
use coreglass_model::crossing::Call;
use coreglass_model::event::{CallKind, EnclaveMode};
use coreglass_model::interface::{Declared, LIBRARY_OCALLS};
use coreglass_model::order::Order;
use coreglass_model::table::Exactness::{Estimated, Exact};
use coreglass_model::table::{Cell, Column, DETAIL, Row, Table, Unit};
use coreglass_model::units::{duration, grouped};

use super::Crossed;
use super::names::declared;
use super::stats::Stats;
use crate::Lacking;
use coreglass_analysis::findings::{Finding, Place, Rule};

/// With fewer runs, shares say little and there is little to save.
const MIN_CALLS: u64 = 30;
/// sgx-perf's authors measured 8,600 to 14,000 cycles.
const ASSUMED_CROSSING_NS: u64 = 4_000;
const FINDINGS: usize = 2;
/// A summary has advice that would save at least one part in this many of the run.
const NOTABLE_PART: u64 = 100;

struct Advice {
    rule: &'static str,
    /// What it is about: a call, or else the enclave.
    subject: Result<Call, u32>,
    /// The runs that it rests on.
    calls: u64,
    saving_ns: u64,
    evidence: String,
    action: String,
}

/// The calls of all enclaves that have one interface, as those of the first.
struct Adviser<'a, 'p> {
    crossed: &'a Crossed<'a, 'p>,
    calls: BTreeMap<Call, Stats>,
    crossing_ns: u64,
    crossing_origin: &'static str,
}

impl<'a, 'p> Adviser<'a, 'p> {
    fn new(crossed: &'a Crossed<'a, 'p>) -> Self {
        let mut adviser =
            Self { crossed, calls: BTreeMap::new(), crossing_ns: 0, crossing_origin: "" };
        let mut calls: BTreeMap<Call, Stats> = BTreeMap::new();
        for (&call, stats) in &crossed.calls {
            calls
                .entry(adviser.original(call))
                .or_default()
                .merge(stats, |call| adviser.original(call));
        }
        let on_hardware = |call: &Call| {
            crossed
                .enclave(call.enclave)
                .is_some_and(|enclave| enclave.mode() == EnclaveMode::Hardware)
        };
        let ecalls = crossed.calls.iter().filter(|(call, stats)| {
            call.kind == CallKind::Ecall
                && on_hardware(call)
                && stats.switchless + stats.failed == 0
        });
        let fastest_ns = ecalls.filter_map(|(_, stats)| stats.lengths.shortest_ns).min();
        (adviser.crossing_ns, adviser.crossing_origin) =
            match (crossed.options.crossing_ns, fastest_ns) {
                (Some(ns), _) => (ns, "as given"),
                (_, Some(ns @ ..ASSUMED_CROSSING_NS)) => (ns, "as the fastest ecall took"),
                _ => (ASSUMED_CROSSING_NS, "assumed; --crossing-cost sets it"),
            };
        Self { calls, ..adviser }
    }

    fn original(&self, call: Call) -> Call {
        Call {
            enclave: self.crossed.all.originals.get(&call.enclave).copied().unwrap_or(call.enclave),
            ..call
        }
    }

    fn minimum(&self, kind: CallKind) -> u64 {
        self.crossed.options.minimum(kind).unwrap_or(MIN_CALLS).max(1)
    }

    fn name(&self, call: Call) -> &'a str {
        self.crossed.name(call)
    }

    fn declaration(&self, call: Call) -> Option<&'a Declared> {
        let interface =
            &self.crossed.options.interfaces[*self.crossed.all.interfaces.get(&call.enclave)?];
        declared(interface, call.kind).get(call.index as usize)
    }

    /// Whether the SDK makes it, so that the program cannot change it.
    fn is_sdks(&self, call: Call) -> bool {
        self.crossed.is_internal(call)
            || LIBRARY_OCALLS.contains(&self.name(call))
            || (call.kind == CallKind::Ocall
                && self.calls.get(&call).is_some_and(|stats| stats.syncs > 0))
    }

    /// The largest saving first.
    fn all(&self) -> Vec<Advice> {
        let mut all = Vec::new();
        self.advise_on_timing(&mut all);
        self.advise_on_memory(&mut all);
        self.advise_on_exposure(&mut all);
        all.order_by_key(|advice| Reverse(advice.saving_ns));
        all
    }

    fn subject(&self, advice: &Advice) -> String {
        advice.subject.map_or_else(
            |enclave| self.crossed.enclave_name(enclave),
            |call| self.name(call).into(),
        )
    }

    fn table(&self) -> Table {
        let rows = Vec::from_iter(self.all().into_iter().map(|advice| {
            let subject = self.subject(&advice);
            Row::keyed(
                [subject.as_str().into(), advice.rule.into()],
                vec![
                    advice.rule.into(),
                    Cell::Text(subject),
                    advice.subject.ok().map(|call| call.kind.name()).into(),
                    Cell::Nanoseconds(advice.saving_ns),
                    Cell::Count(advice.calls),
                    Cell::Id(advice.subject.map_or_else(|enclave| enclave, |call| call.enclave)),
                    Cell::Text(advice.evidence),
                    Cell::Text(advice.action),
                ],
            )
        }));
        let [ecalls, ocalls] =
            [CallKind::Ecall, CallKind::Ocall].map(|kind| grouped(self.minimum(kind)));
        let least = if ecalls == ocalls {
            format!("{ecalls} calls")
        } else {
            format!("{ecalls} ecalls or {ocalls} ocalls")
        };
        Table {
            view: "advice",
            title: "Advice".into(),
            unit: if rows.is_empty() { "" } else { "estimated time saved on hardware" }.into(),
            method: format!(
                "a crossing costs {}, {}; each rule needs {least}; savings of one call overlap, and those of 0 narrow the interface",
                duration(self.crossing_ns),
                self.crossing_origin
            ),
            columns: vec![
                Column::text("rule").shown("rule"),
                Column::text("name").shown("for"),
                Column::text("kind"),
                Column::time("saving_ns", Estimated).shown("saving").compared(0, "saving time"),
                Column::count("calls", Exact).shown("calls"),
                self.crossed.enclave_column(),
                Column::of("evidence", Unit::Sentence),
                Column::of("action", Unit::Sentence),
            ],
            rows,
            sampling: None,
        }
    }
}

impl Crossed<'_, '_> {
    /// The advice, each EDL file narrowed, and caveats.
    pub fn advice_tables(&self) -> (Vec<Table>, Vec<Caveat>) {
        let adviser = Adviser::new(self);
        let narrowed = adviser.narrowed().into_iter().map(|(interface, lines)| Table {
            view: DETAIL,
            title: format!("{}, narrowed to what this run used", interface.path),
            columns: vec![Column::text("name").shown("")],
            rows: lines.into_iter().map(|line| vec![Cell::Text(line)].into()).collect(),
            ..Table::default()
        });
        let mut caveats = Vec::from_iter(adviser.blind_spot());
        caveats.extend(self.options.interfaces.is_empty().then_some(Caveat::NoInterface));
        let is_of_exits = |caveat: &Caveat| {
            matches!(caveat, Caveat::EnclaveUnmeasured { what: Unmeasured::Exits, .. })
        };
        caveats.extend(self.unmeasured().into_iter().filter(|caveat| !is_of_exits(caveat)));
        ([adviser.table()].into_iter().chain(narrowed).collect(), caveats)
    }

    /// The lines of the one EDL file, narrowed to what the run used.
    pub fn narrowed_interface(&self) -> Result<Vec<String>, Lacking> {
        let adviser = Adviser::new(self);
        adviser.narrowed().pop().map(|(_, lines)| lines).ok_or_else(|| {
            let cause = adviser.blind_spot().or_else(|| self.all.caveats.first().cloned());
            cause.map_or(Lacking::TooFewCalls, Lacking::Because)
        })
    }

    /// The advice that matters most.
    pub fn findings(&self) -> Vec<Finding> {
        let (adviser, least_ns) =
            (Adviser::new(self), self.selection.profile.end_ns / NOTABLE_PART);
        let mut seen = Vec::new();
        let notable = adviser.all().into_iter().filter(|advice| {
            let is_new = !seen.contains(&advice.subject);
            seen.push(advice.subject);
            is_new && advice.saving_ns > least_ns
        });
        let finding = |advice: Advice| Finding {
            rule: Rule::EnclaveCrossings,
            claim: format!("{}: {}", adviser.subject(&advice), advice.evidence),
            source: advice.subject.ok().map(|call| match adviser.declaration(call) {
                Some(declared) => Place::words(declared.place.clone()),
                None => Place::words(format!("{} {}", call.kind.name(), adviser.name(call))),
            }),
            action: format!(
                "{} That would save about {} on hardware; see --view advice.",
                advice.action,
                duration(advice.saving_ns)
            ),
        };
        notable.take(FINDINGS).map(finding).collect()
    }
}
