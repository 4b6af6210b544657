//! The thread that unwinds samples and writes their events, so that capture never waits for it.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use coreglass_linux::procfs::Procfs;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::Finish;
use coreglass_model::units::MILLISECOND;
use coreglass_perf::convert::{Converter, IN_BURST, Interpreters, MemoryOptions, Timing};
use coreglass_perf::record::{Body, Record};
use coreglass_recorder::{Error, Recording, Run, Source};
use foldhash::HashMap;

use crate::asking::Asking;
use crate::enclaves::Follower;
use crate::looking::Looking;
use crate::stack_size::{self, Needs};

/// How often captured records are handed over, and blocked threads looked at.
pub const BATCH_INTERVAL_NS: u64 = 20 * MILLISECOND;

/// The time until the next batch, which is [`BATCH_INTERVAL_NS`] on average. Sleepers are looked at once
/// a batch, and a steady beat would always miss the same part of a loop. The clock's last digits are noise.
pub fn batch_gap_ns(now_ns: u64) -> u64 {
    BATCH_INTERVAL_NS * (1500 + now_ns % 1000) / 2000
}
/// With this much queued only every second sample is kept, and half as many for each further step.
const BEHIND_BYTES: usize = 32 << 20;
const STEP_BYTES: usize = 8 << 20;
/// With this much queued, capture should pause and let the kernel count what it drops.
const FULL_BYTES: usize = 96 << 20;

enum Message {
    Batch { records: Vec<Record>, bytes: usize, complete_ns: u64 },
    Finish(Finish),
}

/// What the unwinding thread tells capture.
#[derive(Default)]
struct Gauges {
    queued_bytes: AtomicUsize,
    wants_bursts: AtomicBool,
}

/// Capture's end.
pub struct Pipeline {
    messages: Sender<Message>,
    needs: Receiver<Needs>,
    gauges: Arc<Gauges>,
    recording: Recording,
    /// The unwinding thread finds them.
    pub interpreters: Interpreters,
    /// By source, how many samples have been left out since the last that was kept, and their weight.
    left_out: RefCell<HashMap<u32, (u64, u64)>>,
    /// How many samples with stacks have been kept, and how many left out.
    counts: Cell<[u64; 2]>,
}

/// The thread's end, with all that it follows besides samples.
pub struct Outlet {
    inbox: Receiver<Message>,
    needs: Sender<Needs>,
    gauges: Arc<Gauges>,
    interpreters: Interpreters,
    pub memory: Option<MemoryOptions>,
    pub heap: Option<coreglass_heap::Log>,
    pub places_objects: bool,
    pub timing: Option<Timing>,
    pub enclaves: Option<Follower>,
    pub asking: Option<Asking>,
}

impl Pipeline {
    pub fn new(recording: Recording) -> (Self, Outlet) {
        let ((messages, inbox), (needs_out, needs)) = (mpsc::channel(), mpsc::channel());
        let (gauges, (memory, timing, enclaves, asking)) =
            (Arc::<Gauges>::default(), Default::default());
        let (interpreters, left_out, counts) = <(Interpreters, _, _)>::default();
        let (shared, found) = (gauges.clone(), interpreters.clone());
        let outlet = Outlet {
            inbox,
            needs: needs_out,
            gauges: shared,
            interpreters: found,
            memory,
            heap: None,
            places_objects: false,
            timing,
            enclaves,
            asking,
        };
        (Self { messages, needs, gauges, recording, interpreters, left_out, counts }, outlet)
    }

    /// Leaves out samples while the thread is behind. Their weight goes to the next one that is kept.
    fn thin(&self, records: &mut Vec<Record>) {
        let excess = self.gauges.queued_bytes.load(Ordering::Relaxed).checked_sub(BEHIND_BYTES);
        let stride = excess.map_or(1, |bytes| 2 << (bytes / STEP_BYTES).min(8));
        let (mut left_out, [mut kept, mut dropped]) =
            (self.left_out.borrow_mut(), self.counts.get());
        for Record { body, .. } in records {
            if let Body::Sample(sample) = body
                && sample.snapshot.is_some()
                && sample.source & IN_BURST == 0
            {
                let (count, weight) = left_out.entry(sample.source).or_default();
                (*count, *weight) = (*count + 1, *weight + sample.weight);
                if *count < stride {
                    *body = Body::Thinned { count: 1 };
                } else {
                    (sample.weight, *count, kept) = (std::mem::take(weight), 0, kept + 1);
                }
            }
            if let Body::Thinned { count } = body {
                dropped += *count;
            }
        }
        self.counts.set([kept, dropped]);
    }

