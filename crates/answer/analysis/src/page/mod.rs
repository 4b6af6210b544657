//! The parts of a page that are not tables.

pub mod annotated;
mod events;
pub mod explorer;
pub mod heat;
pub(crate) mod origins;
pub(crate) mod weights;
