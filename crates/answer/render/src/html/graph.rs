//! A graph as SVG. layout-rs places it, and what it asks to have drawn is escaped here.

use coreglass_model::graph::{Edge, Graph};
use coreglass_model::order::Order;
use coreglass_model::units::grouped;
use layout::core::base::Orientation;
use layout::core::format::{ClipHandle, RenderBackend};
use layout::core::geometry::Point;
use layout::core::style::{LineStyleKind, StyleAttr};
use layout::std_shapes::shapes::{Arrow, Element, ShapeKind};
use layout::topo::layout::VisualGraph;
use maud::{Markup, html};

use super::shortened;

/// More than these cannot be read, and take long to place.
const MOST_EDGES: usize = 60;
const MOST_NODES: usize = 40;
const LONGEST_NAME: usize = 40;
const LINE_HEIGHT: f64 = 16.0;
const CHARACTER_WIDTH: f64 = 7.5;

#[derive(Default)]
struct Drawing {
    shapes: Vec<Markup>,
    reach: (f64, f64),
}

impl Drawing {
    fn reach(&mut self, x: f64, y: f64) {
        self.reach = (self.reach.0.max(x), self.reach.1.max(y));
    }

    fn outline(&mut self, corner: Point, size: Point, radius: f64) {
        self.reach(corner.x + size.x, corner.y + size.y);
        self.shapes.push(
            html! { rect x=(corner.x) y=(corner.y) width=(size.x) height=(size.y) rx=(radius) {} },
        );
    }
}

impl RenderBackend for Drawing {
    fn draw_rect(
        &mut self,
        corner: Point,
        size: Point,
        look: &StyleAttr,
        _: Option<String>,
        _: Option<ClipHandle>,
    ) {
        self.outline(corner, size, look.rounded as f64);
    }

    fn draw_line(&mut self, from: Point, to: Point, _: &StyleAttr, _: Option<String>) {
        self.shapes.push(html! { line x1=(from.x) y1=(from.y) x2=(to.x) y2=(to.y) {} });
    }

    fn draw_circle(&mut self, middle: Point, size: Point, _: &StyleAttr, _: Option<String>) {
        self.outline(middle.sub(size.scale(0.5)), size, size.y / 2.0);
    }

    fn draw_text(&mut self, middle: Point, text: &str, _: &StyleAttr) {
        let top = middle.y - (text.lines().count() as f64 - 1.0) * LINE_HEIGHT / 2.0;
        for (index, line) in (0..).zip(text.lines()) {
            let y = top + f64::from(index) * LINE_HEIGHT;
            self.reach(middle.x + line.len() as f64 * CHARACTER_WIDTH / 2.0, y + LINE_HEIGHT);
            self.shapes.push(html! { text x=(middle.x) y=(y) { (line) } });
        }
    }

    /// The first pair is a point and its control point, and each later one the other way round.
    fn draw_arrow(
        &mut self,
        path: &[(Point, Point)],
        dashed: bool,
        heads: (bool, bool),
        _: &StyleAttr,
        _: Option<String>,
        _: &str,
    ) {
        let mut commands = String::new();
        for (index, (one, other)) in path.iter().enumerate() {
            self.reach(one.x.max(other.x), one.y.max(other.y));
            let (before, between) = [("M", "C"), ("", ""), ("S", "")][index.min(2)];
            commands += &format!(
                "{before}{:.1} {:.1} {between}{:.1} {:.1} ",
                one.x, one.y, other.x, other.y
            );
        }
        let head = |has_it: bool| has_it.then_some("url(#head)");
        self.shapes.push(html! { path.sequel[dashed] d=(commands) marker-start=[head(heads.0)] marker-end=[head(heads.1)] {} });
    }

    fn create_clip(&mut self, _: Point, _: Point, _: usize) -> ClipHandle {
        0
    }
}

pub fn draw(graph: &Graph) -> Markup {
    let (repeats, mut edges): (Vec<&Edge>, Vec<_>) =
        graph.edges.iter().partition(|edge| edge.from == edge.to);
    edges.order_by_key(|edge| std::cmp::Reverse(edge.count));
    let (mut visual, mut handles) =
        (VisualGraph::new(Orientation::TopToBottom), vec![None; graph.nodes.len()]);
    let busiest = edges.iter().flat_map(|edge| [edge.from, edge.to]).chain(0..graph.nodes.len());
    for index in busiest {
        let node = &graph.nodes[index];
        if handles[index].is_none() && visual.num_nodes() < MOST_NODES {
            // An arrow from a node to itself comes out folded flat.
            let repeats = repeats.iter().filter(|edge| edge.from == index).map(|edge| {
                format!(
                    "{} {} itself",
                    grouped(edge.count),
                    if edge.is_sequel { "after" } else { "inside" }
                )
            });
            let lines = Vec::from_iter(
                node.lines.iter().map(|line| shortened(line, LONGEST_NAME)).chain(repeats),
            );
            let widest = lines.iter().map(|line| line.chars().count()).max().unwrap_or(0);
            let size = Point::new(
                widest as f64 * CHARACTER_WIDTH + 28.0,
                lines.len() as f64 * LINE_HEIGHT + 14.0,
            );
            let look =
                StyleAttr { rounded: if node.is_boxed { 0 } else { 22 }, ..StyleAttr::simple() };
            let shape = ShapeKind::new_box(&lines.join("\n"));
            handles[index] =
                Some(visual.add_node(Element::create(shape, look, Orientation::TopToBottom, size)));
        }
    }
    let is_cut = handles.contains(&None) || edges.len() > MOST_EDGES;
    for edge in edges.iter().take(MOST_EDGES) {
        let line_style = if edge.is_sequel { LineStyleKind::Dashed } else { LineStyleKind::Normal };
        if let Some((from, to)) = handles[edge.from].zip(handles[edge.to]) {
            visual.add_edge(Arrow { line_style, ..Arrow::simple(&grouped(edge.count)) }, from, to);
        }
    }
    let mut drawing = Drawing::default();
    visual.do_it(false, false, false, &mut drawing);
    html! {
        figure.graph {
            figcaption {
                h3 { "Which call leads to which" }
                p.method {
                    "ecalls are square and ocalls round; a solid arrow is a call inside another, and a dashed one a call after another"
                    @if is_cut { "; only the most frequent are drawn, and export --to dot has all" }
                }
            }
            div.scroll tabindex="0" role="img" aria-label="The graph of calls" {
                svg width=((drawing.reach.0 + 20.0).ceil()) height=((drawing.reach.1 + 10.0).ceil()) {
                    marker #head viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8" orient="auto-start-reverse" {
                        polygon points="0 0, 8 4, 0 8" {}
                    }
                    @for shape in drawing.shapes { (shape) }
                }
            }
        }
    }
}
