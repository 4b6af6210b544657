//! The default view: what stands out, then the top of each other view.

use coreglass_model::table::{Cell, Row, Table};

use super::{FunctionKey, OffCpuKey, Unanswerable, View, functions, mix, off_cpu};
use crate::findings::{self, Finding, MIN_SAMPLES, code, system};
use crate::hot_code::Reach;
use crate::mix::Grouping;
use crate::{EnclaveKey, Selection, WorkingSetKey};

pub(crate) const TOP_FUNCTIONS: usize = 10;
pub(crate) const TOP_CLASSES: usize = 6;
const TOP_THREADS: usize = 3;
const TOP_CALLS: usize = 8;
const TOP_BESIDE_DATA: usize = 3;

pub(super) fn tables(selection: &Selection) -> Result<Vec<Table>, Unanswerable> {
    let of_code = vec![
        top(functions::table(selection, FunctionKey::Function), TOP_FUNCTIONS),
        top(mix::table(selection, Grouping::Class), TOP_CLASSES),
        top(off_cpu::table(selection, OffCpuKey::Thread), TOP_THREADS),
    ];
    assemble(selection, findings(selection), of_code)
}

/// Puts the findings first, and then any tables of enclaves and of data, for which those of code make room.
pub(crate) fn assemble(
    selection: &Selection,
    findings: Vec<Finding>,
    mut of_code: Vec<Table>,
) -> Result<Vec<Table>, Unanswerable> {
    let (mut of_enclaves, mut advice) = (Vec::new(), Vec::new());
    if let Ok(crossed) = selection.crossed() {
        of_enclaves.push(top(crossed.table(EnclaveKey::Call)?, TOP_CALLS));
        of_enclaves.push(top(crossed.working_set(WorkingSetKey::Region), TOP_CALLS));
        advice = crossed.findings();
    }
    if selection.is_about_data() || !of_enclaves.is_empty() {
        of_code.iter_mut().for_each(|table| table.rows.truncate(TOP_BESIDE_DATA));
    }
    let findings =
        findings::table(findings::joined([advice, selection.data_findings(), findings].concat()));
    let mut tables =
        [vec![findings], of_enclaves, selection.data_tables(View::Summary)?, of_code].concat();
    tables.retain(|table| !table.rows.is_empty());
    Ok(tables)
}

/// The first rows, and any later one that holds much of the time, as the mix's kernel row may.
pub(crate) fn top(mut table: Table, count: usize) -> Table {
    let time = table.position("time_share");
    let holds_time = |row: &Row| time.is_some_and(|time| matches!(row[time], Cell::Share(0.05..)));
    let later = table.rows.split_off(count.min(table.rows.len()));
    table.rows.extend(later.into_iter().filter(holds_time));
    table
}

fn findings(selection: &Selection) -> Vec<Finding> {
    let mut found = Vec::from_iter(system::unsampled_kernel(selection));
    if selection.total.count >= MIN_SAMPLES && selection.measures_time() {
        let (routines, mix) =
            (selection.hot_code(Reach::Hottest), selection.mix(Grouping::Category));
        found.extend(code::slow_instructions(selection, &routines, &mix));
        found.extend(code::scalar_loops(selection, &routines, "time"));
        found.extend(system::kernel(selection));
    }
    [found, system::waits(selection)].concat()
}
