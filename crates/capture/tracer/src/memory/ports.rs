//! Counts each access in the row of its instruction and object, and passes it on to the caches.
//!
//! Most accesses are to the line that their set saw last. Those hit and change nothing, and are dropped here.

use std::io;
use std::ops::Range;

use coreglass_memory::caches::Geometry;
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use super::hierarchy::{Access, BATCH, Batch, Conveyor, Order, Settling, What};
use super::inclusive::{Done, Mark, Transfer};
use super::owners::Owners;
use super::tally::Key;
use crate::translate::Operand;
use crate::{Output, Setup};

const RECENT: usize = 1 << 15;
/// Threads that come and go leave rows behind, which are dropped once there are so many.
const MAX_ROWS: usize = 1 << 20;
/// A string instruction that seems to be longer is one whose record the target has scribbled on.
const LONGEST_SWEEP: u64 = 1 << 40;

/// A batch is sent once it has so many, as few accesses may pass the filter.
const MARKS: usize = 8192;

/// The filter has so many places for data, and as many for instructions.
const FILTER: usize = 128;

/// One operand of a translated instruction.
#[derive(Clone, Copy)]
struct Port {
    operand: Operand,
    /// Lines that differ in these bits are in different sets.
    mask: u8,
    /// Where its half of the filter starts.
    half: u8,
    /// The last place in a line at which it fits, which may be before the line.
    last_fit: i16,
    what: What,
    /// Addresses that are known to belong to its row's object.
    start: u64,
    length: u64,
    object: u32,
    /// Accesses that are not in the row yet.
    count: u64,
}

struct Rows {
    owners: Owners,
    has_objects: bool,
    thread: u32,
    /// By port.
    places: Vec<Frame>,
    numbers: HashMap<Key, u32>,
    /// It spares most lookups. A row is there by its port, thread and object.
    recent: Vec<([u32; 3], u32)>,
    totals: Vec<u64>,
    /// Those that the caches' thread has not been told of.
    new: Vec<Key>,
}

pub struct Ports {
    ports: Vec<Port>,
    rows: Rows,
    line_bits: u32,
    /// For data, and for instructions.
    masks: [u8; 2],
    /// The latest line of each group of sets in the present thread's first levels.
    latest: Box<[u64; 2 * FILTER]>,
    batch: Batch,
    conveyor: Conveyor,
    /// Since the last mark. It means something only with `has_marks`.
    pub done: Done,
    pub has_marks: bool,
}

impl Ports {
    pub fn start(
        geometry: Geometry,
        owners: Owners,
        output: Output,
        setup: &Setup,
    ) -> io::Result<Self> {
        let (places, numbers, totals, new) = Default::default();
        let recent = vec![([0; 3], 0); RECENT];
        let firsts = [geometry.build().next(), Some(geometry.build_for_instructions())];
        let masks = firsts.map(|first| {
            (first.map_or(1, |first| 1 << first.sets().trailing_zeros()).min(FILTER) - 1) as u8
        });
        Ok(Self {
            ports: Vec::new(),
            rows: Rows {
                owners,
                has_objects: !setup.omits_objects,
                thread: 0,
                places,
                numbers,
                recent,
                totals,
                new,
            },
            line_bits: geometry.line_bits(),
            masks,
            latest: Box::new([u64::MAX; _]),
            batch: Batch::new(),
            conveyor: Conveyor::start(geometry, output)?,
            done: Done::default(),
            has_marks: setup.simulates_calls,
        })
    }

    pub fn owners(&mut self) -> &mut Owners {
        &mut self.rows.owners
    }

    pub fn has_objects(&self) -> bool {
        self.rows.has_objects
    }

    /// The number that the next port gets.
    pub fn next(&self) -> u32 {
        self.ports.len() as u32
    }

    pub fn add(&mut self, operand: Operand, place: Frame) -> u32 {
        let what = What { row: 0, size: operand.size, is_fetch: operand.is_fetch() };
        let (mask, half) =
            (self.masks[usize::from(what.is_fetch)], u8::from(what.is_fetch) * FILTER as u8);
        let last_fit = (1 << self.line_bits) - operand.size as i16;
        self.ports.push(Port {
            operand,
            mask,
            half,
            last_fit,
            what,
            start: 0,
            length: 0,
            object: u32::MAX,
            count: 0,
        });
        self.rows.places.push(place);
        self.next() - 1
    }

    /// Makes ports forget whose their addresses were, as the thread or the owners are changing.
    pub fn reset(&mut self, ports: Range<u32>) {
        for port in &mut self.ports[ports.start as usize..ports.end as usize] {
            self.rows.settle(port);
            (port.length, port.object) = (0, u32::MAX);
        }
    }

    /// Takes an access of each of `count` ports from `first`.
    #[inline(always)]
    pub fn take(&mut self, first: u32, count: u16, locate: impl Fn(&Operand) -> u64) {
        let count = usize::from(count);
        if self.batch.length + count > BATCH {
            self.send_batch();
        }
        let (batch, ports) = (&mut self.batch, &mut self.ports[first as usize..][..count]);
        let (bits, latest, accesses) =
            (self.line_bits, &mut *self.latest, &mut batch.accesses[batch.length..][..count]);
        let (in_line, mut kept) = ((1 << bits) - 1, 0);
        for (index, port) in ports.iter_mut().enumerate() {
            let address = locate(&port.operand);
            if address.wrapping_sub(port.start) >= port.length {
                self.rows.retune(port, first + index as u32, address);
            }
            port.count += 1;
            let (line, place) =
                (address >> bits, |line: u64| usize::from(line as u8 & port.mask | port.half));
            let mut is_news = std::mem::replace(&mut latest[place(line)], line) != line;
            if address as i16 & in_line > port.last_fit {
                is_news = true;
                (line..=address.wrapping_add(u64::from(port.what.size) - 1) >> bits)
                    .for_each(|line| latest[place(line)] = line);
            }
            // No predictor can tell which are news, so all are stored.
            accesses[kept] = Access { address, what: port.what };
            kept += usize::from(is_news);
        }
        batch.length += kept;
    }

