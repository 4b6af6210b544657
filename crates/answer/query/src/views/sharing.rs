//! Which cache lines threads fought over.

use anyhow::Result;
use coreglass_analysis::Extra;
use coreglass_analysis::tables::sharing::{self, SharingKey};
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::loaded::Keeps;
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "sharing",
    about: "From record --memory: cache lines that threads fight over, by line or offset",
    needs_function: false,
    keys: &[
        Key::new("line", |study| answer(study, SharingKey::Line))
            .keeping(LINES)
            .on_page("Contended lines"),
        Key::new("offset", |study| answer(study, SharingKey::Offset)).keeping(LINES),
    ],
};

const LINES: Keeps = Keeps::of_accesses(true, Extra::Lines);

fn answer(study: &mut Study, key: SharingKey) -> Result<Report> {
    study.refuse_guest()?;
    super::memory::need_accesses(study, true)?;
    let footing = Footing { caveats: sharing::caveats(study.selection), ..Footing::DATA };
    study.counted_report(sharing::tables(study.selection, key), footing)
}
