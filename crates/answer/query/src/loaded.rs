//! The first pass over a recording, which hands each event to the one that adds it up.

use std::io;

use anyhow::{Result, bail};
use coreglass_analysis::{Detail, Extra, Filter, Profile, Selection};
use coreglass_enclave_analysis::{EnclaveOptions, Enclaves};
use coreglass_firmware::{Decoder, GuestFlow, GuestOptions, Schedule};
use coreglass_model::caveat::Caveat;
use coreglass_model::flow::Flow;
use coreglass_model::recording::Events;
use coreglass_pt::{Image, Trace};

/// All that the user says of what to look at.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Which part of the recording.
    pub filter: Filter,
    /// What concerns enclaves alone.
    pub enclaves: EnclaveOptions,
    /// What concerns guests alone.
    pub guest: GuestOptions,
}

/// What the pass keeps only for the views that need it.
#[derive(Clone, Copy)]
pub struct Keeps {
    pub(crate) detail: Detail,
    /// The time of every enclave call.
    pub(crate) enclave_points: bool,
}

impl Keeps {
    /// Only what all views need.
    pub const LEAST: Self = Self::of_accesses(false, Extra::Nothing);
    pub(crate) const ENCLAVE_POINTS: Self = Self { enclave_points: true, ..Self::LEAST };

    pub(crate) const fn of_accesses(is_for_accesses: bool, accesses: Extra) -> Self {
        Self { detail: Detail { is_for_accesses, accesses, touches: false }, enclave_points: false }
    }
}

/// A recording, added up.
pub struct Loaded {
    pub(crate) options: Options,
    pub(crate) profile: Profile,
    /// The code that a trace's packets refer to.
    pub(crate) image: Image,
    pub(crate) enclaves: Enclaves,
    pub(crate) schedule: Option<Schedule>,
}

impl Loaded {
    /// A guest's steps take further passes.
    pub fn read(events: &mut dyn Events, options: Options, keeps: Keeps) -> io::Result<Self> {
        let mut profile = Profile::new(options.filter.clone(), keeps.detail);
        let mut enclaves = Enclaves::new(options.enclaves.clone(), keeps.enclave_points);
        let (mut image, mut guest) = (Image::default(), Decoder::default());
        events.read(&mut |event| {
            let rest = image.take(event).and_then(|event| guest.take(event));
            if let Some(event) =
                rest.and_then(|event| enclaves.take(event, &options.filter.window_ns))
            {
                profile.add(event);
            }
        })?;
        enclaves.close();
        profile.lacks_samples = enclaves.is_recorded().then_some(Caveat::OnlyEnclaveCalls);
        profile.close();
        let schedule = guest.decode(options.guest.clone(), &mut profile, events)?;
        Ok(Self { options, profile, image, enclaves, schedule })
    }

    /// Its flow, whichever way that is stored. `events` must be those that it was read from.
    pub(crate) fn flow<'a>(&'a self, events: &'a mut dyn Events) -> Box<dyn Flow + 'a> {
        let timed = self.profile.tracing().is_some_and(|tracing| tracing.timed);
        match &self.schedule {
            Some(schedule) => Box::new(GuestFlow::new(&self.profile.catalog, schedule, events)),
            None => Box::new(Trace::new(events, &self.image, timed)),
        }
    }

    /// Applies the filters. An option that can have no effect is an error, or a script would take
    /// silence for a check.
    pub fn select(&self) -> Result<Selection<'_>> {
        let Options { enclaves, guest, .. } = &self.options;
        if let Some(option) = guest.any_given().filter(|_| self.schedule.is_none()) {
            bail!("{option} is for an emulated machine, and it is not of one; use coreglass guest");
        } else if let Some(option) = enclaves.any_given().filter(|_| !self.enclaves.is_recorded()) {
            bail!("{option} is for enclaves, and it has none; use coreglass record --enclave");
        }
        self.schedule.iter().try_for_each(Schedule::check_names)?;
        Ok(Selection::new(&self.profile, &self.enclaves.call_names())?)
    }
}
