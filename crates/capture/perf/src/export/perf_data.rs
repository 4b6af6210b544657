//! Writes a trace as the perf.data file that `perf record --per-thread -e intel_pt//u` would.

use std::io::{self, Write};
use std::path::PathBuf;

use coreglass_linux::perf::abi::{Attr, flag, misc, record, sample};
use coreglass_model::event::Thread;
use coreglass_model::order::{Order, ordered_map};

use super::elf::put;
use super::{Exported, Loaded, stream};
use crate::file::header::MAGIC;
use crate::file::intel_pt::{KIND, word};
use crate::file::metadata::feature;
use crate::file::stream::kind;

/// Any number serves that no fixed PMU has.
const PMU: u64 = 8;
/// perf adds events of its own as it decodes, and then needs every record to say which it is of.
const EVENT_ID: u64 = 1;
const TSC_BIT: u64 = 1 << 10;
const NO_RETURN_COMPRESSION_BIT: u64 = 1 << 11;
const HEADER_SIZE: u64 = 104;
const PAGE: u64 = 4096;

fn write_record(out: &mut dyn Write, kind: u32, flags: u16, body: &[u8]) -> io::Result<()> {
    let mut bytes = Vec::new();
    put(&mut bytes, &[(kind.into(), 4), (flags.into(), 2), (8 + body.len() as u64, 2)]);
    out.write_all(&[&bytes, body].concat())
}

/// One of the kernel's, which starts with its thread, has `fields` and `text`, and ends with its time.
fn write_side(
    out: &mut dyn Write,
    (kind, flags): (u32, u16),
    thread: &Thread,
    time_ns: u64,
    fields: &[(u64, usize)],
    text: Option<&[u8]>,
) -> io::Result<()> {
    let (ids, mut body) = ([(thread.pid.into(), 4), (thread.tid.into(), 4)], Vec::new());
    put(&mut body, &[&ids, fields].concat());
    body.extend(text.iter().flat_map(|text| text.iter().take(4095).chain(&[0])));
    body.resize(body.len().next_multiple_of(8), 0);
    put(&mut body, &[ids[0], ids[1], (time_ns, 8), (EVENT_ID, 8)]);
    write_record(out, kind, flags, &body)
}

/// `place` gives the path at which perf can read a file.
pub fn write(
    trace: &Exported,
    mut place: impl FnMut(&Loaded) -> io::Result<PathBuf>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut head = Vec::new();
    write_info(trace, &mut head)?;
    let mut records = Vec::new();
    for process in &trace.processes {
        let start_ns = |stretches: &[_]| {
            stretches
                .first()
                .map_or(0, |stretch: &super::Packets| trace.processor.time_ns(stretch.start_ticks))
        };
        let Some((first, stretches)) =
            process.threads.iter().min_by_key(|thread| start_ns(&thread.1))
        else {
            continue;
        };
        // Just before its first packet, so that a program before it has had all of its own.
        let time_ns = start_ns(stretches).saturating_sub(1);
        let mut bytes = Vec::new();
        for (thread, _) in &process.threads {
            let exec = if thread.id == first.id { misc::COMM_EXEC } else { 0 };
            let name = &thread.name.as_bytes()[..thread.name.len().min(15)];
            let mut own = Vec::new();
            write_side(&mut own, (record::COMM, exec), thread, time_ns, &[], Some(name))?;
            write_side(&mut own, (record::ITRACE_START, 0), thread, time_ns, &[], None)?;
            let at = if exec == 0 { bytes.len() } else { 0 };
            bytes.splice(at..at, own);
        }
        // The child of a `vfork` has its parent's code under an id of its own.
        let owners = ordered_map(process.threads.iter().map(|thread| (thread.0.pid, &thread.0)));
        for file in &process.files {
            let path = place(file)?.into_os_string().into_encoded_bytes();
            owners
                .values()
                .try_for_each(|owner| write_maps(&mut bytes, owner, time_ns, file, &path))?;
        }
        records.push((time_ns, bytes));
    }
    records.order_by_key(|record| record.0);
    let records = Vec::from_iter(records.into_iter().flat_map(|record| record.1));
    // The header has the size of the data, and the output may be a pipe.
    let mut counter = Counter(0);
    write_streams(trace, &mut counter)?;
    let data_size = (head.len() + records.len()) as u64 + counter.0;
    let header = header(data_size);
    out.write_all(&header)?;
    out.write_all(&head)?;
    write_streams(trace, out)?;
    out.write_all(&records)?;
    write_host(out, header.len() as u64 + data_size)
}

