//! Why a request about a trace failed.

use std::{fmt, io};

use coreglass_control::Error as Inner;

use super::TraceId;

/// Why a request failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// This thread is in a trace already.
    AlreadyTraced(u32),
    /// This thread is not in the trace.
    NotTraced(u32),
    /// There is no such trace. That of one thread ends with its thread.
    UnknownId(TraceId),
    /// The offset is past the end of what there is.
    BadOffset {
        /// What was asked for.
        offset: usize,
        /// How many bytes there are.
        size: usize,
    },
    /// The machine, the engine or the process does not allow it, for this reason.
    Unsupported(String),
    /// The process has no such thread.
    NoSuchThread(u32),
    /// A system call failed, as for lack of permission.
    System(io::Error),
}

impl Error {
    pub(super) fn of(error: Inner) -> Self {
        match error {
            Inner::AlreadyTraced(tid) => Self::AlreadyTraced(tid),
            Inner::NotTraced(tid) => Self::NotTraced(tid),
            Inner::UnknownId(id) => Self::UnknownId(TraceId(id)),
            Inner::BadOffset { offset, size } => Self::BadOffset { offset, size },
            Inner::Unsupported(reason) => Self::Unsupported(reason),
            Inner::NoSuchThread(tid) => Self::NoSuchThread(tid),
            Inner::System(error) => Self::System(error),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::AlreadyTraced(tid) => Inner::AlreadyTraced(tid).fmt(out),
            Self::NotTraced(tid) => Inner::NotTraced(tid).fmt(out),
            Self::UnknownId(TraceId(id)) => Inner::UnknownId(id).fmt(out),
            Self::BadOffset { offset, size } => Inner::BadOffset { offset, size }.fmt(out),
            Self::NoSuchThread(tid) => Inner::NoSuchThread(tid).fmt(out),
            Self::Unsupported(ref reason) => reason.fmt(out),
            Self::System(ref error) => error.fmt(out),
        }
    }
}

impl std::error::Error for Error {}
