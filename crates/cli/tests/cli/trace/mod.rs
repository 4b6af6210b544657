//! `coreglass trace`, and the reports from it.

pub mod attach;
mod branches;
mod calls;
mod exact;
mod faults;
mod modes;
mod real_programs;
pub mod recording;
mod repeatable;
mod slow_calls;
mod timeline;
mod transparent;

use crate::support::Lab;

impl Lab {
    /// With `./shapes`, whose only inlining and tail calls are those that it asks for.
    fn with_shapes() -> Self {
        let lab = Self::with(&[]);
        lab.build("shapes", &["-U_FORTIFY_SOURCE"]);
        lab
    }
}
