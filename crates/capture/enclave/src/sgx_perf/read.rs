//! Turns a database into a recording's events.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use coreglass_model::crossing::FIRST_THREAD;
use coreglass_model::event::{
    Bridge, CallKind, ENCLAVE_PAGE, Enclave, EnclaveMode, Event, Eviction, Finish, Session, Signal,
    Thread, ThreadOrigin,
};
use coreglass_model::interface::LIBRARY_OCALLS;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags, Row};

use super::{Error, RECORDER, Result, kind, read_steps};

const TABLES: [&str; 5] = ["general", "events", "threads", "ecalls", "ocalls"];
/// sgx-perf keeps neither the process's id nor its threads'.
const PID: u32 = 1;

pub(super) struct Database {
    connection: Connection,
    start_ns: i64,
    pub end_ns: u64,
    /// By eid.
    enclaves: BTreeMap<i64, Enclave>,
}

/// A value that is missing or of another type reads as none.
pub(super) fn integer(row: &Row, column: usize) -> Option<i64> {
    row.get_ref(column).ok()?.as_i64().ok()
}

pub(super) fn number(row: &Row, column: usize) -> i64 {
    integer(row, column).unwrap_or(0)
}

fn text(row: &Row, column: usize) -> String {
    let bytes = row.get_ref(column).unwrap_or(ValueRef::Null).as_bytes().unwrap_or_default();
    String::from_utf8_lossy(bytes).into_owned()
}

pub(super) fn thread_of(id: i64) -> u32 {
    FIRST_THREAD | id as u32
}

fn tid_of(id: i64) -> u32 {
    PID.wrapping_add(id as u32)
}

/// Reads the database at an absolute path.
pub fn import(path: &Path, write: &mut dyn FnMut(&Event) -> io::Result<()>) -> Result<()> {
    let mut database = Database::open(path)?;
    let mut events = Vec::new();
    database.read_enclaves()?;
    database.read_bridges(&mut events)?;
    database.read_threads(&mut events)?;
    let program = events.iter().find_map(|event| match event {
        Event::Bridge(bridge) if !bridge.file.is_empty() => Some(bridge.file.clone()),
        _ => None,
    });
    let target = program.unwrap_or_else(|| "a program under sgx-perf".into());
    write(&Session { recorder: RECORDER.into(), target, ..Session::default() }.into())?;
    let enclaves = database.enclaves.values().cloned().map(Event::from);
    enclaves.chain(events).try_for_each(|event| write(&event))?;
    database.read_rare_events(write)?;
    read_steps::read(&database, write)?;
    Ok(write(&Finish { time_ns: database.end_ns, ..Finish::default() }.into())?)
}

