//! Decodes the kernel's records, whose layout depends on the event that wrote them.

mod occupancy;
mod sample;
mod spe;
mod spe_info;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use coreglass_linux::perf::abi::{Attr, aux, flag, misc, record as kind, sample as field};
use coreglass_model::bytes::Cursor;
use coreglass_model::event::{Arch, LossCause};
use foldhash::HashMap;
pub use occupancy::Occupancy;
pub use spe::Packets as SpePackets;
pub use spe_info::SpeInfo;

use crate::record::{Body, FileIdentity, Map, Record};

const PROT_EXEC: u32 = 4;

/// What a record turned out to be.
#[derive(Clone, Debug, PartialEq)]
pub enum Decoded {
    /// One that matters here. If it could not be parsed, it reports itself as lost.
    Record(Record),
    /// A known kind that says nothing of use.
    Ignored,
    /// A kind newer than this program.
    Unknown,
}

#[derive(Clone)]
struct Layout {
    attr: Attr,
    source: u32,
}

/// Knows each event's layout, and which event each id belongs to.
pub struct Decoder {
    /// Whose registers the samples hold.
    pub arch: Arch,
    layouts: Vec<Layout>,
    layout_of_id: Arc<HashMap<u64, usize>>,
    /// Stands in for the time of records that have none.
    latest_ns: u64,
    shift_ns: u64,
    /// It is kept only where there is a hardware trace.
    occupancy: Option<Occupancy>,
    was_partial: bool,
}

impl Decoder {
    /// Starts with no events.
    pub fn new(arch: Arch) -> Self {
        Self {
            arch,
            layouts: Vec::new(),
            layout_of_id: Arc::default(),
            latest_ns: 0,
            shift_ns: 0,
            occupancy: None,
            was_partial: false,
        }
    }

    /// One for another ring, with the same events.
    pub fn sibling(&self) -> Self {
        Self {
            layouts: self.layouts.clone(),
            layout_of_id: self.layout_of_id.clone(),
            ..Self::new(self.arch)
        }
    }

    /// Readies it for [`Self::decode_spe`], from before the first record.
    pub fn expect_spe(&mut self) {
        self.occupancy.get_or_insert_default();
    }

    /// Readies it for [`Self::take_occupancy`], from before the first record.
    pub fn expect_flow(&mut self) {
        self.occupancy.get_or_insert_default().keeps_all = true;
    }

    /// The same for rings that are overwritten, which need only the latest turns.
    pub fn expect_recent_flow(&mut self) {
        self.occupancy.get_or_insert_default();
    }

    /// Adds this to the times that records bear, with wrapping.
    pub fn shift_times(&mut self, shift_ns: u64) {
        self.shift_ns = shift_ns;
    }

    /// Whether the kernel has said of Intel PT that it could not switch it on.
    pub fn was_suppressed(&self) -> bool {
        self.was_partial
    }

    /// Who ran where, by all records so far.
    pub fn take_occupancy(&mut self) -> Occupancy {
        self.occupancy.take().unwrap_or_default()
    }

    /// Passes on SPE's records as samples. The kernel's records of their time must have been decoded.
    pub fn decode_spe(&self, packets: &SpePackets, visit: impl FnMut(Record)) {
        if let Some(occupancy) = &self.occupancy {
            occupancy.decode(packets, self.latest_ns, visit);
        }
    }

    /// Adds an event whose samples belong to `source`, and gives its index.
    pub fn add_event(&mut self, attr: Attr, source: u32) -> usize {
        self.layouts.push(Layout { attr, source });
        self.layouts.len() - 1
    }

    /// Says that records with `id` come from the event with this index.
    pub fn add_id(&mut self, id: u64, event: usize) {
        Arc::make_mut(&mut self.layout_of_id).insert(id, event);
    }

    /// The index of the event that has `id`.
    pub fn event_of(&self, id: u64) -> Option<usize> {
        self.layout_of_id.get(&id).copied()
    }

