//! Which instructions ran.

use anyhow::Result;
use coreglass_analysis::mix::Grouping;
use coreglass_analysis::tables::mix::{self, EXPORTED};
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "mix",
    about: "Which instructions ran, by class, width, extension, category or mnemonic",
    needs_function: false,
    keys: &[
        Key::new("class", |study| answer(study, Grouping::Class))
            .on_page(SECTION)
            .exported("classes", &EXPORTED),
        Key::new("width", |study| answer(study, Grouping::Width)),
        Key::new("extension", |study| answer(study, Grouping::Extension))
            .on_page(SECTION)
            .exported("extensions", &EXPORTED),
        Key::new("category", |study| answer(study, Grouping::Category)),
        Key::new("mnemonic", |study| answer(study, Grouping::Mnemonic))
            .on_page(SECTION)
            .exported("mnemonics", &EXPORTED),
    ],
};

pub const SECTION: &str = "Instruction mix";

fn answer(study: &mut Study, grouping: Grouping) -> Result<Report> {
    let table = match &mut study.traced {
        Some(traced) => traced.mix(grouping)?,
        None => mix::table(study.selection, grouping),
    };
    study.report(vec![table], Footing { counts_selected: true, ..Footing::NO_CODE })
}
