//! The Intel PT buffers of a perf.data file.

use std::io::{self, Read};

use coreglass_linux::perf::abi::Attr;
use coreglass_model::bytes::Cursor;
use coreglass_model::event::{Kept, Processor};
use coreglass_pt::hardware::Setting;
use coreglass_pt::packet::{PSB, find_sync};
use foldhash::HashMap;

use crate::convert::{Buffers, Filter, Owner};

/// The kind of an `AUXTRACE_INFO` record.
pub const KIND: u32 = 1;

/// The places of the words in that record.
pub mod word {
    pub const PMU: usize = 0;
    pub const TIME_SHIFT: usize = 1;
    pub const TIME_MULTIPLIER: usize = 2;
    pub const TIME_ZERO: usize = 3;
    pub const HAS_TIME_ZERO: usize = 4;
    pub const TSC_BIT: usize = 5;
    pub const NO_RETURN_COMPRESSION_BIT: usize = 6;
    pub const IS_SNAPSHOT: usize = 8;
    pub const MTC_PERIOD_BITS: usize = 11;
    pub const COUNTER_TICKS: usize = 12;
    pub const CRYSTAL_TICKS: usize = 13;
    pub const NOMINAL_RATIO: usize = 15;
    pub const FILTER_LENGTH: usize = 16;
    pub const COUNT: usize = 17;
}

/// A sync point with the time stamp in it, which no other place in a trace has.
const LANDMARK: usize = 48;
/// A snapshot is at most the size of its ring.
const MAX_SNAPSHOT: u64 = 1 << 30;

pub struct IntelPt {
    words: [u64; word::COUNT],
    pub buffers: Buffers,
    /// For each buffer, the offset at which its last piece ended, and that from its last sync point.
    ends: HashMap<u32, (u64, Vec<u8>)>,
}

impl IntelPt {
    /// From the record's words, of which old versions have fewer.
    pub fn new(mut body: Cursor) -> io::Result<Self> {
        let words = std::array::from_fn(|_| body.u64().unwrap_or(0));
        let mut buffers = Buffers::new(Setting::default())?;
        let filters = body.take(words[word::FILTER_LENGTH]).unwrap_or_default();
        buffers.filters = Filter::parse_all(&String::from_utf8_lossy(filters));
        buffers.kept = if words[word::IS_SNAPSHOT] == 0 { Kept::Whole } else { Kept::LastStretch };
        Ok(Self { words, buffers, ends: HashMap::default() })
    }

    /// Takes an `AUXTRACE` record and its data.
    pub fn add(&mut self, mut body: Cursor, data: &mut dyn Read) -> io::Result<()> {
        let [size, offset, recent_ticks] = std::array::from_fn(|_| body.u64().unwrap_or(0));
        let [queue, tid, cpu] = std::array::from_fn(|_| body.u32().unwrap_or(0));
        let owner = if cpu == u32::MAX { Owner::Thread(tid) } else { Owner::Cpu(cpu) };
        self.buffers.setting.recent_ticks = recent_ticks;
        let earlier = self.ends.insert(queue, (offset.wrapping_add(size), Vec::new()));
        let mut bytes = Vec::new();
        if self.buffers.kept == Kept::LastStretch {
            data.take(MAX_SNAPSHOT).read_to_end(&mut bytes)?;
            return self.add_snapshot((queue, owner), earlier.map(|snapshot| snapshot.1), &bytes);
        }
        match earlier.map(|(end, _)| end.wrapping_sub(offset)) {
            // perf pads each piece to a whole word.
            Some(padding @ 0..8) => self.buffers.shorten(owner, padding),
            Some(_) => self.buffers.note_loss(owner),
            None => {}
        }
        while data.take(1 << 20).read_to_end(&mut bytes)? > 0 {
            self.buffers.add(owner, &bytes)?;
            bytes.clear();
        }
        Ok(())
    }

    /// It may repeat the end of the snapshot before, which was `earlier` from its last sync point.
    fn add_snapshot(
        &mut self,
        (queue, owner): (u32, Owner),
        earlier: Option<Vec<u8>>,
        bytes: &[u8],
    ) -> io::Result<()> {
        let repeated = earlier.as_ref().and_then(|earlier| {
            let landmark = earlier.get(..LANDMARK)?;
            bytes
                .windows(LANDMARK)
                .position(|window| window == landmark)
                .map(|at| (at, earlier.len()))
        });
        match repeated {
            Some((_, length)) => self.buffers.shorten(owner, length as u64),
            None if earlier.is_some() => self.buffers.note_loss(owner),
            None => {}
        }
        let new =
            &bytes[repeated.map(|overlap| overlap.0).or_else(|| find_sync(bytes)).unwrap_or(0)..];
        // One that is too near the end could not be told from others.
        let searched = &new[..(new.len() + PSB.len()).saturating_sub(LANDMARK)];
        let last =
            searched.windows(PSB.len()).rposition(|window| window == PSB).unwrap_or(new.len());
        self.ends.entry(queue).or_default().1 = new[last..].into();
        self.buffers.add(owner, new)
    }

    /// Completes the setting from the file's events and its CPU, such as `GenuineIntel,6,78,3`.
    pub fn finish<'a>(mut self, mut events: impl Iterator<Item = &'a Attr>, cpu: &str) -> Buffers {
        let words = &self.words;
        let config = events
            .find(|event| u64::from(event.kind) == words[word::PMU])
            .map_or(0, |event| event.config);
        let mut numbers = cpu
            .strip_prefix("GenuineIntel,")
            .unwrap_or("")
            .split(',')
            .map(|number| number.parse().unwrap_or(0));
        let [family, model, stepping] = std::array::from_fn(|_| numbers.next().unwrap_or(0));
        let period_bits = words[word::MTC_PERIOD_BITS];
        self.buffers.setting.compresses_returns =
            config & words[word::NO_RETURN_COMPRESSION_BIT] == 0;
        self.buffers.setting.processor = Processor {
            family,
            model,
            stepping,
            time_zero: words[word::TIME_ZERO],
            time_multiplier: if words[word::HAS_TIME_ZERO] == 0 {
                0
            } else {
                words[word::TIME_MULTIPLIER] as u32
            },
            time_shift: words[word::TIME_SHIFT] as u32,
            counter_ticks: words[word::COUNTER_TICKS] as u32,
            crystal_ticks: words[word::CRYSTAL_TICKS] as u32,
            nominal_ratio: words[word::NOMINAL_RATIO] as u32,
            mtc_period: (config & period_bits).unbounded_shr(period_bits.trailing_zeros()) as u32,
        };
        self.buffers
    }
}
