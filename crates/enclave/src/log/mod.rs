//! Reads what the hook writes (`hook/hook.h`). The target may scribble on any of it.
//!
//! After a header come chunks, each with the steps of one thread or the notes of one process.

mod decoder;
mod file;
mod notes;
mod pool;

pub use file::{MAGIC, import};
pub use pool::{Pool, Resets};

const CHUNK_SIZE: usize = 32 << 10;

mod header {
    pub const PID_NAMESPACE: usize = 8;
    pub const IS_CLOSED: usize = 16;
    pub const DROPPED: usize = 24;
    pub const TICKETS: usize = 32;
    pub const RESETS: usize = 56;
    pub const STATES: usize = 64;
}

mod chunk {
    pub const PID: usize = 0;
    pub const STREAM: usize = 4;
    pub const USED: usize = 8;
    pub const BYTES: usize = 16;
}
