//! A recording's flow, decoded on all CPUs.

use std::io;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::ScopedJoinHandle;

use coreglass_model::event::{Event, Packets};
use coreglass_model::flow::{
    Digest, Digesting, Flow, Gap, RoundsByPlace, Sequences, Tallies, Visit, Visitor, Wanted, Weigh,
};
use coreglass_model::order::Order;
use coreglass_model::recording::Events;
use foldhash::HashMap;

use crate::Image;
use crate::count::Counter;
use crate::image::Code;
use crate::replay::Player;
use crate::stretch::Unpacker;

/// Each worker has a graph of its own, so more would cost more memory than they save time.
const MAX_WORKERS: usize = 16;
/// How many stretches may wait for each worker, in their packed form.
const QUEUE: usize = 16;
/// A part ends with so many stretches, or packed bytes. The longer it is, the more of it repeats.
const LONGEST_PART: (usize, usize) = (8, 256 << 10);
/// How many parts a worker may be given before the first of them is joined.
const PARTS_AHEAD: usize = 2;

/// The flow that a recording's packets or counts tell of.
pub struct Trace<'a> {
    events: &'a mut dyn Events,
    image: &'a Image,
    timed: bool,
    workers: usize,
    narrowed_to: Option<Sequences>,
}

impl<'a> Trace<'a> {
    /// `image` must have taken the same events. `timed` says that calls have time stamps.
    pub fn new(events: &'a mut dyn Events, image: &'a Image, timed: bool) -> Self {
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        Self { events, image, timed, workers, narrowed_to: None }
    }

    /// Visits each stretch, saying whether the one before it is missing.
    fn stretches(
        &mut self,
        wanted: Wanted,
        visit: &mut dyn FnMut(Packets, bool),
    ) -> io::Result<()> {
        let mut continuity = Continuity::default();
        self.events.read(&mut |event| match event {
            Event::Packets(stretch) if wanted(stretch.thread) => {
                let after_loss = continuity.skips(&stretch);
                let has_it = |all: &Sequences| {
                    let mut ranges = all.get(&stretch.thread).into_iter().flatten();
                    ranges.any(|range| range.contains(&stretch.sequence))
                };
                if self.narrowed_to.as_ref().is_none_or(has_it) {
                    visit(stretch, after_loss);
                }
            }
            _ => {}
        })
    }
}

/// Stretches, each with whether the one before it is missing.
type Part = Vec<(Packets, bool)>;

/// Each thread's latest stretch.
#[derive(Default)]
struct Continuity(HashMap<u32, u64>);

impl Continuity {
    fn skips(&mut self, stretch: &Packets) -> bool {
        let before = self.0.insert(stretch.thread, stretch.sequence);
        before.is_some_and(|before| before.wrapping_add(1) != stretch.sequence)
    }
}

