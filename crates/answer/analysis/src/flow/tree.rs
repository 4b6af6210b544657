//! Every distinct stack, with the instructions that ran on top of it.
//!
//! A stack that is too deep, or new to a tree that is full, loses frames from its middle. Its innermost
//! function always stays, so that no cost is ever given to a caller. Depth counts afresh from the outermost
//! function that a filter names.

use coreglass_model::explorer::Weighed;
use coreglass_model::flow::Moment;
use coreglass_model::order::Order;
use coreglass_model::stacks::Line;
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::places::{Lazily, Numbering, Part};
use crate::call_stack::Frame;
use crate::frames::{self, Named};
use crate::page::explorer::Numbers;
use crate::page::weights::{Cells, Paths};

/// A mutual recursion can have more distinct stacks than memory holds.
const MAX_NODES: usize = 2_000_000;
const MAX_DEPTH: u32 = 2048;
const ROOT: u32 = 0;
/// The name of the node that stands for frames that are left out.
const CUT: u32 = 0;

struct Node {
    parent: u32,
    name: u32,
    depth: u32,
    instructions: u64,
    calls: u64,
}

/// Names, outermost first: a function and what is inlined into it.
type Chain = Box<[u32]>;

#[derive(Default)]
struct Nodes {
    all: Vec<Node>,
    children: HashMap<(u32, u32), u32>,
    /// The node of the thread that runs.
    thread: u32,
    cut: bool,
}

impl Nodes {
    #[inline]
    fn child(&mut self, parent: u32, name: u32) -> u32 {
        *self.children.entry((parent, name)).or_insert_with(|| {
            let depth = self.all[parent as usize].depth + 1;
            self.all.push(Node { parent, name, depth, instructions: 0, calls: 0 });
            self.all.len() as u32 - 1
        })
    }

    #[inline]
    fn descend(&mut self, mut node: u32, chain: &[u32]) -> u32 {
        if self.all.len() >= MAX_NODES {
            let known = |node, &name| self.children.get(&(node, name)).copied();
            if let Some(found) = chain.iter().try_fold(node, known) {
                return found;
            }
            node = self.cut_under(self.thread);
        }
        chain.iter().fold(node, |node, &name| self.child(node, name))
    }

    /// The same for a call site. Past the `deepest` depth, it replaces the site before it.
    fn descend_to_site(&mut self, mut node: u32, chain: &[u32], deepest: u32) -> u32 {
        if self.all[node as usize].depth > deepest {
            while self.all[node as usize].depth > deepest {
                node = self.all[node as usize].parent;
            }
            node = self.cut_under(node);
        }
        self.descend(node, chain)
    }

    fn cut_under(&mut self, node: u32) -> u32 {
        self.cut = true;
        self.child(node, CUT)
    }
}

/// Some of a span's instructions, and the node that they were last added to under which caller.
struct Leaf {
    chain: Chain,
    instructions: u32,
    last: (u32, u32),
}

pub struct Tree<'a> {
    /// Whether places in one function stay apart.
    has_lines: bool,
    names: Numbering<Label<'a>>,
    nodes: Nodes,
    /// Each with the node that it last led to, from which.
    sites: Lazily<(Chain, (u32, u32))>,
    spans: Lazily<Vec<Leaf>>,
    /// The thread's node, then that of each frame's caller. Each has the greatest depth above it.
    stack: Vec<(u32, u32)>,
    /// The call sites of the frames above those. They get nodes only once something is counted in
    /// them, so that what the filters reject does not use up the tree.
    unplaced: Vec<Option<u32>>,
    /// Each function's name.
    callees: Lazily<u32>,
    /// The same counts by thread and step, where there is a grid.
    cells: Option<Cells>,
}

/// A function. In a tree with lines it has its line, and whether it is inlined.
pub type Label<'a> = (Named<'a>, Line<'a>, bool);

fn label(named: Named) -> Label {
    (named, Line::default(), false)
}

fn chain<'a>(
    frames: &[frames::Frame<'a>],
    has_lines: bool,
    names: &mut Numbering<Label<'a>>,
) -> Chain {
    let of = |frame: &frames::Frame<'a>| {
        if has_lines { (frame.into(), frame.line, frame.inlined) } else { label(frame.into()) }
    };
    frames.iter().rev().map(|frame| names.id(of(frame))).collect()
}

#[inline]
fn note(cells: &mut Option<Cells>, context: &Context, node: u32, weights: [u64; 2]) {
    if let Some(cells) = cells {
        cells.add(Weighed { thread: context.at.thread, step: context.step, node, weights });
    }
}

impl<'a> Tree<'a> {
    pub fn new(has_lines: bool, has_grid: bool) -> Self {
        let root = Node { parent: ROOT, name: 0, depth: 0, instructions: 0, calls: 0 };
        let (sites, spans, stack, unplaced, callees) = Default::default();
        let mut names = Numbering::default();
        names.id(label(Named::other("[cut: too many frames]")));
        Self {
            has_lines,
            names,
            nodes: Nodes { all: vec![root], ..Nodes::default() },
            sites,
            spans,
            stack,
            unplaced,
            callees,
            cells: has_grid.then(Cells::default),
        }
    }

    /// Whether some stacks are shorter than they should be.
    pub fn is_cut(&self) -> bool {
        self.nodes.cut
    }

