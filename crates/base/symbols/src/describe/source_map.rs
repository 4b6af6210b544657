//! Packs source rows into [`SourceMap`] events.

use std::sync::Arc;

use coreglass_model::event::{Event, SourceMap, Text};
use foldhash::HashMap;

use crate::{Callee, InlinedCall, SourceLine, SourceRow};

/// Keeps each event well inside a chunk.
const MAX_ROWS: usize = 1 << 14;

/// Writes each name once, as a [`Text`].
#[derive(Default)]
pub struct SourceMaps {
    /// Ids are counted on from here.
    pub first_text_id: u32,
    files: HashMap<Arc<str>, u32>,
    callees: HashMap<Arc<Callee>, u32>,
}

impl SourceMaps {
    pub fn write(&mut self, module: u32, rows: &[SourceRow], out: &mut Vec<Event>) {
        for rows in rows.chunks(MAX_ROWS) {
            let mut map = SourceMap { module, start: rows[0].range.start, ..SourceMap::default() };
            let mut inlines: HashMap<(u32, &InlinedCall), u32> = HashMap::default();
            let (mut address, mut line) = (map.start, 0u32);
            let unknown = SourceLine::default();
            for row in rows {
                let gap = (address..row.range.start, &unknown, &[][..]);
                for (range, source, inlined) in
                    [gap, (row.range.clone(), &row.source, &row.inlined)]
                {
                    if range.is_empty() {
                        continue;
                    }
                    let innermost = inlined.iter().fold(0, |parent, call| {
                        *inlines.entry((parent, call)).or_insert_with(|| {
                            map.inline_names.push(self.callee(&call.callee, out));
                            map.inline_parents.push(parent);
                            map.inline_files.push(self.file(&call.site.file, out));
                            map.inline_lines.push(call.site.line);
                            map.inline_names.len() as u32
                        })
                    });
                    map.row_sizes.push(u32::try_from(range.end - range.start).unwrap_or(u32::MAX));
                    map.row_files.push(self.file(&source.file, out));
                    map.row_line_steps.push(source.line.wrapping_sub(line) as i32);
                    map.row_inlines.push(innermost);
                    (address, line) = (range.end, source.line);
                }
            }
            out.push(map.into());
        }
    }

    /// Writes maps whose `texts` were numbered by other [`SourceMaps`], from 1.
    pub fn adopt(
        &mut self,
        module: u32,
        texts: Vec<Text>,
        maps: Vec<SourceMap>,
        out: &mut Vec<Event>,
    ) {
        let own = texts.into_iter().map(|Text { value: name, identity, .. }| match identity {
            Some(identity) => self.callee(&Arc::new(Callee { name, identity }), out),
            None => self.file(&name.into(), out),
        });
        let ids = Vec::from_iter([0].into_iter().chain(own));
        for mut map in maps {
            let used = [&mut map.row_files, &mut map.inline_names, &mut map.inline_files];
            used.into_iter()
                .flatten()
                .for_each(|id| *id = ids.get(*id as usize).copied().unwrap_or(0));
            out.push(SourceMap { module, ..map }.into());
        }
    }

    fn next_id(&self) -> u32 {
        self.first_text_id + (self.files.len() + self.callees.len()) as u32 + 1
    }

    fn file(&mut self, path: &Arc<str>, out: &mut Vec<Event>) -> u32 {
        if path.is_empty() {
            return 0;
        }
        self.files.get(path).copied().unwrap_or_else(|| {
            let id = self.next_id();
            self.files.insert(path.clone(), id);
            out.push(Text { id, value: path.to_string(), identity: None }.into());
            id
        })
    }

    fn callee(&mut self, callee: &Arc<Callee>, out: &mut Vec<Event>) -> u32 {
        self.callees.get(callee).copied().unwrap_or_else(|| {
            let id = self.next_id();
            self.callees.insert(callee.clone(), id);
            let Callee { name: value, identity } = Callee::clone(callee);
            out.push(Text { id, value, identity: Some(identity) }.into());
            id
        })
    }
}
