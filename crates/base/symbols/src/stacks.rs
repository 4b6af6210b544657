//! Gives each distinct call stack an id, so that it is stored once.

use coreglass_model::event::Stack;
use foldhash::HashMap;

/// An address in the terms of the recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The module; 0 means that nothing was mapped there.
    pub module: u32,
    /// The address in it.
    pub address: u64,
}

/// With this many nodes the tree is forgotten, and stacks are stored again under new ids. That
/// keeps memory flat on programs, such as compilers, whose stacks seldom repeat.
const MAX_NODES: usize = 220_000;

/// The stacks that have been stored.
#[derive(Default)]
pub struct StackTree {
    /// Each node's id, by its parent, module and address.
    nodes: HashMap<(u32, u32, u64), u32>,
    last_id: u32,
}

impl StackTree {
    /// The id for `frames`, which are innermost first, and the event for any nodes that are new.
    pub fn intern(&mut self, frames: &[Frame]) -> (u32, Option<Stack>) {
        if self.nodes.len() > MAX_NODES {
            self.nodes.clear();
        }
        let mut added: Option<Stack> = None;
        let id = frames.iter().rev().fold(0, |parent, &Frame { module, address }| {
            *self.nodes.entry((parent, module, address)).or_insert_with(|| {
                self.last_id = self.last_id.wrapping_add(1);
                // Once one node is new, so are all inside it: they form a chain.
                let chain = added.get_or_insert(Stack {
                    first_id: self.last_id,
                    parent,
                    ..Stack::default()
                });
                chain.modules.push(module);
                chain.addresses.push(address);
                self.last_id
            })
        });
        (id, added)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_new_end_of_a_stack_is_written() {
        let frames = |addresses: &[u64]| -> Vec<Frame> {
            addresses.iter().map(|&address| Frame { module: 1, address }).collect()
        };
        let mut tree = StackTree::default();
        assert_eq!(tree.intern(&frames(&[30, 20, 10])).0, 3);
        assert_eq!(tree.intern(&frames(&[20, 10])), (2, None));
        let chain = Stack { first_id: 4, parent: 1, modules: vec![1, 1], addresses: vec![21, 31] };
        assert_eq!(tree.intern(&frames(&[31, 21, 10])), (5, Some(chain)));
    }
}
