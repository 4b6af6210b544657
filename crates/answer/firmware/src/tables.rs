//! The tables of a guest's tasks and interrupts.

use std::collections::BTreeMap;

use coreglass_model::event::Arch;
use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};

use coreglass_model::units::counted;

use super::Schedule;
use super::blocks::NONE;
use super::context::NOBODY;
use super::figures::Usage;
use super::jobs::Delays;
use super::lengths::{Lengths, length};
use super::names::function_name;
use super::responses::{Basis, Record};
use crate::Firmware;

/// What a row of the interrupts view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterruptKey {
    /// Where it starts.
    Handler,
    /// That, and the function that it hands the work to, for handlers that serve many causes.
    Callee,
    /// A function that masks interrupts.
    Masked,
}

const NAME: Column = Column::text("name");
const KIND: Column = Column::text("kind");
const RUNS: Column = Column::count("runs", Exactness::Exact).shown("runs");
const SHARE: Column = Column::share("share", Exactness::Exact);
const TOTAL: Column = Column::time("total_ns", Exactness::Exact).compared(0, "total time");
const P99: Column = Column::time("p99_ns", Exactness::Exact);
const MAX: Column = Column::time("max_ns", Exactness::Exact).compared_by_largest(2, "max time");
const STACK: Column =
    Column::bytes("stack_bytes", Exactness::Exact).compared_by_largest(3, "stack bytes");

/// What the worst response is made of.
const WORST_PARTS: [&str; 4] =
    ["max_running_ns", "max_waiting_ns", "max_preempted_ns", "max_blocked_ns"];

/// The columns of tasks that are exported for SQL.
pub const EXPORTED_TASKS: [Column; 8] = [NAME, KIND, RUNS, SHARE, TOTAL, P99, MAX, STACK];
/// Those of interrupts.
pub const EXPORTED_INTERRUPTS: [Column; 6] = [NAME, RUNS, SHARE, TOTAL, P99, MAX];

/// What a row of the tasks view is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Task,
    Idle,
    Interrupts,
}

pub fn time(ps: u64) -> Cell {
    Cell::Nanoseconds(ps / 1000)
}

fn length_columns(longest: &'static str, clock: Exactness) -> [Column; 4] {
    [
        Column::time("p50_ns", clock).shown("p50"),
        P99.known(clock).shown("p99"),
        MAX.known(clock).shown(longest),
        Column::time("max_at_ns", clock).shown("at"),
    ]
}

fn length_cells(lengths: &Lengths) -> [Cell; 4] {
    let [p50, p99] = lengths.all_ps.percentiles([50, 99]);
    let longest = lengths.longest_ps.as_ref();
    [p50, p99, longest.map(length), longest.map(|span| span.start)].map(|ps| ps.map(time).into())
}

impl Schedule {
    pub(crate) fn whole_ps(&self) -> f64 {
        self.figures.usages.iter().map(|usage| usage.time_ps as f64).sum()
    }

    /// A kernel aligns the top of each stack that it is given, which may waste as much as that alignment.
    pub(crate) fn stack_bytes(&self, context: u32) -> Option<u64> {
        let stack = self
            .figures
            .stacks
            .as_ref()?
            .all
            .get(&context)
            .filter(|stack| stack.whole.deepest.end > 0)?;
        let identity = &self.outcome.identities[context as usize];
        let start = self.blocks.get(identity.entry);
        let alignment = if identity.is_first {
            0
        } else if start.is_arm() {
            8
        } else {
            16
        };
        // The access at the top was taken to be of 4 bytes.
        let rest = if matches!(start.block.arch, Arch::Riscv64 | Arch::Aarch64 | Arch::X86_64) {
            4
        } else {
            0
        };
        Some(length(&stack.whole.deepest).saturating_add(alignment + rest))
    }

