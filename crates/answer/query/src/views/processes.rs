//! The tree of a build or a script: what each process ran, and what that took.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use coreglass_analysis::{Basis, Filter, Selection};
use coreglass_model::event::Process;
use coreglass_model::order::{Order, ordered_map, ordered_set};
use coreglass_model::table::{Cell, Column, Exactness, Report, Row, Table};

use super::descriptor::{Key, Matching, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "processes",
    about: "Each process with its command line, wall time and CPU time, by process (a tree) or command",
    needs_function: false,
    keys: &[
        Key::new("process", |study| answer(study, tree)).matched(Matching::Never),
        Key::new("command", |study| answer(study, totals)),
    ],
};

/// What is deeper is indented no further.
const DEEPEST_INDENT: usize = 12;

/// The processes that the filters let through.
struct Family {
    /// By id, so that a parent comes before its children.
    processes: BTreeMap<u32, Process>,
    /// The pid of every process, by id.
    pids: BTreeMap<u32, u32>,
    end_ns: u64,
    cpu: Exactness,
}

impl Family {
    fn of(selection: &Selection) -> Self {
        let (profile, threads) = (selection.profile, selection.catalog.threads.values());
        let mut processes = profile.processes.clone();
        // A recording that is cut or old has only threads to show for some.
        let described = ordered_set(processes.values().map(|process| process.pid));
        let mut others = BTreeMap::new();
        for thread in
            threads.clone().filter(|thread| thread.pid != 0 && !described.contains(&thread.pid))
        {
            if thread.tid == thread.pid || !others.contains_key(&thread.pid) {
                others.insert(thread.pid, thread.name.clone());
            }
        }
        let last_id = processes.keys().next_back().copied().unwrap_or(0);
        for (id, (pid, name)) in (last_id..=u32::MAX).skip(1).zip(others) {
            processes.insert(id, Process { id, pid, name, ..Process::default() });
        }
        if let (Some(first), Some(finish)) = (processes.values_mut().next(), &profile.finish) {
            first.status =
                finish.signal.or(finish.exit_code.map(|code| code << 8)).or(first.status);
        }
        let pids = processes.values().map(|process| (process.id, process.pid)).collect();

        let (mut sampled_ns, mut cpu) = (selection.sampled_ns(), Exactness::Measured);
        for process in processes.values_mut().filter(|process| process.cpu_ns.is_none()) {
            process.cpu_ns = sampled_ns.as_mut().map(|all| all.remove(&process.pid).unwrap_or(0));
            cpu = if process.cpu_ns.is_some() { Exactness::Sampled } else { cpu };
        }
        // Between `fork` and `exec` a thread has its parent's name, so only its last entry counts.
        let last = ordered_map(threads.map(|thread| (thread.tid, thread)));
        let chosen = ordered_set(
            last.values().filter(|thread| selection.has_thread(thread.id)).map(|thread| thread.pid),
        );
        let Filter { window_ns, threads, .. } = &profile.filter;
        processes.retain(|_, process| {
            (process.start_ns.unwrap_or(0) < window_ns.end || window_ns.end == u64::MAX)
                && process.end_ns.is_none_or(|end_ns| end_ns >= window_ns.start)
                && (threads.is_empty()
                    || chosen.contains(&process.pid)
                    || threads.contains(&process.name))
        });
        Self { processes, pids, end_ns: profile.end_ns, cpu }
    }

    /// How much of the recording it lived for, unless only its threads tell of it.
    fn duration_ns(&self, process: &Process) -> Option<u64> {
        let is_known = process.start_ns.or(process.end_ns).is_some() || process.command.is_some();
        is_known.then(|| {
            process.end_ns.unwrap_or(self.end_ns).saturating_sub(process.start_ns.unwrap_or(0))
        })
    }
}

fn answer(study: &mut Study, make: fn(&Family) -> Table) -> Result<Report> {
    study.refuse_guest()?;
    let profile = study.selection.profile;
    ensure!(
        profile.filter.functions.is_empty(),
        "processes cannot be chosen by --function; use --thread"
    );
    let (family, mut notes) = (Family::of(study.selection), Vec::new());
    if study.traced.is_some() {
        notes.push("times are under tracing, which are not native times");
    } else if family.cpu == Exactness::Sampled {
        notes.push("CPU time is from samples, where context switches do not give it");
    }
    if profile.filter.window_ns != Filter::default().window_ns {
        notes.push("of those that lived in the window, with their whole times");
    }
    let mut table = make(&family);
    table.method = Vec::from_iter([table.method.as_str()].into_iter().chain(notes)).join("; ");
    study.counted_report(
        vec![Table { view: VIEW.name, ..table }],
        Footing::NO_CODE.from(Basis::Waits),
    )
}

