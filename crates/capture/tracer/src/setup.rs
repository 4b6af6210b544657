//! What the translator does to a run besides recording it.

use coreglass_symbols::Piece;
use coreglass_symbols::elf::Binary;
use wildmatch::WildMatch;

use crate::{Level, Trigger};

/// By default it changes nothing that a target can tell, and only takes note of its client requests.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// When to stop by itself.
    pub trigger: Option<Trigger>,
    /// A command gets the same addresses and random bytes in each run.
    pub is_repeatable: bool,
    /// The CPU that the target is told of, in place of the real one.
    pub cpu: Option<Level>,
    /// Which of its work counts.
    pub collection: Collection,
}

/// A thread is *collected* while its process is instrumented and the thread itself is switched on. The terms
/// are Callgrind's, whose client requests change both.
#[derive(Clone, Debug, Default)]
pub struct Collection {
    /// Patterns for the functions that switch a thread on while it is in them, with `*` and `?`.
    pub functions: Vec<String>,
    /// Threads start switched off.
    pub starts_off: bool,
    /// Processes start with no instrumentation.
    pub starts_uninstrumented: bool,
    /// As under Callgrind: a program that asks is told that it runs on Valgrind, and each of the `functions`
    /// flips the switch, even inside another.
    pub is_valgrind: bool,
}

impl Collection {
    /// Where the named functions are entered in a file.
    pub(crate) fn entries(&self, binary: &Binary) -> Vec<u64> {
        if self.functions.is_empty() {
            return Vec::new();
        }
        // Callgrind's names in C++ have parameters, and ours have none.
        let bare = self.functions.iter().filter_map(|pattern| Some(pattern.rsplit_once('(')?.0));
        let all = self
            .functions
            .iter()
            .map(String::as_str)
            .chain(bare.filter(|bare| !bare.trim_matches('*').is_empty()));
        let patterns = Vec::from_iter(all.map(WildMatch::new));
        let named = binary
            .functions()
            .filter(|symbol| patterns.iter().any(|pattern| pattern.matches(&symbol.name)));
        // A body may be all that is left of a function, but for Callgrind it would switch collection back.
        let is_entry = |&start: &u64| {
            binary.piece(start).is_none_or(|piece| piece == Piece::Body && !self.is_valgrind)
        };
        named.map(|symbol| symbol.start).filter(is_entry).collect()
    }
}
