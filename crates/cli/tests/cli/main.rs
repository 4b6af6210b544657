//! The `coreglass` command, run as a user runs it, on real programs.
//!
//! Programs spin for an amount of CPU time rather than of wall time, and shares are checked to ten
//! points or so, which holds on a loaded machine and with or without a PMU.
#![allow(clippy::unwrap_used)]

mod access;
mod attach;
mod bad_input;
#[cfg(target_arch = "x86_64")]
#[cfg(target_arch = "x86_64")]
mod compilers;
mod debuggers;
#[cfg(target_arch = "x86_64")]
mod debuginfod;
mod diff;
#[cfg(target_arch = "x86_64")]
mod enclaves;
mod endings;
#[cfg(target_arch = "x86_64")]
mod examples;
mod exports;
mod files;
mod findings;
mod firmware;
mod format_versions;
#[cfg(target_arch = "x86_64")]
mod gates;
mod go;
mod guests;
mod heap;
mod jit;
mod listings;
mod locks;
mod memory;
mod mix;
mod names;
#[cfg(target_arch = "x86_64")]
mod namesakes;
mod notes;
mod off_cpu;
#[cfg(target_arch = "x86_64")]
mod packages;
#[cfg(target_arch = "x86_64")]
mod page;
mod perf_data;
mod processes;
mod ptrace;
mod reports;
mod runtimes;
mod stacks;
mod support;
#[cfg(target_arch = "x86_64")]
mod survival;
#[cfg(target_arch = "x86_64")]
mod tables;
mod terminal;
#[cfg(target_arch = "x86_64")]
mod trace;
#[cfg(target_arch = "x86_64")]
mod valgrind;
mod watch;
mod weights;
