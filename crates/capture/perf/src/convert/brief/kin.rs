//! What bursts have seen of brief threads, by their program and their name.
//!
//! Kin are not told apart by the length of their life, as a burst lengthens the lives that it samples:
//! those would be taken for longer-lived threads, and lend them the wrong stacks. Instead each sample
//! is lent in proportion to the time that it stands for.

use std::collections::VecDeque;

use coreglass_model::event::{Sample, Thread};
use foldhash::HashMap;

use super::account::{Account, Ticks};

const KEPT_SAMPLES: usize = 256;
const MOST_KINDS: usize = 4096;

#[derive(Default)]
pub struct Kin {
    pub ticks: Ticks,
    /// How many threads its samples are from.
    pub lenders: u64,
    /// Each with the time that it and all before it stand for.
    samples: VecDeque<(f64, Sample)>,
    /// The same time, of those that have been dropped.
    dropped_ns: f64,
    /// Where in that time the last one was lent, from 0 to 1.
    turn: f64,
}

impl Kin {
    fn add(&mut self, account: &Account) {
        self.ticks.add(account.ticks);
        self.lenders += u64::from(!account.from_bursts.is_empty());
        for &sample in &account.from_bursts {
            let before_ns = self.samples.back().map_or(0.0, |&(ns, _)| ns);
            self.samples.push_back((before_ns + sample.weight as f64, sample));
        }
        let mut dropped = self.samples.drain(..self.samples.len().saturating_sub(KEPT_SAMPLES));
        self.dropped_ns = dropped.next_back().map_or(self.dropped_ns, |(ns, _)| ns);
    }

    /// Steps of the golden ratio cover the time evenly, however many are lent.
    pub fn lend(&mut self) -> Option<Sample> {
        self.turn = (self.turn + 0.618_033_988_749_895).fract();
        let at_ns = self.dropped_ns + self.turn * (self.samples.back()?.0 - self.dropped_ns);
        Some(self.samples.get(self.samples.partition_point(|&(ns, _)| ns < at_ns))?.1)
    }
}

/// A thread, with the name of its process.
pub struct Member {
    pub thread: Thread,
    pub program: String,
}

/// How near a relation is.
#[derive(Clone, Copy)]
pub enum Relation {
    /// It has the same name, in a program of the same name.
    Namesake,
    /// It is of the same process, and its name differs only in a number, as in a pool of threads.
    Sibling,
}

#[derive(Default)]
pub struct Families([HashMap<(String, String), Kin>; 2]);

impl Families {
    fn key(Member { thread, program }: &Member, relation: Relation) -> (String, String) {
        match relation {
            Relation::Namesake => (program.clone(), thread.name.clone()),
            Relation::Sibling => (
                thread.pid.to_string(),
                thread.name.replace(|letter: char| letter.is_ascii_digit(), ""),
            ),
        }
    }

    pub fn add(&mut self, member: &Member, account: &Account) {
        for relation in
            [Relation::Namesake, Relation::Sibling].into_iter().filter(|_| account.ticks.due > 0.0)
        {
            let all = &mut self.0[relation as usize];
            if all.len() == MOST_KINDS {
                all.clear();
            }
            all.entry(Self::key(member, relation)).or_default().add(account);
        }
    }

    /// `None` until enough has been seen of them.
    pub fn kin(&mut self, member: &Member, relation: Relation) -> Option<&mut Kin> {
        let kin = self.0[relation as usize].get_mut(&Self::key(member, relation));
        kin.filter(|kin| kin.ticks.share().is_some())
    }
}
