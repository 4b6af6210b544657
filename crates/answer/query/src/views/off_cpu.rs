//! Where threads waited.

use anyhow::{Result, ensure};
use coreglass_analysis::Basis;
use coreglass_analysis::tables::off_cpu::{self, EXPORTED, OffCpuKey};
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "off-cpu",
    about: "Time blocked or preempted, by thread or stack",
    needs_function: false,
    keys: &[
        Key::new("thread", |study| answer(study, OffCpuKey::Thread))
            .on_page("Off the CPU")
            .exported("off_cpu", &EXPORTED),
        Key::new("stack", |study| answer(study, OffCpuKey::Stack)).on_page("Off the CPU"),
    ],
};

pub fn answer(study: &mut Study, key: OffCpuKey) -> Result<Report> {
    study.refuse_guest()?;
    ensure!(
        study.traced.is_none(),
        "it is a trace, which does not measure time off the CPU; use coreglass record"
    );
    let footing = if key == OffCpuKey::Thread { Footing::NO_CODE } else { Footing::STACKS };
    study.report(vec![off_cpu::table(study.selection, key)], footing.from(Basis::Waits))
}
