//! The heap by site, by stack, and over time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, KeyPart, Row, Table, Unit};
use coreglass_model::units::{duration, size};

use super::{Figures, Heap, Origin, Site};
use crate::Selection;
use crate::frames::{Frame, Named};

/// What a row of the heap view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapKey {
    /// The first line of a stack that is in no allocator's wrapper.
    Site,
    /// A whole stack.
    Stack,
    /// A span of time.
    Time,
}

const fn figures(known: Exactness) -> [Column; 4] {
    [
        Column::bytes("peak_bytes", known).shown("at peak").compared(0, "bytes at the peak"),
        Column::bytes("live_bytes", known).shown("at end").compared(1, "bytes at the end"),
        Column::bytes("allocated_bytes", known).shown("allocated").compared(2, "bytes allocated"),
        Column::count("allocations", known).shown("blocks").compared(3, "allocations"),
    ]
}

/// What one thread allocated from one stack.
pub struct HeapStack<'a> {
    /// Its name.
    pub thread: &'a str,
    /// Its id in the recording.
    pub thread_id: u32,
    /// Innermost first.
    pub frames: Vec<Frame<'a>>,
    /// How much.
    pub figures: Figures,
}

/// The sites that pass the filters, in a fixed order, each with its heap and its frames.
pub(super) fn selected<'a>(
    selection: &Selection<'a>,
) -> impl Iterator<Item = (&'a Heap, Origin, &'a Site, Vec<Frame<'a>>)> {
    selection.profile.heaps.heaps.values().flat_map(move |heap| {
        let mut sites = Vec::from_iter(
            heap.sites.iter().filter(|(origin, _)| selection.has_thread(origin.thread)),
        );
        sites.order_by_key(|(origin, _)| **origin);
        sites.into_iter().filter_map(move |(&origin, site)| {
            let Figures { allocated, peak, live } = site.figures;
            let frames = selection.stack_frames(origin.stack, origin.cut);
            let counts = allocated.blocks + peak.bytes + live.bytes > 0.0;
            (counts && selection.has_stack(&frames)).then_some((heap, origin, site, frames))
        })
    })
}

/// Each distinct stack that allocated.
pub fn stacks<'a>(selection: &Selection<'a>) -> Vec<HeapStack<'a>> {
    let stack = |(_, origin, site, frames): (_, Origin, &Site, _)| HeapStack {
        thread: selection.catalog.thread_name(origin.thread),
        thread_id: origin.thread,
        frames,
        figures: site.figures,
    };
    selected(selection).map(stack).collect()
}

/// A site's name, and what matches it with one of another run.
pub(super) fn site_name(selection: &Selection, origin: Origin) -> (String, KeyPart) {
    selection.site(origin.stack).unwrap_or_else(|| ("[unknown]".into(), "[unknown]".into()))
}

/// From the changes of heaps.
pub fn table(selection: &Selection, key: HeapKey) -> Table {
    let heaps = &selection.profile.heaps;
    let known = if heaps.is_sampled { Exactness::Sampled } else { Exactness::Exact };
    let how = match heaps.is_sampled {
        true => {
            "blocks were sampled by their bytes, and a figure is within its error 19 times in 20"
        }
        false => "every block was counted",
    };
    let table = match key {
        HeapKey::Time => over_time(selection, known),
        _ => by_origin(selection, key, known),
    };
    Table { view: "heap", method: format!("{how}; {}", table.method), ..table }
}

