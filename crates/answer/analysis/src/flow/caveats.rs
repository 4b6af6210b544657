//! What a report from a trace must say about its method and its gaps.

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Engine, Kept, Tracing};

use super::follow::Findings;

pub fn method(tracing: &Tracing) -> String {
    let engine = match tracing.engine() {
        Engine::Software => "binary translation",
        Engine::IntelPt => "Intel PT",
        Engine::Emulator => "an emulator",
    };
    let kept = match tracing.kept() {
        Kept::Whole => "every instruction",
        Kept::Counts => "counters only",
        Kept::LastStretch => "each thread's last stretch",
    };
    let repeatable = if tracing.is_repeatable { "; repeatable" } else { "" };
    let cpu = match tracing.cpu_level {
        0 => String::new(),
        level => format!("; as on an x86-64-v{level} CPU"),
    };
    format!("exact, by {engine}: {kept}, user code only{repeatable}{cpu}")
}

pub fn of(findings: &Findings) -> impl Iterator<Item = Caveat> {
    let gaps = findings.gaps.iter().map(|(&gap, &count)| Caveat::Gaps { gap, count });
    gaps.chain((findings.guesses > 0).then_some(Caveat::StackGuessed { jumps: findings.guesses }))
}
