//! Replays the records of one address space.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use coreglass_memory::caches::Geometry;
use coreglass_model::event::Simulated;
use coreglass_symbols::data::DataSpace;
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use super::branches::{Branches, Predictions};
use super::heap::Calls;
use super::owners::Owners;
use super::ports::Ports;
use super::tally::ROWS_PER_EVENT;
use super::transfers::{Outline, Transfers};
use super::{Description, Job};
use crate::registers::Registers;
use crate::runs::Runs;
use crate::translate::{
    Addressing, Comparison, Deed, Header, Operand, Passed, Path, Step, StepKind, Until, Value,
    gather,
};
use crate::{Output, Shared};

/// The words that a record may have.
const WINDOW: usize = 1024;
/// In the word of a [`Comparison`] that a stop has come in the middle of.
const INTERRUPTED: u8 = 2;

/// A record, and whatever follows it.
type Window = [[u8; 8]; WINDOW];

#[inline(always)]
fn read(record: &Window, word: u16) -> u64 {
    u64::from_le_bytes(record[usize::from(word) % WINDOW])
}

#[inline(always)]
fn address(record: &Window, operand: &Operand) -> u64 {
    let index = read(record, operand.index).wrapping_shl(operand.shift.into());
    read(record, operand.base).wrapping_add(index).wrapping_add(operand.offset)
}

fn logged(record: &Window, vectors: u16) -> &[[u8; 8]; gather::WORDS] {
    record[vectors.into()..].first_chunk().expect("a script's words are within a window")
}

/// A deed other than a plain access. It is done after those of its record.
struct Act {
    deed: Deed,
    /// For a call, its last byte, as stacks have it.
    place: Frame,
    /// For an access, its port.
    port: u32,
}

/// How things stand after some of a fragment's steps.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// How often the present thread has left there, by whether it turned.
    times: [u64; 2],
    accesses: u16,
    acts: u16,
    words: u16,
    branches: u8,
}

#[derive(Default)]
struct Fragment {
    /// By the number of steps.
    progress: Box<[Progress]>,
    acts: Box<[Act]>,
    /// Those of its plain accesses come first.
    ports: Range<u32>,
    /// The owners' generation that its ports know.
    generation: u32,
    epoch: u32,
    start: u64,
    steps: Box<[Step]>,
    branches: Branches,
    /// It has one only if the costs of calls are wanted.
    outline: Option<Box<Outline>>,
}

struct Thread {
    fs_base: u64,
    calls: Calls,
    transfers: Transfers,
    runs: Runs,
    predictions: Predictions,
    /// A gather that a stop came into, with the mask that it began with. It goes on with what is left.
    interrupted: Option<(Frame, u16)>,
}

pub struct Simulator {
    shared: Arc<Shared>,
    space: u32,
    ports: Ports,
    fragments: Vec<Fragment>,
    threads: HashMap<u32, Thread>,
    /// The thread that the fragments' times are of, and the headers of those that are not 0.
    counted: (u32, Vec<Header>),
    used_buffers: SyncSender<Vec<u8>>,
}

impl Simulator {
    pub fn new(
        shared: Arc<Shared>,
        geometry: Geometry,
        space: u32,
        used_buffers: SyncSender<Vec<u8>>,
    ) -> io::Result<Self> {
        let owners = Owners::new(shared.clone());
        let ports = Ports::start(geometry, owners, shared.output.clone(), &shared.setup)?;
        let (fragments, threads, counted) = Default::default();
        Ok(Self { shared, space, ports, fragments, threads, counted, used_buffers })
    }

    pub fn inherit(&mut self, data: DataSpace) {
        self.ports.owners().data = data;
    }

