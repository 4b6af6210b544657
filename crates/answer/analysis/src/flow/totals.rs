//! What each function, line or module costs with all that it calls.
//!
//! A row is charged while any frame was called from it, and otherwise for its own instructions.
//! That counts a recursion once, and needs no tree of stacks.

use coreglass_model::flow::{Moment, Runs, Tallies};
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::places::{Lazily, Numbering, Part, Places};
use crate::call_stack::Frame;
use crate::frames::Named;
use crate::views::functions::{FunctionKey, RowKey};

#[derive(Clone, Copy, Default)]
struct Charge {
    /// How many frames were called from the row.
    callees: u32,
    since: u64,
    total: u64,
}

struct Selected {
    instructions: u32,
    /// Each row that any of them is in, and how many are.
    rows: Box<[(u32, u32)]>,
    /// Since the thread last changed.
    times: u64,
}

pub struct Totals<'a> {
    /// `None` to count blocks and nothing else.
    key: Option<FunctionKey>,
    rows: Numbering<RowKey<'a>>,
    charges: Vec<Charge>,
    site_rows: Lazily<Box<[u32]>>,
    /// By set of tail callers.
    tail_rows: Lazily<Box<[u32]>>,
    spans: Lazily<Selected>,
    /// Selected instructions so far, of all threads.
    clock: u64,
    thread: u32,
    touched: Vec<(u32, Part)>,
    /// By thread, span and part.
    times: HashMap<(u32, u32, Part), u64>,
    calls: Lazily<u64>,
}

/// What one replay has added up.
pub struct Summed<'a> {
    /// Its runs are by a block's index doubled, plus the [`Part`].
    pub tallies: Tallies,
    pub totals: Vec<(RowKey<'a>, u64)>,
    pub calls: Vec<(Named<'a>, u64)>,
}

impl<'a> Totals<'a> {
    pub fn new(key: Option<FunctionKey>) -> Self {
        let (rows, charges, site_rows, tail_rows, spans, touched, times, calls) =
            Default::default();
        Self {
            key,
            rows,
            charges,
            site_rows,
            tail_rows,
            spans,
            clock: 0,
            thread: 0,
            touched,
            times,
            calls,
        }
    }

    fn change_thread(&mut self, thread: u32) {
        for (span, part) in self.touched.drain(..) {
            let selected = self.spans.of_span(span, part, || Selected {
                instructions: 0,
                rows: [].into(),
                times: 0,
            });
            *self.times.entry((self.thread, span, part)).or_default() +=
                std::mem::take(&mut selected.times);
        }
        self.thread = thread;
    }

    pub fn finish(mut self, places: Places<'a>) -> Summed<'a> {
        self.change_thread(0);
        let totals =
            self.rows.all.into_iter().zip(self.charges.iter().map(|charge| charge.total)).collect();
        let calls = (0..)
            .zip(places.functions.all)
            .map(|(id, name)| (name, *self.calls.get(id, || 0)))
            .collect();
        let mut runs: HashMap<_, Runs> = HashMap::default();
        for ((thread, span, part), times) in self.times {
            for block in &*places.spans.all[span as usize] {
                runs.entry((thread, block * 2 + part as u32)).or_default().times += times;
            }
        }
        Summed {
            tallies: Tallies { blocks: places.blocks, runs, ..Tallies::default() },
            totals,
            calls,
        }
    }

    #[inline]
    fn for_rows_of(
        &mut self,
        places: &Places<'a>,
        frame: &Frame,
        mut change: impl FnMut(&mut Charge),
    ) {
        if frame.tail_callers != 0 {
            let rows = self.tail_rows.get(frame.tail_callers, || {
                let functions = &places.tail_callers.all[frame.tail_callers as usize];
                let frames =
                    Vec::from_iter(functions.iter().map(|&id| places.frames.named(id).frame()));
                let key = self.key.filter(|&key| key != FunctionKey::Line);
                let rows = distinct_rows(key, &frames, &mut self.rows);
                self.charges.resize(self.rows.all.len(), Charge::default());
                rows.into()
            });
            rows.iter().for_each(|&row| change(&mut self.charges[row as usize]));
        }
        let Some(site) = frame.site else { return };
        let rows = self.site_rows.get(site, || {
            let rows = distinct_rows(self.key, &places.at_site(site), &mut self.rows);
            self.charges.resize(self.rows.all.len(), Charge::default());
            rows.into()
        });
        rows.iter().for_each(|&row| change(&mut self.charges[row as usize]));
    }
}

fn distinct_rows<'a>(
    key: Option<FunctionKey>,
    frames: &[crate::frames::Frame<'a>],
    rows: &mut Numbering<RowKey<'a>>,
) -> Vec<u32> {
    let keys = frames.iter().filter_map(|frame| RowKey::of_code(key?, frame));
    let mut ids: Vec<_> = keys.map(|key| rows.id(key)).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

impl<'a> Measure<'a> for Totals<'a> {
    #[inline]
    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, called: bool) {
        if called && context.in_window() && context.wants(frame.function) {
            *self.calls.get(frame.function, || 0) += 1;
        }
        let clock = self.clock;
        self.for_rows_of(&context.places, frame, |charge| {
            if charge.callees == 0 {
                charge.since = clock;
            }
            charge.callees += 1;
        });
    }

    #[inline]
    fn close(&mut self, context: &mut Context<'a>, frame: &Frame, _: Option<Moment>) {
        let clock = self.clock;
        self.for_rows_of(&context.places, frame, |charge| {
            charge.callees -= 1;
            if charge.callees == 0 {
                charge.total += clock - charge.since;
            }
        });
    }

    #[inline]
    fn run(&mut self, context: &mut Context<'a>, span: u32, part: Part) {
        if context.at.thread != self.thread {
            self.change_thread(context.at.thread);
        }
        let selected = self.spans.of_span(span, part, || {
            let (mut instructions, mut rows) = (0, HashMap::default());
            for frames in context.places.instructions(span, part) {
                instructions += 1;
                distinct_rows(self.key, &frames, &mut self.rows)
                    .into_iter()
                    .for_each(|row| *rows.entry(row).or_default() += 1);
            }
            self.charges.resize(self.rows.all.len(), Charge::default());
            Selected { instructions, rows: rows.into_iter().collect(), times: 0 }
        });
        if selected.times == 0 {
            self.touched.push((span, part));
        }
        selected.times += 1;
        self.clock += u64::from(selected.instructions);
        for &(row, instructions) in &selected.rows {
            let charge = &mut self.charges[row as usize];
            charge.total += if charge.callees == 0 { instructions.into() } else { 0 };
        }
    }
}
