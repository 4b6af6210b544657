//! Takes records out of the arena, and passes them to the simulator.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, SyncSender};

use coreglass_linux::procfs::Mapping;
use coreglass_linux::system::time_stamp;
use coreglass_model::order::Order;
use foldhash::HashSet;

use super::hierarchy::Settling;
use super::simulator::Simulator;
use super::stores::{Found, Journal};
use super::{Description, Inheritance, Job};
use crate::arena::{Arena, LOG_SLACK, Shape, slot};
use crate::registers::{RSP, Registers};
use crate::translate::{Header, Mode, Passed, Point, call_words};
use crate::{Shared, lock};

/// Batches that may wait. A thread that gets further ahead of the simulator waits in the gate.
const QUEUE: usize = 8;
/// No record is longer, or it could not end within a log's slack.
const LONGEST_RECORD: usize = LOG_SLACK - 16;

/// One thread's log of records.
pub struct AccessLog {
    arena: Arc<Arena>,
    area: usize,
    thread: u32,
    /// The arena's offset up to which records have been taken out.
    taken: usize,
    /// What it logs is to be simulated.
    pub is_kept: bool,
    /// That holds whether or not its thread is traced.
    pub is_always_kept: bool,
    /// It has been let into a call that changes mappings, and has not been seen to come back.
    is_remapping: bool,
}

impl AccessLog {
    pub fn new(arena: Arc<Arena>, area: usize, thread: u32, is_always_kept: bool) -> Self {
        let mut log = Self {
            arena,
            area,
            thread,
            taken: 0,
            is_kept: is_always_kept,
            is_always_kept,
            is_remapping: false,
        };
        log.rewind();
        log
    }

    fn buffer(&self) -> Range<usize> {
        let buffer = Shape::log(self.area, 0);
        buffer.start.next_multiple_of(8)..buffer.end
    }

    /// The arena's offset at which the thread's next record goes.
    pub fn position(&self) -> usize {
        let position = self.arena.word(self.area + slot::POSITION as usize).load(Ordering::Acquire);
        self.arena.offset(position).clamp(self.taken, self.buffer().end + LOG_SLACK - 16)
    }

    /// Fills in what a thread would have logged before the system call that it goes on in.
    pub fn repeat_call(&self, ticks: u64, number: u64) {
        for (word, value) in [(call_words::STAMPS, ticks), (call_words::NUMBER, number)] {
            self.arena.write(self.position() + 8 * usize::from(word), &value.to_le_bytes());
        }
    }

    pub fn is_full(&self) -> bool {
        self.position() >= self.buffer().end
    }

    /// If it is full, how fragments were left in the first of so many `parts` of it.
    pub fn first_ways(&self, parts: usize) -> Vec<(u32, Passed)> {
        let (buffer, mut ways) = (self.buffer(), Vec::new());
        let mut at = buffer.start;
        while self.is_full() && at < buffer.start + buffer.len() / parts {
            let Header { fragment, passed, words, .. } =
                Header::unpack(self.arena.word(at).load(Ordering::Relaxed));
            ways.push((fragment, passed));
            at += 8 * usize::from(words.max(1));
        }
        ways
    }

    /// The thread must not be running, and its records must have been taken.
    pub fn rewind(&mut self) {
        self.taken = self.buffer().start;
        let position = self.arena.word(self.area + slot::POSITION as usize);
        position.store(self.arena.address(self.taken), Ordering::Release);
    }

    fn take(&mut self, spare: &Receiver<Vec<u8>>) -> Option<(u32, Vec<u8>)> {
        let logged = self.taken..self.position();
        self.taken = logged.end;
        self.is_remapping &= logged.is_empty();
        (self.is_kept && !logged.is_empty()).then_some(())?;
        let mut bytes = spare.try_recv().unwrap_or_default();
        // The simulator pads it.
        bytes.reserve(logged.len() + LOG_SLACK);
        self.arena.read(logged, &mut bytes);
        Some((self.thread, bytes))
    }
}

/// The way to one address space's simulator.
pub struct Feed {
    shared: Arc<Shared>,
    batches: SyncSender<Vec<Job>>,
    /// Buffers that it has done with, which cost no page faults.
    spare: Receiver<Vec<u8>>,
    /// What goes before the next records.
    waiting: Vec<Job>,
    /// Those that the simulator has been told of. `None` if it has been told of none.
    mappings: Option<HashSet<Mapping>>,
}

impl Feed {
    /// `None` if the mode has no records.
    pub fn start(
        shared: Arc<Shared>,
        space: u32,
        inheritance: Option<Inheritance>,
    ) -> io::Result<Option<Self>> {
        let (batches, arriving) = mpsc::sync_channel::<Vec<Job>>(QUEUE);
        let (used, spare) = mpsc::sync_channel(QUEUE);
        let builder = std::thread::Builder::new().name("simulator".into());
        let thread = match shared.mode {
            Mode::Memory(geometry) => {
                let mut simulator = Simulator::new(shared.clone(), geometry, space, used)?;
                builder.spawn(move || {
                    let data = inheritance.and_then(|Inheritance(data)| data.recv().ok());
                    data.into_iter().for_each(|data| simulator.inherit(data));
                    arriving.into_iter().flatten().for_each(|job| simulator.work_on(job));
                    simulator.work_on(Job::Flush);
                })?
            }
            Mode::Stores => {
                let mut journal = Journal::new(used);
                builder.spawn(move || {
                    arriving.into_iter().flatten().for_each(|job| journal.work_on(job))
                })?
            }
            _ => return Ok(None),
        };
        let mut simulations = lock(&shared.simulations);
        simulations.threads.retain(|thread| !thread.is_finished());
        simulations.threads.push(thread);
        drop(simulations);
        Ok(Some(Self { shared, batches, spare, waiting: Vec::new(), mappings: None }))
    }