    pub fn work_on(&mut self, job: Job) {
        let owners = self.ports.owners();
        match job {
            Job::Describe(description) => self.learn(*description),
            Job::ForgetFragments => {
                self.settle_counts();
                self.fragments.clear();
                self.ports.clear();
            }
            Job::Records { thread, mut bytes } => {
                self.replay(thread, &mut bytes);
                bytes.clear();
                let _ = self.used_buffers.try_send(bytes);
            }
            Job::Unfinished { thread, fragment, passed, is_midway, bytes, registers } => {
                self.finish(thread, (fragment, passed), is_midway, bytes, &registers);
            }
            Job::Resume { thread, stack_pointer, fs_base } => {
                owners.note_stack(thread, stack_pointer);
                let new = || Thread {
                    fs_base,
                    calls: Calls::default(),
                    transfers: Transfers::default(),
                    runs: Runs::new(thread, self.space),
                    predictions: Predictions::default(),
                    interrupted: None,
                };
                self.threads.entry(thread).or_insert_with(new).fs_base = fs_base;
            }
            Job::Map(mappings) => owners.map(mappings),
            Job::Unmap(range) => owners.unmap(range),
            Job::Bequeath(heir) => drop(heir.send(owners.data.clone())),
            Job::End { thread } => {
                self.settle_counts();
                self.ports.end(thread);
                if let Some(mut ended) = self.threads.remove(&thread) {
                    ended.send(thread, &self.shared.output);
                }
            }
            Job::Reach { thread, address } => {
                self.replay(thread, &mut Vec::new());
                let is_wrong = self
                    .threads
                    .get_mut(&thread)
                    .is_some_and(|thread| thread.predictions.reach(address));
                self.ports.done.add_branches([0, 0, is_wrong.into()]);
            }
            Job::Stop { .. }
            | Job::ForgetHistory { .. }
            | Job::History { .. }
            | Job::LastWrite { .. } => {}
            Job::Flush => self.flush(),
            Job::Settle(settling) => self.ports.settle_caches(settling),
        }
    }

    fn learn(
        &mut self,
        Description { id, epoch, steps, places, script, is_predicted }: Description,
    ) {
        let (first, mut acts) = (self.ports.next(), Vec::new());
        let mut progress = vec![Progress { words: 1, ..Progress::default() }];
        let mut branches = 0;
        let outline = || Box::new(Outline::new(&steps, &places, &script.lines, is_predicted));
        let outline = self.ports.has_marks.then(outline);
        for ((line, &place), step) in script.lines.into_iter().zip(&places).zip(&steps) {
            let last_byte = place.address.wrapping_add(u64::from(step.length) - 1);
            for deed in line.deeds {
                match deed {
                    Deed::Access(operand) => drop(self.ports.add(operand, place)),
                    Deed::Begin { .. } => {}
                    Deed::Call { .. } => {
                        acts.push(Act {
                            deed,
                            place: Frame { address: last_byte, ..place },
                            port: 0,
                        });
                    }
                    _ => acts.push(Act { deed, place, port: 0 }),
                }
            }
            let (accesses, acts) = ((self.ports.next() - first) as u16, acts.len() as u16);
            branches += u8::from(matches!(step.kind, StepKind::Branch { .. }));
            progress.push(Progress { times: [0; 2], accesses, acts, words: line.words, branches });
        }
        for act in &mut acts {
            if let Deed::OddAccess { operand, .. }
            | Deed::Sweep { operand, .. }
            | Deed::Gather { operand, .. } = act.deed
            {
                act.port = self.ports.add(operand, act.place);
            }
        }
        self.fragments.resize_with(self.fragments.len().max(id as usize + 1), Fragment::default);
        self.fragments[id as usize] = Fragment {
            progress: progress.into(),
            acts: acts.into(),
            ports: first..self.ports.next(),
            generation: 0,
            epoch,
            start: steps[0].address,
            branches: Branches::new(&steps, places, is_predicted),
            steps: steps.into(),
            outline,
        };
    }

