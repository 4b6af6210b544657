//! A function's source and assembly, with what each line and instruction costs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use coreglass_analysis::hot_code::{OwnInstruction, Reach, own_instructions};
use coreglass_analysis::page::annotated::Sources;
use coreglass_model::order::Order;
use coreglass_model::stacks::{Line, Weight};
use coreglass_model::table::{Cell, Column, Exactness, POSITION, Report, Row, Table};

use super::descriptor::{Key, Matching, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "annotate",
    about: "The source and assembly of the --function, with what each line costs",
    needs_function: true,
    keys: &[Key::new("", answer).matched(Matching::Never)],
};

/// How many lines of source are listed on either side of one that has code.
const AROUND: u32 = 3;

/// A line of source, or an instruction.
struct Entry<'a> {
    text: Option<String>,
    function: &'a str,
    line: Line<'a>,
    address: Option<u64>,
    share: f64,
    runs: Option<u64>,
}

fn answer(study: &mut Study) -> Result<Report> {
    let code = own_instructions(study.selection, &study.hot_code(Reach::Named)?);
    let weight = study.selection.weight();
    let is_exact = weight == Weight::Instructions;
    let (source, mut causes) = source_entries(&code, &mut study.sources);
    if source.is_empty() && !code.is_empty() {
        causes.insert("there are no lines; build with -g".into());
    }
    let instruction = |OwnInstruction { text, function, line, address, share, runs, .. }| Entry {
        text,
        function,
        line,
        address: Some(address),
        share,
        runs,
    };
    let assembly =
        Vec::from_iter(code.into_iter().filter(|own| own.text.is_some()).map(instruction));
    let blame = match is_exact {
        true => "instructions that never ran are not listed",
        false => {
            "unless the hardware names the instruction, a sample is blamed on the one before it"
        }
    };
    let inlining = "a line's share includes what is inlined there, but no callee".to_owned();
    let unit = format!("share of the function's own {}", weight.name());
    let table = |title: &str, kind, method, entries: Vec<Entry>| Table {
        view: VIEW.name,
        title: title.into(),
        method,
        unit: unit.clone(),
        columns: columns(kind, is_exact, &entries),
        rows: rows(kind, entries),
        sampling: None,
    };
    let notes = Vec::from_iter([inlining].into_iter().chain(causes)).join("; ");
    let tables = vec![
        table("Source", "source", notes, source),
        table("Assembly", "instruction", blame.into(), assembly),
    ];
    study.report(tables, Footing::STACKS)
}

/// The lines in order, and why any has no text.
fn source_entries<'a>(
    code: &[OwnInstruction<'a>],
    sources: &mut dyn Sources,
) -> (Vec<Entry<'a>>, BTreeSet<String>) {
    let (mut entries, mut causes) = (BTreeMap::new(), BTreeSet::new());
    for own in code.iter().filter(|own| !own.own_line.file.is_empty() && own.own_line.number > 0) {
        let Line { file, number } = own.own_line;
        let texts = sources.lines(file).map_err(|cause| causes.insert(cause.to_owned()));
        for near in number.saturating_sub(AROUND).max(1)..=number.saturating_add(AROUND) {
            let (line, text) = (
                Line { file, number: near },
                texts.ok().and_then(|all| all.get(near as usize - 1)),
            );
            if text.is_none() && near != number {
                continue;
            }
            let entry = entries.entry(line).or_insert_with(|| Entry {
                text: text.cloned(),
                function: own.function,
                line,
                address: None,
                share: 0.0,
                runs: own.runs.map(|_| 0),
            });
            if near == number {
                (entry.function, entry.share) = (own.function, entry.share + own.share);
                entry.runs = entry.runs.zip(own.runs).map(|(sum, runs)| sum.saturating_add(runs));
            }
        }
    }
    (entries.into_values().collect(), causes)
}

fn columns(kind: &'static str, is_exact: bool, entries: &[Entry]) -> Vec<Column> {
    let exactness = if is_exact { Exactness::Exact } else { Exactness::Sampled };
    let has_several = entries.iter().any(|entry| entry.function != entries[0].function);
    vec![
        Column::text("kind"),
        Column::text("address").shown_if(kind == "instruction", "address"),
        Column::text("place").shown("line"),
        Column::text("name").shown(kind),
        Column::text("function").shown_if(has_several, "function"),
        Column::text("file"),
        Column::id("line"),
        Column::share("share", exactness).shown("share"),
        Column::count("instructions", Exactness::Exact).shown_if(is_exact, "instructions"),
        POSITION,
    ]
}

/// The costliest first, and then those that are nearest to any cost, which make the best context.
fn rows(kind: &str, entries: Vec<Entry>) -> Vec<Row> {
    let costly = Vec::from_iter((0..entries.len()).filter(|&index| entries[index].share > 0.0));
    let distance = |index: usize| {
        let next = costly.partition_point(|&other| other < index);
        let nearest = costly[next.saturating_sub(1)..].iter().take(2);
        nearest.map(|other| other.abs_diff(index)).min()
    };
    let mut entries = Vec::from_iter(entries.into_iter().enumerate());
    entries.order_by(|(a, first), (b, second)| {
        second.share.total_cmp(&first.share).then_with(|| distance(*a).cmp(&distance(*b)))
    });
    let row = |(position, entry): (usize, Entry)| {
        let line = Some(entry.line).filter(|line| !line.file.is_empty());
        Row::from(vec![
            kind.into(),
            entry.address.map(|address| Cell::Text(format!("{address:#x}"))).into(),
            line.map(|line| Cell::Text(line.to_string())).into(),
            entry.text.map(Cell::Text).into(),
            entry.function.into(),
            line.map(|line| line.file).into(),
            line.map(|line| Cell::Id(line.number)).into(),
            Cell::share(entry.share, 1.0),
            entry.runs.map(Cell::Count).into(),
            Cell::Id(position as u32),
        ])
    };
    entries.into_iter().map(row).collect()
}
