//! The figures that the page's script draws, as gzipped JSON in Base64. script/data.js has their types.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter};
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use coreglass_model::explorer::{Explorer, Listing, Measure, Second, Weighed};
use coreglass_model::order::Order;
use coreglass_model::page::{Axis, Chart, Marks};
use coreglass_model::table::{Cell, Row, Table, Unit};
use coreglass_model::text::printable;
use coreglass_model::units::grouped;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;
use serde_json::{Value, json};

use super::{LONGEST_TEXT, inert, shortened};
use crate::excerpt::own_frames;

/// A longer table keeps the largest rows by each of its figures.
const MOST_ROWS: usize = 10_000;
/// About so many characters of a stack are in sight in its cell.
const STACK_ROOM: usize = 52;
/// In bytes; when there are more names than fit, each is shortened further.
const ROOM_FOR_NAMES: usize = 6 << 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Data {
    functions: BTreeMap<u32, (String, Option<String>)>,
    span_ns: [u64; 2],
    explorer: Option<ExplorerData>,
    tables: Vec<TableData>,
    charts: Vec<Value>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum CellData {
    Missing,
    Text(String),
    Number(String, f64),
    Share(String, f32, f32),
}

#[derive(Serialize)]
struct TableData {
    title: String,
    method: String,
    columns: Vec<(&'static str, &'static str)>,
    rows: Vec<Vec<CellData>>,
    functions: Vec<Option<u32>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    series: Vec<[u32; 2]>,
    #[serde(rename = "hasRest", skip_serializing_if = "std::ops::Not::not")]
    has_rest: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ExplorerData {
    grid: Value,
    threads: Vec<Value>,
    measures: Vec<MeasureData>,
    filters: Value,
    noise: Option<Value>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MeasureData {
    #[serde(flatten)]
    facts: Value,
    depths: Vec<u32>,
    functions: Vec<u32>,
    cells: BTreeMap<&'static str, Vec<i64>>,
    unthinned: Vec<[u64; 4]>,
    listings: BTreeMap<u32, Vec<TableData>>,
    listed: BTreeMap<&'static str, Vec<i64>>,
}

/// A share's bar is full at `full_share`.
fn cell(cell: &Cell, full_share: f64) -> CellData {
    match (cell, cell.number()) {
        (Cell::Missing, _) => CellData::Missing,
        (&Cell::Share(share), _) => {
            CellData::Share(cell.to_string(), share as f32, (share / full_share) as f32)
        }
        (&Cell::Id(id), _) => CellData::Number(cell.to_string(), id.into()),
        (&Cell::Flag(flag), _) => CellData::Number(cell.to_string(), flag.into()),
        (Cell::Stack(stack), _) => CellData::Text(inert(
            &own_frames(stack, STACK_ROOM).as_ref().unwrap_or(cell).to_string(),
        )),
        (_, Some(number)) => CellData::Number(cell.to_string(), number),
        _ => CellData::Text(inert(&cell.to_string())),
    }
}

/// The columns that are shown: each one's index, heading and kind.
fn shown(table: &Table) -> Vec<(usize, &'static str, &'static str)> {
    let columns =
        table.columns.iter().enumerate().filter_map(|(index, column)| match column.unit {
            Unit::Sentence => Some((index, column.heading.unwrap_or(column.key), "sentence")),
            _ => {
                Some((index, column.heading?, if column.is_numeric() { "number" } else { "text" }))
            }
        });
    columns.collect()
}

fn table(
    table: &Table,
    columns: &[(usize, &'static str, &'static str)],
    rows: &[&Row],
    full_share: f64,
) -> TableData {
    TableData {
        title: inert(&table.title),
        method: printable(&table.method).into(),
        columns: columns.iter().map(|&(_, heading, kind)| (heading, kind)).collect(),
        rows: rows
            .iter()
            .map(|row| columns.iter().map(|&(index, ..)| cell(&row[index], full_share)).collect())
            .collect(),
        functions: Vec::new(),
        series: Vec::new(),
        has_rest: false,
    }
}

fn listing(Listing { table: listing, series, has_rest }: &Listing) -> TableData {
    let most =
        listing.rows.iter().filter_map(|row| row[0].number()).fold(f64::MIN_POSITIVE, f64::max);
    TableData {
        series: series.clone(),
        has_rest: *has_rest,
        ..table(listing, &shown(listing), &Vec::from_iter(&listing.rows), most)
    }
}

/// All of a table's rows, or if they are too many the largest by each of these columns.
fn kept_rows<'t>(table: &'t Table, figures: &[usize]) -> Vec<&'t Row> {
    if table.rows.len() <= MOST_ROWS {
        return table.rows.iter().collect();
    }
    let (mut order, each) = (Vec::from_iter(0..table.rows.len()), MOST_ROWS / (figures.len() + 1));
    let mut kept = BTreeSet::from_iter(0..each);
    for &column in figures {
        let size = |row: usize| table.rows[row][column].number().map_or(0.0, f64::abs);
        order.order_by(|&a, &b| size(b).total_cmp(&size(a)));
        kept.extend(&order[..each]);
    }
    kept.into_iter().map(|row| &table.rows[row]).collect()
}

/// Each node is given as its distance from the one before, which packs well.
fn columns(cells: &[Weighed], has_seconds: bool) -> BTreeMap<&'static str, Vec<i64>> {
    let column = |of: &dyn Fn(&Weighed) -> u64| {
        cells.iter().map(|cell| of(cell).min(i64::MAX as u64) as i64).collect()
    };
    let distances = cells.iter().scan(0, |last, cell| {
        Some(i64::from(cell.node) - std::mem::replace(last, cell.node.into()))
    });
    BTreeMap::from([
        ("threads", column(&|cell| cell.thread.into())),
        ("steps", column(&|cell| cell.step.into())),
        ("nodes", distances.collect()),
        ("weights", column(&|cell| cell.weights[0])),
        ("seconds", if has_seconds { column(&|cell| cell.weights[1]) } else { Vec::new() }),
    ])
}

