//! Reads what the hook writes (`hook/hook.h`). The target may scribble on any of it.
//!
//! After a header come chunks, each with the steps of one thread or the notes of one process.

mod decoder;
mod file;
mod notes;
mod pool;

pub use file::{MAGIC, import};
pub use pool::{Pool, Resets};
