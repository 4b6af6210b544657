//! Puts the records of several CPUs into the order in which they happened.

use crate::record::Record;

/// Past this, the older half is released although something still older may yet come.
const MAX_HELD_BYTES: usize = 256 << 20;

/// Holds records back until nothing older can arrive.
///
/// A round reads every CPU's buffer once. What a round misses was written after that round began,
/// and so after everything in the round before: the newest time of one round is safe after the next.
#[derive(Default)]
pub struct Sorter {
    held: Vec<Record>,
    held_bytes: usize,
    newest_ns: u64,
    safe_after_this_round_ns: u64,
}

impl Sorter {
    /// Adds a record.
    pub fn push(&mut self, record: Record) {
        self.newest_ns = self.newest_ns.max(record.time_ns);
        self.held_bytes += record.footprint();
        self.held.push(record);
    }

    /// Ends a round, and gives the records that are now safe.
    pub fn end_round(&mut self) -> Vec<Record> {
        let safe_ns = std::mem::replace(&mut self.safe_after_this_round_ns, self.newest_ns);
        self.release_until(safe_ns)
    }

    /// The older half, if so much is held that it must go; otherwise nothing.
    pub fn relieve(&mut self) -> Vec<Record> {
        if self.held_bytes < MAX_HELD_BYTES {
            return Vec::new();
        }
        self.release(|held| held.len() / 2)
    }

    /// The records up to a time before which the caller knows that no more will come.
    pub fn release_until(&mut self, time_ns: u64) -> Vec<Record> {
        self.release(|held| held.partition_point(|record| record.time_ns <= time_ns))
    }

    fn release(&mut self, how_many: impl Fn(&[Record]) -> usize) -> Vec<Record> {
        // The sort is stable, and quick on the ordered runs that each CPU supplies.
        self.held.sort_by_key(|record| record.time_ns);
        let kept = self.held.split_off(how_many(&self.held));
        self.held_bytes = kept.iter().map(Record::footprint).sum();
        std::mem::replace(&mut self.held, kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Body;

    #[test]
    fn a_late_record_of_the_next_round_still_comes_out_in_order() {
        let mut sorter = Sorter::default();
        let mut round = |times: &[u64]| {
            for &time_ns in times {
                sorter.push(Record { time_ns, pid: 1, tid: 1, body: Body::SwitchIn });
            }
            sorter.end_round().iter().map(|record| record.time_ns).collect::<Vec<_>>()
        };
        assert_eq!(round(&[10, 30]), [0u64; 0]);
        assert_eq!(round(&[40, 20]), [10, 20, 30]);
        assert_eq!(round(&[]), [40]);
    }
}
