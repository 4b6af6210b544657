//! What the translator does to a run besides recording it.

use coreglass_symbols::elf::Binary;
use coreglass_symbols::{Piece, Symbol};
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
    /// A simulation also adds up the costs of each call.
    pub simulates_calls: bool,
    /// A simulation predicts no branches, which saves time.
    pub omits_branches: bool,
    /// A simulation does not tell which object an address is in, likewise.
    pub omits_objects: bool,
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
        let mut starts = Vec::new();
        let patterns = Vec::from_iter(
            self.functions.iter().flat_map(|pattern| without_return_type(pattern)).map(|pattern| {
                let bare = pattern
                    .rsplit_once('(')
                    .map(|(bare, _)| bare)
                    .filter(|bare| !bare.trim_matches('*').is_empty());
                (WildMatch::new(pattern), bare.map(WildMatch::new))
            }),
        );
        for Symbol { start, name, .. } in binary.functions() {
            // Callgrind's names in C++ have parameters.
            let is_named = |(whole, bare): &(WildMatch, Option<WildMatch>)| {
                whole.matches(&name)
                    || bare.as_ref().is_some_and(|bare| bare.matches(&name))
                        && whole.matches(&format!("{name}{}", binary.parameters(start)))
            };
            starts.extend(patterns.iter().any(is_named).then_some(start));
        }
        // A body may be all that is left of a function, but for Callgrind it would switch collection back.
        let is_entry = |&start: &u64| {
            binary.piece(start).is_none_or(|piece| piece == Piece::Body && !self.is_valgrind)
        };
        starts.into_iter().filter(is_entry).collect()
    }
}

/// The pattern, and for a template what follows each space in it, since Callgrind puts the return type first.
fn without_return_type(pattern: &str) -> impl Iterator<Item = &str> {
    let name = &pattern[..pattern.rfind(">(").unwrap_or(0)];
    [pattern].into_iter().chain(name.match_indices(' ').map(move |(at, _)| &pattern[at + 1..]))
}
