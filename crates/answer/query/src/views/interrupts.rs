//! How often and how long a guest was interrupted.

use anyhow::Result;
use coreglass_firmware::{EXPORTED_INTERRUPTS, InterruptKey};
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "interrupts",
    about: "From a guest: how often and how long, by handler or callee, or where they \
        were masked",
    needs_function: false,
    keys: &[
        Key::new("handler", |study| answer(study, InterruptKey::Handler))
            .on_page("Interrupts")
            .exported("interrupts", &EXPORTED_INTERRUPTS),
        Key::new("callee", |study| answer(study, InterruptKey::Callee)),
        Key::new("masked", |study| answer(study, InterruptKey::Masked)).on_page("Interrupts"),
    ],
};

fn answer(study: &mut Study, key: InterruptKey) -> Result<Report> {
    study.counted_report(vec![study.firmware()?.interrupts(key)], Footing::STACKS)
}
