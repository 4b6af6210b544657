//! A recording that is open, and the passes that each kind of question makes over it.

pub mod formats;
mod progress;

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coreglass_analysis::diff::Side;
use coreglass_analysis::{Filter, Profile, Selection, Study, Traced, View};
use coreglass_model::caveat::{Caveat, Kind};
use coreglass_model::event::{Event, Kept, Tracing};
use coreglass_model::page::Page;
use coreglass_model::recording::Events;
use coreglass_model::table::Report;
use coreglass_perf::export::{Exported, Gatherer};
use coreglass_pt::Image;
use coreglass_symbols::describe::Supplied;
use coreglass_symbols::elf::Binary;
use formats::{as_recording, cannot_read, read_events};
use progress::Progress;

use crate::SourceSearch;
use crate::flow::AnyFlow;
use crate::views::Question;

/// A file of any format that coreglass reads.
pub struct Input {
    pub(crate) path: PathBuf,
    recording: File,
    caveats: Vec<Caveat>,
    /// The binaries that `--elf` gave.
    supplied: Vec<Arc<Binary>>,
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
        let _progress = Progress::start(&format!("importing {}", path.display()), None);
        let recording = as_recording(path, supplied.clone(), &mut caveats)
            .with_context(|| cannot_read(path))?;
        Ok(Self { path: path.into(), recording, caveats, supplied, passes: 0 })
    }

    /// A recording that is open already, and is called `path` in messages.
    pub fn of(recording: File, path: &Path) -> Self {
        Self { path: path.into(), recording, caveats: Vec::new(), supplied: Vec::new(), passes: 0 }
    }

    /// Adds up all events, and gathers the code of a trace.
    pub(crate) fn profile(&mut self, filter: Filter) -> Result<(Profile, Image)> {
        self.fill(Profile::new(filter))
    }

    /// The same for a profile that has been prepared.
    pub(crate) fn fill(&mut self, mut profile: Profile) -> Result<(Profile, Image)> {
        let (mut image, mut supplied) = (Image::default(), Supplied::new(&self.supplied));
        let damage = self.for_each_event(|event| {
            supplied.see(&event);
            image.take(event).into_iter().for_each(|event| profile.add(event));
            Ok(())
        })?;
        let unused = supplied.caveats();
        let caveats = Vec::from_iter(self.caveats.iter().cloned().chain(damage).chain(unused));
        caveats.into_iter().for_each(|caveat| profile.note(caveat));
        profile.close();
        profile.follow_guest(self)?;
        Ok((profile, image))
    }

    /// Fills the profile, and lets `ask` put questions to it.
    pub(crate) fn study<T>(
        &mut self,
        profile: Profile,
        ask: impl for<'s, 'a> FnOnce(&'s Selection<'a>, &mut Study<'s, 'a, AnyFlow<'s>>) -> Result<T>,
    ) -> Result<T> {
        let (profile, image) = self.fill(profile)?;
        let selection = Selection::new(&profile).with_context(|| self.cannot_read())?;
        ask(&selection, &mut Study::new(&selection, AnyFlow::new(&profile, &image, self)))
    }

    /// Answers one question about the recording.
    pub fn report(
        &mut self,
        filter: Filter,
        question: Question,
        search: &SourceSearch,
    ) -> Result<Report> {
        let (mut profile, cannot) =
            (Profile::new(filter), format!("cannot show that of {}", self.path.display()));
        question.analysis().into_iter().for_each(|view| profile.prepare_for(view));
        self.study(profile, |selection, study| {
            question.ask(study, &mut search.for_run(selection.profile().session())).context(cannot)
        })
    }

    /// Every view that it has data for.
    pub fn page(&mut self, filter: Filter, search: &SourceSearch) -> Result<Page> {
        let mut profile = Profile::new(filter);
        profile.prepare_for_page();
        self.study(profile, |selection, study| {
            Ok(study.page(&mut search.for_run(selection.profile().session()))?)
        })
    }

    /// What a comparison needs of it. `is_gated` if a gate will look at that.
    pub fn side(&mut self, filter: Filter, view: View, is_gated: bool) -> Result<Side> {
        let (mut profile, name) = (Profile::new(filter), self.path.display().to_string());
        profile.prepare_for(view);
        self.study(profile, |_, study| {
            let side = study.side(name.clone(), view, is_gated);
            side.with_context(|| format!("cannot show that of {name}"))
        })
    }

    /// The threads and the time that the filter wants of a trace, for another tool.
    pub fn exported(&mut self, filter: Filter) -> Result<Exported> {
        let (window_ns, mut gatherer) = (filter.window_ns.clone(), Gatherer::default());
        let (profile, _) = self.profile(filter)?;
        let selection = Selection::new(&profile).with_context(|| self.cannot_read())?;
        let caveats = selection.caveats(false);
        let refusal =
            |kind: Kind, message: String| match caveats.iter().find(|caveat| caveat.kind() == kind)
            {
                Some(caveat) => anyhow::Error::new(caveat.clone()).context(message),
                None => anyhow::Error::msg(message),
            };
        let path = self.path.display().to_string();
        if profile.is_guest()
            || profile.tracing().is_none_or(|tracing| tracing.kept() == Kept::Counts)
        {
            let message = format!(
                "{path} has no Intel PT packets that can be used; use coreglass trace, without --counts or --memory"
            );
            return Err(refusal(Kind::CodeMissing, message));
        }
        self.for_each_event(|event| {
            gatherer.add(event, &window_ns);
            Ok(())
        })?;
        let mut trace = gatherer.finish(|thread| selection.has_thread(thread.id));
        if trace.processes.is_empty() {
            return Err(refusal(
                Kind::NoSuchThread,
                format!("no thread of {path} has packets that the filters let through"),
            ));
        }
        trace.caveats.extend(caveats);
        Ok(trace)
    }

    /// The selection of a trace, with the means to decode it.
    pub(crate) fn traced<'s, 'a>(
        &'s mut self,
        selection: &'s Selection<'a>,
        tracing: Tracing,
        image: &'s Image,
    ) -> Traced<'s, 'a, AnyFlow<'s>> {
        Traced::new(selection, tracing, AnyFlow::new(selection.profile(), image, self))
    }

    /// Reads from the start, and gives caveats about what had to be skipped.
    pub(crate) fn for_each_event(
        &mut self,
        visit: impl FnMut(Event) -> io::Result<()>,
    ) -> Result<Vec<Caveat>> {
        self.passes += 1;
        let what = format!("reading {}, pass {}", self.path.display(), self.passes);
        let progress = Progress::start(&what, self.recording.metadata().ok().map(|it| it.len()));
        self.recording.rewind().with_context(|| self.cannot_read())?;
        read_events(progress.of(&self.recording), &self.path, visit)
    }

    pub(crate) fn cannot_read(&self) -> String {
        cannot_read(&self.path)
    }
}

impl Events for Input {
    fn read(&mut self, visit: &mut dyn FnMut(Event)) -> io::Result<()> {
        let visit = |event| {
            visit(event);
            Ok(())
        };
        self.for_each_event(visit).map(drop).map_err(io::Error::other)
    }
}
