//! LLDB's packets for tracing: today's, and those of its first server. Each holds JSON.

use std::collections::BTreeMap;

use coreglass_control::{Config, Error, Owner, Part, TraceId, part_at};
use coreglass_model::bytes::hex;
use coreglass_model::event::Processor;
use serde_json::{Value, json};

use super::{Failure, Reply, Server, needed, ok};
use crate::bundle::{conversion_of, identity_of, number};

const TYPE: &str = "intel-pt";
/// What the older packets call it.
const OLD_TYPE: u64 = 1;
const CPU_INFO: &str = "procfsCpuInfo";

/// By kind and owner. LLDB insists on getting just as many bytes as it was told of.
pub type Promised = BTreeMap<(String, Option<Owner>), Vec<u8>>;

/// A field that may be missing or null, but not of another type.
fn optional<T: TryFrom<u64>>(request: &Value, key: &str) -> Result<Option<T>, Failure> {
    let given = Some(&request[key]).filter(|value| !value.is_null());
    given.map(|value| needed(number(value).and_then(|whole| T::try_from(whole).ok()))).transpose()
}

fn required<T: TryFrom<u64>>(request: &Value, key: &str) -> Result<T, Failure> {
    needed(optional(request, key)?)
}

/// `None` is the whole process.
fn threads_of(request: &Value) -> Result<Vec<Option<u32>>, Failure> {
    let tid =
        |value: &Value| needed(number(value).and_then(|whole| u32::try_from(whole).ok())).map(Some);
    if request["tids"].is_null() {
        Ok(vec![None])
    } else {
        needed(request["tids"].as_array())?.iter().map(tid).collect()
    }
}

fn cpu_info(processor: &Processor) -> Vec<u8> {
    let (family, model, stepping) = identity_of(processor);
    format!("processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: {family}\nmodel\t\t: {model}\nstepping\t: {stepping}\n\n").into()
}

impl Server {
    pub(super) fn lldb_request(&mut self, text: &str) -> Reply {
        let (name, body) = text.split_once(':').unwrap_or((text, "{}"));
        if !name.starts_with("jLLDBTrace") && !name.starts_with("jTrace") {
            return Ok(Vec::new());
        }
        let request = &needed(serde_json::from_str::<Value>(body).ok().filter(Value::is_object))?;
        if !(request["type"].is_null() || request["type"] == TYPE || request["type"] == OLD_TYPE) {
            return Err(Error::Unsupported(format!(
                "there is no trace of the type {}",
                request["type"]
            ))
            .into());
        }
        match name {
            "jLLDBTraceSupported" => {
                Ok(json!({"name": TYPE, "description": "Intel Processor Trace, by coreglass"})
                    .to_string()
                    .into())
            }
            "jLLDBTraceStart" => self.start(request).map(ok),
            "jLLDBTraceStop" => self.stop(request).map(ok),
            "jLLDBTraceGetState" => Ok(self.state()?.to_string().into()),
            "jLLDBTraceGetBinaryData" => self.binary_data(request),
            _ => self.old_request(name, request),
        }
    }

    fn start(&mut self, request: &Value) -> Result<(), Failure> {
        let config = Config {
            per_cpu: request["perCpuTracing"] == true,
            timestamps: request["enableTsc"] == true,
            psb_period: optional(request, "psbPeriod")?,
            total_limit: optional(request, "processBufferSizeLimit")?,
            ..Config::of_size(required(request, "iptTraceSize")?)
        };
        let (traces, recorder) = self.subject.tracing();
        threads_of(request)?
            .into_iter()
            .try_for_each(|tid| Ok(traces.start(recorder, tid, config).map(drop)?))
    }

