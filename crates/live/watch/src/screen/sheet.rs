//! The figures of the screen's table, before they are laid out.

use coreglass_model::order::Order;

use crate::functions::Function;
use crate::interval::{Interval, Mix, Row, Shares};
use crate::names::{Column, Scheme, heading};

/// A column of the screen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Pid,
    Name,
    /// A process's use of a core, or a function's share of its process.
    Amount,
    Share(Column),
}

impl Field {
    pub fn heading(self, of_functions: bool) -> &'static str {
        match (self, of_functions) {
            (Self::Pid, false) => "PID",
            (Self::Pid, true) => "MODULE",
            (Self::Name, false) => "NAME",
            (Self::Name, true) => "FUNCTION",
            (Self::Amount, false) => "CPU",
            (Self::Amount, true) => "all",
            (Self::Share(Column::Kernel), _) => "kernel",
            (Self::Share(Column::Undecoded), _) => "undec.",
            (Self::Share(Column::Group(name)), _) => heading(name),
        }
    }

    /// `shares` are the row's.
    pub fn value(self, interval: &Interval, row: &Row, shares: &Shares) -> Option<f64> {
        match self {
            Self::Share(column) => row.value(column, shares),
            _ => Some(row.cpu_ns() as f64 / interval.duration_ns.max(1) as f64),
        }
    }
}

/// A process or a function.
pub struct Line {
    /// A process's serial number.
    pub serial: u64,
    /// Its pid or module.
    pub owner: String,
    pub name: String,
    /// For each field.
    pub values: Vec<Option<f64>>,
}

pub struct Sheet {
    /// The first two are text.
    pub fields: Vec<Field>,
    /// The first is all together.
    pub lines: Vec<Line>,
}

impl Sheet {
    pub fn of_processes(
        interval: &Interval,
        scheme: Scheme,
        groups: Vec<Column>,
        filter: &str,
    ) -> Self {
        let undecoded = (interval.all.undecoded_samples > 0
            && !groups.contains(&Column::Undecoded))
        .then_some(Column::Undecoded);
        let shares = [Column::Kernel].into_iter().chain(undecoded).chain(groups).map(Field::Share);
        let fields =
            Vec::from_iter([Field::Pid, Field::Name, Field::Amount].into_iter().chain(shares));
        let is_wanted = |row: &&Row| {
            row.serial == 0 || matches(filter, [&row.name, &row.service, &row.pid.to_string()])
        };
        let line = |row: &Row| {
            let shares = row.mix.shares(scheme);
            let owner = if row.serial == 0 { String::new() } else { row.pid.to_string() };
            let values = fields.iter().map(|field| field.value(interval, row, &shares)).collect();
            Line { serial: row.serial, owner, name: row.name.clone(), values }
        };
        Self { lines: interval.all_rows().filter(is_wanted).map(line).collect(), fields }
    }

    /// Each figure is a share of the whole process, so that a column adds up to the first line.
    pub fn of_functions(
        row: &Row,
        functions: &[Function],
        scheme: Scheme,
        groups: Vec<Column>,
        filter: &str,
    ) -> Self {
        let shares = groups.into_iter().map(Field::Share);
        let fields =
            Vec::from_iter([Field::Pid, Field::Name, Field::Amount].into_iter().chain(shares));
        let total = row.mix.total();
        let line = |(name, module, mix): (&str, &str, &Mix)| {
            let shares = mix.shares_of(total, scheme);
            let value = |field: &Field| match field {
                Field::Share(column) => row.value(*column, &shares),
                _ => (total > 0.0).then(|| mix.total() / total),
            };
            Line {
                serial: 0,
                owner: module.into(),
                name: name.into(),
                values: fields.iter().map(value).collect(),
            }
        };
        let wanted =
            functions.iter().filter(|function| matches(filter, [&function.name, &function.module]));
        let all = [("ALL", "", &row.mix)]
            .into_iter()
            .chain(wanted.map(|function| (&*function.name, &*function.module, &function.mix)));
        Self { lines: all.map(line).collect(), fields }
    }

    /// Figures go largest first, and text from the start of the alphabet.
    pub fn sort(&mut self, field: Field, is_reversed: bool) {
        let column = self.fields.iter().position(|&other| other == field).unwrap_or(2);
        let value = |line: &Line, column: usize| line.values[column].unwrap_or(-1.0);
        self.lines[1..].order_by(|a, b| {
            let order = match field {
                Field::Pid => {
                    (a.owner.parse::<u32>().ok(), &a.owner).cmp(&(b.owner.parse().ok(), &b.owner))
                }
                Field::Name => a.name.cmp(&b.name),
                _ => value(b, column).total_cmp(&value(a, column)),
            };
            if is_reversed { order.reverse() } else { order }
                .then(value(b, 2).total_cmp(&value(a, 2)))
        });
    }
}

pub fn matches<const N: usize>(filter: &str, texts: [&str; N]) -> bool {
    filter.is_empty()
        || texts.iter().any(|text| text.to_lowercase().contains(&filter.to_lowercase()))
}
