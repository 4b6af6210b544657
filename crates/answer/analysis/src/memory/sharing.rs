//! Finds cache lines that threads fight over.
//!
//! Hardware says when a load took its line from another core. The timer does not, so there the
//! evidence is a *crossing*: one thread is sampled on a line between two samples of another on it,
//! on a different CPU, one of them writes, and the other never left its CPU or the line meanwhile.
//! Threads that take turns, only read, or share a CPU make none.

use coreglass_model::event::{Access, AddressOrigin, Sample};
use coreglass_model::order::Order;
use foldhash::HashMap;

use super::{accessing, weight};
use crate::samples::SampleKey;

/// With this many lines, those that only one thread has been seen on are forgotten.
const MAX_LINES: usize = 1 << 17;
/// Of one line, only so many threads and places are told apart.
const MAX_PARTS: usize = 512;
/// A thread that is sampled on a line less often than once in so many is not held up by it.
const MAX_GAP: usize = 32;
/// A thread that ran for this share of a span never left its CPU; the rest is noise.
const RUNNING_SHARE: f64 = 0.8;
/// A line is suspected from this many crossings, which must also be this share of its samples.
const LEAST_CROSSINGS: (u64, f64) = (4, 0.05);
/// Accesses that are less than this share of a line's, such as its set-up, do not decide its kind.
const NOISE: f64 = 0.02;

/// The accesses that one instruction of one thread made to the same bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub place: SampleKey,
    /// In the line.
    pub offset: u32,
    pub object: u32,
    pub offset_in_object: Option<u64>,
    /// A bit for each byte of the line that it uses, and that it or its block stores to.
    touched: u128,
    pub written: u128,
    pub reads: bool,
    pub count: u64,
    weight: f64,
    /// The part of that which is from loads.
    load_weight: f64,
    pub contended: u64,
}

impl Part {
    pub fn weight(&self, only_loads: bool) -> f64 {
        if only_loads { self.load_weight } else { self.weight }
    }

    pub fn writes(&self) -> bool {
        self.written & self.touched != 0
    }
}

/// How far a thread has got.
#[derive(Clone, Copy, Default)]
struct Progress {
    samples: u64,
    cpu_ns: u64,
}

/// One thread's history on one line.
struct Visitor {
    thread: u32,
    first: Progress,
    last: Progress,
    last_ns: u64,
    cpu: Option<u32>,
    wrote: bool,
    count: u64,
    /// By how many of the thread's samples their two ends were apart.
    crossings: Option<Box<[u64; MAX_GAP]>>,
}

#[derive(Default)]
pub(crate) struct Line {
    pub parts: Vec<Part>,
    visitors: Vec<Visitor>,
}

#[derive(Default)]
pub(crate) struct Lines {
    is_double: bool,
    /// By process and address.
    pub all: HashMap<(u32, u64), Line>,
    threads: HashMap<u32, Progress>,
    /// The hardware says whether lines were contended.
    pub has_verdicts: bool,
    sweep_at: usize,
}

impl Lines {
    pub fn set_line_size(&mut self, bytes: u32) {
        self.is_double = bytes == 128;
    }

    pub fn add(&mut self, sample: &Sample, access: &Access, pid: u32) {
        let progress = self.threads.entry(sample.thread).or_default();
        progress.samples += 1;
        progress.cpu_ns = progress.cpu_ns.saturating_add(sample.weight);
        let progress = *progress;
        self.has_verdicts |= access.contended.is_some();
        let Some(address) = access.address else { return };
        if self.all.len() >= self.sweep_at.max(MAX_LINES) {
            let is_contended = |line: &Line| line.parts.iter().any(|part| part.contended > 0);
            self.all.retain(|_, line| line.visitors.len() > 1 || is_contended(line));
            self.sweep_at = 2 * self.all.len();
        }
        let offset = (address % if self.is_double { 128 } else { 64 }) as u32;
        let touched = (u128::MAX >> (128 - access.size.clamp(1, 64))) << offset;
        let nearby = u128::from(access.stored_nearby) << (offset & 64);
        let part = Part {
            place: accessing(sample, access),
            offset,
            object: access.object,
            offset_in_object: access.offset,
            touched,
            written: nearby | if access.writes { touched } else { 0 },
            reads: access.reads,
            count: 1,
            weight: weight(sample, access),
            load_weight: if access.reads { weight(sample, access) } else { 0.0 },
            contended: u64::from(access.contended == Some(true)),
        };
        let line = self.all.entry((pid, address - u64::from(offset))).or_default();
        line.add_part(part);
        if access.origin() != AddressOrigin::Hardware {
            line.visit(sample, progress, part.written != 0);
        } else if line.visitors.len() < 2 {
            line.visit(sample, Progress::default(), false);
        }
    }
}

