//! Runs batches of accesses through the caches, on a thread of its own.
//!
//! The last level is shared by all threads of a process, and each has the others to itself. Each level
//! takes all that the one before has missed, so that our own cache misses overlap.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

use coreglass_memory::caches::{Cache, Geometry};
use coreglass_model::costs::Counter;
use foldhash::HashMap;

use super::inclusive::{Inclusive, Mark};
use super::tally::{Key, Tally};
use crate::Output;

pub const BATCH: usize = 1 << 14;
const QUEUE: usize = 4;
/// So many accesses at a time keep the lists in the nearest cache.
const SLICE: usize = 2048;

/// An access that the caches must see.
#[derive(Clone, Copy, Default)]
pub struct Access {
    pub address: u64,
    pub what: What,
}

/// All that one operand's accesses have in common. It is copied as one word.
#[derive(Clone, Copy, Default)]
#[repr(align(8))]
pub struct What {
    pub row: u32,
    pub size: u16,
    pub is_fetch: bool,
}

/// One thread's accesses, in order.
pub struct Batch {
    pub accesses: Box<[Access]>,
    pub length: usize,
    pub marks: Vec<Mark>,
}

impl Batch {
    pub fn new() -> Self {
        Self { accesses: vec![Access::default(); BATCH].into(), length: 0, marks: Vec::new() }
    }
}

/// It is dropped once all orders before it have been carried out.
pub struct Settling {
    pub empties_caches: bool,
    pub _done: mpsc::Sender<()>,
}

pub enum Order {
    Settle(Settling),
    /// The rows that are new get the next numbers.
    Run {
        thread: u32,
        new_rows: Vec<Key>,
        batch: Batch,
    },
    End {
        thread: u32,
    },
    /// With each row's accesses since the last time.
    Flush {
        totals: Vec<u64>,
        drops_rows: bool,
    },
}

/// The way to the caches' thread. Dropping it waits for that.
pub struct Conveyor {
    running: Option<(SyncSender<Order>, JoinHandle<()>)>,
    empty: Receiver<Batch>,
}

impl Conveyor {
    pub fn start(geometry: Geometry, output: Output) -> io::Result<Self> {
        let ((orders, arriving), (emptied, empty)) = (mpsc::sync_channel(QUEUE), mpsc::channel());
        let thread = std::thread::Builder::new().name("caches".into()).spawn(move || {
            let mut hierarchy = Hierarchy::new(geometry);
            for order in arriving {
                match order {
                    Order::Run { thread, new_rows, mut batch } => {
                        new_rows.into_iter().for_each(|key| hierarchy.tally.add_row(key));
                        hierarchy.run(thread, &batch);
                        batch.marks.clear();
                        let _ = emptied.send(Batch { length: 0, ..batch });
                    }
                    Order::Settle(Settling { empties_caches: true, .. }) => {
                        let Hierarchy { tally, calls, .. } = hierarchy;
                        hierarchy = Hierarchy { tally, calls, ..Hierarchy::new(geometry) };
                    }
                    Order::Settle(_) => {}
                    Order::End { thread } => {
                        hierarchy.cores.remove(&thread);
                        if let Some(mut calls) = hierarchy.calls.remove(&thread) {
                            calls.flush(thread, &output);
                        }
                    }
                    Order::Flush { totals, drops_rows } => {
                        hierarchy.tally.flush(&totals, &output);
                        for (&thread, calls) in &mut hierarchy.calls {
                            calls.flush(thread, &output);
                        }
                        if drops_rows {
                            hierarchy.tally = Tally::default();
                        }
                    }
                }
            }
        })?;
        Ok(Self { running: Some((orders, thread)), empty })
    }

    pub fn empty_batch(&self) -> Batch {
        self.empty.try_recv().unwrap_or_else(|_| Batch::new())
    }

    pub fn send(&self, order: Order) {
        if let Some((orders, _)) = &self.running {
            orders.send(order).expect("the caches' thread runs until this is dropped");
        }
    }
}

impl Drop for Conveyor {
    fn drop(&mut self) {
        if let Some((orders, thread)) = self.running.take() {
            drop(orders);
            let _ = thread.join();
        }
    }
}

/// The caches that one thread has to itself.
struct Core {
    /// For data, and for instructions.
    first: [Cache; 2],
    others: Vec<Cache>,
}

/// A line that the caches must see.
#[derive(Clone, Copy)]
struct Touch {
    line: u64,
    /// Its access.
    index: usize,
}

