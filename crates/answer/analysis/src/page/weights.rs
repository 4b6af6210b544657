//! Gathers weights by thread, step and stack, and thins them until a page can hold them.
//!
//! Thinning is systematic sampling: of the cells that are lighter than a floor, one is kept for each floor's worth
//! of weight, and is given that weight. Stacks stay whole, so no figure is biased, and as neighbours in the tree
//! are neighbours in the order, each subtree is within a floor of the truth in each thread and step.

use std::collections::BTreeMap;

use coreglass_model::explorer::{Stacks, Weighed};
use coreglass_model::order::Order;
use foldhash::HashMap;

/// Past this, a stack that is new keeps only its innermost function.
const MOST_NODES: usize = 4_000_000;
/// So many cells are thinned to half as many while they are gathered.
const MOST_CELLS: usize = 2_000_000;
pub const ROOT: u32 = 0;

/// How much of a measure is kept.
#[derive(Clone, Copy)]
pub struct Room {
    pub nodes: usize,
    pub cells: usize,
}

/// A tree of functions, by their numbers.
pub struct Paths {
    /// Each node's parent and function. A parent comes before its children.
    nodes: Vec<(u32, u32)>,
    children: HashMap<(u32, u32), u32>,
}

impl Default for Paths {
    fn default() -> Self {
        Self { nodes: vec![(ROOT, 0)], children: HashMap::default() }
    }
}

impl Paths {
    pub fn child(&mut self, parent: u32, function: u32) -> u32 {
        *self.children.entry((parent, function)).or_insert_with(|| {
            self.nodes.push((parent, function));
            self.nodes.len() as u32 - 1
        })
    }

    pub fn is_full(&self) -> bool {
        self.nodes.len() >= MOST_NODES
    }

    /// Each node's place in a walk that takes children in order of `name`, and in that order their parents and functions.
    fn preorder<'n>(&self, name: &dyn Fn(u32) -> &'n str) -> (Vec<u32>, Vec<(u32, u32)>) {
        let mut sizes = vec![1u32; self.nodes.len()];
        for (node, &(parent, _)) in self.nodes.iter().enumerate().skip(1).rev() {
            sizes[parent as usize] += sizes[node];
        }
        let mut order = Vec::from_iter(1..self.nodes.len());
        order.sort_unstable_by(|&a, &b| {
            let [(a_parent, a), (b_parent, b)] = [self.nodes[a], self.nodes[b]];
            a_parent.cmp(&b_parent).then_with(|| (name(a), a).cmp(&(name(b), b)))
        });
        let (mut places, mut nodes) = (vec![ROOT; sizes.len()], vec![(ROOT, 0); sizes.len()]);
        for siblings in order.chunk_by(|&a, &b| self.nodes[a].0 == self.nodes[b].0) {
            let parent = places[self.nodes[siblings[0]].0 as usize];
            let mut place = parent + 1;
            for &node in siblings {
                (places[node], nodes[place as usize]) = (place, (parent, self.nodes[node].1));
                place += sizes[node];
            }
        }
        (places, nodes)
    }
}

/// Weights so far. Threads have the recording's ids.
#[derive(Default)]
pub struct Cells {
    all: Vec<Weighed>,
    /// By node, its weights, which thinning leaves alone, and the index of its latest cell.
    by_node: Vec<([u64; 2], u32)>,
    floor: u64,
}

fn place(cell: &Weighed) -> (u32, u32, u32) {
    (cell.thread, cell.step, cell.node)
}

fn add_to(sums: &mut [u64; 2], [own, second]: [u64; 2]) {
    *sums = [sums[0].saturating_add(own), sums[1].saturating_add(second)];
}

/// The cells that a floor leaves.
fn thinned(cells: &[Weighed], floor: u64) -> impl Iterator<Item = Weighed> {
    let mut carried = floor / 2;
    cells.iter().filter_map(move |cell| {
        let weight = cell.weights[0];
        if weight < floor {
            carried += weight;
            carried = carried.checked_sub(floor)?;
        }
        Some(Weighed { weights: [weight.max(floor), 0], ..*cell })
    })
}

