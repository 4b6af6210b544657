//! What to change about an enclave's interface.

use anyhow::Result;
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::Study;

pub const VIEW: View = View {
    name: "advice",
    about: "From record --enclave: what to change about an enclave's interface, and what \
        that would save",
    needs_function: false,
    keys: &[Key::new("", answer).on_page("Enclave")],
};

fn answer(study: &mut Study) -> Result<Report> {
    let crossed = study.enclaves()?;
    let (tables, notes) = crossed.advice_tables();
    Ok(crossed.report(tables, notes))
}
