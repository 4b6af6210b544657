//! The recording file: a header, then chunks of events, each compressed and checksummed alone.
//!
//! The file is only ever appended to, so a torn write spoils the last chunk and nothing else.
//! `docs/recording-format.md` gives the layout.

mod chunk;
mod reader;
mod writer;

pub use reader::{Damage, OpenError, Reader};
pub use writer::Writer;

use crate::event::Event;

/// The first bytes of every recording.
pub const MAGIC: [u8; 8] = *b"COREGLAS";

/// The format version that is written. It changes only when older readers would be misled.
pub const VERSION: u32 = 1;

/// A recording that can be read from its start, again and again.
pub trait Events {
    /// Shows each event to `visit`.
    fn read(&mut self, visit: &mut dyn FnMut(Event)) -> std::io::Result<()>;
}

impl Events for Vec<Event> {
    fn read(&mut self, visit: &mut dyn FnMut(Event)) -> std::io::Result<()> {
        self.iter().cloned().for_each(visit);
        Ok(())
    }
}