    /// Decodes one record, header included.
    pub fn decode(&mut self, bytes: &[u8]) -> Decoded {
        let decoded = self.try_decode(bytes).unwrap_or_else(|| {
            let body = Body::Lost { count: 1, cause: LossCause::Malformed };
            Decoded::Record(Record { time_ns: self.latest_ns, pid: 0, tid: 0, body })
        });
        if let Decoded::Record(record) = &decoded {
            self.latest_ns = record.time_ns;
        }
        decoded
    }

    fn try_decode(&mut self, bytes: &[u8]) -> Option<Decoded> {
        let mut fields = Cursor(bytes);
        let (record_kind, flags, _size) = (fields.u32()?, fields.u16()?, fields.u16()?);
        if !(1..=kind::LAST_KNOWN).contains(&record_kind) {
            return Some(Decoded::Unknown);
        }
        let (event_id, layout) = self.layout(record_kind == kind::SAMPLE, fields.0)?;
        if record_kind == kind::SAMPLE {
            let record = sample::decode(layout, self.arch, event_id, flags, fields)?;
            return Some(Decoded::Record(Record {
                time_ns: record.time_ns.wrapping_add(self.shift_ns),
                ..record
            }));
        }
        let mut record = Record { time_ns: self.latest_ns, pid: 0, tid: 0, body: Body::Exit };
        let cpu = read_trailer(&layout.attr, &mut fields, &mut record)?;
        record.time_ns = record.time_ns.wrapping_add(self.shift_ns);
        if let (Some(occupancy), Some(cpu)) = (&mut self.occupancy, cpu) {
            match record_kind {
                kind::AUX | kind::ITRACE_START => {
                    occupancy.note_turn(cpu, &record, record_kind != kind::AUX)
                }
                kind::SWITCH | kind::SWITCH_CPU_WIDE => {
                    occupancy.note_turn(cpu, &record, flags & misc::SWITCH_OUT == 0)
                }
                _ => {}
            }
        }
        let lost = |count, cause| Body::Lost { count, cause };
        record.body = match record_kind {
            kind::MMAP | kind::MMAP2 => {
                (record.pid, record.tid) = (fields.u32()?, fields.u32()?);
                Body::Map(Box::new(read_map(record_kind, flags, fields)?))
            }
            kind::COMM => {
                (record.pid, record.tid) = (fields.u32()?, fields.u32()?);
                Body::Name { name: fields.string(), exec: flags & misc::COMM_EXEC != 0 }
            }
            // perf makes these up for threads that it finds running, and marks them so.
            kind::FORK if flags & misc::FORK_EXEC != 0 => return Some(Decoded::Ignored),
            kind::FORK | kind::EXIT => {
                let (pid, parent_pid) = (fields.u32()?, fields.u32()?);
                let (tid, parent_tid) = (fields.u32()?, fields.u32()?);
                (record.pid, record.tid) = (pid, tid);
                if record_kind == kind::FORK {
                    Body::Fork { parent_pid, parent_tid }
                } else {
                    Body::Exit
                }
            }
            kind::SWITCH | kind::SWITCH_CPU_WIDE if flags & misc::SWITCH_OUT != 0 => {
                Body::SwitchOut { preempted: flags & misc::SWITCH_OUT_PREEMPT != 0 }
            }
            kind::SWITCH | kind::SWITCH_CPU_WIDE => Body::SwitchIn,
            kind::LOST => lost(fields.u64s(2)?.last()?, LossCause::RingFull),
            // With no time it is perf's closing total, which repeats the LOST records.
            kind::LOST_SAMPLES if record.time_ns == 0 => return Some(Decoded::Ignored),
            kind::LOST_SAMPLES => lost(fields.u64()?, LossCause::Hardware),
            kind::THROTTLE => lost(1, LossCause::Throttled),
            kind::AUX if self.occupancy.is_some() => match fields.u64s(3)?.last()? {
                flags if flags & aux::TRUNCATED != 0 => lost(1, LossCause::Hardware),
                flags => {
                    self.was_partial |= flags & aux::PARTIAL != 0;
                    return Some(Decoded::Ignored);
                }
            },
            _ => return Some(Decoded::Ignored),
        };
        if let (Some(occupancy), Body::Name { .. } | Body::Fork { .. }) =
            (&mut self.occupancy, &record.body)
        {
            occupancy.note_thread(&record);
        }
        Some(Decoded::Record(record))
    }

