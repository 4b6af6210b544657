//! Replays the records of one address space.
//!
//! The last level of cache is shared by its threads, and each has the others to itself.

use std::sync::Arc;

use coreglass_memory::caches::{Cache, Geometry};
use coreglass_symbols::data::DataSpace;
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use super::heap::Calls;
use super::owners::Owners;
use super::tally::{Key, Tally};
use super::{Description, Job};
use crate::registers::Registers;
use crate::runs::Runs;
use crate::translate::{Deed, Operand, Path, Step, Value, read_header};
use crate::{Shared, lock};

/// Threads that come and go leave rows behind, which are dropped once there are so many.
const MAX_ROWS: usize = 1 << 20;
/// A string instruction that seems to be longer is one whose record the target has scribbled on.
const LONGEST_SWEEP: u64 = 1 << 40;

type Word = [u8; 8];

/// A deed, with the row that it last counted in.
struct Act {
    deed: Deed,
    memo: Memo,
}

#[derive(Clone, Copy)]
struct Memo {
    place: Frame,
    /// The row's thread and object. No thread has id 0.
    owner: (u32, u32),
    row: u32,
}

/// How things stand after some of a fragment's steps.
#[derive(Clone, Copy, Default)]
struct Progress {
    acts: u16,
    words: u16,
    /// How often the present thread has left there, by whether it turned.
    times: [u64; 2],
}

#[derive(Default)]
struct Fragment {
    acts: Vec<Act>,
    /// By the number of steps.
    progress: Vec<Progress>,
    steps: Vec<Step>,
    epoch: u32,
}

struct Thread {
    id: u32,
    first_level: Cache,
    middle_levels: Vec<Cache>,
    fs_base: u64,
    calls: Calls,
    runs: Runs,
}

/// What accesses run through.
struct Machine {
    line_bits: u32,
    /// There is none if the first level is the only one.
    last_level: Option<Cache>,
    owners: Owners,
    tally: Tally,
    gathers: u64,
}

pub struct Simulator {
    shared: Arc<Shared>,
    geometry: Geometry,
    space: u32,
    machine: Machine,
    fragments: Vec<Fragment>,
    threads: HashMap<u32, Thread>,
    /// The thread that the fragments' times are of, and the headers of those that are not 0.
    counted: (u32, Vec<u64>),
}

impl Simulator {
    pub fn new(shared: Arc<Shared>, geometry: Geometry, space: u32, data: DataSpace) -> Self {
        let machine = Machine {
            line_bits: geometry.line_bits(),
            last_level: geometry.build().skip(1).last(),
            owners: Owners::new(shared.clone(), data),
            tally: Tally::default(),
            gathers: 0,
        };
        let (fragments, threads, counted) = Default::default();
        Self { shared, geometry, space, machine, fragments, threads, counted }
    }

    pub fn work_on(&mut self, job: Job) {
        let owners = &mut self.machine.owners;
        match job {
            Job::Describe(description) => self.learn(*description),
            Job::ForgetFragments => {
                self.settle_counts();
                self.fragments.clear();
            }
            Job::Records { thread, mut bytes } => self.replay(thread, bytes.as_chunks_mut().0),
            Job::Unfinished { thread, mut bytes, registers } => {
                let record = self.finish(bytes.as_chunks_mut().0, &registers);
                self.replay(thread, record.unwrap_or_default());
            }
            Job::Resume { thread, stack_pointer, fs_base } => {
                owners.note_stack(thread, stack_pointer);
                let new = || Thread::new(thread, self.geometry, self.space);
                self.threads.entry(thread).or_insert_with(new).fs_base = fs_base;
            }
            Job::Map(mappings) => owners.map(mappings),
            Job::Unmap(range) => owners.unmap(range),
            Job::Bequeath(heir) => drop(heir.send(owners.data.clone())),
            Job::End { thread } => {
                self.settle_counts();
                if let Some(mut thread) = self.threads.remove(&thread) {
                    thread.runs.send(&self.shared.output);
                }
            }
            Job::Flush => self.flush(),
        }
    }