fn measure(
    Measure { key, title, unit, method, is_timed, has_stacks, second, stacks, code }: &Measure,
) -> MeasureData {
    let has_seconds = second.is_some() && stacks.floor == 0;
    let second = second.map(|second| if second == Second::Calls { "calls" } else { "before" });
    MeasureData {
        facts: json!({ "key": key, "title": inert(title), "unit": inert(unit), "method": printable(method), "isTimed": is_timed, "hasStacks": has_stacks, "second": second, "listingMethod": printable(&code.method) }),
        depths: stacks.nodes.iter().map(|&(depth, _)| depth).collect(),
        functions: stacks.nodes.iter().map(|&(_, function)| function).collect(),
        cells: columns(&stacks.cells, has_seconds),
        listed: columns(&code.cells, false),
        listings: code
            .listings
            .iter()
            .map(|(&id, tables)| (id, tables.iter().map(listing).collect()))
            .collect(),
        unthinned: stacks
            .unthinned
            .iter()
            .map(|&(id, [own, total, second])| [id.into(), own, total, second])
            .collect(),
    }
}

fn explorer(Explorer { grid, threads, measures, filters, noise, .. }: &Explorer) -> ExplorerData {
    let threads = threads.iter().map(|thread| {
        let percents = |kind: usize| Vec::from_iter(thread.waits_ns.iter().map(|ns| (100.0 * ns[kind] as f64 / grid.step_ns as f64).round() as u8));
        json!({ "pid": thread.pid, "tid": thread.tid, "process": inert(&thread.process), "name": inert(&thread.name), "blocked": percents(0), "preempted": percents(1) })
    });
    ExplorerData {
        grid: json!({ "first": grid.first, "steps": grid.steps, "stepNs": grid.step_ns }),
        threads: threads.collect(),
        measures: measures.iter().map(measure).collect(),
        filters: filters
            .iter()
            .map(|(option, value)| json!([option, value.as_deref().map(printable)]))
            .collect(),
        noise: noise
            .map(|(sample_weight, drift)| json!({ "sampleWeight": sample_weight, "drift": drift })),
    }
}

