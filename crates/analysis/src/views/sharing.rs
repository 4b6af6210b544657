//! Cache lines that threads fight over, and who does what in each.

use coreglass_model::event::AddressOrigin;
use coreglass_model::table::{Cell, Column, DETAIL, Table};
use coreglass_model::units::{counted, percent};

use super::memory::{accesses, operation};
use crate::Selection;
use crate::findings::Finding;
use crate::memory::Evidence;
use crate::memory::sharing::{Line, Part};

/// The lines whose parts text shows under the main table, and how many parts of each.
const DETAILED_LINES: usize = 3;
const DETAILED_PARTS: usize = 8;
/// A line that holds this share is worth a finding.
const NOTABLE: f64 = 0.05;

/// What a row of the sharing view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharingKey {
    /// A cache line.
    Line,
    /// One thread's accesses to one offset of a line, from one instruction.
    Offset,
}

struct Contended<'a> {
    pid: u32,
    address: u64,
    line: &'a Line,
    /// Largest first.
    parts: Vec<Part>,
    name: String,
    kind: &'static str,
    confidence: &'static str,
}

struct Sharing<'s, 'a> {
    selection: &'s Selection<'a>,
    lines: Vec<Contended<'a>>,
    whole: f64,
}

fn distinct(texts: impl Iterator<Item = String>) -> String {
    let mut seen = Vec::new();
    texts.for_each(|text| seen.extend((!seen.contains(&text)).then_some(text)));
    seen.join(", ")
}

impl<'s, 'a> Sharing<'s, 'a> {
    fn find(selection: &'s Selection<'a>) -> Self {
        let contended = |(&(pid, address), line): (&(u32, u64), &'a Line)| {
            let confidence = line.confidence()?;
            line.parts.iter().find(|part| selection.has_access(&part.place))?;
            let mut parts = line.parts.clone();
            parts.sort_by(|a, b| b.weight.total_cmp(&a.weight).then(a.offset.cmp(&b.offset)));
            let mut by_offset: Vec<_> =
                parts.iter().map(|part| (part.offset, part.object)).collect();
            by_offset.sort_unstable();
            let name = |(_, object)| selection.object_name(object, AddressOrigin::Computed).text;
            let name = distinct(by_offset.into_iter().map(name));
            let kind = if line.is_truly_shared() { "true" } else { "false" };
            Some(Contended { pid, address, line, parts, name, kind, confidence })
        };
        let mut lines: Vec<_> =
            selection.profile.memory.lines.all.iter().filter_map(contended).collect();
        lines.sort_by(|a, b| {
            b.line
                .weight()
                .total_cmp(&a.line.weight())
                .then((a.pid, a.address).cmp(&(b.pid, b.address)))
        });
        let all = selection.profile.memory.sampled.iter();
        let weights =
            all.filter(|(key, _)| key.origin != AddressOrigin::NoAccess).map(|(_, it)| it.weight);
        // Filters choose lines, and a line is always shown with all of its threads.
        let mut weights = Vec::from_iter(weights);
        weights.sort_by(f64::total_cmp);
        Self { selection, lines, whole: weights.iter().sum() }
    }

    fn tid(&self, thread: u32) -> u32 {
        self.selection.catalog.threads.get(&thread).map_or(0, |thread| thread.tid)
    }

    /// The source line, or without one the function.
    fn source(&self, part: &Part) -> String {
        let frame = self.selection.frames.at(part.place.leaf)[0];
        if frame.line.file.is_empty() { frame.name.into() } else { frame.line.to_string() }
    }

    fn table(&self, columns: Vec<Column>, rows: Vec<Vec<Cell>>) -> Table {
        let (method, unit) = match self.selection.evidence() {
            Evidence::Hardware => {
                ("measured: loads that took their line from another core", "share of latency")
            }
            _ => (
                "suspected: threads were sampled on the line at once, on different CPUs, while one wrote",
                "share of the time on loads and stores",
            ),
        };
        let title = "Contended cache lines".into();
        Table { view: "sharing", title, method: method.into(), unit: unit.into(), columns, rows }
    }

    fn by_line(&self) -> Table {
        let row = |found: &Contended| {
            let mut offsets: Vec<_> = found.parts.iter().map(|part| part.offset).collect();
            offsets.sort_unstable();
            let threads = found.line.threads();
            let is_measured = self.selection.evidence() == Evidence::Hardware;
            vec![
                found.kind.into(),
                found.confidence.into(),
                Cell::Text(format!("{:#x}", found.address)),
                found.name.as_str().into(),
                Cell::share(found.line.weight(), self.whole),
                Cell::Count(threads.len() as u64),
                Cell::Id(found.pid),
                Cell::Text(distinct(threads.iter().map(|&thread| self.tid(thread).to_string()))),
                Cell::Text(distinct(offsets.iter().map(u32::to_string))),
                Cell::Text(distinct(found.parts.iter().map(|part| self.source(part)))),
                Cell::Count(found.line.samples()),
                is_measured.then(|| Cell::Count(found.line.contended())).into(),
            ]
        };
        let columns = vec![
            Column::shown("kind", "sharing"),
            Column::shown("confidence", "confidence"),
            Column::shown("line", "line"),
            Column::shown("name", "object"),
            Column::shown("share", "share"),
            Column::shown("threads", "threads"),
        ];
        let details = ["pid", "tids", "offsets", "sources", "samples", "contended_samples"];
        self.table(
            [columns, details.map(Column::detail).into()].concat(),
            self.lines.iter().map(row).collect(),
        )
    }

