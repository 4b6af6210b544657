//! `record --enclave`: loads the hook, and puts its log into the recording beside the samples.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};

use coreglass_enclave::log::{Pool, Resets};
use coreglass_enclave::{LOG_VARIABLE, NAME, SETTINGS_VARIABLE, library};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Enclave, EnclaveMode, Event};
use coreglass_perf::record::{Body, FileIdentity, Map, Record};
use coreglass_recorder::preload::Preload;
use coreglass_recorder::{Error, Run, Source};

/// What to measure of enclaves, beside their calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enclaves {
    /// Asynchronous exits.
    pub exits: Option<Exits>,
    /// Pages that leave and enter the EPC.
    pub paging: bool,
    /// Pages that are touched.
    pub working_set: bool,
}

/// How to measure asynchronous exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exits {
    /// A count for each call.
    Count,
    /// The time of each.
    Trace,
}

/// The capture thread's side, which answers SIGUSR1.
pub struct Resetter {
    /// Set if SIGUSR1 starts the working set afresh.
    resets: Option<Resets>,
    counts: Receiver<Vec<Event>>,
}

/// The writing thread's side. If that falls behind, the log fills and counts its loss.
pub struct Follower {
    pool: Pool,
    start_ns: u64,
    counts: Sender<Vec<Event>>,
    living: BTreeMap<u32, Enclave>,
    has_enclaves: bool,
    /// Simulated enclaves' code, until the records have reached the end of their making.
    maps: Vec<Record>,
}

impl Enclaves {
    pub(crate) fn prepare(self, preload: &mut Preload) -> io::Result<Pool> {
        let library = library()?;
        let (pool, file) = Pool::create()?;
        preload.add(NAME, library, LOG_VARIABLE, file)?;
        let keys = [
            ("CountAEX", self.exits.is_some()),
            ("TraceAEX", self.exits == Some(Exits::Trace)),
            ("TracePaging", self.paging),
            ("WorkingSet", self.working_set),
        ];
        let chosen = keys.iter().filter(|(_, is_on)| *is_on);
        preload.set(
            SETTINGS_VARIABLE,
            &String::from_iter(chosen.map(|(key, _)| format!("{key}=true\n"))),
        );
        Ok(pool)
    }
}

pub fn follow(pool: Pool, takes_signal: bool) -> (Resetter, Follower) {
    let (counted, counts) = mpsc::channel();
    let resetter = Resetter { resets: takes_signal.then(|| pool.resets()), counts };
    let (start_ns, living, maps) = Default::default();
    (resetter, Follower { pool, start_ns, counts: counted, living, has_enclaves: false, maps })
}

impl Source for Resetter {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        self.attend(run)
    }

    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        self.resets.iter().filter(|_| run.supervisor.take_mark()).for_each(Resets::ask);
        self.counts.try_iter().for_each(|events| run.supervisor.listener.show_working_set(events));
        Ok(())
    }
}

impl Follower {
    /// `start_ns` is the recording's time zero.
    pub fn start_at(&mut self, start_ns: u64) {
        self.pool.start_at(start_ns);
        self.start_ns = start_ns;
    }

    /// The log's new events. `records`, which reach to `complete_ns`, gain the enclaves' code.
    pub fn read(&mut self, records: &mut Vec<Record>, complete_ns: u64) -> Vec<Event> {
        let events = self.drain(u64::MAX);
        self.maps.iter().for_each(|map| name_code(records, map));
        self.maps.retain(|map| map.time_ns > complete_ns);
        events
    }

    /// The last events, up to `end_ns`.
    pub fn finish(mut self, end_ns: u64) -> Vec<Event> {
        let mut events = self.drain(end_ns);
        if !self.has_enclaves {
            events.push(Caveat::NoEnclave.into());
        }
        events
    }

    fn drain(&mut self, end_ns: u64) -> Vec<Event> {
        let (events, mut shown) = (self.pool.drain(end_ns), Vec::new());
        for event in &events {
            match event {
                Event::Enclave(enclave) if enclave.destroyed_ns.is_some() => {
                    self.living.remove(&enclave.id);
                }
                Event::Enclave(enclave) => {
                    self.has_enclaves = true;
                    self.maps.extend(code_of(enclave, self.start_ns));
                    self.living.insert(enclave.id, enclave.clone());
                }
                Event::EnclavePages(pages) if pages.is_reset => {
                    shown.extend(self.living.get(&pages.enclave).cloned().map(Event::from));
                    shown.push(event.clone());
                }
                _ => {}
            }
        }
        if !shown.is_empty() {
            // It fails only once capture has ended.
            let _ = self.counts.send(shown);
        }
        events
    }
}

/// An enclave runs before the hook can tell of it, so its name takes the place of the kernel's word
/// on that memory, or else holds from the first record.
fn name_code(records: &mut Vec<Record>, enclave: &Record) {
    let Body::Map(whole) = &enclave.body else { return };
    let mut is_placed = false;
    for record in records
        .iter_mut()
        .filter(|record| record.pid == enclave.pid && record.time_ns <= enclave.time_ns)
    {
        if matches!(&record.body, Body::Map(part) if part.executable && (whole.start..whole.end).contains(&part.start))
        {
            (record.body, is_placed) = (enclave.body.clone(), true);
        }
    }
    if !is_placed {
        let time_ns =
            records.first().map_or(enclave.time_ns, |first| first.time_ns.min(enclave.time_ns));
        records.insert(0, Record { time_ns, ..enclave.clone() });
    }
}

/// The simulator copies an enclave into anonymous memory, where the kernel cannot name it.
fn code_of(enclave: &Enclave, start_ns: u64) -> Option<Record> {
    let map = Map {
        start: enclave.start,
        end: enclave.start.checked_add(enclave.size)?,
        file: FileIdentity { path: enclave.path.clone().into(), ..FileIdentity::default() },
        executable: true,
        accessible: true,
        ..Map::default()
    };
    let is_known = enclave.mode() == EnclaveMode::Simulation && !enclave.path.is_empty();
    let (time_ns, pid) = (start_ns + enclave.created_ns, enclave.pid);
    (is_known && enclave.size > 0).then(|| Record {
        time_ns,
        pid,
        tid: pid,
        body: Body::Map(map.into()),
    })
}
