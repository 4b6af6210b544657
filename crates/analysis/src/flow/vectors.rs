//! How much of each function's work is on vectors.

use std::collections::BTreeMap;

use coreglass_isa::Class;
use coreglass_model::flow::Flow;
use coreglass_model::table::{Cell, Column, Table};

use super::executed::times;
use super::{FlowError, Traced};
use crate::diff::WHOLE;

impl<F: Flow> Traced<'_, '_, F> {
    /// A function's row includes what is inlined into it. One more row is for the whole.
    pub(crate) fn vector_shares(&mut self) -> Result<Table, FlowError> {
        let mut sums: BTreeMap<&str, [f64; 2]> = BTreeMap::new();
        self.measure(None)?.0.for_each(self.selection, |at, instruction, runs| {
            let is_vector =
                matches!(instruction.class, Class::Vector(_) | Class::VectorMask | Class::Matrix);
            let frames = self.selection.frames.at(at);
            for name in frames.iter().map(|frame| frame.name).chain([WHOLE]) {
                sums.entry(name).or_default()[usize::from(is_vector)] += times(runs) as f64;
            }
        });
        let row = |(name, [other, vector]): (&str, [f64; 2])| {
            vec![
                name.into(),
                Cell::share(vector, other + vector),
                Cell::Count((other + vector) as u64),
            ]
        };
        Ok(Table {
            view: "vector",
            title: "Vector instructions".into(),
            columns: ["name", "vector_share", "instructions"].map(Column::detail).into(),
            rows: sums.into_iter().map(row).collect(),
            ..Table::default()
        })
    }
}
