//! Takes a stack back from the interrupt to the sampled instruction, by what the code allows.
//!
//! Frames are run-time addresses, innermost first, and a caller's lies inside its call.

use coreglass_isa::Flow;

use super::MAX_DEPTH;
use super::code::{Code, Edge};
use super::function::Function;

impl Code<'_> {
    /// The callers of `sampled`, which is in `function`, from the frames of the later interrupt.
    pub fn rewind(&mut self, sampled: u64, function: &Function, later: &[u64]) -> Option<Vec<u64>> {
        let Some(depth) = self.still_running(sampled, function, later) else {
            return self.returned(function, later);
        };
        // Unless an inner frame has just made another call of it, in which the sample may be too.
        let mut inner = later[..depth - 1].iter().filter_map(|&at| self.last_calls(function, at));
        inner.all(|calls| calls.direct.is_empty()).then(|| later[depth..].to_vec())
    }

    /// The depth of the sampled function's caller, if the call has not returned.
    fn still_running(&mut self, sampled: u64, function: &Function, later: &[u64]) -> Option<usize> {
        (1..=later.len().min(MAX_DEPTH)).find(|&depth| {
            let at = later[depth - 1];
            if function.range.contains(&at) {
                return function.leads(sampled, at);
            }
            // A tail call has put another function in its place.
            let call = later.get(depth).and_then(|&site| self.flow(site));
            call == Some(Flow::Call(Some(function.range.start)))
        })
    }

    /// The callers of a function that has returned, if only one call can have run it.
    fn returned(&mut self, function: &Function, later: &[u64]) -> Option<Vec<u64>> {
        let mut found = Vec::new();
        for (depth, &at) in later.iter().enumerate().take(MAX_DEPTH) {
            let calls = self.last_calls(function, at).filter(|calls| !calls.has_others)?;
            found.extend(calls.direct.iter().map(|&site| (site, depth)));
            if !calls.may_be_none {
                let [(site, depth)] = found[..] else { return None };
                return Some([&[site], &later[depth + 1..]].concat());
            }
            // The sample may be from before this frame began.
            later.get(depth + 1).filter(|&&site| self.edge(site, at) == Edge::Direct)?;
        }
        None
    }

    fn last_calls(&mut self, wanted: &Function, at: u64) -> Option<LastCalls> {
        let (frame, mut calls) = (self.function(at)?, LastCalls::default());
        calls.may_be_none = frame.walk_back(at, |site, flow| match flow {
            Flow::Call(Some(target)) if target == wanted.range.start => {
                // As a return address less one, which is how an unwinder names the call.
                calls.direct.extend(frame.step_at(site).map(|(_, end)| end - 1));
                true
            }
            Flow::Call(target) if self.may_run(target, wanted) => {
                calls.has_others = true;
                true
            }
            _ => false,
        });
        Some(calls)
    }

    /// The callers of `sampled`, from calls that may have been open at its time or a little later.
    /// `edge` is from the first of them to the sampled function.
    pub fn settle(&mut self, sampled: u64, calls: &[u64], edge: Edge) -> Option<Vec<u64>> {
        if edge == Edge::Direct {
            return Some(calls.to_vec());
        }
        let own = self.function(sampled).and_then(|function| {
            let is_own =
                |site: &u64| function.range.contains(site) && function.leads(sampled, *site);
            calls.iter().take(MAX_DEPTH).position(is_own)
        });
        let callers = own.map(|depth| &calls[depth + 1..]);
        Some(callers.or((edge == Edge::Possible).then_some(calls))?.to_vec())
    }

    /// A chain of frame pointers misses the caller of a function that has no frame at the moment.
    /// This puts it back, and gives false if the chain's first call does not show which it was.
    pub fn mend_chain(&mut self, frames: &mut Vec<u64>, may_lack_frame: bool) -> bool {
        let [inner, site, ..] = frames[..] else { return true };
        let target = match (self.edge(site, inner), self.flow(site)) {
            (Edge::Wrong, Some(Flow::Call(Some(target)))) => target,
            (Edge::Possible, _) => return !may_lack_frame,
            _ => return true,
        };
        let Some(missed) = self.function(target) else { return false };
        let mut sites = Vec::from_iter(missed.calls.iter().map(|&(site, _)| site));
        sites.retain(|&site| self.edge(site, inner) == Edge::Direct);
        let call = match sites[..] {
            [] => None,
            [only] => missed.step_at(only).map(|(_, end)| end - 1),
            // The function is certain, but not the line.
            _ => Some(missed.range.start),
        };
        call.map(|call| frames.insert(1, call)).is_some()
    }
}

/// The calls that a frame can have finished last, among those in which some function may have run.
#[derive(Default)]
struct LastCalls {
    /// The sites that call that function itself.
    direct: Vec<u64>,
    /// Some can have run it through other functions.
    has_others: bool,
    /// The frame can have made none of them.
    may_be_none: bool,
}
