//! The few messages of Perfetto's trace format that slices, arrows and counters need.

use prost::Message;

pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
pub const COUNTER: u32 = 4;
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;
pub const BOOT_CLOCK: u32 = 6;
/// The first of the ids that each sequence may define for itself.
pub const SEQUENCE_CLOCK: u32 = 64;

#[derive(Clone, PartialEq, Message)]
pub struct Packet {
    #[prost(message, optional, tag = 6)]
    pub clock_snapshot: Option<ClockSnapshot>,
    #[prost(uint64, optional, tag = 8)]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    pub sequence: u32,
    #[prost(message, optional, tag = 11)]
    pub track_event: Option<TrackEvent>,
    #[prost(message, optional, tag = 12)]
    pub interned: Option<Interned>,
    #[prost(uint32, tag = 13)]
    pub sequence_flags: u32,
    #[prost(bytes, tag = 50)]
    pub compressed_packets: Vec<u8>,
    #[prost(message, optional, tag = 59)]
    pub defaults: Option<Defaults>,
    #[prost(message, optional, tag = 60)]
    pub track: Option<TrackDescriptor>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ClockSnapshot {
    #[prost(message, repeated, tag = 1)]
    pub clocks: Vec<Clock>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Clock {
    #[prost(uint32, tag = 1)]
    pub id: u32,
    #[prost(uint64, optional, tag = 2)]
    pub timestamp: Option<u64>,
    #[prost(bool, tag = 3)]
    pub incremental: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct TrackEvent {
    #[prost(uint32, tag = 9)]
    pub kind: u32,
    #[prost(uint64, tag = 10)]
    pub name_id: u64,
    #[prost(uint64, tag = 11)]
    pub track: u64,
    #[prost(int64, optional, tag = 30)]
    pub value: Option<i64>,
    #[prost(fixed64, repeated, packed = "false", tag = 47)]
    pub flows: Vec<u64>,
    #[prost(fixed64, repeated, packed = "false", tag = 48)]
    pub ending_flows: Vec<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Interned {
    #[prost(message, optional, tag = 2)]
    pub event_name: Option<EventName>,
}

#[derive(Clone, PartialEq, Message)]
pub struct EventName {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(string, tag = 2)]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Defaults {
    /// Only its track is read.
    #[prost(message, optional, tag = 11)]
    pub track_event: Option<TrackEvent>,
    #[prost(uint32, tag = 58)]
    pub clock: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct TrackDescriptor {
    #[prost(uint64, tag = 1)]
    pub uuid: u64,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(uint64, tag = 5)]
    pub parent: u64,
    #[prost(message, optional, tag = 3)]
    pub process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = 4)]
    pub thread: Option<ThreadDescriptor>,
    #[prost(message, optional, tag = 8)]
    pub counter: Option<()>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ProcessDescriptor {
    #[prost(int32, optional, tag = 1)]
    pub pid: Option<i32>,
    #[prost(string, tag = 6)]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ThreadDescriptor {
    #[prost(int32, optional, tag = 1)]
    pub pid: Option<i32>,
    #[prost(int32, optional, tag = 2)]
    pub tid: Option<i32>,
    #[prost(string, tag = 5)]
    pub name: String,
}
