//! The order in which earlier processes came to the fragments of a file, and those fragments.
//!
//! A build or a script starts the same programs again and again, and each start of any program goes the same
//! way through the loader and the C library. So once a process asks for one fragment, those that came next the
//! last time are made before it needs them. The trails of the system's files are kept from run to run, but only
//! as hints: code is made from the memory of a process of this run, and copied only to one that has the same.

use coreglass_linux::files::CacheFile;

use super::places::ByAddress;
use crate::translate::Templates;

/// A trail has no more than so many stops.
const LONGEST: usize = 1 << 20;
/// It is saved again once one in so many of its stops has changed.
const STALENESS: usize = 50;
/// The number of a stop that there is not.
const NONE: u32 = (1 << 24) - 1;

/// Where a fragment starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Start {
    pub address: u64,
    /// A computed branch leads there.
    pub is_computed: bool,
    /// No thread went on after so many of its conditional branches, or 0 if one came to its end.
    pub branches: u8,
}

/// A fragment that other processes can copy.
#[derive(Clone, Copy)]
pub struct Kept {
    /// Its number among the trail's.
    pub template: u32,
    /// The ids of what the pages of its steps held: the first's, and any other's.
    pub contents: [u32; 2],
}

struct Stop {
    start: Start,
    next: u32,
    kept: Option<Kept>,
}

/// The stop that was last given out, which is nearly always the next to be asked about. It spares a lookup.
#[derive(Clone, Copy, Default)]
pub struct Hint(u32);

/// Its addresses are the file's own.
#[derive(Default)]
pub struct Trail {
    stops: Vec<Stop>,
    numbers: ByAddress<u32>,
    pub templates: Templates,
    file: Option<CacheFile>,
    changes: usize,
}

impl Trail {
    /// A file has each stop as 64 bits. From the lowest, 32 are its address, 24 the number of the next, 1 says
    /// that it is computed, and 7 are its branches.
    pub fn open(file: Option<CacheFile>) -> Self {
        let bytes = file.as_ref().and_then(CacheFile::load).unwrap_or_default();
        let stop = |&bytes| {
            let word = u64::from_le_bytes(bytes);
            let (address, is_computed) = (u64::from(word as u32), word >> 56 & 1 == 1);
            let start = Start { address, is_computed, branches: (word >> 57) as u8 };
            Stop { start, next: (word >> 32) as u32 & NONE, kept: None }
        };
        let stops = Vec::from_iter(bytes.as_chunks().0.iter().take(LONGEST).map(stop));
        let numbers = stops.iter().map(|stop| stop.start.address).zip(0..LONGEST as u32).collect();
        Self { stops, numbers, file, ..Self::default() }
    }

    pub fn save(&self) {
        let word = |Stop { start, next, .. }: &Stop| {
            let flags = u64::from(start.branches) << 1 | u64::from(start.is_computed);
            (start.address | u64::from(*next) << 32 | flags << 56).to_le_bytes()
        };
        if let Some(file) =
            self.file.as_ref().filter(|_| self.changes * STALENESS > self.stops.len())
        {
            file.save(&Vec::from_iter(self.stops.iter().flat_map(word)));
        }
    }

    fn number(&self, address: u64, Hint(likely): Hint) -> Option<usize> {
        match self.stops.get(likely as usize) {
            Some(stop) if stop.start.address == address => Some(likely as usize),
            _ => self.numbers.get(&address).map(|&number| number as usize),
        }
    }

    /// The number of the stop at the start's address, which is added if there is room.
    fn include(&mut self, start: Start, hint: Hint) -> Option<usize> {
        self.number(start.address, hint).or_else(|| {
            (self.stops.len() < LONGEST && start.address >> 32 == 0).then_some(())?;
            self.numbers.insert(start.address, self.stops.len() as u32);
            self.stops.push(Stop { start, next: NONE, kept: None });
            Some(self.stops.len() - 1)
        })
    }

    /// Takes the fragments that a process has run, in order.
    pub fn learn(&mut self, starts: &[Start]) {
        let (mut before, mut hint) = (None, Hint::default());
        for &start in starts {
            let Some(number) = self.include(start, hint) else { continue };
            let stop = &mut self.stops[number];
            // Its branches stay as they were first learnt, as the stops after it depend on that.
            let branches = if stop.next == NONE { start.branches } else { stop.start.branches };
            let is_computed = stop.start.is_computed || start.is_computed;
            stop.start = Start { branches, is_computed, ..start };
            hint = Hint(stop.next);
            if let Some(before) = before.replace(number) {
                let next = std::mem::replace(&mut self.stops[before].next, number as u32);
                self.changes += usize::from(next != number as u32);
            }
        }
    }

    /// It may lead round in a circle.
    pub fn after(&self, address: u64, hint: &mut Hint) -> Option<Start> {
        *hint = Hint(self.stops[self.number(address, *hint)?].next);
        self.stops.get(hint.0 as usize).map(|stop| stop.start)
    }

    /// The [`Start::branches`] at an address, and any fragment that has been kept there.
    pub fn at(&self, address: u64, hint: Hint) -> (u8, Option<Kept>) {
        let stop = self.number(address, hint).map(|number| &self.stops[number]);
        stop.map_or((0, None), |stop| (stop.start.branches, stop.kept))
    }

    pub fn keep(&mut self, start: Start, kept: Kept) {
        if let Some(number) = self.include(start, Hint::default()) {
            self.stops[number].kept = Some(kept);
        }
    }
}
