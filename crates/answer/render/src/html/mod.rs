//! One page that needs no other file. Its words are markup, and its script draws the rest from [`data`].

mod data;
mod graph;

use std::io::{self, Write};

use coreglass_model::page::{Change, Changes, Finding, Page, Part, Section};
use coreglass_model::stacks::FunctionId;
use coreglass_model::table::Table;
use coreglass_model::text::printable;
use data::Data;
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// The script's modules, each after those that it imports. Without their imports they are one module, which needs no build.
const MODULES: &[&str] = &[
    include_str!("script/data.js"),
    include_str!("script/elements.js"),
    include_str!("script/units.js"),
    include_str!("script/state.js"),
    include_str!("script/names.js"),
    include_str!("script/tally.js"),
    include_str!("script/table.js"),
    include_str!("script/figures.js"),
    include_str!("script/timeline.js"),
    include_str!("script/flame.js"),
    include_str!("script/tree.js"),
    include_str!("script/functions.js"),
    include_str!("script/listing.js"),
    include_str!("script/details.js"),
    include_str!("script/explorer.js"),
    include_str!("script/chart.js"),
    include_str!("script/main.js"),
];
/// Nothing may be loaded or sent, whatever the page holds.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
/// A C++ name can be many kilobytes.
const LONGEST_TEXT: usize = 400;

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
pub fn write(
    Page { heading, scope, span_ns, sections }: &Page,
    out: &mut dyn Write,
) -> io::Result<()> {
    let explorer = sections.iter().enumerate().find_map(|(index, section)| {
        section.parts.iter().find_map(|part| {
            if let Part::Explorer(explorer) = part { Some((index, &**explorer)) } else { None }
        })
    });
    let mut data = Data::new(span_ns, explorer.map(|(_, explorer)| explorer));
    let scope = scope.as_ref().map(|words| {
        format!("This page, with its findings, is only of what ran {}.", printable(words))
    });
    let script = MODULES
        .iter()
        .flat_map(|module| module.split_inclusive('\n'))
        .filter(|line| !line.starts_with("import "));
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
            body aria-busy="true" {
                header {
                    h1 { (inert(&heading.target)) }
                    p { (printable(&heading.facts)) }
                    p.method { (printable(&heading.method)) }
                    @if let Some(scope) = scope { p.scope { (scope) } }
                    @for failure in &heading.failures { p.failure { (printable(failure)) } }
                    noscript { p.failure { "The tables and graphs of this page need JavaScript." } }
                }
                nav aria-label="Sections" {
                    @for section in sections { (link_to(&section.title, &section.title)) }
                    button #theme type="button" { "Light or dark" }
                }
                main {
                    @for (index, own) in sections.iter().enumerate() {
                        (section(own, explorer.is_some_and(|(at, _)| index > at), &mut data))
                        @if index == 0 { (notes(&crate::caveat::all_words(&heading.caveats))) }
                    }
                }
                footer { "Made by coreglass " (env!("CARGO_PKG_VERSION")) " (MIT or Apache-2.0). Graphs are laid out by layout-rs (MIT)." }
                script #data type="text/plain" { "\n" (data.packed()?) "\n" }
                script type="module" { (PreEscaped(String::from_iter(script))) }
            }
        }
    };
    out.write_all(page.0.as_bytes())
}

fn link_to(section: &str, text: &str) -> Markup {
    html! { a href={ "#at=" (inert(section).replace(' ', "+")) } data-at=(inert(section)) { (inert(text)) } }
}

/// Text, which chooses a function if the explorer has that.
fn function_link(text: &str, function: Option<FunctionId>, data: &Data) -> Markup {
    match function.filter(|id| data.has_function(id.0)) {
        Some(FunctionId(id)) => {
            html! { a href="#at=Explore" data-function=(id) { code { (inert(text)) } } }
        }
        None => html! { code { (inert(text)) } },
    }
}

fn notes(warnings: &[String]) -> Markup {
    html! {
        @if !warnings.is_empty() {
            ul.notes aria-label="What is missing or doubtful" { @for warning in warnings { li { (printable(warning)) } } }
        }
    }
}

fn section(Section { title, parts }: &Section, is_below_explorer: bool, data: &mut Data) -> Markup {
    html! {
        section data-title=(inert(title)) {
            h2 tabindex="-1" { (inert(title)) }
            @if is_below_explorer {
                p.unnarrowed { "This is of the whole page. To have it for the selection, give report " code {} "." }
            }
            div.parts {
                @for part in parts {
                    @match part {
                        Part::Note(text) => p.method { (printable(text)) },
                        Part::Table(own) => (table(own, title, data)),
                        Part::Finding(own) => (finding(own, data)),
                        Part::Changes(own) => (changes(own, data)),
                        Part::Explorer(_) => div #explorer {},
                        Part::Chart(chart) => figure.chart data-chart=(data.add_chart(chart)) {},
                        Part::Graph(own) => (graph::draw(own)),
                    }
                }
            }
        }
    }
}

/// `section` is the heading that it stands under.
fn table(table: &Table, section: &str, data: &mut Data) -> Markup {
    let (index, left_out) = data.add_table(table);
    let words = [&table.unit, &table.method].into_iter().filter(|text| !text.is_empty());
    html! {
        div.figures data-table=(index) {
            @if table.title != section { h3 { (inert(&table.title)) } }
            p.method { (printable(&Vec::from_iter(words.cloned()).join("; "))) }
            @if let Some(words) = left_out { p.method { (words) } }
        }
    }
}

fn finding(Finding { claim, source, function, action, section }: &Finding, data: &Data) -> Markup {
    html! {
        article.finding {
            p.claim { (printable(claim)) }
            @if let Some(source) = source { p { (function_link(source, *function, data)) } }
            p.next { (printable(action)) " " @if let Some(section) = section { (link_to(section, &format!("See {section}"))) } }
        }
    }
}

fn changes(Changes { are_worse, rows }: &Changes, data: &Data) -> Markup {
    html! {
        div.changes.worse[*are_worse] {
            h3 { @if *are_worse { "Worse" } @else { "Better" } }
            @if rows.is_empty() { p.method { "Nothing, beyond noise." } }
            @for Change { name, function, section, amount, size } in rows {
                p style={ "--bar:" (format!("{:.1}%", 100.0 * size)) } {
                    span {
                        (function_link(name, *function, data))
                        // A thread or an object may have a function's name.
                        @if function.is_none() { " " small { (link_to(section, section)) } }
                    }
                    span { (printable(amount)) }
                }
            }
        }
    }
}
