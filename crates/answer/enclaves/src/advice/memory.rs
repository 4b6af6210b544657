//! The rule on paging, from what was seen or else from the working set.

use std::collections::BTreeMap;

use coreglass_model::crossing::Call;
use coreglass_model::event::{CallKind, ENCLAVE_PAGE};
use coreglass_model::units::{counted, grouped, size};

use super::{Advice, Adviser};

/// An assumption: a fault, an eviction and a load, at about the cost of a crossing each.
const PAGE_IN_NS: u64 = 12_000;
const ACTION: &str = "Keep less in the enclave, or work on it in blocks that fit.";

#[derive(Default)]
struct Thrashing {
    pages: u64,
    /// Loads after a page's first.
    reloads: u64,
}

impl Adviser<'_, '_> {
    pub(super) fn advise_on_memory(&self, all: &mut Vec<Advice>) {
        let mut calls: BTreeMap<Call, Thrashing> = BTreeMap::new();
        for page in self.crossed.all.pages.values().filter(|page| page.load_count() > 1) {
            // The first load is put down to the call that needed the page most.
            let busiest =
                page.loads.iter().max_by_key(|&(call, count)| (count, call)).map(|most| most.0);
            for (call, loads) in
                page.loads.iter().filter(|(call, _)| self.crossed.calls.contains_key(call))
            {
                let thrashing = calls.entry(self.original(*call)).or_default();
                thrashing.pages += 1;
                thrashing.reloads += loads - u64::from(Some(call) == busiest);
            }
        }
        calls.retain(|_, thrashing| thrashing.reloads >= self.minimum(CallKind::Ecall));
        all.extend(calls.into_iter().map(|(call, Thrashing { pages, reloads })| Advice {
            rule: "paging",
            subject: Ok(call),
            calls: self.calls.get(&call).map_or(0, |stats| stats.calls),
            saving_ns: reloads.saturating_mul(PAGE_IN_NS),
            evidence: format!(
                "It loaded {} ({}) back into the EPC {} more times after they were evicted.",
                counted(pages, "page"),
                size(pages * ENCLAVE_PAGE),
                grouped(reloads)
            ),
            action: ACTION.into(),
        }));
        let unmeasured =
            self.crossed.enclaves().filter(|enclave| !self.crossed.has_paging(enclave.id));
        all.extend(unmeasured.filter_map(|enclave| self.overflow(enclave.id)));
    }

    fn overflow(&self, enclave: u32) -> Option<Advice> {
        let (pages, epc_bytes) =
            (self.crossed.touched(enclave)?.touched, self.crossed.epc_bytes(enclave)?);
        let excess = pages.saturating_sub(epc_bytes / ENCLAVE_PAGE);
        let calls = self.crossed.calls.iter().filter(|(call, _)| call.enclave == enclave);
        (excess >= self.minimum(CallKind::Ecall)).then(|| Advice {
            rule: "paging",
            subject: Err(enclave),
            calls: calls.map(|(_, stats)| stats.calls).sum(),
            saving_ns: excess.saturating_mul(PAGE_IN_NS),
            evidence: format!(
                "It touched {}, and the EPC has {}; the saving is for each pass over that data.",
                size(pages.saturating_mul(ENCLAVE_PAGE)),
                size(epc_bytes)
            ),
            action: ACTION.into(),
        })
    }
}