fn time(time_ns: Option<u64>) -> Cell {
    time_ns.map(Cell::Nanoseconds).into()
}

/// Depth first, and of siblings the one whose branch took most CPU time first.
fn tree(family: &Family) -> Table {
    let (mut branch_ns, mut children) =
        (BTreeMap::<u32, u64>::new(), BTreeMap::<u32, Vec<&Process>>::new());
    for process in family.processes.values().rev() {
        let has_parent =
            process.parent < process.id && family.processes.contains_key(&process.parent);
        let parent = if has_parent { process.parent } else { 0 };
        let own_ns = branch_ns.entry(process.id).or_default();
        *own_ns = own_ns.saturating_add(process.cpu_ns.unwrap_or(0));
        let (own_ns, sum_ns) = (*own_ns, branch_ns.entry(parent).or_default());
        *sum_ns = sum_ns.saturating_add(own_ns);
        children.entry(parent).or_default().push(process);
    }
    let mut children_of = |parent: u32, depth: usize| {
        let mut all = children.remove(&parent).unwrap_or_default();
        all.order_by_key(|process| (branch_ns[&process.id], Reverse(process.id)));
        all.into_iter().map(move |process| (process, depth))
    };
    let (mut pending, mut rows) = (Vec::from_iter(children_of(0, 0)), Vec::new());
    while let Some((process @ Process { name, command, .. }, depth)) = pending.pop() {
        let indent = "  ".repeat(depth.min(DEEPEST_INDENT));
        // As a shell has it.
        let status = |status: i32| {
            if status & 0x7f == 0 { status >> 8 & 0xff } else { 128 + (status & 0x7f) }
        };
        rows.push(Row::from(vec![
            name.as_str().into(),
            command.as_deref().into(),
            Cell::Text(format!("{indent}{}", command.as_ref().unwrap_or(name))),
            time(process.start_ns),
            time(family.duration_ns(process)),
            time(process.cpu_ns),
            time(process.cpu_ns.map(|_| branch_ns[&process.id])),
            Cell::Id(process.pid),
            family.pids.get(&process.parent).copied().map(Cell::Id).into(),
            process.status.map(|raw| Cell::Id(status(raw) as u32)).into(),
            Cell::Count(depth as u64),
        ]));
        pending.extend(children_of(process.id, depth + 1));
    }
    Table {
        title: "Processes".into(),
        method: "under each are those that it started, and its total CPU time includes theirs"
            .into(),
        columns: vec![
            Column::text("name"),
            Column::text("command"),
            Column::text("label").shown("command"),
            Column::time("start_ns", Exactness::Measured).shown("start"),
            Column::time("duration_ns", Exactness::Measured).shown("wall"),
            Column::time("cpu_ns", family.cpu).shown("CPU"),
            Column::time("total_cpu_ns", family.cpu).shown("total CPU"),
            Column::id("pid").shown("pid"),
            Column::id("parent_pid"),
            Column::id("status").shown("status"),
            Column::count("depth", Exactness::Exact),
        ],
        rows,
        ..Table::default()
    }
}

fn totals(family: &Family) -> Table {
    let mut sums = BTreeMap::<&str, (Option<u64>, Option<u64>, u64)>::new();
    let add = |sum: Option<u64>, more: Option<u64>| {
        more.map(|more| more.saturating_add(sum.unwrap_or(0))).or(sum)
    };
    for process in family.processes.values() {
        let (cpu_ns, duration_ns, count) = sums.entry(&process.name).or_default();
        (*cpu_ns, *duration_ns) =
            (add(*cpu_ns, process.cpu_ns), add(*duration_ns, family.duration_ns(process)));
        *count += 1;
    }
    let mut sums = Vec::from_iter(sums);
    sums.order_by_key(|&(_, sums)| Reverse(sums));
    let row = |(name, (cpu_ns, duration_ns, count)): (&str, _)| {
        Row::keyed(
            [name.into()],
            vec![name.into(), name.into(), Cell::Count(count), time(duration_ns), time(cpu_ns)],
        )
    };
    Table {
        title: "By command".into(),
        method: "the sums of all processes whose last program had that name".into(),
        columns: vec![
            Column::text("name").shown("command"),
            Column::text("command"),
            Column::count("processes", Exactness::Exact)
                .shown("processes")
                .compared(1, "processes"),
            Column::time("duration_ns", Exactness::Measured).shown("wall"),
            Column::time("cpu_ns", family.cpu).shown("CPU").compared(0, "CPU time"),
        ],
        rows: sums.into_iter().map(row).collect(),
        ..Table::default()
    }
}
