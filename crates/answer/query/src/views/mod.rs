//! The views of `report`.

mod analysed;
mod annotate;
mod descriptor;
mod tree;

pub use descriptor::{Question, View};

/// In the order of `--help`, the default first.
pub const VIEWS: &[View] = &[
    analysed::SUMMARY,
    analysed::FUNCTIONS,
    analysed::CALLERS,
    tree::VIEW,
    annotate::VIEW,
    analysed::OFF_CPU,
    analysed::MIX,
    analysed::CALLS,
    analysed::LAST_CALLS,
    analysed::MEMORY,
    analysed::SHARING,
    analysed::WORKING_SET,
    analysed::ENCLAVE,
    analysed::ADVICE,
    analysed::TASKS,
    analysed::INTERRUPTS,
];
