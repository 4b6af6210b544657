//! Cache lines that threads fight over, and who does what in each.

use coreglass_model::caveat::Caveat;
use coreglass_model::event::AddressOrigin;
use coreglass_model::order::{Order, ordered_set};
use coreglass_model::table::Exactness::Sampled;
use coreglass_model::table::{Cell, Column, DETAIL, KeyPart, Row, Table};
use coreglass_model::units::{counted, percent};

use super::memory::{accesses, operation, sampling};
use crate::Selection;
use crate::accesses::Evidence;
use crate::findings::{Finding, Place, Rule};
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
    weight: f64,
    /// Largest first.
    parts: Vec<Part>,
    name: String,
    /// Its objects, for matching it with a line of another run.
    key: Vec<KeyPart>,
    is_true: bool,
    confidence: &'static str,
}

struct Sharing<'s, 'a> {
    selection: &'s Selection<'a>,
    lines: Vec<Contended<'a>>,
    whole: f64,
    samples: u64,
    /// Stores were sampled apart, and have no part in the shares.
    only_loads: bool,
}

impl Contended<'_> {
    fn kind(&self) -> &'static str {
        if self.is_true { "true" } else { "false" }
    }
}

fn distinct(texts: impl Iterator<Item = String>) -> String {
    let mut seen = Vec::new();
    texts.for_each(|text| seen.extend((!seen.contains(&text)).then_some(text)));
    seen.join(", ")
}

impl<'s, 'a> Sharing<'s, 'a> {
    fn find(selection: &'s Selection<'a>) -> Self {
        let only_loads = selection.profile.memory.has_stores_apart(|_| true);
        let contended = |(&(pid, address), line): (&(u32, u64), &'a Line)| {
            let confidence = line.confidence()?;
            line.parts.iter().find(|part| selection.has_access(&part.place))?;
            let mut parts = line.parts.clone();
            let weight = |part: &Part| part.weight(only_loads);
            parts.order_by(|a, b| weight(b).total_cmp(&weight(a)).then(a.offset.cmp(&b.offset)));
            let mut by_offset: Vec<_> =
                parts.iter().map(|part| (part.offset, part.object)).collect();
            by_offset.order();
            let objects = Vec::from_iter(
                by_offset
                    .into_iter()
                    .map(|(_, object)| selection.object_name(object, AddressOrigin::Computed)),
            );
            let name = distinct(objects.iter().map(|object| object.text.clone()));
            let key = Vec::from_iter(ordered_set(objects.into_iter().map(|object| object.key)));
            Some(Contended {
                pid,
                address,
                line,
                weight: line.weight(only_loads),
                parts,
                name,
                key,
                is_true: line.is_truly_shared(),
                confidence,
            })
        };
        let mut lines: Vec<_> =
            selection.profile.memory.lines.all.iter().filter_map(contended).collect();
        lines.order_by(|a, b| {
            b.weight.total_cmp(&a.weight).then((a.pid, a.address).cmp(&(b.pid, b.address)))
        });
        let all =
            selection.profile.memory.sampled.iter().filter(|(key, _)| {
                key.origin != AddressOrigin::NoAccess && (key.reads || !only_loads)
            });
        let samples = all.clone().map(|(_, tally)| tally.count).sum();
        let weights = all.map(|(_, tally)| tally.weight);
        // Filters choose lines, and a line is always shown with all of its threads.
        let mut weights = Vec::from_iter(weights);
        weights.order_by(f64::total_cmp);
        Self { selection, lines, whole: weights.iter().sum(), samples, only_loads }
    }

    fn tid(&self, thread: u32) -> u32 {
        self.selection.catalog.threads.get(&thread).map_or(0, |thread| thread.tid)
    }

    /// The source line, or without one the function.
    fn source(&self, part: &Part) -> String {
        let frame = self.selection.frames.at(part.place.leaf)[0];
        if frame.line.file.is_empty() { frame.name.into() } else { frame.line.to_string() }
    }

    fn table(&self, columns: Vec<Column>, rows: Vec<Row>) -> Table {
        let (method, unit) = match self.selection.evidence() {
            Evidence::Hardware => (
                "measured: loads that took their line from another core",
                if self.only_loads { "share of the latency of loads" } else { "share of latency" },
            ),
            _ => (
                "suspected: threads were sampled on the line at once, on different CPUs, while one wrote",
                "share of the time on loads and stores",
            ),
        };
        let title = "Contended cache lines".into();
        let sampling = Some(sampling(self.selection, self.samples, self.whole));
        Table {
            view: "sharing",
            title,
            method: method.into(),
            unit: unit.into(),
            columns,
            rows,
            sampling,
        }
    }

