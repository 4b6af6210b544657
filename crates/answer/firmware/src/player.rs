//! A guest's steps as flow, in which each context is a thread, or each CPU is.

use std::io;
use std::ops::Range;

use coreglass_model::event::Arch;
use coreglass_model::flow::{
    Block, Digest, Digester, Digesting, Exit, Flow, Gap, Moment, Stretch, Tallies, Visitor, Wanted,
    Weigh,
};
use coreglass_model::recording::Events;

use super::blocks::Blocks;
use super::context::NOBODY;
use super::watcher::{Handled, Now, Sequence, Watcher};
use super::{CPU_THREADS, IDLE_MODULE, Schedule};
use coreglass_analysis::catalog::Catalog;

/// A stretch is given with its end, so this much of it is held back.
const LONGEST_STRETCH: usize = 1 << 14;
/// In stretches.
const LONGEST_PART: usize = 16;
const UNDEFINED: u32 = u32::MAX;
/// No context has this stack, which stays empty.
const NO_STACK: u32 = u32::MAX;

/// The flow of a guest that has been decoded.
pub struct GuestFlow<'a> {
    catalog: &'a Catalog,
    schedule: &'a Schedule,
    events: &'a mut dyn Events,
}

impl<'a> GuestFlow<'a> {
    /// All three must be of one recording.
    pub fn new(catalog: &'a Catalog, schedule: &'a Schedule, events: &'a mut dyn Events) -> Self {
        Self { catalog, schedule, events }
    }

    fn play<'p>(&mut self, wanted: Wanted<'p>, mut audience: Audience<'p>) -> io::Result<()>
    where
        'a: 'p,
    {
        let (arch, exit) = (Arch::Other, Exit::Direct);
        audience.visitor().define(&Block {
            module: IDLE_MODULE,
            address: 0,
            arch,
            code: [].into(),
            instructions: 0,
            exit,
        });
        let (ids, paths, held, start) = Default::default();
        let (schedule, one_track) = (self.schedule, self.schedule.options.one_track);
        let mut player =
            Player { audience, wanted, schedule, one_track, ids, paths, defined: 1, held, start };
        self.schedule.replay(self.catalog, &mut player, self.events)
    }
}

impl Flow for GuestFlow<'_> {
    fn tally(&mut self, wanted: Wanted, weigh: Weigh) -> io::Result<Tallies> {
        let (Schedule { blocks, figures, .. }, mut tallies) = (self.schedule, Tallies::default());
        let counts = |&(context, _, is_idle): &_| {
            wanted(context) && !self.schedule.is_weightless(context, is_idle)
        };
        for (&(context, block, _), &runs) in figures.runs.iter().filter(|(key, _)| counts(key)) {
            let block = &blocks.get(block).block;
            tallies.add_weight(context, runs.times.saturating_mul(weigh(block).into()));
            *tallies.runs.entry(block.clone()).or_default() += runs;
        }
        for (&(_, gap), count) in figures.gaps.iter().filter(|(key, _)| wanted(key.0)) {
            *tallies.gaps.entry(gap).or_default() += count;
        }
        Ok(tallies)
    }

    fn replay(&mut self, wanted: Wanted, visitor: &mut dyn Visitor) -> io::Result<()> {
        self.play(wanted, Audience::Whole(visitor))
    }

    fn replay_in_parts(
        &mut self,
        wanted: Wanted,
        work: Digesting,
        join: &mut dyn FnMut(usize, Digest),
    ) -> io::Result<()> {
        let mut outcome = Ok(());
        work(&mut |digester| {
            outcome = self.play(wanted, Audience::InParts { digester, stretches: 0, join });
            join(0, digester.digest());
        });
        outcome
    }
}

#[derive(Clone, Copy)]
enum Held {
    Run(u32),
    Path(u32),
    Amend(Exit),
    Gap(Gap),
}

enum Audience<'a> {
    Whole(&'a mut dyn Visitor),
    InParts {
        digester: &'a mut dyn Digester,
        stretches: usize,
        join: &'a mut dyn FnMut(usize, Digest),
    },
}

impl Audience<'_> {
    fn visitor(&mut self) -> &mut dyn Visitor {
        match self {
            Self::Whole(visitor) => *visitor,
            Self::InParts { digester, .. } => *digester,
        }
    }

    fn begin(&mut self, stretch: Stretch) {
        if let Self::InParts { digester, stretches, join } = self {
            *stretches = (*stretches + 1) % LONGEST_PART;
            if *stretches == 0 {
                join(0, digester.digest());
            }
        }
        self.visitor().stretch(stretch);
    }
}

struct Player<'a> {
    audience: Audience<'a>,
    wanted: Wanted<'a>,
    schedule: &'a Schedule,
    one_track: bool,
    /// The visitor's id for each block, and for its twin that counts for nothing. The first id is that of sleep.
    ids: [Vec<u32>; 2],
    defined: u32,
    /// The visitor's path for each sequence, likewise.
    paths: [Vec<u32>; 2],
    held: Vec<Held>,
    start: Now,
}

