//! Turns the contents of chunks into events, on the recording's clock.

use std::ops::Range;

use coreglass_model::bytes::Cursor;
use coreglass_model::crossing::{Position, Step, StepWriter};
use coreglass_model::event::{Event, Loss, LossCause};
use foldhash::HashMap;

use super::notes::{Note, Notes, thread_of};

const NOTES: u32 = 0;

pub struct Decoder {
    /// Steps outside it are left out, and its start is time zero.
    pub window_ns: Range<u64>,
    pub latest_ns: u64,
    notes: Notes,
    streams: HashMap<u32, Stream>,
    dropped: u64,
    events: Vec<Event>,
}

struct Stream {
    writer: StepWriter,
    /// Calls that were begun before the window, and have not ended.
    early_depth: u64,
}

impl Default for Decoder {
    fn default() -> Self {
        let (notes, streams, events) = Default::default();
        Self { window_ns: 0..u64::MAX, latest_ns: 0, notes, streams, dropped: 0, events }
    }
}

impl Decoder {
    /// Takes more of a chunk. A stream's chunks must come in order.
    pub fn read(&mut self, stream: u32, position: &mut Position, bytes: &[u8]) {
        match stream {
            _ if bytes.is_empty() => {}
            NOTES => self.read_notes(Cursor(bytes)),
            _ => self.read_steps(stream, position, Cursor(bytes)),
        }
    }

    fn read_notes(&mut self, mut bytes: Cursor) {
        while !bytes.0.is_empty() {
            let Some(note) = Note::read(&mut bytes) else {
                return self.lose(1, LossCause::Malformed);
            };
            if note.time_ns < self.window_ns.end {
                self.latest_ns =
                    self.latest_ns.max(note.time_ns.saturating_sub(self.window_ns.start));
                self.notes.take(note, self.window_ns.start, &mut self.events);
            }
        }
    }

    fn read_steps(&mut self, stream: u32, position: &mut Position, mut bytes: Cursor) {
        let new = || Stream { writer: StepWriter::new(thread_of(stream)), early_depth: 0 };
        let Stream { writer, early_depth } = self.streams.entry(stream).or_insert_with(new);
        while let Some((time_ns, step)) = position.read(&mut bytes) {
            let Some(since_ns) = time_ns.checked_sub(self.window_ns.start) else {
                match step {
                    Step::Enter { .. } => *early_depth += 1,
                    Step::Return(_) => *early_depth = early_depth.saturating_sub(1),
                    Step::Cpu(_) => writer.push(0, step),
                    _ => {}
                }
                continue;
            };
            if time_ns >= self.window_ns.end {
                break;
            }
            if std::mem::take(early_depth) > 0 {
                writer.push(0, Step::Break);
            }
            self.latest_ns = self.latest_ns.max(since_ns);
            writer.push(
                since_ns,
                match step {
                    Step::Woken { waker, ago_ns } => {
                        Step::Woken { waker: thread_of(waker), ago_ns }
                    }
                    step => step,
                },
            );
        }
        self.events.extend(writer.take().map(Event::from));
    }

    /// Takes the hook's running count.
    pub fn count_dropped(&mut self, dropped: u64) {
        if dropped > self.dropped {
            self.lose(dropped - self.dropped, LossCause::EnclaveLog);
            self.dropped = dropped;
        }
    }

    fn lose(&mut self, count: u64, cause: LossCause) {
        self.events.push(Loss { time_ns: self.latest_ns, count, cause: cause.into() }.into());
    }

    pub fn has_end(&self) -> bool {
        self.notes.has_end
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}
