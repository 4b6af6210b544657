//! Reads a sampled recording a second time, for when its samples, waits and allocations were.

use std::io;

use coreglass_model::event::{Cut, Event, HeapChange, Sample, Wait};
use coreglass_model::explorer::Weighed;
use coreglass_model::recording::Events;
use foldhash::HashMap;

use super::explorer::{Builder, Draft, Place};
use super::origins::Origin;
use crate::frames::Named;
use crate::heap::{self, HeapStack};
use crate::locks::IdleLocks;
use crate::samples::{SampleKey, WaitKey};
use crate::tables::off_cpu::{Part, parts};
use crate::waits::{OpenWaits, span_within};

/// The places of measures among the drafts.
const RAN: usize = 0;
const BLOCKED: usize = 1;
const LOCKED: usize = 2;
const ALLOCATED: usize = 3;

/// What the waits of one [`Part`] add to.
struct Waited {
    blocked: Place,
    /// Only if they are contention.
    locked: Option<Place>,
    /// Waits that were caught stand for some that were missed, which then count for less.
    scale: f64,
}

/// The places of what has been seen. There is none for what the function filter rejects.
#[derive(Default)]
struct Nodes {
    samples: HashMap<SampleKey, Option<Place>>,
    waits: HashMap<WaitKey, Waited>,
    sites: HashMap<(u32, Cut), Option<Place>>,
}

/// The key of the [`Part`] that has a wait.
fn part_of(key: WaitKey) -> WaitKey {
    match key.stack {
        0 => WaitKey { cut: Cut::Whole, lock: 0, length: 0, ..key },
        _ => WaitKey { length: 0, ..key },
    }
}

impl Builder<'_, '_> {
    /// Takes the samples, in all and with no times. The grid must have one step.
    pub fn add_samples(&mut self) {
        let (ran, numbers) = (&mut self.drafts[RAN], &mut self.numbers);
        self.selection.for_each_stack(|_, frames, tally| {
            let node = ran.node(frames, numbers);
            ran.cells.add(Weighed {
                node,
                weights: [tally.weight as u64, 0],
                ..Weighed::default()
            });
        });
    }

    /// Takes the samples, waits and allocations of the `events` that the selection came from.
    pub fn add_events(&mut self, events: &mut dyn Events) -> io::Result<()> {
        let estimated = "Short waits whose stacks were missed go to those that were caught, so within a range these are estimates.";
        self.drafts.extend([
            Draft::new("blocked", "time blocked", "nanoseconds", estimated),
            Draft::new(
                "locks",
                "time waiting for locks",
                "nanoseconds",
                &format!("Each stack ends in its lock. {estimated}"),
            ),
            Draft::new(
                "allocated",
                "heap allocated",
                "bytes",
                "All bytes that were asked for, freed or not.",
            ),
        ]);
        let (mut nodes, mut open) =
            (Nodes { waits: self.wait_nodes(), ..Nodes::default() }, OpenWaits::default());
        events.read(&mut |event| match event {
            Event::Sample(sample) => self.add_sample(&sample, &mut nodes),
            Event::Wait(wait) => {
                open.push(wait).iter().for_each(|wait| self.add_wait(wait, &nodes))
            }
            Event::HeapChange(change) => self.add_allocations(&change, &mut nodes),
            _ => {}
        })?;
        open.close_all(self.selection.profile.end_ns)
            .iter()
            .for_each(|wait| self.add_wait(wait, &nodes));
        self.add_held();
        Ok(())
    }

    fn add_sample(&mut self, sample: &Sample, nodes: &mut Nodes) {
        let (selection, ran) = (self.selection, &mut self.drafts[RAN]);
        if !selection.has_sample(sample) {
            return;
        }
        let place = *nodes
            .samples
            .entry(SampleKey { thread: 0, ..sample.into() })
            .or_insert_with_key(|key| {
                let mut frames = Vec::new();
                selection.frames.of_sample(key, &mut frames);
                selection.has_stack(&frames).then(|| Place {
                    node: ran.node(&frames, &mut self.numbers),
                    origin: ran.origins.push(Origin::Sample(*key)),
                })
            });
        if let Some(place) = place {
            ran.add(
                place,
                (sample.thread, self.grid.step_at(sample.time_ns)),
                sample.weight.max(1),
            );
        }
    }

