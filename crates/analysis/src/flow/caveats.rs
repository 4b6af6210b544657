//! What a report from a trace must say about its method and its gaps.

use coreglass_model::event::{Engine, Kept, Tracing};
use coreglass_model::flow::Gap;
use coreglass_model::units::counted;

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
    format!("exact, by {engine}: {kept}, user code only")
}

pub fn warnings(findings: &Findings) -> Vec<String> {
    // The recorder says itself what it left untraced, and why.
    let gaps = findings.gaps.iter().filter(|&(&gap, _)| gap != Gap::Untraced).map(|(gap, &count)| {
        format!("the flow has {} ({}); what ran there is not counted, and calls across one have no length", counted(count, "gap"), gap.cause())
    });
    let guesses = (findings.guesses > 0).then(|| {
        format!(
            "the stack is uncertain after {}: a longjmp, exception or switch of stacks fitted several frames; counts are exact, but totals and callers may not be",
            counted(findings.guesses, "jump")
        )
    });
    gaps.chain(guesses).collect()
}
