//! Every view that a recording has data for, on one page.

use std::io;

use anyhow::Result;
use coreglass_analysis::hot_code::Reach;
use coreglass_analysis::page::{annotated, flame, heat};
use coreglass_analysis::tables::working_set::WorkingSetKey;
use coreglass_analysis::{Detail, Extra, Sum};
use coreglass_model::caveat::{self, Caveat};
use coreglass_model::page::{Axis, Chart, Marks, Page, Part, Section};
use coreglass_model::table::{Cell, FINDING, Report, Row, Table};

use crate::loaded::Keeps;
use crate::study::{Study, if_any};
use crate::views::{Question, mix, questions, working_set};

/// What a recording must be loaded with for its page.
pub const PAGE_KEEPS: Keeps = Keeps {
    detail: Detail { is_for_accesses: false, accesses: Extra::Lines, touches: true },
    enclave_points: true,
};

/// The order of the sections. One that only a view names comes last.
const ORDER: [&str; 13] = [
    "Findings",
    "Tasks",
    "Interrupts",
    "Flame graph",
    "Functions",
    mix::SECTION,
    "Source and assembly",
    "Memory",
    "Contended lines",
    "Working set",
    "Call latency",
    "Off the CPU",
    "Enclave",
];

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
    study.foresee(shown().filter_map(|(_, question)| question.key.sum).chain([Sum::Stacks]))?;
    let (selection, mut draft) = (study.selection, Draft::default());
    ORDER.into_iter().for_each(|title| _ = draft.parts(title));

    let mut heading = Question::SUMMARY.ask(study)?;
    let stands_out =
        |table: &Table| [FINDING, "stack", "last-calls", "slow-call"].contains(&table.view);
    let findings = draft.parts("Findings");
    findings.extend(
        std::mem::take(&mut heading.tables).into_iter().filter(stands_out).map(Part::Table),
    );
    if findings.is_empty() {
        findings.push(Part::Note("No rule found anything that stands out.".into()));
    }

    let mut flame = flame::Tree::default();
    let stacks = study.stacks(&mut |stack| {
        flame.add(&stack);
        Ok(())
    });
    draft.caveats = if_any(stacks)?.unwrap_or_default();
    draft.parts("Flame graph").extend(flame.finish(&selection.weight()).map(Part::Flame));
    let routines = study.hot_code(Reach::Hottest)?;
    draft.parts("Source and assembly").extend(annotated::parts(
        selection,
        &routines,
        &mut study.sources,
    ));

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
            draft.parts("Working set").extend(intervals.first().map(working_set_chart));
        }
    }
    caveat::merge(&mut heading.caveats, draft.caveats);
    draft.sections.retain(|section| !section.parts.is_empty());
    Ok(Page { heading, sections: draft.sections })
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

fn working_set_chart(table: &Table) -> Part {
    let bar = |rows: &[Row]| {
        let of = |row: &[Cell], key| table.cell(row, key).number().unwrap_or(0.0) as u64;
        let bytes = rows.iter().map(|row| of(row, "bytes")).max().unwrap_or(0);
        ([(of(&rows[0], "start_ns"), 0), (of(&rows[rows.len() - 1], "end_ns"), bytes)], 1.0)
    };
    Part::Chart(Chart {
        title: "Working set over time".into(),
        method: "the most that was touched in an interval, by accessed bits".into(),
        axes: [Axis::Nanoseconds("time"), Axis::Bytes("touched")],
        marks: Marks::Boxes(
            table.rows.chunks(table.rows.len().div_ceil(heat::COLUMNS as usize)).map(bar).collect(),
        ),
    })
}
