//! `coreglass diff`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use coreglass_analysis::diff::{Gate, Gated, Options, compare, page};
use coreglass_model::units::parse_percent;
use coreglass_query::views::Matching;
use coreglass_query::{Input, Uses};

use crate::filters::Filters;
use crate::output::Output;
use crate::views::Views;
use crate::wrong_call;

const EXAMPLES: &str = "\
Examples:
  coreglass diff coreglass.rec.old coreglass.rec
  coreglass diff old.rec new.rec --view functions --by line
  coreglass diff old.rec new.rec --fail-above 2%
  coreglass diff old-*.rec --versus new-*.rec --fail-above 2%
  coreglass diff old.rec new.rec --fail-above 0.5% --function parse --function render
  coreglass diff old.rec new.rec --fail-above 10% --gate vector --function saxpy

A gate needs exact counts, from trace, trace --counts or guest. It exits 3 if it fails.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The baseline and what is compared with it, in any format that report reads; with --versus, all are runs of the baseline
    #[arg(required = true, value_names = ["BEFORE", "AFTER"], num_args = 1..)]
    files: Vec<PathBuf>,
    /// The runs that are compared with those, so that a change is told from their spread
    #[arg(long, value_name = "AFTER", num_args = 1..)]
    versus: Vec<PathBuf>,
    #[command(flatten)]
    views: Views,
    #[command(flatten)]
    output: Output,
    /// Fail if instructions rise by more than this, or a vector share falls by more points
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// What --fail-above holds for; repeat it or use commas for several
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "instructions",
        requires = "fail_above"
    )]
    gate: Vec<GateName>,
    /// How far times may differ between two runs of one program, beyond the noise of sampling
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = parse_percent)]
    drift: f64,
    /// As --elf, but for BEFORE alone
    #[arg(long, value_name = "FILE")]
    before_elf: Vec<PathBuf>,
    /// As --elf, but for AFTER alone
    #[arg(long, value_name = "FILE")]
    after_elf: Vec<PathBuf>,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Clone, Copy, ValueEnum)]
enum GateName {
    /// All instructions, or those of each --function with what it calls
    Instructions,
    /// The own instructions of every function that has 1% or more
    Functions,
    /// The share of vector instructions, in all or in each --function itself
    Vector,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { files, versus, filters, output, .. } = arguments;
    let (before, after) = match (files.len(), versus.len()) {
        (2, 0) => files.split_at(1),
        (_, 0) => {
            return Err(wrong_call(
                "name two recordings, or more with --versus between the two sides",
            ));
        }
        _ => (&files[..], &versus[..]),
    };
    let (question, mut options) = (arguments.views.chosen(filters)?, filters.options()?);
    if question.key.matching == Matching::Never {
        return Err(wrong_call("diff cannot compare that view"));
    }
    let is_page = output.is_page()?;
    if before.iter().chain(after).filter(|&path| path == Path::new("-")).count() > 1 {
        return Err(wrong_call("only one of them can be standard input"));
    } else if let Some(gate) = options.guest.any_gate() {
        return Err(wrong_call(&format!("diff does not check {gate}; give that to report")));
    }
    let gated = arguments.gate.iter().map(|name| match name {
        GateName::Instructions => Gated::Instructions,
        GateName::Functions => Gated::Functions,
        GateName::Vector => Gated::Vector,
    });
    let gate =
        arguments.fail_above.map(|most| Gate::new(most, gated.collect(), &mut options.filter));
    let gate = gate.transpose().map_err(|refusal| wrong_call(&refusal.to_string()))?;
    let open = |paths: &[PathBuf], own: &[PathBuf]| {
        paths
            .iter()
            .map(|path| Input::open(path, &[own, &filters.elf].concat()))
            .collect::<Result<Vec<_>>>()
    };
    let inputs = [open(before, &arguments.before_elf)?, open(after, &arguments.after_elf)?];
    let uses = Uses { is_gated: gate.is_some(), is_drawn: is_page && question.is_summary() };
    let side = |mut input: Input| input.side(options.clone(), question, uses);
    let sides = inputs.into_iter().flatten().map(side).collect::<Result<Vec<_>>>()?;
    let (is_summary, is_by_line) =
        (question.is_summary(), question.key.matching == Matching::Lines);
    let runs = sides.split_at(before.len()).into();
    let report = compare(runs, &Options { is_summary, is_by_line, drift: arguments.drift, gate })
        .with_context(|| {
        format!("cannot compare {} with {}", before[0].display(), after[0].display())
    })?;
    if is_page {
        return output.write_page(&page(report, runs, arguments.drift));
    }
    output.write(report, is_summary)
}