    fn by_line(&self) -> Table {
        let row = |found: &Contended| {
            let mut offsets: Vec<_> = found.parts.iter().map(|part| part.offset).collect();
            offsets.order();
            let threads = found.line.threads();
            let is_measured = self.selection.evidence() == Evidence::Hardware;
            Row::keyed(
                found.key.clone(),
                vec![
                    found.kind().into(),
                    found.confidence.into(),
                    Cell::Text(format!("{:#x}", found.address)),
                    found.name.as_str().into(),
                    Cell::share(found.weight, self.whole),
                    Cell::Count(threads.len() as u64),
                    Cell::Id(found.pid),
                    Cell::Text(distinct(
                        threads.iter().map(|&thread| self.tid(thread).to_string()),
                    )),
                    Cell::Text(distinct(offsets.iter().map(u32::to_string))),
                    Cell::Text(distinct(found.parts.iter().map(|part| self.source(part)))),
                    Cell::Count(found.line.samples()),
                    is_measured.then(|| Cell::Count(found.line.contended())).into(),
                ],
            )
        };
        let columns = vec![
            Column::text("kind").shown("sharing"),
            Column::text("confidence").shown("confidence"),
            Column::text("line").shown("line"),
            Column::text("name").shown("object"),
            Column::share("share", Sampled).shown("share").compared(0, "share"),
            Column::count("threads", Sampled).shown("threads"),
        ];
        let details = [
            Column::id("pid"),
            Column::text("tids"),
            Column::text("offsets"),
            Column::text("sources"),
            Column::count("samples", Sampled),
            Column::count("contended_samples", Sampled),
        ];
        self.table([columns, details.into()].concat(), self.lines.iter().map(row).collect())
    }

    fn by_offset(&self, lines: &[Contended], parts: usize, shows_line: bool) -> Table {
        let row = |found: &Contended, part: &Part| {
            let object = self.selection.object_name(part.object, AddressOrigin::Computed);
            let frame = self.selection.frames.at(part.place.leaf)[0];
            Row::keyed(
                [object.key, frame.function.into()],
                vec![
                    (part.reads || !self.only_loads)
                        .then(|| Cell::share(part.weight(self.only_loads), self.whole))
                        .into(),
                    Cell::Id(part.offset),
                    Cell::Id(self.tid(part.place.thread)),
                    Cell::Text(format!("{:#x}", found.address)),
                    found.kind().into(),
                    operation(part.reads, part.writes()).into(),
                    self.selection.catalog.thread_name(part.place.thread).into(),
                    Cell::Text(self.source(part)),
                    frame.name.into(),
                    Cell::Text(object.text),
                    part.offset_in_object.map(Cell::Count).into(),
                    Cell::Count(part.count),
                ],
            )
        };
        let columns = vec![
            Column::share("share", Sampled).shown("share").compared(0, "share"),
            Column::id("offset").shown("offset"),
            Column::id("tid").shown("tid"),
            Column::text("line").shown_if(shows_line, "line"),
            Column::text("kind").shown_if(shows_line, "sharing"),
            Column::text("operation").shown("access"),
            Column::text("thread").shown("thread"),
            Column::text("source").shown("source"),
            Column::text("function").shown("function"),
            Column::text("name").shown("object"),
            Column::id("offset_in_object"),
            Column::count("samples", Sampled),
        ];
        let rows = lines
            .iter()
            .flat_map(|found| found.parts.iter().take(parts).map(|part| row(found, part)));
        self.table(columns, rows.collect())
    }
}

/// The contended lines or offsets first, and then any detail.
pub fn tables(selection: &Selection, key: SharingKey) -> Vec<Table> {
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

/// What stands out in them.
pub fn findings(selection: &Selection) -> Vec<Finding> {
    let sharing = Sharing::find(selection);
    let finding = |found: &Contended| {
        let share = Some(found.weight / sharing.whole).filter(|&share| share >= NOTABLE)?;
        let (rule, kind, action) = match found.is_true {
            true => (
                Rule::TrueSharing,
                "True",
                "They use the same bytes, so give each thread its own and merge.",
            ),
            false => (
                Rule::FalseSharing,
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
        let source = Some(Place::from(&selection.frames.at(found.parts[0].place.leaf)[0]));
        Some(Finding { rule, claim, source, action: action.into() })
    };
    sharing.lines.iter().take(2).filter_map(finding).collect()
}

/// What is doubtful about these figures.
pub fn caveats(selection: &Selection) -> Vec<Caveat> {
    let lines = &selection.profile.memory.lines;
    let unexplained = lines.all.values().filter(|line| line.confidence().is_none());
    let alone: u64 = unexplained.map(Line::contended).sum();
    let mut caveats = Vec::new();
    if selection.evidence() == Evidence::Hardware && !lines.has_verdicts {
        caveats.push(Caveat::ContentionUnmeasured);
    } else if lines.all.values().all(|line| line.confidence().is_none()) {
        caveats.push(Caveat::NoContention { samples: accesses(selection).1.count });
    }
    caveats.extend((alone > 0).then_some(Caveat::LoneContention { samples: alone }));
    caveats
}
