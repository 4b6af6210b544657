//! What each memory controller read and wrote.

use coreglass_model::order::Order;
use coreglass_model::table::Exactness::Measured;
use coreglass_model::table::{Cell, Column, Row, Table};

use crate::Selection;

const LINE_BYTES: u64 = 64;

pub(super) fn table(selection: &Selection) -> Table {
    let lines = |[reads, writes]: &[u64; 2]| *reads as f64 + *writes as f64;
    let mut traffic = Vec::from_iter(&selection.profile.memory.traffic);
    traffic.order_by(|(_, a), (_, b)| lines(b).total_cmp(&lines(a)));
    let whole = traffic.iter().map(|(_, counts)| lines(counts)).sum();
    let row = |((name, cpu), counts @ &[reads, writes]): (&(String, u32), &[u64; 2])| {
        Row::keyed(
            [name.as_str().into()],
            vec![
                name.as_str().into(),
                Cell::share(lines(counts), whole),
                Cell::Count(reads),
                Cell::Count(writes),
                Cell::Bytes(reads.saturating_mul(LINE_BYTES)),
                Cell::Bytes(writes.saturating_mul(LINE_BYTES)),
                Cell::Id(*cpu),
            ],
        )
    };
    Table {
        view: "memory",
        title: "Memory controllers".into(),
        method: "counted by the hardware, for the whole machine and not only the target".into(),
        unit: "lines of 64 bytes".into(),
        columns: vec![
            Column::text("name").shown("controller"),
            Column::share("share", Measured).shown("share"),
            Column::count("reads", Measured).shown("reads"),
            Column::count("writes", Measured).shown("writes"),
            Column::bytes("read_bytes", Measured).shown("read").compared(0, "read bytes"),
            Column::bytes("written_bytes", Measured).shown("written").compared(1, "written bytes"),
            Column::id("cpu").shown("socket of CPU"),
        ],
        rows: traffic.into_iter().map(row).collect(),
        sampling: None,
    }
}
