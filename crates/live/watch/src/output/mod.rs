//! Prints each interval: as Process Watch's table or CSV, or as a line of JSON.

mod csv;
mod json;
mod table;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use coreglass_linux::signals::is_end_pending;
use coreglass_linux::system::{News, news_of, wait_writable};
use coreglass_model::units::{counted, percent};

use crate::interval::{Interval, Row, ranked};
use crate::names::{Column, Scheme};
use crate::{Control, Setup, Viewer};

/// A smaller share that the columns leave out is not worth a line.
const NOTABLE: f64 = 0.01;
const BUSIEST: usize = 8;

/// What to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Columns of a fixed width.
    Table,
    /// The table, with the share of undecoded samples and how full the rings were.
    Debug,
    /// CSV.
    Csv,
    /// JSON Lines.
    Json,
}

/// Which figures to show.
#[derive(Clone, Debug)]
pub struct Choice {
    /// How groups are named.
    pub scheme: Scheme,
    /// With `None`, the groups that ran: all of them, or as many as there is room for.
    pub columns: Option<Vec<Column>>,
}

impl Choice {
    fn columns_for(&self, interval: &Interval) -> Vec<Column> {
        self.columns.clone().unwrap_or_else(|| {
            let groups = ranked(interval.all.mix.shares(self.scheme)).into_iter().take(BUSIEST);
            groups
                .map(|(name, _)| Column::Group(name))
                .chain([Column::Kernel, Column::Undecoded])
                .collect()
        })
    }

    /// In percent. Process Watch's formats have no way to say that there is no figure.
    fn figures(&self, columns: &[Column], row: &Row) -> Vec<f64> {
        let shares = row.mix.shares(self.scheme);
        columns.iter().map(|&column| 100.0 * row.value(column, &shares).unwrap_or(0.0)).collect()
    }
}

/// Writes to standard output.
pub struct Printer {
    format: Format,
    choice: Choice,
    setup: Setup,
    note: fn(&str),
}

impl Printer {
    /// `note` gets what the format has no place for.
    pub fn new(format: Format, choice: Choice, setup: Setup, note: fn(&str)) -> io::Result<Self> {
        if format == Format::Csv {
            print(&csv::header(&choice)?)?;
        }
        Ok(Self { format, choice, setup, note })
    }

    fn left_out(&self, interval: &Interval) -> Vec<String> {
        let shown = self.choice.columns_for(interval);
        let share = |column| {
            let is_shown = match self.format {
                Format::Debug => column == Column::Undecoded,
                _ => shown.contains(&column),
            };
            interval
                .all
                .value(column, &Default::default())
                .filter(|&part| part >= NOTABLE && !is_shown)
                .map(percent)
        };
        let kernel =
            share(Column::Kernel).map(|part| format!("{part} of the CPU time, in the kernel"));
        let undecoded = share(Column::Undecoded)
            .map(|part| format!("{part} of the samples, whose code could not be read or decoded"));
        let lost = (interval.lost > 0)
            .then(|| format!("{} that the kernel dropped", counted(interval.lost, "record")));
        [kernel, undecoded, lost].into_iter().flatten().collect()
    }
}

/// Our signals are blocked, so a reader that has stalled must not keep us in a write.
fn print(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for piece in bytes.chunks(2048) {
        while !wait_writable(out.as_fd(), Duration::from_millis(200)) {
            if is_end_pending() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
        }
        out.write_all(piece)?;
        out.flush()?;
    }
    Ok(())
}

impl Viewer for Printer {
    fn show(&mut self, interval: Interval) -> io::Result<()> {
        print(&match self.format {
            Format::Table => table::of(&interval, &self.choice).into(),
            Format::Debug => table::for_debugging(&interval).into(),
            Format::Csv => csv::rows(&interval, &self.choice)?,
            Format::Json => {
                return print(json::line(&interval, &self.choice, &self.setup).as_bytes());
            }
        })?;
        if let parts @ [_, ..] = &self.left_out(&interval)[..] {
            (self.note)(&format!(
                "the columns of interval {} leave out {}",
                interval.number,
                parts.join("; ")
            ));
        }
        Ok(())
    }

    fn attend(&mut self) -> io::Result<Control> {
        let is_closed = news_of(io::stdout().as_fd()) == News::Gone;
        if is_closed { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(Control::GoOn) }
    }
}

pub(crate) use table::of as plain_table;
