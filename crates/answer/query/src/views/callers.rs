//! Who called a function.

use anyhow::Result;
use coreglass_analysis::Sum;
use coreglass_analysis::tables::callers;
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "callers",
    about: "Who called the --function",
    needs_function: true,
    keys: &[Key::new("", answer).summing(Sum::Stacks)],
};

fn answer(study: &mut Study) -> Result<Report> {
    let table = match &mut study.traced {
        Some(traced) => traced.callers()?,
        None => callers::table(study.selection),
    };
    study.report(vec![table], Footing::STACKS)
}
