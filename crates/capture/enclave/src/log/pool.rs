//! The log of a command that is being recorded.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use coreglass_model::crossing::Position;
use coreglass_model::event::Event;
use coreglass_recorder::chunks::{self, Header};

use super::decoder::Decoder;

/// Which of the header's own words counts the resets that have been asked for.
const RESETS: usize = 2;

/// The recorder's side of the log. Dropping it stops the hooks.
pub struct Pool {
    chunks: chunks::Pool<Position>,
    decoder: Decoder,
}

/// A way to reset the enclaves' working sets.
pub struct Resets(Header);

impl Resets {
    /// Each process answers in its log.
    pub fn ask(&self) {
        self.0.own(RESETS).fetch_add(1, Ordering::Release);
    }
}

impl Pool {
    /// Gives the file too, which must stay open for as long as programs are to find it.
    pub fn create() -> io::Result<(Self, File)> {
        let (chunks, file) = chunks::Pool::create(crate::NAME)?;
        Ok((Self { chunks, decoder: Decoder::default() }, file))
    }

    /// Sets the recording's time zero, before which calls are left out.
    pub fn start_at(&mut self, start_ns: u64) {
        self.decoder.window_ns.start = start_ns;
    }

    /// For another thread.
    pub fn resets(&self) -> Resets {
        Resets(self.chunks.header.clone())
    }

    /// What is new, up to `end_ns`.
    pub fn drain(&mut self, end_ns: u64) -> Vec<Event> {
        self.decoder.window_ns.end = end_ns;
        self.chunks.drain(|added| self.decoder.read(added.stream, added.state, added.bytes));
        self.decoder.count_dropped(self.chunks.header.dropped());
        self.decoder.take_events()
    }
}
