//! Decodes the packets of Arm's Statistical Profiling Extension.
//!
//! Each sampled operation is a record: a run of packets that ends with a time stamp or an end
//! marker. A packet's header gives the size of its payload, so unknown kinds can be stepped over.

pub mod buffer;
mod sources;

use coreglass_model::bytes::Cursor;
use coreglass_model::event::Level;
pub use sources::Sources;

use crate::DataSource;

const PADDING: u8 = 0;
const END: u8 = 1;
const TIME_STAMP: u8 = 0x71;
const ADDRESS_BITS: u64 = (1 << 56) - 1;

mod event {
    pub const L1_ACCESS: u64 = 1 << 2;
    pub const L1_REFILL: u64 = 1 << 3;
    pub const LAST_LEVEL_ACCESS: u64 = 1 << 8;
    pub const LAST_LEVEL_MISS: u64 = 1 << 9;
    pub const REMOTE: u64 = 1 << 10;
}

/// One sampled operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Its instruction.
    pub instruction: u64,
    /// That is the kernel's.
    pub in_kernel: bool,
    /// It loads.
    pub reads: bool,
    /// It stores.
    pub writes: bool,
    /// The data's address.
    pub address: Option<u64>,
    /// The data's physical address.
    pub physical_address: Option<u64>,
    /// Cycles from dispatch to completion.
    pub latency_cycles: Option<u32>,
    /// The thread, where the kernel tells the hardware.
    pub tid: Option<u32>,
    /// The system counter at the time.
    pub ticks: Option<u64>,
    events: u64,
    source: Option<u64>,
}

impl Record {
    /// What served it. Where its source code is not understood, only its events can tell.
    pub fn data_source(&self, sources: Sources) -> DataSource {
        let meaning = self.source.filter(|_| self.reads).and_then(|code| sources.meaning(code));
        let (level, from_peer) = match meaning {
            Some((level, from_peer)) => (level, Some(from_peer)),
            // These cores do not say where a store went.
            None if sources != Sources::Unknown && !self.reads => (Level::Unknown, None),
            None => (self.level_by_events(), None),
        };
        DataSource::new(self.reads, self.writes, level, from_peer)
    }

    fn level_by_events(&self) -> Level {
        const FURTHEST_FIRST: [(u64, Level); 5] = [
            (event::REMOTE, Level::Remote),
            (event::LAST_LEVEL_MISS, Level::L3Miss),
            (event::LAST_LEVEL_ACCESS, Level::L3),
            (event::L1_REFILL, Level::L1Miss),
            (event::L1_ACCESS, Level::L1),
        ];
        let found = FURTHEST_FIRST.iter().find(|&&(event, _)| self.events & event != 0);
        found.map_or(Level::Unknown, |&(_, level)| level)
    }

    fn take(&mut self, header: u8, index: u8, payload: u64) {
        // The top byte holds other things, and bit 55 says which half of the address space it is.
        let address = ((payload << 8) as i64 >> 8) as u64;
        match (header, index) {
            (0xb0..=0xb7, 0) => {
                (self.instruction, self.in_kernel) = (address, payload >> 61 & 3 != 0)
            }
            (0xb0..=0xb7, 2) => self.address = Some(address),
            (0xb0..=0xb7, 3) => self.physical_address = Some(payload & ADDRESS_BITS),
            (0x98..=0x9f, 0) => self.latency_cycles = Some(payload as u32),
            (0x64..=0x67, _) => self.tid = Some(payload as u32),
            (0x49, _) => {
                let (stores, is_atomic) = (payload & 1 == 1, payload & 0xe6 == 0x06);
                (self.reads, self.writes) = (!stores || is_atomic, stores || is_atomic);
            }
            (TIME_STAMP, _) => self.ticks = Some(payload),
            _ if header & 0xcf == 0x42 => self.events = payload,
            _ if header & 0xcf == 0x43 => self.source = Some(payload),
            _ => {}
        }
    }
}

