//! How many pages were touched.

use anyhow::{Result, ensure};
use coreglass_analysis::tables::working_set::{self, WorkingSetKey};
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "working-set",
    about: "From record --working-set: pages touched, by region or interval",
    needs_function: false,
    keys: &[
        Key::new("region", |study| answer(study, WorkingSetKey::Region)).on_page("Working set"),
        Key::new("interval", |study| answer(study, WorkingSetKey::Interval)),
    ],
};

pub fn answer(study: &mut Study, key: WorkingSetKey) -> Result<Report> {
    study.refuse_guest()?;
    if study.loaded.enclaves.has_working_set() {
        let crossed = study.enclaves()?;
        let report = crossed.report(vec![crossed.working_set(key)], crossed.working_set_caveats());
        return Ok(Report { method: "counts, not samples".into(), ..report });
    }
    ensure!(
        study.selection.has_working_set(),
        "it has no count of touched pages; that takes record --working-set, and a process that lives for some milliseconds"
    );
    let footing = Footing { caveats: working_set::caveats(study.selection), ..Footing::COUNTS };
    study.counted_report(vec![working_set::table(study.selection, key)], footing)
}
