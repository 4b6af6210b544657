//! Who calls whom, for drawing.

/// Nodes in groups, and counted edges between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Graph {
    /// Each group's name.
    pub groups: Vec<String>,
    /// The nodes.
    pub nodes: Vec<Node>,
    /// The edges.
    pub edges: Vec<Edge>,
}

/// One thing that is called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// Its place among the groups.
    pub group: usize,
    /// Its lines of text, which may come from the target.
    pub lines: Vec<String>,
    /// It is drawn as a box, and not round.
    pub is_boxed: bool,
}

/// How often one node led to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    /// A place among the nodes.
    pub from: usize,
    /// Another, or the same.
    pub to: usize,
    /// The second came after the first, and not inside it.
    pub is_sequel: bool,
    /// How often.
    pub count: u64,
}
