//! What is missing or doubtful in a recording or in an answer, as values.
//!
//! Code decides by a caveat's [`Kind`] and [`Effect`], and only a renderer turns one into words.

mod catalogue;
mod worded;

pub use catalogue::{Caveat, Kind};
use serde::{Deserialize, Serialize};

use crate::event::Toolchain;

/// What a caveat does to the figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// Something ran or happened that is not counted, or was counted wrongly. No gate may pass.
    CountsIncomplete,
    /// Counts are right, but callers and totals may not be.
    StacksDoubtful,
    /// Some code or calls have no name, or the wrong one.
    NamesMissing,
    /// Times are not the ones that the program would have had by itself.
    TimesEstimated,
    /// There is too little evidence for shares to be close.
    SharesRough,
    /// What is said of data and pages is partial or inferred.
    DataDoubtful,
    /// Samples were taken by a lesser method than the best.
    Fallback,
    /// An option or a filter did not do just what it says.
    Selection,
    /// An export leaves out some of what the recording has.
    OutputShortened,
    /// None. There is more to be seen.
    Hint,
}

/// Why code has no name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Nameless {
    /// No mapping is known at its address.
    Unmapped,
    /// Its file could not be read, for this cause.
    Unreadable(String),
    /// Its file has no symbols.
    Stripped,
    /// It is the vDSO, whose symbols the kernel strips.
    Vdso,
    /// It is in the kernel, and was sampled by ptrace.
    BeyondPtrace,
    /// It is in the kernel, and kallsyms does not give it.
    Unlisted,
    /// A runtime generated it, and published no name.
    Generated(Toolchain),
}

/// Why a language's runtime cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RuntimeFault {
    /// Its version is not one that is known.
    UnknownVersion,
    /// Its memory may not be read.
    Unreadable,
    /// Its structures make no sense.
    Damaged,
}

/// What would make cut stacks whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StackRemedy {
    /// Taking copies of the stack, which the file lacks.
    StackCopies,
    /// An event that is not precise, whose stacks are of the moment that it names.
    PlainEvent,
    /// Stopping the thread for each sample.
    Ptrace,
    /// Frame pointers, in code from this toolchain.
    FramePointers(Toolchain),
    /// This module's file, which could not be read.
    File(String),
}

/// Why a binary that the user gave supplied no names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unused {
    /// Neither it nor its name can be tied to a module.
    NoBuildId,
    /// The module of its name is another build.
    OtherBuild,
    /// No module has its build id or its name.
    NoModule,
    /// Its module could not be read while recording, so addresses there are only file offsets.
    Unplaced,
}

/// What the horizontal axis of a trace's timeline is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Axis {
    /// Each thread's own instructions.
    Instructions,
    /// An emulator's time.
    Virtual,
    /// The CPU's time, from Intel PT.
    Hardware,
    /// The time under tracing, taken at each call.
    Timed,
    /// The time under tracing, taken at system calls.
    Spread,
}

/// What the hook can measure of an enclave on hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unmeasured {
    /// Asynchronous exits.
    Exits,
    /// EPC paging.
    Paging,
    /// Both of those.
    Both,
}

/// How a process ended, if not with status 0.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ended {
    /// Its name, unless it is the command itself.
    pub child: Option<String>,
    /// The signal that killed it.
    pub signal: Option<i32>,
    /// Or else its status.
    pub exit_code: Option<i32>,
}

/// Adds those of `more` that `all` lacks.
pub fn merge(all: &mut Vec<Caveat>, more: impl IntoIterator<Item = Caveat>) {
    for caveat in more {
        if !all.contains(&caveat) {
            all.push(caveat);
        }
    }
}

impl Caveat {
    /// What it does to the figures.
    pub fn effect(&self) -> Effect {
        self.kind().effect()
    }
}

/// A caveat can be the cause of an error. This gives only its kind; a renderer has the words.
impl std::fmt::Display for Caveat {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.kind().serialize(out)
    }
}

impl std::error::Error for Caveat {}
