//! Which part of each busy object was touched when.

use std::collections::BTreeMap;

use coreglass_model::event::AddressOrigin;
use coreglass_model::order::Order;
use coreglass_model::page::{Axis, Chart, Marks, Part};
use foldhash::HashMap;

use crate::Selection;
use crate::accesses::ObjectName;
use crate::memory::touches::Touch;

/// How many spans of time a chart has.
pub const COLUMNS: u64 = 80;
const ROWS: u64 = 40;
const OBJECTS: usize = 4;
const MIN_TOUCHES: usize = 20;
/// An object's blocks may be in arenas that are far apart. A gap above this is closed.
const WIDEST_GAP: u64 = 16 << 20;

/// One for each of the costliest objects.
pub fn maps(selection: &Selection) -> Vec<Part> {
    let touches = selection.profile.memory.touches.iter().flat_map(|sample| &sample.kept);
    let (mut names, mut objects) = (HashMap::default(), BTreeMap::<ObjectName, Vec<&Touch>>::new());
    let is_selected = |touch: &&Touch| {
        touch.sample.map_or(selection.has_thread(touch.thread), |key| selection.has_access(&key))
    };
    for touch in touches.filter(is_selected).filter(|touch| touch.object != 0) {
        let name = || selection.object_name(touch.object, AddressOrigin::Computed);
        objects
            .entry(names.entry(touch.object).or_insert_with(name).clone())
            .or_default()
            .push(touch);
    }
    let mut objects =
        Vec::from_iter(objects.into_iter().filter(|(_, all)| all.len() >= MIN_TOUCHES));
    objects.sort_by_cached_key(|(_, all)| {
        std::cmp::Reverse(all.iter().map(|touch| u128::from(touch.count)).sum::<u128>())
    });
    let start_ns = selection.profile.filter.window_ns.start;
    let map = |(name, touches): (ObjectName, _)| {
        Part::Chart(map(name.text, touches, start_ns, selection.selected_ns()))
    };
    objects.into_iter().take(OBJECTS).map(map).collect()
}

fn map(title: String, mut touches: Vec<&Touch>, start_ns: u64, length_ns: u64) -> Chart {
    touches.order_by_key(|touch| touch.address);
    let (lowest, is_simulated) = (touches[0].address, touches[0].sample.is_none());
    let offsets = Vec::from_iter(touches.iter().scan((lowest, 0), |(last, offset), touch| {
        let gap = touch.address - std::mem::replace(last, touch.address);
        *offset += if gap > WIDEST_GAP { 4096 } else { gap };
        Some(*offset)
    }));
    let grain = if is_simulated { 4096 } else { 4 };
    let (width, height) =
        (length_ns / COLUMNS + 1, (offsets[offsets.len() - 1] / ROWS + 1).next_multiple_of(grain));
    let mut cells: BTreeMap<(u64, u64), u64> = BTreeMap::new();
    for (touch, offset) in touches.iter().zip(offsets) {
        let column = (touch.time_ns.saturating_sub(start_ns) / width).min(COLUMNS - 1);
        let count = cells.entry((column, offset / height)).or_default();
        *count = count.saturating_add(touch.count);
    }
    let corner = |column: u64, row: u64| {
        (start_ns.saturating_add(column.saturating_mul(width)), row * height)
    };
    let cell = |((column, row), count): ((u64, u64), u64)| {
        ([corner(column, row), corner(column + 1, row + 1)], count)
    };
    let what = if is_simulated { "simulated misses of L1" } else { "sampled accesses" };
    Chart {
        title,
        method: format!(
            "a sample of its accesses, by offset from {lowest:#x}, with gaps over 16 MiB closed"
        ),
        axes: [Axis::Time("time"), Axis::Bytes("offset")],
        marks: Marks::Heat(what, cells.into_iter().map(cell).collect()),
    }
}
