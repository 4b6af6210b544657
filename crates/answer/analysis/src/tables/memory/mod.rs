//! Which data threads waited on: by object, code, thread, level, node or page.

mod controllers;
mod listing;
mod notes;

use coreglass_model::event::AddressOrigin;
use coreglass_model::order::Order;
use coreglass_model::table::{
    self, Cell, Column, Exactness, Jitter, KeyPart, Sampling, Table, Unit,
};
use foldhash::HashMap;
pub use notes::{caveats, findings};

use crate::Selection;
use crate::accesses::{Cost, Entry, Evidence, ObjectName};
use crate::catalog::lines::Line;
use crate::frames::Named;
use crate::tables::weight_of;

const NOT_MEASURED: &str = "not measured";

const NAME: Column = Column::text("name");
const KIND: Column = Column::text("kind");
const SHARE: Column = Column::share("share", Exactness::Sampled).shown("share");
const LOADS: Column = Column::count("loads", Exactness::Sampled);
const STORES: Column = Column::count("stores", Exactness::Sampled);
const LATENCY: Column = Column::of("latency_cycles", Unit::Cycles).known(Exactness::Sampled);
const REMOTE_SHARE: Column = Column::share("remote_share", Exactness::Sampled);
const FIRST_MISSES: Column = Column::count("l1_misses", Exactness::Simulated).compared_with(
    1,
    "l1 misses",
    Jitter::Placement,
);
const LAST_MISSES: Column = Column::count("last_level_misses", Exactness::Simulated).compared_with(
    2,
    "last level misses",
    Jitter::Placement,
);

const FETCH_MISSES: [Column; 2] = [
    Column::count("instruction_misses", Exactness::Simulated).shown("I1 misses"),
    Column::count("instruction_last_level_misses", Exactness::Simulated),
];

/// The columns that are exported for SQL.
pub const EXPORTED: [Column; 9] =
    [NAME, KIND, SHARE, LOADS, STORES, LATENCY, REMOTE_SHARE, FIRST_MISSES, LAST_MISSES];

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
    function: Named<'a>,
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
    /// Those of instructions, in the first level and in the last.
    fetch_misses: [u64; 2],
}

impl MemoryKey {
    fn row<'a>(self, selection: &Selection<'a>, entry: &Entry, object: ObjectName<'a>) -> Row<'a> {
        let (none, thread) = (Row::default(), entry.thread);
        let frame = || selection.frames.at(entry.instruction)[0];
        let function = || Named::from(&frame());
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
        let (pid, tid) = (Column::id("pid").shown("pid"), Column::id("tid").shown("tid"));
        let object = Column::text("object").shown("object");
        match self {
            Self::Function => ("function", vec![Column::text("module").shown("module")]),
            Self::Line => {
                let function = Column::text("function").shown("function");
                ("line", vec![function, object, Column::text("file"), Column::id("line")])
            }
            Self::Thread => ("thread", vec![pid, tid]),
            Self::Level => ("level", vec![]),
            Self::ThreadLevel => {
                let share =
                    Column::share("thread_share", Exactness::Sampled).shown("of its accesses");
                (
                    "thread",
                    vec![Column::id("pid"), tid, Column::text("level").shown("level"), share],
                )
            }
            Self::Node => ("node", vec![Column::id("node")]),
            Self::Page => ("page", vec![Column::id("pid"), object]),
            _ => {
                let sampled = Column::flag("sampled").shown_if(any_sampled, "sampled");
                ("object", vec![KIND, Column::text("module"), sampled])
            }
        }
    }

    /// A page's address means nothing in another run.
    fn parts(self, selection: &Selection, row: &Row) -> Vec<KeyPart> {
        let thread = selection.catalog.thread_name(row.thread).into();
        match self {
            Self::Function => vec![row.function.key()],
            Self::Line => vec![
                KeyPart::Name(row.line.to_string()),
                row.function.key(),
                row.object.key.clone(),
            ],
            Self::Thread => vec![thread],
            Self::Level => vec![row.level.into()],
            Self::ThreadLevel => vec![thread, row.level.into()],
            Self::Node => vec![KeyPart::Name(node_name(row.node))],
            Self::Page => Vec::new(),
            _ => vec![row.object.key.clone()],
        }
    }