impl Database {
    fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.pragma_update(None, "trusted_schema", false)?;
        // A view of that name could run for ever.
        let is_table = "SELECT count(*) FROM sqlite_schema WHERE type = 'table' AND name = ?";
        for table in TABLES {
            if connection.query_row(is_table, [table], |row| row.get::<_, i64>(0))? == 0 {
                return Err(Error::NoTable(table));
            }
        }
        let mut database = Self { connection, start_ns: 0, end_ns: 0, enclaves: BTreeMap::new() };
        let mut general = BTreeMap::new();
        database.for_each("SELECT key, value FROM general", |row| {
            general.insert(text(row, 0), number(row, 1));
            Ok(())
        })?;
        if let Some(&version) = general.get("version").filter(|&&version| version != 1) {
            return Err(Error::Version(version));
        }
        database.start_ns = general.get("start_time").copied().unwrap_or(0);
        database.end_ns = database.time_ns(general.get("end_time").copied().unwrap_or(0));
        Ok(database)
    }

    pub fn for_each(&self, query: &str, mut visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        let mut statement = self.connection.prepare(query)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            visit(row)?;
        }
        Ok(())
    }

    pub fn time_ns(&self, time: i64) -> u64 {
        time.saturating_sub(self.start_ns).clamp(0, 1 << 61) as u64
    }

    pub fn enclave_id(&self, eid: i64) -> u32 {
        self.enclaves.get(&eid).map_or(0, |enclave| enclave.id)
    }

    pub fn page(&self, eid: i64, address: i64) -> u64 {
        let start = self.enclaves.get(&eid).map_or(0, |enclave| enclave.start);
        (address as u64).saturating_sub(start) / ENCLAVE_PAGE
    }

    fn read_enclaves(&mut self) -> Result<()> {
        use kind::{ENCLAVE_CREATION, ENCLAVE_DESTRUCTION, EXIT, PAGE_IN, PAGE_OUT};
        let mut enclaves = BTreeMap::new();
        // The zeros of a run that counted nothing look like those of one that found nothing.
        let query = format!(
            "SELECT eid, max(type = {EXIT} OR aex_count > 0), max(type IN ({PAGE_IN}, {PAGE_OUT}))
             FROM events WHERE eid IS NOT NULL AND NOT (type = {ENCLAVE_CREATION} AND return_value)
             GROUP BY eid ORDER BY min(time)"
        );
        self.for_each(&query, |row| {
            let eid = number(row, 0);
            // The simulator puts the process's id in the upper half.
            let mode = if eid >> 32 == 0 { EnclaveMode::Hardware } else { EnclaveMode::Simulation };
            let cause = |column| match mode {
                _ if number(row, column) != 0 => "",
                EnclaveMode::Simulation => "a simulated enclave has none",
                _ => "the database has none",
            };
            let enclave = Enclave {
                id: enclaves.len() as u32 + 1,
                pid: PID,
                eid: eid as u64,
                mode: mode.into(),
                without_exits: cause(1).into(),
                without_paging: cause(2).into(),
                ..Enclave::default()
            };
            enclaves.insert(eid, enclave);
            Ok(())
        })?;
        let query = format!(
            "SELECT eid, type, time, file_name, enclave_start, enclave_end FROM events
             WHERE type IN ({ENCLAVE_CREATION}, {ENCLAVE_DESTRUCTION})"
        );
        self.for_each(&query, |row| {
            let Some(enclave) = enclaves.get_mut(&number(row, 0)) else { return Ok(()) };
            let time_ns = self.time_ns(number(row, 2));
            if number(row, 1) == ENCLAVE_DESTRUCTION {
                enclave.destroyed_ns = Some(time_ns);
                return Ok(());
            }
            let (start, end) = (number(row, 4) as u64, number(row, 5) as u64);
            // With today's SDK, sgx-perf stores the size as both.
            (enclave.start, enclave.size) =
                if start < end { (start, end - start) } else { (0, end) };
            (enclave.path, enclave.created_ns) = (text(row, 3), time_ns);
            Ok(())
        })?;
        self.enclaves = enclaves;
        Ok(())
    }

    fn read_bridges(&self, events: &mut Vec<Event>) -> Result<()> {
        let bridge = |row: &Row| Bridge {
            enclave: self.enclave_id(number(row, 0)),
            index: number(row, 1) as u32,
            symbol: text(row, 2),
            offset: number(row, 3) as u64,
            ..Bridge::default()
        };
        self.for_each(
            "SELECT eid, id, symbol_name, symbol_address, is_private FROM ecalls",
            |row| {
                let ecall = bridge(row);
                let name = ecall.symbol.strip_prefix("sgx_").unwrap_or(&ecall.symbol).into();
                events.push(Bridge { name, is_private: number(row, 4) != 0, ..ecall }.into());
                Ok(())
            },
        )?;
        let mut ocalls = Vec::new();
        let query = "SELECT eid, id, symbol_name, symbol_address_normalized, symbol_file_name,
                     symbol_address FROM ocalls ORDER BY eid, id";
        self.for_each(query, |row| {
            let (file, address) = (text(row, 4), number(row, 5) as u64);
            ocalls.push(Bridge { kind: CallKind::Ocall.into(), file, address, ..bridge(row) });
            Ok(())
        })?;
        for ocalls in ocalls.chunk_by(|a, b| a.enclave == b.enclave) {
            let prefix = prefix_of(ocalls);
            let name = |bridge: &Bridge| {
                bridge.symbol.strip_prefix(prefix).unwrap_or(&bridge.symbol).to_owned()
            };
            events.extend(
                ocalls
                    .iter()
                    .map(|ocall| Event::from(Bridge { name: name(ocall), ..ocall.clone() })),
            );
        }
        Ok(())
    }

    fn read_threads(&self, events: &mut Vec<Event>) -> Result<()> {
        use kind::{THREAD_CREATION, THREAD_DESTRUCTION, THREAD_NAME};
        let mut threads = BTreeMap::new();
        let query = "SELECT id, pthread_id, name, start_address, start_symbol,
                     start_symbol_file_name, start_address_normalized FROM threads";
        self.for_each(query, |row| {
            let origin = ThreadOrigin {
                thread: thread_of(number(row, 0)),
                pthread: number(row, 1) as u64,
                address: number(row, 3) as u64,
                function: text(row, 4),
                file: text(row, 5),
                offset: number(row, 6) as u64,
                ..ThreadOrigin::default()
            };
            threads.insert(number(row, 0), (text(row, 2), origin));
            Ok(())
        })?;
        let query = format!(
            "SELECT type, time, involved_thread, other_thread, name FROM events
             WHERE type IN ({THREAD_CREATION}, {THREAD_DESTRUCTION}, {THREAD_NAME}) ORDER BY time"
        );
        self.for_each(&query, |row| {
            let (time_ns, own, other) =
                (self.time_ns(number(row, 1)), number(row, 2), number(row, 3));
            match (
                number(row, 0),
                threads.get_mut(if number(row, 0) == THREAD_NAME { &other } else { &own }),
            ) {
                (THREAD_CREATION, Some((_, origin))) => {
                    origin.start_ns = time_ns;
                    origin.creator_tid = if other == own { 0 } else { tid_of(other) };
                }
                (THREAD_DESTRUCTION, Some((_, origin))) => origin.end_ns = Some(time_ns),
                (_, Some((name, _))) => *name = text(row, 4),
                _ => {}
            }
            Ok(())
        })?;
        for (id, (name, origin)) in threads {
            let names = [name.as_str(), &origin.function, if id == 0 { "main" } else { "" }];
            let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or_default().into();
            events.extend([
                Thread { id: origin.thread, pid: PID, tid: tid_of(id), name }.into(),
                origin.into(),
            ]);
        }
        Ok(())
    }

    fn read_rare_events(&self, write: &mut dyn FnMut(&Event) -> io::Result<()>) -> Result<()> {
        use kind::{PAGE_OUT, SIGNAL};
        let query = format!(
            "SELECT type, time, involved_thread, arg, return_value, eid FROM events
             WHERE type IN ({SIGNAL}, {PAGE_OUT})"
        );
        self.for_each(&query, |row| {
            let (time_ns, argument, eid) =
                (self.time_ns(number(row, 1)), number(row, 3), number(row, 5));
            let event = if number(row, 0) == SIGNAL {
                let (tid, code) = (tid_of(number(row, 2)), integer(row, 4).map(|code| code as i32));
                Signal { time_ns, pid: PID, tid, number: argument as u32, code, address: 0 }.into()
            } else {
                Eviction { time_ns, enclave: self.enclave_id(eid), page: self.page(eid, argument) }
                    .into()
            };
            Ok(write(&event)?)
        })
    }
}

/// The EDL file's name and `_`, with which ocalls' symbols start. That name may have a `_` too.
fn prefix_of(ocalls: &[Bridge]) -> &str {
    let symbols = || ocalls.iter().map(|ocall| ocall.symbol.as_str());
    let known = symbols()
        .find_map(|symbol| LIBRARY_OCALLS.iter().find_map(|name| symbol.strip_suffix(name)));
    let before = |mark| symbols().find_map(|symbol: &str| Some(&symbol[..=symbol.find(mark)?]));
    known.or_else(|| before("_ocall")).or_else(|| before("_")).unwrap_or_default()
}
