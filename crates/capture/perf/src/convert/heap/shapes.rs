//! Knows a stack again by its return addresses, which is fifty times quicker than to unwind it.
//!
//! From one call at one depth, each return address decides where the next one is. So the stacks that have been
//! unwound form a tree, whose nodes say which word to look at.

use coreglass_heap::{Entry, LINE};
use coreglass_model::stacks::ReturnAddress;
use foldhash::HashMap;

const MOST_NODES: usize = 1 << 18;
/// AArch64 signs return addresses in the bits above these.
const ADDRESS_BITS: u64 = (1 << 48) - 1;

/// A thread's stack as its hook last sent it, in lines from the top.
#[derive(Default)]
pub struct Shadow(Vec<[u8; LINE]>);

impl Shadow {
    pub fn update(&mut self, entry: &Entry) {
        let needed =
            entry.lines.iter().map(|&(index, _)| index + 1).chain([entry.depth.div_ceil(LINE)]);
        self.0.resize(needed.fold(self.0.len(), usize::max), [0; LINE]);
        entry.lines.iter().for_each(|&(index, line)| self.0[index] = line);
    }

    /// The last `depth` bytes, from the lowest address.
    pub fn bytes(&self, depth: usize) -> Vec<u8> {
        let lines = depth.div_ceil(LINE);
        self.0[..lines].iter().rev().flatten().skip(lines * LINE - depth).copied().collect()
    }

    /// The address in the word that starts so many bytes under the top.
    fn address(&self, depth: usize) -> Option<u64> {
        let line = self.0.get(depth.checked_sub(1)? / LINE)?;
        let word = line[depth.next_multiple_of(LINE) - depth..].first_chunk()?;
        Some(u64::from_le_bytes(*word) & ADDRESS_BITS)
    }
}

#[derive(Clone, Copy)]
enum Node<T> {
    /// With its id, and the depth of the next return address.
    Inner(u64, usize),
    Leaf(T),
}

/// What is known of each stack.
pub struct Shapes<T>(HashMap<(u64, u64), Node<T>>);

impl<T> Default for Shapes<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

/// Inner nodes' ids are no depths.
fn root(entry: &Entry) -> (u64, u64) {
    (!(entry.depth as u64), entry.caller.0)
}

impl<T: Copy> Shapes<T> {
    pub fn find(&self, entry: &Entry, shadow: &Shadow) -> Option<T> {
        let mut key = root(entry);
        loop {
            match *self.0.get(&key)? {
                Node::Inner(id, depth) => key = (id, shadow.address(depth)?),
                Node::Leaf(known) => return Some(known),
            }
        }
    }

    /// Takes a whole stack's `addresses`, with where their frames start. One that is odd, as with a signal's frame, is left out.
    pub fn learn(
        &mut self,
        entry: &Entry,
        shadow: &Shadow,
        (addresses, starts): (&[u64], &[u64]),
        known: T,
    ) -> Option<()> {
        let depth_of = |address: u64| {
            entry.depth.checked_sub(address.checked_sub(entry.stack_pointer)? as usize)
        };
        let slot = |(&[start, end], &caller): (&[u64; 2], &u64)| {
            let mut depths = (depth_of(end)? + 8..=depth_of(start)?).step_by(8);
            let is_it = |&depth: &usize| {
                shadow.address(depth).map(|word| ReturnAddress(word).call()) == Some(caller)
            };
            depths.find(is_it).and_then(|depth| Some((depth, shadow.address(depth)?)))
        };
        let slots =
            starts.array_windows().zip(&addresses[1..]).map(slot).collect::<Option<Vec<_>>>()?;
        (slots.len() + 1 == addresses.len()).then_some(())?;
        if self.0.len() > MOST_NODES {
            self.0.clear();
        }
        let mut key = root(entry);
        for (depth, word) in slots {
            let new = Node::Inner(self.0.len() as u64, depth);
            match *self.0.entry(key).or_insert(new) {
                Node::Inner(id, same) if same == depth => key = (id, word),
                _ => return None,
            }
        }
        self.0.entry(key).or_insert(Node::Leaf(known));
        Some(())
    }
}
