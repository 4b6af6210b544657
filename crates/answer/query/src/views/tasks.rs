//! How a guest's tasks shared its CPUs.

use anyhow::Result;
use coreglass_firmware::EXPORTED_TASKS;
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "tasks",
    about: "From a guest: each task's share of the CPU, response times and deepest stack",
    needs_function: false,
    keys: &[Key::new("", answer).on_page("Tasks").exported("tasks", &EXPORTED_TASKS)],
};

fn answer(study: &mut Study) -> Result<Report> {
    study.counted_report(vec![study.firmware()?.tasks()], Footing::STACKS)
}
