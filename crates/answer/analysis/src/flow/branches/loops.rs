//! Finds the loops among the blocks that ran, and how many rounds each made at a time.
//!
//! A branch backwards need not close a loop, and a loop's test may be anywhere in it. So these are natural
//! loops: an edge that leads to a block which dominates its source goes round one.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_isa::{Category, Flow};
use coreglass_model::flow::{Block, Runs};
use foldhash::{HashMap, HashSet};
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::algo::dominators;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef};

use crate::catalog::{Address, Catalog};

/// A basic block.
#[derive(Clone, Copy)]
struct Node {
    start: Address,
    last: Address,
    end: u64,
    flow: Flow,
    runs: Runs,
    /// It does more than decide where to go.
    works: bool,
}

/// Each edge has how often it was followed, as far as that is known.
type Graph = DiGraph<Node, u64>;

/// The mean rounds of each loop, by the conditional branch that mostly ends it.
pub fn mean_trips(catalog: &Catalog, blocks: &[(&Block, Runs)]) -> HashMap<Address, f64> {
    let (graph, root) = connect(catalog, basic_blocks(blocks));
    let dominators = dominators::simple_fast(&graph, root);
    let mut latches = BTreeMap::<NodeIndex, Vec<(NodeIndex, u64)>>::new();
    for edge in graph.edge_references() {
        if dominators
            .dominators(edge.source())
            .is_some_and(|mut all| all.any(|one| one == edge.target()))
        {
            latches.entry(edge.target()).or_default().push((edge.source(), *edge.weight()));
        }
    }
    let mut loops = Vec::from_iter(
        latches.iter().filter_map(|(&head, latches)| measure(&graph, head, latches)),
    );
    // A branch that ends several loops stands for the innermost.
    loops.sort_by_key(|&(size, ..)| std::cmp::Reverse(size));
    loops.into_iter().map(|(_, branch, trips)| (branch, trips)).collect()
}

/// Blocks overlap where a branch leads into one, so they are cut at every start and end.
fn basic_blocks(blocks: &[(&Block, Runs)]) -> BTreeMap<Address, Node> {
    let edges = |block: &Block| {
        [block.address, block.end()].map(|offset| Address { module: block.module, offset })
    };
    let cuts = BTreeSet::from_iter(blocks.iter().flat_map(|(block, _)| edges(block)));
    let mut nodes = BTreeMap::new();
    for &(block, runs) in blocks {
        let (at, mut first) = (|offset| Address { module: block.module, offset }, None);
        let (mut moves, mut computes) = (false, false);
        for one in coreglass_isa::decode_all(block.arch, &block.code, block.address) {
            match one.category {
                Category::Compare | Category::Branch | Category::Jump | Category::Nop => {}
                Category::Move => moves = true,
                _ => computes = true,
            }
            let start = *first.get_or_insert(at(one.address));
            if cuts.contains(&at(one.end())) {
                let new = Node {
                    start,
                    last: at(one.address),
                    end: one.end(),
                    flow: one.flow,
                    runs: Runs::default(),
                    // Moves before a branch fetch what it tests.
                    works: computes || moves && one.category != Category::Branch,
                };
                let taken = if one.end() == block.end() { runs.taken } else { 0 };
                nodes.entry(start).or_insert(new).runs += Runs { taken, ..runs };
                (first, moves, computes) = (None, false, false);
            }
        }
    }
    nodes
}

