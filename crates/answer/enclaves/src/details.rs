//! The tables of waits and of signals.

use std::cmp::Reverse;

use coreglass_model::event::Signal;
use coreglass_model::order::Order;
use coreglass_model::table::Exactness::{Exact, Measured};
use coreglass_model::table::{Cell, Column, Row, Table};
use foldhash::HashMap;

use super::Crossed;
use super::selected::time;

/// Linux's on x86-64, from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
                       CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

fn signal_name(number: u32) -> String {
    let name = number.checked_sub(1).and_then(|index| SIGNALS.split(' ').nth(index as usize));
    name.map_or_else(|| format!("signal {number}"), |name| format!("SIG{name}"))
}

impl Crossed<'_, '_> {
    pub(super) fn by_wait(&self) -> Table {
        let catalog = self.selection.catalog;
        let all = self.threads().flat_map(|(id, thread)| {
            thread.waits.iter().map(move |(&key, waits)| (id, key, waits))
        });
        let mut all = Vec::from_iter(
            all.filter(|(_, (ecall, _), _)| ecall.is_none_or(|call| self.is_wanted(call))),
        );
        all.order_by_key(|&(id, key, waits)| (Reverse(waits.blocked_ns), id, key));
        let tid = |id: Option<u32>| {
            Cell::from(
                id.and_then(|id| catalog.threads.get(&id)).map(|thread| Cell::Id(thread.tid)),
            )
        };
        let rows = all.into_iter().map(|(id, (ecall, waker), waits)| {
            let lengths = &waits.until_wake;
            let mut row = vec![
                ecall.map(|ecall| self.name(ecall)).into(),
                catalog.thread_name(id).into(),
                waker.map(|waker| catalog.thread_name(waker)).into(),
                tid(Some(id)),
                tid(waker),
                Cell::Count(lengths.count),
                Cell::Nanoseconds(waits.blocked_ns),
            ];
            row.extend(lengths.histogram.percentiles([50, 95]).map(time));
            row.extend(
                lengths.under.0.map(|count| Cell::share(count as f64, lengths.count as f64)),
            );
            row.push(ecall.map(|ecall| Cell::Id(ecall.enclave)).into());
            Row::keyed([ecall.map_or("[no call]", |ecall| self.name(ecall)).into()], row)
        });
        Table {
            title: "Waits for locks inside enclaves".into(),
            method: "percentiles and shares are of the time from a wait to its wake".into(),
            columns: vec![
                Column::text("name").shown("ecall"),
                Column::text("thread").shown("thread"),
                Column::text("waker").shown("woken by"),
                Column::id("tid").shown("tid"),
                Column::id("waker_tid").shown("waker"),
                Column::count("waits", Exact).shown("waits").compared(1, "waits"),
                Column::time("blocked_ns", Measured).shown("blocked").compared(0, "blocked time"),
                Column::time("p50_ns", Measured).shown("median"),
                Column::time("p95_ns", Measured).shown("p95"),
                Column::share("under_1us_share", Measured),
                Column::share("under_5us_share", Measured),
                Column::share("under_10us_share", Measured),
                Column::share("under_20us_share", Measured).shown("<20 us"),
                Column::share("under_100us_share", Measured),
                self.enclave_column(),
            ],
            rows: rows.collect(),
            ..Table::default()
        }
    }

    pub(super) fn by_signal(&self) -> Table {
        let (selection, finish) = (self.selection, self.selection.profile.finish.as_ref());
        let threads = HashMap::from_iter(
            selection.catalog.threads.values().map(|thread| (thread.tid, thread.id)),
        );
        let fatal = finish.and_then(|finish| {
            Some((
                Signal {
                    number: finish.signal? as u32,
                    time_ns: finish.time_ns,
                    ..Signal::default()
                },
                1,
            ))
        });
        let handled = self.all.signals.values().map(|&signal| (signal, false));
        let rows = handled.chain(fatal.map(|signal| (signal, true))).filter_map(
            |((signal, count), is_fatal)| {
                let thread = threads.get(&signal.tid).copied();
                let name = signal_name(signal.number);
                let row = vec![
                    name.as_str().into(),
                    thread.map(|id| selection.catalog.thread_name(id)).into(),
                    (!is_fatal).then_some(Cell::Id(signal.tid)).into(),
                    Cell::Count(count),
                    Cell::Nanoseconds(signal.time_ns),
                    Cell::Flag(is_fatal),
                    (signal.address != 0)
                        .then(|| Cell::Text(format!("{:#x}", signal.address)))
                        .into(),
                    Cell::Id(signal.number),
                    signal.code.map(|code| Cell::Text(code.to_string())).into(),
                ];
                (is_fatal || selection.has_thread(thread.unwrap_or(0)))
                    .then(|| Row::keyed([name.as_str().into()], row))
            },
        );
        Table {
            title: "Signals".into(),
            method: "those that the program handled, and one that killed it".into(),
            columns: vec![
                Column::text("name").shown("signal"),
                Column::text("thread").shown("thread"),
                Column::id("tid").shown("tid"),
                Column::count("count", Exact).shown("count").compared(0, "count"),
                Column::time("first_ns", Measured).shown("first at"),
                Column::flag("fatal").shown("fatal"),
                Column::text("address").shown("first address"),
                Column::id("number"),
                Column::text("code"),
            ],
            rows: rows.collect(),
            ..Table::default()
        }
    }
}
