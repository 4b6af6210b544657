//! Who allocates memory, and who keeps it.

use anyhow::{Result, bail};
use coreglass_analysis::Basis;
use coreglass_analysis::heap::{self, HeapKey};
use coreglass_model::caveat::{Caveat, Effect};
use coreglass_model::table::Report;

use super::descriptor::{Key, Matching, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "heap",
    about: "From record --heap: who allocates memory, and who keeps it",
    needs_function: false,
    keys: &[
        Key::new("site", |study| answer(study, HeapKey::Site)).on_page("Heap"),
        Key::new("stack", |study| answer(study, HeapKey::Stack)),
        Key::new("time", |study| answer(study, HeapKey::Time)).matched(Matching::Never),
    ],
};

const DOUBTS: &[Effect] = &[Effect::DataDoubtful, Effect::NamesMissing];

pub fn answer(study: &mut Study, key: HeapKey) -> Result<Report> {
    study.refuse_guest()?;
    let selection = study.selection;
    if !selection.has_heap() {
        let cause = selection.profile.caveats.iter().find_map(|caveat| match caveat {
            Caveat::HeapUnfollowed { cause } => Some(format!("; {cause}")),
            _ => None,
        });
        bail!(
            "it has no profile of the heap, which takes record --heap and a command that allocates{}",
            cause.unwrap_or_default()
        );
    }
    study
        .report(vec![heap::table(selection, key)], Footing::doubting(DOUBTS).from(Basis::Counts))
        .map(|report| Report {
            method: "calls to the allocator, logged by a hook in the command".into(),
            ..report
        })
}
