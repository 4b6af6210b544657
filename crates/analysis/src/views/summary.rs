//! The default view: what stands out, then the top of each other view.

use std::collections::BTreeMap;

use coreglass_isa::Category;
use coreglass_model::event::ModuleKind;
use coreglass_model::table::{Cell, Column, Table};
use coreglass_model::units::{SECOND, duration, percent};

use super::{FunctionKey, OffCpuKey, Unanswerable, View, functions, mix, off_cpu};
use crate::mix::Grouping;
use crate::{EnclaveKey, Selection, WorkingSetKey};

pub(crate) const TOP_FUNCTIONS: usize = 10;
pub(crate) const TOP_CLASSES: usize = 6;
const TOP_THREADS: usize = 3;
const TOP_CALLS: usize = 8;
const TOP_BESIDE_DATA: usize = 3;
/// Fewer samples than this support no finding.
const MIN_SAMPLES: u64 = 50;
/// A share from which something is worth pointing out.
const NOTABLE: f64 = 0.3;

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
    findings: Vec<String>,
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
    let findings = findings_table([advice, selection.data_findings(), findings].concat());
    let mut tables =
        [vec![findings], of_enclaves, selection.data_tables(View::Summary)?, of_code].concat();
    tables.retain(|table| !table.rows.is_empty());
    Ok(tables)
}

fn findings_table(findings: impl IntoIterator<Item = String>) -> Table {
    Table {
        view: "finding",
        title: "Findings".into(),
        columns: vec![Column::shown("name", "")],
        rows: findings.into_iter().map(|text| vec![Cell::Text(text)]).collect(),
        ..Table::default()
    }
}

/// The first rows, and any later one that holds much of the time, as the mix's kernel row may.
pub(crate) fn top(mut table: Table, count: usize) -> Table {
    let time = table.columns.iter().position(|column| column.key == "time_share");
    let holds_time =
        |row: &Vec<Cell>| time.is_some_and(|time| matches!(row[time], Cell::Share(0.05..)));
    let later = table.rows.split_off(count.min(table.rows.len()));
    table.rows.extend(later.into_iter().filter(holds_time));
    table
}

/// The user function on whose behalf the kernel ran most.
fn busiest_kernel_entry<'a>(selection: &Selection<'a>) -> Option<&'a str> {
    let mut weights: BTreeMap<&str, f64> = BTreeMap::new();
    selection.for_each_stack(|key, frames, tally| {
        let module = selection.catalog.modules.get(&key.leaf.module);
        if module.is_some_and(|module| module.kind() == ModuleKind::Kernel)
            && let Some(user) =
                frames.iter().find(|frame| frame.module != frames[0].module && !frame.inlined)
        {
            *weights.entry(user.name).or_default() += tally.weight;
        }
    });
    weights.into_iter().max_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(name, _)| name)
}

fn findings(selection: &Selection) -> Vec<String> {
    let mut findings = Vec::new();
    if let Some((share @ NOTABLE.., _)) = selection.unsampled_kernel_time() {
        findings.push(format!(
            "{} of the CPU time was in the kernel, and is not in these tables",
            percent(share)
        ));
    }
    if selection.total.count >= MIN_SAMPLES && selection.measures_time() {
        let categories = selection.mix(Grouping::Category).groups;
        for (category, what) in [
            (Category::Divide, "Divides and square roots"),
            (Category::Atomic, "Atomic operations"),
        ] {
            if let Some(shares) =
                categories.get(category.name()).filter(|shares| shares.time >= NOTABLE)
            {
                let (time, count) =
                    (percent(shares.time), percent(shares.instructions.unwrap_or(0.0)));
                findings.push(format!("{what} are {count} of the instructions but hold {time} of the time; see --view functions --by line"));
            }
        }
        if let Some(kernel) = categories.get("[kernel]").filter(|shares| shares.time >= NOTABLE) {
            let entry =
                busiest_kernel_entry(selection).map(|name| format!(", most of all from {name}"));
            findings.push(format!(
                "{} of the time is in the kernel{}",
                percent(kernel.time),
                entry.unwrap_or_default()
            ));
        }
    }
    // Threads that idle beside busy ones are normal, so waits are set against the time running.
    let rate_hz = selection.sources.first().map_or(0, |source| source.rate_hz);
    if let Some(running_ns) = selection.total.count.saturating_mul(SECOND).checked_div(rate_hz) {
        let off_cpu::Time { blocked_ns, preempted_ns, .. } = off_cpu::total(selection);
        let window = &selection.profile.filter.window_ns;
        let elapsed_ns = selection.profile.end_ns.min(window.end).saturating_sub(window.start);
        if blocked_ns > elapsed_ns / 2 && running_ns.saturating_add(preempted_ns) < elapsed_ns / 2 {
            let (running, elapsed) = (duration(running_ns), duration(elapsed_ns));
            findings.push(format!("It mostly waits: about {running} sampled on the CPU in {elapsed}; see --view off-cpu --by stack"));
        }
        if selection.total.count >= MIN_SAMPLES
            && preempted_ns as f64 >= NOTABLE * (preempted_ns as f64 + running_ns as f64)
        {
            let (waited, ran) = (duration(preempted_ns), duration(running_ns));
            findings.push(format!("Threads waited {waited} for a CPU and ran for about {ran}: there is more work than CPUs, or a quota"));
        }
    }
    findings
}
