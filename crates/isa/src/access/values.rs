//! What a register held at any point of a block, given what all hold at one point.

use super::effect::{Effect, Expression, Operand, Term, extend};
use crate::Registers;

/// How many instructions a value is followed through.
const MAX_DEPTH: u32 = 8;

/// A thread at the moment of a sample.
pub struct State<'a> {
    /// Its registers.
    pub registers: &'a Registers,
    /// Its stack, from the stack pointer up.
    pub stack: &'a [u8],
    /// Reads so many bytes of its memory as they are now, which is some time later.
    pub read_later: &'a dyn Fn(u64, usize) -> Vec<u8>,
    /// Whether there is data at an address.
    pub is_mapped: &'a dyn Fn(u64) -> bool,
}

#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub effects: &'a [Effect],
    /// The state is that after this many of them.
    pub done: usize,
    pub state: &'a State<'a>,
    /// Memory that the sample lacks may be read as it is now.
    pub trusts_later_memory: bool,
}

impl Values<'_> {
    /// The operand's address just before instruction `at`.
    pub fn address(&self, at: usize, operand: &Operand) -> Option<u64> {
        self.sum(at, operand, MAX_DEPTH)
    }

    fn sum(&self, at: usize, operand: &Operand, depth: u32) -> Option<u64> {
        if operand.incomplete || operand.thread_local {
            return None;
        }
        let mut terms = operand.base.map(Term::whole).into_iter().chain(operand.index);
        terms.try_fold(operand.offset, |sum, term| {
            Some(sum.wrapping_add(self.term(at, term, depth)?))
        })
    }

    fn term(&self, at: usize, term: Term, depth: u32) -> Option<u64> {
        let value = self.by_undoing(at, term.register);
        Some(term.of(value.or_else(|| self.by_computing(at, term.register, depth))?))
    }

    /// From the sampled value, if all that happened to it between then and `at` is constant moves.
    fn by_undoing(&self, at: usize, register: u8) -> Option<u64> {
        let between = &self.effects[at.min(self.done)..at.max(self.done)];
        let mut moved = 0i64;
        for effect in between.iter().filter(|effect| effect.changes(register)) {
            moved = moved.wrapping_add(effect.moves.filter(|&(moved, _)| moved == register)?.1);
        }
        let step = if at < self.done { moved.wrapping_neg() } else { moved };
        Some(self.state.registers.get(register.into())?.wrapping_add_signed(step))
    }

    /// From the last instruction before `at` that set it.
    fn by_computing(&self, at: usize, register: u8, depth: u32) -> Option<u64> {
        let depth = depth.checked_sub(1)?;
        let at = self.effects[..at].iter().rposition(|effect| effect.changes(register))?;
        let effect = &self.effects[at];
        let (_, expression, bits) = effect.assigns.filter(|&(set, ..)| set == register)?;
        let value = match expression {
            Expression::Sum(operand) => self.sum(at, &operand, depth)?,
            Expression::Apply(operation, left, right) => {
                operation.apply(self.term(at, left, depth)?, self.sum(at, &right, depth)?)
            }
            Expression::Loaded { signed } => {
                let source = effect.accesses[0].filter(|source| (1..=8).contains(&source.size))?;
                if self.is_stored_to_since(at, &source) {
                    return None;
                }
                let value = self.load(self.sum(at, &source, depth)?, source.size.into())?;
                extend(value, source.size as u8 * 8, signed)
            }
        };
        Some(extend(value, bits, false))
    }

    fn load(&self, address: u64, size: usize) -> Option<u64> {
        let State { registers, stack, read_later, .. } = self.state;
        let offset = usize::try_from(address.wrapping_sub(registers.stack_pointer()?)).ok()?;
        let mut bytes = match stack.get(offset..).and_then(|rest| rest.get(..size)) {
            Some(copied) => copied.to_vec(),
            None if self.trusts_later_memory => read_later(address, size),
            None => return None,
        };
        (bytes.len() == size).then(|| bytes.resize(8, 0))?;
        bytes.try_into().ok().map(u64::from_le_bytes)
    }

    /// Whether the memory that the sample shows is no longer, or not yet, what was loaded at `at`.
    fn is_stored_to_since(&self, at: usize, source: &Operand) -> bool {
        let between = &self.effects[at.min(self.done)..at.max(self.done)];
        let mut accesses = between.iter().flat_map(|effect| effect.accesses).flatten();
        accesses
            .any(|store| store.writes && (store.base, store.offset) == (source.base, source.offset))
    }
}