    fn learn(&mut self, Description { id, epoch, steps, places, script }: Description) {
        let start = Progress { words: 1, ..Progress::default() };
        let mut fragment = Fragment { acts: Vec::new(), progress: vec![start], steps, epoch };
        for ((line, place), step) in script.lines.into_iter().zip(places).zip(&fragment.steps) {
            // A stack has a call's last byte.
            let last_byte = place.address.wrapping_add(u64::from(step.length) - 1);
            fragment.acts.extend(line.deeds.into_iter().map(|deed| {
                let is_call = matches!(deed, Deed::Call { .. });
                let place = if is_call { Frame { address: last_byte, ..place } } else { place };
                Act { deed, memo: Memo { place, owner: (0, 0), row: 0 } }
            }));
            let (acts, words) = (fragment.acts.len() as u16, line.words);
            fragment.progress.push(Progress { acts, words, times: [0; 2] });
        }
        self.fragments.resize_with(self.fragments.len().max(id as usize + 1), Fragment::default);
        self.fragments[id as usize] = fragment;
    }

    /// Cuts a stopped thread's record to length. What is logged after its last step may be missing.
    fn finish<'a>(&self, record: &'a mut [Word], registers: &Registers) -> Option<&'a mut [Word]> {
        let (id, passed) = read_header(read(record, 0));
        let fragment = self.fragments.get(id as usize)?;
        let [.., before, after] = fragment.progress.get(..=passed.steps.into())? else {
            return None;
        };
        for act in &fragment.acts[before.acts.into()..after.acts.into()] {
            if let Deed::Sweep { pointer, end, .. } = act.deed {
                *record.get_mut(usize::from(end))? = registers[pointer].to_le_bytes();
            }
        }
        record.get_mut(..after.words.into())
    }

    /// It stops at a record that makes no sense, as the target may have scribbled on its log.
    fn replay(&mut self, thread: u32, mut words: &mut [Word]) {
        if self.counted.0 != thread {
            self.settle_counts();
            self.counted.0 = thread;
        }
        let Some(thread) = self.threads.get_mut(&thread) else { return };
        while let Some(first) = words.first_mut() {
            let header = u64::from_le_bytes(std::mem::take(first));
            let (id, passed) = read_header(header);
            let Some(fragment) = self.fragments.get_mut(id as usize) else { return };
            let Some(end) = fragment.progress.get_mut(usize::from(passed.steps)) else { return };
            let Some((record, rest)) = words.split_at_mut_checked(end.words.into()) else { return };
            let times = &mut end.times[usize::from(passed.turned)];
            if *times == 0 {
                self.counted.1.push(header);
            }
            *times += 1;
            for Act { deed, memo } in &mut fragment.acts[..end.acts.into()] {
                match deed {
                    Deed::Access(it) => self.machine.access(thread, memo, it, address(record, it)),
                    _ => self.machine.perform(thread, memo, deed, record),
                }
            }
            words = rest;
        }
    }

    /// Moves the fragments' times to their thread.
    fn settle_counts(&mut self) {
        let mut thread = self.threads.get_mut(&self.counted.0);
        for (id, passed) in self.counted.1.drain(..).map(read_header) {
            let (fragment, steps) = (&mut self.fragments[id as usize], usize::from(passed.steps));
            let times = &mut fragment.progress[steps].times[usize::from(passed.turned)];
            let times = std::mem::take(times);
            if let Some(thread) = &mut thread {
                let path = Path { steps: &fragment.steps[..steps], turned: passed.turned };
                thread.runs.add(path, fragment.epoch, times);
            }
        }
    }

    fn flush(&mut self) {
        self.settle_counts();
        self.threads.values_mut().for_each(|thread| thread.runs.send(&self.shared.output));
        self.machine.tally.flush(&self.shared.output);
        lock(&self.shared.simulations).gathers += std::mem::take(&mut self.machine.gathers);
        if self.machine.tally.rows.len() > MAX_ROWS {
            self.machine.tally.clear();
            let acts = self.fragments.iter_mut().flat_map(|fragment| &mut fragment.acts);
            acts.for_each(|act| act.memo.owner = (0, 0));
        }
    }
}

impl Thread {
    fn new(id: u32, geometry: Geometry, space: u32) -> Self {
        let mut own = geometry.build().take((geometry.depth() - 1).max(1));
        Self {
            id,
            first_level: own.next().expect("a geometry has a level"),
            middle_levels: own.collect(),
            fs_base: 0,
            calls: Calls::default(),
            runs: Runs::new(id, space),
        }
    }
}

#[inline(always)]
fn read(record: &[Word], word: u16) -> u64 {
    record.get(usize::from(word)).map_or(0, |&word| u64::from_le_bytes(word))
}

