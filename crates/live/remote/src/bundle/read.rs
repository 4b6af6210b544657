//! Reads a bundle, by telling the converter of perf's records what its description says.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coreglass_linux::error_text;
use coreglass_linux::files::{Root, open_input};
use coreglass_linux::perf::abi::{misc, record};
use coreglass_linux::procfs::Procfs;
use coreglass_model::bytes::Cursor;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Arch, Event, Finish, Processor, Session};
use coreglass_model::order::Order;
use coreglass_model::text::{base_name, decode};
use coreglass_perf::Occupancy;
use coreglass_perf::convert::{Buffers, Converter, FileOrigin, Owner};
use coreglass_perf::record::{Body, FileIdentity, Map, Record};
use coreglass_pt::hardware::Setting;
use coreglass_pt::packet::{Packet, find_sync};
use coreglass_symbols::elf::{Binary, Bytes};
use serde_json::Value;

use super::number;

const MAX_DESCRIPTION: u64 = 64 << 20;

/// Why a bundle cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum BundleError {
    #[error("it is no trace bundle of LLDB's: {0}")]
    NotBundle(String),
    #[error("its field {0} is missing or is not {1}")]
    Field(String, &'static str),
    #[error("the file {} that it names cannot be read ({})", .0.display(), error_text(.1))]
    File(PathBuf, io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Whether a file that starts so may be JSON, as any editor saves it.
pub fn may_be_description(head: &[u8]) -> bool {
    decode(head).trim_start().starts_with('{')
}

fn parse(path: &Path) -> Result<Value, BundleError> {
    let mut bytes = Vec::new();
    if open_input(path)?.take(MAX_DESCRIPTION + 1).read_to_end(&mut bytes)? as u64 > MAX_DESCRIPTION
    {
        return Err(BundleError::NotBundle("it is larger than 64 MiB".into()));
    }
    let value: Value = serde_json::from_str(&decode(&bytes))
        .map_err(|error| BundleError::NotBundle(format!("its JSON is wrong ({error})")))?;
    match &value {
        _ if value["type"] != "intel-pt" => {
            Err(BundleError::NotBundle("its type is not \"intel-pt\"".into()))
        }
        _ if !value["kernel"].is_null() => {
            Err(BundleError::NotBundle("it is of the kernel, and only processes are read".into()))
        }
        _ => Ok(value),
    }
}

/// A part of the description, which knows where it is for the sake of errors.
#[derive(Clone)]
struct Field<'a>(&'a Value, String);

impl<'a> Field<'a> {
    fn get(&self, key: &str) -> Self {
        Self(&self.0[key], format!("{}.{key}", self.1).trim_start_matches('.').into())
    }

    fn given(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }

    fn number<T: TryFrom<u64>>(&self) -> Result<T, BundleError> {
        number(self.0)
            .and_then(|number| number.try_into().ok())
            .ok_or(BundleError::Field(self.1.clone(), "a number that fits"))
    }

    fn text(&self) -> Result<&'a str, BundleError> {
        self.0.as_str().ok_or(BundleError::Field(self.1.clone(), "text"))
    }

    fn items(&self) -> Result<Vec<Self>, BundleError> {
        let items = self.0.as_array().ok_or(BundleError::Field(self.1.clone(), "a list"))?;
        Ok(items
            .iter()
            .enumerate()
            .map(|(index, item)| Self(item, format!("{}[{index}]", self.1)))
            .collect())
    }
}

struct Reader<'a> {
    folder: &'a Path,
    buffers: Buffers,
    occupancy: Occupancy,
    origin: FileOrigin,
    records: Vec<Record>,
    caveats: Vec<Caveat>,
    first_ticks: Option<u64>,
}

