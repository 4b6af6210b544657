//! The kernel's `perf_mem_data_src`: what an access was, and what served it.
//!
//! It has an old field for the level, of one bit each, and a newer one of numbers. Old kernels fill
//! only the first, and for remote memory since Skylake the kernel fills only the second.

use coreglass_linux::perf::abi::{Attr, kind};
use coreglass_model::event::{Arch, Level};

const OP_UNKNOWN: u64 = 1;
const OP_LOAD: u64 = 1 << 1;
const OP_STORE: u64 = 1 << 2;
const OP_ALL: u64 = 0x1f;

/// The event select and unit mask of what the kernel lists as `mem-loads` on some Intel CPU.
const INTEL_LOADS: [u64; 3] = [0x100b, 0x01cd, 0x05d0];
/// The same for `mem-stores`.
const INTEL_STORES: [u64; 3] = [0x02cd, 0x82d0, 0x06d0];

/// The bits of the old field.
#[allow(missing_docs)] // Each is the kernel's `PERF_MEM_LVL_` of much the same name.
pub mod old {
    pub const UNKNOWN: u64 = 1 << 5;
    pub const HIT: u64 = 1 << 6;
    pub const MISS: u64 = 1 << 7;
    pub const L1: u64 = 1 << 8;
    pub const FILL_BUFFER: u64 = 1 << 9;
    pub const L2: u64 = 1 << 10;
    pub const L3: u64 = 1 << 11;
    pub const LOCAL_RAM: u64 = 1 << 12;
    pub const REMOTE_RAM: u64 = 1 << 13;
    pub const FAR_RAM: u64 = 1 << 14;
    pub const REMOTE_CACHE: u64 = 1 << 15;
    pub const FAR_CACHE: u64 = 1 << 16;
    pub const IO: u64 = 1 << 17;
    pub const UNCACHED: u64 = 1 << 18;
    pub const ALL: u64 = 0x3fff << 5;
}

const SNOOP_UNKNOWN: u64 = 1 << 19;
const SNOOP_NONE: u64 = 1 << 20;
const SNOOP_HIT_MODIFIED: u64 = 1 << 23;
const SNOOP_ANSWERS: u64 = 0xf << 20;
const LOCK_UNKNOWN: u64 = 1 << 24;
const TLB_UNKNOWN: u64 = 1 << 26;
const NUMBER_SHIFT: u32 = 33;
const ANY_CACHE: u64 = 11;
const REMOTE: u64 = 1 << 37;
const FROM_PEER: u64 = 1 << 39;
const HOPS_SHIFT: u32 = 43;
/// AMD calls another core of the same node remote, and tells it by this count of hops.
const SAME_NODE: u64 = 1;

/// Each level with its old bits, its number and whether it is remote.
const LEVELS: [(Level, u64, u64, bool); 21] = [
    (Level::L1, old::HIT | old::L1, 1, false),
    (Level::L2, old::HIT | old::L2, 2, false),
    (Level::L3, old::HIT | old::L3, 3, false),
    (Level::L4, old::HIT | old::L3, 4, false),
    (Level::L2MissBuffer, old::HIT | old::FILL_BUFFER, 5, false),
    (Level::MemorySideCache, old::HIT | old::LOCAL_RAM, 6, false),
    (Level::Uncached, old::HIT | old::UNCACHED, 8, false),
    (Level::Cxl, old::HIT | old::LOCAL_RAM, 9, false),
    (Level::RemoteCxl, old::HIT | old::REMOTE_RAM, 9, true),
    (Level::Io, old::HIT | old::IO, 10, false),
    (Level::PeerCache, old::HIT | old::L3, ANY_CACHE, false),
    (Level::RemoteCache, old::HIT | old::REMOTE_CACHE, ANY_CACHE, true),
    (Level::FillBuffer, old::HIT | old::FILL_BUFFER, 12, false),
    (Level::LocalRam, old::HIT | old::LOCAL_RAM, 13, false),
    (Level::RemoteRam, old::HIT | old::REMOTE_RAM, 13, true),
    (Level::Persistent, old::HIT | old::LOCAL_RAM, 14, false),
    (Level::RemotePersistent, old::HIT | old::REMOTE_RAM, 14, true),
    (Level::Remote, old::HIT | old::REMOTE_CACHE, 15, true),
    (Level::L1Miss, old::MISS | old::L1, 1, false),
    (Level::L2Miss, old::MISS | old::L2, 2, false),
    (Level::L3Miss, old::MISS | old::L3, 3, false),
];

