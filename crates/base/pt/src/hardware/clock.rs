//! The time-stamp counter between its readings, from the crystal's count and the core's cycles.

use coreglass_model::event::Processor;

use crate::packet::TSC_MASK;

/// Ticks for each cycle are kept with so many bits after the point.
const FRACTION: u32 = 16;

#[derive(Default)]
pub struct Clock {
    processor: Processor,
    /// Any reading from about the same time, for the bits that packets leave out.
    recent: u64,
    /// The counter at the last reading or MTC.
    base: Option<u64>,
    /// Ticks since then, with a fraction.
    since: u64,
    /// The crystal's count at `base`, and how many of its bits are known.
    crystal: Option<(u32, u32)>,
    ticks_a_cycle: u64,
    /// A known time and the cycles since, unless some may be missing. They give the core's speed.
    measure: Option<(u64, u64)>,
    /// The ticks of whole MTC periods that the next CYC spans; `None` if this period has had one.
    spanned: Option<u64>,
    has_crystal: bool,
    /// Whether it has had cycles, which come with nearly every packet.
    pub is_fine: bool,
}

impl Clock {
    pub fn new(processor: Processor, recent: u64) -> Self {
        Self { processor, recent, ..Self::default() }
    }

    #[inline]
    pub fn ticks(&self) -> Option<u64> {
        Some(self.base?.wrapping_add(self.since >> FRACTION))
    }

    /// A reading outside a sync point may come after a pause in the count of cycles.
    pub fn read(&mut self, low: u64, in_sync_point: bool) {
        let ahead = (low.wrapping_sub(self.recent) << 8) as i64 >> 8;
        let nearest = self.recent.checked_add_signed(ahead).filter(|_| self.recent > TSC_MASK / 2);
        let now = nearest.unwrap_or(low);
        (self.base, self.since, self.crystal, self.spanned) = (Some(now), 0, None, None);
        if self.has_crystal || !in_sync_point {
            self.measure = None;
        }
        if !self.has_crystal {
            self.calibrate(now);
        }
    }

    pub fn align(&mut self, crystal: u16, ticks_since: u16) {
        if let Some(base) = self.base.as_mut().filter(|_| self.crystal.is_none()) {
            *base = base.wrapping_sub(ticks_since.into());
            self.since = self.since.saturating_add(u64::from(ticks_since) << FRACTION);
            self.crystal = Some((crystal.into(), 16));
        }
    }

    pub fn tick(&mut self, count: u8) {
        let Processor { mtc_period, counter_ticks, crystal_ticks, .. } = self.processor;
        let (Some((last, known_bits)), Some(base)) = (self.crystal, &mut self.base) else { return };
        let (now, bits) = (u32::from(count) << (mtc_period % 16), mtc_period % 16 + 8);
        let passed = now.wrapping_sub(last) & ((1 << bits.min(known_bits)) - 1);
        let Some(ticks) =
            (u64::from(passed) * u64::from(counter_ticks)).checked_div(crystal_ticks.into())
        else {
            return;
        };
        (*base, self.since, self.crystal) = (base.wrapping_add(ticks), 0, Some((now, bits)));
        let now = *base;
        self.spanned = Some(self.spanned.map_or(0, |before| before.saturating_add(ticks)));
        if !std::mem::replace(&mut self.has_crystal, true) {
            self.measure = None;
        }
        // With a high threshold, one CYC may stand for several periods.
        if self.measure.is_none_or(|(_, cycles)| cycles > 0) {
            self.calibrate(now);
        }
    }

    fn calibrate(&mut self, now: u64) {
        if let Some((then, cycles @ 1..)) = self.measure.replace((now, 0)) {
            self.ticks_a_cycle = now.saturating_sub(then).saturating_mul(1 << FRACTION) / cycles;
        }
    }

    #[inline]
    pub fn count(&mut self, cycles: u64) {
        self.is_fine = true;
        self.measure = self.measure.map(|(then, sum)| (then, sum.saturating_add(cycles)));
        let spanned = self.spanned.take().unwrap_or(0).saturating_mul(1 << FRACTION);
        let passed = cycles.saturating_mul(self.ticks_a_cycle).saturating_sub(spanned);
        self.since = self.since.saturating_add(passed);
    }

    pub fn set_core_ratio(&mut self, ratio: u8) {
        let nominal = u64::from(self.processor.nominal_ratio) << FRACTION;
        if let Some(ticks_a_cycle @ 1..) = nominal.checked_div(ratio.into()) {
            self.ticks_a_cycle = ticks_a_cycle;
        }
    }

    /// Cycles may have gone uncounted, so this period says nothing of the core's speed.
    pub fn distrust_cycles(&mut self) {
        self.measure = None;
    }
}
