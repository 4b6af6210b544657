//! The tracks that a guest has beside those of its calls.
//!
//! Each CPU's shows whose turn it was. Under the first are each task's worst response and, from a kernel,
//! the spans in which a task was ready or blocked, its priority inversions, and how full each object was.
//! An arrow leads from the turn that releases a task to the task's next.

use std::io;
use std::ops::Range;

use coreglass_analysis::{Clock, SliceLimits};
use coreglass_model::caveat::Caveat;
use coreglass_model::recording::Events;
use coreglass_model::steps::TaskChange;
use coreglass_model::timeline::{TimelineSink, Track};
use foldhash::{HashMap, HashSet};

use crate::context::NOBODY;
use crate::jobs::{Inversion, Jobs, Spell};
use crate::lengths::{in_ps, length, overlap};
use crate::responses::Basis;
use crate::watcher::{Episode, Now, Watcher};
use crate::{CPU_THREADS, Firmware, PID, Schedule, objects};

/// Where the ids of each sort of track start. To those a context is added, or the id of an object.
const RESPONSE_TRACKS: u32 = 2 * CPU_THREADS;
const STATE_TRACKS: u32 = 3 * CPU_THREADS;
const INVERSION_TRACKS: u32 = 4 * CPU_THREADS;
const LEVEL_TRACKS: u32 = 5 * CPU_THREADS;

struct Turns<'a, 'p> {
    firmware: Firmware<'a, 'p>,
    sink: &'a mut dyn TimelineSink,
    names: Vec<String>,
    window_ps: Range<u64>,
    floor_ps: u64,
    jobs: Jobs,
    /// The further tracks that have been introduced.
    tracks: HashSet<u32>,
    /// How many more things those may have.
    room: u64,
    /// The levels from before the window, until one is written.
    early_levels: HashMap<u32, u64>,
    /// The contexts that the present turn has released, and by context the arrow that its next turn ends.
    released: Vec<Releasee>,
    arrows: HashMap<Releasee, u64>,
    last_arrow: u64,
    written: u64,
    left_out: u64,
    result: io::Result<()>,
}

/// A task that has been released, by the kernel's id or else by its context.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Releasee {
    Task(u32),
    Context(u32),
}

fn track(id: u32, thread_name: &str) -> Track<'_> {
    Track { id, pid: PID, tid: PID + id, process_name: "guest", thread_name, parent: None }
}

impl Turns<'_, '_> {
    fn keep(&mut self, result: io::Result<()>) {
        if self.result.is_ok() {
            self.result = result;
        }
    }

    /// The part of a time that is to be drawn, if any is.
    fn visible(&mut self, context: u32, time_ps: &Range<u64>, floor_ps: u64) -> Option<Range<u64>> {
        let time_ps = overlap(time_ps, &self.window_ps);
        let is_wanted = context == NOBODY || self.firmware.selection.has_thread(context);
        let time_ps = Some(time_ps)
            .filter(|time_ps| is_wanted && !time_ps.is_empty() && self.result.is_ok())?;
        self.left_out += u64::from(length(&time_ps) < floor_ps);
        Some(time_ps).filter(|time_ps| length(time_ps) >= floor_ps)
    }

    fn slice(&mut self, track: u32, name: &str, time_ps: Range<u64>) {
        self.written += 1;
        let result = self
            .sink
            .begin(track, time_ps.start / 1000, name)
            .and_then(|()| self.sink.end(track, time_ps.end / 1000));
        self.keep(result);
    }

    /// Takes room for one thing on a further track, which this introduces. Says whether there is any.
    fn make_room(&mut self, id: u32, title: &str, subject: &str) -> bool {
        let Some(room) = self.room.checked_sub(1) else {
            self.left_out += 1;
            return false;
        };
        self.room = room;
        if self.tracks.insert(id) {
            let (name, cpu) =
                (format!("{title}: {subject}"), self.firmware.schedule.outcome.cpus.first());
            let track = Track { parent: cpu.map(|cpu| CPU_THREADS + cpu), ..track(id, &name) };
            let result =
                if id >= LEVEL_TRACKS { self.sink.counter(track) } else { self.sink.track(track) };
            self.keep(result);
        }
        true
    }

