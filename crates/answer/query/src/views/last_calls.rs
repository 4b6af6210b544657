//! What threads did last.

use anyhow::Result;
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "last-calls",
    about: "From a trace: where threads stopped or crashed, and the calls before that",
    needs_function: false,
    keys: &[Key::new("", answer)],
};

fn answer(study: &mut Study) -> Result<Report> {
    let tables = study.trace()?.last_calls()?;
    study.report(tables, Footing::STACKS)
}