struct Hierarchy {
    geometry: Geometry,
    cores: HashMap<u32, Core>,
    /// There is none if the first level is the only one.
    last_level: Option<Cache>,
    tally: Tally,
    calls: HashMap<u32, Inclusive>,
}

/// Calls `keep` with the index of each item that passes. It tests 64 before it keeps any, because
/// a branch on each test would be mispredicted, and a store that depends on it would stall the next.
#[inline(always)]
fn select<T: Copy>(
    items: &[T],
    mut passes: impl FnMut((usize, T)) -> bool,
    mut keep: impl FnMut(usize),
) {
    for (first, chunk) in (0..).step_by(64).zip(items.chunks(64)) {
        let bits = (first..)
            .zip(chunk)
            .fold(0u64, |bits, (index, &item)| bits << 1 | u64::from(passes((index, item))));
        let mut bits = bits.reverse_bits() >> (64 - chunk.len());
        while bits != 0 {
            keep(first + bits.trailing_zeros() as usize);
            bits &= bits - 1;
        }
    }
}

impl Hierarchy {
    fn new(geometry: Geometry) -> Self {
        Self {
            geometry,
            cores: HashMap::default(),
            last_level: geometry.build().skip(1).last(),
            tally: Tally::default(),
            calls: HashMap::default(),
        }
    }

    fn run(&mut self, thread: u32, batch: &Batch) {
        let (geometry, bits) = (self.geometry, self.geometry.line_bits());
        let Core { first, others } = self.cores.entry(thread).or_insert_with(|| {
            let mut own = geometry.build().take((geometry.depth() - 1).max(1));
            let first = [own.next().expect("there is a level"), geometry.build_for_instructions()];
            Core { first, others: own.collect() }
        });
        let (mut touches, mut missed, mut misses) = (Vec::new(), Vec::new(), Vec::new());
        let mut depths = [0u8; SLICE];
        let mut calls = batch.marks.first().map(|_| self.calls.entry(thread).or_default());
        let mut marks = batch.marks.iter().peekable();
        let slices = (0..).step_by(SLICE).zip(batch.accesses[..batch.length].chunks(SLICE));
        for (start, accesses) in slices {
            misses.clear();
            let mut spanned = Vec::new();
            let lacks = |(index, Access { address, what })| {
                let cache: &mut Cache = &mut first[usize::from(what.is_fetch)];
                let (line, last) =
                    (address >> bits, address.wrapping_add(u64::from(what.size) - 1) >> bits);
                let lacks = !cache.touch(line);
                if last != line {
                    spanned.extend(
                        (line + 1..=last)
                            .filter(|&line| !cache.touch(line))
                            .map(|line| Touch { line, index }),
                    );
                }
                lacks
            };
            select(accesses, lacks, |index| {
                misses.push(Touch { line: accesses[index].address >> bits, index })
            });
            misses.append(&mut spanned);
            misses.iter().for_each(|touch| depths[touch.index] = 1);
            touches.clone_from(&misses);
            for (depth, cache) in (2..).zip(others.iter_mut().chain(&mut self.last_level)) {
                missed.clear();
                select(
                    &touches,
                    |(_, touch)| !cache.touch(touch.line),
                    |at| missed.push(touches[at]),
                );
                missed.iter().for_each(|touch| depths[touch.index] = depth);
                std::mem::swap(&mut touches, &mut missed);
            }
            if calls.is_some() {
                misses.sort_by_key(|touch| touch.index);
            }
            // An access that spans lines counts once, at the deepest level that any came from.
            for &Touch { line, index } in &misses {
                if let depth @ 1.. = std::mem::take(&mut depths[index]) {
                    let row = accesses[index].what.row;
                    self.tally.add_miss(row, line << bits, depth.into());
                    let Some(calls) = &mut calls else { continue };
                    while let Some(mark) = marks.next_if(|mark| mark.accesses <= start + index) {
                        calls.pass(mark);
                    }
                    let Key { reads, writes, .. } = self.tally.key(row);
                    let [_, first, last] = Counter::of_access(reads, writes);
                    first.into_iter().for_each(|first| calls.costs.add(first, 1));
                    let is_last = usize::from(depth) >= geometry.depth();
                    last.into_iter().for_each(|last| calls.costs.add(last, is_last.into()));
                }
            }
        }
        if let Some(calls) = calls {
            marks.for_each(|mark| calls.pass(mark));
        }
    }
}
