//! Intel PT's other readers and writers: GDB, LLDB and perf.

mod bundles;
mod gdb;
mod hardware;
mod like_gdbserver;
mod lldb;
mod perf;
mod protocol;
mod stores;

use std::fs::File;

use coreglass_model::event::Event;
use coreglass_model::flow::Flow;
use coreglass_model::recording::Reader;
use coreglass_perf::file::{ImportOptions, import};
use coreglass_pt::{Image, Trace};
use coreglass_symbols::elf::Binary;
use coreglass_testkit::flow::Listing;

use crate::support::{Lab, Running};

impl Lab {
    /// With `./history`, whose addresses are the same in its file and in every run.
    fn with_history() -> Self {
        let lab = Self::with(&[]);
        lab.build("history", &["-static"]);
        lab
    }

    fn trace_history(&self, arguments: &str) -> Listing {
        assert_eq!(
            self.outcome(&format!("./coreglass trace -q --engine software ./history {arguments}"))
                .0,
            Some(83)
        );
        self.listing("coreglass.rec")
    }

    /// What we decode from a recording, a bundle's `trace.json` or a `.data` file.
    fn listing(&self, name: &str) -> Listing {
        let (path, mut image, mut events) = (self.path(name), Image::default(), Vec::new());
        let mut take = |event: &Event| {
            events.extend(image.take(event.clone()));
            Ok(())
        };
        let file = File::open(&path).unwrap();
        match name.rsplit('.').next() {
            Some("json") => coreglass_remote::bundle::import(&path, Vec::new(), &mut take).unwrap(),
            Some("data") => {
                let written = file.metadata().unwrap().modified().ok();
                let options = ImportOptions { written, ..ImportOptions::default() };
                import(file, options, &mut take).unwrap()
            }
            _ => {
                let mut reader = Reader::new(file).unwrap();
                std::iter::from_fn(|| reader.next_event().unwrap())
                    .for_each(|event| take(&event).unwrap());
            }
        }
        let mut listing = Listing::default();
        Trace::new(&mut events, &image, false).replay(&|_| true, &mut listing).unwrap();
        listing
    }

    /// From the first instruction of `work` up to that of `done`.
    fn work_in<'a>(&self, addresses: &'a [u64]) -> &'a [u64] {
        let binary = Binary::open(&self.path("history")).unwrap();
        let [start, end] = ["work", "done"].map(|name| {
            addresses.iter().position(|&address| address == binary.functions_named(name)[0])
        });
        let work = &addresses[start.unwrap()..end.unwrap_or(addresses.len())];
        assert!(work.len() > 1000);
        work
    }

    /// A server, and its address.
    fn serve(&self, arguments: &str) -> (Running, String) {
        let mut server = Running::start(
            &mut self.shell(&format!("exec ./coreglass serve --listen 0 {arguments}")),
        );
        let address = std::iter::repeat_with(|| server.error_line())
            .find_map(|line| Some(line.split_once("listening on ")?.1.to_owned()));
        (server, address.unwrap())
    }

    /// Runs a debugger's commands, a line each, and gives all that it printed.
    fn debug(&self, debugger: &std::path::Path, flags: &str, commands: &str) -> String {
        self.write("commands", commands);
        let output = self
            .shell(&format!("timeout 100 \"$0\" {flags} 2>&1 < /dev/null"))
            .arg(debugger)
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(output.status.success(), "{text}");
        text
    }
}

/// The address on each line of a debugger's numbered list of instructions.
fn listed(text: &str) -> Vec<u64> {
    let address =
        |line: &str| match line.split_whitespace().filter(|&word| word != "=>").collect::<Vec<_>>()
            [..]
        {
            [number, address, ..] if number.trim_end_matches(':').parse::<u64>().is_ok() => {
                u64::from_str_radix(address.strip_prefix("0x")?.trim_end_matches(':'), 16).ok()
            }
            _ => None,
        };
    text.lines().filter_map(address).collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let missing = parts
        .iter()
        .try_fold(text, |rest, part| rest.split_once(part).map(|halves| halves.1).ok_or(part));
    let brief = Vec::from_iter(text.lines().filter(|line| listed(line).is_empty())).join("\n");
    assert!(missing.is_ok(), "no {missing:?} in its place in:\n{brief}");
}