    fn wait_nodes(&mut self) -> HashMap<WaitKey, Waited> {
        let (selection, mut measured_ns) = (self.selection, HashMap::<WaitKey, f64>::default());
        for (&key, tally) in &selection.profile.waits {
            *measured_ns.entry(part_of(key)).or_default() += tally.blocked_ns as f64;
        }
        let parts = parts(selection);
        let idle = IdleLocks::find(selection, &parts);
        let waited = |Part { key, frames, time, .. }| {
            let lock = selection.profile.locks.all.get(&key.lock);
            let lock = lock.filter(|lock| idle.kind_of(lock).is_contention());
            let locked = lock.map(|lock| {
                let name = format!("[lock {}]", selection.lock_name(lock, &frames).0);
                let node = self.drafts[LOCKED].node(
                    &[&[Named::other(&name).frame()], &frames[..]].concat(),
                    &mut self.numbers,
                );
                Place {
                    node,
                    origin: self.drafts[LOCKED].origins.push(Origin::Stack(frames.clone())),
                }
            });
            let scale = time.blocked_ns as f64
                / measured_ns.get(&part_of(key)).map_or(1.0, |ns| ns.max(1.0));
            (
                part_of(key),
                Waited {
                    blocked: self.drafts[BLOCKED].place(frames, &mut self.numbers),
                    locked,
                    scale,
                },
            )
        };
        parts.into_iter().map(waited).collect()
    }

    fn add_wait(&mut self, wait: &Wait, nodes: &Nodes) {
        let span_ns = span_within(wait, &self.selection.profile.filter.window_ns);
        let Some(&Waited { blocked, locked, scale }) =
            nodes.waits.get(&part_of(wait.into())).filter(|_| !span_ns.is_empty())
        else {
            return;
        };
        let steps = self
            .waits_ns
            .entry(wait.thread)
            .or_insert_with(|| vec![[0; 2]; self.grid.steps as usize]);
        for (step, ns) in self.grid.split(span_ns) {
            let sum = &mut steps[step as usize][usize::from(wait.preempted)];
            *sum = sum.saturating_add(ns);
            let weight = if wait.preempted { 0 } else { (ns as f64 * scale).round() as u64 };
            for (draft, place) in
                [(BLOCKED, blocked)].into_iter().chain(locked.map(|place| (LOCKED, place)))
            {
                self.drafts[draft].add(place, (wait.thread, step), weight);
            }
        }
    }

    fn add_allocations(&mut self, change: &HeapChange, nodes: &mut Nodes) {
        let (selection, allocated) = (self.selection, &mut self.drafts[ALLOCATED]);
        let is_within = selection.profile.filter.window_ns.contains(&change.time_ns);
        for site in
            change.sites.iter().filter(|site| is_within && selection.has_thread(site.thread))
        {
            let place = *nodes.sites.entry((site.stack, site.cut())).or_insert_with(|| {
                let frames = selection.stack_frames(site.stack, site.cut());
                selection.has_stack(&frames).then(|| allocated.place(frames, &mut self.numbers))
            });
            if let Some(place) = place {
                allocated.add(place, (site.thread, self.grid.step_at(change.time_ns)), site.bytes);
            }
        }
    }

    /// What was held at two moments, by the threads that had allocated it.
    fn add_held(&mut self) {
        let (stacks, method) = (
            heap::stacks(self.selection),
            "This is of one moment, so a range of time does not narrow it.",
        );
        for (moment, (key, title)) in
            [("peak", "heap at the peak"), ("live", "heap at the end")].into_iter().enumerate()
        {
            let mut draft = Draft::new(key, title, "bytes", method);
            draft.measure.is_timed = false;
            for HeapStack { frames, thread_id, figures, .. } in &stacks {
                let bytes = [figures.peak.bytes, figures.live.bytes][moment];
                let place = draft.place(frames.clone(), &mut self.numbers);
                draft.add(place, (*thread_id, 0), bytes.round() as u64);
            }
            self.drafts.push(draft);
        }
    }
}
