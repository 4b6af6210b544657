//! Traces unmodified x86-64 programs by translating them, and writes real Intel PT packets.
//!
//! The translator runs outside its target, as the owner of its traced threads. It shares one mapping
//! with each process, and nothing is linked in. A thread that we have stopped always has its
//! original registers, so the kernel, signal handlers and debuggers never see translated code.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod admission;
mod arena;
mod calls;
mod engine;
mod memory;
mod modules;
mod output;
mod reason;
mod registers;
mod repeatable;
mod run;
mod runs;
mod sandbox;
mod setup;
mod space;
mod tokens;
mod translate;
mod trigger;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, RwLock};

pub use admission::{check_process, check_program};
use coreglass_linux::procfs::Procfs;
pub use coreglass_memory::caches::Geometry;
use coreglass_model::event::Ending;
use coreglass_recorder::lock;
use coreglass_recorder::threads::Remote;
pub use engine::{Engine, Halt, HaltCause};
use modules::Modules;
pub use output::{Limits, Output};
pub use reason::Reason;
pub use registers::{Register, Registers};
pub use repeatable::Level;
pub use run::{Options, trace};
pub use setup::{Collection, Setup};
pub use space::{LastWrite, Place, Writer};
pub use translate::Mode;
pub use trigger::Trigger;

/// What the engine and the servers of all address spaces have in common.
struct Shared {
    mode: Mode,
    setup: Setup,
    /// How many we may use.
    cpus: usize,
    is_amd: bool,
    has_rdtscp: bool,
    procfs: Procfs,
    output: Output,
    modules: Mutex<Modules>,
    simulations: Mutex<memory::Simulations>,
    fired: OnceLock<Ending>,
    slowest: Mutex<trigger::Slowest>,
    /// Some process may write to memory through `/proc`.
    has_open_memory: AtomicBool,
    /// Some process of a repeatable run may read a device of random bytes.
    has_open_random: AtomicBool,
    /// The number of the last [part](coreglass_model::event::Region::part).
    parts: AtomicU32,
    /// Some process has made a client request.
    has_regions: AtomicBool,
    /// The signature that a program has registered for restartable sequences, or else the usual one.
    signature: AtomicU32,
    /// The memory of the fragments that are kept for other processes.
    kept_bytes: AtomicUsize,
    remote: Remote,
    /// Each server reads this until it has left its trails.
    serving: RwLock<()>,
}

impl Shared {
    fn modules(&self) -> MutexGuard<'_, Modules> {
        lock(&self.modules)
    }
}
