//! Reads perf.data, in file or pipe mode, compressed or not.

pub(crate) mod header;
pub(crate) mod intel_pt;
pub(crate) mod metadata;
mod numa;
pub(crate) mod stream;

use std::io::{self, BufReader, Read, Seek};
use std::sync::Arc;
use std::time::SystemTime;

use coreglass_linux::perf::abi::{flag, record::HEADER_SIZE};
use coreglass_linux::procfs::Procfs;
use coreglass_model::bytes::Cursor;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Finish, Session, Topology, WaitMethod};
use coreglass_symbols::elf::Binary;
use foldhash::HashSet;
use intel_pt::IntelPt;
use metadata::Metadata;
use stream::{Ending, kind};

use crate::convert::{Converter, FileOrigin, MemoryOptions, Placement};
use crate::record::{Body, Record};
use crate::{Decoded, Sorter, SpePackets, describe_event};

const CLOCK_MONOTONIC: i32 = 1;
/// Of one piece of a hardware trace only so much is decoded. perf writes a few megabytes at most.
const MAX_TRACE_PIECE: u64 = 256 << 20;

/// Whether these first bytes are those of some sort of perf.data file.
pub fn is_perf_data(start: &[u8]) -> bool {
    [header::MAGIC, header::SWAPPED_MAGIC, header::OLD_MAGIC]
        .iter()
        .any(|magic| start.starts_with(*magic))
}

/// Why nothing can be saved from a perf.data file.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    /// The magic number is byte-swapped.
    #[error("it is from a big-endian machine, which coreglass does not read")]
    BigEndian,
    /// The magic number is that of version 1.
    #[error("it is in perf's first format, from before 2012; record again with a newer perf")]
    TooOld,
    /// `perf record --threads` keeps its samples in other files.
    #[error(
        "its samples are in other files of its folder; merge them with `perf inject -i FOLDER -o FILE`"
    )]
    Directory,
    /// The header or the list of events is unusable.
    #[error("{0}, so its samples cannot be interpreted; record again or copy the file anew")]
    Damaged(&'static str),
    /// Reading or writing failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What helps to find the binaries that a file refers to.
#[derive(Default)]
pub struct ImportOptions {
    /// Binaries that the user supplied.
    pub supplied: Vec<Arc<Binary>>,
    /// When the file was last written.
    pub written: Option<SystemTime>,
    /// Whose the file is. That user's perf maps are trusted as much as it is.
    pub owner: Option<u32>,
}

/// Converts a perf.data file, passing its events to `write`.
pub fn import(
    input: impl Read + Seek,
    options: ImportOptions,
    write: &mut dyn FnMut(&Event) -> io::Result<()>,
) -> Result<(), ImportError> {
    let mut input = BufReader::with_capacity(1 << 18, input);
    let mut importer = Importer {
        metadata: Metadata::default(),
        options,
        converter: None,
        sorter: Sorter::default(),
        sources: HashSet::default(),
        unknown_records: 0,
        trace_bytes: 0,
        intel_pt: None,
        has_accesses: false,
        has_counters: false,
        write,
    };
    let data = header::read(&mut input, &mut importer.metadata)?;
    let ending = stream::for_each_record(input.take(data.size), |record, attached| {
        importer.take(record, attached)
    })?;
    if importer.metadata.events.is_empty() {
        return Err(ImportError::Damaged("it describes no events"));
    }
    let flaw = match ending {
        Ending::Damaged => Some(Caveat::PerfDataDamaged),
        Ending::Cut => Some(Caveat::PerfDataCut),
        Ending::Clean => data.flaw,
    };
    Ok(importer.finish(flaw)?)
}

struct Importer<'a> {
    metadata: Metadata,
    options: ImportOptions,
    /// Started by the first record, because in a pipe the metadata comes as records before it.
    converter: Option<Converter>,
    sorter: Sorter,
    sources: HashSet<u32>,
    unknown_records: u64,
    trace_bytes: u64,
    intel_pt: Option<IntelPt>,
    has_accesses: bool,
    /// It has the readings of counters that `perf stat record` writes.
    has_counters: bool,
    write: &'a mut dyn FnMut(&Event) -> io::Result<()>,
}

