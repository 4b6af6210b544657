//! What the commands ask of an input.

use anyhow::{Context, Result};
use coreglass_analysis::Selection;
use coreglass_analysis::diff::Side;
use coreglass_model::page::Page;
use coreglass_model::table::Report;

use crate::input::Input;
use crate::input::cache::Slot;
use crate::loaded::{Keeps, Loaded, Options};
use crate::page::{PAGE_KEEPS, page};
use crate::side::{Uses, side};
use crate::sources::SourceSearch;
use crate::study::Study;
use crate::views::Question;

impl Input {
    /// Makes the first pass and applies the filters. `then` gets the input back, for further passes.
    pub(crate) fn select<T>(
        &mut self,
        mut options: Options,
        keeps: Keeps,
        then: impl for<'a> FnOnce(&'a Loaded, &Selection<'a>, &mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(window_ns) = options
            .filter
            .region
            .as_ref()
            .map(|wanted| self.pick_region(wanted))
            .transpose()?
            .flatten()
        {
            options.filter.window_ns = window_ns;
        }
        let mut loaded = Loaded::read(self, options, keeps)?;
        let is_picked = loaded.profile.filter.region.is_some();
        loaded.profile.caveats.retain(|caveat| {
            !(is_picked && *caveat == coreglass_model::caveat::Caveat::RegionsMarked)
        });
        let checkpoints = &loaded.profile.checkpoints;
        let slot = loaded.profile.tracing().and_then(|_| Slot::of(&self.recording));
        checkpoints.replace(slot.as_ref().and_then(Slot::load).unwrap_or_default());
        let known = checkpoints.borrow().threads();
        let answer = then(&loaded, &loaded.select().with_context(|| self.cannot_read())?, self)?;
        if let Some(slot) = slot.filter(|_| checkpoints.borrow().threads() > known) {
            slot.save(&checkpoints.borrow());
        }
        Ok(answer)
    }

    pub(crate) fn study<T>(
        &mut self,
        (options, keeps): (Options, Keeps),
        search: &SourceSearch,
        ask: impl FnOnce(&mut Study) -> Result<T>,
    ) -> Result<T> {
        self.select(options, keeps, |loaded, selection, input| {
            ask(&mut Study::new(loaded, selection, input, search))
        })
    }

    /// Answers one question about the recording.
    pub fn report(
        &mut self,
        options: Options,
        question: Question,
        search: &SourceSearch,
    ) -> Result<Report> {
        let cannot = format!("cannot show that of {}", self.path.display());
        self.study((options, question.key.keeps), search, |study| {
            question.ask(study).context(cannot)
        })
    }

    /// Every view that it has data for.
    pub fn page(&mut self, options: Options, search: &SourceSearch) -> Result<Page> {
        self.study((options, PAGE_KEEPS), search, page)
    }

    /// What a comparison needs of it.
    pub fn side(&mut self, options: Options, question: Question, uses: Uses) -> Result<Side> {
        let name = self.path.display().to_string();
        self.study((options, question.key.keeps), &SourceSearch::default(), |study| {
            side(study, name.clone(), question, uses)
                .with_context(|| format!("cannot show that of {name}"))
        })
    }
}
