//! Each sampled access on a row of its own, in order of time.

use coreglass_model::event::{Access, AddressOrigin, Sample};
use coreglass_model::table::Exactness::{Exact, Measured};
use coreglass_model::table::{Cell, Column, Table, Unit};

use crate::Selection;
use crate::memory::accessing;

const COLUMNS: [Column; 19] = [
    Column::time("time_ns", Measured).shown("time"),
    Column::id("pid"),
    Column::id("tid").shown("tid"),
    Column::id("cpu").shown("cpu"),
    Column::text("operation").shown("access"),
    Column::text("address").shown("address"),
    Column::text("level").shown("level"),
    Column::of("latency_cycles", Unit::Cycles).known(Measured).shown("latency"),
    Column::text("name").shown("object"),
    Column::count("offset", Exact),
    Column::text("function").shown("function"),
    Column::text("module"),
    Column::text("code_address"),
    Column::text("origin"),
    Column::id("node"),
    Column::flag("remote"),
    Column::flag("contended"),
    Column::text("data_source"),
    Column::count("period", Exact),
];

pub(super) fn table(selection: &Selection) -> Table {
    let listed = selection.profile.memory.listed.iter();
    let with_access = listed.filter_map(|sample| Some((sample, sample.access?)));
    let selected =
        with_access.filter(|(sample, access)| selection.has_access(&accessing(sample, access)));
    Table {
        view: "memory",
        title: "Sampled accesses".into(),
        method: "in order of time; a dash is not measured".into(),
        unit: "latency in cycles".into(),
        columns: COLUMNS.into(),
        rows: selected.map(|(sample, access)| row(selection, sample, &access).into()).collect(),
        sampling: None,
    }
}

fn row(selection: &Selection, sample: &Sample, access: &Access) -> Vec<Cell> {
    let hex = |number: Option<u64>| number.map(|number| Cell::Text(format!("{number:#x}"))).into();
    let thread = selection.catalog.threads.get(&sample.thread);
    let instruction = accessing(sample, access).leaf;
    let frame = selection.frames.at(instruction)[0];
    let origin = match access.origin() {
        AddressOrigin::Hardware => "hardware",
        AddressOrigin::Computed => "computed",
        AddressOrigin::NextRound => "next round",
        AddressOrigin::ObjectOnly => "object only",
        AddressOrigin::Unrecoverable | AddressOrigin::NoAccess => "not recoverable",
    };
    vec![
        Cell::Nanoseconds(sample.time_ns),
        thread.map(|thread| Cell::Id(thread.pid)).into(),
        thread.map(|thread| Cell::Id(thread.tid)).into(),
        sample.cpu.map(Cell::Id).into(),
        super::operation(access.reads, access.writes).into(),
        hex(access.address),
        access.level.map(|_| access.level().name()).into(),
        access.latency_cycles.map(|cycles| Cell::Count(cycles.into())).into(),
        Cell::Text(selection.object_name(access.object, access.origin()).text),
        access.offset.map(Cell::Count).into(),
        frame.name.into(),
        frame.module.into(),
        hex(Some(instruction.offset)),
        origin.into(),
        access.node.map(Cell::Id).into(),
        selection.profile.memory.is_remote(sample, access).map(Cell::Flag).into(),
        access.contended.map(Cell::Flag).into(),
        hex(access.data_source),
        Cell::Count(sample.weight),
    ]
}
