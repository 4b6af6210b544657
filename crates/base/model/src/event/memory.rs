//! Events that say which data was touched, who owns it, and where it lies.

use prost::{Enumeration, Message};

/// The load or store that a [`Sample`](super::Sample) stands for.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Access {
    /// How the address was found, or why there is none.
    #[prost(enumeration = "AddressOrigin", tag = 1)]
    pub origin: i32,
    /// The data's run-time address.
    #[prost(uint64, optional, tag = 2)]
    pub address: Option<u64>,
    /// How many bytes; 0 if unknown.
    #[prost(uint32, tag = 3)]
    pub size: u32,
    /// It loads.
    #[prost(bool, tag = 4)]
    pub reads: bool,
    /// It stores.
    #[prost(bool, tag = 5)]
    pub writes: bool,
    /// From the sampled instruction to the one that made the access.
    #[prost(sint32, tag = 6)]
    pub instruction_step: i32,
    /// The [`Object`] that owned the address at the time; 0 if none is known.
    #[prost(uint32, tag = 7)]
    pub object: u32,
    /// How far into the object the address is, where the object is a single one.
    #[prost(uint64, optional, tag = 8)]
    pub offset: Option<u64>,
    /// What served it.
    #[prost(enumeration = "Level", optional, tag = 9)]
    pub level: Option<i32>,
    /// How long that took.
    #[prost(uint32, optional, tag = 10)]
    pub latency_cycles: Option<u32>,
    /// Whether the line came out of another core's cache, where the hardware says.
    #[prost(bool, optional, tag = 11)]
    pub contended: Option<bool>,
    /// The NUMA node that its page is on.
    #[prost(uint32, optional, tag = 12)]
    pub node: Option<u32>,
    /// The kernel's `perf_mem_data_src`, put right where only an older kernel would word it so.
    #[prost(uint64, optional, tag = 13)]
    pub data_source: Option<u64>,
    /// A bit for each of the aligned 64 bytes around the address that the same block of code stores to.
    #[prost(uint64, tag = 14)]
    pub stored_nearby: u64,
}

/// How the address of an [`Access`] was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Enumeration)]
#[repr(i32)]
pub enum AddressOrigin {
    /// The instruction that held the CPU touches no memory.
    NoAccess = 0,
    /// PEBS, IBS or SPE reported it.
    Hardware = 1,
    /// It was computed from the sampled registers.
    Computed = 2,
    /// A load in a loop overwrote its own pointer, and this is where it goes next.
    NextRound = 3,
    /// Only the object is known, from the base of an indexed access.
    ObjectOnly = 4,
    /// It could not be found.
    Unrecoverable = 5,
}

/// What served an access. *Remote* means another NUMA node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Enumeration)]
#[repr(i32)]
#[allow(missing_docs)] // `name` says what each is.
pub enum Level {
    Unknown = 0,
    L1 = 1,
    FillBuffer = 2,
    L2 = 3,
    L2MissBuffer = 4,
    L3 = 5,
    L4 = 6,
    PeerCache = 7,
    MemorySideCache = 8,
    LocalRam = 9,
    RemoteCache = 10,
    RemoteRam = 11,
    Persistent = 12,
    RemotePersistent = 13,
    Cxl = 14,
    RemoteCxl = 15,
    Io = 16,
    Uncached = 17,
    L1Miss = 18,
    L2Miss = 19,
    L3Miss = 20,
    Remote = 21,
}

impl Level {
    /// Its name in reports, which never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::L1 => "L1",
            Self::FillBuffer => "LFB",
            Self::L2 => "L2",
            Self::L2MissBuffer => "L2 miss buffer",
            Self::L3 => "L3",
            Self::L4 => "L4",
            Self::PeerCache => "peer cache",
            Self::MemorySideCache => "memory-side cache",
            Self::LocalRam => "local RAM",
            Self::RemoteCache => "remote cache",
            Self::RemoteRam => "remote RAM",
            Self::Persistent => "local PMEM",
            Self::RemotePersistent => "remote PMEM",
            Self::Cxl => "CXL",
            Self::RemoteCxl => "remote CXL",
            Self::Io => "I/O",
            Self::Uncached => "uncached",
            Self::L1Miss => "L1 miss",
            Self::L2Miss => "L2 miss",
            Self::L3Miss => "L3 miss",
            Self::Remote => "remote",
        }
    }

    /// Whether the data lives on another node. A hit in a cache of this node does not tell.
    pub fn is_remote(self) -> Option<bool> {
        match self {
            Self::LocalRam | Self::Persistent | Self::Cxl => Some(false),
            Self::RemoteCache
            | Self::RemoteRam
            | Self::RemotePersistent
            | Self::RemoteCxl
            | Self::Remote => Some(true),
            _ => None,
        }
    }
}

