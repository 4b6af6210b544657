//! The recording file: a header, then chunks of events, each compressed and checksummed alone.
//!
//! The file is only ever appended to, so a torn write spoils the last chunk and nothing else.
//! `docs/recording-format.md` gives the layout.

mod chunk;
mod reader;
mod writer;

pub use reader::{Damage, OpenError, Reader};
pub use writer::Writer;

/// The first bytes of every recording.
pub const MAGIC: [u8; 8] = *b"COREGLAS";

/// The format version that is written. It changes only when older readers would be misled.
pub const VERSION: u32 = 1;
