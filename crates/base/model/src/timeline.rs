//! Nested spans of time on tracks, passed on one at a time so that none need be kept.

use std::io;

/// One row of a timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Track<'a> {
    /// What slices refer to it by.
    pub id: u32,
    /// The kernel's process id.
    pub pid: u32,
    /// The kernel's thread id.
    pub tid: u32,
    /// The process's name.
    pub process_name: &'a str,
    /// The thread's name.
    pub thread_name: &'a str,
    /// The thread's own track, if this is a further one under it. The name is then this one's.
    pub parent: Option<u32>,
}

/// Receives a timeline. On each track time never goes back, and slices nest strictly.
pub trait TimelineSink {
    /// Introduces a track, before its first slice.
    fn track(&mut self, track: Track) -> io::Result<()>;
    /// Opens a slice inside those that are open.
    fn begin(&mut self, track: u32, time_ns: u64, name: &str) -> io::Result<()>;
    /// Closes the innermost open slice.
    fn end(&mut self, track: u32, time_ns: u64) -> io::Result<()>;
    /// Has the next slice that is opened start an arrow, or end the one that has this id.
    fn arrow(&mut self, _id: u64, _ends: bool) {}
    /// Introduces a track of values, under a `parent`.
    fn counter(&mut self, _track: Track) -> io::Result<()> {
        Ok(())
    }
    /// Gives such a track a value from now on.
    fn value(&mut self, _track: u32, _time_ns: u64, _value: u64) -> io::Result<()> {
        Ok(())
    }
}
