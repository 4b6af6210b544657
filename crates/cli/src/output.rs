//! How `report` and `diff` write their answer.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use coreglass_model::page::Page;
use coreglass_model::table::Report;
use coreglass_render::text::Screen;
use coreglass_render::{csv, html, json, text};

use crate::{FailedGate, destination, terminal, wrong_call};

#[derive(Args)]
pub struct Output {
    /// How to write it [default: html if -o ends in .html, or else text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// How many rows text shows of a view other than the summary, or 0 for all; JSON and CSV always have all
    #[arg(long, value_name = "N", default_value_t = 30)]
    top: usize,
    /// Where to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the page, to coreglass.html unless -o names a file, and open it in your browser
    #[arg(long)]
    open: bool,
}

/// Where --open writes. A browser in a sandbox cannot read the temporary folder.
const DEFAULT_PAGE: &str = "coreglass.html";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
    Csv,
    /// One page that needs no other file; a report's summary has every view
    Html,
}

impl Output {
    fn format(&self) -> Format {
        let is_page = self
            .output
            .as_ref()
            .and_then(|path| path.extension())
            .is_some_and(|extension| extension == "html");
        self.format.unwrap_or(if is_page || self.open { Format::Html } else { Format::Text })
    }

    /// Whether it is a page. That is refused before any work if it would fill a terminal.
    pub fn is_page(&self) -> Result<bool> {
        let is_page = self.format() == Format::Html;
        if self.open && (!is_page || self.output.as_ref().is_some_and(|path| path == "-")) {
            return Err(wrong_call(
                "--open writes a page to a file, so it goes with no other format, nor with -o -",
            ));
        } else if is_page && !self.open && self.output.is_none() && io::stdout().is_terminal() {
            return Err(wrong_call("a page is for a browser; use --open, or name a file with -o"));
        }
        Ok(is_page)
    }

    pub fn write_page(&self, page: &Page) -> Result<()> {
        let path = self.output.as_deref().or(self.open.then_some(Path::new(DEFAULT_PAGE)));
        let mut written = destination::write_to(path, |out| Ok(html::write(page, out)?));
        if let Some(path) = path.filter(|_| self.open) {
            written = written.and_then(|()| show(path));
        }
        gate(&page.heading, written)
    }

    pub fn write(&self, report: Report, is_summary: bool) -> Result<()> {
        let screen = if self.output.is_some() {
            terminal::NO_SCREEN
        } else {
            terminal::screen_of(&io::stdout())
        };
        let screen =
            Screen { rows: Some(self.top).filter(|&rows| rows > 0 && !is_summary), ..screen };
        let write: &dyn Fn(&mut dyn io::Write) -> io::Result<()> = match self.format() {
            Format::Html => return self.write_page(&report.into()),
            Format::Text => &|out| text::write(&report, screen, out),
            Format::Json => &|out| json::write(&report, out),
            Format::Csv => &|out| csv::write(&report, out),
        };
        let written = destination::write_to(self.output.as_deref(), |out| Ok(write(out)?));
        if self.format() == Format::Csv && written.is_ok() {
            let methods =
                report.tables.iter().map(|table| &table.method).filter(|method| !method.is_empty());
            [&report.method].into_iter().chain(methods).for_each(|line| terminal::say(line));
            terminal::say_caveats(&report.caveats);
        }
        gate(&report, written)
    }
}

fn show(page: &Path) -> Result<()> {
    terminal::say(&format!("wrote {}", page.display()));
    open::that_detached(std::path::absolute(page)?)
        .context("cannot start a browser with xdg-open or the like; open that file yourself")
}

/// A gate fails even if nobody reads the report to its end.
fn gate(report: &Report, written: Result<()>) -> Result<()> {
    match &report.failures[..] {
        [] => written,
        _ if written.as_ref().is_err_and(|error| !crate::is_closed_pipe(error)) => written,
        failures => Err(FailedGate(failures.join("; ")).into()),
    }
}