    /// Completes and replays the record of a stopped thread.
    fn finish(
        &mut self,
        thread: u32,
        (id, passed): (u32, Passed),
        is_midway: bool,
        mut bytes: Vec<u8>,
        registers: &Registers,
    ) -> Option<()> {
        bytes.resize(size_of::<Window>(), 0);
        let mut record: Window = *bytes.as_chunks().0.first_chunk()?;
        let fragment = self.fragments.get(id as usize)?;
        let begun = usize::from(passed.steps) + usize::from(is_midway);
        let [.., before, after] = fragment.progress.get(..=begun)? else { return None };
        let last_acts = usize::from(before.acts)..after.acts.into();
        for act in &fragment.acts[last_acts.clone()] {
            if let Deed::Sweep { pointer, end, comparison, .. } = act.deed {
                *record.get_mut(usize::from(end))? = registers[pointer].to_le_bytes();
                if let Some(Comparison { until, word }) = comparison {
                    record.get_mut(usize::from(word))?[0] = if is_midway {
                        INTERRUPTED
                    } else {
                        until.is_met(registers.flags()).into()
                    };
                }
            }
        }
        let Progress { words, accesses, .. } = fragment.progress[usize::from(passed.steps)];
        record[0] = Header { fragment: id, passed, words, accesses }.pack().to_le_bytes();
        self.replay(thread, &mut record.get(..words.into())?.concat());

        record[0] = [0; 8];
        let (fragment, thread) = (&self.fragments[id as usize], self.threads.get_mut(&thread)?);
        for act in fragment.acts[last_acts].iter().filter(|_| is_midway) {
            match act.deed {
                Deed::Sweep { .. } => thread.perform(&mut self.ports, act, &record, fragment.epoch),
                Deed::Gather { lanes, vectors, .. } => {
                    let mask = thread.whole_mask(act.place, lanes.mask(logged(&record, vectors)));
                    thread.interrupted = Some((act.place, mask));
                }
                _ => {}
            }
        }
        Some(())
    }

    /// It stops at a record that makes no sense, as the target may have scribbled on its log.
    fn replay(&mut self, thread: u32, bytes: &mut Vec<u8>) {
        if self.counted.0 != thread {
            self.settle_counts();
            self.counted.0 = thread;
            self.ports.switch_to(thread);
        }
        let Some(thread) = self.threads.get_mut(&thread) else { return };
        let omits_branches = self.shared.setup.omits_branches;
        // So that every record has a whole window, and there is none after the last.
        bytes.resize(bytes.len() + 8 * (WINDOW - 1), 0);
        let (ports, log, mut at) = (&mut self.ports, bytes.as_chunks_mut().0, 0);
        while let Some(record) = log.get_mut(at..).and_then(|rest| rest.first_chunk_mut()) {
            let header = Header::unpack(u64::from_le_bytes(std::mem::take(&mut record[0])));
            let (record, Header { passed, words, accesses, .. }): (&Window, _) = (record, header);
            let Some(fragment) = self.fragments.get_mut(header.fragment as usize) else { break };
            let Some(end) = fragment.progress.get_mut(usize::from(passed.steps)) else { break };
            if end.accesses < accesses || words == 0 {
                break;
            }
            let times = &mut end.times[usize::from(passed.turned)];
            if *times == 0 {
                self.counted.1.push(header);
            }
            (*times, at) = (*times + 1, at + usize::from(words));
            if fragment.generation != ports.owners().generation {
                fragment.generation = ports.owners().generation;
                ports.reset(fragment.ports.clone());
            }
            let (is_whole, way) =
                (usize::from(passed.steps) == fragment.steps.len(), (end.branches, passed.turned));
            let wrong = match omits_branches {
                true => [0; 2],
                false => {
                    thread.predictions.run(&mut fragment.branches, fragment.start, way, is_whole)
                }
            };
            if let Some(outline) = &fragment.outline {
                thread.transfers.run(
                    ports,
                    (outline, passed.steps.into()),
                    |word| read(record, word),
                    wrong,
                );
            }
            let first = fragment.ports.start;
            ports.take(first, accesses, |operand| address(record, operand));
            for act in &fragment.acts[..end.acts.into()] {
                thread.perform(ports, act, record, fragment.epoch);
            }
        }
    }

    /// Moves all that the fragments and their ports have counted to the thread that it is of.
    fn settle_counts(&mut self) {
        let mut thread = self.threads.get_mut(&self.counted.0);
        for Header { fragment: id, passed, .. } in self.counted.1.drain(..) {
            let (fragment, steps) = (&mut self.fragments[id as usize], usize::from(passed.steps));
            self.ports.reset(fragment.ports.clone());
            let times = &mut fragment.progress[steps].times[usize::from(passed.turned)];
            let times = std::mem::take(times);
            if let Some(thread) = &mut thread {
                let path = Path { steps: &fragment.steps[..steps], turned: passed.turned };
                thread.runs.add(path, fragment.epoch, times);
                thread.predictions.settle(&mut fragment.branches);
            }
        }
    }