/// A `perf_mem_data_src`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataSource(pub u64);

impl DataSource {
    /// What the kernel would say of such an access, in both the old and the new fields.
    pub fn new(reads: bool, writes: bool, level: Level, from_peer: Option<bool>) -> Self {
        let operation = (u64::from(reads) * OP_LOAD) | (u64::from(writes) * OP_STORE);
        let level = LEVELS.iter().find(|row| row.0 == level);
        let (bits, number, remote) =
            level.map_or((old::UNKNOWN, 15, false), |row| (row.1, row.2, row.3));
        let snoop =
            from_peer.map_or(SNOOP_UNKNOWN, |peer| if peer { FROM_PEER } else { SNOOP_NONE });
        let level = bits | number << NUMBER_SHIFT | (u64::from(remote) * REMOTE);
        Self(operation.max(OP_UNKNOWN) | level | snoop | LOCK_UNKNOWN | TLB_UNKNOWN)
    }

    /// What the kernel wrote in a sample of `event`, put right where only older kernels write so.
    pub fn of_sample(code: u64, event: &Attr, arch: Arch) -> Self {
        let source = Self(code);
        let is_among = |codes: [u64; 3]| {
            event.precision() > 0
                && event.kind != kind::HARDWARE
                && codes.contains(&(event.config & 0xffff))
        };
        if arch != Arch::X86_64 || is_among(INTEL_LOADS) {
            source
        } else if is_among(INTEL_STORES) {
            // An E-core's stores were looked up in the table for loads, and called loads.
            Self(code & !OP_ALL | OP_STORE)
        } else if code & old::ALL == old::HIT | old::REMOTE_CACHE && !source.has(REMOTE) {
            // Linux 6.1 gives IBS's neighbouring CCX the bits that on Intel mean another socket.
            Self(code | ANY_CACHE << NUMBER_SHIFT | REMOTE | SAME_NODE << HOPS_SHIFT)
        } else {
            source
        }
    }

    fn has(self, bits: u64) -> bool {
        self.0 & bits != 0
    }

    /// Whether it is a load.
    pub fn reads(self) -> bool {
        self.has(OP_LOAD)
    }

    /// Whether it is a store.
    pub fn writes(self) -> bool {
        self.has(OP_STORE)
    }

    /// Whether another core had to give up the line, if the hardware says.
    pub fn is_contended(self) -> Option<bool> {
        self.has(SNOOP_ANSWERS | FROM_PEER).then(|| self.has(SNOOP_HIT_MODIFIED | FROM_PEER))
    }

    /// What served it.
    pub fn level(self) -> Level {
        let (number, hops) = (self.0 >> NUMBER_SHIFT & 0xf, self.0 >> HOPS_SHIFT & 7);
        let remote = self.has(REMOTE) && hops != SAME_NODE;
        let by_number = LEVELS.iter().find(|row| (row.2, row.3) == (number, remote));
        match by_number.map(|row| row.0) {
            _ if self.has(old::MISS) && remote => Level::Remote,
            _ if self.has(old::MISS) => self.missed(number),
            // Before Skylake one kind of remote RAM has the number of L3.
            None | Some(Level::Remote) if self.has(old::REMOTE_RAM | old::FAR_RAM) => {
                Level::RemoteRam
            }
            // Before Zen 4 a hit in the core's own L3 is also called a hit in any cache.
            Some(Level::PeerCache) if !self.has(REMOTE) && hops == SAME_NODE => Level::L3,
            Some(level) => level,
            None if remote && (1..=4).contains(&number) => Level::RemoteCache,
            None => self.by_old_bits(remote),
        }
    }

    fn missed(self, number: u64) -> Level {
        match number {
            _ if self.has(old::L1) => Level::L1Miss,
            _ if self.has(old::L2) => Level::L2Miss,
            _ if self.has(old::L3) => Level::L3Miss,
            1 => Level::L1Miss,
            2 => Level::L2Miss,
            3 => Level::L3Miss,
            _ => Level::Unknown,
        }
    }