    fn by_offset(&self, lines: &[Contended], parts: usize, shows_line: bool) -> Table {
        let row = |found: &Contended, part: &Part| {
            vec![
                Cell::share(part.weight, self.whole),
                Cell::Id(part.offset),
                Cell::Id(self.tid(part.place.thread)),
                Cell::Text(format!("{:#x}", found.address)),
                found.kind.into(),
                operation(part.reads, part.writes()).into(),
                self.selection.catalog.thread_name(part.place.thread).into(),
                Cell::Text(self.source(part)),
                self.selection.frames.at(part.place.leaf)[0].name.into(),
                Cell::Text(self.selection.object_name(part.object, AddressOrigin::Computed).text),
                part.offset_in_object.map(Cell::Count).into(),
                Cell::Count(part.count),
            ]
        };
        let columns = vec![
            Column::shown("share", "share"),
            Column::shown("offset", "offset"),
            Column::shown("tid", "tid"),
            Column { key: "line", heading: shows_line.then_some("line") },
            Column { key: "kind", heading: shows_line.then_some("sharing") },
            Column::shown("operation", "access"),
            Column::shown("thread", "thread"),
            Column::shown("source", "source"),
            Column::shown("function", "function"),
            Column::shown("name", "object"),
            Column::detail("offset_in_object"),
            Column::detail("samples"),
        ];
        let rows = lines
            .iter()
            .flat_map(|found| found.parts.iter().take(parts).map(|part| row(found, part)));
        self.table(columns, rows.collect())
    }
}

pub(crate) fn tables(selection: &Selection, key: SharingKey) -> Vec<Table> {
    let sharing = Sharing::find(selection);
    if key == SharingKey::Offset {
        return vec![sharing.by_offset(&sharing.lines, usize::MAX, true)];
    }
    let detail = |found: &[Contended]| Table {
        view: DETAIL,
        title: format!("Line {:#x}", found[0].address),
        method: String::new(),
        unit: String::new(),
        ..sharing.by_offset(found, DETAILED_PARTS, false)
    };
    let details = sharing.lines.chunks(1).take(DETAILED_LINES).map(detail);
    [sharing.by_line()].into_iter().chain(details).collect()
}

pub(crate) fn findings(selection: &Selection) -> Vec<Finding> {
    let sharing = Sharing::find(selection);
    let finding = |found: &Contended| {
        let share = Some(found.line.weight() / sharing.whole).filter(|&share| share >= NOTABLE)?;
        let (rule, kind, action) = match found.kind {
            "true" => (
                "true-sharing",
                "True",
                "They use the same bytes, so give each thread its own and merge.",
            ),
            _ => (
                "false-sharing",
                "False",
                "They use different bytes, so pad or align those apart; --view sharing shows which.",
            ),
        };
        let claim = format!(
            "{kind} sharing ({}): {} fight over a cache line of {}, for {} of the waiting on memory",
            found.confidence,
            counted(found.line.threads().len() as u64, "thread"),
            found.name,
            percent(share),
        );
        let source = Some(selection.frames.at(found.parts[0].place.leaf)[0].source());
        Some(Finding { rule, claim, source, action: action.into() })
    };
    sharing.lines.iter().take(2).filter_map(finding).collect()
}

pub(crate) fn warnings(selection: &Selection) -> Vec<String> {
    let lines = &selection.profile.memory.lines;
    let unexplained = lines.all.values().filter(|line| line.confidence().is_none());
    let alone: u64 = unexplained.map(Line::contended).sum();
    let mut warnings = Vec::new();
    if selection.evidence() == Evidence::Hardware && !lines.has_verdicts {
        warnings.push("contention is not measured, as this hardware does not report it; record with --sampler timer".into());
    } else if lines.all.values().all(|line| line.confidence().is_none()) {
        let samples = counted(accesses(selection).1.count, "sample");
        warnings.push(format!("no contended line was found in {samples} of loads and stores"));
    }
    if alone > 0 {
        let samples = counted(alone, "contended sample");
        warnings.push(format!(
            "lines on which only one thread was sampled are left out, with {samples}"
        ));
    }
    warnings
}