/// Passes on each whole record of `bytes`, and gives how many were damaged or cut.
pub fn decode(bytes: &[u8], mut visit: impl FnMut(Record)) -> u64 {
    let (mut rest, mut lost) = (Cursor(bytes), 0);
    let (mut record, mut damaged) = (Record::default(), false);
    while let Some(&[mut header]) = rest.take(1) {
        let mut index = header & 7;
        if header & 0xf0 == 0x20 {
            match rest.take(1) {
                // It asks for alignment, and what it skips is padding.
                Some([PADDING]) => continue,
                Some(&[second]) => (header, index) = (second, (header & 3) << 3 | second & 7),
                _ => break,
            }
        }
        match header {
            PADDING | END => {}
            ..0x40 => damaged = true,
            _ => {
                let Some(payload) = rest.take(1 << (header >> 4 & 3)) else { return lost + 1 };
                let payload = payload.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
                record.take(header, index, payload);
            }
        }
        if header == END || header == TIME_STAMP {
            let record = std::mem::take(&mut record);
            if std::mem::take(&mut damaged) || record.instruction == 0 {
                lost += 1;
            } else {
                visit(record);
            }
        }
    }
    lost + u64::from(damaged || record != Record::default())
}

/// Turns the system counter into nanoseconds, as perf's `TIME_CONV` record describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    /// Nanoseconds are `zero + (ticks * multiplier >> shift)`.
    pub zero: u64,
    /// See `zero`.
    pub multiplier: u64,
    /// See `zero`.
    pub shift: u32,
    /// For a counter of fewer than 64 bits: one of its recent values, and a mask of its bits.
    pub short: Option<(u64, u64)>,
}

impl Clock {
    /// The one that makes this machine's counter read `now_ns` now.
    pub fn of_this_machine(now_ns: u64) -> Option<Self> {
        let (ticks, frequency) = coreglass_linux::system::arm_counter()?;
        let multiplier = (coreglass_model::units::SECOND << 32).checked_div(frequency)?;
        let clock = Self { zero: 0, multiplier, shift: 32, short: None };
        Some(Self { zero: now_ns.wrapping_sub(clock.time_ns(ticks)), ..clock })
    }

    /// The time of a count.
    pub fn time_ns(&self, ticks: u64) -> u64 {
        let near =
            |(recent, mask): (u64, u64)| recent.wrapping_add(ticks.wrapping_sub(recent) & mask);
        let scaled = u128::from(self.short.map_or(ticks, near)) * u128::from(self.multiplier);
        self.zero.wrapping_add(scaled.wrapping_shr(self.shift) as u64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An atomic add at 0x401000 on tagged address 0x5000, with a counter of a kind that is unknown.
    const RECORD: &[u8] =
        b"\xb0\0\x10\x40\0\0\0\0\x80\x49\x06\x52\x0e\0\x21\x98\x07\0\x98\x5a\0\0\0\
        \xb2\0\x50\0\0\0\0\0\x0b\x43\x09\x71\x10\0\0\0\0\0\0\0";

    fn records(bytes: &[u8]) -> (Vec<Record>, u64) {
        let mut records = Vec::new();
        let lost = decode(bytes, |record| records.push(record));
        (records, lost)
    }

    #[test]
    fn a_record_is_read_past_padding_and_unknown_packets() {
        let (found, lost) = records(RECORD);
        let Record { instruction, address, latency_cycles, ticks, reads, writes, .. } = found[0];
        assert_eq!((instruction, address, latency_cycles), (0x40_1000, Some(0x5000), Some(90)));
        assert_eq!((ticks, reads, writes, lost), (Some(16), true, true, 0));
        assert_eq!(found[0].data_source(Sources::Common).is_contended(), Some(true));
        assert_eq!(found[0].data_source(Sources::Unknown).level(), Level::L1Miss);
    }

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(256))]

        #[test]
        fn decoding_finds_its_feet_after_damage(damage in any::<(u8, u32, u8)>()) {
            let mut bytes = RECORD.to_vec();
            coreglass_testkit::damage(&mut bytes, damage);
            bytes.extend([&[0; 9], RECORD, RECORD].concat());
            prop_assert_eq!(records(&bytes).0.pop(), records(RECORD).0.pop());
        }
    }
}
