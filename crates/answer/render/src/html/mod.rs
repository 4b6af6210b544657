//! One page that needs no other file. Charts are drawn here, so that opening it costs little.

mod chart;
mod graph;
mod table;

use std::io::{self, Write};

use coreglass_model::page::{Code, Flame, Page, Part, Section};
use coreglass_model::table::FINDING;
use coreglass_model::text::printable;
use coreglass_model::units::percent;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::json;

/// Nothing may be loaded or sent, whatever the page holds.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
/// A C++ name can be many kilobytes.
const LONGEST_TEXT: usize = 400;
/// In bytes; when the flame graph has more names than fit, each is shortened further.
const ROOM_FOR_NAMES: usize = 3 << 20;

/// Text from the target, with its middle left out past `most` characters.
fn shortened(text: &str, most: usize) -> String {
    let (text, half) = (printable(text), most / 2);
    match text.chars().count() {
        length if length <= most => text.into(),
        length => {
            text.chars().take(half).chain(['…']).chain(text.chars().skip(length - half)).collect()
        }
    }
}

fn inert(text: &str) -> String {
    shortened(text, LONGEST_TEXT)
}

/// Writes the page.
pub fn write(Page { heading, sections }: &Page, out: &mut dyn Write) -> io::Result<()> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (inert(&heading.target)) " · coreglass" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { (inert(&heading.target)) }
                    p { (printable(&heading.facts)) }
                    p.method { (printable(&heading.method)) }
                    @for failure in &heading.failures { p.failure { (printable(failure)) } }
                }
                nav aria-label="Sections" {
                    @for (index, it) in sections.iter().enumerate() { a href={ "#s" (index) } { (inert(&it.title)) } }
                    button #theme type="button" { "Light or dark" }
                }
                main {
                    @for (index, it) in sections.iter().enumerate() {
                        (section(index, it)?)
                        @if index == 0 { (notes(&crate::caveat::all_words(&heading.caveats))) }
                    }
                }
                footer {
                    "Made by coreglass " (env!("CARGO_PKG_VERSION")) " (MIT or Apache-2.0). Charts are drawn by Plotters (MIT), and graphs laid out by layout-rs (MIT)."
                }
                script { (PreEscaped(include_str!("page.js"))) }
                script { (PreEscaped(include_str!("flame.js"))) }
            }
        }
    };
    out.write_all(page.0.as_bytes())
}

fn notes(warnings: &[String]) -> Markup {
    html! {
        @if !warnings.is_empty() {
            ul.notes aria-label="What is missing or doubtful" { @for warning in warnings { li { (printable(warning)) } } }
        }
    }
}

fn section(index: usize, Section { title, parts }: &Section) -> io::Result<Markup> {
    let first_code = parts.iter().position(|part| matches!(part, Part::Code(_)));
    Ok(html! {
        section id={ "s" (index) } {
            h2 { (inert(title)) }
            div.parts {
                @for (at, part) in parts.iter().enumerate() {
                    @match part {
                        Part::Note(text) => p.method { (printable(text)) },
                        Part::Table(it) if it.view == FINDING => (table::findings(it)),
                        Part::Table(it) => (table::sortable(it, title)),
                        Part::Flame(it) => (flame(it)),
                        Part::Code(it) => (code(it, Some(at) == first_code)),
                        Part::Chart(it) => (chart::draw(it)?),
                        Part::Graph(it) => (graph::draw(it)),
                    }
                }
            }
        }
    })
}

fn code(Code { name, share, source, assembly }: &Code, is_open: bool) -> Markup {
    html! {
        details.code open[is_open] {
            summary { span.share { (percent(*share)) } " " code { (inert(name)) } }
            div.panes { (table::listing(source, "Source")) (table::listing(assembly, "Assembly")) }
        }
    }
}

fn flame(Flame { method, names, nodes, counts }: &Flame) -> Markup {
    let mut most = LONGEST_TEXT;
    while most > 16 && names.iter().map(|name| name.len().min(most)).sum::<usize>() > ROOM_FOR_NAMES
    {
        most = most * 3 / 4;
    }
    let names = Vec::from_iter(names.iter().map(|name| shortened(name, most)));
    let data = json!({ "names": names, "nodes": nodes, "counts": counts.as_deref().map(inert) });
    html! {
        div.flame {
            p.method { (printable(method)) ". Arrows move, Enter or a click zooms, Escape zooms out, and / searches." }
            div.controls {
                input type="search" placeholder="Search functions" aria-label="Search functions";
                button type="button" { "Zoom out" }
                output.matched aria-live="polite" {}
            }
            p.pointed {}
            div.boxes role="group" aria-label="Flame graph" {}
            // In a script's text, only this character can start anything.
            script type="application/json" { (PreEscaped(data.to_string().replace('<', "\\u003c"))) }
            noscript { "The flame graph needs JavaScript." }
        }
    }
}
