//! What a thread does at enclaves' boundaries, packed to a few bytes a step.
//!
//! A step is two varints: its value with its kind in the low four bits, and the nanoseconds since
//! the step before. A stretch starts from time 0 with no enclave selected. The hook writes the same.

use foldhash::HashMap;
use prost::encoding::encode_varint;

use crate::bytes::Cursor;
use crate::event::{CallKind, Crossings};

/// Threads that cross boundaries get ids from here, apart from those that they have when sampled.
pub const FIRST_THREAD: u32 = 1 << 30;

const KIND_BITS: u32 = 4;
const RETURN: u64 = 0;
const ECALL: u64 = 1;
const OCALL: u64 = 2;
const SWITCHLESS_ECALL: u64 = 3;
const SELECT: u64 = 4;
const CPU: u64 = 5;
const BREAK: u64 = 6;
const EXIT: u64 = 7;
const EXITS: u64 = 8;
const PAGE_IN: u64 = 9;
const PAGE_INS: u64 = 10;
const WAIT: u64 = 11;
const WAKE: u64 = 12;
const WOKEN: u64 = 13;

/// An ecall or an ocall of one enclave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Call {
    /// The [`Enclave`](crate::event::Enclave).
    pub enclave: u32,
    /// The direction.
    pub kind: CallKind,
    /// Its place in the table of that kind.
    pub index: u32,
}

/// One thing that happened to a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It began a call.
    Enter {
        /// Which.
        call: Call,
        /// It asked for a worker to make an ecall.
        is_switchless: bool,
    },
    /// Its innermost call ended, with this status of the SDK's.
    Return(u32),
    /// It is on this CPU.
    Cpu(u32),
    /// Steps are missing, so nothing is known of the calls that are open.
    Break,
    /// An asynchronous exit (AEX).
    Exit,
    /// So many of them, whose times are unknown.
    Exits(u64),
    /// It loaded this page, counted from the enclave's start, into the EPC.
    PageIn(u64),
    /// It loaded so many pages that are unknown.
    PageIns(u64),
    /// It began to sleep for a lock.
    Wait,
    /// It woke another.
    Wake,
    /// It runs again.
    Woken {
        /// The thread that woke it.
        waker: u32,
        /// How long ago that thread's [`Step::Wake`] was.
        ago_ns: u64,
    },
}

/// What earlier steps of a stretch mean for later ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    time_ns: u64,
    enclave: u32,
}

impl Position {
    /// The next step with its time. One that cannot be read is a break, and the last.
    #[inline]
    pub fn read(&mut self, bytes: &mut Cursor) -> Option<(u64, Step)> {
        while !bytes.0.is_empty() {
            match self.try_read(bytes) {
                Some(Some(step)) => return Some((self.time_ns, step)),
                Some(None) => {}
                None => {
                    bytes.0 = &[];
                    return Some((self.time_ns, Step::Break));
                }
            }
        }
        None
    }

    #[inline]
    fn try_read(&mut self, bytes: &mut Cursor) -> Option<Option<Step>> {
        let word = bytes.varint()?;
        // Times stay small enough to be added to one another.
        self.time_ns = self.time_ns.checked_add(bytes.varint()?).filter(|&ns| ns < 1 << 62)?;
        let (value, enclave) = (word >> KIND_BITS, self.enclave);
        let enter = |kind, is_switchless| Step::Enter {
            call: Call { enclave, kind, index: value as u32 },
            is_switchless,
        };
        Some(Some(match word & ((1 << KIND_BITS) - 1) {
            RETURN => Step::Return(value as u32),
            ECALL => enter(CallKind::Ecall, false),
            OCALL => enter(CallKind::Ocall, false),
            SWITCHLESS_ECALL => enter(CallKind::Ecall, true),
            SELECT => {
                self.enclave = value as u32;
                return Some(None);
            }
            CPU => Step::Cpu(value as u32),
            BREAK => Step::Break,
            EXIT => Step::Exit,
            EXITS => Step::Exits(value.min(u32::MAX.into())),
            PAGE_IN => Step::PageIn(value),
            PAGE_INS => Step::PageIns(value.min(u32::MAX.into())),
            WAIT => Step::Wait,
            WAKE => Step::Wake,
            WOKEN => Step::Woken { waker: value as u32, ago_ns: bytes.varint()? },
            _ => return None,
        }))
    }
}

/// Packs one thread's steps.
#[derive(Debug)]
pub struct StepWriter {
    thread: u32,
    serial: u64,
    position: Position,
    bytes: Vec<u8>,
}

impl StepWriter {
    /// Starts a thread's steps.
    pub fn new(thread: u32) -> Self {
        Self { thread, serial: 0, position: Position::default(), bytes: Vec::new() }
    }

