//! Exact answers from a trace.
//!
//! Counts of blocks give the instruction mix and each function's own cost. Anything that depends
//! on the stack needs a replay, in which a [`follow::Follower`] drives one [`follow::Measure`].

pub(crate) mod calls;
mod caveats;
mod clock;
pub(crate) mod costs;
mod executed;
mod follow;
pub(crate) mod histogram;
mod last_calls;
mod places;
mod report;
mod rounds;
mod slices;
mod slow_calls;
mod summary;
mod timeline;
mod totals;
mod tree;

pub use report::{FlowError, Traced};
pub use slices::{Clock, SliceLimits};
