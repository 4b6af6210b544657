//! A comparison as a page: what got worse and what got better, both runs' stacks in one tree, and then the tables.

use std::collections::BTreeMap;

use coreglass_model::explorer::{Explorer, Measure, Second, Weighed};
use coreglass_model::page::{Change, Changes, Page, Part, Section};
use coreglass_model::stacks::{FunctionId, Weight};
use coreglass_model::table::{Cell, Report, Row, TOTAL, Table};

use super::pairing::Pairing;
use super::{Side, middle};
use crate::page::weights::{Cells, Paths, ROOT, Room, whole_figures};

/// Of each figure, in each direction.
const MOST_CHANGES: usize = 6;

/// `report` is what [`super::compare`] made of these `runs`, and `drift` what it allowed for.
pub fn page(mut report: Report, runs: [&[Side]; 2], drift: f64) -> Page {
    let changes = [true, false].map(|are_worse| {
        Part::Changes(Changes { are_worse, rows: changes(&report.tables, are_worse) })
    });
    report.tables.iter_mut().for_each(put_change_first);
    let explorer =
        explorer(runs.map(middle), drift).map(|explorer| Part::Explorer(explorer.into()));
    let (mut page, mut sections) =
        (Page::from(report), vec![Section { title: "At a glance".into(), parts: changes.into() }]);
    sections.extend(explorer.map(|part| Section { title: "Explore".into(), parts: vec![part] }));
    // A view has a table for each of its figures.
    for Section { title, parts } in page.sections.drain(..) {
        match sections.last_mut().filter(|last| last.title == title) {
            Some(last) => last.parts.extend(parts),
            None => sections.push(Section { title, parts }),
        }
    }
    Page { sections, ..page }
}

/// A narrow window has room for a row's name and two numbers.
fn put_change_first(table: &mut Table) {
    let [Some(first), Some(last)] = ["before", "change_share"].map(|key| table.position(key))
    else {
        return;
    };
    table.columns[first..=last].rotate_right(2);
    table.rows.iter_mut().for_each(|row| row.cells[first..=last].rotate_right(2));
}

/// By each view's first figure. A mix, or a share of vector instructions, is neither better nor worse.
fn changes(tables: &[Table], are_worse: bool) -> Vec<Change> {
    let firsts = tables.chunk_by(|a, b| a.view == b.view).map(|figures| &figures[0]);
    let mut all = Vec::new();
    for table in firsts.filter(|table| ![TOTAL, "mix", "vector"].contains(&table.view)) {
        let verdict = Cell::from(if are_worse { "more" } else { "less" });
        let size = |row: &Row| table.cell(row, "change").number().map_or(0.0, f64::abs);
        let largest = table.rows.iter().map(size).fold(f64::MIN_POSITIVE, f64::max);
        all.extend(
            table
                .rows
                .iter()
                .filter(|row| *table.cell(row, "verdict") == verdict)
                .take(MOST_CHANGES)
                .map(|row| {
                    let by =
                        Some(table.cell(row, "change_share")).filter(|&by| *by != Cell::Missing);
                    Change {
                        name: if let Cell::Text(name) = table.cell(row, "name") {
                            name.clone()
                        } else {
                            String::new()
                        },
                        function: row.function(),
                        section: table.title.clone(),
                        amount: format!(
                            "{} {}{}",
                            table.cell(row, "change"),
                            table.unit,
                            by.map(|by| format!(" ({by})")).unwrap_or_default()
                        ),
                        size: size(row) / largest,
                    }
                }),
        );
    }
    all
}

/// Functions have the places of their pairs for ids.
fn explorer(sides: [&Side; 2], drift: f64) -> Option<Explorer> {
    let (pairing, explorers) =
        (Pairing::of(sides), [sides[0].explorer.as_ref()?, sides[1].explorer.as_ref()?]);
    let (mut paths, mut cells, mut functions) =
        (Paths::default(), Cells::default(), BTreeMap::new());
    let (mut others, mut sample_weight) = (BTreeMap::new(), 0.0f64);
    for (side, explorer) in explorers.into_iter().enumerate() {
        let mut shared = |number: u32| {
            let (name, module) = &explorer.functions[&number];
            let next = pairing.pairs.len() + others.len();
            let place = if module.is_some() {
                pairing.place(side, FunctionId(number))
            } else {
                *others.entry(name).or_insert(next)
            };
            let named = || {
                pairing
                    .pairs
                    .get(place)
                    .map_or((name.clone(), None), |pair| (pair.label.clone(), pair.module.clone()))
            };
            functions.entry(place as u32).or_insert_with(named);
            place as u32
        };
        let (stacks, mut nodes, mut path) = (&explorer.measures[0].stacks, vec![ROOT], vec![ROOT]);
        for &(depth, function) in &stacks.nodes[1..] {
            let node = paths.child(path[depth as usize - 1], shared(function));
            path.splice(depth as usize.., [node]);
            nodes.push(node);
        }
        for cell in &stacks.cells {
            let weights = if side == 0 { [0, cell.weights[0]] } else { [cell.weights[0], 0] };
            cells.add(Weighed { node: nodes[cell.node as usize], weights, ..Weighed::default() });
        }
        let (whole, samples) = (
            whole_figures(stacks).values().map(|[own, ..]| *own as f64).sum::<f64>(),
            sides[side].heading.totals.selected_samples,
        );
        sample_weight = sample_weight.max(stacks.floor as f64).max(if samples > 0 {
            whole / samples as f64
        } else {
            0.0
        });
    }
    let [before, after] = explorers.map(|explorer| &explorer.measures[0]);
    let has_stacks = before.has_stacks && after.has_stacks;
    let mut method = String::from(if has_stacks {
        "A box is as wide as both runs together. Red costs more after than before and blue less, the stronger the larger the change; grey is the same, or within noise."
    } else {
        "Counts have no stacks."
    });
    if before.stacks.floor + after.stacks.floor > 0 {
        method += " To keep the page small, rare stacks were thinned: a sample of them stands for all. The tables further down are not affected.";
    }
    let name = |place| functions.get(&place).map_or("", |(name, _): &(String, _)| name);
    let stacks = cells.finish(&paths, Room { nodes: usize::MAX, cells: usize::MAX }, &name, &|_| 0);
    let (title, unit) = (after.title.clone(), after.unit.clone());
    let measure = Measure {
        key: after.key,
        title,
        unit,
        method,
        is_timed: false,
        has_stacks,
        second: Some(Second::Before),
        stacks,
        ..Measure::default()
    };
    let drift = if sides[0].weight == Weight::Instructions { 0.0 } else { drift };
    Some(Explorer {
        functions,
        measures: vec![measure],
        noise: Some((sample_weight, drift)),
        ..Explorer::default()
    })
}
