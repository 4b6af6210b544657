//! What happens when a thread comes to the trigger function, or back from it.

use coreglass_model::event::{Ending, SlowCall};
use coreglass_model::units::duration;

use super::{Need, Space};
use crate::trigger::{OpenCall, Place, Trigger};
use crate::{Shared, calls, lock};

impl Space {
    /// Thread `tid` is at `address`, with this `stack` pointer and R14.
    pub(super) fn watch(&mut self, tid: u32, address: u64, stack: [u64; 2]) -> Result<(), Need> {
        if self.shared.setup.trigger.is_none() {
            return Ok(());
        }
        let (shared, watch) = (self.shared.clone(), &mut self.translator.watch);
        if let Some(area) = self.areas.get_mut(&tid).filter(|_| watch.has_goroutines()) {
            watch.note_visit(tid, stack[1], area.stopwatch_reading().own_ticks[0]);
        }
        let Some(trigger) =
            shared.setup.trigger.as_ref().filter(|_| self.translator.watch.covers(address))
        else {
            return Ok(());
        };
        let what = match trigger.slower_than_ns {
            None => Some(format!("reached {}", trigger.function)),
            Some(limit_ns) => self.time_call(&shared, (trigger, limit_ns), (tid, address, stack)),
        };
        let Some(what) = what else { return Ok(()) };
        // So that the recording has the code and the name of where it stops.
        let _ = self.translator.fragment(address, self.arrival(tid));
        let (thread, after_slow_call) = (self.areas[&tid].thread, trigger.slower_than_ns.is_some());
        shared.fired.get_or_init(|| Ending { thread, what, after_slow_call });
        Err(Need::Trigger)
    }

    /// Gives what the thread has done, if tracing is to stop for that.
    fn time_call(
        &mut self,
        Shared { output, procfs, slowest, fired, .. }: &Shared,
        (trigger, limit_ns): (&Trigger, u64),
        (tid, address, stack): (u32, u64, [u64; 2]),
    ) -> Option<String> {
        let (area, translator) = (self.areas.get_mut(&tid)?, &mut self.translator);
        let (watch, epoch) = (&mut translator.watch, translator.code.epoch);
        let times = || procfs.scheduler_times(tid).filter(|times| times.running_ns > 0);
        let (now, span_ns) = (area.stopwatch_reading(), |ticks| output.ticks.span_ns(ticks));
        let peek = |address, bytes: &mut [u8]| translator.code.peek(address, bytes);
        let place = Place::of(stack, &peek);
        // A call within a call would only be kept twice.
        let returned = watch
            .close(tid, address, place, &peek)
            .filter(|_| trigger.count.is_none() || !watch.is_within(tid, place));
        if let Some(call) =
            returned.filter(|call| call.measure(now, None, span_ns).duration_ns >= limit_ns)
        {
            let end_stretch = area.start_stretch(address, epoch, &translator.cache);
            let event = SlowCall {
                thread: area.thread,
                function: trigger.function.clone(),
                first_stretch: if call.has_moved { end_stretch } else { call.sequence },
                end_stretch,
                ..call.measure(now, times(), span_ns)
            };
            let what =
                format!("returned from {} after {}", trigger.function, duration(event.duration_ns));
            let mut slowest = lock(slowest);
            if fired.get().is_none() && (trigger.count.is_some() || slowest.0.is_empty()) {
                slowest.offer(event, trigger.count.unwrap_or(1), |range| {
                    output.copy_stretches(area.thread, range)
                });
                if trigger.count.is_none() {
                    return Some(what);
                }
            }
        }
        if let Some(returns_to) =
            watch.entries.contains(&address).then(|| calls::word(&peek, stack[0])).flatten()
        {
            let sequence = area.start_stretch(address, epoch, &translator.cache);
            let call = OpenCall {
                returns_to,
                stack: place.returned(),
                start: now,
                scheduler: times(),
                sequence,
                waited_ticks: 0,
                has_moved: false,
            };
            if watch.open(tid, call) {
                translator.cache.retire(returns_to..returns_to.saturating_add(1));
            }
        }
        let first = watch.outermost(tid).map(|call| call.sequence.saturating_sub(1));
        area.is_timed = first.is_some();
        output.pin(area.thread, first);
        None
    }
}
