//! The calls that the filters leave, which every view of enclaves is made from.

use std::collections::BTreeMap;

use coreglass_model::caveat::{self, Caveat, Effect, Kind, Unmeasured};
use coreglass_model::crossing::Call;
use coreglass_model::event::{Bridge, CallKind, Enclave, EnclaveMode, LossCause};
use coreglass_model::interface::INTERNAL_ECALLS;
use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column};
use coreglass_model::text::base_name;
use coreglass_model::units::counted;

use super::stats::Stats;
use super::walk::Walker;
use super::{EnclaveOptions, Enclaves};
use crate::Lacking;
use coreglass_analysis::Selection;

/// A selection's enclaves.
pub struct Crossed<'a, 'p> {
    pub(super) selection: &'a Selection<'p>,
    pub(super) all: &'a Enclaves,
    pub(super) options: &'a EnclaveOptions,
    /// Of the threads and names that the filters let through, however seldom they were made.
    pub(super) calls: BTreeMap<Call, Stats>,
}

impl Enclaves {
    /// What a selection of the same recording lets through.
    pub fn select<'a, 'p>(
        &'a self,
        selection: &'a Selection<'p>,
    ) -> Result<Crossed<'a, 'p>, Lacking> {
        let (all, options) = (self, &self.options);
        if !all.is_recorded() {
            let explains =
                |caveat: &&Caveat| matches!(caveat.kind(), Kind::NoEnclave | Kind::EnclaveFailed);
            let cause = selection.profile.caveats.iter().find(explains).cloned();
            return Err(cause.map_or(Lacking::NoEnclaves, Lacking::Because));
        }
        let mut crossed = Crossed { selection, all, options, calls: BTreeMap::new() };
        let mut calls: BTreeMap<Call, Stats> = BTreeMap::new();
        for (call, stats) in crossed.threads().flat_map(|(_, thread)| &thread.calls) {
            if crossed.is_wanted(*call) {
                calls.entry(*call).or_default().merge(stats, |call| call);
            }
        }
        crossed.calls = calls;
        Ok(crossed)
    }
}

pub fn time(ns: Option<u64>) -> Cell {
    ns.map_or(Cell::Missing, Cell::Nanoseconds)
}

impl<'a, 'p> Crossed<'a, 'p> {
    pub(super) fn threads(&self) -> impl Iterator<Item = (u32, &'a Walker)> + use<'a, 'p> {
        let selection = self.selection;
        self.all
            .threads
            .iter()
            .map(|(&id, walker)| (id, walker))
            .filter(|&(id, _)| selection.has_thread(id))
    }

