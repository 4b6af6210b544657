//! Adds to a command the options that make its runtime name its code, and clears up after them.

use std::ffi::OsString;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::Toolchain;
use coreglass_perf::record::{Body, Record};
use coreglass_recorder::preload::cached_file;
use coreglass_runtimes::node;
use foldhash::HashSet;

pub struct Asking {
    /// The last word of the options.
    hook: String,
    /// The processes that have them. Their maps are removed when this is dropped.
    pub pids: HashSet<u32>,
}

impl Asking {
    /// With the command to run, if that is to be another.
    pub fn of(words: &[OsString]) -> Option<(Self, Vec<OsString>)> {
        let mut hook = String::new();
        let words = node::with_options(words, || {
            hook = cached_file("node", "cjs", node::HOOK.as_bytes())?.to_str()?.into();
            Some(hook.clone())
        })?;
        Some((Self { hook, pids: HashSet::default() }, words))
    }

    pub fn caveat(&self) -> Caveat {
        Caveat::RuntimeAsked { language: Toolchain::Node, options: node::NAMING.join(" ") }
    }

    /// Takes the options out of command lines, which then read as the user wrote them.
    pub fn see(&mut self, records: &mut [Record]) {
        for Record { pid, body, .. } in records {
            if let Body::Command(command) = body
                && let Some((start, rest)) = command.split_once(&self.hook)
                && let Some((start, _)) = start.rsplit_once(node::NAMING[0])
            {
                *command = format!("{}{rest}", start.trim_end());
                self.pids.insert(*pid);
            }
        }
    }
}

impl Drop for Asking {
    fn drop(&mut self) {
        // A shell that only passed the options on has none.
        self.pids.iter().for_each(|&pid| drop(std::fs::remove_file(node::map_path(pid))));
    }
}