impl Cells {
    #[inline]
    pub fn add(&mut self, cell: Weighed) {
        let node = cell.node as usize;
        if node >= self.by_node.len() {
            self.by_node.resize(node + 1, Default::default());
        }
        let (sums, latest) = &mut self.by_node[node];
        add_to(sums, cell.weights);
        match self.all.get_mut(*latest as usize) {
            Some(known) if place(known) == place(&cell) => add_to(&mut known.weights, cell.weights),
            _ if cell.weights == [0, 0] => {}
            _ => {
                *latest = self.all.len() as u32;
                self.all.push(cell);
                if self.all.len() >= MOST_CELLS {
                    self.settle(MOST_CELLS / 2, &|_, _| true);
                }
            }
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = u32> {
        self.all.iter().map(|cell| cell.thread)
    }

    /// A node's weight in all, which thinning does not affect.
    pub fn sum(&self, node: u32) -> u64 {
        self.by_node.get(node as usize).map_or(0, |&([own, _], _)| own)
    }

    /// Up to `most` of them, in order, and the floor that leaves so few.
    pub fn into_list(mut self, most: usize) -> (Vec<Weighed>, u64) {
        self.settle(most, &|_, _| true);
        (self.all, self.floor)
    }

    /// The same with the numbers that `nodes` gives, which several may share.
    pub fn moved(&self, nodes: &[u32]) -> Self {
        let count = nodes.iter().max().map_or(0, |&last| last as usize + 1);
        let mut by_node = vec![([0; 2], 0); count];
        for (&(sums, _), &node) in self.by_node.iter().zip(nodes) {
            add_to(&mut by_node[node as usize].0, sums);
        }
        let all = self.all.iter().map(|cell| Weighed { node: nodes[cell.node as usize], ..*cell });
        Self { all: all.collect(), by_node, floor: self.floor }
    }

    /// Puts them in order, joins those of one place, and thins them until there are `most` and a floor `fits`.
    #[cold]
    fn settle(&mut self, most: usize, fits: &dyn Fn(&[Weighed], u64) -> bool) {
        self.all.sort_unstable_by_key(place);
        self.all.dedup_by(|cell, kept| {
            (place(cell) == place(kept)).then(|| add_to(&mut kept.weights, cell.weights)).is_some()
        });
        if self.all.len() <= most && fits(&self.all, 0) {
            return;
        }
        let whole = self.all.iter().fold(0, |sum: u64, cell| sum.saturating_add(cell.weights[0]));
        let mut floor = self.floor.max(whole / most as u64 / 64).clamp(1, 1 << 62);
        while floor < 1 << 62
            && (thinned(&self.all, floor).count() > most || !fits(&self.all, floor))
        {
            floor += floor.div_ceil(2);
        }
        (self.all, self.floor) = (thinned(&self.all, floor).take(most).collect(), floor);
    }

    /// For these `paths`. `name` is a function's, and `track` gives a thread's row.
    pub fn finish<'n>(
        self,
        paths: &Paths,
        room: Room,
        name: &dyn Fn(u32) -> &'n str,
        track: &dyn Fn(u32) -> u32,
    ) -> Stacks {
        let (places, nodes) = paths.preorder(name);
        let mut cells = self.moved(&places);
        drop(self);
        cells.all.iter_mut().for_each(|cell| cell.thread = track(cell.thread));
        let reached = |leaves: &mut dyn Iterator<Item = Weighed>| {
            let mut marks = vec![false; nodes.len()];
            marks[ROOT as usize] = true;
            for Weighed { mut node, .. } in leaves {
                while !std::mem::replace(&mut marks[node as usize], true) {
                    node = nodes[node as usize].0;
                }
            }
            marks
        };
        cells.settle(room.cells, &|all, floor| {
            reached(&mut thinned(all, floor)).into_iter().filter(|&is_kept| is_kept).count()
                <= room.nodes
        });
        let (marks, mut kept) = (reached(&mut cells.all.iter().copied()), vec![(0, 0)]);
        let mut numbers = vec![ROOT; nodes.len()];
        for (node, &(parent, function)) in
            nodes.iter().enumerate().skip(1).filter(|&(node, _)| marks[node])
        {
            numbers[node] = kept.len() as u32;
            kept.push((kept[numbers[parent as usize] as usize].0 + 1, function));
        }
        cells.all.iter_mut().for_each(|cell| cell.node = numbers[cell.node as usize]);
        let unthinned = if cells.floor > 0 {
            by_function(&nodes, cells.by_node.iter().map(|&(sums, _)| sums))
        } else {
            Vec::new()
        };
        Stacks { nodes: kept, cells: cells.all, floor: cells.floor, unthinned }
    }
}

/// Each function's own weight, its total and its second weight. `nodes` are parents and functions, in preorder.
fn by_function(
    nodes: &[(u32, u32)],
    weights: impl Iterator<Item = [u64; 2]>,
) -> Vec<(u32, [u64; 3])> {
    let weights = Vec::from_iter(weights);
    let mut totals = Vec::from_iter(weights.iter().map(|[own, _]| *own));
    for (node, &(parent, _)) in nodes.iter().enumerate().skip(1).rev() {
        totals[parent as usize] = totals[parent as usize].saturating_add(totals[node]);
    }
    // With each function's sums is how many of its nodes are open, so that a recursion counts once.
    let (mut sums, mut open) = (HashMap::<u32, ([u64; 3], u32)>::default(), vec![ROOT]);
    for (node, &(parent, function)) in nodes.iter().enumerate().skip(1) {
        while let Some(left) = open.pop_if(|last| *last != parent) {
            sums.entry(nodes[left as usize].1).or_default().1 -= 1;
        }
        let (figures, depth) = sums.entry(function).or_default();
        let more = [weights[node][0], if *depth == 0 { totals[node] } else { 0 }, weights[node][1]];
        figures.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(more));
        *depth += 1;
        open.push(node as u32);
    }
    let mut all =
        Vec::from_iter(sums.into_iter().map(|(function, (figures, _))| (function, figures)));
    all.order();
    all
}