    /// A time before the last counts as the last.
    #[inline]
    pub fn push(&mut self, time_ns: u64, step: Step) {
        let (kind, value) = match step {
            Step::Enter { call, is_switchless } => {
                if std::mem::replace(&mut self.position.enclave, call.enclave) != call.enclave {
                    self.put(SELECT, call.enclave.into(), 0);
                }
                let ecall = if is_switchless { SWITCHLESS_ECALL } else { ECALL };
                (if call.kind == CallKind::Ecall { ecall } else { OCALL }, call.index.into())
            }
            Step::Return(status) => (RETURN, status.into()),
            Step::Cpu(cpu) => (CPU, cpu.into()),
            Step::Break => (BREAK, 0),
            Step::Exit => (EXIT, 0),
            Step::Exits(count) => (EXITS, count),
            Step::PageIn(page) => (PAGE_IN, page),
            Step::PageIns(count) => (PAGE_INS, count),
            Step::Wait => (WAIT, 0),
            Step::Wake => (WAKE, 0),
            Step::Woken { waker, .. } => (WOKEN, waker.into()),
        };
        self.put(kind, value, time_ns);
        if let Step::Woken { ago_ns, .. } = step {
            encode_varint(ago_ns, &mut self.bytes);
        }
    }

    #[inline]
    fn put(&mut self, kind: u64, value: u64, time_ns: u64) {
        let delta_ns = time_ns.saturating_sub(self.position.time_ns);
        self.position.time_ns += delta_ns;
        encode_varint(value << KIND_BITS | kind, &mut self.bytes);
        encode_varint(delta_ns, &mut self.bytes);
    }

    /// Whether it holds as much as one event should.
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= 32 << 10
    }

    /// The steps since the last call, if there are any.
    pub fn take(&mut self) -> Option<Crossings> {
        (!self.bytes.is_empty()).then(|| {
            (self.serial, self.position) = (self.serial + 1, Position::default());
            let steps = std::mem::take(&mut self.bytes);
            Crossings { thread: self.thread, serial: self.serial - 1, steps }
        })
    }
}

/// Unpacks all threads' steps.
#[derive(Debug, Default)]
pub struct StepReader {
    /// Each thread's next serial number, and its latest time.
    threads: HashMap<u32, (u64, u64)>,
}

impl StepReader {
    /// The event's steps, after a break if an earlier one is missing. Time never goes back.
    pub fn steps<'a>(&'a mut self, event: &'a Crossings) -> impl Iterator<Item = (u64, Step)> {
        let (serial, latest_ns) = self.threads.entry(event.thread).or_default();
        let mut has_gap = std::mem::replace(serial, event.serial.wrapping_add(1)) != event.serial;
        let (mut position, mut bytes) = (Position::default(), Cursor(&event.steps));
        std::iter::from_fn(move || {
            let (time_ns, step) = if std::mem::take(&mut has_gap) {
                (0, Step::Break)
            } else {
                position.read(&mut bytes)?
            };
            *latest_ns = time_ns.max(*latest_ns);
            Some((*latest_ns, step))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_step() -> impl Strategy<Value = Step> {
        (0..9, any::<u32>(), 0..3u32).prop_map(|(kind, value, enclave)| {
            let call = |kind| Call { enclave, kind, index: value };
            match kind {
                0 => Step::Enter { call: call(CallKind::Ecall), is_switchless: value % 2 == 0 },
                1 => Step::Enter { call: call(CallKind::Ocall), is_switchless: false },
                2 => Step::Return(value),
                3 => Step::Cpu(value),
                4 => Step::Exits(value.into()),
                5 => Step::PageIn(value.into()),
                6 => Step::PageIns(value.into()),
                7 => Step::Woken { waker: value, ago_ns: enclave.into() },
                _ => [Step::Exit, Step::Wait, Step::Wake][enclave as usize],
            }
        })
    }

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(128))]

        #[test]
        fn steps_read_back_and_a_lost_stretch_is_a_break(
            stretches in prop::collection::vec(prop::collection::vec((0..1u64 << 40, any_step()), 1..20), 3)
        ) {
            let (mut writer, mut now_ns, mut stretches) = (StepWriter::new(7), 0, stretches);
            let mut events = Vec::new();
            for stretch in &mut stretches {
                for (time_ns, step) in stretch {
                    now_ns += *time_ns;
                    *time_ns = now_ns;
                    writer.push(now_ns, *step);
                }
                events.extend(writer.take());
            }
            let mut reader = StepReader::default();
            prop_assert_eq!(&Vec::from_iter(reader.steps(&events[0])), &stretches[0]);
            let last = Vec::from_iter(reader.steps(&events[2]));
            prop_assert_eq!((last[0].1, &last[1..]), (Step::Break, &stretches[2][..]));
        }
    }
}
