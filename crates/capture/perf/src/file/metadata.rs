//! What a perf.data file says about its machine, its events and its binaries.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use coreglass_linux::perf::abi::{Attr, kind, misc, sample};
use coreglass_memory::spe::Clock;
use coreglass_model::bytes::Cursor;
use coreglass_model::event::{Arch, Node, Session};
use foldhash::HashMap;

use super::{numa, tracepoints};
use crate::convert::Placement;
use crate::decode::SpeInfo;
use crate::{Decoder, SpePackets};

/// Events past this many are taken for damage.
pub const MAX_EVENTS: usize = 1 << 14;
const MAX_TEXT: usize = 4096;

/// Numbers of the optional parts of the header.
pub mod feature {
    pub const TRACING_DATA: u64 = 1;
    pub const BUILD_IDS: u64 = 2;
    pub const HOST: u64 = 3;
    pub const KERNEL: u64 = 4;
    pub const VERSION: u64 = 5;
    pub const ARCH: u64 = 6;
    pub const CPU: u64 = 8;
    pub const CPU_ID: u64 = 9;
    pub const COMMAND_LINE: u64 = 11;
    pub const EVENT_NAMES: u64 = 12;
    pub const NODES: u64 = 14;
    pub const MEMORY_BLOCKS: u64 = 22;
    pub const DIRECTORY: u64 = 24;
    pub const USED: [u64; 12] = [
        TRACING_DATA,
        BUILD_IDS,
        HOST,
        KERNEL,
        VERSION,
        ARCH,
        CPU,
        CPU_ID,
        COMMAND_LINE,
        EVENT_NAMES,
        NODES,
        MEMORY_BLOCKS,
    ];
}

pub struct Metadata {
    pub session: Session,
    /// Each event, with its name if the file gives one. Its source id is its index plus one.
    pub events: Vec<(Attr, Option<String>)>,
    pub decoder: Decoder,
    pub build_ids: HashMap<PathBuf, Vec<u8>>,
    pub nodes: Vec<Node>,
    pub placement: Placement,
    /// Set if the file's hardware trace is SPE's.
    pub spe: Option<SpeInfo>,
    clock: Option<Clock>,
    /// Arm's `MIDR_EL1`.
    cpu_id: Option<u64>,
    /// As perf writes it.
    pub cpu_name: String,
}

impl Default for Metadata {
    fn default() -> Self {
        Self {
            session: Session {
                recorder: "perf".into(),
                target: "perf record".into(),
                ..Session::default()
            },
            events: Vec::new(),
            decoder: Decoder::new(Arch::host()),
            build_ids: HashMap::default(),
            nodes: Vec::new(),
            placement: Placement::Unknown,
            spe: None,
            clock: None,
            cpu_id: None,
            cpu_name: String::new(),
        }
    }
}

impl Metadata {
    pub fn add_event(&mut self, attr: Attr, ids: &[u8]) {
        if self.events.len() < MAX_EVENTS {
            self.events.push((attr, None));
            let index = self.decoder.add_event(attr, self.events.len() as u32);
            for &id in ids.as_chunks().0 {
                self.decoder.add_id(u64::from_le_bytes(id), index);
            }
        }
    }

    /// In a pipe each event comes as a record: its attribute, then its ids.
    pub fn read_attr_record(&mut self, mut body: Cursor) -> Option<()> {
        let size = Cursor(body.0.get(4..)?).u32()?;
        self.add_event(Attr::from_bytes(body.take(size.into())?), body.0);
        Some(())
    }

    pub fn read_event_update(&mut self, mut body: Cursor) -> Option<()> {
        const NAME: u64 = 2;
        let (update, id) = (body.u64()?, body.u64()?);
        if update == NAME {
            self.events.get_mut(self.decoder.event_of(id)?)?.1 = Some(body.string());
        }
        Some(())
    }

    pub fn read_trace_info(&mut self, mut body: Cursor) -> Option<()> {
        const ARM_SPE: u32 = 4;
        body.u64().filter(|&kind| kind as u32 == ARM_SPE)?;
        let words: Vec<u64> = body.u64s(body.0.len() as u64 / 8)?.collect();
        self.spe = Some(SpeInfo::read(&words)?);
        self.decoder.expect_spe();
        Some(())
    }