    /// The name, and the cells for [`Self::columns`]. `of_thread` is the cost of the row's whole thread.
    fn cells(
        self,
        selection: &Selection,
        row: Row,
        sum: &Sum,
        of_thread: &Cost,
    ) -> (String, Vec<Cell>) {
        let Row {
            function: Named { name: function, module, .. },
            line,
            level,
            node,
            page,
            object,
            ..
        } = row;
        let thread = selection.catalog.threads.get(&row.thread);
        let ids = [thread.map(|thread| thread.pid), thread.map(|thread| thread.tid)]
            .map(|id| id.map(Cell::Id).into());
        let thread = || selection.catalog.thread_name(row.thread).to_owned();
        match self {
            Self::Function => (function.into(), vec![module.into()]),
            Self::Line => {
                let known = Some(line).filter(|line| !line.file.is_empty());
                let (file, number) = known.map(|line| (line.file, Cell::Id(line.number))).unzip();
                let cells =
                    vec![function.into(), Cell::Text(object.text), file.into(), number.into()];
                (line.to_string(), cells)
            }
            Self::Thread => (thread(), ids.into()),
            Self::Level => (level.into(), vec![]),
            Self::ThreadLevel => {
                let share = Cell::share(sum.cost.accesses, of_thread.accesses);
                (thread(), ids.into_iter().chain([level.into(), share]).collect())
            }
            Self::Node => (node_name(node), vec![node.map(Cell::Id).into()]),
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

fn node_name(node: Option<u32>) -> String {
    node.map_or(NOT_MEASURED.into(), |node| format!("node {node}"))
}

/// The samples of loads and stores, as the basis of a table's shares.
pub(crate) fn sampling(selection: &Selection, samples: u64, total: f64) -> Sampling {
    let source =
        selection.profile.memory.sources.first().and_then(|id| selection.catalog.sources.get(id));
    Sampling { weight: source.map_or_else(|| selection.weight(), weight_of), samples, total }
}

/// From sampled or simulated accesses.
pub fn table(selection: &Selection, key: MemoryKey) -> Table {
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
    let (mut names, mut threads) = (HashMap::default(), HashMap::<u32, Cost>::default());
    let mut sums: HashMap<Row, Sum> = HashMap::default();
    for entry @ &Entry { object, origin, thread, cost, .. } in &entries {
        let name =
            names.entry((object, origin)).or_insert_with(|| selection.object_name(object, origin));
        let sum = sums.entry(key.row(selection, entry, name.clone())).or_default();
        sum.cost += cost;
        sum.is_sampled |=
            selection.catalog.objects.get(&object).is_some_and(|object| object.sampled);
        *threads.entry(thread).or_default() += cost;
    }
    let has_fetches = add_fetches(selection, key, &mut sums).is_some();
    let mut sums = Vec::from_iter(sums);
    sums.order_by(|(a_row, a), (b_row, b)| {
        let together = (key == MemoryKey::ThreadLevel).then(|| {
            threads[&b_row.thread]
                .accesses
                .total_cmp(&threads[&a_row.thread].accesses)
                .then(a_row.thread.cmp(&b_row.thread))
        });
        let larger = b.cost.weight.total_cmp(&a.cost.weight);
        let larger = larger.then(b.cost.stores_apart.total_cmp(&a.cost.stores_apart));
        together.unwrap_or(std::cmp::Ordering::Equal).then(larger).then(a_row.cmp(b_row))
    });
    let figures = Figures { evidence: selection.evidence(), whole, all_time };
    let (heading, own_columns) = key.columns(sums.iter().any(|(_, sum)| sum.is_sampled));
    let row = |(row, sum): (Row, Sum)| {
        let of_thread = threads.get(&row.thread).copied().unwrap_or_default();
        let parts = key.parts(selection, &row);
        let fetches =
            sum.fetch_misses.into_iter().filter(|_| has_fetches).map(Cell::Count).collect();
        let (name, own) = key.cells(selection, row, &sum, &of_thread);
        table::Row::keyed(
            parts,
            [vec![Cell::Text(name)], figures.cells(&sum.cost), own, fetches].concat(),
        )
    };
    let by = if key == MemoryKey::ThreadLevel { "thread and level" } else { heading };
    Table {
        view: "memory",
        title: format!("Memory by {by}"),
        method: notes::method(&figures, key),
        unit: notes::unit(&figures).into(),
        columns: [
            vec![NAME.shown(heading)],
            figures.columns(key),
            own_columns,
            FETCH_MISSES.into_iter().filter(|_| has_fetches).collect(),
        ]
        .concat(),
        rows: sums.into_iter().map(row).collect(),
        sampling: (!figures.is_simulated())
            .then(|| sampling(selection, whole.weighed_samples(), whole.weight)),
    }
}

/// `None` if they were not simulated, or the key is of data.
fn add_fetches<'a>(
    selection: &Selection<'a>,
    key: MemoryKey,
    sums: &mut HashMap<Row<'a>, Sum>,
) -> Option<()> {
    let memory = &selection.profile.memory;
    let caches = memory.caches.as_ref().filter(|caches| caches.instructions.is_some())?;
    matches!(key, MemoryKey::Function | MemoryKey::Thread).then_some(())?;
    for (&(thread, place), counts) in &memory.fetches {
        let frames = selection.frames.at(place);
        if selection.has_thread(thread) && selection.has_stack(&frames) {
            let row = match key {
                MemoryKey::Thread => Row { thread, ..Row::default() },
                _ => Row { function: Named::from(&frames[0]), ..Row::default() },
            };
            let beyond = |depth: usize| {
                counts.iter().skip(depth).fold(0, |sum: u64, &count| sum.saturating_add(count))
            };
            let [first, last] = &mut sums.entry(row).or_default().fetch_misses;
            (*first, *last) =
                (first.saturating_add(beyond(1)), last.saturating_add(beyond(caches.levels.len())));
        }
    }
    Some(())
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
        let shows_misses =
            self.has_caches() && !matches!(key, MemoryKey::Level | MemoryKey::ThreadLevel);
        let (share, counts) = match self.is_simulated() {
            true if self.has_caches() => (SHARE.known(Exactness::Simulated), Exactness::Exact),
            true => (SHARE.known(Exactness::Exact), Exactness::Exact),
            false => (SHARE.compared(0, "share"), Exactness::Sampled),
        };
        // Each event has its own rate, so their counts side by side would only mislead.
        let is_apart = self.whole.has_stores_apart();
        vec![
            share,
            LOADS.known(counts).shown_if(!is_apart, "loads"),
            STORES.known(counts).shown_if(!is_apart, "stores"),
            LATENCY.shown_if(self.evidence == Evidence::Hardware, "latency"),
            REMOTE_SHARE.shown_if(self.whole.placed[1] > 0.0 || key == MemoryKey::Node, "remote"),
            FIRST_MISSES.shown_if(shows_misses, "L1 misses"),
            LAST_MISSES.shown_if(shows_misses, "last-level misses"),
            Column::count("samples", Exactness::Sampled),
            Column::count("accesses", Exactness::Exact).compared(0, "accesses"),
            Column::share("count_share", counts),
            Column::share("time_share", Exactness::Sampled),
            Column::of("total_latency_cycles", Unit::Cycles).known(Exactness::Sampled),
            Column::share("store_share", Exactness::Sampled).shown_if(is_apart, "of stores"),
        ]
    }

    fn cells(&self, cost: &Cost) -> Vec<Cell> {
        let [local, remote] = cost.placed;
        vec![
            Cell::share(cost.weight, self.whole.weight),
            Cell::Count(cost.loads),
            Cell::Count(cost.stores),
            cost.latency.mean_cycles().map(Cell::Count).into(),
            Cell::share(remote, local + remote),
            self.has_caches().then_some(Cell::Count(cost.misses[0])).into(),
            self.has_caches().then_some(Cell::Count(cost.misses[1])).into(),
            (!self.is_simulated()).then_some(Cell::Count(cost.count)).into(),
            self.is_simulated().then_some(Cell::Count(cost.count)).into(),
            Cell::share(cost.accesses, self.whole.accesses),
            (self.evidence == Evidence::Computed)
                .then(|| Cell::share(cost.weight, self.all_time))
                .into(),
            cost.latency.sampled_cycles().map(Cell::Count).into(),
            Cell::share(cost.stores_apart, self.whole.stores_apart),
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