    fn flush(&mut self) {
        self.settle_counts();
        self.threads.iter_mut().for_each(|(&id, thread)| thread.send(id, &self.shared.output));
        self.ports.flush();
    }
}

impl Thread {
    /// Writes what has been counted of the thread with this id.
    fn send(&mut self, thread: u32, output: &Output) {
        self.runs.send(output);
        for rows in self.predictions.take().chunks(ROWS_PER_EVENT) {
            output.write(Simulated {
                thread,
                time_ns: output.now_ns(),
                mispredicted: rows.into(),
                ..Simulated::default()
            });
        }
    }

    fn whole_mask(&mut self, place: Frame, mask: u16) -> u16 {
        self.interrupted.take_if(|(gather, _)| *gather == place).map_or(mask, |(_, mask)| mask)
    }

    fn linear(&self, sum: u64, Addressing { is_local, is_narrow, .. }: Addressing) -> u64 {
        (sum & u64::MAX >> (32 * u32::from(is_narrow)))
            .wrapping_add(u64::from(is_local) * self.fs_base)
    }

    #[inline(always)]
    fn perform(&mut self, ports: &mut Ports, act: &Act, record: &Window, epoch: u32) {
        let value = |value: Value| read(record, value.word).wrapping_add_signed(value.moved.into());
        match act.deed {
            Deed::Call { stack } => {
                if ports.has_objects() {
                    self.calls.call(value(stack), act.place);
                }
                self.transfers.called = Some(value(stack).wrapping_sub(8));
            }
            Deed::Return { stack, result } => {
                if ports.has_marks {
                    self.transfers.leave(ports, value(stack).wrapping_add(8));
                }
                if ports.has_objects()
                    && let Some(change) = self.calls.leave(value(stack), value(result))
                {
                    ports.owners().apply(change, self.calls.callers());
                }
            }
            Deed::Leap { stack } => self.transfers.leapt = Some(value(stack)),
            Deed::EndHandler => self.transfers.leave_innermost(ports),
            Deed::Enter { allocator, stack, arguments } => {
                self.calls.enter(allocator, value(stack), arguments.map(value));
            }
            Deed::Store { operand, value: stored } => {
                self.calls.store(address(record, &operand), value(stored));
            }
            Deed::OddAccess { operand, addressing } => {
                let address = self.linear(address(record, &operand), addressing);
                ports.take_odd(act.port, address, 0);
            }
            Deed::Sweep { operand, end, rounds_of, comparison, .. } => {
                let rounds = ports.sweep(act.port, address(record, &operand), read(record, end));
                if let Some(address) = rounds_of {
                    let has_run_out = comparison
                        .map(|comparison| read(record, comparison.word) as u8)
                        .filter(|&byte| byte != INTERRUPTED)
                        .map(|byte| Until::has_run_out(rounds, byte != 0));
                    self.runs.add_rounds(
                        address,
                        epoch,
                        rounds + u64::from(has_run_out == Some(true)),
                    );
                    // Valgrind runs it again after each round, unless that has ended a comparison.
                    let further = rounds - u64::from(has_run_out == Some(false));
                    ports.done.add_steps([further, 0, 0, further]);
                }
            }
            Deed::Gather { operand, addressing, lanes, vectors } => {
                let (vectors, base) = (logged(record, vectors), address(record, &operand));
                for index in lanes.indices(vectors, self.whole_mask(act.place, lanes.mask(vectors)))
                {
                    let address =
                        self.linear(base.wrapping_add_signed(index << operand.shift), addressing);
                    ports.take_odd(act.port, address, 0);
                }
            }
            Deed::Access(_)
            | Deed::Begin { .. }
            | Deed::Atomic { .. }
            | Deed::Masked { .. }
            | Deed::SystemCall
            | Deed::Vague { .. } => {}
        }
    }
}
