//! Makes a trace's timeline in two replays: one finds the floor that fits the budget, and one writes.

use coreglass_model::caveat::{Axis, Caveat};
use coreglass_model::event::Engine;
use coreglass_model::flow::Moment;
use coreglass_model::timeline::TimelineSink;

use super::checkpoints::Checkpointing;
use super::follow::Follower;
use super::slices::{Census, Clock, SliceLimits, Slices};
use super::{FlowError, Traced};
use crate::timeline::MAX_DEPTH;

impl Traced<'_, '_> {
    /// Writes a slice for each call. Gives the caveats.
    pub fn timeline(
        mut self,
        mut limits: SliceLimits,
        sink: &mut dyn TimelineSink,
    ) -> Result<Vec<Caveat>, FlowError> {
        self.need_flow("a timeline")?;
        // Finding checkpoints is far quicker than the two replays that they shorten.
        if self.may_leap() && !self.has_checkpoints() {
            self.add_up(&[], false, false)?;
        }
        let checkpoints = self.selection.profile.checkpoints.borrow();
        let route = self.narrow(&checkpoints, false);
        let (mut census, asked) = (Census::default(), limits.floor);
        let (parts, hints) = self.follow(
            &|_| true,
            route.as_ref(),
            || Slices::new(limits, None),
            |slices, _| slices.census,
        )?;
        parts.into_iter().for_each(|part| census.merge(part));
        if route.is_some() {
            let ends = checkpoints.ends().filter(|end| self.selection.has_thread(end.thread));
            census.lengths_of_threads.extend(ends.map(|end| (end.thread, end.instructions)));
        }
        let (floor, marks) = census.fit(limits.most);
        match limits.clock {
            Clock::Wall => limits.floor.time_ns = floor.max(asked.time_ns),
            Clock::Instructions => limits.floor.instructions = floor.max(asked.instructions),
        }
        let mut slices = Slices::new(limits, Some(sink));
        slices.most_marks = marks;
        if limits.clock == Clock::Instructions {
            slices.origins = census.origins(self.selection.catalog);
        }
        let mut follower =
            Follower::new(self.scope(), &hints, slices).with(Checkpointing::by(route.as_ref()));
        self.flow.replay(&|thread| self.selection.has_thread(thread), &mut follower)?;
        let (Slices { census, error, .. }, ..) = follower.finish();
        if route.is_some() {
            self.widen(&checkpoints);
        }
        error.map_or(Ok(()), Err)?;
        self.explain_timeline(&limits, asked, &census);
        Ok(self.caveats())
    }

    fn explain_timeline(&mut self, limits: &SliceLimits, asked: Moment, census: &Census) {
        let axis = match (limits.clock, self.tracing.engine()) {
            (Clock::Instructions, _) => Axis::Instructions,
            (Clock::Wall, Engine::Emulator) => Axis::Virtual,
            (Clock::Wall, Engine::IntelPt) => Axis::Hardware,
            (Clock::Wall, Engine::Software) if self.tracing.timed => Axis::Timed,
            (Clock::Wall, Engine::Software) => Axis::Spread,
        };
        self.notes.push(Caveat::Clock { axis });
        if census.too_short > 0 && limits.floor != (Moment { instructions: 0, time_ns: 1 }) {
            self.notes.push(Caveat::ShortCalls {
                calls: census.too_short,
                floor_ns: limits.floor.time_ns,
                floor_instructions: limits.floor.instructions,
                budget: (limits.floor != asked).then_some(limits.most),
            });
        }
        if census.too_deep > 0 {
            self.notes.push(Caveat::DeepCalls { calls: census.too_deep, depth: MAX_DEPTH as u64 });
        }
    }
}
