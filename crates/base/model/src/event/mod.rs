//! The events that sources produce, a recording stores and analyses read.
//!
//! Each but a caveat is a protocol buffer message, so a field can be added without a new format version. Never
//! reuse or renumber a tag, a kind or an enum value: stored recordings depend on them.
//!
//! Times are nanoseconds since the recording began. Ids start at 1, and 0 means "none". Samples
//! hold addresses only; the names, code and lines for those addresses may come later in the stream.

mod blame;
mod code;
mod enclave;
mod flow;
mod guest;
mod memory;
mod run;
mod sample;
mod upgrade;

pub use blame::{HeapChange, HeapEnd, Holding, Lock, LockKind, Placed, SiteChange};
pub use code::{
    Arch, Code, Function, Identity, Module, ModuleKind, NameOrigin, SourceMap, Text, Toolchain,
};
pub use enclave::{
    Bound, Bridge, CallKind, Crossings, ENCLAVE_PAGE, Enclave, EnclaveMode, EnclavePages, Eviction,
    Signal, ThreadOrigin,
};
pub use flow::{
    Content, Counts, Ending, Engine, Kept, Mapped, Packets, PartEnd, Processor, Region, Repeat,
    SlowCall, TokenTable, Tracing, Undecoded,
};
pub use guest::{
    Guest, GuestBlock, GuestKind, KernelObject, KernelObjectKind, KernelTask, Steps, Variable,
};
pub use memory::{
    Access, AddressOrigin, CacheLevel, Caches, Level, Mispredicted, Node, Object, ObjectKind,
    Served, Simulated, SimulatedCalls, Topology, Touched, TouchedRegion, Traffic,
};
pub use run::{
    Finish, Loss, LossCause, Process, ProcessEnd, Progress, Session, Thread, WaitMethod,
};
pub use sample::{Counted, Cut, Mechanism, Sample, Source, Stack, Wait};

use prost::Message;

use crate::caveat::Caveat;

/// A record of this kind is a caveat in JSON.
const CAVEAT: u64 = 40;
/// A record of this kind is no event, but the number of records before it, as a varint.
pub(crate) const TALLY: u64 = 41;

/// A record's fields make no sense for its kind.
pub(crate) struct Malformed;

impl From<prost::DecodeError> for Malformed {
    fn from(_: prost::DecodeError) -> Self {
        Self
    }
}

impl From<Caveat> for Event {
    fn from(caveat: Caveat) -> Self {
        Self::Caveat(caveat)
    }
}

/// Appends a record whose fields are encoded already.
pub(crate) fn encode_record(kind: u64, fields: &[u8], out: &mut Vec<u8>) {
    prost::encoding::encode_varint(kind, out);
    prost::encoding::encode_varint(fields.len() as u64, out);
    out.extend_from_slice(fields);
}

macro_rules! events {
    ($($kind:literal => $name:ident,)*) => {
        /// One record of a recording.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Event {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
            /// Something that reports of this recording should tell their reader.
            Caveat(Caveat),
        }

        $(impl From<$name> for Event {
            fn from(event: $name) -> Self {
                Self::$name(event)
            }
        })*

        impl Event {
            /// The bytes that it takes in a recording, before compression.
            pub fn size(&self) -> usize {
                let mut bytes = Vec::new();
                self.encode(&mut bytes);
                bytes.len()
            }

            /// Appends the event's kind, length and fields.
            pub(crate) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name(event) => {
                        prost::encoding::encode_varint($kind, out);
                        prost::encoding::encode_varint(event.encoded_len() as u64, out);
                        event.encode_raw(out);
                    })*
                    Self::Caveat(caveat) => {
                        let fields = serde_json::to_vec(caveat).expect("a caveat is plain data");
                        encode_record(CAVEAT, &fields, out);
                    }
                }
            }

            /// Gives `None` for a kind that this version does not know.
            pub(crate) fn decode(kind: u64, fields: &[u8]) -> Result<Option<Self>, Malformed> {
                Ok(match kind {
                    $($kind => Some(upgrade::complete(Self::$name($name::decode(fields)?))),)*
                    upgrade::NOTICE => Some(upgrade::notice(fields)?.into()),
                    // One that does not parse is of a later version.
                    CAVEAT => serde_json::from_slice(fields).ok().map(Self::Caveat),
                    _ => None,
                })
            }
        }
    };
}

events! {
    1 => Session,
    2 => Source,
    3 => Thread,
    4 => Module,
    5 => Stack,
    6 => Sample,
    7 => Wait,
    8 => Function,
    9 => Code,
    10 => Text,
    11 => SourceMap,
    12 => Loss,
    14 => Progress,
    15 => Finish,
    16 => Tracing,
    17 => Packets,
    18 => Counts,
    19 => Mapped,
    20 => Content,
    21 => Ending,
    22 => Object,
    23 => Topology,
    24 => Caches,
    25 => Simulated,
    26 => Touched,
    27 => Traffic,
    28 => Processor,
    29 => Enclave,
    30 => Bridge,
    31 => ThreadOrigin,
    32 => Crossings,
    33 => Eviction,
    34 => EnclavePages,
    35 => Signal,
    36 => Guest,
    37 => GuestBlock,
    38 => Steps,
    39 => Variable,
    42 => ProcessEnd,
    43 => SlowCall,
    44 => Undecoded,
    45 => Process,
    46 => KernelTask,
    47 => KernelObject,
    48 => TokenTable,
    49 => Region,
    50 => PartEnd,
    51 => Lock,
    52 => Holding,
    53 => HeapChange,
    54 => Placed,
}
