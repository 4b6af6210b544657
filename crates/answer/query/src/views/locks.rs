//! Who waited for a guest's mutexes, and who held them.

use anyhow::Result;
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "locks",
    about: "From a guest: who waited for each mutex, and who held it",
    needs_function: false,
    keys: &[Key::new("", answer).on_page("Tasks")],
};

fn answer(study: &mut Study) -> Result<Report> {
    study.counted_report(vec![study.firmware()?.locks()?], Footing::STACKS)
}
