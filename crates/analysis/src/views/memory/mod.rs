//! Which data threads waited on: by object, code, thread, level, node or page.

mod controllers;
mod listing;
mod notes;

use coreglass_model::event::AddressOrigin;
use coreglass_model::table::{Cell, Column, Table};
use foldhash::HashMap;
pub(crate) use notes::{findings, warnings};

use crate::Selection;
use crate::lines::Line;
use crate::memory::{Cost, Entry, Evidence, ObjectName};

const NOT_MEASURED: &str = "not measured";

/// What a row of the memory view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKey {
    /// A global, a heap site, a stack or a mapping.
    Object,
    /// The function that made the access.
    Function,
    /// Its source line, with the object.
    Line,
    /// A thread.
    Thread,
    /// The cache or memory that served it.
    Level,
    /// A thread and a level.
    ThreadLevel,
    /// The NUMA node that the data is on.
    Node,
    /// A page.
    Page,
    /// A single sample.
    Sample,
    /// A memory controller.
    Controller,
}

/// The fields that a key does not use stay at their defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Row<'a> {
    thread: u32,
    pid: u32,
    function: (&'a str, Option<&'a str>),
    line: Line<'a>,
    level: &'a str,
    node: Option<u32>,
    page: Option<u64>,
    object: ObjectName<'a>,
}

#[derive(Default)]
struct Sum {
    cost: Cost,
    /// Some of it is in blocks whose site was estimated.
    is_sampled: bool,
}

impl MemoryKey {
    fn row<'a>(self, selection: &Selection<'a>, entry: &Entry, object: ObjectName<'a>) -> Row<'a> {
        let (none, thread) = (Row::default(), entry.thread);
        let frame = || selection.frames.at(entry.instruction)[0];
        let function = || (frame().name, frame().module);
        let level = entry.level.unwrap_or(NOT_MEASURED);
        match self {
            Self::Function => Row { function: function(), ..none },
            Self::Line => Row { function: function(), line: frame().line, object, ..none },
            Self::Thread => Row { thread, ..none },
            Self::Level => Row { level, ..none },
            Self::ThreadLevel => Row { thread, level, ..none },
            Self::Node => Row { node: entry.node, ..none },
            Self::Page => {
                Row { pid: selection.catalog.pid(thread), page: entry.page, object, ..none }
            }
            _ => Row { object, ..none },
        }
    }

    /// The heading of the name, and the columns that only this key has.
    fn columns(self, any_sampled: bool) -> (&'static str, Vec<Column>) {
        let (pid, tid) = (Column::shown("pid", "pid"), Column::shown("tid", "tid"));
        let object = Column::shown("object", "object");
        match self {
            Self::Function => ("function", vec![Column::shown("module", "module")]),
            Self::Line => {
                let function = Column::shown("function", "function");
                ("line", vec![function, object, Column::detail("file"), Column::detail("line")])
            }
            Self::Thread => ("thread", vec![pid, tid]),
            Self::Level => ("level", vec![]),
            Self::ThreadLevel => {
                let share = Column::shown("thread_share", "of its accesses");
                ("thread", vec![Column::detail("pid"), tid, Column::shown("level", "level"), share])
            }
            Self::Node => ("node", vec![Column::detail("node")]),
            Self::Page => ("page", vec![Column::detail("pid"), object]),
            _ => {
                let sampled = Column { key: "sampled", heading: any_sampled.then_some("sampled") };
                ("object", vec![Column::detail("kind"), Column::detail("module"), sampled])
            }
        }
    }

    /// The name, and the cells for [`Self::columns`]. `thread_count` is of all the row's thread's.
    fn cells(
        self,
        selection: &Selection,
        row: Row,
        sum: &Sum,
        thread_count: u64,
    ) -> (String, Vec<Cell>) {
        let Row { function: (function, module), line, level, node, page, object, .. } = row;
        let thread = selection.catalog.threads.get(&row.thread);
        let ids =
            [thread.map(|it| it.pid), thread.map(|it| it.tid)].map(|id| id.map(Cell::Id).into());
        let thread = || selection.catalog.thread_name(row.thread).to_owned();
        match self {
            Self::Function => (function.into(), vec![module.into()]),
            Self::Line => {
                let known = Some(line).filter(|line| !line.file.is_empty());
                let (file, number) = known.map(|it| (it.file, Cell::Id(it.number))).unzip();
                let cells =
                    vec![function.into(), Cell::Text(object.text), file.into(), number.into()];
                (line.to_string(), cells)
            }
            Self::Thread => (thread(), ids.into()),
            Self::Level => (level.into(), vec![]),
            Self::ThreadLevel => {
                let share = Cell::share(sum.cost.count as f64, thread_count as f64);
                (thread(), ids.into_iter().chain([level.into(), share]).collect())
            }
            Self::Node => {
                let name = node.map_or(NOT_MEASURED.into(), |node| format!("node {node}"));
                (name, vec![node.map(Cell::Id).into()])
            }
            Self::Page => {
                let name = page.map_or("[no address]".into(), |page| format!("{page:#x}"));
                (name, vec![Cell::Id(row.pid), Cell::Text(object.text)])
            }
            _ => {
                let cells =
                    vec![object.kind.into(), object.module.into(), Cell::Flag(sum.is_sampled)];
                (object.text, cells)
            }
        }
    }
}

pub(crate) fn table(selection: &Selection, key: MemoryKey) -> Table {
    match key {
        MemoryKey::Sample => listing::table(selection),
        MemoryKey::Controller => controllers::table(selection),
        _ => sums(selection, key),
    }
}

