//! Stores a running guest's steps, until a function is reached or the file is full.

use std::io;

use coreglass_model::event::Event;
use coreglass_model::steps::{Decoder, Packer, Step};
use coreglass_recorder::Recording;
use foldhash::HashSet;

use crate::kernel::Kernel;
use crate::program::Program;

/// Room for the last events.
const RESERVE: u64 = 512;

/// Why no more steps are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Reached,
    Full,
}

/// The function to stop at.
pub struct Goal {
    pub name: String,
    /// Its addresses in the files that are known from the start, where it may be one alias of many.
    pub addresses: Vec<u64>,
}

pub struct Output {
    recording: Recording,
    packer: Packer,
    max_size: u64,
    goal: Option<Goal>,
    goal_blocks: HashSet<u32>,
    kernel: Option<Kernel>,
    /// Steps have been passed over since the last that were stored.
    has_skipped: bool,
}

impl Output {
    pub fn new(
        recording: Recording,
        max_size: u64,
        goal: Option<Goal>,
        kernel: Option<Kernel>,
    ) -> io::Result<Self> {
        Ok(Self {
            recording,
            packer: Packer::new()?,
            max_size,
            goal,
            goal_blocks: HashSet::default(),
            kernel,
            has_skipped: false,
        })
    }

    /// Writes what `program` has found out.
    pub fn describe(&mut self, program: &mut Program) -> Option<End> {
        let events = std::mem::take(&mut program.events);
        for event in &events {
            if let (Event::GuestBlock(block), Some(Goal { name, addresses })) = (event, &self.goal)
                && program.starts_function(
                    block.start,
                    (!addresses.contains(&block.address)).then_some(name),
                )
            {
                self.goal_blocks.insert(block.id);
            }
        }
        self.write_descriptions(events)
    }

    /// Steps refer to these, so none may be stored once one of them has not fitted.
    fn write_descriptions(&self, events: Vec<Event>) -> Option<End> {
        for event in events {
            if !self.has_room(event.size() as u64) {
                return Some(End::Full);
            }
            self.recording.write(event);
        }
        None
    }

    fn has_room(&self, size: u64) -> bool {
        let fits = || self.recording.size_when_flushed() + size + RESERVE <= self.max_size;
        fits() || {
            self.recording.flush();
            fits()
        }
    }

    /// Takes steps that are not to be stored.
    pub fn skip(&mut self, steps: &[u8]) {
        self.kernel.iter_mut().for_each(|kernel| kernel.interpret(steps, &mut Vec::new()));
        self.has_skipped |= !steps.is_empty();
    }

    pub fn store(&mut self, steps: &[u8]) -> io::Result<Option<End>> {
        let Some(kernel) = &mut self.kernel else { return self.write(steps) };
        let restated =
            if std::mem::take(&mut self.has_skipped) { kernel.restate() } else { Vec::new() };
        let mut meant = Vec::with_capacity(steps.len());
        kernel.interpret(steps, &mut meant);
        let news = std::mem::take(&mut kernel.news.events);
        let mut end = self.write_descriptions(news);
        for steps in [restated, meant] {
            if end.is_none() {
                end = self.write(&steps)?;
            }
        }
        Ok(end)
    }

    fn write(&mut self, mut steps: &[u8]) -> io::Result<Option<End>> {
        let is_goal = |step| matches!(step, Step::Run(id) | Step::Cut(id, _) if self.goal_blocks.contains(&id));
        let (mut decoder, mut end) = (Decoder::new(steps), None);
        if !self.goal_blocks.is_empty() && decoder.any(is_goal) {
            (steps, end) = (&steps[..steps.len() - decoder.left()], Some(End::Reached));
        }
        while !steps.is_empty() {
            let event = self.packer.pack(steps)?;
            if self.has_room(event.packed.len() as u64 + 16) {
                self.recording.write(event);
                break;
            }
            self.packer.withdraw();
            let mut decoder = Decoder::new(steps);
            while decoder.left() > steps.len() / 2 && decoder.next().is_some() {}
            let half = steps.len() - decoder.left();
            (steps, end) = (&steps[..if half < steps.len() { half } else { 0 }], Some(End::Full));
        }
        Ok(end)
    }
}
