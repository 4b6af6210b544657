//! Reads perf.data, in file or pipe mode, compressed or not.

mod groups;
pub(crate) mod header;
pub(crate) mod intel_pt;
pub(crate) mod metadata;
mod numa;
pub(crate) mod stream;
mod tracepoints;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use coreglass_linux::files::open_input;
use coreglass_linux::perf::abi::{self, flag, record::HEADER_SIZE};
use coreglass_linux::procfs::Procfs;
use coreglass_model::bytes::Cursor;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Finish, Session, Topology, WaitMethod};
use coreglass_symbols::elf::Binary;
use foldhash::HashSet;
use groups::Groups;
use intel_pt::IntelPt;
use metadata::{Metadata, feature};
use stream::{Ending, Records, kind};

use crate::convert::{Converter, FileOrigin, MemoryOptions, Placement};
use crate::record::{Body, RawSample, Record};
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
        "its samples are in the files data.0, data.1 and so on, which are not beside it; name the folder that perf made"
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
    /// The folder that it is in.
    pub folder: Option<PathBuf>,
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
        groups: Groups::default(),
        has_parts: false,
        latest_ns: 0,
        sources: HashSet::default(),
        unknown_records: 0,
        trace_bytes: 0,
        intel_pt: None,
        has_accesses: false,
        has_counters: false,
        write,
    };
    let data = header::read(&mut input, &mut importer.metadata)?;
    importer.has_parts = data.has_parts;
    let mut ending = stream::for_each_record(input.take(data.size), |record, attached| {
        importer.take(record, attached)
    })?;
    if importer.metadata.events.is_empty() {
        return Err(ImportError::Damaged("it describes no events"));
    }
    if data.has_parts {
        let folder = importer.options.folder.take().ok_or(ImportError::Directory)?;
        ending = ending.max(importer.take_parts(&folder)?);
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
    groups: Groups,
    /// Its records are in several files, and rounds say nothing of the others'.
    has_parts: bool,
    /// The time of the last record that was read.
    latest_ns: u64,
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
    /// Reads the files of `perf record --threads`, always from the one that is furthest behind.
    fn take_parts(&mut self, folder: &Path) -> Result<Ending, ImportError> {
        let paths = (0..).map(|number| folder.join(format!("data.{number}")));
        let open = |path: PathBuf| Records::new(BufReader::new(open_input(&path)?));
        let mut parts =
            paths.take_while(|path| path.is_file()).map(open).collect::<io::Result<Vec<_>>>()?;
        if parts.is_empty() {
            return Err(ImportError::Directory);
        }
        let (mut order, mut worst) = (
            BinaryHeap::from_iter((0..parts.len()).map(|index| Reverse((0, index)))),
            Ending::Clean,
        );
        while let Some(Reverse((time_ns, index))) = order.pop() {
            self.latest_ns = time_ns;
            match parts[index].step(&mut |record, attached| self.take(record, attached))? {
                Some(ending) => worst = worst.max(ending),
                None => order.push(Reverse((self.latest_ns, index))),
            }
        }
        Ok(worst)
    }

    fn take(&mut self, bytes: &[u8], attached: &mut dyn Read) -> io::Result<()> {
        let mut body = Cursor(&bytes[HEADER_SIZE..]);
        match Cursor(bytes).u32().unwrap_or(0) {
            kind::ATTR => drop(self.metadata.read_attr_record(body)),
            kind::FEATURE => {
                body.u64().and_then(|feature| self.metadata.read_feature(feature, body));
            }
            kind::TRACING_DATA => {
                let mut data = Vec::new();
                attached.take(header::MAX_SECTION_SIZE).read_to_end(&mut data)?;
                self.metadata.read_feature(feature::TRACING_DATA, Cursor(&data));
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
            kind::FINISHED_ROUND if self.metadata.spe.is_none() && !self.has_parts => {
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
                    self.latest_ns = record.time_ns;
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
        for mut record in records {
            let members = self.groups.members(&self.metadata, &mut record);
            for mut record in [record].into_iter().chain(members) {
                if let Body::Sample(sample) = &mut record.body {
                    self.note_sample(sample)?;
                }
                converter.convert(record);
            }
        }
        converter.take_events().iter().try_for_each(&mut self.write)?;
        self.converter = Some(converter);
        Ok(())
    }

    /// Only events that have samples are written; perf adds others for its own purposes.
    fn note_sample(&mut self, sample: &mut RawSample) -> io::Result<()> {
        self.has_accesses |=
            sample.access.is_some_and(|access| access.source.reads() || access.source.writes());
        let Some((attr, name)) = self.metadata.events.get(sample.source as usize - 1) else {
            return Ok(());
        };
        sample.is_switch = name
            .as_deref()
            .is_some_and(|name| name.starts_with("sched:sched_switch"))
            || (attr.kind, attr.config) == (abi::kind::SOFTWARE, abi::config::SW_CONTEXT_SWITCHES);
        if self.sources.insert(sample.source) {
            (self.write)(&describe_event(sample.source, attr, name.as_deref()).into())?;
        }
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
            converter.follow_memory(MemoryOptions { computes: false, placement });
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
