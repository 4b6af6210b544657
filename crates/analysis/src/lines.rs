//! Source lines and inlined calls by address.

use std::collections::BTreeMap;

use coreglass_model::event::{SourceMap, Text};
pub use coreglass_model::stacks::Line;
use foldhash::HashMap;

use crate::catalog::{Address, covering};

const MAX_INLINE_DEPTH: usize = 256;

#[derive(Default)]
pub struct Lines {
    texts: HashMap<u32, String>,
    ranges: BTreeMap<Address, Unpacked>,
    /// Maps of a single address, which would hide a whole function's map that covers them.
    points: HashMap<Address, Unpacked>,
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
        self.texts.insert(text.id, text.value);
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

    pub fn inlined_names(&self) -> impl Iterator<Item = &str> {
        let ids = self.ranges.values().flat_map(|unpacked| &unpacked.map.inline_names);
        ids.filter_map(|id| self.texts.get(id)).map(String::as_str)
    }

    /// The functions that are inlined at `at`, innermost first, each with the line that it is at;
    /// then the line in the function that holds them all.
    pub fn at(&self, at: Address) -> (Vec<(&str, Line<'_>)>, Line<'_>) {
        let mut inlined = Vec::new();
        let found = self.points.get(&at).or_else(|| covering(&self.ranges, at, Unpacked::size));
        let Some(Unpacked { map, rows }) = found else { return (inlined, Line::default()) };
        let row = rows.partition_point(|&(end, _)| end <= at.offset - map.start);
        let cell = |column: &[u32], index: usize| column.get(index).copied().unwrap_or(0);
        let text = |id| self.texts.get(&id).map_or("", String::as_str);
        let mut line = Line { file: text(cell(&map.row_files, row)), number: rows[row].1 };
        let mut call = cell(&map.row_inlines, row) as usize;
        while call > 0 && inlined.len() < MAX_INLINE_DEPTH {
            let name =
                Some(text(cell(&map.inline_names, call - 1))).filter(|name| !name.is_empty());
            inlined.push((name.unwrap_or("[unknown]"), line));
            line = Line {
                file: text(cell(&map.inline_files, call - 1)),
                number: cell(&map.inline_lines, call - 1),
            };
            call = (cell(&map.inline_parents, call - 1) as usize).min(call - 1);
        }
        (inlined, line)
    }
}
