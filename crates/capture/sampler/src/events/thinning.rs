//! Lets the samples that a CPU's ring has room for stand for those that it has not.
//!
//! Among many busy threads the recorder gets too little CPU time to take every sample. A slower timer
//! would miss the start of each thread's life, and the period of inherited events cannot be changed
//! anyway. So the ring is left to overflow, which costs the target less than a sample does, and the
//! kernel's count of what it dropped is spread over the samples on either side of the gap.
//!
//! That count comes only with the sample after the gap, when those before it have gone on. So they take
//! on half of an estimate, and those that follow take on the rest.

use coreglass_model::event::LossCause;
use coreglass_model::units::MILLISECOND;
use coreglass_perf::convert::IN_BURST;
use coreglass_perf::record::{Body, Record};

/// After a longer gap than this, and some more for each thread that crowds a CPU, the recorder was
/// stopped or the target went to sleep. What is around it then says nothing of what was dropped.
const LONGEST_GAP_NS: u64 = 250 * MILLISECOND;
const TURN_NS: u64 = 10 * MILLISECOND;

#[derive(Default)]
pub struct Thinning {
    /// When the last sample was taken.
    last_ns: u64,
    /// How many samples the ring had when it last had any.
    held: u64,
    /// The dropped samples that have been stood for before their count has come.
    prepaid: u64,
    /// Those that none stands for yet, how many each sample is to take on, and until when.
    owed: u64,
    step: u64,
    until_ns: u64,
}

impl Thinning {
    /// Takes all that was in the ring, and when it was emptied if it was full. `period_ns` is that of the
    /// ordinary samples.
    pub fn weigh(
        &mut self,
        records: &mut Vec<Record>,
        full_ns: Option<u64>,
        period_ns: u64,
        threads_per_cpu: impl Fn() -> u64,
    ) {
        let patience_ns = || LONGEST_GAP_NS + TURN_NS * threads_per_cpu();
        let is_ordinary = |record: &&Record| matches!(&record.body, Body::Sample(sample) if sample.source & IN_BURST == 0);
        let times = Vec::from_iter(records.iter().filter(is_ordinary).map(|record| record.time_ns));
        let in_advance = match (&times[..], full_ns) {
            (&[first_ns, .., last_ns], Some(full_ns))
                if full_ns.saturating_sub(last_ns) <= patience_ns() =>
            {
                // The target need not have had the CPU to itself.
                let spacing_ns =
                    period_ns.max(last_ns.saturating_sub(first_ns) / (times.len() as u64 - 1));
                full_ns.saturating_sub(last_ns) / spacing_ns / 2
            }
            _ => 0,
        };
        let (mut ahead, mut unpaid) = (in_advance, None);
        for &mut Record { time_ns, ref mut body, .. } in records.iter_mut() {
            if self.owed > 0 && time_ns > self.until_ns {
                let body = Body::Lost {
                    count: std::mem::take(&mut self.owed),
                    cause: LossCause::RingFull,
                };
                unpaid = Some(Record { time_ns, pid: 0, tid: 0, body });
            }
            match body {
                Body::Sample(sample) if sample.source & IN_BURST == 0 => {
                    let [past, coming] = [
                        self.step.min(self.owed),
                        in_advance.div_ceil(times.len() as u64).min(ahead),
                    ];
                    sample.weight = sample.weight.saturating_mul(1 + past + coming);
                    (self.owed, ahead, self.last_ns) = (self.owed - past, ahead - coming, time_ns);
                }
                Body::Sample(_) => self.last_ns = time_ns,
                Body::Lost { count, cause: LossCause::RingFull } => {
                    let (gap_ns, prepaid) =
                        (time_ns.saturating_sub(self.last_ns), std::mem::take(&mut self.prepaid));
                    if gap_ns <= patience_ns() {
                        // Any more than the gap had time for were a burst's.
                        let count = (*count).min(gap_ns / period_ns + 1);
                        self.owed += count.saturating_sub(prepaid);
                        (self.step, self.until_ns) =
                            (self.owed.div_ceil(self.held.max(1)), time_ns + patience_ns());
                        *body = Body::Thinned { count };
                    } else {
                        *count = count.saturating_sub(prepaid).max(1);
                    }
                }
                _ => {}
            }
        }
        if !times.is_empty() {
            (self.held, self.prepaid) = (times.len() as u64, in_advance);
        }
        records.extend(unpaid);
    }

    /// Whether samples have been left out just before `time_ns`.
    pub fn is_recent(&self, time_ns: u64) -> bool {
        time_ns <= self.until_ns || self.prepaid > 0
    }

    /// The samples that none stands for yet, less those that have been stood for and not counted.
    pub fn owed(&self) -> i64 {
        self.owed as i64 - self.prepaid as i64
    }
}

#[cfg(test)]
mod tests {
    use coreglass_perf::record::RawSample;

    use super::*;

    /// The weights of the samples at these milliseconds, and the count that is lost for good.
    fn weigh(
        thinning: &mut Thinning,
        dropped: u64,
        times_ms: &[u64],
        full_ms: Option<u64>,
    ) -> (Vec<u64>, u64) {
        let record = |ms: u64, body| Record { time_ns: ms * MILLISECOND, pid: 1, tid: 1, body };
        let sample = || Body::Sample(Box::new(RawSample { weight: 10, ..RawSample::default() }));
        let lost = (dropped > 0).then(|| {
            record(times_ms[0], Body::Lost { count: dropped, cause: LossCause::RingFull })
        });
        let mut records =
            Vec::from_iter(lost.into_iter().chain(times_ms.iter().map(|&ms| record(ms, sample()))));
        thinning.weigh(&mut records, full_ms.map(|ms| ms * MILLISECOND), MILLISECOND, || 1);
        records.into_iter().fold(Default::default(), |(mut weights, lost), record| {
            match record.body {
                Body::Sample(sample) => {
                    weights.push(sample.weight);
                    (weights, lost)
                }
                Body::Lost { count, .. } => (weights, lost + count),
                _ => (weights, lost),
            }
        })
    }

    #[test]
    fn what_is_around_a_short_gap_stands_for_it_and_a_long_one_is_a_loss() {
        let thinning = &mut Thinning::default();
        assert_eq!(weigh(thinning, 0, &[1, 2, 3], Some(63)), (vec![110; 3], 0));
        assert_eq!(weigh(thinning, 59, &[63, 64], None), (vec![110; 2], 0));
        assert_eq!(weigh(thinning, 0, &[65, 66, 67], Some(967)), (vec![100, 10, 10], 0));
        assert_eq!(weigh(thinning, 900, &[968, 969, 970], None), (vec![10; 3], 900));
        assert_eq!(weigh(thinning, 30, &[1001], None), (vec![110], 0));
        assert_eq!(weigh(thinning, 0, &[5000], None), (vec![10], 20));
    }
}
