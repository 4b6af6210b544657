//! Findings on memory that keeps growing, and on blocks that come and go.

use std::collections::BTreeMap;

use coreglass_model::units::{SECOND, duration, grouped, size};

use super::Figures;
use super::tables::{selected, site_name};
use crate::Selection;
use crate::findings::{Finding, Rule};

/// A heap's life is cut into so many parts, and growth is steady if it shows in all but one.
const PARTS: usize = 8;
const LEAST_GROWTH: f64 = (1 << 20) as f64;
/// Of all that is live at the end.
const LEAST_SHARE: f64 = 0.1;
/// At some tens of nanoseconds a block, fewer a second cost under 1% of a CPU.
const LEAST_RATE: f64 = 200_000.0;
const LEAST_BLOCKS: f64 = 100_000.0;
/// Blocks are short-lived if so many times more are allocated than are ever seen to be held.
const TURNOVER: f64 = 100.0;

#[derive(Default)]
struct Trend {
    figures: Figures,
    /// What it held at the start of its heap's life and at the end of each part.
    held: [f64; PARTS + 1],
    most: f64,
    life_ns: u64,
}

/// The site that grows most, and the one that churns most.
pub fn findings(selection: &Selection) -> Vec<Finding> {
    let (mut trends, mut live) = (BTreeMap::<String, Trend>::new(), 0.0);
    for (heap, origin, site, _) in selected(selection) {
        let start_ns = heap.life_ns.start.max(selection.profile.filter.window_ns.start);
        let life_ns = heap.life_ns.end.saturating_sub(start_ns);
        let trend = trends.entry(site_name(selection, origin).0).or_default();
        for (part, held) in (0..).zip(&mut trend.held).filter(|_| site.figures.live.bytes > 0.0) {
            let time_ns = start_ns + life_ns / PARTS as u64 * part;
            *held += site
                .past
                .iter()
                .rfind(|&&(since_ns, _)| since_ns <= time_ns)
                .map_or(0.0, |&(_, bytes)| bytes);
        }
        trend.most += site.past.iter().map(|&(_, bytes)| bytes).fold(0.0, f64::max);
        trend.figures.add(&site.figures);
        (trend.life_ns, live) = (trend.life_ns.max(life_ns), live + site.figures.live.bytes);
    }
    let growth = |trend: &Trend| trend.figures.live.bytes - trend.held[0];
    let grows = trends.iter().filter(|(_, trend)| {
        let rises =
            |[before, after]: &&[f64; 2]| after - before > growth(trend) / (8 * PARTS) as f64;
        growth(trend) >= LEAST_GROWTH.max(LEAST_SHARE * live)
            && trend.held.array_windows().filter(rises).count() + 1 >= PARTS
    });
    let grows = grows.max_by_key(|(_, trend)| growth(trend) as u64).map(|(name, trend)| Finding {
        rule: Rule::HeapGrowth,
        claim: format!(
            "What {name} allocates grew steadily for {}, and {} of it was never freed",
            duration(trend.life_ns),
            size(trend.figures.live.bytes as u64)
        ),
        source: None,
        action:
            "If it is not meant to be kept, it leaks. --view heap --by stack shows who asks for it."
                .into(),
    });
    let rate = |trend: &Trend| {
        trend.figures.allocated.blocks * SECOND as f64 / trend.life_ns.max(1) as f64
    };
    let churns = trends.iter().filter(|(_, trend)| {
        let Figures { allocated, peak, live } = trend.figures;
        let held = trend.most.max(peak.bytes).max(live.bytes);
        allocated.blocks >= LEAST_BLOCKS
            && rate(trend) >= LEAST_RATE
            && allocated.bytes >= TURNOVER * held
    });
    let churns = churns.max_by_key(|(_, trend)| trend.figures.allocated.blocks as u64).map(
        |(name, trend)| Finding {
            rule: Rule::HeapChurn,
            claim: format!(
                "{name} allocates {} short-lived blocks a second, {} in all",
                grouped(rate(trend) as u64),
                grouped(trend.figures.allocated.blocks as u64)
            ),
            source: None,
            action: "Reuse one buffer, reserve its room at once, or keep it on the stack.".into(),
        },
    );
    grows.into_iter().chain(churns).collect()
}