fn write_maps(
    out: &mut dyn Write,
    thread: &Thread,
    time_ns: u64,
    file: &Loaded,
    path: &[u8],
) -> io::Result<()> {
    let build_id = Some(file.binary.build_id()).filter(|id| id.len() <= 20).unwrap_or_default();
    let flags = misc::USER | if build_id.is_empty() { 0 } else { misc::MMAP_BUILD_ID };
    for (range, offset) in file.binary.code_segments() {
        let (start, slack) = (range.start.wrapping_add(file.bias), offset % PAGE);
        let size = (range.end - range.start + slack).next_multiple_of(PAGE);
        let mut fields = vec![(start.wrapping_sub(slack), 8), (size, 8), (offset - slack, 8)];
        fields.push((build_id.len() as u64, 4));
        fields.extend((0..20).map(|at| (build_id.get(at).copied().unwrap_or(0).into(), 1)));
        // Readable and executable, and private.
        fields.extend([(5, 4), (2, 4)]);
        write_side(out, (record::MMAP2, flags), thread, time_ns, &fields, Some(path))?;
    }
    Ok(())
}

/// A file with no build id is trusted only on the host that a perf.data file names.
fn write_host(out: &mut dyn Write, offset: u64) -> io::Result<()> {
    let (mut name, mut bytes) = (coreglass_linux::system::host_name().into_bytes(), Vec::new());
    name.resize((name.len() + 1).next_multiple_of(64), 0);
    put(&mut bytes, &[(offset + 16, 8), (4 + name.len() as u64, 8), (name.len() as u64, 4)]);
    out.write_all(&[bytes, name].concat())
}

struct Counter(u64);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn header(data_size: u64) -> Vec<u8> {
    let attr = Attr {
        kind: PMU as u32,
        size: size_of::<Attr>() as u32,
        config: TSC_BIT | NO_RETURN_COMPRESSION_BIT,
        period: 1,
        sample_type: sample::IP | sample::TID | sample::TIME | sample::IDENTIFIER,
        flags: flag::SAMPLE_ID_ALL
            | flag::EXCLUDE_KERNEL
            | flag::EXCLUDE_HV
            | flag::MMAP
            | flag::MMAP2
            | flag::COMM,
        ..Attr::default()
    };
    let (entry_size, mut out) = (size_of::<Attr>() as u64 + 16, MAGIC.to_vec());
    let ids_at = HEADER_SIZE + entry_size;
    let words = [HEADER_SIZE, entry_size, HEADER_SIZE, entry_size, ids_at + 8, data_size, 0, 0];
    put(&mut out, &words.map(|word| (word, 8)));
    put(&mut out, &[1 << feature::HOST, 0, 0, 0].map(|word| (word, 8)));
    out.extend(bytemuck::bytes_of(&attr));
    put(&mut out, &[(ids_at, 8), (8, 8), (EVENT_ID, 8)]);
    out
}

fn write_info(trace: &Exported, out: &mut dyn Write) -> io::Result<()> {
    let mut words = [0; word::COUNT];
    words[word::PMU] = PMU;
    words[word::TIME_SHIFT] = trace.processor.time_shift.into();
    words[word::TIME_MULTIPLIER] = trace.processor.time_multiplier.into();
    words[word::TIME_ZERO] = trace.processor.time_zero;
    words[word::HAS_TIME_ZERO] = 1;
    words[word::TSC_BIT] = TSC_BIT;
    words[word::NO_RETURN_COMPRESSION_BIT] = NO_RETURN_COMPRESSION_BIT;
    let body = [&u64::from(KIND).to_le_bytes(), bytemuck::cast_slice::<_, u8>(&words)].concat();
    write_record(out, kind::AUXTRACE_INFO, 0, &body)
}

fn write_streams(trace: &Exported, out: &mut dyn Write) -> io::Result<()> {
    let threads = trace.processes.iter().flat_map(|process| &process.threads);
    for (queue, (thread, stretches)) in (0..).zip(threads) {
        let (mut offset, recent_ticks) = (0, stretches[0].start_ticks);
        stream(&trace.image, stretches, |packets| {
            let (size, mut body) = (packets.len().next_multiple_of(8), Vec::new());
            put(
                &mut body,
                &[
                    (size as u64, 8),
                    (offset, 8),
                    (recent_ticks, 8),
                    (queue, 4),
                    (thread.tid.into(), 4),
                    (u32::MAX.into(), 8),
                ],
            );
            offset += size as u64;
            write_record(out, kind::AUXTRACE, 0, &body)?;
            out.write_all(packets)?;
            out.write_all(&[0; 8][..size - packets.len()])
        })?;
    }
    Ok(())
}
