//! The rules that save crossings. The thresholds of the first four are sgx-perf's.

use std::collections::BTreeMap;

use coreglass_model::crossing::Call;
use coreglass_model::event::CallKind;
use coreglass_model::order::ordered_map;
use coreglass_model::units::{SECOND, duration, grouped, percent};

use super::{Advice, Adviser};
use crate::stats::{Lengths, Nested, SHORT_NS, Stats, Under};

/// An ocall is worth moving with more than one of these shares under 1, 5 or 10 µs.
const SHORT_SHARES: [f64; 3] = [0.35, 0.5, 0.65];
const EDGE_WEIGHTS: [f64; 4] = [1.0, 1.0, 1.0, 0.75];
const EDGE_SCORE: f64 = 0.5;
const GAP_WEIGHTS: [f64; 4] = [1.0, 0.75, 0.5, 0.25];
const GAP_SCORE: f64 = 0.35;
const SEQUEL_SHARE: f64 = 0.35;
/// What handing a call to a worker and back is taken to cost.
const SWITCHLESS_NS: u64 = 1_000;
/// With fewer calls a second, a worker would spin or sleep for most of the time.
const SWITCHLESS_RATE: f64 = 10_000.0;
const MOST: f64 = 0.5;

fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

impl Adviser<'_, '_> {
    pub(super) fn advise_on_timing(&self, all: &mut Vec<Advice>) {
        for (&call, stats) in &self.calls {
            let is_switchless = stats.switchless > 0
                || self.declaration(call).is_some_and(|declared| declared.is_switchless());
            if stats.lengths.count >= self.minimum(call.kind)
                && !self.is_sdks(call)
                && !is_switchless
            {
                all.extend(self.move_inside(call, stats));
                all.extend(self.reorder(call, stats));
                all.extend(self.batch_or_merge(call, stats));
                all.extend(self.switchless(call, stats));
            }
        }
        all.extend(self.spin());
    }

    fn saving(
        &self,
        rule: &'static str,
        call: Call,
        crossings: u64,
        evidence: String,
        action: String,
    ) -> Advice {
        let saving_ns = crossings.saturating_mul(self.crossing_ns);
        Advice { rule, subject: Ok(call), calls: crossings, saving_ns, evidence, action }
    }

    fn move_inside(&self, call: Call, stats: &Stats) -> Option<Advice> {
        // One that calls back in is there to be outside.
        (call.kind == CallKind::Ocall && stats.with_calls == 0).then_some(())?;
        let mut shares = stats.lengths.trimmed_shares().into_iter().zip(SHORT_SHARES).zip(SHORT_NS);
        let ((short, _), limit_ns) = shares.find(|((short, enough), _)| short > enough)?;
        let evidence = format!(
            "Leaving out the slowest 5%, {} of its {} runs take under {}.",
            percent(short),
            grouped(stats.lengths.count),
            duration(limit_ns)
        );
        let action = "Do its work inside the enclave, if that needs no system call.".into();
        Some(self.saving("move-inside", call, stats.calls, evidence, action))
    }

    fn reorder(&self, call: Call, stats: &Stats) -> Vec<Advice> {
        let callers = ordered_map(
            stats.callers.iter().filter_map(|(caller, calls)| Some(((*caller)?, calls))),
        );
        let advise = |(caller, nested): (Call, &Nested)| {
            let sides = [(nested.to_end, "end", "after"), (nested.from_start, "start", "before")];
            let score = |side: &(Under, _, _)| side.0.weighted(EDGE_WEIGHTS) / nested.calls as f64;
            let best = sides.into_iter().max_by(|a, b| score(a).total_cmp(&score(b)))?;
            let is_free = caller.enclave == call.enclave
                && caller.kind != call.kind
                && !self.is_sdks(caller)
                && stats.with_calls == 0;
            (is_free && nested.calls >= self.minimum(call.kind) && score(&best) > EDGE_SCORE)
                .then_some(())?;
            let ((near, edge, when), name) = (best, self.name(caller));
            let (part, runs) = (percent(share(near.near(), nested.calls)), grouped(nested.calls));
            let evidence = format!(
                "{part} of its {runs} runs inside {name} are within 20 us of that call's {edge}."
            );
            Some(self.saving(
                "reorder",
                call,
                near.near(),
                evidence,
                format!("Do its work {when} {name}, with no crossing."),
            ))
        };
        callers.into_iter().filter_map(advise).collect()
    }