    fn by_old_bits(self, remote: bool) -> Level {
        const NEAREST_FIRST: [(u64, Level); 8] = [
            (old::L1, Level::L1),
            (old::FILL_BUFFER, Level::FillBuffer),
            (old::L2, Level::L2),
            (old::L3, Level::L3),
            (old::LOCAL_RAM, Level::LocalRam),
            (old::REMOTE_CACHE | old::FAR_CACHE, Level::RemoteCache),
            (old::IO, Level::Io),
            (old::UNCACHED, Level::Uncached),
        ];
        let found = NEAREST_FIRST.iter().find(|&&(bits, _)| self.has(bits));
        found.map_or(if remote { Level::Remote } else { Level::Unknown }, |&(_, level)| level)
    }

    /// The same, with old bits that say what [`Self::level`] does, for readers that know no others.
    pub fn for_old_readers(self) -> Self {
        let level = self.level();
        let is_right = Self(self.0 & old::ALL).level() == level && self.has(old::ALL);
        match is_right && (self.0 & old::ALL).count_ones() <= 2 {
            true => self,
            false => Self(self.0 & !old::ALL | Self::new(false, false, level, None).0 & old::ALL),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::old::*;
    use super::*;

    const fn number(number: u64) -> u64 {
        number << NUMBER_SHIFT
    }

    /// What the kernel's Intel and AMD drivers write.
    #[test]
    fn each_driver_s_code_gives_its_level() {
        let hops = |count: u64| count << HOPS_SHIFT;
        for (what, code, level) in [
            ("Linux 4.4, L2", HIT | L2, Level::L2),
            ("Linux 4.4, remote RAM", HIT | REMOTE_RAM, Level::RemoteRam),
            ("Linux 4.4, remote cache", HIT | REMOTE_CACHE, Level::RemoteCache),
            ("unknown source", MISS | number(3), Level::L3Miss),
            ("Haswell, remote shared RAM", HIT | REMOTE_RAM | REMOTE | number(3), Level::RemoteRam),
            ("Haswell, remote cache", HIT | REMOTE_CACHE | REMOTE | number(3), Level::RemoteCache),
            ("Haswell, store hit", HIT | L1 | number(15), Level::L1),
            ("Haswell, store miss", MISS | L1 | number(15), Level::L1Miss),
            ("Haswell, I/O", HIT | IO | number(15), Level::Io),
            ("Skylake, remote RAM", HIT | REMOTE | number(13), Level::RemoteRam),
            ("Skylake, remote HITM", HIT | REMOTE | number(11), Level::RemoteCache),
            ("Skylake, remote L4", HIT | REMOTE | number(4), Level::RemoteCache),
            ("Cascade Lake, PMEM", HIT | number(14), Level::Persistent),
            ("Lion Cove, miss buffer", HIT | number(5), Level::L2MissBuffer),
            ("Zen 3, own L3", HIT | L3 | REMOTE_CACHE | number(11) | hops(1), Level::L3),
            (
                "Zen 4, near CCX",
                HIT | REMOTE_CACHE | REMOTE | number(11) | hops(1),
                Level::PeerCache,
            ),
            ("Zen 4, far CCX", HIT | FAR_CACHE | REMOTE | number(11) | hops(2), Level::RemoteCache),
            ("Zen 4, remote CXL", REMOTE | number(9) | hops(2), Level::RemoteCxl),
            ("no answer", UNKNOWN | number(15), Level::Unknown),
        ] {
            assert_eq!(DataSource(code).level(), level, "{what}");
            assert_eq!(DataSource(code).for_old_readers().level(), level, "{what}");
            let old_view = DataSource(DataSource(code).for_old_readers().0 & ALL).level();
            assert_eq!(
                old_view.is_remote() == Some(true),
                level.is_remote() == Some(true),
                "{what}"
            );
        }
    }

    #[test]
    fn what_is_made_here_reads_back() {
        for level in (0..).map_while(|number| Level::try_from(number).ok()) {
            let source = DataSource::new(true, false, level, Some(true));
            assert_eq!((source.level(), source.is_contended()), (level, Some(true)));
        }
    }
}