    /// Hands over records in time order. None older than `complete_ns` may follow.
    pub fn send(&self, mut records: Vec<Record>, complete_ns: u64) {
        let start_ns = self.recording.start_ns();
        records
            .retain(|record| record.time_ns >= start_ns || !matches!(record.body, Body::Sample(_)));
        self.thin(&mut records);
        let bytes = records.iter().map(Record::footprint).sum();
        self.gauges.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        // It fails only if the thread has stopped, which the recording's error explains.
        let _ = self.messages.send(Message::Batch { records, bytes, complete_ns });
    }

    /// A child has its parent's interpreter, and may run long before the unwinding thread hears of it.
    pub fn inherit_interpreter(&self, pid: u32, parent_pid: u32) {
        if let Some(runtime) = self.interpreters.get(parent_pid).filter(|_| pid != parent_pid) {
            self.interpreters.set(pid, Some(runtime));
        }
    }

    pub fn is_full(&self) -> bool {
        self.gauges.queued_bytes.load(Ordering::Relaxed) > FULL_BYTES
    }

    /// Whether threads are dying too young for the ordinary timer.
    pub fn wants_bursts(&self) -> bool {
        self.gauges.wants_bursts.load(Ordering::Relaxed)
    }

    /// What recent stacks needed of their copies.
    pub fn stack_needs(&self) -> impl Iterator<Item = Needs> {
        self.needs.try_iter()
    }
}

/// The thread as a source. It must come after those that send it records or add to the last event.
pub struct Unwinder<'a> {
    pipeline: &'a Pipeline,
    outlet: Option<Outlet>,
    thread: Option<JoinHandle<Option<Finish>>>,
}

impl<'a> Unwinder<'a> {
    pub fn new(pipeline: &'a Pipeline, outlet: Outlet) -> Self {
        Self { pipeline, outlet: Some(outlet), thread: None }
    }
}

impl Source for Unwinder<'_> {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        let (outlet, recording, procfs) =
            (self.outlet.take(), run.recording.clone(), run.procfs.clone());
        let builder = std::thread::Builder::new().name("unwinder".into());
        let thread = builder.spawn(move || outlet?.convert(&recording, procfs));
        self.thread = Some(thread.map_err(Error::while_trying("start a thread"))?);
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    fn finish(self: Box<Self>, run: &mut Run, finish: &mut Finish) {
        if let [kept, left_out @ (1..)] = self.pipeline.counts.get() {
            run.recording.write(Caveat::Thinned { share: kept as f64 / (kept + left_out) as f64 });
        }
        let _ = self.pipeline.messages.send(Message::Finish(finish.clone()));
        match self.thread.and_then(|thread| thread.join().ok().flatten()) {
            Some(checked) => *finish = checked,
            None => run.recording.fail(io::Error::other("unwinding failed unexpectedly")),
        }
    }
}

impl Outlet {
    fn convert(mut self, recording: &Recording, procfs: Procfs) -> Option<Finish> {
        let mut looking = Looking::new(procfs.clone());
        let mut converter = Converter::live(recording, procfs);
        converter.announce_interpreters(self.interpreters);
        self.timing.into_iter().for_each(|timing| converter.weigh_brief_threads(timing));
        self.memory.into_iter().for_each(|options| converter.follow_memory(options));
        self.heap.into_iter().for_each(|log| converter.follow_heap(log));
        if self.places_objects {
            converter.place_objects();
        }
        self.enclaves.iter_mut().for_each(|enclaves| enclaves.start_at(recording.start_ns()));
        loop {
            match looking.while_awaiting(&self.inbox, &mut converter)? {
                Message::Batch { mut records, bytes, complete_ns } => {
                    if let Some(enclaves) = &mut self.enclaves {
                        recording.write_all(enclaves.read(&mut records, complete_ns));
                    }
                    self.asking.iter_mut().for_each(|asking| asking.see(&mut records));
                    converter.read_allocations(complete_ns);
                    records.into_iter().for_each(|record| converter.convert(record));
                    self.gauges.queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
                    self.gauges.wants_bursts.store(converter.wants_bursts(), Ordering::Relaxed);
                    let _ = self.needs.send(stack_size::tally(&converter.take_stack_needs()));
                    looking.after_batch(&mut converter, complete_ns);
                    converter.write_events(complete_ns);
                    recording.reach(converter.elapsed_ns());
                }
                Message::Finish(finish) => {
                    let end_ns = recording.start_ns() + finish.time_ns;
                    let finish = crate::usage::checked(finish, converter.cpu_times(end_ns));
                    self.enclaves
                        .into_iter()
                        .for_each(|enclaves| recording.write_all(enclaves.finish(end_ns)));
                    converter.finish(end_ns);
                    return Some(finish);
                }
            }
        }
    }
}