/// Converts the bundle whose description is at `path`. `supplied` stand in for modules it lacks.
pub fn import(
    path: &Path,
    supplied: Vec<Arc<Binary>>,
    write: &mut dyn FnMut(&Event) -> io::Result<()>,
) -> Result<(), BundleError> {
    let description = parse(path)?;
    let (root, folder) =
        (Field(&description, String::new()), path.parent().unwrap_or(Path::new("")));
    let processor = processor(&root)?;
    let buffers =
        Buffers::new(Setting { processor, compresses_returns: true, ..Setting::default() })?;
    let (origin, (mut occupancy, records, caveats)) =
        (FileOrigin { supplied, ..FileOrigin::default() }, <(Occupancy, _, _)>::default());
    occupancy.keeps_all = true;
    let mut reader =
        Reader { folder, buffers, occupancy, origin, records, caveats, first_ticks: None };
    // A process that has called `exec` is there twice, and only times tell its programs apart.
    let mut earliest = None;
    for process in root.get("processes").items()? {
        let first = reader.records.len();
        reader.add_process(&process)?;
        let time_ns = reader.first_ticks.take().map(|ticks| processor.time_ns(ticks));
        reader.records[first..].iter_mut().for_each(|record| record.time_ns = time_ns.unwrap_or(0));
        earliest = [earliest, time_ns].into_iter().flatten().min();
    }
    for cpu in root.get("cpus").given().map(|cpus| cpus.items()).transpose()?.unwrap_or_default() {
        let id = cpu.get("id").number()?;
        reader.add_packets(Owner::Cpu(id), &cpu.get("iptTrace"))?;
        reader.add_switches(id, &cpu.get("contextSwitchTrace"))?;
    }

    write(
        &Session { recorder: "LLDB".into(), target: "a trace bundle".into(), ..Session::default() }
            .into(),
    )?;
    let mut converter = Converter::of_file(reader.origin, Procfs::default(), Arch::X86_64);
    converter.expect_flow();
    let start_ns =
        reader.first_ticks.map(|ticks| processor.time_ns(ticks)).or(earliest).unwrap_or(0);
    reader.records.order_by_key(|record| record.time_ns);
    for record in reader.records {
        converter.convert(Record { time_ns: record.time_ns.max(start_ns), ..record });
    }
    converter.convert_flow(&reader.buffers, &reader.occupancy, false, write)?;
    let (time_ns, end_ns) = (converter.elapsed_ns(), converter.now_ns());
    let mut events = Vec::from_iter(reader.caveats.into_iter().map(Event::from));
    events.extend(converter.finish(end_ns));
    events.push(Finish { time_ns, ..Finish::default() }.into());
    Ok(events.iter().try_for_each(write)?)
}

fn processor(root: &Field) -> Result<Processor, BundleError> {
    let (cpu, mut processor) = (root.get("cpuInfo"), Processor::default());
    if cpu.get("vendor").text()? == "GenuineIntel" {
        (processor.family, processor.model) =
            (cpu.get("family").number()?, cpu.get("model").number()?);
        processor.stepping = cpu.get("stepping").number()?;
    }
    // A CPU's packets cannot be shared out without it.
    let conversion = root.get("tscPerfZeroConversion");
    if conversion.clone().given().or(root.get("cpus").given()).is_some() {
        (processor.time_multiplier, processor.time_shift) =
            (conversion.get("timeMult").number()?, conversion.get("timeShift").number()?);
        processor.time_zero = conversion.get("timeZero").number()?;
    }
    Ok(processor)
}

