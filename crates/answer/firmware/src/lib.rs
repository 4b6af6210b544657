//! An emulated machine: its tasks and interrupts, and its flow as one thread for each of them.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod blocks;
mod constants;
mod context;
mod data;
mod declared;
mod decoder;
mod figures;
mod findings;
mod gates;
mod inferences;
mod jobs;
mod lengths;
mod levels;
mod machine;
mod marks;
mod masks;
mod names;
mod notes;
mod objects;
mod options;
mod player;
mod responses;
mod schedule;
mod stacks;
mod tables;
mod ties;
mod timeline;
mod watcher;

use coreglass_analysis::Selection;
pub use decoder::Decoder;
pub use gates::Unchecked;
pub use objects::NoKernel;
pub use options::GuestOptions;
pub use player::GuestFlow;
pub use schedule::Schedule;
pub use tables::{EXPORTED_INTERRUPTS, EXPORTED_TASKS, InterruptKey};

const PID: u32 = 1;
/// The ids of the threads that stand for CPUs start here.
const CPU_THREADS: u32 = 1 << 20;
/// Its one function stands for sleep.
const IDLE_MODULE: u32 = u32::MAX;

/// The tasks and interrupts that a selection lets through.
#[derive(Clone, Copy)]
pub struct Firmware<'s, 'a> {
    selection: &'s Selection<'a>,
    schedule: &'s Schedule,
}
