//! Which threads there were and what each had mapped, at every time of a run.

use std::ops::Range;

use coreglass_model::event::Thread;
use coreglass_pt::hardware::Context;
use foldhash::HashMap;

use crate::convert::tasks::Region;

#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    pub region: Region,
    /// It is 0 unless it replaced another, as nothing can have run there before.
    pub epoch: u32,
}

#[derive(Clone, Default)]
pub struct Space {
    pub pid: u32,
    /// Oldest first.
    pub mappings: Vec<Mapping>,
    /// When each epoch but the first began.
    changes_ns: Vec<u64>,
}

impl Space {
    pub fn at(&self, epoch: u32, address: u64) -> Option<&Mapping> {
        self.mappings
            .iter()
            .rfind(|mapping| mapping.epoch <= epoch && mapping.range.contains(&address))
    }
}

/// One program that a thread ran.
struct Life {
    start_ns: u64,
    thread: Thread,
    space: u32,
}

#[derive(Default)]
pub struct History {
    pub spaces: Vec<Space>,
    space_of: HashMap<u32, u32>,
    lives: HashMap<u32, Vec<Life>>,
}

impl History {
    pub fn new_space(&mut self, pid: u32, parent: Option<u32>) {
        let inherited = parent
            .and_then(|pid| self.space_of.get(&pid))
            .map(|&id| self.spaces[id as usize].clone());
        self.space_of.insert(pid, self.spaces.len() as u32);
        self.spaces.push(Space { pid, ..inherited.unwrap_or_default() });
    }

    fn space(&mut self, pid: u32) -> u32 {
        if !self.space_of.contains_key(&pid) {
            self.new_space(pid, None);
        }
        self.space_of[&pid]
    }

    pub fn add_thread(&mut self, start_ns: u64, thread: Thread) {
        let space = self.space(thread.pid);
        self.lives.entry(thread.tid).or_default().push(Life { start_ns, thread, space });
    }

    pub fn rename(&mut self, thread: &Thread) {
        let life = self.lives.get_mut(&thread.tid).and_then(|lives| lives.last_mut());
        life.into_iter().for_each(|life| life.thread = thread.clone());
    }

    pub fn map(&mut self, pid: u32, time_ns: u64, range: Range<u64>, region: &Region) {
        let id = self.space(pid);
        let Space { mappings, changes_ns, .. } = &mut self.spaces[id as usize];
        // Generated code is read only once, so mapping it again changes nothing.
        let differs = |old: &Region| match (old, region) {
            (Region::Generated, Region::Generated) => false,
            (
                Region::File { module: a, to_offset: from },
                Region::File { module: b, to_offset: to },
            ) => (a.description.id, from) != (b.description.id, to),
            _ => true,
        };
        let replaces = mappings.iter().any(|old| {
            old.range.start < range.end && range.start < old.range.end && differs(&old.region)
        });
        changes_ns.extend(replaces.then_some(time_ns));
        let epoch = if replaces { changes_ns.len() as u32 } else { 0 };
        mappings.push(Mapping { range, region: region.clone(), epoch });
    }

    /// Without a time it is the thread's last program that has code at `address`.
    pub fn context(
        &self,
        tid: u32,
        time_ns: Option<u64>,
        address: u64,
    ) -> Option<(Context, &Thread)> {
        let lives = self.lives.get(&tid)?;
        let has_code =
            |life: &&Life| self.spaces[life.space as usize].at(u32::MAX, address).is_some();
        let begun =
            lives.partition_point(|life| life.start_ns <= time_ns.unwrap_or(u64::MAX)).max(1);
        // The clock lags, and so may still be in the program before an `exec`.
        let likely = lives[begun - 1..].iter().take(2).find(has_code);
        let any = || lives.iter().rfind(has_code).filter(|_| time_ns.is_none());
        let Life { thread, space, .. } = likely.or_else(any).unwrap_or(&lives[begun - 1]);
        let changes_ns = &self.spaces[*space as usize].changes_ns;
        let epoch = changes_ns
            .partition_point(|&change_ns| change_ns <= time_ns.unwrap_or(u64::MAX))
            as u32;
        Some((Context { thread: thread.id, space: *space, epoch, turn: 0 }, thread))
    }
}