fn join<R>(worker: ScopedJoinHandle<R>) -> R {
    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Flow for Trace<'_> {
    fn tally(&mut self, wanted: Wanted, weigh: Weigh) -> io::Result<Tallies> {
        let (jobs, queue) = mpsc::sync_channel(QUEUE * self.workers);
        // Shared by the workers alone, so that if all of them die, sending fails and does not block.
        let queue = std::sync::Arc::new(Mutex::new(queue));
        let image = self.image;
        let work = move || {
            let mut counter = Counter::new(image, weigh);
            let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
            while let Ok(event) = next() {
                match event {
                    Event::Packets(stretch) => counter.add_packets(&stretch),
                    Event::Counts(counts) => counter.add_counts(&counts),
                    _ => {}
                }
            }
            counter.finish()
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> =
                std::iter::repeat_n(work, self.workers).map(|work| scope.spawn(work)).collect();
            let (mut tallies, mut continuity) = (Tallies::default(), Continuity::default());
            let read = self.events.read(&mut |event| {
                match &event {
                    Event::Packets(stretch) if wanted(stretch.thread) => {
                        if continuity.skips(stretch) {
                            *tallies.gaps.entry(Gap::Missing).or_default() += 1;
                        }
                    }
                    Event::Counts(counts) if wanted(counts.thread) => {}
                    _ => return,
                }
                let _ = jobs.send(event);
            });
            drop(jobs);
            workers.into_iter().for_each(|worker| tallies.merge(join(worker)));
            read.map(|()| tallies)
        })
    }

    fn rounds(&mut self, wanted: Wanted) -> io::Result<RoundsByPlace> {
        let (mut unpacker, mut sums) = (Unpacker::default(), HashMap::<_, u64>::default());
        let mut add = |place, rounds| {
            let sum = sums.entry(place).or_default();
            *sum = sum.saturating_add(rounds);
        };
        self.events.read(&mut |event| match event {
            Event::Packets(stretch @ Packets { thread, space, epoch, .. }) if wanted(thread) => {
                let unpacked = unpacker.open(self.image, &stretch).unwrap_or_default();
                unpacked.repetitions(|one| add((space, epoch, one.address), one.rounds));
            }
            Event::Counts(counts) if wanted(counts.thread) => {
                counts
                    .repeats
                    .iter()
                    .for_each(|one| add((counts.space, one.epoch, one.address), one.rounds));
            }
            _ => {}
        })?;
        let mut by_module = HashMap::<_, u64>::default();
        for ((space, epoch, address), rounds) in sums {
            let code = self.image.read(space, epoch, address, 1);
            let sum = by_module.entry((code.module, code.address)).or_default();
            *sum = sum.saturating_add(rounds);
        }
        Ok(by_module)
    }

    fn narrow(&mut self, stretches: Option<Sequences>) {
        self.narrowed_to = stretches;
    }

    fn replay(&mut self, wanted: Wanted, visitor: &mut dyn Visitor) -> io::Result<()> {
        let mut player = Player::new(self.image, self.timed);
        self.stretches(wanted, &mut |stretch, after_loss| {
            player.play(&stretch, after_loss, visitor)
        })
    }

    fn replay_in_parallel(&mut self, wanted: Wanted, work: Visit) -> io::Result<()> {
        let (image, timed) = (self.image, self.timed);
        std::thread::scope(|scope| {
            let start = || {
                let (jobs, queue) = mpsc::sync_channel::<(Packets, bool)>(QUEUE);
                let worker = scope.spawn(move || {
                    let mut player = Player::new(image, timed);
                    work(&mut |visitor| {
                        for (stretch, after_loss) in &queue {
                            player.play(&stretch, after_loss, visitor);
                        }
                    });
                });
                (jobs, worker)
            };
            let (queues, workers): (Vec<_>, Vec<_>) = (0..self.workers).map(|_| start()).unzip();
            let read = self.stretches(wanted, &mut |stretch, after_loss| {
                // It fails only if the worker has panicked, which joining it reports.
                let _ = queues[stretch.thread as usize % queues.len()].send((stretch, after_loss));
            });
            drop(queues);
            workers.into_iter().for_each(join);
            read
        })
    }

    fn replay_in_parts(
        &mut self,
        wanted: Wanted,
        work: Digesting,
        join_digest: &mut dyn FnMut(usize, Digest),
    ) -> io::Result<()> {
        let (image, timed) = (self.image, self.timed);
        std::thread::scope(|scope| {
            let start = || {
                let ((parts, queue), (out, digests)) = (mpsc::channel::<Part>(), mpsc::channel());
                let worker = scope.spawn(move || {
                    let mut player = Player::new(image, timed);
                    work(&mut |digester| {
                        for mut part in &queue {
                            // Stable, so that each thread's stretches stay in order.
                            part.order_by_key(|(stretch, _)| stretch.thread);
                            for (stretch, after_loss) in part {
                                player.play(&stretch, after_loss, digester);
                            }
                            let _ = out.send(digester.digest());
                        }
                    });
                });
                ((parts, digests), worker)
            };
            let (ends, workers): (Vec<_>, Vec<_>) = (0..self.workers).map(|_| start()).unzip();
            let (mut sent, mut joined) = (0, 0);
            // The channels fail only if a worker has panicked, which joining it reports.
            let mut send = |part: Part, ahead: usize| {
                let _ = ends[sent % ends.len()].0.send(part);
                sent += 1;
                while sent - joined > ahead * ends.len() {
                    let worker = joined % ends.len();
                    ends[worker]
                        .1
                        .recv()
                        .into_iter()
                        .for_each(|digest| join_digest(worker, digest));
                    joined += 1;
                }
            };
            let (mut part, mut bytes) = (Part::new(), 0);
            let read = self.stretches(wanted, &mut |stretch, after_loss| {
                bytes += stretch.packed.len();
                part.push((stretch, after_loss));
                if part.len() >= LONGEST_PART.0 || bytes >= LONGEST_PART.1 {
                    send(std::mem::take(&mut part), PARTS_AHEAD);
                    bytes = 0;
                }
            });
            send(part, 0);
            drop(ends);
            workers.into_iter().for_each(join);
            read
        })
    }
}