impl Line {
    fn add_part(&mut self, new: Part) {
        let identity = |part: &Part| (part.place.thread, part.place.leaf, part.offset, part.object);
        let is_full = self.parts.len() >= MAX_PARTS;
        let same = self.parts.iter().position(|part| identity(part) == identity(&new));
        match same.or(is_full.then_some(MAX_PARTS - 1)) {
            Some(index) => {
                let part = &mut self.parts[index];
                // Hardware samples the load and the store of one instruction apart.
                if same.is_some() {
                    part.written |= new.written;
                    part.reads |= new.reads;
                }
                part.count += new.count;
                part.weight += new.weight;
                part.load_weight += new.load_weight;
                part.contended += new.contended;
            }
            None => self.parts.push(new),
        }
    }

    fn visit(&mut self, sample: &Sample, now: Progress, writes: bool) {
        let Sample { thread, cpu, time_ns, .. } = *sample;
        let Some(index) = self.visitors.iter().position(|visitor| visitor.thread == thread) else {
            let (first, last, last_ns, wrote) = (now, now, time_ns, writes);
            let new =
                Visitor { thread, first, last, last_ns, cpu, wrote, count: 1, crossings: None };
            return self.visitors.extend((self.visitors.len() < MAX_PARTS).then_some(new));
        };
        let own = &self.visitors[index];
        let came_between = |other: &Visitor| {
            other.thread != thread
                && other.last_ns >= own.last_ns
                && (cpu.is_none() || other.cpu != cpu)
                && (other.wrote || own.wrote || writes)
        };
        let ran_ns = now.cpu_ns.saturating_sub(own.last.cpu_ns);
        let never_left =
            ran_ns as f64 >= RUNNING_SHARE * time_ns.saturating_sub(own.last_ns) as f64;
        let is_crossing = never_left && self.visitors.iter().any(came_between);
        let own = &mut self.visitors[index];
        let gap = now.samples.saturating_sub(own.last.samples) as usize;
        if is_crossing && (1..=MAX_GAP).contains(&gap) {
            own.crossings.get_or_insert_default()[gap - 1] += 1;
        }
        (own.last, own.last_ns, own.cpu, own.wrote) = (now, time_ns, cpu, writes);
        own.count += 1;
    }

    pub fn samples(&self) -> u64 {
        self.parts.iter().map(|part| part.count).sum()
    }

    pub fn contended(&self) -> u64 {
        self.parts.iter().map(|part| part.contended).sum()
    }

    pub fn weight(&self, only_loads: bool) -> f64 {
        self.parts.iter().map(|part| part.weight(only_loads)).sum()
    }

    /// In order.
    pub fn threads(&self) -> Vec<u32> {
        let mut threads: Vec<_> = self.parts.iter().map(|part| part.place.thread).collect();
        threads.order();
        threads.dedup();
        threads
    }

    /// A gap that is longer than the thread's usual one may be a turn that it spent elsewhere.
    fn crossings(&self) -> u64 {
        let of_visitor = |visitor: &Visitor| {
            let span = visitor.last.samples.saturating_sub(visitor.first.samples) + 1;
            let usual_gap = span.div_ceil(visitor.count) as usize;
            visitor.crossings.iter().flat_map(|by_gap| by_gap.iter().take(usual_gap)).sum::<u64>()
        };
        self.visitors.iter().map(of_visitor).sum()
    }

    /// How sure it is that threads fight over it, if they seem to.
    pub fn confidence(&self) -> Option<&'static str> {
        let (least, share) = LEAST_CROSSINGS;
        if self.contended() > 0 && self.threads().len() > 1 {
            Some("measured")
        } else {
            (self.crossings() >= least.max((self.samples() as f64 * share) as u64))
                .then_some("suspected")
        }
    }

    /// Whether most accesses are to bytes that one thread writes and another uses.
    pub fn is_truly_shared(&self) -> bool {
        // With many threads each has few of the samples, so it is the place that must be common.
        let mut by_place: HashMap<_, u64> = HashMap::default();
        self.parts
            .iter()
            .for_each(|part| *by_place.entry(part.place.leaf).or_default() += part.count);
        let is_common =
            |part: &&Part| by_place[&part.place.leaf] as f64 >= NOISE * self.samples() as f64;
        let parts: Vec<_> = self.parts.iter().filter(is_common).collect();
        let clash = |a: &Part, b: &Part| {
            a.place.thread != b.place.thread && a.written & (b.touched | b.written) != 0
        };
        let is_shared =
            |part: &&&Part| parts.iter().any(|other| clash(part, other) || clash(other, part));
        let count =
            |parts: &mut dyn Iterator<Item = &&Part>| parts.map(|part| part.count).sum::<u64>();
        2 * count(&mut parts.iter().filter(is_shared)) > count(&mut parts.iter())
    }
}
