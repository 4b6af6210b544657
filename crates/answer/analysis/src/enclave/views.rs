//! Which table answers which question about enclaves.

use coreglass_model::table::{Report, Table};

use super::Crossed;
use crate::{Unanswerable, View};

/// What a row of the enclave view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EnclaveKey {
    /// An ecall or an ocall.
    Call,
    /// An enclave.
    Enclave,
    /// A call, with one of its callers.
    Caller,
    /// A thread.
    Thread,
    /// A thread's waits for locks in one ecall, with the thread that woke it.
    Wait,
    /// A range of one call's lengths.
    Histogram,
    /// One run of a call.
    Scatter,
    /// A page that left or entered the EPC.
    Page,
    /// A signal, with the thread that got it.
    Signal,
}

impl Crossed<'_, '_> {
    pub(crate) fn table(&self, key: EnclaveKey) -> Result<Table, Unanswerable> {
        let table = match key {
            EnclaveKey::Call => self.by_call(),
            EnclaveKey::Enclave => self.by_enclave(),
            EnclaveKey::Caller => self.by_caller(),
            EnclaveKey::Thread => self.by_thread(),
            EnclaveKey::Wait => self.by_wait(),
            EnclaveKey::Histogram => self.histograms(),
            EnclaveKey::Scatter => self.scatter(),
            EnclaveKey::Page => self.by_page()?,
            EnclaveKey::Signal => self.by_signal(),
        };
        Ok(Table { view: "enclave", ..table })
    }

    pub(crate) fn report(&self, view: View) -> Result<Report, Unanswerable> {
        let (tables, notes) = match view {
            View::Enclave(key @ (EnclaveKey::Call | EnclaveKey::Enclave)) => {
                (vec![self.table(key)?], self.unmeasured())
            }
            View::Enclave(key) => (vec![self.table(key)?], Vec::new()),
            View::WorkingSet(key) => (vec![self.working_set(key)], self.working_set_caveats()),
            _ => self.advice_tables(),
        };
        let totals = self.selection.totals();
        Ok(Report {
            failures: Vec::new(),
            view: view.name(),
            target: self.selection.profile.session.target.clone(),
            facts: self.selection.facts(self.amount(), &totals),
            method: if matches!(view, View::WorkingSet(_)) {
                "counts, not samples".into()
            } else {
                self.method()
            },
            caveats: [self.caveats(), notes].concat(),
            totals,
            tables,
        })
    }
}
