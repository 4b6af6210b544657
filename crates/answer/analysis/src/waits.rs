//! Turns a recording's waits, some of which are written before they end, into closed spans.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::event::Wait;

/// The waits that have not ended, by thread.
#[derive(Default)]
pub struct OpenWaits(BTreeMap<u32, Wait>);

impl OpenWaits {
    /// Gives the wait back if it has ended.
    pub fn push(&mut self, wait: Wait) -> Option<Wait> {
        if wait.duration_ns.is_some() {
            self.0.remove(&wait.thread);
            Some(wait)
        } else {
            self.0.insert(wait.thread, wait);
            None
        }
    }

    /// Ends those that are still open when the recording does.
    pub fn close_all(&mut self, end_ns: u64) -> Vec<Wait> {
        let close =
            |wait: Wait| Wait { duration_ns: Some(end_ns.saturating_sub(wait.start_ns)), ..wait };
        std::mem::take(&mut self.0).into_values().map(close).collect()
    }
}

/// The part of a closed wait that lies in `window`; it may be empty.
pub fn span_within(wait: &Wait, window: &Range<u64>) -> Range<u64> {
    let end_ns = wait.start_ns.saturating_add(wait.duration_ns.unwrap_or(0));
    wait.start_ns.max(window.start)..end_ns.min(window.end)
}
