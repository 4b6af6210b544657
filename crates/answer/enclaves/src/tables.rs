//! Which table answers which question about enclaves.

use coreglass_model::caveat::Caveat;
use coreglass_model::table::{Report, Table};

use super::Crossed;
use crate::Lacking;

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
    /// The table whose rows are that.
    pub fn table(&self, key: EnclaveKey) -> Result<Table, Lacking> {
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

    /// Heads tables of enclaves, whose own caveats are `notes`.
    pub fn report(&self, tables: Vec<Table>, notes: Vec<Caveat>) -> Report {
        let heading = self.selection.bare_heading(self.amount(), self.selection.totals());
        Report {
            method: self.method(),
            caveats: [self.caveats(), notes].concat(),
            tables,
            ..heading
        }
    }
}
