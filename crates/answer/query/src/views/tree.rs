//! The call tree, from the outermost callers down or from the innermost functions up.

use anyhow::Result;
use coreglass_analysis::Sum;
use coreglass_model::order::Order;
use coreglass_model::stacks::{Frame, FunctionId, Stack, Weight};
use coreglass_model::table::{Cell, Column, Exactness, Report, Row, TREE, Table};
use foldhash::HashMap;

use super::descriptor::{Key, Matching, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: TREE,
    about: "The call tree, by callees (top-down) or callers (bottom-up); --function gives its root",
    needs_function: false,
    keys: &[
        Key::new("callees", |study| answer(study, Direction::Down))
            .summing(Sum::Stacks)
            .matched(Matching::Never),
        Key::new("callers", |study| answer(study, Direction::Up))
            .summing(Sum::Stacks)
            .matched(Matching::Never),
    ],
};

/// Bottom-up, a deep recursion has as many rows as the square of its depth.
const MOST_ROWS: usize = 500_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Down,
    Up,
}

#[derive(Default)]
struct Node<'a> {
    frame: Frame<'a>,
    children: Vec<usize>,
    total: u64,
    own: u64,
    calls: u64,
}

struct Tree<'a> {
    /// The first stands for the whole, and has no row.
    nodes: Vec<Node<'a>>,
    by_parent: HashMap<(usize, FunctionId, &'a str), usize>,
    is_cut: bool,
}

impl<'a> Tree<'a> {
    /// Adds `weight` along a path from the root. Gives the path's nodes, as far as there is room.
    fn add(&mut self, path: impl Iterator<Item = Frame<'a>>, weight: u64) -> Vec<usize> {
        let mut nodes = vec![0];
        for frame in path {
            let (parent, next) = (nodes[nodes.len() - 1], self.nodes.len());
            let key = (parent, frame.function, frame.name);
            if next > MOST_ROWS && parent != 0 && !self.by_parent.contains_key(&key) {
                self.is_cut = true;
                break;
            }
            nodes.push(*self.by_parent.entry(key).or_insert_with(|| {
                self.nodes.push(Node { frame, ..Node::default() });
                self.nodes[parent].children.push(next);
                next
            }));
        }
        for &node in &nodes {
            self.nodes[node].total = self.nodes[node].total.saturating_add(weight);
        }
        nodes.split_off(1)
    }

    /// Depth first, and of siblings the largest first.
    fn rows(&self, has_calls: bool) -> Vec<Row> {
        let children = |parent: usize, depth: u64| {
            let mut children = self.nodes[parent].children.clone();
            children.order_by_key(|&child| {
                (self.nodes[child].total, std::cmp::Reverse(self.nodes[child].frame.name))
            });
            children.into_iter().map(move |child| (child, depth))
        };
        let (whole, mut rows) = (self.nodes[0].total as f64, Vec::new());
        let mut pending = Vec::from_iter(children(0, 0));
        while let Some((index, depth)) = pending.pop() {
            let Node { frame, total, own, calls, .. } = self.nodes[index];
            rows.push(Row::from(vec![
                frame.name.into(),
                frame.module.into(),
                Cell::Count(depth),
                Cell::share(total as f64, whole),
                Cell::share(own as f64, whole),
                // Inlined code is never called, and nor is what ran before the trace began.
                (has_calls && calls > 0).then_some(Cell::Count(calls)).into(),
            ]));
            pending.extend(children(index, depth + 1));
        }
        rows
    }
}

fn answer(study: &mut Study, direction: Direction) -> Result<Report> {
    let selection = study.selection;
    let mut tree =
        Tree { nodes: vec![Node::default()], by_parent: HashMap::default(), is_cut: false };
    study.paths("a call tree", &mut |Stack { frames, weight, .. }, calls| {
        // The outermost call is the root, so that recursion does not hide who started it.
        let chosen = frames.iter().rposition(|frame| selection.is_named_by_filter(frame));
        let nodes = match direction {
            Direction::Down => {
                let from_root = &frames[..chosen.map_or(frames.len(), |index| index + 1)];
                tree.add(from_root.iter().rev().copied(), weight)
            }
            Direction::Up => tree.add(frames[chosen.unwrap_or(0)..].iter().copied(), weight),
        };
        // Those of the innermost function: bottom-up, its callers share out its calls.
        let (own, called) = match direction {
            Direction::Down => (nodes.last(), &nodes[nodes.len().saturating_sub(1)..]),
            Direction::Up if chosen.unwrap_or(0) == 0 => (nodes.first(), &nodes[..]),
            Direction::Up => (None, &[][..]),
        };
        own.into_iter()
            .for_each(|&node| tree.nodes[node].own = tree.nodes[node].own.saturating_add(weight));
        called.iter().for_each(|&node| tree.nodes[node].calls += calls);
        Ok(())
    })?;
    let weight = selection.weight();
    let is_exact = weight == Weight::Instructions;
    let exactness = if is_exact { Exactness::Exact } else { Exactness::Sampled };
    let (title, method) = match direction {
        Direction::Down => ("Call tree", "under each function are those that it called"),
        Direction::Up => {
            ("Callers' tree", "under each function are its callers, which share out its total")
        }
    };
    let cut =
        if tree.is_cut { "; past 500,000 rows, the rest counts in the rows above it" } else { "" };
    let table = Table {
        view: TREE,
        title: title.into(),
        method: format!("{method}{cut}"),
        unit: format!("share of {}", weight.name()),
        columns: vec![
            Column::text("name").shown("function"),
            Column::text("module").shown("module"),
            Column::count("depth", Exactness::Exact).shown("depth"),
            Column::share("total_share", exactness).shown("total"),
            Column::share("self_share", exactness).shown("self"),
            Column::count("calls", Exactness::Exact).shown_if(is_exact, "calls"),
        ],
        rows: tree.rows(is_exact),
        sampling: None,
    };
    study.report(vec![table], Footing::STACKS)
}
