//! The parts of a page that are not tables.

pub mod annotated;
pub mod flame;
pub mod heat;
