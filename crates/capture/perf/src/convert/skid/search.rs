//! Chooses among the stacks that a precise sample's registers and chain can be read as.

use coreglass_isa::{Flow, Roles};
use coreglass_model::event::Cut;
use coreglass_symbols::unwind::{CodeAt, Snapshot, Unwinder, is_sigreturn};

use super::code::{Code, Edge};
use super::{MAX_DEPTH, callers_by_owner};
use crate::convert::samples::{Stack, walk_chain};
use crate::convert::tasks::{Process, Region};
use crate::record::{RawSample, Skid};

/// The module, or the generated function, that holds an address.
fn owner(process: &Process, address: u64) -> (Option<u32>, Option<u64>) {
    match process.regions.get(address) {
        Some(Region::File { module, .. }) => (Some(module.description.id), None),
        _ => (None, process.jit.as_ref().and_then(|jit| Some(jit.function(address)?.symbol.start))),
    }
}

pub struct Search<'a> {
    pub raw: &'a RawSample,
    pub code: Code<'a>,
    pub unwinder: &'a mut Unwinder,
}

impl Search<'_> {
    /// The sampled instruction's callers, if they can be known. `later` is the interrupt's stack.
    pub fn callers(&mut self) -> Option<Stack> {
        let Some(snapshot) = &self.raw.snapshot else { return self.by_chain() };
        let interrupted = self.raw.user_chain.first().filter(|_| self.raw.skid == Skid::Interrupt);
        let later = interrupted.filter(|_| fits_chain(snapshot, &self.raw.user_chain));
        let later = later.map(|&at| self.unwind(snapshot, at));
        let later = later.filter(|later| self.is_credible(later, 0));
        let is_sure = later.as_ref().is_some_and(|later| self.starts_directly(&later.frames));
        let own = self.by_registers(snapshot);
        let is_own_sure = own.as_ref().is_some_and(|own| self.is_called_directly(own));
        let found = match later.filter(|_| is_sure || !is_own_sure) {
            Some(later) => self.rewind(later).map(|rewound| match own {
                // In a recursion both fit, and the deeper may count one call twice.
                Some(own) if is_own_sure && self.repeats(&rewound, &own) => own,
                _ => rewound,
            }),
            None => own,
        };
        found.or_else(|| interrupted.and_then(|_| self.by_chain()))
    }

    fn starts_directly(&mut self, frames: &[u64]) -> bool {
        matches!(*frames, [inner, site, ..] if self.code.edge(site, inner) == Edge::Direct)
    }

    fn is_called_directly(&mut self, callers: &Stack) -> bool {
        callers.frames.first().is_some_and(|&site| self.starts_directly(&[self.raw.address, site]))
    }

    /// Whether `deep` is `shallow` with more calls of the sampled function by itself.
    fn repeats(&mut self, deep: &Stack, shallow: &Stack) -> bool {
        let more = deep.frames.strip_suffix(&shallow.frames[..]);
        let function = self.code.function(self.raw.address);
        more.zip(function)
            .is_some_and(|(more, function)| more.iter().all(|site| function.range.contains(site)))
    }

    fn by_chain(&mut self) -> Option<Stack> {
        let mut later = walk_chain(self.raw, self.code.process, self.unwinder);
        if later.frames.is_empty() {
            return None;
        } else if self.raw.skid == Skid::BranchRecords {
            let edge = self.code.edge_to(later.frames[0], self.raw.address);
            let frames = self.code.settle(self.raw.address, &later.frames[1..], edge)?;
            return Some(Stack { frames, ..later });
        }
        let around = self.code.function(later.frames[0]).map(|inner| inner.around(later.frames[0]));
        let lacks_frame = |at| self.unwinder.lacks_frame(self.code.process.code_at(at));
        let may_lack_frame = around.into_iter().flatten().any(lacks_frame);
        if !self.code.mend_chain(&mut later.frames, may_lack_frame) {
            later = Stack { frames: later.frames[..1].to_vec(), cut: Cut::ChainEnds };
        }
        self.rewind(later)
    }

    fn rewind(&mut self, later: Stack) -> Option<Stack> {
        let sampled = self.raw.address;
        let frames = match self.code.function(sampled) {
            Some(function) => self.code.rewind(sampled, &function, &later.frames),
            None => callers_by_owner(sampled, &later.frames, |at| owner(self.code.process, at)),
        };
        Some(Stack { frames: frames?, ..later })
    }

    /// Unwinds as if the registers were those just after the sampled instruction.
    fn by_registers(&mut self, snapshot: &Snapshot) -> Option<Stack> {
        let sampled = self.raw.address;
        let function = self.code.function(sampled).filter(|_| self.raw.exact);
        let stack = match function.and_then(|function| function.step_at(sampled)) {
            Some((Flow::Next, next)) => self.unwind(snapshot, next),
            Some((Flow::Call(_), _)) => self.unwind(&popped(snapshot)?, sampled),
            // Its frame is gone.
            Some((Flow::Return, _)) => return None,
            _ => self.unwind(snapshot, sampled),
        };
        if stack.frames.len() == 1 {
            let is_generated = !matches!(self.code.process.code_at(sampled), CodeAt::File { .. });
            let is_sure = is_generated && stack.cut != Cut::Whole || self.is_root(sampled);
            return is_sure.then_some(Stack { frames: Vec::new(), ..stack });
        }
        self.is_credible(&stack, 1).then_some(())?;
        let edge = self.code.edge(stack.frames[1], sampled);
        Some(Stack { frames: self.code.settle(sampled, &stack.frames[1..], edge)?, ..stack })
    }

    fn unwind(&mut self, snapshot: &Snapshot, from: u64) -> Stack {
        let (mut snapshot, mut frames) = (snapshot.clone(), Vec::new());
        snapshot.registers.instruction = from;
        let chain = &self.raw.user_chain;
        let walk = if fits_chain(&snapshot, chain) { &chain[..] } else { &[] };
        let code_at = |at| self.code.process.code_at(at);
        let cut = self.unwinder.unwind(&snapshot, walk, code_at, &mut frames).cut;
        Stack { frames, cut }
    }

    fn is_root(&mut self, address: u64) -> bool {
        self.unwinder.reaches_root(&[address], |at| self.code.process.code_at(at))
    }

    /// Whether the frames from `depth` on can be a real stack. Unwinding with registers from another
    /// place takes stale or arbitrary words for return addresses.
    fn is_credible(&mut self, Stack { frames, cut }: &Stack, depth: usize) -> bool {
        let Some(&last) = frames.last() else { return false };
        for pair in frames.windows(2).skip(depth).take(MAX_DEPTH) {
            match self.code.edge(pair[1], pair[0]) {
                Edge::Direct | Edge::Possible => {}
                _ if is_sigreturn(self.code.process.code_at(pair[1])) => return true,
                // Go starts a goroutine with a return address that no call has pushed.
                Edge::NoCall if pair[1] == last && self.is_root(last) => {}
                _ => return false,
            }
        }
        match cut {
            _ if frames.len() > MAX_DEPTH || self.is_root(last) => true,
            // A zero in the place of a return address looks like the end of a stack.
            Cut::Whole => frames.len() > 3,
            Cut::CopyTooSmall | Cut::UntouchedPage => {
                frames.len() > 3 || self.starts_directly(frames)
            }
            _ => false,
        }
    }
}

/// Whether the frame pointer can be the one that the kernel walked the chain from.
fn fits_chain(snapshot: &Snapshot, chain: &[u64]) -> bool {
    let (first, word) =
        (snapshot.registers.frame_pointer(), Roles::of(snapshot.registers.arch).word);
    let records = std::iter::successors(first, |&record| snapshot.word_at(record));
    let returns = records.map_while(|record| snapshot.word_at(record.wrapping_add(word)));
    returns.zip(chain.iter().skip(1)).all(|(ours, &theirs)| ours == theirs)
}

/// Undoes the push of a call.
fn popped(snapshot: &Snapshot) -> Option<Snapshot> {
    let mut registers = snapshot.registers.clone();
    let Roles { stack_pointer, word, .. } = Roles::of(registers.arch);
    registers.set(stack_pointer, registers.stack_pointer()?.checked_add(word));
    Some(Snapshot { registers, stack: snapshot.stack.get(word as usize..)?.to_vec(), ..*snapshot })
}
