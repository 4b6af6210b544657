//! The jump table, and the chain of landings at each of its places.
//!
//! To fill the large table would be a quarter of what a forked shell costs, so each starts with the small one.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use crate::arena::{Arena, JumpTable};
use crate::translate::Landing;
use crate::translate::gate::Gate;

/// With more, the small table's chains would be long. Functions start at only a sixteenth of its places.
const MOST_IN_SMALL: usize = 1536;

pub struct Landings {
    arena: Arc<Arena>,
    /// Each chain ends at its way in for a miss.
    gate: Gate,
    pub table: JumpTable,
    /// Each with the next of its chain.
    all: Vec<(Landing, Option<u32>)>,
    /// The first of each chain, by its place in the arena.
    firsts: HashMap<u32, Option<u32>>,
}

impl Landings {
    pub fn new(arena: Arc<Arena>, gate: Gate) -> Self {
        arena.fill_jump_table(JumpTable::Small, gate.miss);
        Self { arena, gate, table: JumpTable::Small, all: Vec::new(), firsts: HashMap::default() }
    }

    /// Changes to the large table. Code that was made for the small one is led on to it. A thread that is in a chain
    /// meanwhile may miss its landing, and then gets that from the gate.
    pub fn grow(&mut self) {
        if self.table == JumpTable::Small {
            let chains = self.firsts.values().flat_map(|&first| self.chain_from(first));
            let live = BTreeSet::from_iter(chains);
            let all = std::mem::take(&mut self.all);
            (self.table, self.firsts) = (JumpTable::Large, HashMap::default());
            self.arena.fill_jump_table(JumpTable::Large, self.gate.miss);
            live.into_iter().for_each(|index| self.add(all[index as usize].0));
            self.arena.fill_jump_table(JumpTable::Small, self.gate.large_table);
        }
    }

    fn chain_from(&self, first: Option<u32>) -> impl Iterator<Item = u32> {
        std::iter::successors(first, |&index| self.all[index as usize].1)
    }

    /// The newest goes first, because a program's start-up comes before its hot code.
    pub fn add(&mut self, landing: Landing) {
        let (index, place) = (self.all.len() as u32, self.table.place(landing.target));
        let next = self.firsts.entry(place as u32).or_default().replace(index);
        self.arena.redirect(landing.next_link, self.start(next));
        self.all.push((landing, next));
        self.arena.lead_place(place, landing.start);
        if self.all.len() > MOST_IN_SMALL {
            self.grow();
        }
    }

    pub fn remove(&mut self, target: u64) {
        let place = self.table.place(target);
        let first = self.firsts.get(&(place as u32)).copied().flatten();
        let chain = Vec::from_iter(self.chain_from(first));
        let is_it = |&index: &u32| self.all[index as usize].0.target == target;
        let Some(position) = chain.iter().position(is_it) else { return };
        let next = chain.get(position + 1).copied();
        let start = self.start(next);
        if let Some(before) = position.checked_sub(1) {
            let (landing, its_next) = &mut self.all[chain[before] as usize];
            *its_next = next;
            self.arena.redirect(landing.next_link, start);
        } else {
            self.firsts.insert(place as u32, next);
            self.arena.lead_place(place, start);
        }
    }

    fn start(&self, landing: Option<u32>) -> usize {
        landing.map_or(self.gate.miss, |index| self.all[index as usize].0.start)
    }
}