    fn batch_or_merge(&self, call: Call, stats: &Stats) -> Vec<Advice> {
        let mut all = Vec::new();
        for (&other, sequel) in ordered_map(&stats.forerunners) {
            let converse = self.calls.get(&other).and_then(|stats| stats.forerunners.get(&call));
            // Calls that take turns are one pair, in the order that is more common.
            let is_mirrored = converse
                .is_some_and(|reverse| (reverse.gaps.near(), other) > (sequel.gaps.near(), call));
            if other.enclave != call.enclave
                || is_mirrored
                || self.is_sdks(other)
                || sequel.calls < self.minimum(call.kind)
                || share(sequel.calls, stats.calls) <= SEQUEL_SHARE
                || sequel.gaps.weighted(GAP_WEIGHTS) / sequel.calls as f64 <= GAP_SCORE
            {
                continue;
            }
            let (rule, after, action) = match self.name(other) {
                _ if other == call => {
                    ("batch", "the run before", "Pass several items in one call.".into())
                }
                name => ("merge", name, format!("Make one call of {name} and this.")),
            };
            let (near, runs) = (sequel.gaps.near(), grouped(stats.calls));
            let evidence = format!(
                "{} of its {runs} runs start within 20 us of {after}.",
                percent(share(near, stats.calls))
            );
            all.push(self.saving(rule, call, near, evidence, action));
        }
        all
    }

    fn switchless(&self, call: Call, stats: &Stats) -> Option<Advice> {
        let (first_ns, last_ns) = stats.span_ns?;
        let rate = stats.calls as f64 * SECOND as f64 / (last_ns - first_ns).max(1) as f64;
        // An ecall's time has its crossing in it.
        let (short, limit) = if call.kind == CallKind::Ecall { (3, "20 us") } else { (2, "10 us") };
        let short = share(stats.lengths.under.0[short], stats.lengths.count);
        // A worker has not entered the enclave through the ocall that allows a nested ecall.
        let is_plain = stats.gates.is_empty() && stats.with_calls == 0;
        let saving_ns = stats.calls.saturating_mul(self.crossing_ns.saturating_sub(SWITCHLESS_NS));
        (is_plain && short > MOST && rate >= SWITCHLESS_RATE && saving_ns > 0).then(|| Advice {
            rule: "switchless",
            subject: Ok(call),
            calls: stats.calls,
            saving_ns,
            evidence: format!(
                "It runs {} times a second, and {} of its runs take under {limit}.",
                grouped(rate as u64),
                percent(short)
            ),
            action: "Mark it transition_using_threads, at the price of a core for the worker."
                .into(),
        })
    }

    fn spin(&self) -> Vec<Advice> {
        let mut waits: BTreeMap<Call, Lengths> = BTreeMap::new();
        for (&(ecall, _), more) in self.crossed.threads().flat_map(|(_, thread)| &thread.waits) {
            if let Some(ecall) = ecall.filter(|&ecall| self.crossed.is_wanted(ecall)) {
                waits.entry(self.original(ecall)).or_default().merge(&more.until_wake);
            }
        }
        let advise = |(ecall, waits): (Call, Lengths)| {
            let (short, count) = (waits.under.near(), waits.count);
            (count >= self.minimum(CallKind::Ocall) && share(short, count) > MOST).then_some(())?;
            let evidence = format!(
                "{} of its {} waits for a lock are woken within 20 us.",
                percent(share(short, count)),
                grouped(count)
            );
            let action = "Spin inside the enclave for that long before sleeping.".into();
            // One ocall sleeps and another wakes.
            Some(Advice { calls: short, ..self.saving("spin", ecall, 2 * short, evidence, action) })
        };
        waits.into_iter().filter_map(advise).collect()
    }
}
