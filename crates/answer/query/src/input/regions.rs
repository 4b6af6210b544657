//! Leaves out what a trace was not to count, and finds the region that the user names.

use std::ops::Range;

use anyhow::{Result, bail};
use coreglass_analysis::regions::Regions;
use coreglass_model::event::{Event, Kept};
use coreglass_model::recording::Events;

use super::Input;

/// The most that an error lists.
const LISTED: usize = 20;

/// Counters have no order to replay, so theirs are picked as they are read.
#[derive(Default)]
pub struct Sieve {
    /// Only these times count.
    window_ns: Option<Range<u64>>,
    is_within: bool,
    regions: Regions,
}

impl Sieve {
    pub fn new(window_ns: Option<Range<u64>>) -> Self {
        Self { window_ns, ..Self::default() }
    }

    /// Takes each event in turn.
    pub fn keeps(&mut self, event: &Event) -> bool {
        let (thread, time_ns) = match event {
            Event::Counts(counts) => (counts.thread, counts.time_ns),
            Event::Simulated(simulated) => (simulated.thread, simulated.time_ns),
            Event::Tracing(tracing) => {
                self.is_within = tracing.is_within;
                return true;
            }
            Event::Region(region) if self.is_within => {
                self.regions.add(*region);
                return true;
            }
            _ => return true,
        };
        self.window_ns.as_ref().is_none_or(|window_ns| window_ns.contains(&time_ns))
            && self.regions.part(thread, u64::MAX).is_some()
    }
}

impl Input {
    /// Picks a region by its label or its number. Gives the window of time to filter by, if that is still to be done.
    pub(crate) fn pick_region(&mut self, wanted: &str) -> Result<Option<Range<u64>>> {
        let (mut regions, mut has_counts) = (Regions::default(), false);
        self.read(&mut |event| match event {
            Event::Region(region) => regions.add(region),
            Event::PartEnd(end) => regions.ends.push(end),
            Event::Tracing(tracing) => has_counts = tracing.kept() == Kept::Counts,
            _ => {}
        })?;
        let marked = Vec::from_iter((1usize..).zip(regions.marked()));
        let mut found = Vec::from_iter(marked.iter().filter(|(_, region)| region.label == wanted));
        found.extend(
            marked
                .iter()
                .filter(|(number, _)| number.to_string() == wanted)
                .take(usize::from(found.is_empty())),
        );
        let [(_, region)] = found[..] else {
            let listed = marked
                .iter()
                .take(LISTED)
                .map(|(number, region)| format!("{number} {}", region.label).trim_end().to_owned());
            let (path, all) = (self.path.display(), Vec::from_iter(listed).join(", "));
            match (marked.len(), found.len()) {
                (0, _) => bail!(
                    "{path} has no regions, which a program marks by Callgrind's client requests"
                ),
                (count, 0) => bail!("{path} has no region {wanted}; its {count} are {all}"),
                _ => bail!("{path} has several regions {wanted}, so give a number; they are {all}"),
            }
        };
        self.region_ns = has_counts.then(|| region.window_ns.clone());
        Ok((!has_counts).then(|| region.window_ns.clone()))
    }
}