/// Gives the graph, and a root that leads to every function.
fn connect(catalog: &Catalog, nodes: BTreeMap<Address, Node>) -> (Graph, NodeIndex) {
    let (mut graph, nowhere) = (Graph::new(), Address { module: 0, offset: 0 });
    let root = graph.add_node(Node {
        start: nowhere,
        last: nowhere,
        end: 0,
        flow: Flow::Trap,
        runs: Runs::default(),
        works: false,
    });
    let ids =
        BTreeMap::from_iter(nodes.into_iter().map(|(start, node)| (start, graph.add_node(node))));
    let function =
        |at: Address| catalog.function(at).map(|function| Address { offset: function.start, ..at });
    let mut switches = HashMap::<_, Vec<_>>::default();
    for &id in ids.values() {
        let Node { start, end, flow, runs: Runs { times, taken }, .. } = graph[id];
        let ways = match flow {
            Flow::Branch(target) => [(target, taken), (end, times.saturating_sub(taken))],
            Flow::Jump(Some(target)) => [(target, times), (end, 0)],
            Flow::Next | Flow::Call(_) => [(end, times), (end, 0)],
            _ => [(end, 0); 2],
        };
        for (offset, times) in ways.into_iter().filter(|&(_, times)| times > 0) {
            ids.get(&Address { offset, ..start }).map(|&next| graph.add_edge(id, next, times));
        }
        if flow == Flow::Jump(None) {
            switches.entry(function(start)).or_default().push(id);
        }
    }
    // A block that nothing is known to lead to is a case of its function's switches. One node stands for those.
    let mut hubs = HashMap::default();
    for (&start, &id) in &ids {
        let (own, is_unreached) =
            (function(start), graph.edges_directed(id, Incoming).next().is_none());
        let from = match switches.get(&own).filter(|_| own.is_some()) {
            _ if own == Some(start) => root,
            _ if !is_unreached => continue,
            None => root,
            Some(switches) => *hubs.entry(own).or_insert_with(|| {
                let hub = graph.add_node(graph[root]);
                switches.iter().for_each(|&switch| _ = graph.add_edge(switch, hub, 0));
                hub
            }),
        };
        graph.add_edge(from, id, 0);
    }
    // A window of time may begin inside a loop.
    let mut search = Dfs::new(&graph, root);
    for id in [root].into_iter().chain(ids.into_values()) {
        if id == root || !search.discovered.contains(id.index()) {
            (id != root).then(|| graph.add_edge(root, id, 0));
            search.move_to(id);
            while search.next(&graph).is_some() {}
        }
    }
    (graph, root)
}

/// The blocks that lead to these within one round of a loop, and these too.
fn leading_to(
    graph: &Graph,
    head: NodeIndex,
    ends: impl Iterator<Item = NodeIndex>,
) -> HashSet<NodeIndex> {
    let (mut found, mut waiting) = (HashSet::default(), Vec::from_iter(ends));
    while let Some(node) = waiting.pop() {
        if found.insert(node) && node != head {
            waiting.extend(graph.neighbors_directed(node, Incoming));
        }
    }
    found
}

/// A loop's size in blocks, the branch that mostly ends it, and its mean rounds.
fn measure(
    graph: &Graph,
    head: NodeIndex,
    latches: &[(NodeIndex, u64)],
) -> Option<(usize, Address, f64)> {
    let body = leading_to(graph, head, latches.iter().map(|&(latch, _)| latch));
    let working = body.iter().filter(|&&node| node != head && graph[node].works);
    let unfinished =
        leading_to(graph, head, working.flat_map(|&node| graph.neighbors_directed(node, Incoming)));
    let exits = |node: NodeIndex| {
        let leaving =
            graph.edges_directed(node, Outgoing).filter(|edge| !body.contains(&edge.target()));
        leaving.fold(0, |sum: u64, edge| sum.saturating_add(*edge.weight()))
    };
    let runs = graph[head].runs.times;
    let entries = latches
        .iter()
        .try_fold(runs, |left, &(_, times)| left.checked_sub(times))
        .filter(|&left| left > 0)?;
    // A pass that leaves with work still to come, as by a test at the top, is no round.
    let rounds = unfinished.iter().fold(runs, |left, &node| left.saturating_sub(exits(node)));
    let branches = body.iter().filter(|&&node| matches!(graph[node].flow, Flow::Branch(_)));
    let ending = branches
        .max_by_key(|&&node| (exits(node), graph[node].last))
        .filter(|&&node| exits(node) > 0)?;
    Some((body.len(), graph[*ending].last, rounds as f64 / entries as f64))
}