    fn write_worst(&mut self, task: u32) {
        let (schedule, id) = (self.firmware.schedule, RESPONSE_TRACKS + task);
        let (lengths, name) = (&schedule.record(task).lengths, &schedule.names[task as usize]);
        if let Some(worst) =
            lengths.longest_ps.as_ref().filter(|_| lengths.count > 1 && !schedule.is_idle(task))
            && let Some(time_ps) = self.visible(task, worst, 0)
            && self.make_room(id, "worst response", name)
        {
            self.slice(id, &format!("worst response: {name}"), time_ps);
        }
    }

    fn write_spells(&mut self) {
        let schedule = self.firmware.schedule;
        let held = |mutex, holder| {
            let holder = schedule.task_name(holder).map(|name| format!(", held by {name}"));
            format!("{}{}", schedule.mutex_name(mutex), holder.unwrap_or_default())
        };
        for (context, time_ps, spell) in std::mem::take(&mut self.jobs.spells) {
            let (first_id, title, floor_ps) = match spell {
                Spell::Job { .. } => continue,
                _ if schedule.is_idle(context) => continue,
                Spell::Inversion(_) => (INVERSION_TRACKS, "inversions", 0),
                _ => (STATE_TRACKS, "state", self.floor_ps),
            };
            if let Some(time_ps) = self.visible(context, &time_ps, floor_ps)
                && self.make_room(first_id + context, title, &schedule.names[context as usize])
            {
                let name = match spell {
                    Spell::Blocked { mutex, holder, .. } => {
                        format!("blocked on {}", held(mutex, holder))
                    }
                    Spell::Inversion(Inversion { mutex, holder, .. }) => {
                        format!("priority inversion on {}", held(mutex, holder))
                    }
                    Spell::Preempted => "preempted".into(),
                    Spell::Waiting | Spell::Job { .. } => "ready".into(),
                };
                self.slice(first_id + context, &name, time_ps);
            }
        }
    }

    fn write_level(&mut self, id: u32, time_ps: u64, level: u64) {
        if let Some(object) =
            self.firmware.schedule.kernel.objects.get(&id).filter(|_| id < CPU_THREADS)
            && let Some([kind, unit]) = objects::words(object)
            && self.make_room(LEVEL_TRACKS + id, kind, &format!("{} ({unit})", object.name))
        {
            let result = self.sink.value(LEVEL_TRACKS + id, time_ps / 1000, level);
            self.keep(result);
        }
    }

    fn write_early_levels(&mut self) {
        let mut levels = Vec::from_iter(self.early_levels.drain());
        levels.sort_unstable();
        levels
            .into_iter()
            .for_each(|(id, level)| self.write_level(id, self.window_ps.start, level));
    }
}

impl Watcher for Turns<'_, '_> {
    fn occupied(&mut self, cpu: u32, context: u32, time_ps: Range<u64>) {
        self.jobs.leave(context, time_ps.end);
        let own = [Some(Releasee::Context(context)), self.jobs.id_of(context).map(Releasee::Task)];
        let ended = own.map(|releasee| self.arrows.remove(&releasee?));
        let released = std::mem::take(&mut self.released);
        let Some(time_ps) = self.visible(context, &time_ps, self.floor_ps) else { return };
        ended.into_iter().flatten().for_each(|arrow| self.sink.arrow(arrow, true));
        for releasee in released.into_iter().filter(|&releasee| !own.contains(&Some(releasee))) {
            self.last_arrow += 1;
            self.arrows.insert(releasee, self.last_arrow);
            self.sink.arrow(self.last_arrow, false);
        }
        let name = std::mem::take(&mut self.names[context as usize]);
        self.slice(CPU_THREADS + cpu, &name, time_ps);
        self.names[context as usize] = name;
    }

