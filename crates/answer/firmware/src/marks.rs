//! The functions that the user has named as idle, or as releasing a task.

use coreglass_analysis::call_stack::Position;
use coreglass_analysis::catalog::Catalog;

use super::GuestOptions;
use super::blocks::{Blocks, Facts};

/// Each is given by where the guest has it.
#[derive(Clone, Default)]
pub struct Marks {
    idle: Vec<u64>,
    /// Each with the name of its task.
    releases: Vec<(String, u64)>,
    /// The first option that names a function that never ran, and that name.
    pub unknown: Option<(&'static str, String)>,
}

impl Marks {
    pub fn new(options: &GuestOptions, catalog: &Catalog, blocks: &Blocks) -> Self {
        let mut unknown = None;
        let mut starts = |option, wanted: &String| {
            let is_named = |facts: &&Facts| {
                catalog.known(facts.place()).is_some_and(|known| known.label == *wanted)
                    || catalog.function(facts.place()).is_some_and(|symbol| symbol.name == *wanted)
            };
            let entries = blocks.facts.iter().filter(|facts| facts.position == Position::Start);
            let mut starts = Vec::from_iter(entries.filter(is_named).map(|facts| facts.start));
            starts.sort_unstable();
            starts.dedup();
            if starts.is_empty() {
                unknown.get_or_insert((option, wanted.clone()));
            }
            starts
        };
        let idle = options.idle_functions.iter().flat_map(|name| starts("--idle", name)).collect();
        let releases = options.releases.iter().flat_map(|(task, function)| {
            starts("--release", function).into_iter().map(|start| (task.clone(), start))
        });
        Self { idle, releases: releases.collect(), unknown }
    }

    pub fn has(&self, start: u64) -> bool {
        self.idles(start) || self.releases(start)
    }

    pub fn idles(&self, start: u64) -> bool {
        self.idle.contains(&start)
    }

    pub fn releases(&self, start: u64) -> bool {
        self.releases.iter().any(|release| release.1 == start)
    }

    pub fn has_releases(&self) -> bool {
        !self.releases.is_empty()
    }

    /// Those that release a task, which `is_meant` knows the names of.
    pub fn releases_of(&self, is_meant: impl Fn(&str) -> bool) -> Vec<u64> {
        self.releases.iter().filter(|(task, _)| is_meant(task)).map(|release| release.1).collect()
    }
}
