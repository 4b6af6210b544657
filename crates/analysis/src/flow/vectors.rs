//! How much of each function's work is on vectors.

use std::collections::BTreeMap;

use coreglass_isa::{Class, Flow as Way};
use coreglass_model::flow::Flow;
use coreglass_model::table::{Cell, Column, Table};

use super::executed::times;
use super::{FlowError, Traced};
use crate::catalog::Address;
use crate::diff::WHOLE;

impl<F: Flow> Traced<'_, '_, F> {
    /// A function's row includes what is inlined into it. One more row is for the whole.
    pub(crate) fn vector_shares(&mut self) -> Result<Table, FlowError> {
        // Other instructions, those on vectors, and those that leave for another function.
        let mut sums: BTreeMap<&str, [f64; 3]> = BTreeMap::new();
        let names = &self.selection.frames;
        self.measure(None)?.0.for_each(self.selection, |at, instruction, runs| {
            let is_vector =
                matches!(instruction.class, Class::Vector(_) | Class::VectorMask | Class::Matrix);
            let leaves = match instruction.flow {
                Way::Jump(Some(offset)) => {
                    names.function_at(at) != names.function_at(Address { offset, ..at })
                }
                way => matches!(way, Way::Call(_)),
            };
            for name in names.at(at).iter().map(|frame| frame.name).chain([WHOLE]) {
                let sum = sums.entry(name).or_default();
                sum[usize::from(is_vector)] += times(runs) as f64;
                sum[2] += if leaves { times(runs) as f64 } else { 0.0 };
            }
        });
        let row = |(name, [other, vector, calls]): (&str, [f64; 3])| {
            let all = other + vector;
            vec![
                name.into(),
                Cell::share(vector, all),
                Cell::Count(all as u64),
                Cell::Count(calls as u64),
            ]
        };
        Ok(Table {
            view: "vector",
            title: "Vector instructions".into(),
            columns: ["name", "vector_share", "instructions", "calls_made"]
                .map(Column::detail)
                .into(),
            rows: sums.into_iter().map(row).collect(),
            ..Table::default()
        })
    }
}