    /// The record's event. All events of a recording keep the id in the same place.
    fn layout(&self, is_sample: bool, body: &[u8]) -> Option<(u64, &Layout)> {
        let first = self.layouts.first()?;
        let fields = first.attr.sample_type;
        let count = |mask: u64| (fields & mask).count_ones() as usize;
        let words = body.as_chunks().0;
        let position = if fields & (field::IDENTIFIER | field::ID) == 0 {
            None
        } else if is_sample {
            let before = count(field::IP | field::TID | field::TIME | field::ADDR);
            Some(if fields & field::IDENTIFIER != 0 { 0 } else { before })
        } else {
            let after = count(field::STREAM_ID | field::CPU);
            let after = if fields & field::IDENTIFIER != 0 { 0 } else { after };
            words.len().checked_sub(1 + after).filter(|_| first.attr.has(flag::SAMPLE_ID_ALL))
        };
        let id = position.and_then(|at| words.get(at)).map_or(0, |&word| u64::from_le_bytes(word));
        Some((id, self.event_of(id).and_then(|index| self.layouts.get(index)).unwrap_or(first)))
    }
}

/// Takes the thread and time from the end of a record that is not a sample, and cuts that end off.
/// Gives the CPU, if that is there.
fn read_trailer(attr: &Attr, fields: &mut Cursor, record: &mut Record) -> Option<Option<u32>> {
    const IN_TRAILER: u64 =
        field::TID | field::TIME | field::ID | field::STREAM_ID | field::CPU | field::IDENTIFIER;
    let present = if attr.has(flag::SAMPLE_ID_ALL) { attr.sample_type & IN_TRAILER } else { 0 };
    let (body, trailer) =
        fields.0.split_at(fields.0.len().checked_sub(8 * present.count_ones() as usize)?);
    let mut trailer = Cursor(trailer);
    if present & field::TID != 0 {
        (record.pid, record.tid) = (trailer.u32()?, trailer.u32()?);
    }
    if present & field::TIME != 0 {
        record.time_ns = trailer.u64()?;
    }
    trailer.u64s((present & (field::ID | field::STREAM_ID)).count_ones().into()).map(drop)?;
    fields.0 = body;
    Some(trailer.u32().filter(|_| present & field::CPU != 0))
}

fn read_map(record_kind: u32, flags: u16, mut fields: Cursor) -> Option<Map> {
    let (start, length, offset) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let in_kernel = flags & misc::CPUMODE_MASK == misc::KERNEL;
    let mut file = FileIdentity::default();
    let (mut executable, mut accessible) = (flags & misc::MMAP_DATA == 0, true);
    if record_kind == kind::MMAP2 {
        let identity = fields.take(24)?;
        if flags & misc::MMAP_BUILD_ID != 0 {
            file.build_id = identity[4..].get(..identity[0].into())?.to_vec();
        } else {
            file.inode = Cursor(&identity[8..]).u64()?;
        }
        // Kernels before 3.16 had no protection field, and perf left it zero in made-up records.
        let (protection, _flags) = (fields.u32()?, fields.u32()?);
        executable &= protection == 0 || protection & PROT_EXEC != 0 || in_kernel;
        accessible = protection != 0 || executable;
    }
    file.path = OsStr::from_bytes(fields.until_nul()).into();
    Some(Map {
        start,
        end: start.saturating_add(length),
        offset,
        file,
        in_kernel,
        executable,
        accessible,
    })
}
