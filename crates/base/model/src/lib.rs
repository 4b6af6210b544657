//! What every other crate agrees on: events, flow, the recording file, tables and timelines.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod allocators;
pub mod bytes;
pub mod caveat;
pub mod costs;
pub mod crossing;
pub mod event;
pub mod explorer;
pub mod flow;
pub mod graph;
pub mod interface;
pub mod order;
pub mod page;
pub mod phrases;
pub mod recording;
pub mod stacks;
pub mod steps;
pub mod table;
pub mod text;
pub mod timeline;
pub mod units;
