//! Writes a recording as a database, in memory that does not grow with its calls.

use std::collections::BTreeMap;
use std::path::Path;

use coreglass_model::crossing::{Call, Step, StepReader};
use coreglass_model::event::{CallKind, Crossings, ENCLAVE_PAGE, Event, Thread, ThreadOrigin};
use coreglass_model::interface::Definitions;
use coreglass_model::order::Order;
use foldhash::{HashMap, HashSet};
use rusqlite::{Connection, params};

use super::{Result, kind};

const INDEXES: &str = "CREATE UNIQUE INDEX idx_events_id ON events (id);
                       CREATE INDEX idx_events_call_id ON events (call_id);";

/// A row of `events`.
#[derive(Clone, Copy, Default)]
struct Row<'a> {
    kind: i64,
    time_ns: u64,
    thread: i64,
    cpu: u32,
    other_thread: Option<i64>,
    argument: Option<i64>,
    start_function: Option<i64>,
    status: Option<i64>,
    name: Option<&'a str>,
    eid: Option<i64>,
    file: Option<&'a str>,
    range: Option<(i64, i64)>,
    index: Option<u32>,
    call_row: Option<i64>,
    exits: Option<i64>,
}

struct Open {
    call: Call,
    row: i64,
    exits: i64,
    wait_row: Option<i64>,
}

#[derive(Default)]
struct Track {
    open: Vec<Open>,
    cpu: u32,
}

/// A database being written.
pub struct Exporter<'a> {
    connection: Connection,
    definitions: &'a Definitions,
    eids: HashMap<u32, i64>,
    threads: HashMap<u32, i64>,
    /// By pid and tid.
    tasks: HashMap<(u32, u32), i64>,
    reader: StepReader,
    tracks: BTreeMap<u32, Track>,
    /// A wake's row names the wait's, and either may come first. Both are kept by waker and time.
    wakes: BTreeMap<(u32, u64), Row<'static>>,
    waits: HashMap<(u32, u64), i64>,
    end_ns: u64,
}

impl<'a> Exporter<'a> {
    /// Starts on an empty file. `threads` are those that cross boundaries.
    pub fn new(path: &Path, definitions: &'a Definitions, threads: &[&Thread]) -> Result<Self> {
        let connection = Connection::open(path)?;
        // The file takes its name only once it is whole.
        connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN;")?;
        connection.execute_batch(include_str!("schema.sql"))?;
        let mut threads = threads.to_vec();
        threads.order_by_key(|thread| (thread.tid != thread.pid, thread.id));
        let mut exporter = Self {
            connection,
            definitions,
            eids: HashMap::default(),
            threads: threads.iter().map(|thread| thread.id).zip(0..).collect(),
            tasks: threads.iter().map(|thread| (thread.pid, thread.tid)).zip(0..).collect(),
            reader: StepReader::default(),
            tracks: BTreeMap::new(),
            wakes: BTreeMap::new(),
            waits: HashMap::default(),
            end_ns: 0,
        };
        threads.into_iter().try_for_each(|thread| exporter.write_thread(thread))?;
        exporter.write_enclaves()?;
        Ok(exporter)
    }

    fn insert(&mut self, row: Row) -> Result<i64> {
        self.end_ns = self.end_ns.max(row.time_ns);
        let (start, end) = row.range.unzip();
        let insert =
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let Row { kind, thread, cpu, other_thread, argument, start_function, status, .. } = row;
        let Row { time_ns, name, eid, file, index, call_row, exits, .. } = row;
        Ok(self.connection.prepare_cached(insert)?.insert(params![
            kind,
            time_ns as i64,
            thread,
            cpu,
            other_thread,
            argument,
            start_function,
            status,
            name,
            eid,
            file,
            start,
            end,
            index,
            call_row,
            exits
        ])?)
    }