    /// `context` is that of a task, idle or not.
    fn task_row(&self, name: &str, kind: Kind, usage: &Usage, context: Option<u32>) -> Row {
        let is_timed = kind != Kind::Idle
            || context.is_some()
            || self.times_sleep()
            || self.outcome.idles_awake && self.outcome.sleeps == 0;
        let if_timed = |cell| if is_timed { cell } else { Cell::Missing };
        let (any_record, no_responses) =
            (context.map(|context| self.record(context)), Lengths::default());
        let record = any_record.filter(|_| kind == Kind::Task);
        let by_kernel = record.filter(|record| record.task.is_some());
        let deadline_ps = record.and_then(|record| record.terms.deadline_ps);
        let priority = any_record.and_then(|record| self.kernel.tasks.get(&record.task?)?.priority);
        let first = [
            name.into(),
            Cell::Count(usage.runs),
            if_timed(Cell::share(usage.time_ps as f64, self.whole_ps())),
            if_timed(time(usage.time_ps)),
            record.map(|record| Cell::Count(record.lengths.count)).into(),
        ];
        let delay =
            |part: fn(Delays) -> u64| by_kernel.map(|record| time(part(record.delays))).into();
        let last = [
            deadline_ps.map(time).into(),
            deadline_ps.and(record).map(|record| Cell::Count(record.misses)).into(),
            context.and_then(|context| self.stack_bytes(context)).map(Cell::Bytes).into(),
            record.map(|record| Cell::Flag(record.is_unfinished)).into(),
            match kind {
                Kind::Task => "task",
                Kind::Idle => "idle",
                Kind::Interrupts => "interrupts",
            }
            .into(),
            priority.map(signed).into(),
            delay(|delays| delays.waiting_ps.saturating_add(delays.preempted_ps)),
            delay(|delays| delays.preempted_ps),
            delay(|delays| delays.blocked_ps),
            by_kernel.map(|record| Cell::Count(record.inversions)).into(),
            context.map(|context| self.functions[context as usize].as_str()).into(),
            any_record
                .map(|record| match record.basis() {
                    Basis::Declared => "declared",
                    Basis::Kernel => "kernel",
                    Basis::Estimated => "estimated",
                })
                .into(),
        ];
        let lengths = length_cells(record.map_or(&no_responses, |record| &record.lengths));
        Row::keyed(
            [name.into()],
            first.into_iter().chain(lengths).chain(last).chain(worst_cells(record)).collect(),
        )
    }
}

fn signed(number: i64) -> Cell {
    let size = Cell::Count(number.unsigned_abs());
    if number < 0 { Cell::Change(true, size.into()) } else { size }
}

/// Those of [`WORST_PARTS`].
fn worst_cells(record: Option<&Record>) -> [Cell; 4] {
    let worst =
        record.and_then(|record| record.lengths.longest_ps.as_ref().zip(record.worst_delays));
    let parts = worst.map(|(time_ps, delays)| delays.parts_of(time_ps));
    std::array::from_fn(|index| parts.map(|parts| time(parts[index])).into())
}

impl Firmware<'_, '_> {
    /// How tasks shared the CPUs.
    pub fn tasks(&self) -> Table {
        let schedule = self.schedule;
        let (figures, mut handlers) = (&schedule.figures, Usage::default());
        let mut rows = Vec::new();
        for (context, usage) in (0..).zip(&figures.usages).take(schedule.names.len()) {
            let name = &schedule.names[context as usize];
            if context == NOBODY
                && usage.runs > 0
                && self.selection.profile.filter.threads.is_empty()
            {
                rows.push((usage.time_ps, schedule.task_row(name, Kind::Idle, usage, None)));
            } else if context == NOBODY || !self.selection.has_thread(context) {
            } else if schedule.is_handler(context) {
                handlers.time_ps += usage.time_ps;
            } else if usage.time_ps > 0 {
                let kind = if schedule.is_idle(context) { Kind::Idle } else { Kind::Task };
                rows.push((usage.time_ps, schedule.task_row(name, kind, usage, Some(context))));
            }
        }
        let activations =
            figures.activations.iter().filter(|(key, _)| self.selection.has_thread(key.0));
        handlers.runs = activations.map(|(_, activation)| activation.lengths.count).sum();
        if handlers.time_ps > 0 {
            rows.push((
                handlers.time_ps,
                schedule.task_row("[interrupts]", Kind::Interrupts, &handlers, None),
            ));
        }
        rows.order_by_key(|&(time_ps, _)| std::cmp::Reverse(time_ps));
        let clock = schedule.exactness();
        let has_deadlines = !self.schedule.options.deadlines.is_empty();
        let has_kernel = schedule.setting.trusts_kernel;
        let has_releases = schedule.setting.marks.has_releases();
        let first = [
            NAME.shown("task"),
            RUNS,
            SHARE.known(clock).shown("share"),
            TOTAL.known(clock),
            Column::count("responses", Exactness::Exact),
        ];
        let last = [
            Column::time("deadline_ns", Exactness::Exact).shown_if(has_deadlines, "deadline"),
            Column::count("missed", clock).shown_if(has_deadlines, "missed"),
            STACK.shown_if(figures.stacks.is_some(), "stack"),
            Column::flag("unfinished"),
            KIND,
            Column::count("priority", Exactness::Exact).shown_if(has_kernel, "priority"),
            Column::time("ready_ns", clock).shown_if(has_kernel, "ready"),
            Column::time("preempted_ns", clock),
            Column::time("blocked_ns", clock).shown_if(has_kernel, "on mutex"),
            Column::count("inversions", Exactness::Exact),
            Column::text("function"),
            Column::text("basis").shown_if(has_kernel || has_releases, "basis"),
        ];
        let stacks =
            figures.stacks.as_ref().map(|_| "a stack includes what interrupts saved on it".into());
        let responses = match has_kernel {
            true => format!("a response lasts from when {} makes the task ready until that waits, but not for a mutex", schedule.setting.guest.kernel),
            false => "responses are estimated, from the interrupt that is taken to have woken the task until it blocks".into(),
        };
        let declared = has_releases
            .then(|| "one that is declared lasts from its release until the task rests".into());
        Table {
            view: "tasks",
            title: "Tasks".into(),
            method: Vec::from_iter(
                [responses]
                    .into_iter()
                    .chain(declared)
                    .chain(schedule.sleep_method())
                    .chain(schedule.stack_method())
                    .chain(stacks),
            )
            .join("; "),
            unit: "share of virtual time, and response times".into(),
            columns: first
                .into_iter()
                .chain(length_columns("worst", clock))
                .chain(last)
                .chain(WORST_PARTS.map(|key| Column::time(key, clock)))
                .collect(),
            rows: rows.into_iter().map(|(_, row)| row).collect(),
            sampling: None,
        }
    }

