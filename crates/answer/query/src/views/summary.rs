//! The default view: what stands out, then the top of each other view.

use anyhow::Result;
use coreglass_analysis::findings::{self, Finding, Rule};
use coreglass_analysis::heap::{self, HeapKey};
use coreglass_analysis::locks::{self, LockKey};
use coreglass_analysis::mix::Grouping;
use coreglass_analysis::tables::memory::{self, MemoryKey};
use coreglass_analysis::tables::off_cpu::{self, OffCpuKey};
use coreglass_analysis::tables::sharing::{self, SharingKey};
use coreglass_analysis::tables::working_set::{self, WorkingSetKey};
use coreglass_analysis::tables::{functions, mix};
use coreglass_analysis::{Extra, FunctionKey, Selection};
use coreglass_enclave_analysis::{Crossed, EnclaveKey};
use coreglass_firmware::InterruptKey;
use coreglass_model::caveat::Effect;
use coreglass_model::table::Report;
use coreglass_model::table::{Cell, Row, Table};

use super::descriptor::{Key, View};
use crate::loaded::Keeps;
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "summary",
    about: "Findings, and the top of each view",
    needs_function: false,
    keys: &[Key::new("", answer).keeping(Keeps::of_accesses(false, Extra::Lines))],
};

const TOP_FUNCTIONS: usize = 10;
const TOP_CLASSES: usize = 6;
const TOP_THREADS: usize = 3;
const TOP_CONTEXTS: usize = 6;
const TOP_CALLEES: usize = 24;
const TOP_FRAMES: usize = 8;
const TOP_ENCLAVE_CALLS: usize = 8;
const TOP_OBJECTS: usize = 6;
const TOP_LINES: usize = 3;
const TOP_SITES: usize = 6;
const TOP_LOCKS: usize = 3;
const TOP_REGIONS: usize = 5;
/// The tables of code make room for any of enclaves or of data.
const TOP_BESIDE_DATA: usize = 3;

const DOUBTS: &[Effect] =
    &[Effect::StacksDoubtful, Effect::NamesMissing, Effect::DataDoubtful, Effect::Fallback];

fn answer(study: &mut Study) -> Result<Report> {
    let (selection, crossed) = (study.selection, study.enclaves().ok());
    let (found_in_code, mut of_code) =
        if study.traced.is_some() { of_trace(study)? } else { of_samples(selection) };
    let (mut found, mut tables) = (Vec::new(), Vec::new());
    if let Some(crossed) = &crossed {
        found = crossed.findings();
        tables.push(top(crossed.table(EnclaveKey::Call)?, TOP_ENCLAVE_CALLS));
        tables.push(top(crossed.working_set(WorkingSetKey::Region), TOP_ENCLAVE_CALLS));
    }
    if selection.has_accesses()
        || selection.has_working_set()
        || selection.has_heap()
        || crossed.is_some()
    {
        of_code.iter_mut().for_each(|table| table.rows.truncate(TOP_BESIDE_DATA));
    }
    found.extend(
        [sharing::findings(selection), memory::findings(selection), found_in_code].concat(),
    );
    tables.insert(0, findings::table(findings::joined(found)));
    tables.push(top(heap::table(selection, HeapKey::Site), TOP_SITES));
    tables.push(top(memory::table(selection, MemoryKey::Object), TOP_OBJECTS));
    tables.push(top(sharing::tables(selection, SharingKey::Line).swap_remove(0), TOP_LINES));
    tables.push(top(working_set::table(selection, WorkingSetKey::Region), TOP_REGIONS));
    tables.extend(of_code);
    tables.retain(|table| !table.rows.is_empty());
    let mut caveats = memory::caveats(selection);
    if selection.has_working_set() {
        caveats.extend(working_set::caveats(selection));
    }
    let footing = Footing { counts_selected: true, caveats, ..Footing::doubting(DOUBTS) };
    match crossed.filter(|_| study.traced.is_none()) {
        Some(crossed) => with_enclaves(study, &crossed, tables, footing),
        None => study.report(tables, footing),
    }
}

fn of_samples(selection: &Selection) -> (Vec<Finding>, Vec<Table>) {
    let found = coreglass_analysis::rules::of_samples(selection);
    let mut tables = vec![
        top(functions::table(selection, FunctionKey::Function), TOP_FUNCTIONS),
        top(mix::table(selection, Grouping::Class), TOP_CLASSES),
        top(off_cpu::table(selection, OffCpuKey::Thread), TOP_THREADS),
    ];
    // Any program with threads has a few waits for locks.
    if found.iter().any(|finding| matches!(finding.rule, Rule::ContendedLock | Rule::Deadlock)) {
        tables.push(top(locks::table(selection, LockKey::Lock), TOP_LOCKS));
    }
    (found, tables)
}

fn of_trace(study: &mut Study) -> Result<(Vec<Finding>, Vec<Table>)> {
    let (firmware, traced) = (study.firmware(), study.trace()?);
    let ((mut found, last_calls), mut tables) = (traced.endings()?, Vec::new());
    if let Ok(firmware) = firmware {
        found.extend(firmware.findings());
        tables.extend(
            Some(top(firmware.tasks(), TOP_CONTEXTS)).filter(|tasks| tasks.rows.len() != 1),
        );
        tables.push(top(firmware.interrupts(InterruptKey::Handler), TOP_CONTEXTS));
    }
    for table in last_calls {
        let most = if table.view == "slow-call" { TOP_CALLEES } else { TOP_FRAMES };
        tables.push(top(table, most));
    }
    tables.push(top(traced.own_costs()?, TOP_FUNCTIONS));
    tables.push(top(traced.mix(Grouping::Class)?, TOP_CLASSES));
    found.extend(traced.code_findings()?);
    Ok((found, tables))
}

/// A heading that tells of enclave calls first, and of samples if any were taken.
fn with_enclaves(
    study: &Study,
    crossed: &Crossed,
    tables: Vec<Table>,
    footing: Footing,
) -> Result<Report> {
    let (selection, of_data) = (study.selection, footing.caveats.clone());
    let Report { totals, method, tables, .. } = study.report(tables, footing)?;
    let general = selection.caveats(totals.selected_samples > 0);
    let caveats = [of_data, crossed.own_caveats(), crossed.unmeasured(), general].concat();
    let (amount, method) = match selection.is_sampled() {
        true => (
            format!("{}, {}", crossed.amount(), Selection::amount_of_samples(&totals)),
            format!("{}; {method}", crossed.method()),
        ),
        false => (crossed.amount(), crossed.method()),
    };
    Ok(Report { method, caveats, tables, ..selection.bare_heading(amount, totals) })
}

/// The first rows, and any later one that holds much of the time, as the mix's kernel row may.
fn top(mut table: Table, count: usize) -> Table {
    let time = table.position("time_share");
    let holds_time = |row: &Row| time.is_some_and(|time| matches!(row[time], Cell::Share(0.05..)));
    let later = table.rows.split_off(count.min(table.rows.len()));
    table.rows.extend(later.into_iter().filter(holds_time));
    table
}
