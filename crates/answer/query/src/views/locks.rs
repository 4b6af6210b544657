//! Who waited for each lock, and who held it.

use anyhow::{Result, ensure};
use coreglass_analysis::Basis;
use coreglass_analysis::locks::{self, LockKey};
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "locks",
    about: "Who waited for each lock, and who held it",
    needs_function: false,
    keys: &[
        Key::new("stack", |study| answer(study, LockKey::Stack)).on_page("Locks"),
        Key::new("lock", |study| answer(study, LockKey::Lock)),
        Key::new("kind", |study| answer(study, LockKey::Kind)),
    ],
};

fn answer(study: &mut Study, key: LockKey) -> Result<Report> {
    if let Ok(firmware) = study.firmware() {
        ensure!(key == LockKey::Stack, "a guest's mutexes have no choice of --by");
        return study.counted_report(vec![firmware.locks()?], Footing::STACKS);
    }
    ensure!(
        study.traced.is_none(),
        "it is a trace, which does not measure waits; use coreglass record"
    );
    study.report(vec![locks::table(study.selection, key)], Footing::STACKS.from(Basis::Waits))
}
