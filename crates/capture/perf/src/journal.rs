//! Intel PT as it comes from the CPU, for a recording that may be cut before it can be decoded.
//!
//! Decoding is far slower than the CPU, and needs to know all that happened. So while tracing goes
//! on, the recording gets packets and the kernel's records as they are. They give way to stretches
//! at the end, and if that never comes, [`recover`] decodes them when the recording is read.

use std::io;

use coreglass_linux::perf::abi::{Attr, flag, misc, record, sample};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::system;
use coreglass_model::bytes::Cursor;
use coreglass_model::event::{Arch, Event, Progress, Undecoded};
use coreglass_pt::hardware::Setting;
use coreglass_symbols::elf::Binary;

use crate::convert::{Buffers, Converter, FileOrigin, Filter, Owner};
use crate::export::elf::put;
use crate::file::ImportOptions;
use crate::record::{Body, Record};
use crate::{Decoded, Decoder, Sorter};

/// What each of the kernel's records bears.
pub const SAMPLE_TYPE: u64 = sample::IP | sample::TID | sample::TIME | sample::CPU;
/// So that an event stays well below the size of a chunk.
const LARGEST_PIECE: usize = 512 << 10;

/// Events that wait to be written.
#[derive(Default)]
pub struct Journal {
    events: Vec<Undecoded>,
    shift_ns: u64,
}

impl Journal {
    /// Says how the trace is made. `shift_ns` turns the kernel's times into the monotonic clock's.
    pub fn describe(&mut self, setting: &Setting, filters: &[Filter], shift_ns: u64) {
        self.shift_ns = shift_ns;
        let filters = Vec::from_iter(filters.iter().map(ToString::to_string)).join(",");
        let (processor, recent_ticks) = (Some(setting.processor), setting.recent_ticks);
        self.events.insert(
            0,
            Undecoded { processor, recent_ticks, shift_ns, filters, ..Undecoded::default() },
        );
    }

    /// Adds to a buffer, or with `None` notes a loss in it.
    pub(crate) fn add_packets(&mut self, owner: Owner, packets: Option<&[u8]>) {
        let (cpu, tid) = match owner {
            Owner::Cpu(cpu) => (Some(cpu), None),
            Owner::Thread(tid) => (None, Some(tid)),
        };
        let piece = |packets: &[u8]| Undecoded {
            cpu,
            tid,
            packets: packets.into(),
            ..Undecoded::default()
        };
        match packets {
            Some(packets) => self.events.extend(packets.chunks(LARGEST_PIECE).map(piece)),
            None => self.events.push(piece(&[])),
        }
    }

    /// Adds one of the kernel's records.
    pub fn add_record(&mut self, bytes: &[u8]) {
        match self.events.last_mut().filter(|last| (1..LARGEST_PIECE).contains(&last.records.len()))
        {
            Some(last) => last.records.extend(bytes),
            None => self.events.push(Undecoded { records: bytes.into(), ..Undecoded::default() }),
        }
    }

    /// Adds the record that the kernel would have written of a name, a mapping or a birth.
    pub fn add_own(&mut self, &Record { time_ns, pid, tid, ref body }: &Record) {
        let ids = [(pid.into(), 4), (tid.into(), 4)];
        let (kind, flags, fields, text) = match body {
            Body::Name { name, exec } => (
                record::COMM,
                if *exec { misc::COMM_EXEC } else { 0 },
                ids.to_vec(),
                Some(name.as_bytes()),
            ),
            Body::Map(map) => {
                // Then come the device, the inode and its generation, the rights, and "private".
                let words =
                    [map.start, map.end - map.start, map.offset, 0, map.file.inode, 0, 2 << 32 | 5];
                let fields = [&ids[..], &words.map(|word| (word, 8))].concat();
                (
                    record::MMAP2,
                    misc::USER,
                    fields,
                    Some(map.file.path.as_os_str().as_encoded_bytes()),
                )
            }
            &Body::Fork { parent_pid, parent_tid } => {
                let fields =
                    vec![ids[0], (parent_pid.into(), 4), ids[1], (parent_tid.into(), 4), (0, 8)];
                (record::FORK, 0, fields, None)
            }
            _ => return,
        };
        let mut body = Vec::new();
        put(&mut body, &fields);
        body.extend(text.iter().flat_map(|text| text.iter().take(4095).chain(&[0])));
        body.resize(body.len().next_multiple_of(8), 0);
        put(&mut body, &[ids[0], ids[1], (time_ns.wrapping_sub(self.shift_ns), 8), (0, 8)]);
        let mut header = Vec::new();
        put(&mut header, &[(kind.into(), 4), (flags.into(), 2), (8 + body.len() as u64, 2)]);
        self.add_record(&[header, body].concat());
    }

