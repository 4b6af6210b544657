//! The order in which earlier processes came to the fragments of a file.
//!
//! A build or a script starts the same programs again and again, and each start of any program goes the same
//! way through the loader and the C library. So once a process asks for one fragment, those that came next the
//! last time are made before it needs them. The trails of the system's files are kept from run to run. They are
//! only hints: each fragment is made from the process's own memory.

use coreglass_linux::files::CacheFile;

use super::places::ByAddress;

/// A trail takes no more than so many steps.
const LONGEST: usize = 1 << 20;
/// It is saved again once one in so many of its steps has changed.
const STALENESS: usize = 50;

/// Where a fragment starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Start {
    pub address: u64,
    /// A computed branch leads there.
    pub is_computed: bool,
}

/// Its addresses are the file's own.
#[derive(Default)]
pub struct Trail {
    next: ByAddress<Start>,
    file: Option<CacheFile>,
    changes: usize,
}

impl Trail {
    /// A file has each step as two addresses of 32 bits, the second doubled and plus one if it is computed.
    pub fn open(file: Option<CacheFile>) -> Self {
        let bytes = file.as_ref().and_then(CacheFile::load).unwrap_or_default();
        let step = |&bytes| {
            let word = u64::from_le_bytes(bytes);
            (
                u64::from(word as u32),
                Start { address: word >> 33, is_computed: word >> 32 & 1 == 1 },
            )
        };
        Self {
            next: bytes.as_chunks().0.iter().take(LONGEST).map(step).collect(),
            file,
            changes: 0,
        }
    }

    /// Takes the fragments that a process has run, in order.
    pub fn learn(&mut self, starts: &[Start]) {
        for &[Start { address, .. }, next] in starts.array_windows() {
            if self.next.len() < LONGEST && (address | next.address) >> 31 == 0 {
                self.changes += usize::from(self.next.insert(address, next) != Some(next));
            }
        }
    }

    /// It may lead round in a circle.
    pub fn after(&self, address: u64) -> Option<Start> {
        self.next.get(&address).copied()
    }

    pub fn save(&self) {
        if let Some(file) =
            self.file.as_ref().filter(|_| self.changes * STALENESS > self.next.len())
        {
            let word = |(address, next): (&u64, &Start)| {
                address | u64::from(next.is_computed) << 32 | next.address << 33
            };
            file.save(&Vec::from_iter(self.next.iter().map(word).flat_map(u64::to_le_bytes)));
        }
    }
}
