//! The jump table, and the chain of landings at each of its places.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;

use crate::arena::{Arena, JUMP_TABLE};
use crate::translate::Landing;

pub struct Landings {
    arena: Arc<Arena>,
    /// The arena's offset of the gate's way in, at which each chain ends.
    miss: usize,
    /// Each with the next of its chain.
    all: Vec<(Landing, Option<u32>)>,
    /// The first of each chain.
    firsts: HashMap<u16, Option<u32>>,
}

impl Landings {
    pub fn new(arena: Arc<Arena>, miss: usize) -> Self {
        arena.fill_jump_table(miss);
        Self { arena, miss, all: Vec::new(), firsts: HashMap::default() }
    }

    fn chain(&self, target: u64) -> impl Iterator<Item = u32> {
        let first = self.firsts.get(&(target as u16)).copied().flatten();
        std::iter::successors(first, |&index| self.all[index as usize].1)
    }

    /// The newest goes first, because a program's start-up comes before its hot code.
    pub fn add(&mut self, landing: Landing) {
        let index = self.all.len() as u32;
        let next = self.firsts.entry(landing.target as u16).or_default().replace(index);
        self.arena.redirect(landing.next_link, self.start(next));
        self.all.push((landing, next));
        self.lead_table(landing.target, landing.start);
    }

    pub fn remove(&mut self, target: u64) {
        let chain = Vec::from_iter(self.chain(target));
        let is_it = |&index: &u32| self.all[index as usize].0.target == target;
        let Some(position) = chain.iter().position(is_it) else { return };
        let next = chain.get(position + 1).copied();
        let start = self.start(next);
        if let Some(before) = position.checked_sub(1) {
            let (landing, its_next) = &mut self.all[chain[before] as usize];
            *its_next = next;
            self.arena.redirect(landing.next_link, start);
        } else {
            self.firsts.insert(target as u16, next);
            self.lead_table(target, start);
        }
    }

    fn start(&self, landing: Option<u32>) -> usize {
        landing.map_or(self.miss, |index| self.all[index as usize].0.start)
    }

    fn lead_table(&self, target: u64, offset: usize) {
        let place = self.arena.word(JUMP_TABLE + 8 * usize::from(target as u16));
        place.store(self.arena.address(offset), Ordering::Release);
    }
}