    /// The events since the last call.
    pub fn take(&mut self) -> impl Iterator<Item = Event> {
        self.events.drain(..).map(Event::from)
    }
}

/// Decodes the `events` of a recording that was cut while Intel PT was being captured. As with a
/// perf.data file, the programs that it ran must still be at hand.
pub fn recover(
    events: impl Iterator<Item = Event>,
    ImportOptions { supplied, written, owner, .. }: ImportOptions,
    write: &mut dyn FnMut(&Event) -> io::Result<()>,
) -> io::Result<()> {
    let mut origin =
        FileOrigin { supplied, written, owner, monotonic: true, ..FileOrigin::default() };
    let (mut decoder, mut sorter) = (Decoder::new(Arch::X86_64), Sorter::default());
    decoder.add_event(
        Attr { sample_type: SAMPLE_TYPE, flags: flag::SAMPLE_ID_ALL, ..Attr::default() },
        1,
    );
    decoder.expect_flow();
    let mut buffers = Buffers::new(Setting::default())?;
    for event in events {
        let Event::Undecoded(Undecoded {
            processor,
            recent_ticks,
            shift_ns,
            filters,
            cpu,
            tid,
            packets,
            records,
        }) = event
        else {
            if let Event::Session(session) = &event {
                origin.same_host = Some(session.host == system::host_name());
                // The kernel gives no build id for the vDSO, which is ours if the kernel is.
                let vdso = coreglass_linux::memory::own_vdso()
                    .filter(|_| session.kernel == system::kernel_release());
                let vdso = vdso.and_then(|image| {
                    Binary::parse(image.into(), "[vdso]".into(), Default::default()).ok()
                });
                origin
                    .build_ids
                    .extend(vdso.map(|vdso| (vdso.path().into(), vdso.build_id().into())));
            }
            write(&event)?;
            continue;
        };
        if let Some(processor) = processor {
            buffers.setting =
                Setting { processor, recent_ticks, compresses_returns: true, keeps_kernel: false };
            buffers.filters = Filter::parse_all(&filters);
            decoder.shift_times(shift_ns);
        }
        match cpu.map(Owner::Cpu).or(tid.map(Owner::Thread)) {
            Some(owner) if packets.is_empty() => buffers.note_loss(owner),
            Some(owner) => buffers.add(owner, &packets)?,
            None => {}
        }
        let mut rest = Cursor(&records);
        while let Some(size) = rest.0.get(6..).and_then(|size| Cursor(size).u16())
            && let Some(bytes) = rest.take(u64::from(size).max(8))
        {
            if let Decoded::Record(record) = decoder.decode(bytes)
                && matches!(
                    record.body,
                    Body::Name { .. } | Body::Map(_) | Body::Fork { .. } | Body::Exit
                )
            {
                sorter.push(record);
            }
        }
    }
    let mut converter = Converter::of_file(origin, Procfs::default(), Arch::X86_64);
    converter.expect_flow();
    sorter.release_until(u64::MAX).into_iter().for_each(|record| converter.convert(record));
    converter.convert_flow(&buffers, &decoder.take_occupancy(), false, write)?;
    let (time_ns, end_ns) = (converter.elapsed_ns(), converter.now_ns());
    converter.finish(end_ns).iter().try_for_each(&mut *write)?;
    write(&Progress { time_ns }.into())
}
