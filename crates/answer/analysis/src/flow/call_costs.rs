//! Each instruction's runs, and each call's instructions with all that it calls, for every part of a run.

use std::collections::VecDeque;

use coreglass_isa::Instruction;
use coreglass_model::costs::{Calls, Counter};
use coreglass_model::flow::{Moment, Stretch};
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::places::{Lazily, Part, Places};
use super::{FlowError, Traced};
use crate::call_stack::{Frame, Numbered};
use crate::catalog::Address;
use crate::costs::{Namer, Sheets, further_runs};
use crate::regions::Regions;

/// Of a longer chain of tail calls, as in an interpreter, only the first and the latest get the costs of the rest.
const LONGEST_CHAIN: usize = 8;

/// Those of one thread in one part.
#[derive(Default)]
struct Account {
    /// By span and [`Part`].
    times: HashMap<(u32, Part), u64>,
    /// What `rep` instructions add.
    further: HashMap<Address, u64>,
    /// By site and callee.
    calls: HashMap<(u32, u32), Calls>,
}

/// The selected instructions of a span.
struct Selected {
    count: u64,
    /// Each that has `rep`, and whether it is one of them.
    repeats: Box<[(Address, Instruction, bool)]>,
    /// Its runs that are in no account yet.
    times: u64,
}

/// A frame of the stack.
#[derive(Clone, Copy)]
struct OpenCall {
    /// Its site and function, if it has a caller.
    call: Option<(u32, u32)>,
    /// The calls that it stands for and that are in no account yet.
    count: u64,
    /// The clock when it was last charged.
    since: u64,
    /// It has made a tail call, and ends with the frame above it.
    has_jumped: bool,
}

struct CallCosts<'r> {
    regions: &'r Regions,
    counts_rounds: bool,
    accounts: HashMap<(u32, u32), Account>,
    /// The thread and part at hand, unless that is not collected, and its account.
    key: Option<(u32, u32)>,
    account: Account,
    spans: Lazily<Selected>,
    touched: Vec<(u32, Part)>,
    rounds: VecDeque<u64>,
    /// Selected instructions so far.
    clock: u64,
    stack: Vec<OpenCall>,
    /// The thread at hand, and the stacks of the others.
    thread: u32,
    other_stacks: HashMap<u32, Vec<OpenCall>>,
    /// The frame that was closed last, with those that had jumped to it, and the site of any jump out of it.
    closed: Vec<OpenCall>,
    jumps_from: Option<u32>,
    /// By function, whether it is a stub of the linker's, which Callgrind skips.
    stubs: HashMap<u32, bool>,
}

impl CallCosts<'_> {
    #[inline]
    fn charge(account: &mut Account, OpenCall { call, count, since, .. }: OpenCall, clock: u64) {
        if let Some(call) = call.filter(|_| clock > since) {
            let calls = account.calls.entry(call).or_default();
            calls.count += count;
            calls.inclusive.add(Counter::Ir, clock - since);
        }
    }

    fn charge_stack(&mut self) {
        for frame in &mut self.stack {
            Self::charge(
                &mut self.account,
                std::mem::replace(frame, OpenCall { count: 0, since: self.clock, ..*frame }),
                self.clock,
            );
        }
    }

    fn change_account(&mut self, key: Option<(u32, u32)>) {
        self.charge_stack();
        for (span, part) in self.touched.drain(..) {
            let selected = self.spans.of_span(span, part, || unreachable!("it has run"));
            *self.account.times.entry((span, part)).or_default() +=
                std::mem::take(&mut selected.times);
        }
        let old = (std::mem::replace(&mut self.key, key), std::mem::take(&mut self.account));
        self.accounts.extend(old.0.zip(Some(old.1)));
        self.account = key.and_then(|key| self.accounts.remove(&key)).unwrap_or_default();
    }

    fn finish<'a>(mut self, places: &Places<'a>) -> Sheets<'a> {
        self.change_account(None);
        let (namer, mut sheets) = (Namer::new(places.scope.catalog), Sheets::new());
        let place = |at: Address| namer.place(&places.frames.at(at), at.offset);
        for (key, Account { times, further, calls }) in self.accounts {
            let sheet = sheets.entry(key).or_default();
            // Spans share blocks, and each is decoded once.
            let mut blocks = HashMap::<(u32, Part), u64>::default();
            for ((span, part), times) in times {
                places.spans.all[span as usize]
                    .iter()
                    .for_each(|&block| *blocks.entry((block, part)).or_default() += times);
            }
            let of_block = |((block, part), times)| {
                let selected =
                    instructions(places, block, part).filter(|(.., is_selected)| *is_selected);
                selected.map(move |(at, ..)| (at, times))
            };
            for (at, times) in blocks.into_iter().flat_map(of_block).chain(further) {
                let (routine, spot) = place(at);
                sheet.own(routine, spot).add(Counter::Ir, times);
            }
            for ((site, callee), calls) in calls {
                let start = places.address_of(Numbered::Function, callee);
                sheet.add_calls(place(places.sites.all[site as usize]), place(start).0, calls);
            }
        }
        sheets
    }
}

