//! Turns addresses into call stacks, names and source lines.
//!
//! Internal to coreglass; this interface may change in any release.
#![deny(unsafe_code)]

mod address_space;
pub mod data;
mod demangle;
pub mod describe;
pub mod elf;
pub mod jit;
pub mod kernel;
pub mod stacks;
pub mod unwind;

pub use address_space::AddressSpace;
pub use demangle::{Piece, readable_name};

/// A function's bounds and readable name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Its first address.
    pub start: u64,
    /// Its length in bytes.
    pub size: u64,
    /// Its name, demangled.
    pub name: String,
}

/// A place in source code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceLine {
    /// The file's path; empty if unknown.
    pub file: std::sync::Arc<str>,
    /// The line; 0 if unknown.
    pub line: u32,
}

/// A function that is inlined somewhere.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Callee {
    /// Its name, demangled.
    pub name: String,
    /// What tells it from others of that name.
    pub identity: coreglass_model::event::Identity,
}

/// A call that the compiler replaced with the callee's code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InlinedCall {
    /// The callee.
    pub callee: std::sync::Arc<Callee>,
    /// Where the call was written.
    pub site: SourceLine,
}

/// A run of instructions that come from one source line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceRow {
    /// Their addresses.
    pub range: std::ops::Range<u64>,
    /// The line, in the innermost inlined function.
    pub source: SourceLine,
    /// The inlined calls that lead there, outermost first.
    pub inlined: Vec<InlinedCall>,
}
