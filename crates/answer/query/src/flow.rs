//! A recording's flow, whichever way it is stored.

use std::io;

use coreglass_firmware::GuestFlow;
use coreglass_model::flow::{
    Digester, Flow, RoundsByPlace, Sequences, Tallies, Visitor, Wanted, Weigh,
};
use coreglass_model::recording::Events;
use coreglass_pt::Trace;

use crate::loaded::Loaded;

pub enum AnyFlow<'a> {
    Packets(Trace<'a>),
    Guest(GuestFlow<'a>),
}

impl<'a> AnyFlow<'a> {
    pub fn new(
        Loaded { profile, image, schedule, .. }: &'a Loaded,
        events: &'a mut dyn Events,
    ) -> Self {
        let timed = profile.tracing().is_some_and(|tracing| tracing.timed);
        match schedule {
            Some(schedule) => Self::Guest(GuestFlow::new(&profile.catalog, schedule, events)),
            None => Self::Packets(Trace::new(events, image, timed)),
        }
    }
}

impl Flow for AnyFlow<'_> {
    fn tally(&mut self, wanted: Wanted, weigh: Weigh) -> io::Result<Tallies> {
        match self {
            Self::Packets(flow) => flow.tally(wanted, weigh),
            Self::Guest(flow) => flow.tally(wanted, weigh),
        }
    }

    fn rounds(&mut self, wanted: Wanted) -> io::Result<RoundsByPlace> {
        match self {
            Self::Packets(flow) => flow.rounds(wanted),
            Self::Guest(flow) => flow.rounds(wanted),
        }
    }

    fn narrow(&mut self, stretches: Option<Sequences>) {
        if let Self::Packets(flow) = self {
            flow.narrow(stretches);
        }
    }

    fn replay(&mut self, wanted: Wanted, visitor: &mut impl Visitor) -> io::Result<()> {
        match self {
            Self::Packets(flow) => flow.replay(wanted, visitor),
            Self::Guest(flow) => flow.replay(wanted, visitor),
        }
    }

    fn replay_in_parallel<V: Visitor, R: Send>(
        &mut self,
        wanted: Wanted,
        make: impl Fn() -> V + Sync,
        finish: impl Fn(V) -> R + Sync,
    ) -> io::Result<Vec<R>> {
        match self {
            Self::Packets(flow) => flow.replay_in_parallel(wanted, make, finish),
            Self::Guest(flow) => flow.replay_in_parallel(wanted, make, finish),
        }
    }

    fn replay_in_parts<D: Digester, R: Send>(
        &mut self,
        wanted: Wanted,
        make: impl Fn() -> D + Sync,
        join: impl FnMut(usize, D::Digest),
        finish: impl Fn(D) -> R + Sync,
    ) -> io::Result<Vec<R>> {
        match self {
            Self::Packets(flow) => flow.replay_in_parts(wanted, make, join, finish),
            Self::Guest(flow) => flow.replay_in_parts(wanted, make, join, finish),
        }
    }
}
