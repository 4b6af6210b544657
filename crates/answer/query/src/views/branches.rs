//! Which ways branches went.

use anyhow::{Context, Result};
use coreglass_model::table::Report;

use super::descriptor::{Key, Matching, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "branches",
    about: "From a trace: each branch's runs, bias and simulated mispredictions, and each loop's trips",
    needs_function: false,
    keys: &[Key::new("", answer).matched(Matching::Lines)],
};

fn answer(study: &mut Study) -> Result<Report> {
    study.refuse_guest()?;
    let traced = study.traced.as_mut();
    let traced = traced.context(
        "it has samples, which do not show which ways branches went; use coreglass trace",
    )?;
    let table = traced.branches()?;
    study.report(vec![table], Footing { counts_selected: true, ..Footing::STACKS })
}
