//! A graph in Graphviz's language.

use std::io::{self, Write};

use coreglass_model::graph::Graph;
use coreglass_model::text::printable;
use coreglass_model::units::grouped;

/// Writes the graph.
pub fn write(graph: &Graph, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "digraph calls {{")?;
    for (group, name) in graph.groups.iter().enumerate() {
        writeln!(out, "  subgraph cluster_{group} {{\n    label=\"{}\";", escaped(name))?;
        for (id, node) in graph.nodes.iter().enumerate().filter(|(_, node)| node.group == group) {
            let label = Vec::from_iter(node.lines.iter().map(|line| escaped(line))).join("\\n");
            let shape = if node.is_boxed { "box" } else { "ellipse" };
            writeln!(out, "    n{id} [shape={shape}, label=\"{label}\"];")?;
        }
        writeln!(out, "  }}")?;
    }
    for edge in &graph.edges {
        let style = if edge.is_sequel { "dashed" } else { "solid" };
        writeln!(
            out,
            "  n{} -> n{} [style={style}, label=\"{}\"];",
            edge.from,
            edge.to,
            grouped(edge.count)
        )?;
    }
    writeln!(out, "}}")
}

/// Graphviz reads backslashes and HTML's entities in a label.
fn escaped(text: &str) -> String {
    printable(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