impl Player<'_> {
    #[inline]
    fn hold(&mut self, now: Now, held: Held) {
        if self.held.is_empty() {
            self.start = now;
        }
        self.held.push(held);
    }

    /// Says whether the stretch is wanted.
    fn begin_stretch(&mut self, start: Now, end: Now) -> bool {
        let is_wanted = start.context == NOBODY || (self.wanted)(start.context);
        let instructions = if is_wanted && !self.is_weightless(start) {
            end.instructions - start.instructions
        } else {
            0
        };
        let moments = &[
            Moment { instructions: 0, time_ns: start.time_ps / 1000 },
            Moment { instructions, time_ns: end.time_ps / 1000 },
        ];
        if self.one_track {
            self.audience.begin(Stretch {
                thread: CPU_THREADS + start.cpu,
                sequence: 0,
                time_ns: moments.map(|moment| moment.time_ns),
                moments,
                rounds: &[],
            });
            let idle = NO_STACK - 1 - start.cpu;
            let own = if start.context == NOBODY { idle } else { start.context };
            self.audience.visitor().change_stack(if is_wanted { own } else { NO_STACK });
        } else if is_wanted {
            self.audience.begin(Stretch {
                thread: start.context,
                sequence: 0,
                time_ns: moments.map(|moment| moment.time_ns),
                moments,
                rounds: &[],
            });
        }
        is_wanted
    }

    fn return_all(&mut self, now: Now) {
        if self.begin_stretch(now, now) {
            self.audience.visitor().return_all();
        }
    }

    #[inline(always)]
    fn is_weightless(&self, now: Now) -> bool {
        self.schedule.is_weightless(now.context, now.is_idle)
    }

    #[inline(always)]
    fn id(&mut self, blocks: &Blocks, block: u32, is_weightless: bool) -> u32 {
        let id = self.ids[usize::from(is_weightless)]
            .get(block as usize)
            .copied()
            .filter(|&id| id != UNDEFINED);
        id.unwrap_or_else(|| self.define(blocks, block, is_weightless))
    }

    /// Idle code keeps its calls and returns, or the stacks around it would be wrong.
    #[inline(never)]
    fn define(&mut self, blocks: &Blocks, block: u32, is_weightless: bool) -> u32 {
        let (own, ids) = (&blocks.get(block).block, &mut self.ids[usize::from(is_weightless)]);
        let instructions = if is_weightless { 0 } else { own.instructions };
        self.audience.visitor().define(&Block { instructions, ..own.clone() });
        ids.resize(blocks.facts.len(), UNDEFINED);
        ids[block as usize] = self.defined;
        self.defined += 1;
        self.defined - 1
    }
}

impl Watcher for Player<'_> {
    #[inline(always)]
    fn run(&mut self, blocks: &Blocks, now: Now, _: u32, block: u32) {
        if self.held.len() >= LONGEST_STRETCH {
            self.pause(blocks, now);
        }
        let id = self.id(blocks, block, self.is_weightless(now));
        self.hold(now, Held::Run(id));
    }

    fn run_sequence(&mut self, blocks: &Blocks, now: Now, sequence: &Sequence, number: u32) {
        if self.held.len() >= LONGEST_STRETCH {
            self.pause(blocks, now);
        }
        let is_weightless = self.is_weightless(now);
        let (table, number) = (usize::from(is_weightless), number as usize);
        self.paths[table].resize(self.paths[table].len().max(number + 1), UNDEFINED);
        if self.paths[table][number] == UNDEFINED {
            let ids = Vec::from_iter(
                sequence.blocks.iter().map(|&block| self.id(blocks, block, is_weightless)),
            );
            self.paths[table][number] = self.audience.visitor().define_path(&ids);
        }
        self.hold(now, Held::Path(self.paths[table][number]));
    }

    fn amend(&mut self, now: Now, exit: Exit) {
        self.hold(now, Held::Amend(exit));
    }

    fn gap(&mut self, now: Now, gap: Gap) {
        self.hold(now, Held::Gap(gap));
    }

    fn pause(&mut self, _: &Blocks, now: Now) {
        if !self.held.is_empty()
            && self.start.context != NOBODY
            && self.begin_stretch(self.start, now)
        {
            let visitor = self.audience.visitor();
            for &held in &self.held {
                match held {
                    Held::Run(block) => visitor.run(block),
                    Held::Path(path) => visitor.run_path(path),
                    Held::Amend(exit) => visitor.amend(exit),
                    Held::Gap(gap) => visitor.gap(gap),
                }
            }
        }
        self.held.clear();
    }

    fn occupied(&mut self, cpu: u32, context: u32, time_ps: Range<u64>) {
        if context == NOBODY && self.one_track && self.held.is_empty() {
            let at = |time_ps| Now { cpu, time_ps, ..Now::default() };
            self.begin_stretch(at(time_ps.start), at(time_ps.end));
            self.audience.visitor().run(0);
        }
    }

    fn restarted(&mut self, blocks: &Blocks, now: Now) {
        self.pause(blocks, now);
        self.return_all(now);
    }

    fn handled(&mut self, now: Now, _: Handled) {
        self.return_all(now);
    }
}
