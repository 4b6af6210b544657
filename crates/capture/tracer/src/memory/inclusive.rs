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
/// The counters that do not depend on the caches.
const PLAIN: [Counter; 7] =
    [Counter::Ir, Counter::Dr, Counter::Dw, Counter::Bc, Counter::Bcm, Counter::Bi, Counter::Bim];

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

pub struct Mark {
    /// So many of the batch's accesses come before it.
    pub accesses: usize,
    /// What has been done since the mark before, by [`PLAIN`].
    pub costs: [u64; PLAIN.len()],
    pub transfer: Transfer,
}

impl Mark {
    /// It takes the `costs`.
    pub fn new(accesses: usize, costs: &mut Costs, transfer: Transfer) -> Self {
        let costs = std::mem::take(costs);
        Self { accesses, costs: PLAIN.map(|counter| costs[counter]), transfer }
    }
}

struct OpenCall {
    /// Its index among the sums.
    sum: usize,
    slot: u64,
    /// The thread's costs when it was last charged.
    since: Costs,
}

/// One thread's calls.
#[derive(Default)]
pub struct Inclusive {
    /// All that the thread has done.
    pub costs: Costs,
    stack: Vec<OpenCall>,
    indices: HashMap<Edge, usize>,
    /// Each with its number of calls.
    sums: Vec<(Edge, u64, Costs)>,
}

impl Inclusive {
    pub fn pass(&mut self, mark: &Mark) {
        PLAIN.into_iter().zip(mark.costs).for_each(|(counter, cost)| self.costs.add(counter, cost));
        match mark.transfer {
            Transfer::Call { edge, slot } => {
                self.close(|open| open <= slot);
                self.open(edge, slot);
            }
            Transfer::Jump { edge, slot } => {
                self.close(|open| open < slot);
                let chain = || self.stack.iter().rev().take_while(|call| call.slot == slot);
                if chain().next().is_some_and(|call| self.sums[call.sum].0.1 == edge.1) {
                    // It is a loop that starts with the function.
                    return;
                } else if chain().count() >= LONGEST_CHAIN {
                    let oldest = self.stack.remove(self.stack.len() + 1 - LONGEST_CHAIN);
                    self.sums[oldest.sum].2.merge(&self.costs.since(&oldest.since));
                }
                self.open(edge, slot);
            }
            Transfer::Return { slot } => self.close(|open| open <= slot),
            Transfer::None => {}
        }
    }

    fn open(&mut self, edge: Edge, slot: u64) {
        let sum = *self.indices.entry(edge).or_insert_with(|| {
            self.sums.push((edge, 0, Costs::default()));
            self.sums.len() - 1
        });
        self.sums[sum].1 += 1;
        self.stack.push(OpenCall { sum, slot, since: self.costs });
    }

    fn close(&mut self, is_over: impl Fn(u64) -> bool) {
        while let Some(call) = self.stack.pop_if(|call| is_over(call.slot)) {
            self.sums[call.sum].2.merge(&self.costs.since(&call.since));
        }
    }

    /// Writes what calls have cost since the last time, those that go on included.
    pub fn flush(&mut self, thread: u32, output: &Output) {
        for call in &mut self.stack {
            let since = std::mem::replace(&mut call.since, self.costs);
            self.sums[call.sum].2.merge(&self.costs.since(&since));
        }
        let used = self.sums.iter_mut().filter(|(_, count, costs)| *count + costs[Counter::Ir] > 0);
        let rows = Vec::from_iter(used.map(|((site, callee), count, costs)| SimulatedCalls {
            module: site.module,
            address: site.address,
            callee_module: callee.module,
            callee_address: callee.address,
            count: std::mem::take(count),
            costs: std::mem::take(costs).values().into(),
        }));
        for rows in rows.chunks(ROWS_PER_EVENT) {
            let (time_ns, calls) = (output.now_ns(), rows.into());
            output.write(Simulated { thread, time_ns, calls, ..Simulated::default() });
        }
    }
}