/// Something that owns addresses.
#[derive(Clone, PartialEq, Message)]
pub struct Object {
    /// What accesses refer to it by.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// What sort it is.
    #[prost(enumeration = "ObjectKind", tag = 2)]
    pub kind: i32,
    /// A global's or a mapping's name.
    #[prost(string, tag = 3)]
    pub name: String,
    /// A global's file.
    #[prost(string, tag = 4)]
    pub path: String,
    /// For a heap site, the [`Stack`](super::Stack) node of its call to the allocator.
    #[prost(uint32, tag = 5)]
    pub stack: u32,
    /// That stack was not taken for these very blocks, but for others like them.
    #[prost(bool, tag = 6)]
    pub sampled: bool,
    /// A stack's [`Thread`](super::Thread).
    #[prost(uint32, tag = 7)]
    pub thread: u32,
    /// The size of a mapping that has neither a file nor a name of the kernel's.
    #[prost(uint64, optional, tag = 8)]
    pub anonymous_bytes: Option<u64>,
}

/// The sorts of [`Object`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Enumeration)]
#[repr(i32)]
pub enum ObjectKind {
    /// Memory of which no more is known than its mapping.
    Mapping = 0,
    /// A variable with a symbol.
    Global = 1,
    /// All blocks that one call allocated.
    Heap = 2,
    /// A thread's stack.
    Stack = 3,
}

/// The machine's NUMA nodes.
#[derive(Clone, PartialEq, Message)]
pub struct Topology {
    /// The nodes. Their ids may have gaps.
    #[prost(message, repeated, tag = 1)]
    pub nodes: Vec<Node>,
    /// The bytes of a cache line; 0 if unknown.
    #[prost(uint32, tag = 2)]
    pub line_size: u32,
    /// The bytes of a page; 0 if unknown.
    #[prost(uint32, tag = 3)]
    pub page_size: u32,
}

/// A NUMA node.
#[derive(Clone, PartialEq, Message)]
pub struct Node {
    /// The kernel's number for it.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// Its CPUs, of which it may have none.
    #[prost(uint32, repeated, tag = 2)]
    pub cpus: Vec<u32>,
}

/// The caches that a trace's accesses were run through.
#[derive(Clone, PartialEq, Message)]
pub struct Caches {
    /// The bytes of a line.
    #[prost(uint32, tag = 1)]
    pub line_size: u32,
    /// From the first level to the last.
    #[prost(message, repeated, tag = 2)]
    pub levels: Vec<CacheLevel>,
    /// The first level for instructions, if they and their branches were simulated too.
    #[prost(message, optional, tag = 3)]
    pub instructions: Option<CacheLevel>,
}

/// One level of [`Caches`].
#[derive(Clone, Copy, PartialEq, Message)]
pub struct CacheLevel {
    /// Its bytes.
    #[prost(uint64, tag = 1)]
    pub size: u64,
    /// The lines of a set.
    #[prost(uint32, tag = 2)]
    pub ways: u32,
}

/// How a thread's accesses since its last such event fared in the simulated [`Caches`].
#[derive(Clone, PartialEq, Message)]
pub struct Simulated {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// When they were added up.
    #[prost(uint64, tag = 2)]
    pub time_ns: u64,
    /// All accesses, by instruction and object.
    #[prost(message, repeated, tag = 3)]
    pub by_instruction: Vec<Served>,
    /// Those that missed the first level, by page.
    #[prost(message, repeated, tag = 4)]
    pub by_page: Vec<Served>,
    /// The fetches of instructions that missed the first level.
    #[prost(message, repeated, tag = 5)]
    pub fetches: Vec<Served>,
    /// The branches that were mispredicted.
    #[prost(message, repeated, tag = 6)]
    pub mispredicted: Vec<Mispredicted>,
    /// What calls have cost, if that was asked for.
    #[prost(message, repeated, tag = 7)]
    pub calls: Vec<SimulatedCalls>,
}

