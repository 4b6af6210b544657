//! The ways that control can take through one function's code.

use std::ops::Range;

use coreglass_isa::Flow;
use coreglass_model::event::Arch;
use coreglass_model::order::Order;
use foldhash::HashSet;

/// A function's instructions, at their run-time addresses.
pub struct Function {
    pub range: Range<u64>,
    steps: Vec<(u64, Flow)>,
    /// Each jump's target and source, as indices of `steps`, in order.
    jumps: Vec<(usize, usize)>,
    computed_jumps: Vec<usize>,
    /// The targets of its jumps to other functions; `None` for one that is computed.
    pub tail_calls: Vec<Option<u64>>,
    /// Each call's address and target.
    pub calls: Vec<(u64, Option<u64>)>,
}

impl Function {
    pub fn decode(arch: Arch, bytes: &[u8], start: u64) -> Self {
        let decoded = coreglass_isa::decode_all(arch, bytes, start);
        let steps = decoded.map(|instruction| (instruction.address, instruction.flow)).collect();
        let range = start..start.saturating_add(bytes.len() as u64);
        let (jumps, computed_jumps, tail_calls, calls) = Default::default();
        let mut function = Self { range, steps, jumps, computed_jumps, tail_calls, calls };
        for (source, &(address, flow)) in function.steps.iter().enumerate() {
            match flow {
                Flow::Call(target) => function.calls.push((address, target)),
                Flow::Jump(None) => {
                    function.computed_jumps.push(source);
                    function.tail_calls.push(None);
                }
                Flow::Jump(Some(target)) | Flow::Branch(target) => match function.index(target) {
                    Some(target) => function.jumps.push((target, source)),
                    None => function.tail_calls.push(Some(target)),
                },
                _ => {}
            }
        }
        function.jumps.order();
        function
    }

    fn index(&self, address: u64) -> Option<usize> {
        let after = self.steps.partition_point(|&(start, _)| start <= address);
        after.checked_sub(1).filter(|_| self.range.contains(&address))
    }

    /// Where the instruction that holds `address` leads, and the address after it.
    pub fn step_at(&self, address: u64) -> Option<(Flow, u64)> {
        let index = self.index(address)?;
        let end = self.steps.get(index + 1).map_or(self.range.end, |&(next, _)| next);
        Some((self.steps[index].1, end))
    }

    /// The instruction at `address` and those beside it, as many as it takes to set up a frame.
    pub fn around(&self, address: u64) -> Vec<u64> {
        let first = self.index(address).map_or(self.steps.len(), |index| index.saturating_sub(2));
        self.steps[first..].iter().take(4).map(|&(address, _)| address).collect()
    }

    fn goes_on(&self, index: usize) -> bool {
        matches!(self.steps[index].1, Flow::Next | Flow::Branch(_) | Flow::Call(_))
    }

    /// The instructions that can run just before this one.
    fn before(&self, index: usize) -> Vec<usize> {
        let first = self.jumps.partition_point(|&(target, _)| target < index);
        let jumps = self.jumps[first..].iter().take_while(|&&(target, _)| target == index);
        let previous = index.checked_sub(1).filter(|&previous| self.goes_on(previous));
        let sources = Vec::from_iter(previous.into_iter().chain(jumps.map(|&(_, source)| source)));
        // Code that nothing else leads to is a case of a switch.
        if sources.is_empty() && index > 0 { self.computed_jumps.clone() } else { sources }
    }

    /// Walks back from `address` on every path, as far as an instruction at which `stops` is true.
    /// Gives whether some path got to the function's start.
    pub fn walk_back(&self, address: u64, mut stops: impl FnMut(u64, Flow) -> bool) -> bool {
        let mut waiting = Vec::from_iter(self.index(address));
        let (mut seen, mut got_to_start) = (HashSet::default(), false);
        while let Some(index) = waiting.pop() {
            got_to_start |= index == 0;
            for earlier in self.before(index) {
                let (address, flow) = self.steps[earlier];
                if seen.insert(earlier) && !stops(address, flow) {
                    waiting.push(earlier);
                }
            }
        }
        got_to_start
    }

    /// Whether one call of it can run the instruction at `to` after that at `from`, or they are one.
    pub fn leads(&self, from: u64, to: u64) -> bool {
        let Some(from) = self.index(from) else { return false };
        let mut is_found = self.index(to) == Some(from);
        self.walk_back(to, |address, _| {
            is_found |= address == self.steps[from].0;
            is_found
        });
        is_found
    }
}
