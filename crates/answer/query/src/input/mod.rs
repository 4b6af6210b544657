//! A recording that is open, and can be read again and again.

pub mod cache;
mod debuginfod;
pub mod formats;
mod progress;
mod regions;

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::Event;
use coreglass_model::recording::Events;
use coreglass_symbols::describe::Supplied;
use coreglass_symbols::elf::Binary;
use formats::{as_recording, cannot_read, read_events, renamed};
use progress::Progress;
use regions::Sieve;

/// A file of any format that coreglass reads.
pub struct Input {
    pub(crate) path: PathBuf,
    pub(crate) recording: File,
    caveats: Vec<Caveat>,
    /// The binaries that `--elf` gave.
    pub(crate) supplied: Vec<Arc<Binary>>,
    /// The times of the only counts that are to be read.
    region_ns: Option<std::ops::Range<u64>>,
    passes: u32,
}

impl Input {
    /// `-` is standard input. `elf_files` supply names.
    pub fn open(path: &Path, elf_files: &[PathBuf]) -> Result<Self> {
        let load = |path: &PathBuf| {
            Binary::open(path)
                .map(Arc::new)
                .with_context(|| format!("cannot read {}", path.display()))
        };
        let supplied: Vec<_> = elf_files.iter().map(load).collect::<Result<_>>()?;
        let mut caveats = Vec::new();
        let importing = || Progress::start(&format!("importing {}", path.display()), None);
        let progress = importing();
        let mut recording = as_recording(path, supplied.clone(), &mut caveats)
            .with_context(|| cannot_read(path))?;
        drop(progress);
        let fetched = debuginfod::fetch(&mut recording, &supplied, &mut caveats)?;
        let _progress = importing();
        let recording = renamed(recording, path, fetched, &mut caveats)?;
        Ok(Self { path: path.into(), recording, caveats, supplied, region_ns: None, passes: 0 })
    }

    /// A recording that is open already, and is called `path` in messages.
    pub fn of(recording: File, path: &Path) -> Self {
        Self {
            path: path.into(),
            recording,
            caveats: Vec::new(),
            supplied: Vec::new(),
            region_ns: None,
            passes: 0,
        }
    }

    /// Reads from the start, and gives caveats about what had to be skipped.
    pub(crate) fn for_each_event(
        &mut self,
        visit: impl FnMut(Event) -> io::Result<()>,
    ) -> Result<Vec<Caveat>> {
        self.passes += 1;
        let what = format!("reading {}, pass {}", self.path.display(), self.passes);
        let progress =
            Progress::start(&what, self.recording.metadata().ok().map(|file| file.len()));
        self.recording.rewind().with_context(|| self.cannot_read())?;
        read_events(progress.of(&self.recording), &self.path, visit)
    }

    pub(crate) fn cannot_read(&self) -> String {
        cannot_read(&self.path)
    }
}

impl Events for Input {
    /// The events end with caveats on the file itself.
    fn read(&mut self, visit: &mut dyn FnMut(Event)) -> io::Result<()> {
        let mut supplied = Supplied::new(&self.supplied);
        let mut sieve = Sieve::new(self.region_ns.clone());
        let pass_on = |event| {
            supplied.see(&event);
            sieve.keeps(&event).then(|| visit(event));
            Ok(())
        };
        let damage = self.for_each_event(pass_on).map_err(io::Error::other)?;
        let caveats = self.caveats.iter().cloned().chain(damage).chain(supplied.caveats());
        caveats.map(Event::Caveat).for_each(visit);
        Ok(())
    }
}
