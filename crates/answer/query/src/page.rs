//! Every view that a recording has data for, on one page.

use std::io;

use anyhow::Result;
use coreglass_analysis::heap::HeapKey;
use coreglass_analysis::page::heat;
use coreglass_analysis::tables::working_set::WorkingSetKey;
use coreglass_analysis::{Detail, Extra, FunctionKey, Sum};
use coreglass_model::caveat::{self, Caveat};
use coreglass_model::page::{Axis, Chart, Finding, Marks, Page, Part, Section};
use coreglass_model::table::{Cell, FINDING, Report, Row, Table};

use crate::loaded::Keeps;
use crate::study::{Study, if_any};
use crate::views::{Question, heap, mix, questions, working_set};

/// What a recording must be loaded with for its page.
pub const PAGE_KEEPS: Keeps = Keeps {
    detail: Detail { is_for_accesses: false, accesses: Extra::Lines, touches: true },
    enclave_points: true,
};

/// The order of the sections. One that only a view names comes last.
const ORDER: [&str; 15] = [
    "Findings",
    "Explore",
    "Tasks",
    "Interrupts",
    "Locks",
    "Heap",
    "Memory",
    "Contended lines",
    "Working set",
    "Enclave",
    "Off the CPU",
    "Threads",
    mix::SECTION,
    "Branches",
    "Call latency",
];

/// The section that has the figures behind a rule's findings.
fn evidence_of(rule: &str) -> &'static str {
    match rule {
        "scalar-loop" | "divide" | "atomic" => mix::SECTION,
        "mispredicted-branch" => "Branches",
        "waits-on-object" | "remote-pages" => "Memory",
        "false-sharing" | "true-sharing" => "Contended lines",
        "enclave-crossings" => "Enclave",
        "starved-task" | "missed-deadline" | "stack-limit" => "Tasks",
        "masked" => "Interrupts",
        "priority-inversion" | "deadlock" | "contended-lock" => "Locks",
        "heap-growth" | "heap-churn" => "Heap",
        "blocked" | "preempted" => "Off the CPU",
        _ => "Explore",
    }
}

#[derive(Default)]
struct Draft {
    sections: Vec<Section>,
    caveats: Vec<Caveat>,
}

impl Draft {
    fn parts(&mut self, title: &str) -> &mut Vec<Part> {
        let index =
            self.sections.iter().position(|section| section.title == title).unwrap_or_else(|| {
                self.sections.push(Section { title: title.into(), parts: Vec::new() });
                self.sections.len() - 1
            });
        &mut self.sections[index].parts
    }

    /// The tables that have rows. If there are any, the report's caveats go on the page.
    fn tables(&mut self, answer: Result<Report>) -> io::Result<Vec<Table>> {
        let Report { mut tables, caveats, .. } = if_any(answer)?.unwrap_or_default();
        tables.retain(|table| !table.rows.is_empty());
        self.caveats.extend(caveats.into_iter().filter(|_| !tables.is_empty()));
        Ok(tables)
    }
}

