//! What each function, line or module costs with all that it calls.
//!
//! A row is charged while any frame was called from it, and otherwise for its own instructions.
//! That counts a recursion once, and needs no tree of stacks.

use coreglass_model::flow::{Moment, Runs};
use foldhash::HashMap;

use super::executed::Executed;
use super::follow::{Context, Measure};
use super::places::{Lazily, Numbering, Part, Places};
use crate::call_stack::Frame;
use crate::frames::Named;
use crate::tables::functions::{FunctionKey, RowKey};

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
    /// The thread that runs, and the clock when it began to.
    turn: (u32, u64),
    /// Each thread's selected instructions in earlier turns.
    threads: HashMap<u32, u64>,
    calls: Lazily<u64>,
}

/// What has been counted of a selection.
#[derive(Default)]
pub struct Counted<'a> {
    pub executed: Executed,
    /// Each row's instructions with all that it calls, if a replay was asked for those.
    pub totals: Option<HashMap<RowKey<'a>, u64>>,
    /// Each function's calls, if there was a replay.
    pub calls: Option<HashMap<Named<'a>, u64>>,
}

impl<'a> Totals<'a> {
    pub fn new(key: Option<FunctionKey>) -> Self {
        let (rows, charges, site_rows, tail_rows, spans, turn, threads, calls) = Default::default();
        Self { key, rows, charges, site_rows, tail_rows, spans, clock: 0, turn, threads, calls }
    }

    fn change_thread(&mut self, thread: u32) {
        let (old, since) = std::mem::replace(&mut self.turn, (thread, self.clock));
        *self.threads.entry(old).or_default() += self.clock - since;
    }

    pub fn finish(mut self, places: &Places<'a>) -> Counted<'a> {
        self.change_thread(0);
        let totals = self.rows.all.into_iter().zip(self.charges.iter().map(|charge| charge.total));
        let calls =
            (0..).zip(&places.functions.all).map(|(id, &name)| (name, *self.calls.get(id, || 0)));
        // Which functions a replay has met outside its window depends on its route, so all count as met.
        let symbols = places.scope.catalog.symbols().keys().filter(|_| places.scope.has_window());
        let calls = symbols.map(|&start| (places.frames.function_at(start), 0)).chain(calls);
        let mut times: HashMap<_, u64> = HashMap::default();
        for (span, part, selected) in self.spans.by_span() {
            for &block in &*places.spans.all[span as usize] {
                *times.entry((block, part)).or_default() += selected.times;
            }
        }
        let runs = |((block, part), times): ((u32, Part), u64)| {
            (places.blocks[block as usize].clone(), part, Runs { times, taken: 0 })
        };
        Counted {
            executed: Executed::new(times.into_iter().map(runs).collect(), self.threads),
            totals: self.key.map(|_| totals.collect()),
            calls: Some(calls.collect()),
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
    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, calls: u64) {
        if calls > 0 && context.in_window() && context.wants(frame.function) {
            *self.calls.get(frame.function, || 0) += calls;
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
    fn run(&mut self, context: &mut Context<'a>, span: u32, part: Part, times: u64) {
        if context.at.thread != self.turn.0 {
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
        selected.times += times;
        self.clock += u64::from(selected.instructions) * times;
        for &(row, instructions) in &selected.rows {
            let charge = &mut self.charges[row as usize];
            charge.total += if charge.callees == 0 { u64::from(instructions) * times } else { 0 };
        }
    }
}
