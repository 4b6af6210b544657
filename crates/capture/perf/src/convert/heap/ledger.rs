//! Adds up one heap's changes, and ends an event at each highest point, so that a report finds the very peak.

use coreglass_model::event::{Cut, HeapChange, HeapEnd, SiteChange};
use coreglass_model::order::Order;
use coreglass_model::units::MILLISECOND;
use foldhash::HashMap;

/// Events are this part of the heap's age apart, within these bounds.
const STEPS: u64 = 200;
const STEP_NS: [u64; 2] = [MILLISECOND / 2, 500 * MILLISECOND];

/// Who allocated a block.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin {
    pub thread: u32,
    pub stack: u32,
    pub cut: Cut,
    pub is_mapped: bool,
}

/// What a logged block stands for.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub blocks: f64,
    pub bytes: u64,
    pub variance: f64,
}

impl Amount {
    /// For a block of `size` bytes that stands for so many.
    pub fn of(size: u64, multiplier: Option<f64>) -> Self {
        let Some(blocks) = multiplier else {
            return Self { blocks: 1.0, bytes: size, variance: 0.0 };
        };
        let bytes = size as f64 * blocks;
        Self { blocks, bytes: bytes.round() as u64, variance: bytes * bytes }
    }

    fn add(&mut self, other: Self) {
        self.blocks += other.blocks;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.variance += other.variance;
    }
}

/// By origin, what was allocated and what was freed.
type Changes = HashMap<Origin, [Amount; 2]>;

#[derive(Default)]
pub struct Ledger {
    id: u32,
    born_ns: u64,
    written_ns: u64,
    size: u64,
    /// The greatest size since the last events, and when it was reached.
    highest: (u64, u64),
    up_to_highest: Changes,
    since: Changes,
    latest_ns: u64,
}

impl Ledger {
    pub fn new(id: u32, born_ns: u64) -> Self {
        Self { id, born_ns, written_ns: born_ns, ..Self::default() }
    }

    pub fn allocate(&mut self, time_ns: u64, origin: Origin, amount: Amount) {
        self.since.entry(origin).or_default()[0].add(amount);
        (self.size, self.latest_ns) = (self.size.saturating_add(amount.bytes), time_ns);
        if self.size > self.highest.0 {
            self.highest = (self.size, time_ns);
            for (origin, amounts) in self.since.drain() {
                let sums = self.up_to_highest.entry(origin).or_default();
                sums.iter_mut().zip(amounts).for_each(|(sum, amount)| sum.add(amount));
            }
            // Draining takes as long as the map is large.
            self.since.shrink_to(16);
        }
    }

    pub fn free(&mut self, time_ns: u64, origin: Origin, amount: Amount) {
        self.since.entry(origin).or_default()[1].add(amount);
        (self.size, self.latest_ns) = (self.size.saturating_sub(amount.bytes), time_ns);
    }

    /// For a block that a failed `realloc` left as it was. If its free is already settled, it counts as new.
    pub fn take_back_free(&mut self, time_ns: u64, origin: Origin, amount: Amount) {
        match self.since.get_mut(&origin) {
            Some([_, freed]) if freed.bytes >= amount.bytes => {
                freed.bytes -= amount.bytes;
                freed.blocks = (freed.blocks - amount.blocks).max(0.0);
                freed.variance = (freed.variance - amount.variance).max(0.0);
                self.size = self.size.saturating_add(amount.bytes);
            }
            _ => self.allocate(time_ns, origin, amount),
        }
    }

    /// The events that are due at `now_ns`. With an `end`, all are.
    pub fn take(&mut self, now_ns: u64, end: Option<HeapEnd>) -> Vec<HeapChange> {
        let step_ns = (now_ns.saturating_sub(self.born_ns) / STEPS).clamp(STEP_NS[0], STEP_NS[1]);
        if end.is_none() && now_ns < self.written_ns + step_ns {
            return Vec::new();
        }
        let (heap, end) = (self.id, end.unwrap_or(HeapEnd::None));
        let event = |time_ns, changes: &mut Changes| {
            let mut changes = Vec::from_iter(changes.drain());
            changes.order_by_key(|&(origin, _)| origin);
            HeapChange { time_ns, heap, sites: changes.into_iter().map(row).collect(), end: 0 }
        };
        let mut events = vec![
            event(self.highest.1, &mut self.up_to_highest),
            event(self.latest_ns, &mut self.since),
        ];
        events.retain(|event| !event.sites.is_empty());
        let time_ns = now_ns.max(self.latest_ns);
        events.extend((end != HeapEnd::None).then(|| HeapChange {
            time_ns,
            heap,
            sites: Vec::new(),
            end: end.into(),
        }));
        (self.written_ns, self.highest) = (now_ns, (self.size, now_ns));
        events
    }
}

fn row(
    (Origin { thread, stack, cut, is_mapped }, [gained, lost]): (Origin, [Amount; 2]),
) -> SiteChange {
    SiteChange {
        thread,
        stack,
        cut: cut.into(),
        is_mapped,
        allocations: gained.blocks,
        bytes: gained.bytes,
        frees: lost.blocks,
        freed_bytes: lost.bytes,
        variance: gained.variance,
        freed_variance: lost.variance,
    }
}