/// A block's, each with whether it is selected.
fn instructions(
    places: &Places,
    block: u32,
    part: Part,
) -> impl Iterator<Item = (Address, Instruction, bool)> {
    let block = &places.blocks[block as usize];
    coreglass_isa::decode_all(block.arch, &block.code, block.address).map(move |one| {
        let at = Address { module: block.module, offset: one.address };
        (at, one, part == Part::Whole || places.is_wanted(&places.frames.at(at)))
    })
}

impl<'a> Measure<'a> for CallCosts<'_> {
    fn wants_rounds(&self) -> bool {
        self.counts_rounds
    }

    fn stretch(&mut self, _: &mut Context<'a>, stretch: &Stretch) {
        self.rounds = stretch.rounds.iter().copied().collect();
        let key =
            self.regions.part(stretch.thread, stretch.sequence).map(|part| (stretch.thread, part));
        if key != self.key {
            self.change_account(key);
        }
    }

    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], new: &[Frame]) {
        self.charge_stack();
        let old = std::mem::replace(&mut self.thread, context.at.thread);
        self.other_stacks.insert(old, std::mem::take(&mut self.stack));
        let is_whole = |stack: &Vec<OpenCall>| {
            stack.iter().filter(|call| !call.has_jumped).count() == new.len()
        };
        match self.other_stacks.remove(&self.thread).filter(is_whole) {
            Some(stack) => self
                .stack
                .extend(stack.into_iter().map(|call| OpenCall { since: self.clock, ..call })),
            None => new.iter().for_each(|frame| self.open(context, frame, 0)),
        }
    }

    #[inline]
    fn open(&mut self, _: &mut Context<'a>, frame: &Frame, calls: u64) {
        let (jumps_from, since) = (self.jumps_from.take(), self.clock);
        let mut site = frame.site;
        if let Some(from) = jumps_from.filter(|_| calls > 0) {
            if self.closed.len() >= LONGEST_CHAIN {
                self.closed.remove(1);
            }
            self.stack.extend(self.closed.drain(..).map(|call| OpenCall {
                count: 0,
                since,
                has_jumped: true,
                ..call
            }));
            site = Some(from);
        }
        let call = site.map(|site| (site, frame.function));
        self.stack.push(OpenCall { call, count: calls, since, has_jumped: false });
    }

    #[inline]
    fn close(&mut self, _: &mut Context<'a>, _: &Frame, _: Option<Moment>) {
        let below = self.stack.iter().rev().skip(1).take_while(|call| call.has_jumped).count();
        self.closed.clear();
        self.closed.extend(self.stack.drain(self.stack.len().saturating_sub(below + 1)..));
        self.closed.iter().for_each(|&call| Self::charge(&mut self.account, call, self.clock));
    }

    fn jumps(&mut self, Context { places, .. }: &mut Context<'a>, old: &Frame, site: u32) {
        let is_stub = *self.stubs.entry(old.function).or_insert_with(|| {
            let frames = places.frames.at(places.address_of(Numbered::Function, old.function));
            frames.last().is_some_and(|frame| frame.name.ends_with("@plt"))
        });
        self.jumps_from = if is_stub {
            self.closed.pop().and_then(|stub| Some(stub.call?.0))
        } else {
            Some(site)
        };
    }

    #[inline]
    fn run(&mut self, Context { places, .. }: &mut Context<'a>, span: u32, part: Part, _: u64) {
        if self.key.is_none() {
            return;
        }
        let selected = self.spans.of_span(span, part, || {
            let blocks = places.spans.all[span as usize].iter();
            let all = Vec::from_iter(blocks.flat_map(|&block| instructions(places, block, part)));
            let count = all.iter().filter(|(.., is_selected)| *is_selected).count() as u64;
            Selected {
                count,
                repeats: all.into_iter().filter(|(_, one, _)| one.repeats).collect(),
                times: 0,
            }
        });
        if selected.times == 0 {
            self.touched.push((span, part));
        }
        (selected.times, self.clock) = (selected.times + 1, self.clock + selected.count);
        for (at, instruction, is_selected) in &selected.repeats {
            if let Some(rounds) = self.rounds.pop_front().filter(|_| *is_selected) {
                // More than this is a damaged trace.
                let further = further_runs(instruction, rounds, 1).min(1 << 40);
                *self.account.further.entry(*at).or_default() += further;
                self.clock += further;
            }
        }
    }
}

impl<'a> Traced<'_, 'a> {
    /// The costs of what was collected, with calls.
    pub fn call_costs(&mut self) -> Result<Sheets<'a>, FlowError> {
        self.need_flow("a call")?;
        let (regions, counts_rounds) =
            (&self.selection.profile.regions, self.tracing.counts_rounds);
        let make = || {
            let (accounts, key, account, spans, touched, rounds, clock, stack) = Default::default();
            let (thread, other_stacks, closed, jumps_from, stubs) = Default::default();
            CallCosts {
                regions,
                counts_rounds,
                accounts,
                key,
                account,
                spans,
                touched,
                rounds,
                clock,
                stack,
                thread,
                other_stacks,
                closed,
                jumps_from,
                stubs,
            }
        };
        let (parts, _) =
            self.follow(&|_| true, None, make, |costs, places| costs.finish(&places))?;
        Ok(parts.into_iter().flatten().collect())
    }
}
