//! The tables of calls: by call, enclave, caller and thread.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use coreglass_model::crossing::Call;
use coreglass_model::event::{CallKind, Enclave, EnclaveMode};
use coreglass_model::order::Order;
use coreglass_model::table::Exactness::{Exact, Measured};
use coreglass_model::table::{Cell, Column, Row, Table};

use super::Crossed;
use super::selected::time;
use super::stats::Stats;

const KIND: Column = Column::text("kind").shown("kind");
const NAME: Column = Column::text("name").shown("call");
const CALLS: Column = Column::count("calls", Exact).shown("calls").compared(1, "calls");
const TOTAL: Column = Column::time("total_ns", Measured).shown("total").compared(0, "total time");
const P50: Column = Column::time("p50_ns", Measured).shown("median");
const P95: Column = Column::time("p95_ns", Measured).shown("p95");
const P99: Column =
    Column::time("p99_ns", Measured).shown("p99").compared_by_largest(4, "p99 time");
const EXITS: Column = Column::count("aex", Measured);

/// The columns that are exported for SQL.
pub const EXPORTED: [Column; 8] = [NAME, KIND, CALLS, TOTAL, P50, P95, P99, EXITS];

const CALL_DETAILS: [Column; 17] = [
    Column::id("index"),
    Column::flag("private"),
    Column::time("mean_ns", Measured),
    Column::time("deviation_ns", Measured),
    Column::time("shortest_ns", Measured),
    Column::time("p75_ns", Measured),
    Column::time("longest_ns", Measured),
    Column::share("under_1us_share", Measured),
    Column::share("under_5us_share", Measured),
    Column::time("trimmed_mean_ns", Measured),
    Column::time("trimmed_deviation_ns", Measured),
    Column::share("trimmed_under_1us_share", Measured),
    Column::share("trimmed_under_5us_share", Measured),
    Column::share("trimmed_under_10us_share", Measured),
    Column::count("fewest_aex", Measured),
    Column::count("most_aex", Measured),
    Column::count("callers", Exact),
];

/// Some calls together.
#[derive(Default)]
struct Sum {
    /// By kind.
    calls: [u64; 2],
    distinct: [u64; 2],
    own_ns: [u64; 2],
    open: u64,
    exits: u64,
    page_ins: u64,
}