impl Reader<'_> {
    fn open(&self, name: &str) -> Result<File, BundleError> {
        let open = |name: &str| Root::default().open(&self.folder.join(name));
        open(name).or_else(|error| {
            open(&name.replace('\\', "/"))
                .map_err(|_| BundleError::File(self.folder.join(name), error))
        })
    }

    fn add_process(&mut self, process: &Field) -> Result<(), BundleError> {
        let (pid, modules) = (process.get("pid").number()?, process.get("modules").items()?);
        let program = modules
            .iter()
            .filter_map(|module| module.get("systemPath").text().ok())
            .find(|path| !path.contains(".so") && !path.starts_with('['));
        for (index, thread) in process.get("threads").items()?.into_iter().enumerate() {
            let tid = thread.get("tid").number()?;
            let name =
                thread.get("name").text().unwrap_or(base_name(program.unwrap_or_default())).into();
            self.records.push(Record {
                time_ns: 0,
                pid,
                tid,
                body: Body::Name { name, exec: index == 0 },
            });
            thread
                .get("iptTrace")
                .given()
                .map(|packets| self.add_packets(Owner::Thread(tid), &packets))
                .transpose()?;
        }
        let Some(&Record { tid, .. }) = self.records.last().filter(|record| record.pid == pid)
        else {
            return Ok(());
        };
        for module in modules {
            let (path, address) =
                (module.get("systemPath").text()?, module.get("loadAddress").number::<u64>()?);
            let Some(binary) =
                self.load(path, module.get("file").given().map(|file| file.text()).transpose()?)
            else {
                continue;
            };
            let bias = address.wrapping_sub(binary.extent().0.start);
            let file = FileIdentity {
                path: path.into(),
                build_id: binary.build_id().into(),
                inode: self.origin.supplied.len() as u64,
            };
            for (range, offset) in binary.code_segments() {
                let (start, end) = (range.start.wrapping_add(bias), range.end.wrapping_add(bias));
                let map = Map {
                    start,
                    end,
                    offset,
                    file: file.clone(),
                    executable: true,
                    accessible: true,
                    in_kernel: false,
                };
                self.records.push(Record { time_ns: 0, pid, tid, body: Body::Map(Box::new(map)) });
            }
            self.origin.bundled.insert(file, binary.clone());
            self.origin.supplied.push(binary);
        }
        Ok(())
    }

    /// A module that is missing leaves gaps, and need not keep the rest from being read.
    fn load(&mut self, path: &str, file: Option<&str>) -> Option<Arc<Binary>> {
        let name = file.unwrap_or(path);
        let parse = |file| {
            Binary::parse(Bytes::map(&file)?, path.into(), Arc::default()).map_err(io::Error::other)
        };
        let loaded = self.open(name).and_then(|file| {
            parse(file).map_err(|error| BundleError::File(self.folder.join(name), error))
        });
        let supplied = || {
            self.origin
                .supplied
                .iter()
                .find(|binary| binary.path().file_name() == Path::new(path).file_name())
                .cloned()
        };
        match loaded.map(Arc::new).or_else(|error| supplied().ok_or(error)) {
            Ok(binary) => return Some(binary),
            Err(error) => self.caveats.push(Caveat::BundleLacksModule { cause: error.to_string() }),
        }
        None
    }

    fn add_packets(&mut self, owner: Owner, name: &Field) -> Result<(), BundleError> {
        let (mut file, mut bytes, mut is_first) = (self.open(name.text()?)?, Vec::new(), true);
        while (&mut file).take(1 << 20).read_to_end(&mut bytes)? > 0 {
            let own = first_stamp(&bytes).filter(|_| std::mem::take(&mut is_first));
            self.first_ticks = [self.first_ticks, own].into_iter().flatten().min();
            self.buffers.add(owner, &std::mem::take(&mut bytes))?;
        }
        Ok(())
    }

    /// They are the kernel's records, which end with the thread and the time.
    fn add_switches(&mut self, cpu: u32, name: &Field) -> Result<(), BundleError> {
        let (mut file, mut header) = (BufReader::new(self.open(name.text()?)?), [0; 8]);
        while file.read_exact(&mut header).is_ok() {
            let mut fields = Cursor(&header);
            let (Some(kind), Some(flags), Some(size @ 8..)) =
                (fields.u32(), fields.u16(), fields.u16())
            else {
                break;
            };
            let mut body = vec![0; usize::from(size) - 8];
            file.read_exact(&mut body).unwrap_or_else(|_| body.clear());
            let mut trailer = Cursor(&body[body.len().saturating_sub(16)..]);
            if let (record::SWITCH | record::SWITCH_CPU_WIDE, Some(pid), Some(tid), Some(time_ns)) =
                (kind, trailer.u32(), trailer.u32(), trailer.u64())
            {
                self.occupancy.note_turn(
                    cpu,
                    &Record { time_ns, pid, tid, body: Body::SwitchIn },
                    flags & misc::SWITCH_OUT == 0,
                );
            }
        }
        Ok(())
    }
}

fn first_stamp(bytes: &[u8]) -> Option<u64> {
    let mut rest = &bytes[find_sync(bytes)?..];
    loop {
        match Packet::read(rest)? {
            (Packet::Tsc(ticks), _) => return Some(ticks),
            (_, length) => rest = &rest[length..],
        }
    }
}
