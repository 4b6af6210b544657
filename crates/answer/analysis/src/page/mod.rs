//! Every view that a recording has data for, on one page.

mod annotated;
mod flame;
mod heat;

use std::io;

pub use annotated::Sources;
use coreglass_model::caveat;
use coreglass_model::flow::Flow;
use coreglass_model::page::{Axis, Chart, Marks, Page, Part, Section};
use coreglass_model::table::{Cell, FINDING, Row, Table};

use crate::hot_code::Reach;
use crate::mix::Grouping;
use crate::{
    EnclaveKey, FlowError, FunctionKey, InterruptKey, MemoryKey, OffCpuKey, SharingKey, Study,
    View, WorkingSetKey, if_any,
};

impl<F: Flow> Study<'_, '_, F> {
    /// The profile must have been [prepared](crate::Profile::prepare_for_page).
    pub fn page(&mut self, sources: &mut dyn Sources) -> Result<Page, FlowError> {
        let mut heading = self.report(View::Summary)?;
        let summary = std::mem::take(&mut heading.tables);
        let of_summary = |views: &[&str]| {
            let tables = summary.iter().filter(|table| views.contains(&table.view));
            Vec::from_iter(tables.cloned().map(Part::Table))
        };
        let mut findings = of_summary(&[FINDING, "stack", "last-calls", "slow-call"]);
        if findings.is_empty() {
            findings.push(Part::Note("No rule found anything that stands out.".into()));
        }
        let (selection, crossed) = (self.selection, self.selection.crossed().ok());
        let mut flame = flame::Tree::default();
        let stacks = if_any(self.stacks(&mut |stack| {
            flame.add(&stack);
            Ok(())
        }))?;
        let flame = Vec::from_iter(flame.finish(&selection.weight()).map(Part::Flame));
        let code = annotated::parts(selection, &self.hot_code(Reach::Hottest)?, sources);

        let mut caveats = stacks.unwrap_or_default();
        let mut tables = |views: &[View]| -> io::Result<Vec<Part>> {
            let mut parts = Vec::new();
            for &view in views {
                let Some(report) = self.report_if_any(view)? else { continue };
                let has_data = |table: &Table| !table.rows.is_empty();
                if report.tables.iter().any(has_data) {
                    caveats.extend(report.caveats);
                }
                parts.extend(report.tables.into_iter().filter(has_data).map(Part::Table));
            }
            Ok(parts)
        };
        let mut intervals = Vec::new();
        if crossed.is_none() {
            intervals = tables(&[View::WorkingSet(WorkingSetKey::Interval)])?;
        }
        let graph = crossed.iter().map(|it| it.graph()).filter(|graph| !graph.nodes.is_empty());
        let charts = crossed.iter().flat_map(|it| it.charts()).map(Part::Chart);
        let mix = [Grouping::Class, Grouping::Extension, Grouping::Mnemonic].map(View::Mix);
        let sections = [
            ("Findings", findings),
            ("Tasks", tables(&[View::Tasks])?),
            (
                "Interrupts",
                tables(&[InterruptKey::Handler, InterruptKey::Masked].map(View::Interrupts))?,
            ),
            ("Flame graph", flame),
            (
                "Functions",
                tables(&[FunctionKey::Function, FunctionKey::Thread].map(View::Functions))?,
            ),
            ("Instruction mix", with_one_method(tables(&mix)?)),
            ("Source and assembly", code),
            (
                "Memory",
                [
                    tables(&[View::Memory(MemoryKey::Object)])?,
                    heat::maps(selection),
                    tables(&[View::Memory(MemoryKey::Line)])?,
                ]
                .concat(),
            ),
            ("Contended lines", tables(&[View::Sharing(SharingKey::Line)])?),
            (
                "Working set",
                [
                    tables(&[View::WorkingSet(WorkingSetKey::Region)])?,
                    working_set_chart(&intervals),
                ]
                .concat(),
            ),
            ("Call latency", tables(&[View::Calls])?),
            ("Off the CPU", tables(&[OffCpuKey::Thread, OffCpuKey::Stack].map(View::OffCpu))?),
            (
                "Enclave",
                [
                    tables(&[View::Enclave(EnclaveKey::Call), View::Advice])?,
                    graph.map(Part::Graph).chain(charts).collect(),
                ]
                .concat(),
            ),
        ];
        caveat::merge(&mut heading.caveats, caveats);
        let sections = sections.into_iter().filter(|(_, parts)| !parts.is_empty());
        Ok(Page {
            heading,
            sections: sections
                .map(|(title, parts)| Section { title: title.into(), parts })
                .collect(),
        })
    }
}

/// Says once what all of the tables would say.
fn with_one_method(mut parts: Vec<Part>) -> Vec<Part> {
    let mut method = None;
    for part in &mut parts {
        if let Part::Table(Table { unit, method: own, .. }) = part {
            method = Some(Part::Note([unit, own].map(std::mem::take).join("; ")));
        }
    }
    method.into_iter().chain(parts).collect()
}

fn working_set_chart(intervals: &[Part]) -> Vec<Part> {
    let [Part::Table(table)] = intervals else { return Vec::new() };
    let bar = |rows: &[Row]| {
        let of = |row: &[Cell], key| table.cell(row, key).number().unwrap_or(0.0) as u64;
        let bytes = rows.iter().map(|row| of(row, "bytes")).max().unwrap_or(0);
        ([(of(&rows[0], "start_ns"), 0), (of(&rows[rows.len() - 1], "end_ns"), bytes)], 1.0)
    };
    vec![Part::Chart(Chart {
        title: "Working set over time".into(),
        method: "the most that was touched in an interval, by accessed bits".into(),
        axes: [Axis::Nanoseconds("time"), Axis::Bytes("touched")],
        marks: Marks::Boxes(
            table.rows.chunks(table.rows.len().div_ceil(heat::COLUMNS as usize)).map(bar).collect(),
        ),
    })]
}
