//! What cold and warm fragments have counted: how often they ran, and which ways their branches went.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::arena::Arena;
use crate::translate::{Step, StepKind, TARGETS};

/// After so many runs a fragment is translated again, which costs about as much as they did.
const HOT_AFTER: i32 = 2000;
/// The same for a warm one, which is quicker. By then the places that it leads to are warm too.
const HOTTER_AFTER: i32 = 20_000;
/// So many of a branch's targets say where it usually goes.
const TELLING_TARGETS: usize = 32;
/// More than any one request can add.
const MARGIN: usize = 64 << 10;

/// A cold fragment has a word that counts its runs down, and for each branch one that counts its turns off the path.
pub struct Heat {
    arena: Arc<Arena>,
    end: usize,
}

impl Heat {
    pub fn new(arena: Arc<Arena>) -> Self {
        Self { end: arena.shape.heat().start, arena }
    }

    pub fn is_full(&self) -> bool {
        self.end + MARGIN > self.arena.shape.heat().end
    }

    /// Sets up the words of a fragment with this path, and gives their offset.
    pub fn allot(&mut self, steps: &[Step]) -> usize {
        let words = self.end;
        self.push(HOT_AFTER);
        let branches = steps.iter().filter(|step| matches!(step.kind, StepKind::Branch { .. }));
        branches.for_each(|_| self.push(0));
        words
    }

    /// The same for a warm one.
    pub fn allot_ring(&mut self) -> usize {
        self.end = self.end.next_multiple_of(8);
        let words = self.end;
        self.push(HOTTER_AFTER);
        (0..1 + 2 * TARGETS).for_each(|_| self.push(0));
        words
    }

    /// The target that has more than half of a warm fragment's ring.
    pub fn usual_target(&self, words: usize) -> Option<u64> {
        let ring: [u64; TARGETS] = std::array::from_fn(|index| {
            self.arena.word(words + 8 + 8 * index).load(Ordering::Relaxed)
        });
        let targets = || ring.into_iter().filter(|&target| target != 0);
        // Boyer and Moore's vote.
        let (leader, _) = targets().fold((0, 0), |(leader, lead), target| match lead {
            0 => (target, 1),
            _ => (leader, if target == leader { lead + 1 } else { lead - 1 }),
        });
        let (all, votes) =
            (targets().count(), targets().filter(|&target| target == leader).count());
        (all >= TELLING_TARGETS && 2 * votes > all).then_some(leader)
    }

    fn push(&mut self, value: i32) {
        self.arena.half(self.end).store(value as u32, Ordering::Relaxed);
        self.end += 4;
    }

    fn read(&self, offset: usize) -> i64 {
        (self.arena.half(offset).load(Ordering::Relaxed) as i32).into()
    }

    pub fn is_hot(&self, words: usize) -> bool {
        self.read(words) <= 0
    }

    pub fn runs(&self, words: usize) -> i64 {
        i64::from(HOT_AFTER) - self.read(words)
    }

    /// See [`super::trail::Start::branches`].
    pub fn branches_reached(&self, words: usize, steps: &[Step]) -> u8 {
        let branches = steps.iter().filter(|step| matches!(step.kind, StepKind::Branch { .. }));
        let mut left = self.runs(words);
        let is_last = |&count: &u8| {
            left -= self.read(words + 4 * usize::from(count));
            left <= 0
        };
        (1..=branches.count() as u8).find(is_last).unwrap_or(0)
    }

    /// How often the branch at `address` has not been taken and has been, in the fragment with these steps.
    pub fn ways(&self, words: usize, steps: &[Step], address: u64) -> [i64; 2] {
        let (mut left, mut word) = (self.runs(words), words);
        for step in steps {
            let StepKind::Branch { taken } = step.kind else { continue };
            word += 4;
            let turned = self.read(word);
            left -= turned;
            if step.address == address {
                return if taken { [turned, left] } else { [left, turned] };
            }
        }
        [0, 0]
    }
}
