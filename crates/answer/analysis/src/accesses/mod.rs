//! The accesses to data that a selection has, and the names of what they touched.

mod entries;
mod objects;

pub(crate) use entries::{Cost, Entry, Evidence};
pub(crate) use objects::ObjectName;