    fn send(&mut self, last: impl IntoIterator<Item = Job>) {
        self.waiting.extend(last);
        if !self.waiting.is_empty() {
            // It fails only if the simulator has panicked, and the target must run on even then.
            let _ = self.batches.send(std::mem::take(&mut self.waiting));
        }
    }

    pub fn describe(&mut self, description: Description) {
        self.waiting.push(Job::Describe(Box::new(description)));
    }

    pub fn forget_fragments(&mut self) {
        self.waiting.push(Job::ForgetFragments);
    }

    /// Sends what all threads have logged. `look` reads the mappings, through thread `tid`.
    pub fn drain<'a>(
        &mut self,
        logs: impl Iterator<Item = &'a mut AccessLog>,
        tid: u32,
        look: impl FnOnce() -> Vec<Mapping>,
    ) {
        let (mut is_remapped, mut taken) = (self.mappings.is_none(), Vec::new());
        for log in logs {
            is_remapped |= log.is_remapping;
            taken.extend(log.take(&self.spare));
        }
        if is_remapped && self.shared.mode != Mode::Stores && !self.shared.setup.omits_objects {
            self.tell_of_mappings(tid, look());
        }
        // A thread that has done little may have allocated what the busy ones then used.
        taken.order_by_key(|(_, bytes)| bytes.len());
        self.send(taken.into_iter().map(|(thread, bytes)| Job::Records { thread, bytes }));
    }

    fn tell_of_mappings(&mut self, tid: u32, now: Vec<Mapping>) {
        let known = self.mappings.take().unwrap_or_default();
        let with_module = |mapping: &Mapping| {
            let file = mapping.executable.then(|| self.shared.modules().file(tid, mapping));
            let module = file.flatten().and_then(|(id, file)| Some((id, file?.binary.clone())));
            (mapping.clone(), module)
        };
        let new = now.iter().filter(|mapping| !known.contains(mapping)).map(with_module).collect();
        self.waiting.push(Job::Map(new));
        self.mappings = Some(now.into_iter().collect());
    }

    /// A thread is about to change mappings, and to remove these. All logs must have been drained.
    pub fn remaps(&mut self, log: &mut AccessLog, removed: Vec<Range<u64>>) {
        log.is_remapping = true;
        for range in removed {
            if let Some(known) = &mut self.mappings {
                known.retain(|mapping| mapping.end <= range.start || range.end <= mapping.start);
            }
            self.waiting.push(Job::Unmap(range));
        }
    }

    /// A thread has been stopped with these original registers, part of the way through a fragment.
    /// Its log must have been drained.
    pub fn stopped(&mut self, log: &AccessLog, fragment: u32, point: Point, at: &Registers) {
        let (passed, is_midway) = (point.passed, point.begun.is_some());
        if log.is_kept && (passed.steps > 0 || is_midway) {
            let (thread, mut bytes, registers) = (log.thread, Vec::new(), Box::new(*at));
            log.arena.read(log.taken..log.taken + LONGEST_RECORD, &mut bytes);
            self.send([Job::Unfinished { thread, fragment, passed, is_midway, bytes, registers }]);
        }
    }

    /// A thread goes on from a stop. Mappings must be up to date, so that its stack is found.
    pub fn resumes(&mut self, log: &AccessLog, registers: &Registers) {
        let (stack_pointer, fs_base) = (registers[RSP], registers.fs_base());
        self.note_stop(log.thread, registers.rip());
        self.waiting.push(Job::Resume { thread: log.thread, stack_pointer, fs_base });
    }

    /// A thread is stopped at `address`. Its log must have been drained.
    pub fn note_stop(&mut self, thread: u32, address: u64) {
        self.waiting.push(Job::Stop { thread, address, ticks: time_stamp() });
    }

    /// Likewise, where a thread is about to run the instruction at `address`.
    pub fn note_reached(&mut self, thread: u32, address: u64) {
        self.waiting.push(Job::Reach { thread, address });
    }

    pub fn forget_history(&mut self, thread: u32) {
        self.waiting.push(Job::ForgetHistory { thread });
    }

    pub fn history(&mut self, thread: u32, size: usize) -> Vec<u8> {
        let (reply, answer) = mpsc::channel();
        self.send([Job::History { thread, size, reply }]);
        answer.recv().unwrap_or_default()
    }

    pub fn last_write(&mut self, range: Range<u64>) -> Option<Found> {
        let (reply, answer) = mpsc::channel();
        self.send([Job::LastWrite { range, reply }]);
        answer.recv().ok()
    }

    pub fn bequeath(&mut self) -> Inheritance {
        let (sender, receiver) = mpsc::channel();
        self.send([Job::Bequeath(sender)]);
        Inheritance(receiver)
    }

    pub fn end(&mut self, thread: u32) {
        self.send([Job::End { thread }]);
    }

    /// Waits until all that has been drained is in the recording.
    pub fn settle(&mut self, empties_caches: bool) {
        let (done, over) = mpsc::channel();
        self.send([Job::Flush, Job::Settle(Settling { empties_caches, _done: done })]);
        let _ = over.recv();
    }

    pub fn flush(&mut self) {
        self.send([Job::Flush]);
    }
}
