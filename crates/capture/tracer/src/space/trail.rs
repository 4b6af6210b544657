//! The order in which earlier processes came to the fragments of a file.
//!
//! A build or a script starts the same programs again and again, and each start of any program goes the same
//! way through the loader and the C library. So a process that asks for one fragment is also given those
//! that came next the last time, and seldom has to ask again.

use super::places::ByAddress;

/// Where a fragment starts.
#[derive(Clone, Copy)]
pub struct Start {
    pub address: u64,
    /// A computed branch leads there.
    pub is_computed: bool,
}

/// Its addresses are the file's own.
#[derive(Default)]
pub struct Trail {
    next: ByAddress<Start>,
}

impl Trail {
    /// Takes the fragments that a process has run, in order.
    pub fn learn(&mut self, starts: &[Start]) {
        self.next.extend(starts.windows(2).map(|pair| (pair[0].address, pair[1])));
    }

    /// It may go round in a circle.
    pub fn after(&self, address: u64) -> impl Iterator<Item = Start> {
        let next = |address| self.next.get(&address).copied();
        std::iter::successors(next(address), move |start| next(start.address))
    }
}