impl Crossed<'_, '_> {
    fn sum<'s>(&self, calls: impl Iterator<Item = (Call, &'s Stats)>) -> Sum {
        let mut sum = Sum::default();
        for (call, stats) in calls {
            let kind = call.kind as usize;
            sum.calls[kind] += stats.calls;
            sum.distinct[kind] += 1;
            // A worker's ecall lasts for as long as it polls for work.
            let own_ns = if self.is_internal(call) { 0 } else { stats.own_ns };
            sum.own_ns[kind] = sum.own_ns[kind].saturating_add(own_ns);
            sum.open += stats.open();
            sum.exits = sum.exits.saturating_add(stats.exits);
            sum.page_ins = sum.page_ins.saturating_add(stats.page_ins);
        }
        sum
    }

    fn hardware_columns(&self) -> [Column; 2] {
        [
            EXITS.shown_if(self.enclaves().any(|enclave| self.has_exits(enclave.id)), "AEX"),
            Column::count("page_ins", Measured)
                .shown_if(self.enclaves().any(|enclave| self.has_paging(enclave.id)), "page-ins")
                .compared(5, "page ins"),
        ]
    }

    pub(super) fn by_call(&self) -> Table {
        let shown = self.shown();
        let any = |count: fn(&Stats) -> u64| shown.iter().any(|(_, stats)| count(stats) > 0);
        let mut columns = vec![
            KIND,
            NAME,
            CALLS,
            TOTAL,
            Column::time("own_ns", Measured).shown("own"),
            P50,
            P95,
            P99,
            Column::share("under_10us_share", Measured).shown("<10 us"),
            Column::count("open", Exact).shown_if(any(Stats::open), "open"),
            Column::count("failed", Exact).shown_if(any(|stats| stats.failed), "failed"),
            Column::count("switchless", Exact)
                .shown_if(any(|stats| stats.switchless), "switchless"),
            Column::flag("internal")
                .shown_if(shown.iter().any(|&(call, _)| self.is_internal(call)), "SDK's"),
        ];
        columns.extend(self.hardware_columns());
        columns.push(self.enclave_column());
        columns.extend(CALL_DETAILS);
        Table {
            title: "Enclave calls".into(),
            method: "an ecall's time includes its crossing, and an ocall's does not; own time leaves out the calls inside".into(),
            columns,
            rows: shown.iter().map(|&(call, stats)| self.call_row(call, stats)).collect(),
            ..Table::default()
        }
    }

    fn call_row(&self, call: Call, stats: &Stats) -> Row {
        let lengths = &stats.lengths;
        let [p50, p75, p95, p99, longest] =
            lengths.histogram.percentiles([50, 75, 95, 99, 100]).map(time);
        let [under_1, under_5, under_10, ..] =
            lengths.under.0.map(|count| Cell::share(count as f64, lengths.count as f64));
        let (mean, deviation) = lengths.mean_and_deviation().unzip();
        let (trimmed_mean, trimmed_deviation) = lengths.trimmed_mean_and_deviation().unzip();
        let is_ecall = call.kind == CallKind::Ecall;
        let has_exits = is_ecall && self.has_exits(call.enclave);
        let (fewest, most) = stats.exit_range.filter(|_| has_exits).unzip();
        let is_private = self
            .bridge(call)
            .filter(|_| is_ecall && self.is_named(call))
            .map(|bridge| bridge.is_private);
        let mut row = vec![
            call.kind.name().into(),
            self.name(call).into(),
            Cell::Count(stats.calls),
            time(mean.map(|_| lengths.total_ns)),
            time(mean.map(|_| stats.own_ns)),
            p50,
            p95,
            p99,
            under_10,
            Cell::Count(stats.open()),
            Cell::Count(stats.failed),
            Cell::Count(stats.switchless),
            Cell::Flag(self.is_internal(call)),
            has_exits.then_some(Cell::Count(stats.exits)).into(),
            (is_ecall && self.has_paging(call.enclave))
                .then_some(Cell::Count(stats.page_ins))
                .into(),
            Cell::Id(call.enclave),
            Cell::Id(call.index),
            is_private.map(Cell::Flag).into(),
        ];
        row.extend([mean, deviation, lengths.shortest_ns].map(time));
        row.extend([p75, longest, under_1, under_5, time(trimmed_mean), time(trimmed_deviation)]);
        row.extend(
            lengths.trimmed_shares()[..3]
                .iter()
                .map(|&share| Cell::from(mean.map(|_| Cell::Share(share)))),
        );
        row.extend([fewest, most].map(|count| Cell::from(count.map(Cell::Count))));
        row.push(Cell::Count(stats.callers.keys().flatten().count() as u64));
        Row::keyed([self.name(call).into()], row)
    }

    pub(super) fn by_enclave(&self) -> Table {
        let mut evictions: BTreeMap<u32, u64> = BTreeMap::new();
        self.all
            .pages
            .iter()
            .for_each(|(&(id, _), page)| *evictions.entry(id).or_default() += page.evictions);
        let row = |enclave: &Enclave| {
            let (id, call) = (enclave.id, |kind, index| Call { enclave: enclave.id, kind, index });
            let calls =
                self.calls.range(call(CallKind::Ecall, 0)..=call(CallKind::Ocall, u32::MAX));
            let sum = self.sum(calls.map(|(&call, stats)| (call, stats)));
            let paging = |count| Cell::from(self.has_paging(id).then_some(Cell::Count(count)));
            let mode = match enclave.mode() {
                EnclaveMode::Unknown => None,
                EnclaveMode::Simulation => Some("simulation"),
                EnclaveMode::Hardware => Some("hardware"),
            };
            let mut row = vec![Cell::Id(id), mode.into(), Cell::Text(self.enclave_name(id))];
            row.extend(sum.calls.map(Cell::Count));
            row.extend(sum.own_ns.map(Cell::Nanoseconds));
            row.extend([
                self.has_exits(id).then_some(Cell::Count(sum.exits)).into(),
                paging(sum.page_ins),
                paging(evictions.get(&id).copied().unwrap_or(0)),
                (enclave.size > 0).then_some(Cell::Bytes(enclave.size)).into(),
                Cell::Id(enclave.pid),
            ]);
            row.extend([sum.distinct[0], sum.distinct[1], sum.open].map(Cell::Count));
            row.extend([Cell::Text(enclave.eid.to_string()), enclave.path.as_str().into()]);
            row.extend([Some(enclave.created_ns), enclave.destroyed_ns].map(time));
            Row::keyed([self.enclave_name(id).as_str().into()], row)
        };
        let [exits, page_ins] = self.hardware_columns();
        let first_pid = self.enclaves().next().map(|enclave| enclave.pid);
        let mut columns = vec![
            Column::id("enclave").shown("enclave"),
            Column::text("mode").shown("mode"),
            Column::text("name").shown("file"),
            Column::count("ecalls", Exact).shown("ecalls").compared(2, "ecalls"),
            Column::count("ocalls", Exact).shown("ocalls").compared(3, "ocalls"),
            Column::time("inside_ns", Measured).shown("inside"),
            Column::time("outside_ns", Measured).shown("in ocalls"),
            exits,
            page_ins,
            Column::count("evictions", Measured).shown_if(page_ins.heading.is_some(), "evictions"),
            Column::bytes("bytes", Exact).shown("size"),
            Column::id("pid")
                .shown_if(self.enclaves().any(|enclave| Some(enclave.pid) != first_pid), "pid"),
        ];
        let details = [
            Column::count("distinct_ecalls", Exact),
            Column::count("distinct_ocalls", Exact),
            Column::count("open", Exact),
            Column::text("eid"),
            Column::text("path"),
            Column::time("created_ns", Measured),
            Column::time("destroyed_ns", Measured),
        ];
        columns.extend(details);
        Table {
            title: "Enclaves".into(),
            columns,
            rows: self.enclaves().map(row).collect(),
            ..Table::default()
        }
    }

    pub(super) fn by_caller(&self) -> Table {
        let mut rows = Vec::new();
        for (call, stats) in self.shown() {
            let mut callers = Vec::from_iter(&stats.callers);
            callers.order_by_key(|&(caller, nested)| (Reverse(nested.calls), caller));
            rows.extend(callers.into_iter().map(|(caller, nested)| {
                let near = |count: u64| {
                    Cell::from(caller.map(|_| Cell::share(count as f64, nested.calls as f64)))
                };
                let inside = caller.map_or("[no call]", |caller| self.name(caller));
                Row::keyed(
                    [self.name(call).into(), inside.into()],
                    vec![
                        call.kind.name().into(),
                        self.name(call).into(),
                        inside.into(),
                        Cell::Count(nested.calls),
                        Cell::share(nested.calls as f64, stats.calls as f64),
                        Cell::Nanoseconds(nested.total_ns),
                        near(nested.from_start.near()),
                        near(nested.to_end.near()),
                        Cell::Id(call.enclave),
                    ],
                )
            }));
        }
        Table {
            title: "Enclave calls by caller".into(),
            method: "early and late are the shares within 20 us of the caller's start and end"
                .into(),
            columns: vec![
                KIND,
                NAME,
                Column::text("caller").shown("inside"),
                CALLS,
                Column::share("share", Measured).shown("share"),
                TOTAL,
                Column::share("early_share", Measured).shown("early"),
                Column::share("late_share", Measured).shown("late"),
                self.enclave_column(),
            ],
            rows,
            ..Table::default()
        }
    }

    pub(super) fn by_thread(&self) -> Table {
        let catalog = self.selection.catalog;
        let mut sums = Vec::from_iter(self.threads().map(|(id, thread)| {
            let calls = thread.calls.iter().map(|(call, stats)| (*call, stats));
            (id, thread, self.sum(calls.filter(|&(call, _)| self.is_wanted(call))))
        }));
        sums.order_by_key(|(.., sum)| Reverse(sum.own_ns[0].saturating_add(sum.own_ns[1])));
        let rows = sums.into_iter().map(|(id, thread, sum)| {
            let (task, origin) = (catalog.threads.get(&id), self.all.definitions.origins.get(&id));
            let mut row = vec![
                catalog.thread_name(id).into(),
                task.map(|thread| Cell::Id(thread.tid)).into(),
            ];
            row.extend(sum.calls.map(Cell::Count));
            row.extend(sum.own_ns.map(Cell::Nanoseconds));
            row.extend([
                Cell::Count(thread.waits.values().map(|waits| waits.until_wake.count).sum()),
                Cell::Count(sum.open),
                origin
                    .map(|origin| origin.function.as_str())
                    .filter(|name| !name.is_empty())
                    .into(),
                task.map(|thread| Cell::Id(thread.pid)).into(),
                origin
                    .filter(|origin| origin.creator_tid != 0)
                    .map(|origin| Cell::Id(origin.creator_tid))
                    .into(),
            ]);
            Row::keyed([catalog.thread_name(id).into()], row)
        });
        Table {
            title: "Enclave calls by thread".into(),
            columns: vec![
                Column::text("name").shown("thread"),
                Column::id("tid").shown("tid"),
                Column::count("ecalls", Exact).shown("ecalls").compared(2, "ecalls"),
                Column::count("ocalls", Exact).shown("ocalls").compared(3, "ocalls"),
                Column::time("inside_ns", Measured).shown("inside"),
                Column::time("outside_ns", Measured).shown("in ocalls"),
                Column::count("waits", Exact).shown("waits"),
                Column::count("open", Exact).shown("open"),
                Column::text("function").shown("started at"),
                Column::id("pid"),
                Column::id("creator_tid"),
            ],
            rows: rows.collect(),
            ..Table::default()
        }
    }
}
