//! The rules that leave an attacker fewer ways in. They save no time, and hold only for what the
//! run did.

use std::collections::BTreeSet;

use coreglass_model::caveat::Caveat;
use coreglass_model::crossing::Call;
use coreglass_model::event::{Bridge, CallKind, LossCause};
use coreglass_model::order::ordered_set;
use coreglass_model::units::{counted, grouped};

use super::{Advice, Adviser};
use coreglass_analysis::Filter;

impl Adviser<'_, '_> {
    /// Why some calls are not known, so that the lack of one shows nothing.
    pub(super) fn blind_spot(&self) -> Option<Caveat> {
        let profile = self.crossed.selection.profile;
        let Filter { window_ns, threads, functions, .. } = &profile.filter;
        if *window_ns != Filter::default().window_ns || !threads.is_empty() || !functions.is_empty()
        {
            return Some(Caveat::CannotNarrow { is_filtered: true });
        }
        let has_gap = self.crossed.threads().any(|(_, thread)| thread.is_adrift);
        (has_gap || profile.losses.contains_key(&LossCause::EnclaveLog))
            .then_some(Caveat::CannotNarrow { is_filtered: false })
    }

    fn runs(&self, call: Call) -> u64 {
        self.calls.get(&call).map_or(0, |stats| stats.calls)
    }

    /// The ecalls that were made of the enclave, if they are enough to go by.
    pub(super) fn enough_ecalls(&self, enclave: u32) -> Option<u64> {
        let total = self
            .crossed
            .all
            .bridges(enclave, CallKind::Ecall)
            .map(|(&call, _)| self.runs(call))
            .sum();
        (total >= self.minimum(CallKind::Ecall) && self.blind_spot().is_none()).then_some(total)
    }

    pub(super) fn is_unused(&self, ecall: Call) -> bool {
        self.runs(ecall) == 0 && !self.is_sdks(ecall)
    }

    pub(super) fn can_be_private(&self, ecall: Call) -> bool {
        let nested: u64 = self.calls.get(&ecall).map_or(0, |stats| stats.gates.values().sum());
        let is_public = self.crossed.is_named(ecall)
            && self.crossed.bridge(ecall).is_some_and(|bridge| !bridge.is_private);
        is_public && nested == self.runs(ecall) && nested >= self.minimum(CallKind::Ecall)
    }

    /// The ecalls that were made inside an ocall, if that ran often enough to go by.
    pub(super) fn needed_by(&self, ocall: Call) -> Option<BTreeSet<Call>> {
        (self.runs(ocall) >= self.minimum(CallKind::Ocall)).then(|| {
            let ecalls =
                self.crossed.all.bridges(ocall.enclave, CallKind::Ecall).map(|(&call, _)| call);
            ecalls
                .filter(|ecall| {
                    self.calls
                        .get(ecall)
                        .is_some_and(|stats| stats.gates.contains_key(&ocall.index))
                })
                .collect()
        })
    }

    pub(super) fn advise_on_exposure(&self, all: &mut Vec<Advice>) {
        let mut advise = |rule, call, evidence, action| {
            all.push(Advice {
                rule,
                subject: Ok(call),
                calls: self.runs(call),
                saving_ns: 0,
                evidence,
                action,
            });
        };
        for &enclave in ordered_set(self.crossed.all.originals.values()) {
            let Some(total) = self.enough_ecalls(enclave) else { continue };
            for (&ecall, _) in self.crossed.all.bridges(enclave, CallKind::Ecall) {
                if self.is_unused(ecall) {
                    let evidence = format!("It was never called, in {}.", counted(total, "ecall"));
                    advise(
                        "unused",
                        ecall,
                        evidence,
                        "Remove it, if no other run needs it.".into(),
                    );
                } else if self.can_be_private(ecall) {
                    let evidence =
                        format!("All its {} runs are inside ocalls.", grouped(self.runs(ecall)));
                    advise("private", ecall, evidence, "Take public off it.".into());
                }
            }
            for (&ocall, bridge) in self.crossed.all.bridges(enclave, CallKind::Ocall) {
                self.allow(ocall, bridge)
                    .into_iter()
                    .for_each(|(evidence, action)| advise("allow", ocall, evidence, action));
            }
            let calls = [CallKind::Ecall, CallKind::Ocall]
                .map(|kind| self.crossed.all.bridges(enclave, kind));
            for (&call, _) in calls.into_iter().flatten().filter(|(call, _)| !self.is_sdks(**call))
            {
                let Some(declared) =
                    self.declaration(call).filter(|declaration| !declaration.unchecked.is_empty())
                else {
                    continue;
                };
                let evidence = format!(
                    "{} passes {} as user_check, with no copy and no check.",
                    declared.place,
                    declared.unchecked.join(", ")
                );
                let action = match call.kind {
                    CallKind::Ecall => {
                        "Use in or out, or check it with sgx_is_outside_enclave and read it only once."
                    }
                    CallKind::Ocall => {
                        "Use in or out, or make sure that it never points into the enclave."
                    }
                };
                advise("user_check", call, evidence, action.into());
            }
        }
    }

    fn allow(&self, ocall: Call, bridge: &Bridge) -> Option<(String, String)> {
        let needed = self.needed_by(ocall)?;
        let list = |calls: &mut dyn Iterator<Item = Call>| {
            Vec::from_iter(calls.map(|call| self.name(call))).join(", ")
        };
        let (runs, names) = (grouped(self.runs(ocall)), list(&mut needed.iter().copied()));
        let evidence = if self.crossed.enclave(ocall.enclave)?.has_allow_lists {
            let allowed =
                bridge.allowed.iter().map(|&index| Call { kind: CallKind::Ecall, index, ..ocall });
            let spare = Some(list(&mut allowed.filter(|ecall| !needed.contains(ecall))))
                .filter(|list| !list.is_empty())?;
            format!("It allows {spare}, which none of its {runs} runs made.")
        } else {
            needed.first()?;
            format!(
                "Its {runs} runs made no other ecalls; what it allows now is unknown without --edl."
            )
        };
        Some((
            evidence,
            if needed.is_empty() {
                "Remove its allow list.".into()
            } else {
                format!("Give it allow({names}).")
            },
        ))
    }
}
