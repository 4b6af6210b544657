//! Runs every load, store and fetch through simulated caches and every branch through a predictor, and says whose data it was.
//!
//! Each address space has two threads for this. Its [`Feed`] copies the logs to the first, in order
//! with the changes of mappings that give their addresses a meaning. That one finds each access's
//! address and owner and predicts the branches, and the second runs the caches. For a debugger, one thread keeps
//! the [`stores`] instead.

mod branches;
mod feed;
mod heap;
mod hierarchy;
mod inclusive;
mod owners;
mod ports;
mod simulator;
mod stores;
mod tally;
mod transfers;

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::thread::JoinHandle;

use coreglass_linux::procfs::Mapping;
use coreglass_symbols::data::{DataSpace, Objects};
use coreglass_symbols::elf::Binary;
use coreglass_symbols::stacks::{Frame, StackTree};
pub use feed::{AccessLog, Feed};
pub use heap::Allocators;
pub use stores::{Found, Write};

use crate::registers::Registers;
use crate::translate::{Passed, Script, Step};

/// What the simulators of all address spaces have in common.
#[derive(Default)]
pub struct Simulations {
    objects: Objects,
    stacks: StackTree,
    pub threads: Vec<JoinHandle<()>>,
}

/// A forked process's data, once its parent's simulator has got as far as the fork.
pub struct Inheritance(Receiver<DataSpace>);

/// What the simulator must know of a fragment.
pub struct Description {
    pub id: u32,
    pub epoch: u32,
    pub steps: Vec<Step>,
    /// Each step's address in the terms of the recording.
    pub places: Vec<Frame>,
    pub script: Script,
    /// It ends in a computed jump or call, whose target must be predicted.
    pub is_predicted: bool,
}

/// A mapping, with its module if it is code from a file.
type NewMapping = (Mapping, Option<(u32, Arc<Binary>)>);

/// Threads have their ids in the recording.
enum Job {
    Describe(Box<Description>),
    /// The cache has been emptied, and fragments are numbered afresh.
    ForgetFragments,
    Settle(hierarchy::Settling),
    Records {
        thread: u32,
        bytes: Vec<u8>,
    },
    /// The record of a thread that was stopped before it could finish it.
    Unfinished {
        thread: u32,
        fragment: u32,
        passed: Passed,
        /// It had begun the next step, a `rep` instruction or a gather.
        is_midway: bool,
        bytes: Vec<u8>,
        registers: Box<Registers>,
    },
    /// A thread has stopped, or goes on after that.
    Stop {
        thread: u32,
        address: u64,
        ticks: u64,
    },
    /// A thread runs the instruction at `address` next. So the cost of its last branch is known.
    Reach {
        thread: u32,
        address: u64,
    },
    ForgetHistory {
        thread: u32,
    },
    History {
        thread: u32,
        size: usize,
        reply: Sender<Vec<u8>>,
    },
    LastWrite {
        range: Range<u64>,
        reply: Sender<Found>,
    },
    Resume {
        thread: u32,
        stack_pointer: u64,
        fs_base: u64,
    },
    Map(Vec<NewMapping>),
    Unmap(Range<u64>),
    Bequeath(Sender<DataSpace>),
    End {
        thread: u32,
    },
    Flush,
}
