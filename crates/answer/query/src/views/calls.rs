//! How long calls took.

use anyhow::Result;
use coreglass_analysis::CALL_COLUMNS;
use coreglass_analysis::Sum;
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "calls",
    about: "From a trace: each function's calls, and percentiles of their length",
    needs_function: false,
    keys: &[Key::new("", answer)
        .summing(Sum::Calls)
        .on_page("Call latency")
        .exported("calls", &CALL_COLUMNS)],
};

fn answer(study: &mut Study) -> Result<Report> {
    let table = study.trace()?.calls()?;
    study.report(vec![table], Footing::STACKS)
}