impl Importer<'_> {
    fn take(&mut self, bytes: &[u8], attached: &mut dyn Read) -> io::Result<()> {
        let mut body = Cursor(&bytes[HEADER_SIZE..]);
        match Cursor(bytes).u32().unwrap_or(0) {
            kind::ATTR => drop(self.metadata.read_attr_record(body)),
            kind::FEATURE => {
                body.u64().and_then(|feature| self.metadata.read_feature(feature, body));
            }
            kind::EVENT_UPDATE => drop(self.metadata.read_event_update(body)),
            kind::BUILD_ID => {
                if let Some((path, id)) = metadata::read_build_id(&mut Cursor(bytes)) {
                    match &mut self.converter {
                        Some(converter) => converter.add_build_id(path, id),
                        None => drop(self.metadata.build_ids.insert(path, id)),
                    }
                }
            }
            // SPE's packets come any number of rounds after the other records of their time.
            kind::FINISHED_ROUND if self.metadata.spe.is_none() => {
                let ready = self.sorter.end_round();
                self.convert(ready)?;
            }
            kind::AUXTRACE_INFO if Cursor(body.0).u32() == Some(intel_pt::KIND) => {
                self.intel_pt = Some(IntelPt::new(Cursor(body.0.get(8..).unwrap_or_default()))?);
                self.metadata.decoder.expect_flow();
                self.converter.iter_mut().for_each(Converter::expect_flow);
            }
            kind::AUXTRACE_INFO => drop(self.metadata.read_trace_info(body)),
            kind::TIME_CONV => drop(self.metadata.read_clock(body)),
            kind::STAT => self.has_counters = true,
            kind::AUXTRACE => self.take_trace(body, attached)?,
            other if (kind::ATTR..=kind::LAST_KNOWN).contains(&other) => {}
            _ => match self.metadata.decoder.decode(bytes) {
                Decoded::Record(record) => {
                    self.sorter.push(record);
                    let overflow = self.sorter.relieve();
                    self.convert(overflow)?;
                }
                Decoded::Ignored => {}
                Decoded::Unknown => self.unknown_records += 1,
            },
        }
        Ok(())
    }

    fn take_trace(&mut self, mut body: Cursor, attached: &mut dyn Read) -> io::Result<()> {
        if let Some(intel_pt) = &mut self.intel_pt {
            return intel_pt.add(body, attached);
        }
        let mut bytes = Vec::new();
        if let Some(packets) = self.metadata.spe_packets(body) {
            attached.take(MAX_TRACE_PIECE).read_to_end(&mut bytes)?;
            let packets = SpePackets { bytes: &bytes, ..packets };
            self.metadata.decoder.decode_spe(&packets, |record| self.sorter.push(record));
        }
        let undecoded = body.u64().unwrap_or(0).saturating_sub(bytes.len() as u64);
        self.trace_bytes = self.trace_bytes.saturating_add(undecoded);
        let overflow = self.sorter.relieve();
        self.convert(overflow)
    }

    fn convert(&mut self, records: Vec<Record>) -> io::Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let mut converter = self.take_converter()?;
        for record in records {
            // Only events that have samples are written; perf adds others for its own purposes.
            if let Body::Sample(sample) = &record.body
                && self.sources.insert(sample.source)
                && let Some((attr, name)) = self.metadata.events.get(sample.source as usize - 1)
            {
                let source = describe_event(sample.source, attr, name.as_deref());
                (self.write)(&source.into())?;
            }
            self.has_accesses |= matches!(&record.body, Body::Sample(sample)
                if sample.access.is_some_and(|access| access.source.reads() || access.source.writes()));
            converter.convert(record);
        }
        converter.take_events().iter().try_for_each(&mut self.write)?;
        self.converter = Some(converter);
        Ok(())
    }

    fn take_converter(&mut self) -> io::Result<Converter> {
        if let Some(converter) = self.converter.take() {
            return Ok(converter);
        }
        let metadata = &mut self.metadata;
        let attrs = || metadata.events.iter().map(|(attr, _)| attr);
        let switches = attrs().any(|attr| attr.has(flag::CONTEXT_SWITCH));
        let monotonic =
            attrs().any(|attr| attr.has(flag::USE_CLOCKID) && attr.clockid == CLOCK_MONOTONIC);
        let wait_method =
            if switches { WaitMethod::SwitchRecords } else { WaitMethod::NotMeasured };
        let session = Session { wait_method: wait_method.into(), ..metadata.session.clone() };
        let origin = FileOrigin {
            build_ids: std::mem::take(&mut metadata.build_ids),
            supplied: self.options.supplied.clone(),
            same_host: (!session.host.is_empty())
                .then(|| session.host == coreglass_linux::system::host_name()),
            written: self.options.written,
            owner: self.options.owner,
            monotonic,
            ..FileOrigin::default()
        };
        (self.write)(&session.into())?;
        let mut converter = Converter::of_file(origin, Procfs::default(), metadata.decoder.arch);
        self.intel_pt.iter().for_each(|_| converter.expect_flow());
        if metadata.has_memory() {
            let nodes = std::mem::take(&mut metadata.nodes);
            let placement = match &nodes[..] {
                [only] => Placement::OneNode(only.id),
                _ => std::mem::take(&mut metadata.placement),
            };
            converter.follow_memory(MemoryOptions { placement, ..MemoryOptions::default() });
            (self.write)(&Topology { nodes, ..Topology::default() }.into())?;
        }
        Ok(converter)
    }

    fn finish(mut self, flaw: Option<Caveat>) -> io::Result<()> {
        let rest = self.sorter.release_until(u64::MAX);
        self.convert(rest)?;
        let mut converter = self.take_converter()?;
        let was_suppressed = self.intel_pt.is_some() && self.metadata.decoder.was_suppressed();
        if let Some(intel_pt) = self.intel_pt.take() {
            let Metadata { events, cpu_name, decoder, .. } = &mut self.metadata;
            let buffers = intel_pt.finish(events.iter().map(|event| &event.0), cpu_name);
            converter.convert_flow(
                &buffers,
                &decoder.take_occupancy(),
                !self.sources.is_empty(),
                self.write,
            )?;
        }
        let (time_ns, end_ns) = (converter.elapsed_ns(), converter.now_ns());
        let mut events = converter.finish(end_ns);
        let (records, bytes) = (self.unknown_records, self.trace_bytes);
        let no_heap = || Caveat::HeapUnfollowed { cause: "perf.data has no allocations".into() };
        let caveats = [
            flaw,
            was_suppressed.then_some(Caveat::TraceSuppressed),
            (records > 0).then_some(Caveat::UnknownRecords { records }),
            (bytes > 0).then_some(Caveat::TraceUndecoded { bytes }),
            self.has_accesses.then(no_heap),
            (self.has_counters && self.sources.is_empty()).then_some(Caveat::OnlyCounters),
        ];
        events.extend(caveats.into_iter().flatten().map(Event::from));
        events.push(Finish { time_ns, ..Finish::default() }.into());
        events.iter().try_for_each(self.write)
    }
}
