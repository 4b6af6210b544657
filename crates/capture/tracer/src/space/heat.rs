//! What cold fragments have counted: how often they ran, and which ways their branches went.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;

use crate::arena::Arena;
use crate::translate::{Step, StepKind};

/// After so many runs a fragment is translated again, which costs about as much as they did.
const HOT_AFTER: i32 = 2000;
/// More than any one request can add.
const MARGIN: usize = 64 << 10;

/// One branch of a cold fragment.
struct Witness {
    /// The arena's offset of the fragment's words.
    words: u32,
    /// How many branches come before it.
    index: u8,
    /// The way that the fragment's path goes.
    taken: bool,
    /// The next witness of the same branch, plus one.
    next: u32,
}

pub struct Heat {
    arena: Arc<Arena>,
    end: usize,
    witnesses: Vec<Witness>,
    /// The latest witness of the branch at each address, plus one.
    latest: HashMap<u64, u32>,
}

impl Heat {
    pub fn new(arena: Arc<Arena>) -> Self {
        Self {
            end: arena.shape.heat().start,
            arena,
            witnesses: Vec::new(),
            latest: HashMap::default(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.end + MARGIN > self.arena.shape.heat().end
    }

    /// Sets up the words of a fragment with this path, and gives their offset.
    pub fn allot(&mut self, steps: &[Step]) -> usize {
        let words = self.end;
        self.push(HOT_AFTER);
        for step in steps {
            let StepKind::Branch { taken } = step.kind else { continue };
            let next =
                self.latest.insert(step.address, self.witnesses.len() as u32 + 1).unwrap_or(0);
            self.witnesses.push(Witness {
                words: words as u32,
                index: ((self.end - words) / 4 - 1) as u8,
                taken,
                next,
            });
            self.push(0);
        }
        words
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

    pub fn is_mostly_taken(&self, address: u64) -> Option<bool> {
        let (mut ways, mut next) = ([0, 0], *self.latest.get(&address)?);
        while let Some(witness) = next.checked_sub(1).map(|index| &self.witnesses[index as usize]) {
            let turned =
                |index: u8| self.read(witness.words as usize + 4 * (usize::from(index) + 1));
            let runs = i64::from(HOT_AFTER) - self.read(witness.words as usize);
            ways[usize::from(witness.taken)] += runs - (0..=witness.index).map(turned).sum::<i64>();
            ways[usize::from(!witness.taken)] += turned(witness.index);
            next = witness.next;
        }
        (ways != [0, 0]).then_some(ways[1] > ways[0])
    }
}