    /// Takes an access that is not one of a fragment's plain ones, and so many `more` that are sure to hit.
    pub fn take_odd(&mut self, port: u32, address: u64, more: u64) {
        self.take(port, 1, |_| address);
        let port = &mut self.ports[port as usize];
        port.count += more;
        let [reads, writes] = if port.operand.writes { [0, 1 + more] } else { [1 + more, 0] };
        self.done.add_steps([0, reads, writes, 0]);
    }

    /// The thread goes to another function here.
    #[inline(always)]
    pub fn mark(&mut self, transfer: Transfer) {
        self.batch.marks.push(Mark {
            accesses: self.batch.length,
            done: std::mem::take(&mut self.done),
            transfer,
        });
        if self.batch.marks.len() >= MARKS {
            self.send_batch();
        }
    }

    /// Only the first element in each line is simulated, as the rest are sure to hit. Gives how
    /// many elements there are.
    pub fn sweep(&mut self, port: u32, from: u64, to: u64) -> u64 {
        let (size, line) = (u64::from(self.ports[port as usize].operand.size), 1 << self.line_bits);
        let elements = from.abs_diff(to) % LONGEST_SWEEP / size;
        let (mut left, mut address) = (elements, from);
        while left > 0 {
            let room = if to > from { line - address % line } else { address % line + size };
            let count = (room / size).clamp(1, left);
            self.take_odd(port, address, count - 1);
            let step = (count * size) as i64;
            address = address.wrapping_add_signed(if to > from { step } else { -step });
            left -= count;
        }
        elements
    }

    #[inline(never)]
    fn send_batch(&mut self) {
        if self.has_marks && self.done != Done::default() {
            let done = std::mem::take(&mut self.done);
            self.batch.marks.push(Mark {
                accesses: self.batch.length,
                done,
                transfer: Transfer::None,
            });
        }
        if self.batch.length > 0 || !self.batch.marks.is_empty() {
            let batch = std::mem::replace(&mut self.batch, self.conveyor.empty_batch());
            let (thread, new_rows) = (self.rows.thread, std::mem::take(&mut self.rows.new));
            self.conveyor.send(Order::Run { thread, new_rows, batch });
        }
    }

    // All ports must have been reset before any of the following.

    pub fn switch_to(&mut self, thread: u32) {
        self.send_batch();
        self.latest.fill(u64::MAX);
        self.rows.thread = thread;
    }

    pub fn end(&mut self, thread: u32) {
        self.send_batch();
        self.conveyor.send(Order::End { thread });
    }

    pub fn settle_caches(&mut self, settling: Settling) {
        if settling.empties_caches {
            self.latest.fill(u64::MAX);
        }
        self.conveyor.send(Order::Settle(settling));
    }

    pub fn clear(&mut self) {
        (self.ports, self.rows.places) = Default::default();
        self.rows.recent.fill(([0; 3], 0));
    }

    pub fn flush(&mut self) {
        self.send_batch();
        let Rows { totals, numbers, recent, .. } = &mut self.rows;
        let drops_rows = totals.len() > MAX_ROWS;
        let kept = vec![0; if drops_rows { 0 } else { totals.len() }];
        self.conveyor.send(Order::Flush { totals: std::mem::replace(totals, kept), drops_rows });
        if drops_rows {
            numbers.clear();
            recent.fill(([0; 3], 0));
        }
    }
}

impl Rows {
    #[inline(always)]
    fn settle(&mut self, port: &mut Port) {
        if let Some(total) = self.totals.get_mut(port.what.row as usize) {
            *total += std::mem::take(&mut port.count);
        }
    }

    /// Gives a port the row for `address`.
    #[inline(never)]
    fn retune(&mut self, port: &mut Port, number: u32, address: u64) {
        let (object, same) = if port.operand.is_fetch() || !self.has_objects {
            (0, 0..u64::MAX)
        } else {
            self.owners.object(address)
        };
        (port.start, port.length) = (same.start, same.end - same.start);
        if object != port.object {
            self.settle(port);
            let index = number.wrapping_add(object.wrapping_mul(0x9e37)) as usize % RECENT;
            let tag = [number, self.thread, object];
            if self.recent[index].0 != tag {
                self.recent[index] = (tag, self.find(port.operand, number, object));
            }
            (port.object, port.what.row) = (object, self.recent[index].1);
        }
    }

    #[inline(never)]
    fn find(&mut self, Operand { reads, writes, .. }: Operand, port: u32, object: u32) -> u32 {
        let key =
            Key { thread: self.thread, object, place: self.places[port as usize], reads, writes };
        *self.numbers.entry(key).or_insert_with(|| {
            self.new.push(key);
            self.totals.push(0);
            self.totals.len() as u32 - 1
        })
    }
}