    fn stop(&mut self, request: &Value) -> Result<(), Failure> {
        let (pid, (traces, recorder)) = (self.subject.pid(), self.subject.tracing());
        for tid in threads_of(request)? {
            // Stopping the process ends the traces of single threads too.
            let ids = tid.map_or(traces.all.keys().copied().collect(), |tid| {
                Vec::from_iter(traces.id_of(Owner::Thread(tid)))
            });
            ids.first().ok_or(Error::NotTraced(tid.unwrap_or(pid)))?;
            ids.into_iter().try_for_each(|id| traces.stop(recorder, id, tid))?;
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Value, Failure> {
        let (traces, recorder) = self.subject.tracing();
        let (processor, promised) = (recorder.processor(), &mut self.promised);
        let mut promise = |kind: &str, owner, bytes: Vec<u8>| {
            let entry = json!({"kind": kind, "size": bytes.len()});
            promised.insert((kind.into(), owner), bytes);
            entry
        };
        let (mut threads, mut cpus) = (Vec::new(), Vec::new());
        for (&id, owner) in traces
            .all
            .iter()
            .flat_map(|(id, trace)| trace.owners.iter().map(move |&owner| (id, owner)))
        {
            let mut read = |kind, part| {
                traces
                    .read(recorder, id, Some(owner), part)
                    .map(|size| promise(kind, Some(owner), size))
            };
            match (owner, read("iptTrace", Part::Packets)?) {
                (Owner::Thread(tid), packets) => {
                    threads.push(json!({"tid": tid, "binaryData": [packets]}))
                }
                (Owner::Cpu(cpu), packets) => {
                    cpus.push(json!({"id": cpu, "binaryData": [packets, read("perfContextSwitchTrace", Part::Metadata)?]}));
                }
            }
        }
        if !cpus.is_empty() {
            threads.extend(
                recorder.threads().into_iter().map(|tid| json!({"tid": tid, "binaryData": []})),
            );
        }
        Ok(json!({
            "tracedThreads": threads,
            "processBinaryData": [promise(CPU_INFO, None, cpu_info(&processor))],
            "cpus": (!cpus.is_empty()).then_some(cpus),
            "warnings": Vec::from_iter(traces.warnings.values()),
            "tscPerfZeroConversion": (processor.time_multiplier > 0).then(|| conversion_of(&processor)),
            "usingCgroupFiltering": false,
        }))
    }

    fn binary_data(&mut self, request: &Value) -> Reply {
        let kind = needed(request["kind"].as_str())?;
        let tid = optional(request, "tid")?;
        let owner = optional(request, "cpuId")?.map(Owner::Cpu).or(tid.map(Owner::Thread));
        let key = (kind.to_owned(), owner.filter(|_| kind != CPU_INFO));
        if !self.promised.contains_key(&key) {
            self.state()?;
        }
        let missing = tid
            .filter(|_| kind == "iptTrace")
            .map_or(Error::Unsupported(format!("there is no such {kind}")), Error::NotTraced);
        let bytes = self.promised.get(&key).ok_or(missing)?;
        Ok(part_at(
            bytes,
            optional(request, "offset")?.unwrap_or(0),
            optional(request, "size")?.unwrap_or(usize::MAX),
        )?
        .into())
    }

    fn old_request(&mut self, name: &str, request: &Value) -> Reply {
        // It writes no thread as 0, or as all ones.
        let tid = optional::<u64>(request, "threadid")?.filter(|&tid| tid != 0 && tid != u64::MAX);
        let tid = tid.map(|tid| needed(u32::try_from(tid).ok())).transpose()?;
        let id = || required::<TraceId>(request, "traceid");
        let (traces, recorder) = self.subject.tracing();
        match name {
            "jTraceStart" => {
                let metadata_size = optional(request, "metabuffersize")?.unwrap_or(0);
                let config =
                    Config { metadata_size, ..Config::of_size(required(request, "buffersize")?) };
                Ok(format!("{:x}", traces.start(recorder, tid, config)?).into())
            }
            "jTraceStop" => Ok(traces.stop(recorder, id()?, tid).map(ok)?),
            "jTraceBufferRead" | "jTraceMetaRead" => {
                let part = if name == "jTraceMetaRead" { Part::Metadata } else { Part::Packets };
                let bytes = traces.read(recorder, id()?, tid.map(Owner::Thread), part)?;
                Ok(hex(part_at(
                    &bytes,
                    required(request, "offset")?,
                    required(request, "buffersize")?,
                )?)
                .into())
            }
            "jTraceConfigRead" => {
                let Config { buffer_size, metadata_size, .. } = traces.get(id()?, tid)?.config;
                let (family, model, stepping) = identity_of(&recorder.processor());
                let cpu = json!({"cpu_vendor": "GenuineIntel", "cpu_family": family, "cpu_model": model, "cpu_stepping": stepping});
                Ok(json!({"type": OLD_TYPE, "buffersize": buffer_size, "metabuffersize": metadata_size, "params": {TYPE: cpu}}).to_string().into())
            }
            _ => Ok(Vec::new()),
        }
    }
}
