//! Adds up what each call costs, with all that it calls, while caches and branches are simulated.
//!
//! Fragments then end at each call and before each function, so a thread changes its function only between
//! records. The simulator leaves a [`Mark`] in the batch of accesses there. The caches' thread, which alone
//! knows the misses, keeps the stacks and the sums.

use coreglass_model::costs::{Costs, Counter};
use coreglass_model::event::{Simulated, SimulatedCalls};
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use super::tally::ROWS_PER_EVENT;
use crate::Output;

/// Of a longer chain of tail calls, as in an interpreter, only the first and the latest get the costs of the rest.
const LONGEST_CHAIN: usize = 8;
/// The places of a table that spares most lookups of a call's sum.
const RECENT: usize = 1024;

/// A call's site and its function.
type Edge = (Frame, Frame);

/// A `slot` is the address of a return address.
#[derive(Clone, Copy)]
pub enum Transfer {
    Call {
        edge: Edge,
        slot: u64,
    },
    /// A function is entered with no call, by a jump or a signal.
    Jump {
        edge: Edge,
        slot: u64,
    },
    Return {
        slot: u64,
    },
    /// The batch ends.
    None,
}

/// The counts that do not depend on the caches. Sums of them wrap, which is quickest.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Done {
    /// Instructions, reads, writes and conditional branches.
    steps: [u64; 4],
    /// Mispredicted conditional branches, computed branches, and those of them that were mispredicted.
    branches: [u64; 3],
}

impl Done {
    #[inline(always)]
    pub fn add_steps(&mut self, more: [u64; 4]) {
        self.steps = std::array::from_fn(|index| self.steps[index].wrapping_add(more[index]));
    }

    #[inline(always)]
    pub fn add_branches(&mut self, more: [u64; 3]) {
        self.branches = std::array::from_fn(|index| self.branches[index].wrapping_add(more[index]));
    }

    #[inline(always)]
    fn costs(&self) -> Costs {
        let Self { steps: [ir, dr, dw, bc], branches: [bcm, bi, bim] } = *self;
        Costs::from_values(&[ir, dr, dw, 0, 0, 0, 0, 0, 0, bc, bcm, bi, bim])
    }
}

pub struct Mark {
    /// So many of the batch's accesses come before it.
    pub accesses: usize,
    /// Since the mark before.
    pub done: Done,
    pub transfer: Transfer,
}

/// The calls of one edge.
struct Sum {
    edge: Edge,
    count: u64,
    /// The thread's costs at the end of each call, less those at the start of each, open ones included.
    costs: Costs,
}

impl Sum {
    #[inline(always)]
    fn begin(&mut self, now: &Costs) {
        self.costs = self.costs.wrapping_sub(now);
    }

    #[inline(always)]
    fn end(&mut self, now: &Costs) {
        self.costs = self.costs.wrapping_add(now);
    }
}

struct OpenCall {
    /// Its index among the sums.
    sum: usize,
    slot: u64,
}

/// One thread's calls.
#[derive(Default)]
pub struct Inclusive {
    /// All that the thread has done.
    pub costs: Costs,
    stack: Vec<OpenCall>,
    indices: HashMap<Edge, usize>,
    recent: Vec<usize>,
    sums: Vec<Sum>,
}

impl Inclusive {
    pub fn pass(&mut self, mark: &Mark) {
        self.costs = self.costs.wrapping_add(&mark.done.costs());
        match mark.transfer {
            Transfer::Call { edge, slot } => {
                self.close(|open| open <= slot);
                self.open(edge, slot);
            }
            Transfer::Jump { edge, slot } => {
                self.close(|open| open < slot);
                let chain = || self.stack.iter().rev().take_while(|call| call.slot == slot);
                if chain().next().is_some_and(|call| self.sums[call.sum].edge.1 == edge.1) {
                    // It is a loop that starts with the function.
                    return;
                } else if chain().count() >= LONGEST_CHAIN {
                    let oldest = self.stack.remove(self.stack.len() + 1 - LONGEST_CHAIN);
                    self.sums[oldest.sum].end(&self.costs);
                }
                self.open(edge, slot);
            }
            Transfer::Return { slot } => self.close(|open| open <= slot),
            Transfer::None => {}
        }
    }

    #[inline(always)]
    fn open(&mut self, edge: Edge, slot: u64) {
        self.recent.resize(RECENT, 0);
        let sum = &mut self.recent[(edge.0.address ^ edge.1.address >> 4) as usize % RECENT];
        if self.sums.get(*sum).is_none_or(|sum| sum.edge != edge) {
            *sum = *self.indices.entry(edge).or_insert_with(|| {
                self.sums.push(Sum { edge, count: 0, costs: Costs::default() });
                self.sums.len() - 1
            });
        }
        self.sums[*sum].count += 1;
        self.sums[*sum].begin(&self.costs);
        self.stack.push(OpenCall { sum: *sum, slot });
    }

    #[inline(always)]
    fn close(&mut self, is_over: impl Fn(u64) -> bool) {
        while let Some(call) = self.stack.pop_if(|call| is_over(call.slot)) {
            self.sums[call.sum].end(&self.costs);
        }
    }

    /// Writes what calls have cost since the last time, those that go on included.
    pub fn flush(&mut self, thread: u32, output: &Output) {
        self.stack.iter().for_each(|call| self.sums[call.sum].end(&self.costs));
        let used = self.sums.iter_mut().filter(|sum| sum.count + sum.costs[Counter::Ir] > 0);
        let rows =
            Vec::from_iter(used.map(|Sum { edge: (site, callee), count, costs }| SimulatedCalls {
                module: site.module,
                address: site.address,
                callee_module: callee.module,
                callee_address: callee.address,
                count: std::mem::take(count),
                costs: std::mem::take(costs).values().into(),
            }));
        self.stack.iter().for_each(|call| self.sums[call.sum].begin(&self.costs));
        for rows in rows.chunks(ROWS_PER_EVENT) {
            let (time_ns, calls) = (output.now_ns(), rows.into());
            output.write(Simulated { thread, time_ns, calls, ..Simulated::default() });
        }
    }
}
