//! How many pages were touched: by region, or interval by interval.

use std::collections::BTreeMap;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{AddressOrigin, TouchedRegion};
use coreglass_model::order::Order;
use coreglass_model::table::Exactness::Measured;
use coreglass_model::table::{Cell, Column, KeyPart, Row, Table};
use coreglass_model::text::{anonymous_name, base_name};
use coreglass_model::units::{counted, duration, grouped, size};

use crate::memory::working_set::{Interval, Region, RegionKey, WorkingSet};
use crate::{Profile, Selection};

/// The kernel merges neighbouring mappings, so a region may have many objects.
const NAMED_OBJECTS: usize = 3;

/// What a row of the working-set view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkingSetKey {
    /// A mapping, or all those of a file.
    Region,
    /// An interval.
    Interval,
}

/// From counts of touched pages.
pub fn table(selection: &Selection, key: WorkingSetKey) -> Table {
    let set = &selection.profile.working_set;
    let table = match key {
        WorkingSetKey::Region => by_region(selection, set),
        WorkingSetKey::Interval => by_interval(set),
    };
    let unit = format!("pages of {} touched in an interval", size(set.page_size));
    Table { view: "working-set", unit, ..table }
}

fn upper_bound(is_shown: bool) -> Column {
    Column::flag("upper_bound").shown_if(is_shown, "upper bound")
}

/// The large objects that fill at least half of a region, the largest first.
fn objects_in(
    selection: &Selection,
    (pid, path, _): &RegionKey,
    region: &TouchedRegion,
) -> Option<String> {
    let (mut sizes, end) =
        (BTreeMap::<String, u64>::new(), region.start.saturating_add(region.size));
    for placed in selection
        .profile
        .working_set
        .placed
        .range((*pid, 0)..=(*pid, u64::MAX))
        .map(|(_, placed)| placed)
    {
        let name = selection.object_name(placed.object, AddressOrigin::Computed);
        let bytes = match name.module {
            // A file's mappings are one region, with gaps.
            Some(module) => placed.size * u64::from(module == base_name(path)),
            None if path.starts_with('/') => 0,
            None => placed
                .start
                .saturating_add(placed.size)
                .min(end)
                .saturating_sub(placed.start.max(region.start)),
        };
        let sum = sizes.entry(name.text).or_default();
        *sum = sum.saturating_add(bytes);
    }
    let mut sizes = Vec::from_iter(sizes.into_iter().filter(|&(_, bytes)| bytes > 0));
    sizes.order_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    let filled = sizes.iter().fold(0, |sum: u64, &(_, bytes)| sum.saturating_add(bytes));
    let more = sizes
        .len()
        .checked_sub(NAMED_OBJECTS)
        .filter(|&more| more > 0)
        .map(|more| format!("{more} more"));
    let names = sizes.into_iter().take(NAMED_OBJECTS).map(|(name, _)| name).chain(more);
    (filled > region.size / 2).then(|| Vec::from_iter(names).join(", "))
}

fn by_region(selection: &Selection, set: &WorkingSet) -> Table {
    let mut regions = Vec::from_iter(&set.regions);
    regions.sort_by_cached_key(|&(key, region)| (std::cmp::Reverse(region.pages.usual()), key));
    let has_several = regions.iter().any(|((pid, ..), _)| *pid != regions[0].0.0);
    let has_huge = regions.iter().any(|(_, region)| region.latest.huge);
    let row = |(id @ (pid, path, _), Region { process, latest, pages }): (&RegionKey, &Region)| {
        let (mapping, key): (String, _) = match path.as_str() {
            "" => (
                anonymous_name(&(latest.start..latest.start.saturating_add(latest.size))),
                KeyPart::Anonymous(size(latest.size)),
            ),
            path => (base_name(path).into(), base_name(path).into()),
        };
        Row::keyed(
            [key],
            vec![
                Cell::Text(objects_in(selection, id, latest).unwrap_or(mapping.clone())),
                Cell::Count(pages.usual()),
                Cell::Bytes(pages.usual().saturating_mul(set.page_size)),
                Cell::Count(pages.peak()),
                Cell::Count(latest.resident_pages),
                Cell::Count(pages.intervals()),
                Cell::Flag(latest.huge),
                Cell::Id(*pid),
                process.as_str().into(),
                Cell::Text(format!("{:#x}", latest.start)),
                Cell::Bytes(latest.size),
                Cell::Text(mapping),
            ],
        )
    };
    let total = set.total();
    let since = if set.resets > 0 { " since the last reset" } else { "" };
    Table {
        title: "Working set by region".into(),
        method: format!(
            "by accessed bits, the median of those of {}{since} in which the region was touched; all regions together: {} pages ({}), at the peak {}",
            counted(total.intervals(), "interval"),
            grouped(total.usual()),
            size(total.usual().saturating_mul(set.page_size)),
            grouped(total.peak()),
        ),
        columns: vec![
            Column::text("name").shown("region"),
            Column::count("pages", Measured).shown("pages").compared(0, "pages"),
            Column::bytes("bytes", Measured).shown("size"),
            Column::count("peak_pages", Measured).shown("peak"),
            Column::count("resident_pages", Measured).shown("resident"),
            Column::count("intervals", Measured).shown("intervals"),
            upper_bound(has_huge),
            Column::id("pid").shown_if(has_several, "pid"),
            Column::text("process").shown_if(has_several, "process"),
            Column::text("address"),
            Column::bytes("mapped_bytes", Measured),
            Column::text("mapping"),
        ],
        rows: regions.into_iter().map(row).collect(),
        ..Table::default()
    }
}

fn by_interval(set: &WorkingSet) -> Table {
    let row = |(&start_ns, interval): (&u64, &Interval)| {
        vec![
            Cell::Text(format!("{} to {}", duration(start_ns), duration(interval.end_ns))),
            Cell::Count(interval.pages),
            Cell::Bytes(interval.pages.saturating_mul(set.page_size)),
            Cell::Flag(interval.huge),
            Cell::Id(interval.resets),
            Cell::Nanoseconds(start_ns),
            Cell::Nanoseconds(interval.end_ns),
        ]
    };
    let any = |has: fn(&Interval) -> bool| set.intervals.values().any(has);
    Table {
        title: "Working set by interval".into(),
        method: "by accessed bits, for all processes together, in order of time".into(),
        columns: vec![
            Column::text("name").shown("interval"),
            Column::count("pages", Measured).shown("pages").compared(0, "pages"),
            Column::bytes("bytes", Measured).shown("size"),
            upper_bound(any(|interval| interval.huge)),
            Column::id("resets").shown_if(any(|interval| interval.resets > 0), "resets"),
            Column::time("start_ns", Measured),
            Column::time("end_ns", Measured),
        ],
        rows: set.intervals.iter().map(row).map(Row::from).collect(),
        ..Table::default()
    }
}

/// What is doubtful about these figures.
pub fn caveats(selection: &Selection) -> Vec<Caveat> {
    let Profile { working_set: WorkingSet { regions, intervals, .. }, filter, .. } =
        selection.profile;
    let caveats = [
        (regions.values().any(|region| region.latest.huge), Caveat::HugePages),
        (
            !intervals.is_empty() && !intervals.values().any(|interval| interval.is_whole),
            Caveat::ShortInterval,
        ),
        (!filter.threads.is_empty() || !filter.functions.is_empty(), Caveat::WholeProcesses),
    ];
    caveats.into_iter().filter_map(|(holds, caveat)| holds.then_some(caveat)).collect()
}