#[inline(always)]
fn address(record: &[Word], operand: &Operand) -> u64 {
    let index = read(record, operand.index).wrapping_shl(operand.shift.into());
    read(record, operand.base).wrapping_add(index).wrapping_add(operand.offset)
}

impl Machine {
    #[inline(always)]
    fn access(&mut self, thread: &mut Thread, memo: &mut Memo, operand: &Operand, address: u64) {
        let owner = (thread.id, self.owners.object(address));
        if memo.owner != owner {
            self.find_row(memo, operand, owner);
        }
        let first = address >> self.line_bits;
        let last = address.wrapping_add(u64::from(operand.size) - 1) >> self.line_bits;
        if first == last && thread.first_level.is_latest(first) {
            self.tally.rows[memo.row as usize][0] += 1;
        } else {
            self.look_further(thread, memo.row, address, last);
        }
    }

    #[inline(never)]
    fn find_row(&mut self, memo: &mut Memo, operand: &Operand, (thread, object): (u32, u32)) {
        let Operand { reads, writes, .. } = *operand;
        memo.row = self.tally.row(Key { thread, object, place: memo.place, reads, writes });
        memo.owner = (thread, object);
    }

    /// An access that spans lines counts once, at the deepest level that any of them came from.
    #[inline(never)]
    fn look_further(&mut self, thread: &mut Thread, row: u32, address: u64, last_line: u64) {
        let mut depth = 0;
        for line in address >> self.line_bits..last_line + 1 {
            if !thread.first_level.touch(line) {
                let deeper = thread.middle_levels.iter_mut().chain(&mut self.last_level);
                let missed = deeper.map(|level| level.touch(line)).take_while(|hit| !hit).count();
                depth = depth.max(1 + missed);
            }
        }
        self.tally.rows[row as usize][depth] += 1;
        if depth > 0 {
            self.tally.add_miss(row, address, depth);
        }
    }

    #[inline(always)]
    fn perform(&mut self, thread: &mut Thread, memo: &mut Memo, deed: &Deed, record: &[Word]) {
        let value = |it: Value| read(record, it.word).wrapping_add_signed(it.moved.into());
        match *deed {
            Deed::Call { stack } => thread.calls.call(value(stack), memo.place),
            Deed::Return { stack, result } => {
                if let Some(change) = thread.calls.leave(value(stack), value(result)) {
                    self.owners.apply(change, thread.calls.callers());
                }
            }
            Deed::Enter { allocator, stack, arguments } => {
                thread.calls.enter(allocator, value(stack), arguments.map(value));
            }
            Deed::Store { operand, value: stored } => {
                thread.calls.store(address(record, &operand), value(stored));
            }
            Deed::Access(operand) => self.once(thread, memo, &operand, address(record, &operand)),
            Deed::OddAccess { operand, is_local, is_narrow } => {
                let sum = address(record, &operand) & u64::MAX >> (32 * u32::from(is_narrow));
                let segment = u64::from(is_local) * thread.fs_base;
                self.once(thread, memo, &operand, sum.wrapping_add(segment));
            }
            Deed::Sweep { operand, end, .. } => {
                self.sweep(thread, memo, &operand, address(record, &operand), read(record, end));
            }
            Deed::Gather => self.gathers += 1,
        }
    }

    /// Keeps rare callers from each having a copy of [`Self::access`].
    #[inline(never)]
    fn once(&mut self, thread: &mut Thread, memo: &mut Memo, operand: &Operand, address: u64) {
        self.access(thread, memo, operand, address);
    }

    /// Only the first element in each line is simulated, as the rest are sure to hit.
    #[inline(never)]
    fn sweep(&mut self, thread: &mut Thread, memo: &mut Memo, it: &Operand, from: u64, to: u64) {
        let (size, line) = (u64::from(it.size), 1 << self.line_bits);
        let (mut left, mut address) = (from.abs_diff(to) % LONGEST_SWEEP / size, from);
        while left > 0 {
            let room = if to > from { line - address % line } else { address % line + size };
            let count = (room / size).clamp(1, left);
            self.once(thread, memo, it, address);
            self.tally.rows[memo.row as usize][0] += count - 1;
            let step = (count * size) as i64;
            address = address.wrapping_add_signed(if to > from { step } else { -step });
            left -= count;
        }
    }
}
