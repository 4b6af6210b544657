//! Keeps a sample's reading only if the switch records show that its thread stood still throughout.

use coreglass_model::units::MICROSECOND;
use coreglass_perf::record::{Body, Reading, Record};
use foldhash::HashMap;

/// A thread that is back this soon after its reading has waited for nobody but us.
const PROMPT_NS: u64 = 150 * MICROSECOND;

#[derive(Default)]
pub struct Pauses {
    /// The records from the first sample whose reading had not ended.
    held: Vec<Record>,
}

fn reading(record: &Record) -> Option<&Reading> {
    match &record.body {
        Body::Sample(sample) => sample.reading.as_deref(),
        _ => None,
    }
}

impl Pauses {
    /// Takes records in time order up to `complete_ns`. Gives those that are settled, and up to when.
    pub fn check(&mut self, more: Vec<Record>, complete_ns: u64) -> (Vec<Record>, u64) {
        let mut records = std::mem::replace(&mut self.held, more);
        records.append(&mut self.held);
        let is_open = |record: &Record| {
            reading(record).is_some_and(|reading| reading.during_ns.end + PROMPT_NS > complete_ns)
        };
        let settled = records.iter().position(is_open).unwrap_or(records.len());
        // By thread, the indices of the next two records that say whether it runs.
        let mut next = HashMap::<u32, [Option<usize>; 2]>::default();
        for index in (0..records.len()).rev() {
            let record = &records[index];
            if matches!(
                record.body,
                Body::Sample(_) | Body::SwitchIn | Body::SwitchOut { .. } | Body::Exit
            ) {
                let later = next.entry(record.tid).or_default();
                let [leaves, returns] = std::mem::replace(later, [Some(index), later[0]]);
                if index < settled {
                    judge(&mut records, index, leaves, returns);
                }
            }
        }
        self.held = records.split_off(settled);
        (records, self.held.first().map_or(complete_ns, |first| first.time_ns.saturating_sub(1)))
    }
}

fn judge(records: &mut [Record], index: usize, leaves: Option<usize>, returns: Option<usize>) {
    let Some(Reading { during_ns, .. }) = reading(&records[index]) else { return };
    let in_kernel = matches!(&records[index].body, Body::Sample(sample) if sample.in_kernel);
    // A thread that has blocked since a sample in user mode has run on to do so.
    let preempted = leaves.filter(|&at| records[at].time_ns <= during_ns.start).and_then(|at| {
        match records[at].body {
            Body::SwitchOut { preempted } if preempted || in_kernel => Some(preempted),
            _ => None,
        }
    });
    let back_ns = returns.map_or(u64::MAX, |at| records[at].time_ns);
    let is_prompt = back_ns < during_ns.end + PROMPT_NS;
    match (preempted.filter(|_| back_ns >= during_ns.end), leaves, &mut records[index].body) {
        (None, _, Body::Sample(sample)) => sample.reading = None,
        (Some(true), Some(at), _) if is_prompt => records[at].body = Body::Pause,
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use coreglass_perf::record::RawSample;

    use super::*;

    /// Whether a reading from 20 to 30 us after a sample is kept, and whether the switch is taken as ours.
    fn verdict(later: &[(u64, Body)]) -> (bool, bool) {
        let during_ns = 20 * MICROSECOND..30 * MICROSECOND;
        let taken =
            Some(Box::new(Reading { calls: Ok(Vec::new()), during_ns, changed: Vec::new() }));
        let sample = Body::Sample(Box::new(RawSample { reading: taken, ..RawSample::default() }));
        let record =
            |(us, body): (u64, Body)| Record { time_ns: us * MICROSECOND, pid: 1, tid: 1, body };
        let mut pauses = Pauses::default();
        assert_eq!(pauses.check(vec![record((0, sample))], 5 * MICROSECOND), (Vec::new(), 0));
        let (records, _) = pauses.check(later.iter().cloned().map(record).collect(), u64::MAX);
        (reading(&records[0]).is_some(), records.iter().any(|record| record.body == Body::Pause))
    }

    #[test]
    fn only_a_thread_that_stood_still_keeps_its_reading() {
        let (out, blocks) =
            (Body::SwitchOut { preempted: true }, Body::SwitchOut { preempted: false });
        assert_eq!(verdict(&[(10, out.clone()), (40, Body::SwitchIn)]), (true, true));
        assert_eq!(verdict(&[(10, out.clone()), (4000, Body::SwitchIn)]), (true, false));
        assert_eq!(verdict(&[(10, out.clone()), (25, Body::SwitchIn)]), (false, false));
        assert_eq!(verdict(&[(25, out), (40, Body::SwitchIn)]), (false, false));
        assert_eq!(verdict(&[(10, blocks), (40, Body::SwitchIn)]), (false, false));
        assert_eq!(verdict(&[]), (false, false));
    }
}
