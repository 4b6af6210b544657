//! The rare entries of the log: enclaves, names, threads, signals and counts of pages.

use coreglass_model::bytes::Cursor;
use coreglass_model::caveat::{Caveat, Kind};
use coreglass_model::crossing::FIRST_THREAD;
use coreglass_model::event::{
    Bridge, CallKind, Enclave, EnclavePages, Event, Eviction, Signal, Thread, ThreadOrigin,
};
use coreglass_symbols::readable_name;
use foldhash::{HashMap, HashSet};

const PROCESS: u8 = 1;
const ENCLAVE: u8 = 2;
const DESTROYED: u8 = 3;
const ECALL: u8 = 4;
const OCALL: u8 = 5;
const ALLOW: u8 = 6;
const THREAD: u8 = 7;
const NAME: u8 = 8;
const THREAD_END: u8 = 9;
const SIGNAL: u8 = 10;
const EVICTION: u8 = 11;
const PAGES: u8 = 12;
const WARNING: u8 = 13;
const END: u8 = 14;

pub fn thread_of(stream: u32) -> u32 {
    FIRST_THREAD | stream
}

pub struct Note {
    kind: u8,
    pub time_ns: u64,
    numbers: Vec<u64>,
    pub texts: [String; 3],
}

impl Note {
    pub fn read(bytes: &mut Cursor) -> Option<Self> {
        let (kind, count) = (bytes.u8()?, bytes.u8()?);
        let time_ns = bytes.varint().filter(|&time_ns| time_ns < 1 << 62)?;
        let numbers = (0..count).map(|_| bytes.varint()).collect::<Option<_>>()?;
        Some(Self { kind, time_ns, numbers, texts: std::array::from_fn(|_| bytes.string()) })
    }

    pub fn is_process(&self) -> bool {
        self.kind == PROCESS
    }

    pub fn number(&self, index: usize) -> u64 {
        self.numbers.get(index).copied().unwrap_or(0)
    }

    /// A warning's number is `enum warning` of the hook. Some logs have only the words.
    fn caveat(&self) -> Caveat {
        let text = self.texts[0].clone();
        let kind = match self.number(0) {
            1 => Kind::EnclaveEventsMissing,
            2 => Kind::EnclavePagesDoubtful,
            3 => Kind::EnclaveFailed,
            4 => Kind::EnclaveSettings,
            _ => return Caveat::from_sentence(text),
        };
        Caveat::Worded { kind, text }
    }

    fn id(&self, index: usize) -> u32 {
        self.number(index) as u32
    }
}

/// What later notes add to, for as long as it lives.
#[derive(Default)]
pub struct Notes {
    pub has_end: bool,
    enclaves: HashMap<u32, Enclave>,
    with_allow_lists: HashSet<u32>,
    /// By enclave and ocall. They come from the enclave's file, before the ocalls are known.
    allowed: HashMap<(u32, u32), Vec<u32>>,
    origins: HashMap<u32, (ThreadOrigin, (u32, u32))>,
    /// By pid and tid.
    threads: HashMap<(u32, u32), u32>,
}

impl Notes {
    pub fn take(&mut self, note: Note, start_ns: u64, events: &mut Vec<Event>) {
        let (time_ns, first) = (note.time_ns.saturating_sub(start_ns), note.id(0));
        match note.kind {
            ENCLAVE => events.push(self.enclave(note, time_ns).into()),
            DESTROYED => {
                let ended = |enclave| Enclave { destroyed_ns: Some(time_ns), ..enclave }.into();
                events.extend(self.enclaves.remove(&first).map::<Event, _>(ended));
            }
            ECALL | OCALL => events.push(self.bridge(note).into()),
            ALLOW if note.numbers.len() == 1 => drop(self.with_allow_lists.insert(first)),
            ALLOW => self.allowed.entry((first, note.id(1))).or_default().push(note.id(2)),
            THREAD => events.push(self.thread(note, time_ns).into()),
            NAME => {
                let (pid, tid, [name, ..]) = (first, note.id(1), note.texts);
                let thread = self.threads.get(&(pid, tid)).map(|&id| Thread { id, pid, tid, name });
                events.extend(thread.map(Event::from));
            }
            THREAD_END => {
                if let Some((origin, task)) = self.origins.remove(&first) {
                    self.threads.remove(&task);
                    events.push(ThreadOrigin { end_ns: Some(time_ns), ..origin }.into());
                }
            }
            SIGNAL if note.time_ns >= start_ns => {
                let (tid, number, address) = (note.id(1), note.id(2), note.number(4));
                let code = note.numbers.get(3).map(|&code| code as i32);
                events.push(Signal { time_ns, pid: first, tid, number, code, address }.into());
            }
            EVICTION => {
                let eviction = |time_ns| Eviction { time_ns, enclave: first, page: note.number(1) };
                events.extend(note.number(2).checked_sub(start_ns).map(eviction).map(Event::from));
            }
            PAGES => events.push(Event::from(EnclavePages {
                time_ns,
                enclave: first,
                touched: note.number(1),
                resident: note.number(2),
                bound: note.id(3) as i32,
                resets: note.id(4),
                is_reset: note.number(5) != 0,
            })),
            WARNING => events.push(note.caveat().into()),
            END => self.has_end = true,
            _ => {}
        }
    }

    fn enclave(&mut self, note: Note, created_ns: u64) -> Enclave {
        let [path, without_exits, without_paging] = note.texts.clone();
        let enclave = Enclave {
            id: note.id(0),
            pid: note.id(1),
            eid: note.number(2),
            path,
            start: note.number(3),
            size: note.number(4),
            mode: note.id(5) as i32,
            epc_bytes: note.number(6),
            created_ns,
            destroyed_ns: None,
            without_exits,
            without_paging,
            has_allow_lists: self.with_allow_lists.remove(&note.id(0)),
        };
        self.enclaves.insert(enclave.id, enclave.clone());
        enclave
    }

    fn bridge(&mut self, note: Note) -> Bridge {
        let [symbol, file, table] = note.texts.clone();
        let (enclave, index, offset) = (note.id(0), note.id(1), note.number(2));
        let (bridge, prefix) = if note.kind == ECALL {
            (Bridge { is_private: note.number(3) != 0, ..Bridge::default() }, "sgx_".into())
        } else {
            let bridge = Bridge {
                kind: CallKind::Ocall.into(),
                address: note.number(3),
                allowed: self.allowed.remove(&(enclave, index)).unwrap_or_default(),
                ..Bridge::default()
            };
            (bridge, format!("{}_", source_name(&table).trim_start_matches("ocall_table_")))
        };
        let name = source_name(symbol.strip_prefix(&prefix).unwrap_or(&symbol)).into();
        Bridge { enclave, index, offset, name, symbol, file, ..bridge }
    }

    fn thread(&mut self, note: Note, start_ns: u64) -> ThreadOrigin {
        let [function, file, _] = note.texts.clone();
        let origin = ThreadOrigin {
            thread: thread_of(note.id(0)),
            start_ns,
            end_ns: None,
            pthread: note.number(3),
            creator_tid: note.id(4),
            function: readable_name(function.as_bytes()),
            file,
            address: note.number(5),
            offset: note.number(6),
        };
        let task = (note.id(1), note.id(2));
        self.threads.insert(task, origin.thread);
        self.origins.insert(note.id(0), (origin.clone(), task));
        origin
    }
}

/// Without what an optimiser adds, such as `.lto_priv.0`.
fn source_name(symbol: &str) -> &str {
    symbol.split('.').next().unwrap_or(symbol)
}