    fn write_thread(&mut self, thread: &Thread) -> Result<()> {
        let (id, unknown) = (self.threads[&thread.id], ThreadOrigin::default());
        let origin = self.definitions.origins.get(&thread.id).unwrap_or(&unknown);
        let has_start = origin.address != 0;
        self.connection.execute(
            "INSERT OR REPLACE INTO threads VALUES (?, ?, ?, ?, ?, ?, ?)",
            params![
                id,
                origin.pthread as i64,
                thread.name,
                origin.address as i64,
                has_start.then_some(&origin.function),
                has_start.then_some(&origin.file),
                has_start.then_some(origin.offset as i64)
            ],
        )?;
        let creator = self.tasks.get(&(thread.pid, origin.creator_tid)).copied();
        let row = Row {
            time_ns: origin.start_ns,
            thread: id,
            other_thread: Some(id),
            status: Some(0),
            ..Row::default()
        };
        if let Some(thread) = creator {
            let start_function = Some(origin.address as i64);
            self.insert(Row { kind: kind::THREAD_CREATOR, thread, start_function, ..row })?;
        }
        let of_creator = Row { other_thread: creator.or(Some(id)), ..row };
        self.insert(Row {
            kind: kind::THREAD_CREATION,
            argument: Some(0),
            status: None,
            ..of_creator
        })?;
        self.insert(Row { kind: kind::THREAD_NAME, name: Some(&thread.name), ..row })?;
        if let Some(time_ns) = origin.end_ns {
            self.insert(Row { kind: kind::THREAD_DESTRUCTION, time_ns, ..of_creator })?;
        }
        Ok(())
    }

    fn write_enclaves(&mut self) -> Result<()> {
        let mut taken = HashSet::default();
        for enclave in self.definitions.enclaves.values() {
            // On hardware each process counts its own from the same number.
            let eid = (0..)
                .map(|step| (enclave.eid as i64).wrapping_add(step))
                .find(|&eid| taken.insert(eid));
            self.eids.extend(eid.map(|eid| (enclave.id, eid)));
            let row = Row { time_ns: enclave.created_ns, eid, status: Some(0), ..Row::default() };
            let range =
                Some((enclave.start as i64, enclave.start.wrapping_add(enclave.size) as i64));
            self.insert(Row {
                kind: kind::ENCLAVE_CREATION,
                file: Some(&enclave.path),
                range,
                ..row
            })?;
            if let Some(time_ns) = enclave.destroyed_ns {
                self.insert(Row { kind: kind::ENCLAVE_DESTRUCTION, time_ns, ..row })?;
            }
        }
        for (call, bridge) in &self.definitions.bridges {
            let Some(eid) = self.eids.get(&call.enclave) else { continue };
            let (offset, address) = (bridge.offset as i64, bridge.address as i64);
            let prefix = if call.kind == CallKind::Ecall { "sgx" } else { "enclave" };
            let made_up = format!("{prefix}_{}", bridge.name);
            let symbol = if bridge.symbol.is_empty() { &made_up } else { &bridge.symbol };
            match call.kind {
                CallKind::Ecall => self.connection.execute(
                    "INSERT INTO ecalls VALUES (?, ?, ?, ?, ?)",
                    params![call.index, eid, offset, symbol, bridge.is_private],
                ),
                CallKind::Ocall => self.connection.execute(
                    "INSERT INTO ocalls VALUES (?, ?, ?, ?, ?, ?)",
                    params![call.index, eid, symbol, bridge.file, address, offset],
                ),
            }?;
        }
        Ok(())
    }

    fn page_address(&self, enclave: u32, page: u64) -> Option<i64> {
        let start = self.definitions.enclaves.get(&enclave)?.start;
        Some(start.wrapping_add(page.wrapping_mul(ENCLAVE_PAGE)) as i64)
    }

    /// Takes the recording's next event.
    pub fn add(&mut self, event: &Event) -> Result<()> {
        let row = match event {
            Event::Crossings(crossings) => return self.add_steps(crossings),
            Event::Signal(signal) => Row {
                kind: kind::SIGNAL,
                time_ns: signal.time_ns,
                thread: self.tasks.get(&(signal.pid, signal.tid)).copied().unwrap_or(0),
                argument: Some(signal.number.into()),
                status: signal.code.map(i64::from),
                ..Row::default()
            },
            Event::Eviction(eviction) => Row {
                kind: kind::PAGE_OUT,
                time_ns: eviction.time_ns,
                eid: self.eids.get(&eviction.enclave).copied(),
                argument: self.page_address(eviction.enclave, eviction.page),
                ..Row::default()
            },
            Event::Finish(finish) => {
                self.end_ns = self.end_ns.max(finish.time_ns);
                let Some(signal) = finish.signal else { return Ok(()) };
                Row {
                    kind: kind::SIGNAL,
                    time_ns: finish.time_ns,
                    argument: Some(signal.into()),
                    ..Row::default()
                }
            }
            _ => return Ok(()),
        };
        self.insert(row).map(drop)
    }