    fn scheduled(&mut self, now: Now, _: u32, _: Option<Episode>) {
        self.jobs.resume(now.context, now.time_ps);
        self.write_spells();
    }

    fn bound(&mut self, now: Now, task: u32) {
        self.jobs.bind(now.context, task, now.time_ps);
    }

    fn task_changed(&mut self, now: Now, task: u32, change: TaskChange, cause_ps: u64) {
        let is_declared =
            |context| self.firmware.schedule.record(context).basis() == Basis::Declared;
        if change == TaskChange::Ready
            && !self.jobs.is_open(task)
            && self.jobs.context_of(task).is_some_and(|context| !is_declared(context))
        {
            self.released.push(Releasee::Task(task));
        }
        self.jobs.change(task, change, cause_ps, now.time_ps);
        self.write_spells();
    }

    fn released(&mut self, _: Now, start: u64, _: u64) {
        let schedule = self.firmware.schedule;
        for task in
            schedule.tasks().filter(|&task| schedule.record(task).terms.releases.contains(&start))
        {
            self.released
                .extend(Some(Releasee::Context(task)).filter(|new| !self.released.contains(new)));
        }
    }

    fn level(&mut self, now: Now, object: u32, level: u64) {
        self.jobs.hand_over(object, level as u32, now.time_ps);
        if now.time_ps < self.window_ps.start {
            self.early_levels.insert(object, level);
        } else if now.time_ps < self.window_ps.end {
            self.write_early_levels();
            self.write_level(object, now.time_ps, level);
        }
    }
}

impl Schedule {
    fn slice_name(&self, context: u32) -> String {
        let is_task = context != NOBODY && !self.is_handler(context);
        format!("{}{}", if is_task { "task: " } else { "" }, self.thread_name(context))
    }
}

impl Firmware<'_, '_> {
    /// Writes those tracks, in at most three quarters of the budget, and takes that off `limits`.
    /// Gives a caveat on what was left out.
    pub fn write_turns(
        &self,
        limits: &mut SliceLimits,
        sink: &mut dyn TimelineSink,
        events: &mut dyn Events,
    ) -> io::Result<Option<Caveat>> {
        let (schedule, filter) = (self.schedule, &self.selection.profile.filter);
        if schedule.options.one_track {
            // A call that a switch reopens may end at once.
            limits.floor.time_ns = limits.floor.time_ns.max(1);
        }
        if schedule.options.one_track || limits.clock != Clock::Wall || !filter.functions.is_empty()
        {
            return Ok(None);
        }
        for &cpu in &schedule.outcome.cpus {
            sink.track(track(CPU_THREADS + cpu, &format!("CPU {cpu}")))?;
        }
        // With a kernel there is about one span for each turn.
        let most_turns = limits.most / if schedule.setting.trusts_kernel { 4 } else { 2 };
        let floor_ps = schedule
            .figures
            .turns_ps
            .floor_for(most_turns)
            .max(limits.floor.time_ns.saturating_mul(1000));
        let (tracks, early_levels, released, arrows, last_arrow, written, left_out) =
            Default::default();
        let mut turns = Turns {
            firmware: *self,
            sink,
            names: (0..schedule.names.len() as u32)
                .map(|context| schedule.slice_name(context))
                .collect(),
            window_ps: in_ps(&filter.window_ns),
            floor_ps,
            jobs: schedule.jobs(),
            room: limits.most / 4 * 3 - most_turns.min(limits.most / 4 * 3),
            tracks,
            early_levels,
            released,
            arrows,
            last_arrow,
            written,
            left_out,
            result: Ok(()),
        };
        schedule.tasks().for_each(|task| turns.write_worst(task));
        schedule.replay(self.selection.catalog, &mut turns, events)?;
        turns.jobs.finish(schedule.outcome.end_ps);
        turns.write_spells();
        turns.write_early_levels();
        turns.result?;
        limits.most = limits.most.saturating_sub(turns.written);
        Ok((turns.left_out > 0)
            .then_some(Caveat::ShortTurns { turns: turns.left_out, floor_ns: floor_ps / 1000 }))
    }
}
