//! Turns a CPU's own packets into stretches like the translator's.
//!
//! Which thread ran, when, and where a compressed return led can be known only by following all
//! of a buffer through the code. That is done once, here, so that stretches decode alone.

mod clock;
mod errata;
mod follower;
mod reader;
mod recoder;

use std::ops::Range;

use coreglass_model::event::{Packets, Processor};
pub use follower::{Follower, Totals, follow};

/// How a trace was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setting {
    /// The CPU.
    pub processor: Processor,
    /// Returns may be written as taken branches.
    pub compresses_returns: bool,
    /// What runs in the upper half of the address space is wanted too.
    pub keeps_kernel: bool,
    /// Any reading of the time-stamp counter from about then.
    pub recent_ticks: u64,
}

/// Whose flow it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// As in [`Packets`].
    pub thread: u32,
    /// Likewise.
    pub space: u32,
    /// Likewise.
    pub epoch: u32,
    /// Which of its turns on this CPU. Between two it may have run on another, so each is a stretch.
    pub turn: usize,
}

/// Knows what the packets do not say, and takes the stretches.
pub trait Keeper {
    /// Who comes to `address` at this reading of the counter; `None` for one that is not wanted.
    fn context(&mut self, ticks: Option<u64>, address: u64) -> Option<Context>;
    /// The recording's time at a reading.
    fn time_ns(&self, ticks: u64) -> u64;
    /// The ranges that alone were traced, if there was a filter.
    fn filters(&self, _space: u32) -> Vec<Range<u64>> {
        Vec::new()
    }
    /// Takes a stretch, which has yet to be numbered and packed.
    fn keep(&mut self, stretch: Packets, packets: &[u8]);
}
