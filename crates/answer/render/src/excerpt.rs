//! The part of a table that people are shown, in the order in which they read it.

use coreglass_model::order::Order;
use coreglass_model::table::{Cell, POSITION, Row, StackName, TREE, Table};

/// Deeper rows of a tree are indented no further, and only their depth tells them apart.
const MOST_INDENT: usize = 24;

/// At most so many rows. A listing has an empty row wherever lines are left out.
pub fn rows(table: &Table, most: usize) -> Vec<Row> {
    if table.view == TREE {
        return largest_branches(table, most);
    }
    let mut rows = Vec::from_iter(table.rows.iter().take(most));
    let position = |row: &Row| match *table.cell(row, POSITION.key) {
        Cell::Id(position) => Some(position),
        _ => None,
    };
    rows.order_by_key(|row| position(row));
    let (mut shown, mut expected) = (Vec::new(), None);
    for row in rows {
        let next = position(row).map(|position| position + 1);
        if std::mem::replace(&mut expected, next)
            .is_some_and(|wanted| Some(wanted) != position(row))
        {
            shown.push(Row::default());
        }
        shown.push(row.clone());
    }
    shown
}

fn largest_branches(table: &Table, most: usize) -> Vec<Row> {
    let number = |index: usize, key| table.cell(&table.rows[index], key).number().unwrap_or(0.0);
    let mut kept = Vec::from_iter(0..table.rows.len());
    // Stable, so that a row is never kept without the one above it, which is at least as large.
    kept.order_by(|&a, &b| number(b, "total_share").total_cmp(&number(a, "total_share")));
    kept.truncate(most);
    kept.order();
    let indented = |index: usize| {
        let mut row = table.rows[index].clone();
        let indent = (number(index, "depth") as usize).min(MOST_INDENT);
        if let Cell::Text(name) = &mut row.cells[0] {
            name.insert_str(0, &" ".repeat(indent));
        }
        row
    };
    kept.into_iter().map(indented).collect()
}

/// Only the user's own functions of a stack and those that they call, if it has any. The callees go too where they
/// would leave no `room` for the first of the user's.
pub fn own_frames(stack: &[StackName], room: usize) -> Option<Cell> {
    let innermost = stack.iter().rposition(|frame| frame.is_own)?;
    let needed = stack[innermost..]
        .iter()
        .take(2)
        .map(|frame| frame.name.chars().count() + 4)
        .sum::<usize>();
    let callees = usize::from(needed <= room);
    let is_kept = |index: usize| {
        stack[index.saturating_sub(callees)..=index].iter().any(|frame| frame.is_own)
    };
    let ellipsis = StackName { name: "…".into(), is_own: false };
    let mut kept = Vec::from_iter(
        (0..stack.len())
            .map(|index| if is_kept(index) { &stack[index] } else { &ellipsis })
            .cloned(),
    );
    kept.dedup_by(|next, last| *next == ellipsis && *last == ellipsis);
    Some(Cell::Stack(kept))
}
