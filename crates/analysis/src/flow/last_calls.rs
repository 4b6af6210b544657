//! Where each thread's trace ends: its stack there, and the calls that led up to it.

use std::collections::{BTreeMap, VecDeque};

use coreglass_model::flow::{Block, Moment};
use coreglass_model::table::{Cell, Column, Table};
use coreglass_model::text::base_name;

use super::follow::{Context, Measure};
use crate::call_stack::Frame;
use crate::catalog::{Address, Catalog};
use crate::frames;

const CALLS_KEPT: usize = 100;
const FRAMES_KEPT: usize = 100;

struct Call {
    function: u32,
    site: Option<u32>,
    at: u64,
    depth: usize,
    took: Option<u64>,
}

#[derive(Default)]
pub struct LastCalls {
    /// By thread, the oldest first.
    recent: BTreeMap<u32, VecDeque<Call>>,
    current: VecDeque<Call>,
    thread: u32,
    depth: usize,
    pub rows: Rows,
}

/// By thread, the rows of its stack and of its calls, both with the latest first.
pub type Rows = BTreeMap<u32, [Vec<Vec<Cell>>; 2]>;

fn line(frame: &frames::Frame) -> Cell {
    match frame.line.file {
        "" => Cell::Missing,
        file => Cell::Text(format!("{}:{}", base_name(file), frame.line.number)),
    }
}

impl<'a> Measure<'a> for LastCalls {
    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], new: &[Frame]) {
        let calls = self.recent.remove(&context.at.thread).unwrap_or_default();
        self.recent.insert(self.thread, std::mem::replace(&mut self.current, calls));
        (self.thread, self.depth) = (context.at.thread, new.len());
    }

    #[inline]
    fn open(
        &mut self,
        context: &mut Context<'a>,
        &Frame { function, site, .. }: &Frame,
        called: bool,
    ) {
        self.depth += 1;
        if called && context.in_window() && context.wants(function) {
            if self.current.len() == CALLS_KEPT {
                self.current.pop_front();
            }
            self.current.push_back(Call {
                function,
                site,
                at: context.at.instructions,
                depth: self.depth,
                took: None,
            });
        }
    }

    #[inline]
    fn close(&mut self, context: &mut Context<'a>, frame: &Frame, took: Option<Moment>) {
        let began = took.map(|took| context.at.instructions - took.instructions);
        let is_kept = self.current.front().is_some_and(|oldest| Some(oldest.at) <= began);
        let mut since =
            self.current.iter_mut().rev().take_while(|call| is_kept && Some(call.at) >= began);
        if let Some(call) =
            since.find(|call| (call.depth, call.function) == (self.depth, frame.function))
        {
            call.took = took.map(|took| took.instructions);
        }
        self.depth -= 1;
    }

    fn ends(&mut self, context: &mut Context<'a>, frames: &[Frame]) {
        let Context { places, at, .. } = &*context;
        let Some(block @ &Block { module, .. }) =
            places.blocks_of(at.span).next_back().filter(|_| !frames.is_empty())
        else {
            return;
        };
        // The instruction that was about to run is the one that faulted, if any did.
        let next = Address { module, offset: block.end() };
        let same_function = |at| places.frames.at(at).last().map(|frame| frame.name);
        let last = Address { module, offset: block.end().wrapping_sub(1) };
        let leaf = if block.code.is_empty() || same_function(next) == same_function(last) {
            next
        } else {
            last
        };
        let sites =
            frames.iter().rev().filter_map(|frame| Some(places.sites.all[frame.site? as usize]));
        let mut stack = Vec::new();
        for address in [leaf].into_iter().chain(sites).take(FRAMES_KEPT) {
            let place = Cell::Text(format!("{:#x}", address.offset));
            stack.extend(places.frames.at(address).iter().map(|frame| {
                vec![frame.name.into(), frame.module.into(), line(frame), place.clone()]
            }));
        }
        let row = |call: &Call| {
            let (name, module) = places.functions.all[call.function as usize];
            let caller = call.site.map(|site| places.at_site(site)[0]);
            let (ago, took) = (Cell::Count(at.instructions - call.at), call.took.map(Cell::Count));
            vec![
                name.into(),
                module.into(),
                caller.map(|frame| frame.name).into(),
                caller.as_ref().map(line).into(),
                Cell::Count(call.depth as u64),
                ago,
                took.into(),
            ]
        };
        self.rows.insert(at.thread, [stack, self.current.iter().rev().map(row).collect()]);
    }
}

/// Two tables for each thread.
pub fn tables(catalog: &Catalog, rows: Rows) -> Vec<Table> {
    let name = |heading| [Column::shown("name", heading), Column::shown("module", "module")];
    let mut tables = Vec::new();
    for (thread, [stack, calls]) in rows {
        let tid = catalog.threads.get(&thread).map_or(0, |thread| thread.tid);
        let with_tid = |rows: Vec<Vec<Cell>>| {
            rows.into_iter().map(|row| [row, vec![Cell::Id(tid)]].concat()).collect()
        };
        let thread = format!("{} ({tid})", catalog.thread_name(thread));
        let more = [
            Column::shown("line", "line"),
            Column::shown("address", "address"),
            Column::detail("tid"),
        ];
        tables.push(Table {
            view: "stack",
            title: format!("Where {thread} stopped"),
            method: "from the calls that it made, innermost first".into(),
            columns: [&name("function")[..], &more].concat(),
            rows: with_tid(stack),
            ..Table::default()
        });
        let more = [
            Column::shown("caller", "caller"),
            Column::shown("line", "line"),
            Column::detail("depth"),
            Column::shown("instructions_ago", "ago"),
            Column::shown("instructions", "took"),
            Column::detail("tid"),
        ];
        tables.push(Table {
            view: "last-calls",
            title: format!("Last calls of {thread}"),
            method: "the latest first; a dash is a call that had not returned".into(),
            unit: "instructions".into(),
            columns: [&name("function")[..], &more].concat(),
            rows: with_tid(calls),
        });
    }
    tables
}