/// A row of [`Simulated`]: the calls from one place to one function.
#[derive(Clone, PartialEq, Message)]
pub struct SimulatedCalls {
    /// The [`Module`](super::Module) of the call or jump.
    #[prost(uint32, tag = 1)]
    pub module: u32,
    /// Its address in its module.
    #[prost(uint64, tag = 2)]
    pub address: u64,
    /// The module that it leads to.
    #[prost(uint32, tag = 3)]
    pub callee_module: u32,
    /// The address there.
    #[prost(uint64, tag = 4)]
    pub callee_address: u64,
    /// How many began.
    #[prost(uint64, tag = 5)]
    pub count: u64,
    /// With all that they called, in the order of [`Counter`](crate::costs::Counter). An access that reads and writes
    /// is a write.
    #[prost(uint64, repeated, tag = 6)]
    pub costs: Vec<u64>,
}

/// A row of [`Simulated`].
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Mispredicted {
    /// The branch's [`Module`](super::Module).
    #[prost(uint32, tag = 1)]
    pub module: u32,
    /// Its address in its module.
    #[prost(uint64, tag = 2)]
    pub address: u64,
    /// How often.
    #[prost(uint64, tag = 3)]
    pub times: u64,
}

/// A row of [`Simulated`].
#[derive(Clone, PartialEq, Message)]
pub struct Served {
    /// The instruction's [`Module`](super::Module).
    #[prost(uint32, tag = 1)]
    pub module: u32,
    /// The instruction's address in its module, or the page's run-time address.
    #[prost(uint64, tag = 2)]
    pub address: u64,
    /// The [`Object`]; 0 if none is known.
    #[prost(uint32, tag = 3)]
    pub object: u32,
    /// They load.
    #[prost(bool, tag = 4)]
    pub reads: bool,
    /// They store.
    #[prost(bool, tag = 5)]
    pub writes: bool,
    /// How many each level served, and then memory. Zeros at the end are left out.
    #[prost(uint64, repeated, tag = 6)]
    pub counts: Vec<u64>,
}

/// The pages that one process touched in one interval.
#[derive(Clone, PartialEq, Message)]
pub struct Touched {
    /// When the interval began. It is the same for all processes.
    #[prost(uint64, tag = 1)]
    pub start_ns: u64,
    /// When the pages were counted.
    #[prost(uint64, tag = 2)]
    pub end_ns: u64,
    /// The process.
    #[prost(uint32, tag = 3)]
    pub pid: u32,
    /// Its name.
    #[prost(string, tag = 4)]
    pub process: String,
    /// The bytes of a page.
    #[prost(uint32, tag = 5)]
    pub page_size: u32,
    /// The mappings of which any page was touched.
    #[prost(message, repeated, tag = 6)]
    pub regions: Vec<TouchedRegion>,
    /// How often the user had asked for a reset before the interval began.
    #[prost(uint32, tag = 7)]
    pub resets: u32,
    /// It was cut to less than half of its length, by a reset or the end.
    #[prost(bool, tag = 8)]
    pub short: bool,
}

/// One mapping of [`Touched`].
#[derive(Clone, PartialEq, Message)]
pub struct TouchedRegion {
    /// Its file's path, a name in brackets, or nothing.
    #[prost(string, tag = 1)]
    pub path: String,
    /// Its first address.
    #[prost(uint64, tag = 2)]
    pub start: u64,
    /// Its bytes.
    #[prost(uint64, tag = 3)]
    pub size: u64,
    /// The pages that were touched.
    #[prost(uint64, tag = 4)]
    pub pages: u64,
    /// The pages that are in memory.
    #[prost(uint64, tag = 5)]
    pub resident_pages: u64,
    /// It has huge pages, each of which counts whole.
    #[prost(bool, tag = 6)]
    pub huge: bool,
}

/// What one memory controller did since its last such event, for the whole machine.
#[derive(Clone, PartialEq, Message)]
pub struct Traffic {
    /// When it was read.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// Its PMU.
    #[prost(string, tag = 2)]
    pub name: String,
    /// The CPU that stands for its socket.
    #[prost(uint32, tag = 3)]
    pub cpu: u32,
    /// The 64-byte lines that it read.
    #[prost(uint64, tag = 4)]
    pub reads: u64,
    /// Those that it wrote.
    #[prost(uint64, tag = 5)]
    pub writes: u64,
}
