//! Writes a timeline as a Perfetto trace.
//!
//! Each thread is a sequence of its own, with its track as the default, its names interned and its
//! times as increments. The packets are then deflated, in batches.

mod proto;

use std::io::{self, Write};

use coreglass_model::timeline::{TimelineSink, Track};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use foldhash::{HashMap, HashSet};
use proto::Packet;

/// Perfetto wants a compressed packet to stay below 512 KB.
const BATCH_SIZE: usize = 480_000;
/// Keeps the ids of process tracks apart from those of threads.
const PROCESS_TRACKS: u64 = 1 << 32;

/// A Perfetto trace being written.
pub struct Writer<W> {
    out: W,
    batch: Vec<u8>,
    sequences: Vec<Sequence>,
    sequence_of_track: HashMap<u32, usize>,
    processes: HashSet<u32>,
    slices: u64,
    /// The arrows that the next slice starts, and those that it ends.
    arrows: [Vec<u64>; 2],
}

#[derive(Default)]
struct Sequence {
    names: HashMap<String, u64>,
    time_ns: u64,
}

impl<W: Write> Writer<W> {
    /// Starts an empty trace.
    pub fn new(out: W) -> Self {
        Self {
            out,
            batch: Vec::new(),
            sequences: Vec::new(),
            sequence_of_track: HashMap::default(),
            processes: HashSet::default(),
            slices: 0,
            arrows: Default::default(),
        }
    }

    /// Writes what is left, and gives the number of slices.
    pub fn finish(mut self) -> io::Result<u64> {
        self.write_batch()?;
        Ok(self.slices)
    }

    fn push(&mut self, sequence: usize, packet: Packet) -> io::Result<()> {
        append(&Packet { sequence: sequence as u32 + 1, ..packet }, &mut self.batch);
        if self.batch.len() >= BATCH_SIZE { self.write_batch() } else { Ok(()) }
    }

    fn write_batch(&mut self) -> io::Result<()> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&self.batch)?;
        self.batch.clear();
        let mut bytes = Vec::new();
        append(&Packet { compressed_packets: encoder.finish()?, ..Packet::default() }, &mut bytes);
        self.out.write_all(&bytes)
    }

    fn start_sequence(&mut self, sequence: usize) -> io::Result<()> {
        let clock = |id, incremental| proto::Clock { id, timestamp: Some(0), incremental };
        let clocks = vec![clock(proto::BOOT_CLOCK, false), clock(proto::SEQUENCE_CLOCK, true)];
        let track_event = proto::TrackEvent { track: sequence as u64 + 1, ..Default::default() };
        let packet = Packet {
            sequence_flags: proto::STATE_CLEARED,
            clock_snapshot: Some(proto::ClockSnapshot { clocks }),
            defaults: Some(proto::Defaults {
                track_event: Some(track_event),
                clock: proto::SEQUENCE_CLOCK,
            }),
            ..Packet::default()
        };
        self.push(sequence, packet)
    }

    /// Gives the track's sequence.
    fn add_track(&mut self, id: u32) -> io::Result<usize> {
        let sequence = self.sequences.len();
        self.sequence_of_track.insert(id, sequence);
        self.sequences.push(Sequence::default());
        self.start_sequence(sequence).map(|()| sequence)
    }

    fn describe_child(
        &mut self,
        sequence: usize,
        track: Track,
        counter: Option<()>,
    ) -> io::Result<()> {
        let parent = track.parent.and_then(|id| self.sequence_of_track.get(&id));
        let (uuid, parent) = (sequence as u64 + 1, parent.map_or(0, |&parent| parent as u64 + 1));
        let track = proto::TrackDescriptor {
            uuid,
            parent,
            name: track.thread_name.into(),
            counter,
            ..Default::default()
        };
        self.push(sequence, Packet { track: Some(track), ..Packet::default() })
    }

    fn event(
        &mut self,
        track: u32,
        time_ns: u64,
        mut event: proto::TrackEvent,
        name: Option<&str>,
    ) -> io::Result<()> {
        let index = *self.sequence_of_track.get(&track).ok_or(io::ErrorKind::InvalidInput)?;
        let sequence = &mut self.sequences[index];
        let step_ns = time_ns.saturating_sub(sequence.time_ns);
        sequence.time_ns += step_ns;
        let mut interned = None;
        if let Some(name) = name {
            event.name_id = sequence.names.get(name).copied().unwrap_or_else(|| {
                let id = sequence.names.len() as u64 + 1;
                sequence.names.insert(name.to_owned(), id);
                interned = Some(proto::Interned {
                    event_name: Some(proto::EventName { id, name: name.to_owned() }),
                });
                id
            });
            self.slices += 1;
        }
        let packet = Packet {
            timestamp: Some(step_ns),
            track_event: Some(event),
            interned,
            sequence_flags: proto::NEEDS_STATE,
            ..Packet::default()
        };
        self.push(index, packet)
    }
}

impl<W: Write> TimelineSink for Writer<W> {
    fn track(&mut self, track: Track) -> io::Result<()> {
        let sequence = self.add_track(track.id)?;
        if track.parent.is_some_and(|id| self.sequence_of_track.contains_key(&id)) {
            return self.describe_child(sequence, track, None);
        }
        let (pid, tid) = (Some(track.pid as i32), Some(track.tid as i32));
        let thread = proto::ThreadDescriptor { pid, tid, name: track.thread_name.into() };
        let thread = proto::TrackDescriptor {
            uuid: sequence as u64 + 1,
            thread: Some(thread),
            ..Default::default()
        };
        let process = self.processes.insert(track.pid).then(|| proto::TrackDescriptor {
            uuid: PROCESS_TRACKS + u64::from(track.pid),
            process: Some(proto::ProcessDescriptor { pid, name: track.process_name.into() }),
            ..Default::default()
        });
        (process.into_iter().chain([thread])).try_for_each(|track| {
            self.push(sequence, Packet { track: Some(track), ..Packet::default() })
        })
    }

    fn begin(&mut self, track: u32, time_ns: u64, name: &str) -> io::Result<()> {
        let [flows, ending_flows] = std::mem::take(&mut self.arrows);
        let event = proto::TrackEvent {
            kind: proto::SLICE_BEGIN,
            flows,
            ending_flows,
            ..Default::default()
        };
        self.event(track, time_ns, event, Some(name))
    }

    fn end(&mut self, track: u32, time_ns: u64) -> io::Result<()> {
        self.event(
            track,
            time_ns,
            proto::TrackEvent { kind: proto::SLICE_END, ..Default::default() },
            None,
        )
    }

    fn arrow(&mut self, id: u64, ends: bool) {
        self.arrows[usize::from(ends)].push(id);
    }

    fn counter(&mut self, track: Track) -> io::Result<()> {
        let sequence = self.add_track(track.id)?;
        self.describe_child(sequence, track, Some(()))
    }

    fn value(&mut self, track: u32, time_ns: u64, value: u64) -> io::Result<()> {
        let event = proto::TrackEvent {
            kind: proto::COUNTER,
            value: Some(value as i64),
            ..Default::default()
        };
        self.event(track, time_ns, event, None)
    }
}

/// A trace is its packets, each as field 1.
fn append(packet: &Packet, out: &mut Vec<u8>) {
    prost::encoding::message::encode(1, packet, out);
}
