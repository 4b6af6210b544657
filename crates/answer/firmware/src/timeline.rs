//! The tracks that say which context had each CPU, and where each task's worst response is.

use std::io;
use std::ops::Range;

use coreglass_model::caveat::Caveat;
use coreglass_model::flow::Wanted;
use coreglass_model::recording::Events;
use coreglass_model::timeline::{TimelineSink, Track};

use super::context::NOBODY;
use super::watcher::Watcher;
use super::{CPU_THREADS, PID, Schedule, in_ps};
use crate::Firmware;
use coreglass_analysis::{Clock, SliceLimits};

/// The ids of the tracks of worst responses start here.
const RESPONSE_TRACKS: u32 = 2 * CPU_THREADS;

struct Turns<'a> {
    wanted: Wanted<'a>,
    sink: &'a mut dyn TimelineSink,
    names: Vec<String>,
    window_ps: Range<u64>,
    floor_ps: u64,
    written: u64,
    left_out: u64,
    result: io::Result<()>,
}

impl Watcher for Turns<'_> {
    fn occupied(&mut self, cpu: u32, context: u32, time_ps: Range<u64>) {
        let (start, end) =
            (time_ps.start.max(self.window_ps.start), time_ps.end.min(self.window_ps.end));
        if start >= end || self.result.is_err() || context != NOBODY && !(self.wanted)(context) {
        } else if end - start < self.floor_ps {
            self.left_out += 1;
        } else {
            self.written += 1;
            self.result =
                slice(self.sink, CPU_THREADS + cpu, &self.names[context as usize], start..end);
        }
    }
}

fn slice(
    sink: &mut dyn TimelineSink,
    track: u32,
    name: &str,
    time_ps: Range<u64>,
) -> io::Result<()> {
    sink.begin(track, time_ps.start / 1000, name)?;
    sink.end(track, time_ps.end / 1000)
}

fn track(id: u32, thread_name: &str) -> Track<'_> {
    Track { id, pid: PID, tid: PID + id, process_name: "guest", thread_name, parent: None }
}

impl Schedule {
    fn slice_name(&self, context: u32) -> String {
        let is_task = context != NOBODY && !self.is_handler(context);
        format!("{}{}", if is_task { "task: " } else { "" }, self.thread_name(context))
    }
}

impl Firmware<'_, '_> {
    /// Writes a guest's tracks of CPUs, in at most half of the budget, and takes that off `limits`.
    /// Gives a caveat on what was left out.
    pub fn write_turns(
        &self,
        limits: &mut SliceLimits,
        sink: &mut dyn TimelineSink,
        events: &mut dyn Events,
    ) -> io::Result<Option<Caveat>> {
        let schedule = self.schedule;
        if self.schedule.options.one_track {
            // A call that a switch reopens may end at once.
            limits.floor.time_ns = limits.floor.time_ns.max(1);
        }
        if self.schedule.options.one_track
            || limits.clock != Clock::Wall
            || !self.selection.profile.filter.functions.is_empty()
        {
            return Ok(None);
        }
        for &cpu in &schedule.outcome.cpus {
            sink.track(track(CPU_THREADS + cpu, &format!("CPU {cpu}")))?;
        }
        let (window_ps, mut written) = (in_ps(&self.selection.profile.filter.window_ns), 0);
        for task in schedule
            .tasks()
            .filter(|&task| self.selection.has_thread(task))
            .take((limits.most / 4) as usize)
        {
            let responses = &schedule.figures.usages[task as usize].responses;
            if let Some(worst) =
                responses.longest_ps.clone().filter(|span| responses.count > 1 && !span.is_empty())
            {
                let (id, name) = (
                    RESPONSE_TRACKS + task,
                    format!("worst response: {}", schedule.names[task as usize]),
                );
                sink.track(Track {
                    parent: schedule.outcome.cpus.first().map(|cpu| CPU_THREADS + cpu),
                    ..track(id, &name)
                })?;
                slice(sink, id, &name, worst.start..worst.end.min(window_ps.end))?;
                written += 1;
            }
        }
        let floor_ps = schedule
            .figures
            .turns_ps
            .floor_for(limits.most / 2)
            .max(limits.floor.time_ns.saturating_mul(1000));
        let names =
            (0..schedule.names.len() as u32).map(|context| schedule.slice_name(context)).collect();
        let mut turns = Turns {
            wanted: &|context| self.selection.has_thread(context),
            sink,
            names,
            window_ps,
            floor_ps,
            written,
            left_out: 0,
            result: Ok(()),
        };
        schedule.replay(self.selection.catalog, &mut turns, events)?;
        turns.result?;
        limits.most = limits.most.saturating_sub(turns.written);
        Ok((turns.left_out > 0)
            .then_some(Caveat::ShortTurns { turns: turns.left_out, floor_ns: floor_ps / 1000 }))
    }
}
