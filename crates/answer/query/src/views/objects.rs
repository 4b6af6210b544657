//! How full a guest's queues and heaps got.

use anyhow::Result;
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "objects",
    about: "From a guest: how full each queue, heap and pool got",
    needs_function: false,
    keys: &[Key::new("", answer).on_page("Tasks")],
};

fn answer(study: &mut Study) -> Result<Report> {
    study.counted_report(vec![study.firmware()?.objects()?], Footing::STACKS)
}