impl Data {
    pub fn new(span_ns: &Range<u64>, explored: Option<&Explorer>) -> Self {
        let (names, mut most) =
            (|| explored.into_iter().flat_map(|explorer| &explorer.functions), LONGEST_TEXT);
        while most > 16
            && names().map(|(_, (name, _))| name.len().min(most)).sum::<usize>() > ROOM_FOR_NAMES
        {
            most = most * 3 / 4;
        }
        // A URL chooses a function by its name and module, so those that have become alike get their ids.
        let mut seen = BTreeSet::new();
        let functions = names().map(|(&id, (name, module))| {
            let (name, module) = (shortened(name, most), module.as_deref().map(inert));
            (
                id,
                (
                    if seen.insert((name.clone(), module.clone())) {
                        name
                    } else {
                        format!("{name} #{id}")
                    },
                    module,
                ),
            )
        });
        Self {
            functions: functions.collect(),
            span_ns: [span_ns.start, span_ns.end],
            explorer: explored.map(explorer),
            tables: Vec::new(),
            charts: Vec::new(),
        }
    }

    pub fn has_function(&self, id: u32) -> bool {
        self.functions.contains_key(&id)
    }

    /// Gives its index, and words on the rows that were left out, if any were.
    pub fn add_table(&mut self, whole: &Table) -> (usize, Option<String>) {
        // The name comes first, and then the numbers, where long text cannot push them out of sight.
        let mut columns = shown(whole);
        let name = columns.iter().find(|&&(.., kind)| kind == "text").copied();
        columns.order_by_key(|&column| (Some(column) != name, column.2 != "number"));
        let rows = kept_rows(
            whole,
            &Vec::from_iter(
                columns.iter().filter(|column| column.2 == "number").map(|column| column.0),
            ),
        );
        let functions = rows
            .iter()
            .map(|row| row.function().map(|id| id.0).filter(|&id| self.has_function(id)));
        self.tables.push(TableData {
            functions: functions.collect(),
            ..table(whole, &columns, &rows, 1.0)
        });
        let [kept, all] = [rows.len(), whole.rows.len()].map(|count| grouped(count as u64));
        let words = format!(
            "These are the {kept} largest of {all} rows, by each column; --format csv has them all."
        );
        (self.tables.len() - 1, (kept != all).then_some(words))
    }

    /// Gives its index.
    pub fn add_chart(&mut self, Chart { title, method, axes, marks }: &Chart) -> usize {
        let axes = axes.map(|axis| match axis {
            Axis::Count(name) => ["", name],
            Axis::Nanoseconds(name) => ["nanoseconds", name],
            Axis::Time(name) => ["time", name],
            Axis::Bytes(name) => ["bytes", name],
        });
        let flat = |[(left, bottom), (right, top)]: [(u64, u64); 2], count| {
            [left, bottom, right, top, count]
        };
        let (points, boxes, counts): (&[_], Vec<_>, _) = match marks {
            Marks::Points(points) => (points, Vec::new(), None),
            Marks::Bars(bars) => {
                (&[], bars.iter().map(|&corners| flat(corners, 1)).collect(), None)
            }
            Marks::Heat(counts, cells) => (
                &[],
                cells.iter().map(|&(corners, count)| flat(corners, count)).collect(),
                Some(counts),
            ),
        };
        self.charts.push(json!({ "title": inert(title), "method": method, "axes": axes, "points": points, "boxes": boxes, "counts": counts }));
        self.charts.len() - 1
    }

    pub fn packed(&self) -> io::Result<String> {
        let mut out = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(4)));
        serde_json::to_writer(&mut out, self)?;
        Ok(BASE64_STANDARD.encode(out.into_inner()?.finish()?))
    }
}