    fn add_steps(&mut self, crossings: &Crossings) -> Result<()> {
        let Some(&thread) = self.threads.get(&crossings.thread) else { return Ok(()) };
        let mut track = self.tracks.remove(&crossings.thread).unwrap_or_default();
        for (time_ns, step) in Vec::from_iter(self.reader.steps(crossings)) {
            let row = self.within(&track, time_ns, thread);
            self.add_step(&mut track, crossings.thread, step, row)?;
        }
        self.tracks.insert(crossings.thread, track);
        Ok(())
    }

    /// A row for something inside the innermost call.
    fn within(&self, track: &Track, time_ns: u64, thread: i64) -> Row<'static> {
        let open = track.open.last();
        let eid = open.and_then(|open| self.eids.get(&open.call.enclave)).copied();
        Row {
            time_ns,
            thread,
            cpu: track.cpu,
            eid,
            call_row: open.map(|open| open.row),
            ..Row::default()
        }
    }

    fn add_step(
        &mut self,
        track: &mut Track,
        thread: u32,
        step: Step,
        row: Row<'static>,
    ) -> Result<()> {
        match (step, track.open.last_mut()) {
            (Step::Enter { call, .. }, _) => {
                let kind = if call.kind == CallKind::Ecall { kind::ECALL } else { kind::OCALL };
                let (eid, index) = (self.eids.get(&call.enclave).copied(), Some(call.index));
                let row = self.insert(Row { kind, eid, index, argument: Some(0), ..row })?;
                track.open.push(Open { call, row, exits: 0, wait_row: None });
            }
            (Step::Return(status), Some(open)) => {
                let is_ecall = open.call.kind == CallKind::Ecall;
                let kind = if is_ecall { kind::ECALL_RETURN } else { kind::OCALL_RETURN };
                let exits = is_ecall.then_some(open.exits);
                self.insert(Row { kind, status: Some(status.into()), exits, ..row })?;
                track.open.pop();
            }
            (Step::Cpu(cpu), _) => track.cpu = cpu,
            (Step::Break, _) => track.open.clear(),
            (Step::Exit, Some(open)) => {
                open.exits += 1;
                self.insert(Row { kind: kind::EXIT, ..row })?;
            }
            (Step::Exits(count), Some(open)) => {
                open.exits = open.exits.saturating_add(count as i64)
            }
            (Step::PageIn(page), Some(open)) => {
                let argument = self.page_address(open.call.enclave, page);
                self.insert(Row { kind: kind::PAGE_IN, argument, call_row: None, ..row })?;
            }
            (Step::Wait, Some(open)) => {
                open.wait_row = Some(self.insert(Row { kind: kind::WAIT, ..row })?)
            }
            (Step::Wake, Some(_)) => {
                self.wakes.insert((thread, row.time_ns), Row { kind: kind::WAKE, ..row });
                self.pair((thread, row.time_ns))?;
            }
            (Step::Woken { waker, ago_ns }, Some(&mut Open { wait_row: Some(wait), .. })) => {
                let key = (waker, row.time_ns.saturating_sub(ago_ns));
                self.waits.insert(key, wait);
                self.pair(key)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn pair(&mut self, key: (u32, u64)) -> Result<()> {
        if self.waits.contains_key(&key)
            && let Some(wake) = self.wakes.remove(&key)
        {
            let argument = self.waits.remove(&key);
            self.insert(Row { argument, ..wake })?;
        }
        Ok(())
    }

    /// Ends the calls that are open as sgx-perf does, at `end_time`, which no real return has.
    pub fn finish(mut self) -> Result<()> {
        let end_ns = self.end_ns.saturating_add(1);
        for (thread, mut track) in std::mem::take(&mut self.tracks) {
            while !track.open.is_empty() {
                let row = self.within(&track, end_ns, self.threads[&thread]);
                self.add_step(&mut track, thread, Step::Return(0), row)?;
            }
        }
        for (key, value) in
            [("version", 1), ("start_time", 0), ("end_time", end_ns as i64), ("main_thread", 0)]
        {
            self.connection.execute("INSERT INTO general VALUES (?, ?)", params![key, value])?;
        }
        self.connection.execute_batch(&format!("{INDEXES} COMMIT;"))?;
        self.connection.close().map_err(|(_, error)| error.into())
    }
}
