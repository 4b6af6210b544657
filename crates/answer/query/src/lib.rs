//! Opens any input, orders the passes over it, and holds the list of views and the exports.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod answers;
pub mod export;
mod input;
mod loaded;
mod page;
mod side;
mod sources;
mod study;
pub mod views;

pub use coreglass_enclave_analysis::EnclaveOptions;
pub use coreglass_firmware::GuestOptions;
pub use input::Input;
pub use input::formats::{ELF_MAGIC, is_profile};
pub use loaded::{Keeps, Loaded, Options};
pub use page::{PAGE_KEEPS, page};
pub use side::Uses;
pub use sources::SourceSearch;
pub use study::Study;
