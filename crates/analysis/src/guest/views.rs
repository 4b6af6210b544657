//! The tables of a guest's tasks and interrupts.

use std::collections::BTreeMap;

use coreglass_model::table::{Cell, Column, Table};

use coreglass_model::units::counted;

use super::Schedule;
use super::blocks::NONE;
use super::context::NOBODY;
use super::figures::{Lengths, Usage, length};
use super::names::function_name;
use crate::{Selection, Unanswerable};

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

fn time(ps: u64) -> Cell {
    Cell::Nanoseconds(ps / 1000)
}

fn length_columns(noun: [&'static str; 3]) -> [Column; 4] {
    [
        Column::shown("p50_ns", noun[0]),
        Column::shown("p99_ns", noun[1]),
        Column::shown("max_ns", noun[2]),
        Column::shown("max_at_ns", "at"),
    ]
}

fn length_cells(lengths: &Lengths) -> [Cell; 4] {
    let [p50, p99] = lengths.all_ps.percentiles([50, 99]);
    let longest = lengths.longest_ps.as_ref();
    [p50, p99, longest.map(length), longest.map(|it| it.start)].map(|ps| ps.map(time).into())
}

impl Schedule {
    pub(super) fn whole_ps(&self) -> f64 {
        self.figures.usages.iter().map(|usage| usage.time_ps as f64).sum()
    }

    fn stack_bytes(&self, context: u32) -> Option<u64> {
        self.figures.data.stacks.get(&context).map(|stack| length(&stack.deepest))
    }

    fn task_row(
        &self,
        name: &str,
        kind: &str,
        usage: &Usage,
        stack_bytes: Option<u64>,
    ) -> Vec<Cell> {
        let is_timed = kind != "idle" || self.times_sleep();
        let if_timed = |cell| if is_timed { cell } else { Cell::Missing };
        let is_task = kind == "task";
        let first = [
            name.into(),
            Cell::Count(usage.runs),
            if_timed(Cell::share(usage.time_ps as f64, self.whole_ps())),
            if_timed(time(usage.time_ps)),
            is_task.then_some(Cell::Count(usage.responses.count)).into(),
        ];
        let last = [
            usage.deadline_ps.map(time).into(),
            usage.deadline_ps.map(|_| Cell::Count(usage.misses)).into(),
            stack_bytes.map(Cell::Bytes).into(),
            is_task.then_some(Cell::Flag(usage.is_unfinished)).into(),
            kind.into(),
        ];
        first.into_iter().chain(length_cells(&usage.responses)).chain(last).collect()
    }
}

impl Selection<'_> {
    fn schedule(&self) -> Result<&Schedule, Unanswerable> {
        self.profile.schedule.as_ref().ok_or(Unanswerable::NoGuest)
    }

    pub(crate) fn tasks(&self) -> Result<Table, Unanswerable> {
        let schedule = self.schedule()?;
        let (figures, mut handlers) = (&schedule.figures, Usage::default());
        let mut rows = Vec::new();
        for (context, usage) in (0..).zip(&figures.usages).take(schedule.names.len()) {
            let name = &schedule.names[context as usize];
            if context == NOBODY && usage.runs > 0 && self.profile.filter.threads.is_empty() {
                rows.push((usage.time_ps, schedule.task_row(name, "idle", usage, None)));
            } else if context == NOBODY || !self.has_thread(context) {
            } else if schedule.is_handler(context) {
                handlers.time_ps += usage.time_ps;
            } else if usage.time_ps > 0 {
                rows.push((
                    usage.time_ps,
                    schedule.task_row(name, "task", usage, schedule.stack_bytes(context)),
                ));
            }
        }
        let activations = figures.activations.iter().filter(|(key, _)| self.has_thread(key.0));
        handlers.runs = activations.map(|(_, it)| it.lengths.count).sum();
        if handlers.time_ps > 0 {
            rows.push((
                handlers.time_ps,
                schedule.task_row("[interrupts]", "interrupts", &handlers, None),
            ));
        }
        rows.sort_by_key(|&(time_ps, _)| std::cmp::Reverse(time_ps));
        let column =
            |key, heading, is_shown: bool| Column { key, heading: is_shown.then_some(heading) };
        let has_deadlines = !self.profile.filter.guest.deadlines.is_empty();
        let first = [
            Column::shown("name", "task"),
            Column::shown("runs", "runs"),
            Column::shown("share", "share"),
            Column::detail("total_ns"),
            Column::detail("responses"),
        ];
        let last = [
            column("deadline_ns", "deadline", has_deadlines),
            column("missed", "missed", has_deadlines),
            column("stack_bytes", "stack", !figures.data.stacks.is_empty()),
            Column::detail("unfinished"),
            Column::detail("kind"),
        ];
        let stacks = (!figures.data.stacks.is_empty() && !figures.data.has_pointer).then(|| {
            "a stack is at least so deep, as only accesses through its pointer are seen".into()
        });
        let responses = "a response lasts from the interrupt that is taken to have woken the task until it blocks";
        Ok(Table {
            view: "tasks",
            title: "Tasks".into(),
            method: Vec::from_iter(
                [responses.into()].into_iter().chain(schedule.sleep_method()).chain(stacks),
            )
            .join("; "),
            unit: "share of virtual time, and response times".into(),
            columns: first
                .into_iter()
                .chain(length_columns(["p50", "p99", "worst"]))
                .chain(last)
                .collect(),
            rows: rows.into_iter().map(|(_, row)| row).collect(),
        })
    }

    pub(crate) fn interrupts(&self, key: InterruptKey) -> Result<Table, Unanswerable> {
        let schedule = self.schedule()?;
        let function = |block| function_name(self.catalog, &schedule.blocks, block);
        // By name: the time, the lengths, and how many were requested.
        let mut sums: BTreeMap<String, (Option<u64>, Lengths, u64)> = BTreeMap::new();
        if key == InterruptKey::Masked {
            for (&(_, block), spans) in
                schedule.figures.masks.spans.iter().filter(|(key, _)| self.has_thread(key.0))
            {
                sums.entry(function(block)).or_default().1.merge(spans);
            }
        }
        let activations =
            schedule.figures.activations.iter().filter(|_| key != InterruptKey::Masked);
        for (&(context, is_requested, callee), it) in
            activations.filter(|(key, _)| self.has_thread(key.0))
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
        sums.sort_by_key(|(_, (own_ps, lengths, _))| {
            std::cmp::Reverse((*own_ps, lengths.longest_ps.as_ref().map(length)))
        });
        let row = |(name, (own_ps, lengths, requested)): (String, (Option<u64>, Lengths, u64))| {
            let share = own_ps.map(|ps| Cell::share(ps as f64, schedule.whole_ps()));
            let first = [
                Cell::Text(name),
                Cell::Count(lengths.count),
                share.into(),
                own_ps.map(time).into(),
            ];
            let last = own_ps.map(|_| Cell::Count(requested)).into();
            first.into_iter().chain(length_cells(&lengths)).chain([last]).collect()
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
        let first = [
            Column::shown("name", heading),
            Column::shown("runs", "runs"),
            Column { key: "share", heading: (key != InterruptKey::Masked).then_some("share") },
            Column::detail("total_ns"),
        ];
        Ok(Table {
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
                .chain(length_columns(["p50", "p99", "max"]))
                .chain([Column::detail("system_calls")])
                .collect(),
            rows: sums.into_iter().map(row).collect(),
        })
    }
}
