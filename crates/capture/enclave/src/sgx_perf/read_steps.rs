//! Turns a database's rows of calls into each thread's steps.

use std::io;

use coreglass_model::crossing::{Call, Step, StepWriter};
use coreglass_model::event::{CallKind, Event};
use foldhash::HashMap;
use rusqlite::Row;

use super::Result;
use super::kind::{ECALL, ECALL_RETURN, EXIT, OCALL, OCALL_RETURN, PAGE_IN, WAIT, WAKE};
use super::read::{Database, integer, number, thread_of};

/// Each wait's row, with the thread that woke it and when.
type Wakes = HashMap<i64, (u32, u64)>;

struct Open {
    row: i64,
    traced_exits: u64,
    wake: Option<(u32, u64)>,
}

struct Track {
    thread: i64,
    writer: StepWriter,
    cpu: Option<i64>,
    open: Vec<Open>,
}

pub(super) fn read(
    database: &Database,
    write: &mut dyn FnMut(&Event) -> io::Result<()>,
) -> Result<()> {
    let mut wakes = Wakes::default();
    let query = format!("SELECT arg, involved_thread, time FROM events WHERE type = {WAKE}");
    database.for_each(&query, |row| {
        wakes.insert(number(row, 0), (thread_of(number(row, 1)), database.time_ns(number(row, 2))));
        Ok(())
    })?;
    let query = format!(
        "SELECT involved_thread, time, id, type, core, eid, call_id, call_event, return_value, aex_count, arg
         FROM events WHERE type = {PAGE_IN} OR type BETWEEN {ECALL} AND {EXIT} ORDER BY 1, 2, 3"
    );
    let mut flush =
        |track: &mut Track| track.writer.take().map_or(Ok(()), |writer| write(&writer.into()));
    let mut current: Option<Track> = None;
    database.for_each(&query, |row| {
        let thread = number(row, 0);
        current.take_if(|track| track.thread != thread).iter_mut().try_for_each(&mut flush)?;
        let writer = StepWriter::new(thread_of(thread));
        let track = current.get_or_insert(Track { thread, writer, cpu: None, open: Vec::new() });
        track.take(database, row, &wakes);
        if track.writer.is_full() {
            flush(track)?;
        }
        Ok(())
    })?;
    Ok(current.iter_mut().try_for_each(flush)?)
}

impl Track {
    fn take(&mut self, database: &Database, row: &Row, wakes: &Wakes) {
        let (time_ns, id, eid) = (database.time_ns(number(row, 1)), number(row, 2), number(row, 5));
        let step = match number(row, 3) {
            kind @ (ECALL | OCALL) => {
                let cpu = number(row, 4);
                if self.cpu.replace(cpu) != Some(cpu) {
                    self.writer.push(time_ns, Step::Cpu(cpu as u32));
                }
                self.open.push(Open { row: id, traced_exits: 0, wake: None });
                let kind = if kind == ECALL { CallKind::Ecall } else { CallKind::Ocall };
                let call =
                    Call { enclave: database.enclave_id(eid), kind, index: number(row, 6) as u32 };
                Step::Enter { call, is_switchless: false }
            }
            // sgx-perf makes up such a return for a call that is open at the end.
            ECALL_RETURN | OCALL_RETURN if time_ns == database.end_ns => return,
            ECALL_RETURN | OCALL_RETURN => match self.open.pop() {
                None => return,
                Some(open) if Some(open.row) == integer(row, 7) => {
                    self.before_return(
                        &open,
                        time_ns,
                        number(row, 9).clamp(0, u32::MAX.into()) as u64,
                    );
                    Step::Return(number(row, 8) as u32)
                }
                Some(_) => {
                    self.open.clear();
                    Step::Break
                }
            },
            WAIT => {
                self.open
                    .last_mut()
                    .into_iter()
                    .for_each(|open| open.wake = wakes.get(&id).copied());
                Step::Wait
            }
            WAKE => Step::Wake,
            PAGE_IN => Step::PageIn(database.page(eid, number(row, 10))),
            _ => {
                self.open.last_mut().into_iter().for_each(|open| open.traced_exits += 1);
                Step::Exit
            }
        };
        self.writer.push(time_ns, step);
    }

    fn before_return(&mut self, open: &Open, time_ns: u64, exits: u64) {
        if exits > open.traced_exits {
            self.writer.push(time_ns, Step::Exits(exits - open.traced_exits));
        }
        if let Some((waker, wake_ns)) = open.wake {
            self.writer
                .push(time_ns, Step::Woken { waker, ago_ns: time_ns.saturating_sub(wake_ns) });
        }
    }
}
