//! Source lines and inlined calls by address.

use std::collections::BTreeMap;

use coreglass_model::event::{SourceMap, Text};
use coreglass_model::order::ordered_set;
pub use coreglass_model::stacks::Line;
use foldhash::HashMap;

use crate::catalog::{Address, covering, next_start};

const MAX_INLINE_DEPTH: usize = 256;

#[derive(Default)]
pub struct Lines {
    texts: HashMap<u32, Text>,
    ranges: BTreeMap<Address, Unpacked>,
    /// Maps of a single address, which would hide a whole function's map that covers them.
    points: BTreeMap<Address, Unpacked>,
}

struct Unpacked {
    map: SourceMap,
    /// Each row's end, from the map's start, and its line.
    rows: Vec<(u64, u32)>,
}

impl Unpacked {
    fn size(&self) -> u64 {
        self.rows.last().map_or(0, |&(end, _)| end)
    }
}

impl Lines {
    pub fn add_text(&mut self, text: Text) {
        self.texts.insert(text.id, text);
    }

    pub fn add_map(&mut self, mut map: SourceMap) {
        let steps = std::mem::take(&mut map.row_sizes)
            .into_iter()
            .zip(std::mem::take(&mut map.row_line_steps));
        let rows = steps.scan((0u64, 0u32), |(end, line), (size, step)| {
            (*end, *line) = (*end + u64::from(size), line.wrapping_add_signed(step));
            Some((*end, *line))
        });
        let start = Address { module: map.module, offset: map.start };
        let unpacked = Unpacked { rows: rows.collect(), map };
        if unpacked.size() == 1 {
            self.points.insert(start, unpacked);
        } else {
            self.ranges.insert(start, unpacked);
        }
    }

    /// Each module with each function that is inlined in it, in a fixed order.
    pub fn inlined(&self) -> Vec<(u32, &Text)> {
        let maps = self.ranges.values().chain(self.points.values()).map(|unpacked| &unpacked.map);
        let ids =
            ordered_set(maps.flat_map(|map| map.inline_names.iter().map(|&id| (map.module, id))));
        ids.into_iter().filter_map(|(module, id)| Some((module, self.texts.get(&id)?))).collect()
    }

    pub fn covers(&self, module: u32) -> bool {
        self.ranges
            .range(Address { module, offset: 0 }..=Address { module, offset: u64::MAX })
            .next()
            .is_some()
    }

    /// An offset up to which [`Self::at`] gives what it gives for `at`.
    pub fn end_of_row(&self, at: Address) -> u64 {
        let row_end = covering(&self.ranges, at, Unpacked::size).map(|Unpacked { map, rows }| {
            let row = rows.partition_point(|&(end, _)| end <= at.offset - map.start);
            map.start.saturating_add(rows[row].0)
        });
        let next_point =
            if self.points.contains_key(&at) { at.offset } else { next_start(&self.points, at) };
        row_end.unwrap_or(u64::MAX).min(next_point).min(next_start(&self.ranges, at))
    }

    /// The texts of the functions that are inlined at `at`, innermost first, each with the line that it is at;
    /// then the line in the function that holds them all.
    pub fn at(&self, at: Address) -> (Vec<(u32, Line<'_>)>, Line<'_>) {
        let mut inlined = Vec::new();
        let found = self.points.get(&at).or_else(|| covering(&self.ranges, at, Unpacked::size));
        let Some(Unpacked { map, rows }) = found else { return (inlined, Line::default()) };
        let row = rows.partition_point(|&(end, _)| end <= at.offset - map.start);
        let cell = |column: &[u32], index: usize| column.get(index).copied().unwrap_or(0);
        let text = |id| self.texts.get(&id).map_or("", |text: &Text| text.value.as_str());
        let mut line = Line { file: text(cell(&map.row_files, row)), number: rows[row].1 };
        let mut call = cell(&map.row_inlines, row) as usize;
        while call > 0 && inlined.len() < MAX_INLINE_DEPTH {
            inlined.push((cell(&map.inline_names, call - 1), line));
            line = Line {
                file: text(cell(&map.inline_files, call - 1)),
                number: cell(&map.inline_lines, call - 1),
            };
            call = (cell(&map.inline_parents, call - 1) as usize).min(call - 1);
        }
        (inlined, line)
    }
}