    pub(super) fn bridge(&self, call: Call) -> Option<&'a Bridge> {
        self.all.definitions.bridges.get(&call)
    }

    pub(super) fn name(&self, call: Call) -> &'a str {
        self.bridge(call).map_or("[unknown]", |bridge| &bridge.name)
    }

    /// Whether it has a name of its own, from a symbol or an EDL file.
    pub(super) fn is_named(&self, call: Call) -> bool {
        self.bridge(call).is_some() && !self.all.unnamed.contains(&call)
    }

    pub(super) fn is_internal(&self, call: Call) -> bool {
        call.kind == CallKind::Ecall && INTERNAL_ECALLS.contains(&self.name(call))
    }

    pub(super) fn is_wanted(&self, call: Call) -> bool {
        self.selection.has_name(self.name(call))
    }

    pub(super) fn is_shown(&self, call: Call) -> bool {
        self.calls
            .get(&call)
            .is_some_and(|stats| stats.calls >= self.options.minimum(call.kind).unwrap_or(0))
    }

    /// The longest in total first.
    pub(super) fn shown(&self) -> Vec<(Call, &Stats)> {
        let mut shown = Vec::from_iter(self.calls.iter().map(|(&call, stats)| (call, stats)));
        shown.retain(|&(call, _)| self.is_shown(call));
        shown.order_by_key(|&(call, stats)| {
            (self.is_internal(call), std::cmp::Reverse(stats.lengths.total_ns))
        });
        shown
    }

    pub(super) fn enclaves(&self) -> impl Iterator<Item = &'a Enclave> + use<'a, 'p> {
        self.all.definitions.enclaves.values()
    }

    pub(super) fn enclave(&self, id: u32) -> Option<&'a Enclave> {
        self.all.definitions.enclaves.get(&id)
    }

    pub(super) fn enclave_name(&self, id: u32) -> String {
        let file = self
            .enclave(id)
            .map(|enclave| base_name(&enclave.path))
            .filter(|name| !name.is_empty());
        file.map_or_else(|| format!("[enclave {id}]"), String::from)
    }

    pub(super) fn enclave_column(&self) -> Column {
        Column::id("enclave").shown_if(self.enclaves().nth(1).is_some(), "enclave")
    }

    pub(super) fn has_exits(&self, enclave: u32) -> bool {
        self.enclave(enclave).is_some_and(|enclave| enclave.without_exits.is_empty())
    }

    pub(super) fn has_paging(&self, enclave: u32) -> bool {
        self.enclave(enclave).is_some_and(|enclave| enclave.without_paging.is_empty())
    }

    pub(super) fn epc_bytes(&self, enclave: u32) -> Option<u64> {
        self.options
            .epc_bytes
            .or(self.enclave(enclave).map(|known| known.epc_bytes))
            .filter(|&bytes| bytes > 0)
    }

    /// How many calls there are, in words.
    pub fn amount(&self) -> String {
        let count = |kind: CallKind| {
            let of_kind = self.calls.iter().filter(|(call, _)| call.kind == kind);
            counted(of_kind.map(|(_, stats)| stats.calls).sum(), kind.name())
        };
        format!("{}, {}", count(CallKind::Ecall), count(CallKind::Ocall))
    }

    /// How they were timed.
    pub fn method(&self) -> String {
        let logger = match self.selection.profile.session.recorder.as_str() {
            "sgx-perf" => "sgx-perf",
            _ => "a hook in the program",
        };
        let has = |mode| self.enclaves().any(|enclave| enclave.mode() == mode);
        let mode = match (has(EnclaveMode::Hardware), has(EnclaveMode::Simulation)) {
            (true, true) => ", on hardware and in simulation",
            (true, false) => ", on SGX hardware",
            (false, true) => ", in simulation, where crossing costs less than on hardware",
            (false, false) => "",
        };
        format!("every enclave call, timed by {logger}{mode}")
    }

    /// What any result must say, and what was lost.
    pub fn caveats(&self) -> Vec<Caveat> {
        let is_of_calls = |caveat: &Caveat| {
            matches!(
                caveat,
                Caveat::Lost { cause: LossCause::EnclaveLog | LossCause::Malformed, .. }
            )
        };
        let losses = self.selection.losses().filter(is_of_calls).collect();
        let mut general = self.selection.recording_caveats();
        self.selection.keep_bearing(&[Effect::NamesMissing, Effect::DataDoubtful], &mut general);
        [general, losses, self.own_caveats()].concat()
    }

    /// The caveats that the calls themselves give rise to.
    pub fn own_caveats(&self) -> Vec<Caveat> {
        let mut caveats = self.all.caveats.clone();
        let calls: u64 = self.calls.values().map(Stats::open).sum();
        caveats.extend((calls > 0).then_some(Caveat::OpenCalls { calls }));
        if self.options.interfaces.is_empty() && !self.calls.keys().all(|&call| self.is_named(call))
        {
            caveats.push(Caveat::CallsUnnamed);
        }
        caveats
    }

    /// What was not measured, and why.
    pub fn unmeasured(&self) -> Vec<Caveat> {
        let mut caveats = Vec::new();
        for Enclave { without_exits, without_paging, .. } in self.enclaves() {
            let parts = match without_exits == without_paging {
                true => vec![(Unmeasured::Both, without_exits)],
                false => {
                    vec![(Unmeasured::Exits, without_exits), (Unmeasured::Paging, without_paging)]
                }
            };
            let parts = parts.into_iter().filter(|(_, cause)| !cause.is_empty());
            caveat::merge(
                &mut caveats,
                parts.map(|(what, cause)| Caveat::EnclaveUnmeasured { what, cause: cause.clone() }),
            );
        }
        caveats
    }
}