    /// The instructions of all its stacks.
    pub fn instructions(&self) -> u64 {
        self.nodes.all.iter().fold(0, |sum, node| sum.saturating_add(node.instructions))
    }

    /// Visits each stack in alphabetical order: the thread's name, then from the root to the leaf.
    /// With it come its instructions and its calls.
    pub fn for_each<E>(
        &self,
        mut visit: impl FnMut(&[Label<'a>], u64, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let name = |node: u32| self.names.all[self.nodes.all[node as usize].name as usize];
        let mut order: Vec<u32> = (1..self.nodes.all.len() as u32).collect();
        order.order_by_key(|&node| (self.nodes.all[node as usize].parent, name(node)));
        let children = |parent: u32| {
            let before =
                |limit| order.partition_point(|&node| self.nodes.all[node as usize].parent < limit);
            order[before(parent)..before(parent + 1)].iter().rev()
        };
        let (mut pending, mut path): (Vec<_>, _) = (children(ROOT).collect(), Vec::new());
        while let Some(&id) = pending.pop() {
            let node = &self.nodes.all[id as usize];
            path.truncate(node.depth as usize - 1);
            path.push(name(id));
            if node.instructions > 0 || node.calls > 0 {
                visit(&path, node.instructions, node.calls)?;
            }
            pending.extend(children(id));
        }
        Ok(())
    }

    /// Its counts by thread and step, with stacks that have no thread's name on top.
    pub fn weights(&self, numbers: &mut Numbers) -> (Paths, Cells) {
        let functions = Vec::from_iter(self.names.all.iter().map(|&(named, ..)| numbers.of(named)));
        let (mut paths, mut nodes) = (Paths::default(), Vec::with_capacity(self.nodes.all.len()));
        for &Node { parent, name, depth, .. } in &self.nodes.all {
            nodes.push(if depth <= 1 {
                ROOT
            } else {
                paths.child(nodes[parent as usize], functions[name as usize])
            });
        }
        (paths, self.cells.as_ref().map(|cells| cells.moved(&nodes)).unwrap_or_default())
    }

    /// The node of the innermost frame's caller.
    #[inline]
    fn top(&mut self, context: &mut Context<'a>) -> u32 {
        let (mut node, mut deepest) = self.stack.last().copied().unwrap_or((ROOT, MAX_DEPTH));
        for site in self.unplaced.drain(..) {
            if let Some(site) = site {
                let is_filtered = context.places.scope.functions.is_some();
                if is_filtered && deepest == MAX_DEPTH && context.places.wanted_sites[site as usize]
                {
                    deepest += self.nodes.all[node as usize].depth;
                }
                let new = || {
                    (
                        chain(&context.places.at_site(site), self.has_lines, &mut self.names),
                        (u32::MAX, ROOT),
                    )
                };
                let (chain, last) = self.sites.get(site, new);
                if last.0 != node {
                    *last = (node, self.nodes.descend_to_site(node, chain, deepest));
                }
                node = last.1;
            }
            self.stack.push((node, deepest));
        }
        node
    }
}

impl<'a> Measure<'a> for Tree<'a> {
    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], new: &[Frame]) {
        let name = self
            .names
            .id(label(Named::other(context.places.scope.catalog.thread_name(context.at.thread))));
        self.nodes.thread = self.nodes.child(ROOT, name);
        self.stack = vec![(self.nodes.thread, MAX_DEPTH)];
        self.unplaced = new.iter().map(|frame| frame.site).collect();
    }

    #[inline]
    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, calls: u64) {
        self.unplaced.push(frame.site);
        if calls > 0 && context.in_window() && context.wants(frame.function) {
            let node = self.top(context);
            let named = context.places.functions.all[frame.function as usize];
            let callee = self.nodes.descend(
                node,
                &[*self.callees.get(frame.function, || self.names.id(label(named)))],
            );
            self.nodes.all[callee as usize].calls += calls;
            note(&mut self.cells, context, callee, [0, calls]);
        }
    }

    #[inline]
    fn close(&mut self, _: &mut Context<'a>, _: &Frame, _: Option<Moment>) {
        if self.unplaced.pop().is_none() {
            self.stack.pop();
        }
    }

    #[inline]
    fn run(&mut self, context: &mut Context<'a>, span: u32, part: Part, times: u64) {
        let leaves = self.spans.of_span(span, part, || {
            let mut chains: Vec<_> = context
                .places
                .instructions(span, part)
                .map(|frames| chain(&frames, self.has_lines, &mut self.names))
                .collect();
            chains.order();
            let leaf = |same: &[Chain]| Leaf {
                chain: same[0].clone(),
                instructions: same.len() as u32,
                last: (u32::MAX, ROOT),
            };
            chains.chunk_by(|a, b| a == b).map(leaf).collect()
        });
        if leaves.is_empty() {
            return;
        }
        let caller = self.top(context);
        for leaf in self.spans.of_span(span, part, Vec::new) {
            if leaf.last.0 != caller {
                leaf.last = (caller, self.nodes.descend(caller, &leaf.chain));
            }
            let instructions = u64::from(leaf.instructions) * times;
            self.nodes.all[leaf.last.1 as usize].instructions += instructions;
            note(&mut self.cells, context, leaf.last.1, [instructions, 0]);
        }
    }
}
