//! Where the time or the instructions went.

use anyhow::Result;
use coreglass_analysis::Sum;
use coreglass_analysis::tables::functions::{self, EXPORTED, EXPORTED_BY_LINE, FunctionKey};
use coreglass_model::caveat::Effect;
use coreglass_model::table::Report;

use super::descriptor::{Key, Matching, View};
use crate::study::{Footing, Study};

pub const VIEW: View = View {
    name: "functions",
    about: "Where the time or the instructions went, by function, line, module or thread",
    needs_function: false,
    keys: &[
        Key::new("function", |study| answer(study, FunctionKey::Function))
            .summing(Sum::Totals(FunctionKey::Function))
            .exported("functions", &EXPORTED),
        Key::new("line", |study| answer(study, FunctionKey::Line))
            .summing(Sum::Totals(FunctionKey::Line))
            .matched(Matching::Lines)
            .exported("lines", &EXPORTED_BY_LINE),
        Key::new("module", |study| answer(study, FunctionKey::Module))
            .summing(Sum::Totals(FunctionKey::Module)),
        Key::new("thread", |study| answer(study, FunctionKey::Thread)).on_page("Threads"),
    ],
};

fn answer(study: &mut Study, key: FunctionKey) -> Result<Report> {
    let table = match &mut study.traced {
        Some(traced) => traced.functions(key)?,
        None => functions::table(study.selection, key),
    };
    let footing = match key {
        FunctionKey::Function | FunctionKey::Line => Footing::STACKS,
        FunctionKey::Module => Footing::doubting(&[Effect::StacksDoubtful, Effect::Fallback]),
        FunctionKey::Thread => Footing::NO_CODE,
    };
    study.report(vec![table], Footing { counts_selected: true, ..footing })
}
