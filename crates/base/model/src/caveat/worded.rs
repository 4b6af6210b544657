//! Gives a kind to each sentence that a `Notice` record or an enclave log without kinds can hold.
//!
//! This is the one place that looks into a caveat's words, and the list is closed: nothing writes
//! such sentences any more.

use super::{Caveat, Kind};

/// The first that fits is taken. A `*` stands for any text, and a sentence may go on after its pattern.
const PATTERNS: &[(&str, Kind)] = &[
    ("gap: ", Kind::Untraced),
    ("sampled with the timer, and addresses", Kind::ComputedAddresses),
    ("sampled with the timer", Kind::Timer),
    ("sampled through ptrace", Kind::Ptrace),
    ("the rate was lowered", Kind::RateLowered),
    ("ring buffers were shrunk", Kind::BuffersShrunk),
    ("buffers were shrunk", Kind::BuffersShrunk),
    ("processes that were moved into the cgroup", Kind::LaterMembersMissing),
    ("blocked stacks and JIT code", Kind::Uninspectable),
    ("heap blocks", Kind::HeapUnfollowed),
    ("at least * went unlogged", Kind::AllocationsUnlogged),
    ("some names and lines are missing", Kind::SymbolsFailed),
    ("the working set may read low", Kind::SoftDirtyBits),
    ("the working set of a process", Kind::PagesUnreadable),
    ("no enclave was made", Kind::NoEnclave),
    ("nothing was traced", Kind::DelayNotOver),
    ("tracing stopped", Kind::SizeLimit),
    ("part of the recorder failed", Kind::RecorderFailed),
    ("no module has a function named", Kind::TriggerUnknown),
    ("the trigger did not fire", Kind::TriggerNotFired),
    ("the trigger could not be set", Kind::TriggerPartlySet),
    ("the cache simulator failed", Kind::SimulatorFailed),
    ("the accesses of * gather or scatter", Kind::GathersUnsimulated),
    ("switches were lost", Kind::SwitchesLost),
    ("a new thread is not traced", Kind::ThreadUntraced),
    ("the trace cannot be followed", Kind::CodeMissing),
    ("the trace has no times", Kind::NoTimes),
    ("the trace also holds the kernel's code", Kind::KernelFlowLeftOut),
    ("part of the trace is of threads", Kind::UnknownThreads),
    ("only the code within the address filters", Kind::AddressFiltered),
    ("the profile ends early, as the file", Kind::SizeLimit),
    ("the profile ends early", Kind::GuestTooLarge),
    ("the guest did not reach", Kind::StopNotReached),
    ("only the first process is profiled", Kind::GuestForked),
    ("calls are missing", Kind::EnclaveEventsMissing),
    ("ocalls are missing", Kind::EnclaveEventsMissing),
    ("a thread's * are missing", Kind::EnclaveEventsMissing),
    ("an enclave could not be made", Kind::EnclaveFailed),
    ("enclaves were made at the same time", Kind::EnclavePagesDoubtful),
    ("an enclave's working set", Kind::EnclavePagesDoubtful),
    ("the working set", Kind::EnclavePagesDoubtful),
    ("pages are counted only at the end", Kind::EnclavePagesDoubtful),
    (".sgxperf", Kind::EnclaveSettings),
    ("Benchmode", Kind::EnclaveSettings),
    ("* could not be sampled; for process", Kind::ProcessesUnsampled),
    ("* could not be translated, and ran untraced", Kind::Untranslated),
    ("* found nothing to return from", Kind::BareReturns),
    ("* is not the program that ran", Kind::WrongProgram),
];

impl Caveat {
    /// The caveat that a stored sentence stands for. It keeps its words.
    pub fn from_sentence(text: String) -> Self {
        let fits = |pattern: &str| {
            let (start, later) = pattern.split_once('*').unwrap_or((pattern, ""));
            text.strip_prefix(start).is_some_and(|rest| rest.contains(later))
        };
        let found = PATTERNS.iter().find(|(pattern, _)| fits(pattern));
        Self::Worded { kind: found.map_or(Kind::Unknown, |&(_, kind)| kind), text }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::caveat::Effect;

    #[test]
    fn a_name_in_a_sentence_does_not_change_its_kind_and_the_unknown_is_the_worst() {
        for (text, kind) in [
            ("gap: heap blocks (process 7) ran untraced from 1 ms on, because", Kind::Untraced),
            ("no module has a function named untraced, so", Kind::TriggerUnknown),
            ("3 instructions could not be translated, and ran untraced;", Kind::Untranslated),
            ("sampled with the timer, because the kernel sees no PMU", Kind::Timer),
            ("a thread's page loads are missing (no such file)", Kind::EnclaveEventsMissing),
            ("all is well", Kind::Unknown),
        ] {
            assert_eq!(Caveat::from_sentence(text.into()).kind(), kind, "{text}");
        }
        assert_eq!(Kind::Unknown.effect(), Effect::CountsIncomplete);
    }
}
