//! What the kernel reports, in a form that no longer depends on how the event was opened.

use std::ops::Range;

use coreglass_linux::procfs::Mapping;
use coreglass_memory::DataSource;
use coreglass_model::event::{Cut, LossCause};
pub use coreglass_recorder::modules::FileIdentity;
use coreglass_runtimes::Calls;
use coreglass_symbols::unwind::Snapshot;

/// Something that happened to a thread.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// When, on the source's own clock; 0 for the state at the start.
    pub time_ns: u64,
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// What.
    pub body: Body,
}

/// The sorts of [`Record`].
#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// It was sampled.
    Sample(Box<RawSample>),
    /// It mapped memory.
    Map(Box<Map>),
    /// It got a new name, or a new program.
    Name {
        /// The name.
        name: String,
        /// Whether by `exec`, which empties the address space.
        exec: bool,
    },
    /// It was created: as a process if its pid differs from its parent's.
    Fork {
        /// The process that created it.
        parent_pid: u32,
        /// The thread that created it.
        parent_tid: u32,
    },
    /// It ended.
    Exit,
    /// The recorder has read its process's command line, after an `exec` or on attaching.
    Command(String),
    /// The recorder has learnt how its process ended, as `wait` has that.
    Status(i32),
    /// It left the CPU.
    SwitchOut {
        /// It could have run on.
        preempted: bool,
    },
    /// It left the CPU for a moment, so that the recorder could take a [`Reading`].
    Pause,
    /// It came back onto a CPU.
    SwitchIn,
    /// The recorder changed its ordinary timer; no thread is meant.
    Timer {
        /// How long a new thread now runs before its first sample.
        period_ns: u64,
    },
    /// The recorder began or ended a burst of samples; no thread is meant.
    Burst {
        /// Which of the two.
        is_on: bool,
        /// The time between its samples, on average.
        period_ns: u64,
    },
    /// Samples of time were left out, and later ones weigh more for them; no thread is meant.
    Thinned {
        /// How many.
        count: u64,
    },
    /// Records were lost; no thread is meant.
    Lost {
        /// How many.
        count: u64,
        /// Why.
        cause: LossCause,
    },
}

/// A sample before unwinding. All addresses are run-time ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RawSample {
    /// The id of its [`Source`](coreglass_model::event::Source).
    pub source: u32,
    /// The kernel's id of the event that took it.
    pub event_id: u64,
    /// The sampled instruction.
    pub address: u64,
    /// Whether that is the kernel's.
    pub in_kernel: bool,
    /// The hardware vouches for the address.
    pub exact: bool,
    /// Whether its stacks are from a later moment than its address.
    pub skid: Skid,
    /// It stands for the code that called the function of its address.
    pub is_for_caller: bool,
    /// Its thread is about to leave the CPU.
    pub is_switch: bool,
    /// The kernel's id of each event of its group, with all that this has counted so far.
    pub counts: Vec<(u64, u64)>,
    /// How much the source counted since its last sample.
    pub weight: u64,
    /// The CPU.
    pub cpu: Option<u32>,
    /// The kernel's own stack: the interrupted address, then return addresses.
    pub kernel_chain: Vec<u64>,
    /// The same for user code, as the kernel found it by frame pointers.
    pub user_chain: Vec<u64>,
    /// User registers and stack.
    pub snapshot: Option<Snapshot>,
    /// What to say if there is neither a snapshot nor a user chain, or the chain is doubtful.
    pub without_snapshot: Cut,
    /// The fields that hardware fills in for a load or a store.
    pub access: Option<RawAccess>,
    /// What its interpreter was running.
    pub reading: Option<Box<Reading>>,
}

/// The calls that an interpreter keeps off the stack, as read just after a sample while its thread stood still.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// The calls.
    pub calls: Calls,
    /// When they were read.
    pub during_ns: Range<u64>,
    /// The addresses of the words in the sample's copy of the stack that had changed by then.
    pub changed: Vec<u64>,
}

/// When a sample's stacks were taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Skid {
    /// At its address.
    #[default]
    None,
    /// At a later interrupt, whose address starts each chain.
    Interrupt,
    /// The same, but the user chain is from branch records, and starts at the last call's target.
    BranchRecords,
}

/// What a sample says of data. A number that is unknown is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RawAccess {
    /// Its address.
    pub address: u64,
    /// What the access was, and what served it.
    pub source: DataSource,
    /// How long that took.
    pub latency_cycles: u32,
    /// Its physical address.
    pub physical_address: u64,
}

/// Mapped memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Map {
    /// Its first address.
    pub start: u64,
    /// The address past its last.
    pub end: u64,
    /// Where in the file it starts.
    pub offset: u64,
    /// Which file.
    pub file: FileIdentity,
    /// It belongs to the kernel.
    pub in_kernel: bool,
    /// It is code.
    pub executable: bool,
    /// It may be read or run.
    pub accessible: bool,
}

impl From<Mapping> for Map {
    fn from(
        Mapping { start, end, offset, inode, path, executable, readable, .. }: Mapping,
    ) -> Self {
        let file = FileIdentity { path, build_id: Vec::new(), inode };
        Self {
            start,
            end,
            offset,
            file,
            in_kernel: false,
            executable,
            accessible: readable || executable,
        }
    }
}

impl Record {
    /// About how much memory it holds.
    pub fn footprint(&self) -> usize {
        size_of::<Self>()
            + match &self.body {
                Body::Sample(sample) => {
                    size_of::<RawSample>()
                        + 16 * sample.counts.len()
                        + 8 * (sample.kernel_chain.len() + sample.user_chain.len())
                        + sample.snapshot.as_ref().map_or(0, |snapshot| snapshot.stack.len())
                }
                Body::Map(map) => size_of::<Map>() + map.file.path.as_os_str().len(),
                Body::Name { name: text, .. } | Body::Command(text) => text.len(),
                _ => 0,
            }
    }
}
