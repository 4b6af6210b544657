//! What a process's code says about which function can have called which.

use std::sync::Arc;

use coreglass_isa::Flow;
use coreglass_symbols::unwind::CodeAt;
use foldhash::HashMap;

use super::function::Function;
use crate::convert::tasks::Process;

/// The cache is emptied when it holds this much code, which bounds its memory.
const MAX_CACHED_BYTES: usize = 8 << 20;
/// A search through calls or jumps gives up after this many functions.
const MAX_SEARCHED: usize = 16;
const LONGEST_CALL: u64 = 8;

/// Decoded functions, by module and run-time address.
#[derive(Default)]
pub struct Functions {
    decoded: HashMap<(u32, u64), Arc<Function>>,
    bytes: usize,
}

/// How a supposed call site is related to the frame above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// It calls that function, or one that jumps to it.
    Direct,
    /// Its target is computed, or the code cannot be read.
    Possible,
    /// It calls something else.
    Wrong,
    /// It is no call.
    NoCall,
}

pub struct Code<'a> {
    pub process: &'a Process,
    pub functions: &'a mut Functions,
}

impl Code<'_> {
    pub fn function(&mut self, at: u64) -> Option<Arc<Function>> {
        let CodeAt::File { key, binary, address } = self.process.code_at(at) else { return None };
        let of_symbol = || {
            binary
                .symbol(address)
                .map(|symbol| symbol.start..symbol.start.saturating_add(symbol.size))
        };
        let bounds = binary.function_bounds(address).or_else(of_symbol)?;
        let start = at.wrapping_sub(address).wrapping_add(bounds.start);
        if self.functions.bytes > MAX_CACHED_BYTES {
            *self.functions = Functions::default();
        }
        let Functions { decoded, bytes } = &mut *self.functions;
        let function = decoded.entry((key, start)).or_insert_with(|| {
            let code = binary.code(bounds);
            *bytes += code.len();
            Arc::new(Function::decode(binary.arch(), code, start))
        });
        function.range.contains(&at).then(|| function.clone())
    }

    /// Where the instruction at `site` leads.
    pub fn flow(&mut self, site: u64) -> Option<Flow> {
        Some(self.function(site)?.step_at(site)?.0)
    }

    /// `inner` is an address in the frame that `site` is said to have called.
    pub fn edge(&mut self, site: u64, inner: u64) -> Edge {
        match self.flow(site) {
            Some(Flow::Call(Some(target))) => self.edge_to(target, inner),
            Some(Flow::Call(None)) => Edge::Possible,
            None if self.may_be_call(site) => Edge::Possible,
            _ => Edge::NoCall,
        }
    }

    /// The same for a call that is known to have gone to `target`.
    pub fn edge_to(&mut self, target: u64, inner: u64) -> Edge {
        let Some(callee) = self.function(inner) else { return Edge::Possible };
        self.search(Some(target), &callee, |function| function.tail_calls.clone())
    }

    /// For a site in no known function, such as the padding before one that a pointer points to.
    fn may_be_call(&self, site: u64) -> bool {
        let CodeAt::File { binary, address, .. } = self.process.code_at(site) else { return true };
        let end = address.saturating_add(1);
        let before = binary.code(end.saturating_sub(LONGEST_CALL)..end);
        coreglass_isa::call_before(binary.arch(), before, end).is_some()
    }

    /// Whether `wanted` can run during a call of `target`.
    pub fn may_run(&mut self, target: Option<u64>, wanted: &Function) -> bool {
        let exits = |function: &Function| {
            let calls = function.calls.iter().map(|&(_, target)| target);
            calls.chain(function.tail_calls.iter().copied()).collect()
        };
        self.search(target, wanted, exits) != Edge::Wrong
    }

    fn search(
        &mut self,
        first: Option<u64>,
        wanted: &Function,
        exits: impl Fn(&Function) -> Vec<Option<u64>>,
    ) -> Edge {
        let (mut waiting, mut seen, mut edge) = (vec![first], Vec::new(), Edge::Wrong);
        while let Some(target) = waiting.pop() {
            if target.is_some_and(|target| wanted.range.contains(&target)) {
                return Edge::Direct;
            }
            let known = target.filter(|_| seen.len() < MAX_SEARCHED);
            match known.and_then(|target| self.function(target)) {
                None => edge = Edge::Possible,
                Some(function) if seen.contains(&function.range.start) => {}
                Some(function) => {
                    seen.push(function.range.start);
                    waiting.extend(exits(&function));
                }
            }
        }
        edge
    }
}