    pub fn read_clock(&mut self, mut body: Cursor) -> Option<()> {
        let (shift, multiplier, zero) = (body.u64()? as u32, body.u64()?, body.u64()?);
        let short = body.u64().zip(body.u64()).filter(|_| body.0.get(1) == Some(&1));
        self.clock = Some(Clock { zero, multiplier, shift, short });
        Some(())
    }

    /// Whether any event can have samples of loads and stores.
    pub fn has_memory(&self) -> bool {
        self.spe.is_some()
            || self.events.iter().any(|(attr, _)| attr.sample_type & sample::DATA_SRC != 0)
    }

    /// Describes the data that follows a trace record, if it is SPE's. Its bytes are left empty.
    pub fn spe_packets(&self, mut body: Cursor) -> Option<SpePackets<'static>> {
        let spe = self.spe.as_ref()?;
        let index = self.events.iter().position(|(attr, _)| attr.kind == spe.kind)?;
        let (_size_offset_and_reference, _queue) = (body.take(24)?, body.u32()?);
        let mut id = || body.u32().filter(|&id| id != u32::MAX);
        let (tid, cpu) = (id(), id());
        Some(SpePackets {
            bytes: &[],
            source: index as u32 + 1,
            period: self.events[index].0.period,
            tid,
            cpu,
            clock: self.clock,
            sources: spe.sources(cpu, self.cpu_id),
        })
    }

    /// Gives `None` if the feature is one that we use and is malformed.
    pub fn read_feature(&mut self, number: u64, mut body: Cursor) -> Option<()> {
        match number {
            // perf leaves a feature empty when it has nothing to say.
            _ if body.0.is_empty() => {}
            // Names are all that it is read for, and most files give those elsewhere too.
            feature::TRACING_DATA => {
                let names = tracepoints::names(body).unwrap_or_default();
                for (attr, name) in self
                    .events
                    .iter_mut()
                    .filter(|(attr, name)| attr.kind == kind::TRACEPOINT && name.is_none())
                {
                    *name = names.get(&attr.config).cloned();
                }
            }
            feature::HOST => self.session.host = text(&mut body)?,
            feature::KERNEL => self.session.kernel = text(&mut body)?,
            feature::VERSION => {
                self.session.recorder = format!("perf {}", text(&mut body)?).trim().into()
            }
            feature::ARCH => self.decoder.arch = Arch::from_machine(&text(&mut body)?),
            feature::CPU => self.session.cpu = text(&mut body)?,
            feature::CPU_ID => {
                let id = text(&mut body)?;
                self.cpu_id =
                    id.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
                self.cpu_name = id;
            }
            feature::NODES => self.nodes = numa::read_nodes(&mut body)?,
            feature::MEMORY_BLOCKS => self.placement = numa::read_blocks(&mut body)?,
            feature::COMMAND_LINE => {
                let words: Option<Vec<_>> =
                    (0..body.u32()?.min(256)).map(|_| text(&mut body)).collect();
                self.session.target = words?.join(" ");
            }
            feature::EVENT_NAMES => {
                let (count, attr_size) = (body.u32()?, body.u32()?);
                for (_, name) in self.events.iter_mut().take(count as usize) {
                    body.take(attr_size.into())?;
                    let ids = body.u32()?;
                    *name = Some(text(&mut body)?);
                    body.u64s(ids.into()).map(drop)?;
                }
            }
            feature::BUILD_IDS => {
                while !body.0.is_empty() {
                    let (path, id) = read_build_id(&mut body)?;
                    self.build_ids.insert(path, id);
                }
            }
            _ => {}
        }
        Some(())
    }
}

/// Reads one build-id record, header included.
pub fn read_build_id(records: &mut Cursor) -> Option<(PathBuf, Vec<u8>)> {
    let (_kind, flags, size) = (records.u32()?, records.u16()?, records.u16()?);
    let mut body = Cursor(records.take(u64::from(size).checked_sub(8)?)?);
    let (_pid, id) = (body.u32()?, body.take(24)?);
    let length = if flags & misc::BUILD_ID_SIZE != 0 { id[20].min(20) } else { 20 };
    Some((OsStr::from_bytes(body.until_nul()).into(), id[..length.into()].to_vec()))
}

fn text(body: &mut Cursor) -> Option<String> {
    let length = body.u32()?;
    let padded = body.take(length.into())?;
    Some(Cursor(&padded[..padded.len().min(MAX_TEXT)]).string())
}
