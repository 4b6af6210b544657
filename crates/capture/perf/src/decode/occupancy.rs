//! Which thread was on which CPU when, for hardware traces that do not say.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::record::Record;

/// How many turns on a CPU are remembered while their packets have not come.
const MAX_TURNS: usize = 1 << 16;

/// A process and a thread.
pub type Task = (u32, u32);

#[derive(Default)]
struct Turns {
    /// Who was on the CPU until when.
    ended: VecDeque<(u64, Task)>,
    current: Option<Task>,
    /// Turns that ended before this have been forgotten.
    known_from_ns: u64,
}

/// Who ran where.
#[derive(Default)]
pub struct Occupancy {
    cpus: HashMap<u32, Turns>,
    process_of: HashMap<u32, u32>,
    /// For packets that are decoded only at the end.
    pub keeps_all: bool,
}

impl Occupancy {
    /// The record's thread was on `cpu` from its time, or else until then.
    pub fn note_turn(&mut self, cpu: u32, record: &Record, begins: bool) {
        let (turns, task) = (self.cpus.entry(cpu).or_default(), (record.pid, record.tid));
        // A thread that has died has no id left by the time that it leaves its CPU.
        let task = turns.current.filter(|_| record.tid == u32::MAX).unwrap_or(task);
        turns.current = Some(task);
        if !begins {
            if turns.ended.len() == MAX_TURNS && !self.keeps_all {
                turns.known_from_ns = turns.ended.pop_front().map_or(0, |(end_ns, _)| end_ns);
            }
            let at = turns.ended.partition_point(|&(time_ns, _)| time_ns <= record.time_ns);
            turns.ended.insert(at, (record.time_ns, task));
        }
        self.note_thread(record);
    }

    /// Notes which process the record's thread is of.
    pub fn note_thread(&mut self, record: &Record) {
        self.process_of.insert(record.tid, record.pid);
    }

    /// A thread that nothing is known of is taken for its process's first.
    pub fn of_thread(&self, tid: u32) -> Task {
        (self.process_of.get(&tid).copied().unwrap_or(tid), tid)
    }

    /// It goes by the ends of turns, because a trace starts again just before a turn's first record.
    pub fn on_cpu(&self, cpu: u32, time_ns: u64) -> Option<Task> {
        self.turn_at(cpu, time_ns).map(|(_, task)| task)
    }

    /// The same, with the number of the turn.
    pub fn turn_at(&self, cpu: u32, time_ns: u64) -> Option<(usize, Task)> {
        let Turns { ended, current, .. } =
            self.cpus.get(&cpu).filter(|turns| time_ns >= turns.known_from_ns)?;
        let turn = ended.partition_point(|&(end_ns, _)| end_ns < time_ns);
        Some((turn, ended.get(turn).map(|&(_, task)| task).or(*current)?))
    }
}
