//! Exact answers from a trace.
//!
//! Counts of blocks give the instruction mix and each function's own cost. Anything that depends
//! on the stack needs a replay, in which a [`follow::Follower`] drives a [`follow::Measure`].
//! Measures that only add up share one replay, of [`digest`]s. Those that need order get every span.

mod block_steps;
mod branches;
mod call_costs;
pub(crate) mod calls;
mod caveats;
mod checkpoints;
mod clock;
pub(crate) mod costs;
mod digest;
mod executed;
mod follow;
mod last_calls;
mod notable;
mod places;
mod rounds;
mod slices;
mod slow_calls;
mod spans;
mod sums;
mod timeline;
mod totals;
mod traced;
mod transfers;
mod tree;

pub use checkpoints::Checkpoints;
pub(crate) use executed::selected_instructions;
pub(crate) use places::Part;
pub use slices::{Clock, SliceLimits};
pub use sums::Sum;
pub use traced::{FlowError, Traced};
pub use transfers::Transfer;
