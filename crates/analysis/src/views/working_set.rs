//! How many pages were touched: by region, or interval by interval.

use coreglass_model::table::{Cell, Column, Table};
use coreglass_model::text::{anonymous_name, base_name};
use coreglass_model::units::{counted, duration, grouped, size};

use crate::Selection;
use crate::memory::working_set::{Interval, Region, RegionKey, WorkingSet};

/// What a row of the working-set view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkingSetKey {
    /// A mapping, or all those of a file.
    Region,
    /// An interval.
    Interval,
}

pub(crate) fn table(selection: &Selection, key: WorkingSetKey) -> Table {
    let set = &selection.profile.working_set;
    let table = match key {
        WorkingSetKey::Region => by_region(set),
        WorkingSetKey::Interval => by_interval(set),
    };
    let unit = format!("pages of {} touched in an interval", size(set.page_size));
    Table { view: "working-set", unit, ..table }
}

fn upper_bound(is_shown: bool) -> Column {
    Column { key: "upper_bound", heading: is_shown.then_some("upper bound") }
}

fn by_region(set: &WorkingSet) -> Table {
    let mut regions = Vec::from_iter(&set.regions);
    regions.sort_by_cached_key(|&(key, region)| (std::cmp::Reverse(region.pages.usual()), key));
    let has_several = regions.iter().any(|((pid, ..), _)| *pid != regions[0].0.0);
    let has_huge = regions.iter().any(|(_, region)| region.latest.huge);
    let row = |((pid, path, _), Region { process, latest, pages }): (&RegionKey, &Region)| {
        let name = match path.as_str() {
            "" => anonymous_name(&(latest.start..latest.start.saturating_add(latest.size))),
            path => base_name(path).into(),
        };
        vec![
            Cell::Text(name),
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
        ]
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
            Column::shown("name", "region"),
            Column::shown("pages", "pages"),
            Column::shown("bytes", "size"),
            Column::shown("peak_pages", "peak"),
            Column::shown("resident_pages", "resident"),
            Column::shown("intervals", "intervals"),
            upper_bound(has_huge),
            Column { key: "pid", heading: has_several.then_some("pid") },
            Column { key: "process", heading: has_several.then_some("process") },
            Column::detail("address"),
            Column::detail("mapped_bytes"),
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
            Column::shown("name", "interval"),
            Column::shown("pages", "pages"),
            Column::shown("bytes", "size"),
            upper_bound(any(|interval| interval.huge)),
            Column { key: "resets", heading: any(|it| it.resets > 0).then_some("resets") },
            Column::detail("start_ns"),
            Column::detail("end_ns"),
        ],
        rows: set.intervals.iter().map(row).collect(),
        ..Table::default()
    }
}

pub(crate) fn warnings(selection: &Selection) -> Vec<String> {
    let Selection { profile, .. } = selection;
    let huge = profile.working_set.regions.values().any(|region| region.latest.huge).then_some(
        "a region with huge pages is an upper bound, because one touch counts for the whole of a huge page",
    );
    let filtered = (!profile.filter.threads.is_empty() || !profile.filter.functions.is_empty())
        .then_some(
            "the working set is that of whole processes, whatever --thread and --function say",
        );
    let intervals = &profile.working_set.intervals;
    let short = (!intervals.is_empty() && !intervals.values().any(|it| it.is_whole)).then_some(
        "the run was shorter than half an interval, so the pages are those touched up to the last look before it ended",
    );
    huge.into_iter().chain(short).chain(filtered).map(str::to_owned).collect()
}
