//! One CPU's ring for samples of time, which the capture thread and that CPU's reader both empty.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use coreglass_linux::memory;
use coreglass_linux::perf::Ring;
use coreglass_linux::system::monotonic_ns;
use coreglass_perf::convert::Interpreters;
use coreglass_perf::record::{Body, Reading, Record};
use coreglass_perf::{Decoded, Decoder};
use coreglass_runtimes::Readers;

/// More than the bytes that an evaluator has on the stack.
const EVALUATOR_FRAME: usize = 2 << 10;

#[derive(Clone)]
pub struct SampleRing(Arc<Mutex<State>>);

struct State {
    ring: Ring,
    decoder: Decoder,
    /// Those that have left the ring, and that the capture thread has yet to take.
    records: Vec<Record>,
    /// How full the ring has ever been found.
    fullest: f64,
    readers: Readers,
}

impl SampleRing {
    pub fn new(ring: Ring, decoder: Decoder) -> Self {
        let (records, fullest, readers) = Default::default();
        Self(Arc::new(Mutex::new(State { ring, decoder, records, fullest, readers })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the newest sample the calls of its interpreter. Its thread is taken to stand still, which
    /// [`Pauses`](super::pauses::Pauses) checks later.
    pub fn read_calls(&self, interpreters: &Interpreters) {
        self.state().empty(Some(interpreters));
    }

    /// The records so far, and whether the ring had no room for another. A sample that is taken before
    /// its reader comes to it is read here.
    pub fn take(&self, interpreters: Option<&Interpreters>) -> (Vec<Record>, bool) {
        let mut state = self.state();
        let was_full = state.empty(interpreters);
        (std::mem::take(&mut state.records), was_full)
    }

    pub fn fullest(&self) -> f64 {
        self.state().fullest
    }
}

impl State {
    fn empty(&mut self, interpreters: Option<&Interpreters>) -> bool {
        let Self { ring, decoder, records, fullest, readers } = self;
        let (known, mut last_size) = (records.len(), 0);
        let waiting = ring.drain(|bytes| {
            last_size = bytes.len();
            if let Decoded::Record(record) = decoder.decode(bytes) {
                records.push(record);
            }
        });
        *fullest = fullest.max(waiting as f64 / ring.size() as f64);
        // A thread has run on since any but its newest sample.
        let mut seen = Vec::new();
        for &mut Record { pid, tid, ref mut body, .. } in records[known..].iter_mut().rev() {
            if let Body::Sample(sample) = body
                && let Some(runtime) = interpreters.and_then(|all| all.get(pid))
                && !seen.contains(&tid)
                && let Some(snapshot) = &sample.snapshot
                && let Some(top) = snapshot.registers.stack_pointer()
            {
                let began_ns = monotonic_ns();
                let calls = readers.calls(runtime, pid, tid, top);
                // What lies outside the innermost evaluator's frame does not matter.
                let anchor = calls.iter().flatten().next().map_or(Some(top), |first| first.anchor);
                let depth = anchor.map_or(usize::MAX, |anchor| anchor.saturating_sub(top) as usize);
                let length = snapshot.stack.len().min(depth.saturating_add(EVALUATOR_FRAME));
                let changed = changed(&snapshot.stack[..length], tid, top);
                sample.reading =
                    Some(Box::new(Reading { calls, during_ns: began_ns..monotonic_ns(), changed }));
                seen.push(tid);
            }
        }
        waiting + last_size >= ring.size()
    }
}

/// The addresses of the words in which a stack differs from its copy.
fn changed(then: &[u8], tid: u32, top: u64) -> Vec<u64> {
    let now = memory::read(tid, top, then.len());
    if now == then {
        return Vec::new();
    }
    let (now, then) = (now.as_chunks::<8>().0, then.as_chunks::<8>().0);
    let differs = |&index: &usize| now.get(index) != then.get(index);
    (0..then.len()).filter(differs).map(|index| top + 8 * index as u64).collect()
}