    /// How often and how long they were interrupted.
    pub fn interrupts(&self, key: InterruptKey) -> Table {
        let schedule = self.schedule;
        let function = |block| function_name(self.selection.catalog, &schedule.blocks, block);
        // By name: the time, the lengths, and how many were requested.
        let mut sums: BTreeMap<String, (Option<u64>, Lengths, u64)> = BTreeMap::new();
        // By name, who had called the function that began the longest span.
        let mut callers = BTreeMap::new();
        if key == InterruptKey::Masked {
            for (&(_, [block, caller]), spans) in schedule
                .figures
                .masks
                .spans
                .iter()
                .filter(|(key, _)| self.selection.has_thread(key.0))
            {
                let lengths = &mut sums.entry(function(block)).or_default().1;
                lengths.merge(spans);
                if lengths.longest_ps == spans.longest_ps {
                    callers.insert(function(block), (caller != NONE).then(|| function(caller)));
                }
            }
        }
        let activations =
            schedule.figures.activations.iter().filter(|_| key != InterruptKey::Masked);
        for (&(context, is_requested, callee), it) in
            activations.filter(|(key, _)| self.selection.has_thread(key.0))
        {
            let name = match &schedule.names[context as usize] {
                name if key == InterruptKey::Callee && callee != NONE => {
                    format!("{name} > {}", function(callee))
                }
                name => name.clone(),
            };
            let (own_ps, lengths, requested) = sums.entry(name).or_default();
            *own_ps.get_or_insert(0) += it.own_ps;
            *requested += if is_requested { it.lengths.count } else { 0 };
            lengths.merge(&it.lengths);
        }
        let mut sums = Vec::from_iter(sums);
        sums.order_by_key(|(_, (own_ps, lengths, _))| {
            std::cmp::Reverse((*own_ps, lengths.longest_ps.as_ref().map(length)))
        });
        let row = |(name, (own_ps, lengths, requested)): (String, (Option<u64>, Lengths, u64))| {
            let share = own_ps.map(|ps| Cell::share(ps as f64, schedule.whole_ps()));
            let first = [
                name.as_str().into(),
                Cell::Count(lengths.count),
                share.into(),
                own_ps.map(time).into(),
            ];
            let last = [
                own_ps.map(|_| Cell::Count(requested)).into(),
                callers.get(&name).cloned().flatten().map(Cell::Text).into(),
            ];
            Row::keyed(
                [name.as_str().into()],
                first.into_iter().chain(length_cells(&lengths)).chain(last).collect(),
            )
        };
        let (title, heading, unit, method) = match key {
            InterruptKey::Masked => (
                "Interrupts masked",
                "masked in",
                "virtual time a span",
                "from the instructions that set the mask; what the CPU masks by itself in a handler is not included",
            ),
            _ => (
                "Interrupts",
                "handler",
                "share of virtual time, and time a run",
                "a share leaves out nested interrupts, and a length includes them",
            ),
        };
        let clock = schedule.exactness();
        let first = [
            NAME.shown(heading),
            RUNS.compared(1, "runs"),
            SHARE.known(clock).shown_if(key != InterruptKey::Masked, "share"),
            TOTAL.known(clock),
        ];
        Table {
            view: "interrupts",
            title: title.into(),
            method: match schedule.figures.masks.unknown_writes {
                count @ 1.. if key == InterruptKey::Masked => {
                    format!(
                        "{method}; nor is any span that began with one of {} of an unknown value",
                        counted(count, "write")
                    )
                }
                _ => method.into(),
            },
            unit: unit.into(),
            columns: first
                .into_iter()
                .chain(length_columns("max", clock))
                .chain([
                    Column::count("system_calls", Exactness::Exact),
                    Column::text("max_caller").shown_if(key == InterruptKey::Masked, "called by"),
                ])
                .collect(),
            rows: sums.into_iter().map(row).collect(),
            sampling: None,
        }
    }
}
