//! Adds up what each stack has allocated, what it held at its heap's peak, and what it holds at the end.

mod findings;
mod tables;

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::event::{Cut, HeapChange, HeapEnd, SiteChange};
pub use findings::findings;
use foldhash::HashMap;
pub use tables::{HeapKey, HeapStack, stacks, table};

/// The sizes over time are merged into spans of twice the length once there are so many.
const MOST_SPANS: usize = 256;
/// The past of a site that holds less is not kept.
const NOTABLE_BYTES: f64 = 16384.0;
/// Each point of a site's past is this part of its age after the one before.
const POINTS_PER_AGE: u64 = 24;

/// Some blocks. Where they were sampled, the figures are estimates.
#[derive(Clone, Copy, Debug, Default)]
pub struct Amount {
    /// How many.
    pub blocks: f64,
    /// Their bytes.
    pub bytes: f64,
    /// What sampling adds to the variance of those, at most.
    variance: f64,
}

impl Amount {
    fn add(&mut self, other: Self) {
        *self = Self {
            blocks: self.blocks + other.blocks,
            bytes: self.bytes + other.bytes,
            variance: self.variance + other.variance,
        };
    }

    /// The bytes are within this of the truth 19 times in 20.
    fn error(&self) -> f64 {
        if self.bytes > 0.0 { 1.96 * self.variance.max(0.0).sqrt() } else { 0.0 }
    }
}

/// What is known of some blocks' origin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// All that it allocated.
    pub allocated: Amount,
    /// What it held when its process held most.
    pub peak: Amount,
    /// What it held at the end.
    pub live: Amount,
}

impl Figures {
    fn add(&mut self, other: &Self) {
        self.allocated.add(other.allocated);
        self.peak.add(other.peak);
        self.live.add(other.live);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Origin {
    thread: u32,
    stack: u32,
    cut: Cut,
    is_mapped: bool,
}

#[derive(Default)]
struct Site {
    figures: Figures,
    /// It has changed since the peak.
    has_changed: bool,
    /// Moments, with the bytes that it held from then on.
    past: Vec<(u64, f64)>,
}

/// One program's.
#[derive(Default)]
struct Heap {
    sites: HashMap<Origin, Site>,
    /// The sites that have changed since the peak.
    changed: Vec<Origin>,
    bytes: f64,
    /// Its greatest size within the window, and when it had that.
    peak: Option<(f64, u64)>,
    life_ns: Range<u64>,
}

/// All those of a recording.
#[derive(Default)]
pub(crate) struct Heaps {
    heaps: BTreeMap<u32, Heap>,
    is_sampled: bool,
    /// By span of time, how their total size changed in it, and how far above its start it came.
    spans: BTreeMap<u64, (f64, f64)>,
    span_bits: u32,
}

impl Heap {
    fn note_size(&mut self, time_ns: u64) {
        if self.peak.is_none_or(|(bytes, _)| self.bytes > bytes) {
            self.peak = Some((self.bytes, time_ns));
            for origin in self.changed.drain(..) {
                let site = self.sites.entry(origin).or_default();
                (site.figures.peak, site.has_changed) = (site.figures.live, false);
            }
        }
    }

    fn change(&mut self, time_ns: u64, change: &SiteChange, is_within: bool) {
        let &SiteChange { thread, stack, is_mapped, allocations, frees, variance, .. } = change;
        let origin = Origin { thread, stack, cut: change.cut(), is_mapped };
        let (site, bytes) = (self.sites.entry(origin).or_default(), change.bytes as f64);
        let (Figures { allocated, live, .. }, gain) =
            (&mut site.figures, bytes - change.freed_bytes as f64);
        if is_within {
            allocated.add(Amount { blocks: allocations, bytes, variance });
        }
        live.add(Amount {
            blocks: allocations - frees,
            bytes: gain,
            variance: variance - change.freed_variance,
        });
        if live.bytes >= NOTABLE_BYTES || !site.past.is_empty() {
            let age_ns = time_ns.saturating_sub(self.life_ns.start);
            if matches!(site.past[..], [.., (before_ns, _), _] if time_ns.saturating_sub(before_ns) < age_ns / POINTS_PER_AGE)
            {
                site.past.pop();
            }
            site.past.push((time_ns, live.bytes));
        }
        self.changed.extend((!std::mem::replace(&mut site.has_changed, true)).then_some(origin));
        self.bytes += gain;
    }
}

impl Heaps {
    /// What is held at the end of the window counts as live.
    pub fn add(&mut self, change: &HeapChange, window_ns: &Range<u64>) {
        let time_ns = change.time_ns;
        let heap = self
            .heaps
            .entry(change.heap)
            .or_insert_with(|| Heap { life_ns: time_ns..time_ns, ..Heap::default() });
        if time_ns >= window_ns.end {
            return;
        }
        let (is_within, before) = (time_ns >= window_ns.start, heap.bytes);
        if is_within && heap.peak.is_none() {
            heap.note_size(window_ns.start);
        }
        change.sites.iter().for_each(|site| heap.change(time_ns, site, is_within));
        self.is_sampled |= change.sites.iter().any(|site| site.variance > 0.0);
        heap.life_ns.end = heap.life_ns.end.max(time_ns);
        if is_within {
            heap.note_size(time_ns);
        }
        let gain = if change.end() == HeapEnd::None { heap.bytes - before } else { -before };
        // What an exit leaves was never freed. What `exec` leaves could not have been.
        if change.end() == HeapEnd::Exec || change.end() == HeapEnd::Exit && !is_within {
            heap.sites.values_mut().for_each(|site| site.figures.live = Amount::default());
            heap.peak.get_or_insert_default();
        }
        self.note_total(time_ns, gain);
    }

    fn note_total(&mut self, time_ns: u64, gain: f64) {
        let join = |(net, rise): &mut (f64, f64), (more, its_rise): (f64, f64)| {
            (*net, *rise) = (*net + more, rise.max(*net + its_rise))
        };
        join(self.spans.entry(time_ns >> self.span_bits).or_default(), (gain, gain));
        while self.spans.last_key_value().is_some_and(|(&last, _)| last >= MOST_SPANS as u64) {
            self.span_bits += 1;
            for (index, span) in std::mem::take(&mut self.spans) {
                join(self.spans.entry(index / 2).or_default(), span);
            }
        }
    }

    /// Call this after the last event. A heap that did not change within the window was at its peak throughout.
    pub fn close(&mut self, window_ns: &Range<u64>) {
        self.heaps
            .values_mut()
            .filter(|heap| heap.peak.is_none())
            .for_each(|heap| heap.note_size(window_ns.start));
    }

    pub fn is_recorded(&self) -> bool {
        !self.heaps.is_empty()
    }

    /// The innermost node of each stack, with its cut.
    pub fn stacks(&self) -> impl Iterator<Item = (u32, Cut)> {
        self.heaps
            .values()
            .flat_map(|heap| heap.sites.keys())
            .map(|origin| (origin.stack, origin.cut))
    }
}
