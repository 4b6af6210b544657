//! The tables of a kernel's mutexes, and of its queues, heaps and pools.

use std::cmp::Reverse;

use coreglass_model::event::{KernelObject, KernelObjectKind};
use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};

use crate::Firmware;
use crate::lengths::length;
use crate::tables::time;

/// A view needs what only a kernel's own data tell.
#[derive(Debug, thiserror::Error)]
#[error(
    "its kernel was not followed; that takes coreglass guest, firmware built with -g, and a kernel that is known or described with --kernel"
)]
pub struct NoKernel;

/// What an object is, and what it counts. A mutex counts nothing.
pub fn words(object: &KernelObject) -> Option<[&'static str; 2]> {
    match object.kind() {
        KernelObjectKind::Mutex => None,
        KernelObjectKind::Queue => Some(["queue", "messages"]),
        KernelObjectKind::Heap => Some(["heap", "bytes"]),
        KernelObjectKind::Pool => Some(["pool", "blocks"]),
    }
}

impl Firmware<'_, '_> {
    fn by_kernel(&self) -> Result<String, NoKernel> {
        let setting = &self.schedule.setting;
        setting
            .trusts_kernel
            .then(|| format!("from what {} stores", setting.guest.kernel))
            .ok_or(NoKernel)
    }

    /// Who waited for each mutex, and who held it meanwhile.
    pub fn locks(&self) -> Result<Table, NoKernel> {
        let (schedule, clock) = (self.schedule, self.schedule.exactness());
        let all = schedule.figures.responses.waits.iter();
        let mut all =
            Vec::from_iter(all.filter(|((_, waiter, _), _)| self.selection.has_thread(*waiter)));
        all.order_by_key(|(key, waits)| (Reverse(waits.total_ps), **key));
        let rows = all.into_iter().map(|(&(mutex, waiter, holder), waits)| {
            let (name, waiter) =
                (schedule.mutex_name(mutex), schedule.names[waiter as usize].as_str());
            let (holder, longest) = (schedule.task_name(holder), waits.lengths.longest_ps.as_ref());
            let cells = vec![
                name.into(),
                waiter.into(),
                holder.into(),
                Cell::Count(waits.count),
                time(waits.total_ps),
                longest.map(|span| time(length(span))).into(),
                longest.map(|span| time(span.start)).into(),
            ];
            Row::keyed([name, waiter, holder.unwrap_or_default()].map(Into::into), cells)
        });
        Ok(Table {
            view: "locks",
            title: "Mutexes".into(),
            method: format!(
                "{}; a wait counts for the task that held the mutex as it began",
                self.by_kernel()?
            ),
            unit: "virtual time waited".into(),
            columns: vec![
                Column::text("name").shown("mutex"),
                Column::text("waiter").shown("waiter"),
                Column::text("holder").shown("holder"),
                Column::count("waits", Exactness::Exact).shown("waits"),
                Column::time("waited_ns", clock).shown("waited").compared(0, "time waited"),
                Column::time("max_ns", clock).shown("max"),
                Column::time("max_at_ns", clock).shown("at"),
            ],
            rows: rows.collect(),
            sampling: None,
        })
    }

    /// How full each queue, heap and pool got.
    pub fn objects(&self) -> Result<Table, NoKernel> {
        let (schedule, clock) = (self.schedule, self.schedule.exactness());
        let whole_ps = length(&schedule.figures.window_ps) as f64;
        let row = |object: &KernelObject| {
            let ([kind, unit], levels) = (words(object)?, schedule.figures.levels.get(&object.id)?);
            let ((peak, peak_ps), capacity) = (levels.peak?, object.capacity as f64);
            let cells = vec![
                object.name.as_str().into(),
                kind.into(),
                Cell::Count(peak),
                Cell::Count(object.capacity),
                unit.into(),
                Cell::share(peak as f64, capacity),
                time(peak_ps),
                Cell::share(levels.area, capacity * whole_ps),
                Cell::Count(levels.last),
            ];
            let fullness =
                u128::from(peak) * u128::from(u32::MAX) / u128::from(object.capacity.max(1));
            Some((
                (Reverse(fullness), object.id),
                Row::keyed([kind.into(), object.name.as_str().into()], cells),
            ))
        };
        let mut rows = Vec::from_iter(schedule.kernel.objects.values().filter_map(row));
        rows.order_by_key(|(rank, _)| *rank);
        Ok(Table {
            view: "objects",
            title: "Queues and heaps".into(),
            method: format!("{}; a heap's bytes include its own headers", self.by_kernel()?),
            unit: "how full".into(),
            columns: vec![
                Column::text("name").shown("name"),
                Column::text("kind").shown("kind"),
                Column::count("peak", Exactness::Exact)
                    .shown("peak")
                    .compared_by_largest(0, "peak"),
                Column::count("capacity", Exactness::Exact).shown("of"),
                Column::text("unit").shown("unit"),
                Column::share("peak_share", Exactness::Exact).shown("full"),
                Column::time("peak_at_ns", clock).shown("at"),
                Column::share("mean_share", clock).shown("mean"),
                Column::count("last", Exactness::Exact).shown("last"),
            ],
            rows: rows.into_iter().map(|(_, row)| row).collect(),
            sampling: None,
        })
    }
}
