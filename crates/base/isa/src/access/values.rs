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

    /// Addresses that the operand is an unknown distance from: each part of it that may be a
    /// pointer, followed back through the additions that made it.
    pub fn anchors(&self, at: usize, operand: &Operand) -> Vec<u64> {
        let mut anchors = Vec::new();
        self.add_anchors(at, operand, 0, MAX_DEPTH, &mut anchors);
        anchors
    }

    fn add_anchors(&self, at: usize, sum: &Operand, offset: u64, depth: u32, out: &mut Vec<u64>) {
        let offset = offset.wrapping_add(sum.offset);
        let index = sum.index.filter(|index| *index == Term::whole(index.register));
        for register in sum.base.into_iter().chain(index.map(|index| index.register)) {
            if let Some(value) = self.term(at, Term::whole(register), depth) {
                out.push(value.wrapping_add(offset));
            } else if let Some((at, Expression::Sum(inner), 64)) =
                self.last_assignment(at, register)
                && depth > 0
            {
                self.add_anchors(at, &inner, offset, depth - 1, out);
            }
        }
        // A program that is not position-independent has a table's address as the constant.
        out.extend(sum.base.is_none().then_some(offset));
    }

    /// The last instruction before `at` that set the register, if what it did is known.
    fn last_assignment(&self, at: usize, register: u8) -> Option<(usize, Expression, u8)> {
        let at = self.effects[..at].iter().rposition(|effect| effect.changes(register))?;
        let (set, expression, bits) = self.effects[at].assigns?;
        (set == register).then_some((at, expression, bits))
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
        let (at, expression, bits) = self.last_assignment(at, register)?;
        let value = match expression {
            Expression::Sum(operand) => self.sum(at, &operand, depth)?,
            Expression::Apply(operation, left, right) => {
                operation.apply(self.term(at, left, depth)?, self.sum(at, &right, depth)?)
            }
            Expression::Loaded { signed } => {
                let source =
                    self.effects[at].accesses[0].filter(|source| (1..=8).contains(&source.size))?;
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