/// Each function's own weight, total and second weight, in all.
pub fn whole_figures(stacks: &Stacks) -> BTreeMap<u32, [u64; 3]> {
    if stacks.floor > 0 {
        return stacks.unthinned.iter().copied().collect();
    }
    let mut weights = vec![[0; 2]; stacks.nodes.len()];
    stacks.cells.iter().for_each(|cell| add_to(&mut weights[cell.node as usize], cell.weights));
    let nodes = Vec::from_iter(
        stacks.parents().into_iter().zip(stacks.nodes.iter().map(|&(_, function)| function)),
    );
    by_function(&nodes, weights.into_iter()).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_stacks_whole_and_figures_near() {
        let (mut paths, mut cells, mut random) = (Paths::default(), Cells::default(), 1u64);
        let mut below = |limit: u64| {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            ((random >> 33) % limit) as u32
        };
        // Function 99 is in the middle of three stacks in ten, all of which are rare.
        let mut truth = 0;
        for _ in 0..50_000 {
            let (middle, weight) = (if below(10) < 3 { 99 } else { 98 }, u64::from(1 + below(100)));
            let node = [below(30), below(30), middle, below(30)]
                .into_iter()
                .fold(ROOT, |node, function| paths.child(node, function));
            truth += if middle == 99 { weight } else { 0 };
            cells.add(Weighed { thread: 0, step: below(20), node, weights: [weight, 0] });
        }
        let stacks = cells.finish(&paths, Room { nodes: 8000, cells: 10_000 }, &|_| "", &|_| 0);
        assert!(
            stacks.floor > 100
                && stacks.nodes.len() <= 8000
                && whole_figures(&stacks)[&99] == [0, truth, 0]
        );
        let estimate = whole_figures(&Stacks { floor: 0, ..stacks })[&99][1] as f64;
        assert!((estimate / truth as f64 - 1.0).abs() < 0.05, "{estimate} for {truth}");
    }
}