/// The selected accesses, their sum, and the weight of all that was sampled with them.
pub(crate) fn accesses(selection: &Selection) -> (Vec<Entry>, Cost, f64) {
    let mut entries = selection.accesses();
    let all_time = entries.iter().map(|entry| entry.cost.weight).sum();
    entries.retain(|entry| entry.origin != AddressOrigin::NoAccess);
    let mut whole = Cost::default();
    entries.iter().for_each(|entry| whole += entry.cost);
    (entries, whole, all_time)
}

fn sums(selection: &Selection, key: MemoryKey) -> Table {
    let (entries, whole, all_time) = accesses(selection);
    let (mut names, mut thread_counts) = (HashMap::default(), HashMap::<u32, u64>::default());
    let mut sums: HashMap<Row, Sum> = HashMap::default();
    for entry @ &Entry { object, origin, thread, cost, .. } in &entries {
        let name =
            names.entry((object, origin)).or_insert_with(|| selection.object_name(object, origin));
        let sum = sums.entry(key.row(selection, entry, name.clone())).or_default();
        sum.cost += cost;
        sum.is_sampled |= selection.catalog.objects.get(&object).is_some_and(|it| it.sampled);
        let count = thread_counts.entry(thread).or_default();
        *count = count.saturating_add(cost.count);
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by(|(a_row, a), (b_row, b)| {
        let together = (key == MemoryKey::ThreadLevel).then(|| {
            thread_counts[&b_row.thread]
                .cmp(&thread_counts[&a_row.thread])
                .then(a_row.thread.cmp(&b_row.thread))
        });
        let larger = b.cost.weight.total_cmp(&a.cost.weight);
        together.unwrap_or(std::cmp::Ordering::Equal).then(larger).then(a_row.cmp(b_row))
    });
    let figures = Figures { evidence: selection.evidence(), whole, all_time };
    let (heading, own_columns) = key.columns(sums.iter().any(|(_, sum)| sum.is_sampled));
    let row = |(row, sum): (Row, Sum)| {
        let thread_count = thread_counts.get(&row.thread).copied().unwrap_or(0);
        let (name, own) = key.cells(selection, row, &sum, thread_count);
        [vec![Cell::Text(name)], figures.cells(&sum.cost), own].concat()
    };
    let by = if key == MemoryKey::ThreadLevel { "thread and level" } else { heading };
    Table {
        view: "memory",
        title: format!("Memory by {by}"),
        method: notes::method(&figures, key),
        unit: notes::unit(&figures).into(),
        columns: [vec![Column::shown("name", heading)], figures.columns(key), own_columns].concat(),
        rows: sums.into_iter().map(row).collect(),
    }
}

/// What the numbers of every key are made from.
struct Figures<'a> {
    evidence: Evidence<'a>,
    whole: Cost,
    all_time: f64,
}

impl Figures<'_> {
    fn is_simulated(&self) -> bool {
        matches!(self.evidence, Evidence::Simulated(_))
    }

    fn has_caches(&self) -> bool {
        matches!(self.evidence, Evidence::Simulated(caches) if !caches.levels.is_empty())
    }

    fn columns(&self, key: MemoryKey) -> Vec<Column> {
        let column =
            |key, heading, is_shown: bool| Column { key, heading: is_shown.then_some(heading) };
        let shows_misses =
            self.has_caches() && !matches!(key, MemoryKey::Level | MemoryKey::ThreadLevel);
        vec![
            Column::shown("share", "share"),
            Column::shown("loads", "loads"),
            Column::shown("stores", "stores"),
            column("latency_cycles", "latency", self.evidence == Evidence::Hardware),
            column("remote_share", "remote", self.whole.placed[1] > 0 || key == MemoryKey::Node),
            column("l1_misses", "L1 misses", shows_misses),
            column("last_level_misses", "last-level misses", shows_misses),
            Column::detail("samples"),
            Column::detail("accesses"),
            Column::detail("count_share"),
            Column::detail("time_share"),
            Column::detail("total_latency_cycles"),
        ]
    }

    fn cells(&self, cost: &Cost) -> Vec<Cell> {
        let mean_latency =
            cost.latency_cycles.saturating_add(cost.timed / 2).checked_div(cost.timed);
        let [local, remote] = cost.placed.map(|count| count as f64);
        vec![
            Cell::share(cost.weight, self.whole.weight),
            Cell::Count(cost.loads),
            Cell::Count(cost.stores),
            mean_latency.map(Cell::Count).into(),
            Cell::share(remote, local + remote),
            self.has_caches().then_some(Cell::Count(cost.misses[0])).into(),
            self.has_caches().then_some(Cell::Count(cost.misses[1])).into(),
            (!self.is_simulated()).then_some(Cell::Count(cost.count)).into(),
            self.is_simulated().then_some(Cell::Count(cost.count)).into(),
            Cell::share(cost.count as f64, self.whole.count as f64),
            (self.evidence == Evidence::Computed)
                .then(|| Cell::share(cost.weight, self.all_time))
                .into(),
            mean_latency.map(|_| Cell::Count(cost.latency_cycles)).into(),
        ]
    }
}

/// What an access does, if that is known.
pub(crate) fn operation(reads: bool, writes: bool) -> Option<&'static str> {
    match (reads, writes) {
        (true, true) => Some("load and store"),
        (true, false) => Some("load"),
        (false, true) => Some("store"),
        (false, false) => None,
    }
}