/// The page of a recording that was loaded with [`PAGE_KEEPS`].
pub fn page(study: &mut Study) -> Result<Page> {
    let shown = || questions().filter_map(|question| Some((question.key.section?, question)));
    let (selection, mut draft) = (study.selection, Draft::default());
    let grid = selection.grid();
    study.use_grid(grid);
    let sums = shown().filter_map(|(_, question)| question.key.sum);
    study.foresee(sums.chain([Sum::Stacks, Sum::Totals(FunctionKey::Module)]))?;
    ORDER.into_iter().for_each(|title| _ = draft.parts(title));
    let mut heading = Question::SUMMARY.ask(study)?;

    let explored = study
        .explore(grid)
        .and_then(|builder| builder.finish_with_code(study.traced.as_mut(), &mut study.sources));
    if let Some(explorer) = if_any(explored)?.flatten() {
        draft.parts("Explore").push(Part::Explorer(explorer.into()));
    }
    if let Some(traced) = study.traced.as_mut().filter(|_| !selection.profile.is_emulated()) {
        let branches = if_any(traced.branches_in_brief())?.filter(|table| !table.rows.is_empty());
        draft.parts("Branches").extend(branches.map(Part::Table));
    }
    for (title, question) in shown() {
        let tables = draft.tables(question.ask(study))?;
        draft.parts(title).extend(tables.into_iter().map(Part::Table));
    }
    say_method_once(draft.parts(mix::SECTION));
    let memory = draft.parts("Memory");
    let after_objects = memory.len().min(1);
    memory.splice(after_objects..after_objects, heat::maps(selection));
    match study.enclaves() {
        Ok(crossed) => {
            let graph = Some(crossed.graph()).filter(|graph| !graph.nodes.is_empty());
            let charts = crossed.charts().into_iter().map(Part::Chart);
            draft.parts("Enclave").extend(graph.map(Part::Graph).into_iter().chain(charts));
        }
        Err(_) => {
            let intervals = draft.tables(working_set::answer(study, WorkingSetKey::Interval))?;
            let method = "the most that was touched in an interval, by accessed bits";
            draft.parts("Working set").extend(
                intervals.first().map(|table| over_time(table, "Working set over time", method)),
            );
        }
    }
    let sizes = draft.tables(heap::answer(study, HeapKey::Time))?;
    let method = "the most that was held in an interval, by all threads and processes";
    draft
        .parts("Heap")
        .extend(sizes.first().map(|table| over_time(table, "Heap over time", method)));
    let findings = findings(std::mem::take(&mut heading.tables), &draft.sections);
    draft.parts("Findings").extend(findings);
    caveat::merge(&mut heading.caveats, draft.caveats);
    draft.sections.retain(|section| !section.parts.is_empty());
    Ok(Page {
        heading,
        scope: selection.profile.filter.in_words(),
        span_ns: selection.span_ns(),
        sections: draft.sections,
    })
}

/// What stands out in a summary's tables, with links to those of the `sections` that are not empty.
fn findings(tables: Vec<Table>, sections: &[Section]) -> Vec<Part> {
    let mut parts = Vec::new();
    for table in tables {
        if ["stack", "last-calls", "slow-call"].contains(&table.view) {
            parts.push(Part::Table(table));
            continue;
        }
        parts.extend(table.rows.iter().filter(|_| table.view == FINDING).map(|row| {
            let text = |key| {
                if let Cell::Text(text) = table.cell(row, key) { Some(text.clone()) } else { None }
            };
            let title = evidence_of(&text("rule").unwrap_or_default());
            let is_there =
                sections.iter().any(|section| section.title == title && !section.parts.is_empty());
            Part::Finding(Finding {
                claim: text("name").unwrap_or_default(),
                source: text("source"),
                function: row.function(),
                action: text("action").unwrap_or_default(),
                section: is_there.then(|| title.into()),
            })
        }));
    }
    if parts.is_empty() {
        parts.push(Part::Note("No rule found anything that stands out.".into()));
    }
    parts
}

/// Says at the head of the parts what each of their tables would say.
fn say_method_once(parts: &mut Vec<Part>) {
    let mut method = None;
    for part in &mut *parts {
        if let Part::Table(Table { unit, method: own, .. }) = part {
            method = Some(Part::Note([unit, own].map(std::mem::take).join("; ")));
        }
    }
    parts.splice(..0, method);
}

/// Of a table of intervals with their sizes.
fn over_time(table: &Table, title: &str, method: &str) -> Part {
    let bar = |rows: &[Row]| {
        let of = |row: &[Cell], key| table.cell(row, key).number().unwrap_or(0.0) as u64;
        let bytes = rows.iter().map(|row| of(row, "bytes")).max().unwrap_or(0);
        [(of(&rows[0], "start_ns"), 0), (of(&rows[rows.len() - 1], "end_ns"), bytes)]
    };
    Part::Chart(Chart {
        title: title.into(),
        method: method.into(),
        axes: [Axis::Time("time"), Axis::Bytes("size")],
        marks: Marks::Bars(
            table.rows.chunks(table.rows.len().div_ceil(heat::COLUMNS as usize)).map(bar).collect(),
        ),
    })
}