fn by_origin(selection: &Selection, key: HeapKey, known: Exactness) -> Table {
    let (mut sums, mut total) = (BTreeMap::<_, (Cell, Figures)>::new(), Figures::default());
    let is_own = selection.catalog.own_code();
    for (_, origin, site, frames) in selected(selection) {
        let (name, key, cell) = if key == HeapKey::Site {
            let (name, key) = site_name(selection, origin);
            (name.clone(), key, Cell::Text(name))
        } else {
            let (key, cell) = Named::stack(&frames, &is_own);
            (String::new(), key, cell)
        };
        sums.entry((name, key, origin.is_mapped))
            .or_insert((cell, Figures::default()))
            .1
            .add(&site.figures);
        total.add(&site.figures);
    }
    let mut sums = Vec::from_iter(sums);
    sums.order_by_key(|(_, (_, sum))| {
        Reverse([sum.peak, sum.live, sum.allocated].map(|amount| amount.bytes as u64))
    });
    let has_mappings = sums.iter().any(|((.., is_mapped), _)| *is_mapped);
    let bytes = |bytes: f64| Cell::Bytes(bytes.round() as u64);
    let row = |((_, key, is_mapped), (name, Figures { allocated, peak, live }))| {
        let amounts = [peak, live, allocated];
        let cells = [name].into_iter().chain(amounts.map(|amount| bytes(amount.bytes)));
        let cells = cells.chain([
            Cell::Count(allocated.blocks.round() as u64),
            Cell::Count(live.blocks.round() as u64),
        ]);
        let cells = cells.chain(amounts.map(|amount| bytes(amount.error())));
        Row::keyed([key], cells.chain([Cell::Flag(is_mapped)]).collect())
    };
    let (name, title) = match key {
        HeapKey::Site => (Column::text("name").shown("site"), "Heap by site"),
        _ => (Column::of("name", Unit::Stack).shown("stack"), "Heap by stack"),
    };
    let others = [
        Column::count("live_allocations", known),
        Column::bytes("peak_error_bytes", known)
            .shown_if(known != Exactness::Exact, "error at peak"),
        Column::bytes("live_error_bytes", known),
        Column::bytes("allocated_error_bytes", known),
        Column::flag("mapped").shown_if(has_mappings, "mmap"),
    ];
    let peak = match &Vec::from_iter(selection.profile.heaps.heaps.values())[..] {
        [Heap { peak: Some((_, peak_ns)), .. }] => format!("the peak at {}", duration(*peak_ns)),
        _ => "each program's own peak".into(),
    };
    let [at_peak, at_end] = [total.peak, total.live].map(|amount| size(amount.bytes as u64));
    Table {
        title: title.into(),
        unit: "bytes asked for".into(),
        method: format!("in all, {at_peak} at {peak}, and {at_end} at the end"),
        columns: [name].into_iter().chain(figures(known)).chain(others).collect(),
        rows: sums.into_iter().map(row).collect(),
        ..Table::default()
    }
}

fn over_time(selection: &Selection, known: Exactness) -> Table {
    let (heaps, window_ns) = (&selection.profile.heaps, &selection.profile.filter.window_ns);
    let (end_ns, mut bytes, mut rows) =
        (selection.profile.end_ns.min(window_ns.end), 0.0, Vec::new());
    for index in 0..=heaps.spans.last_key_value().map_or(0, |(&last, _)| last) {
        let (net, rise) = heaps.spans.get(&index).copied().unwrap_or_default();
        let is_last = heaps.spans.range(index + 1..).next().is_none();
        let until_ns = if is_last { end_ns } else { (index + 1) << heaps.span_bits };
        let span = (index << heaps.span_bits).max(window_ns.start)..until_ns.min(end_ns);
        rows.extend((!span.is_empty()).then(|| {
            Row::from(vec![
                Cell::Text(format!("{} to {}", duration(span.start), duration(span.end))),
                Cell::Bytes((bytes + rise) as u64),
                Cell::Nanoseconds(span.start),
                Cell::Nanoseconds(span.end),
            ])
        }));
        bytes += net;
    }
    Table {
        title: "Heap over time".into(),
        unit: "the most that was held".into(),
        method: "all threads and processes together, in order of time".into(),
        columns: vec![
            Column::text("name").shown("interval"),
            Column::bytes("bytes", known).shown("size"),
            Column::time("start_ns", Exactness::Measured),
            Column::time("end_ns", Exactness::Measured),
        ],
        rows,
        ..Table::default()
    }
}
