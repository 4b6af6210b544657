//! Which data was waited on.

use anyhow::{Result, ensure};
use coreglass_analysis::Extra;
use coreglass_analysis::tables::memory::{self, EXPORTED, MemoryKey};
use coreglass_model::table::Report;

use super::descriptor::{Key, Matching, View};
use crate::loaded::Keeps;
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "memory",
    about: "From --memory: which data was waited on, by object, function, line, thread, \
        level, thread-level, node, page, sample or controller",
    needs_function: false,
    keys: &[
        Key::new("object", |study| answer(study, MemoryKey::Object))
            .keeping(SUMS)
            .on_page("Memory")
            .exported("memory", &EXPORTED),
        Key::new("function", |study| answer(study, MemoryKey::Function)).keeping(SUMS),
        Key::new("line", |study| answer(study, MemoryKey::Line))
            .keeping(SUMS)
            .matched(Matching::Lines)
            .on_page("Memory"),
        Key::new("thread", |study| answer(study, MemoryKey::Thread)).keeping(SUMS),
        Key::new("level", |study| answer(study, MemoryKey::Level)).keeping(SUMS),
        Key::new("thread-level", |study| answer(study, MemoryKey::ThreadLevel)).keeping(SUMS),
        Key::new("node", |study| answer(study, MemoryKey::Node)).keeping(SUMS),
        Key::new("page", |study| answer(study, MemoryKey::Page))
            .keeping(Keeps::of_accesses(true, Extra::Pages)),
        Key::new("sample", |study| answer(study, MemoryKey::Sample))
            .keeping(Keeps::of_accesses(true, Extra::Samples)),
        Key::new("controller", |study| answer(study, MemoryKey::Controller)).keeping(SUMS),
    ],
};

const SUMS: Keeps = Keeps::of_accesses(true, Extra::Nothing);

/// With `needs_samples`, the sums of a simulation will not do.
pub fn need_accesses(study: &Study, needs_samples: bool) -> Result<()> {
    let selection = study.selection;
    ensure!(
        selection.has_accesses(),
        "it has no addresses of data; use coreglass record --memory, or trace --memory"
    );
    ensure!(
        !(needs_samples && selection.is_simulated()),
        "its caches were simulated, which gives only sums; use coreglass record --memory"
    );
    Ok(())
}

fn answer(study: &mut Study, key: MemoryKey) -> Result<Report> {
    use MemoryKey::{Controller, Level, Node, Sample, ThreadLevel};
    let selection = study.selection;
    ensure!(
        selection.has_accesses() || study.firmware().is_err(),
        "it has no loads and stores; use coreglass guest --memory, Renode's TrackMemoryAccesses or Spike's --log-commits"
    );
    if matches!(key, Level | ThreadLevel | Node | Sample | Controller) {
        study.refuse_guest()?;
    }
    ensure!(
        key != Controller || selection.has_traffic(),
        "it has no counts of memory controllers; record --memory takes them where coreglass doctor lists memory-controllers"
    );
    need_accesses(study, matches!(key, Node | Sample))?;
    let footing = match key {
        Controller => Footing::COUNTS,
        _ => Footing { caveats: memory::caveats(selection), ..Footing::DATA },
    };
    study.counted_report(vec![memory::table(selection, key)], footing)
}
