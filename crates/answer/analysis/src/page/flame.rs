//! Gathers stacks into a tree that is small enough to draw.

use coreglass_model::order::Order;
use coreglass_model::page::Flame;
use coreglass_model::stacks::FunctionId;
use coreglass_model::stacks::{Stack, Weight};
use coreglass_model::units::{grouped, percent};
use foldhash::HashMap;

const MOST_DRAWN: usize = 40_000;
/// Past this, a stack that is new counts under the callers that are known.
const MOST_KEPT: usize = 4_000_000;

struct Node<'a> {
    name: &'a str,
    parent: usize,
    weight: u64,
}

/// The stacks so far.
#[derive(Default)]
pub struct Tree<'a> {
    /// The root comes first, and every caller before its callees.
    nodes: Vec<Node<'a>>,
    children: HashMap<(usize, &'a str, FunctionId), usize>,
}

impl<'a> Tree<'a> {
    /// Takes a stack.
    pub fn add(&mut self, stack: &Stack<'_, 'a>) {
        let mut parent = usize::MAX;
        let above = ["all", stack.thread].map(|name| (name, FunctionId::default()));
        let frames = stack.frames.iter().rev().map(|frame| (frame.name, frame.function));
        for (name, function) in above.into_iter().chain(frames) {
            if self.nodes.len() == MOST_KEPT
                && !self.children.contains_key(&(parent, name, function))
            {
                return;
            }
            parent = *self.children.entry((parent, name, function)).or_insert_with(|| {
                self.nodes.push(Node { name, parent, weight: 0 });
                self.nodes.len() - 1
            });
            self.nodes[parent].weight = self.nodes[parent].weight.saturating_add(stack.weight);
        }
    }

    /// The graph, unless there were no stacks.
    pub fn finish(self, weight: &Weight) -> Option<Flame> {
        let whole = self.nodes.first()?.weight;
        let mut drawn = Vec::from_iter(1..self.nodes.len());
        // Stable, so that a caller stays ahead of a callee of the same weight.
        drawn.order_by_key(|&id| std::cmp::Reverse(self.nodes[id].weight));
        let mut method = format!(
            "a box is as wide as its {}, callees included, and callees are below, in alphabetical order",
            weight.name()
        );
        if let Some(&first) = drawn.get(MOST_DRAWN) {
            let (count, share) =
                ((drawn.len() - MOST_DRAWN) as u64, self.nodes[first].weight as f64 / whole as f64);
            method += &format!(
                "; {} boxes of at most {} each are left out",
                grouped(count),
                percent(share).trim_start_matches('<')
            );
        }
        drawn.truncate(MOST_DRAWN);
        drawn.order_by_key(|&id| (self.nodes[id].parent, self.nodes[id].name));
        let counts = (*weight != Weight::Nanoseconds).then(|| weight.name().into());
        let mut flame = Flame { method, counts, ..Flame::default() };
        let (mut pending, mut numbers) = (vec![(0, 0)], HashMap::default());
        while let Some((id, depth)) = pending.pop() {
            let Node { name, weight, .. } = self.nodes[id];
            let number = *numbers.entry(name).or_insert_with(|| {
                flame.names.push(name.into());
                flame.names.len() as u32 - 1
            });
            flame.nodes.push((depth, number, weight));
            let before = |parent| drawn.partition_point(|&node| self.nodes[node].parent < parent);
            pending.extend(
                drawn[before(id)..before(id + 1)].iter().rev().map(|&child| (child, depth + 1)),
            );
        }
        Some(flame)
    }
}
