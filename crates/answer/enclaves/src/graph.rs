//! The graph of which call is made inside which, and which after which.

use coreglass_model::event::CallKind;
use coreglass_model::graph::{Edge, Graph, Node};
use coreglass_model::order::{Order, ordered_map};
use coreglass_model::units::{counted, duration};

use super::Crossed;

impl Crossed<'_, '_> {
    /// A group for each enclave, and a node for each call that is shown.
    pub fn graph(&self) -> Graph {
        let mut shown = self.shown();
        shown.order_by_key(|&(call, _)| call);
        let places = ordered_map(shown.iter().map(|&(call, _)| call).zip(0..));
        let mut graph = Graph::default();
        for calls in shown.chunk_by(|a, b| a.0.enclave == b.0.enclave) {
            let (group, enclave) = (graph.groups.len(), calls[0].0.enclave);
            graph.groups.push(format!("{enclave}: {}", self.enclave_name(enclave)));
            for &(call, stats) in calls {
                let sums = format!(
                    "{}, {}",
                    counted(stats.calls, "call"),
                    duration(stats.lengths.total_ns)
                );
                let lines = vec![self.name(call).into(), sums];
                graph.nodes.push(Node { group, lines, is_boxed: call.kind == CallKind::Ecall });
                let callers = stats
                    .callers
                    .iter()
                    .filter_map(|(from, link)| Some(((*from)?, false, link.calls)));
                let forerunners =
                    stats.forerunners.iter().map(|(&from, link)| (from, true, link.calls));
                graph.edges.extend(callers.chain(forerunners).filter_map(
                    |(from, is_sequel, count)| {
                        Some(Edge {
                            from: *places.get(&from)?,
                            to: places[&call],
                            is_sequel,
                            count,
                        })
                    },
                ));
            }
        }
        graph.edges.order();
        graph
    }
}
