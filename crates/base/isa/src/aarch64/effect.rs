//! What an AArch64 instruction does to memory and to the general registers.
//!
//! The fields are read straight from the encoding, whose groups the Arm manual's chapter C4 gives.

use crate::access::{Effect, Expression, Operand, Operation, Term};
use crate::{field, signed_field};

/// As a base it is the stack pointer, and elsewhere mostly the zero register.
const SPECIAL: u8 = 31;

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn bit(self, at: u32) -> bool {
        self.0 >> at & 1 == 1
    }

    fn matches(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    fn register(self, at: u32) -> u8 {
        field(self.0, at, 5) as u8
    }

    /// The bit of [`Effect::changed`] for a field in which 31 is the zero register.
    fn changed(self, at: u32) -> u32 {
        1 << self.register(at) & !(1 << SPECIAL)
    }

    fn term(self, at: u32, shift: u32) -> Option<Term> {
        let register = Some(self.register(at)).filter(|&register| register != SPECIAL)?;
        Some(Term { shift: shift as u8, ..Term::whole(register) })
    }

    /// The second operand, by its `option` field.
    fn extended(self, shift: u32) -> Option<Term> {
        Some(Term {
            bits: 8 << field(self.0, 13, 2),
            signed: self.bit(15),
            ..self.term(16, shift)?
        })
    }

    fn at_base(self, size: u32, reads: bool) -> Operand {
        let base = Some(self.register(5));
        Operand { base, size: size as u16, reads, writes: !reads, ..Operand::default() }
    }
}

pub(crate) fn effect(bytes: &[u8], address: u64) -> Effect {
    let Some(word) = bytes.first_chunk().map(|bytes| Word(u32::from_le_bytes(*bytes))) else {
        return Effect::ANYTHING;
    };
    match field(word.0, 25, 4) {
        0b0100 | 0b0110 | 0b1100 | 0b1110 => load_or_store(word, address),
        0b0010 if word.bit(31) => scalable(word),
        // Of branches and system instructions, only the conditional ones are passed through.
        0b1010 | 0b1011 if word.matches(0x7c00_0000, 0x3400_0000) || word.0 >> 24 == 0x54 => {
            Effect::default()
        }
        // Hints and barriers.
        0b1010 | 0b1011 if word.matches(0xffff_e01f, 0xd503_201f) => Effect::default(),
        0b1010 | 0b1011 => Effect::ANYTHING,
        _ => arithmetic(word, address),
    }
}

fn load_or_store(word: Word, address: u64) -> Effect {
    let (size_field, is_vector) = (word.0 >> 30, word.bit(26));
    let loaded = |at, reads: bool| if reads && !is_vector { word.changed(at) } else { 0 };
    let (operand, changed, writeback) = match field(word.0, 28, 2) {
        // Lanes and whole registers of structures.
        0b00 if is_vector => {
            let changed = u32::from(word.bit(23)) << word.register(5);
            (word.at_base(0, word.bit(22)), changed, None)
        }
        // Exclusive, ordered, and compare-and-swap.
        0b00 => {
            let is_swap = word.bit(21) && (word.bit(23) || size_field < 2);
            let operand = word.at_base(1 << size_field, word.bit(22) || is_swap);
            let changed = loaded(0, word.bit(22) && !is_swap) | word.changed(10) | word.changed(16);
            (Operand { writes: operand.writes || is_swap, ..operand }, changed, None)
        }
        0b01 if !word.bit(24) => {
            let offset = address.wrapping_add_signed(4 * signed_field(word.0, 5, 19));
            let size = if is_vector { 4 << size_field } else { 4 << (size_field & 1) };
            let reads = size_field != 3;
            (Operand { offset, size, reads, ..Operand::default() }, loaded(0, reads), None)
        }
        // Unscaled acquire and release.
        0b01 if word.matches(0x0420_0c00, 0) => {
            let operand = word.at_base(1 << size_field, field(word.0, 22, 2) != 0);
            let offset = signed_field(word.0, 12, 9) as u64;
            (Operand { offset, ..operand }, loaded(0, operand.reads), None)
        }
        // Tags, copies and fills.
        0b01 => (Operand { incomplete: true, ..word.at_base(0, false) }, u32::MAX, None),
        0b10 => {
            let size = if is_vector { 4 << size_field } else { 4 << (size_field >> 1) };
            let operand = word.at_base(2 * size, word.bit(22));
            let step = signed_field(word.0, 15, 7) * i64::from(size);
            let offset = if field(word.0, 23, 2) == 1 { 0 } else { step as u64 };
            let changed = loaded(0, operand.reads) | loaded(10, operand.reads);
            (Operand { offset, ..operand }, changed, word.bit(23).then_some(step))
        }
        _ => return single_register(word),
    };
    with_writeback(word, operand, changed, writeback)
}

fn single_register(word: Word) -> Effect {
    let (size_field, is_vector, opcode) = (word.0 >> 30, word.bit(26), field(word.0, 22, 2));
    let scale = if is_vector { size_field | (opcode & 2) << 1 } else { size_field };
    let mut operand = word.at_base(1 << scale, if is_vector { word.bit(22) } else { opcode != 0 });
    let mut writeback = None;
    match (word.bit(24), word.bit(21), field(word.0, 10, 2)) {
        (true, ..) => operand.offset = u64::from(field(word.0, 10, 12)) << scale,
        (_, false, form) => {
            let step = signed_field(word.0, 12, 9);
            operand.offset = if form == 1 { 0 } else { step as u64 };
            writeback = (form & 1 == 1).then_some(step);
        }
        (_, true, 2) => operand.index = word.extended(if word.bit(12) { scale } else { 0 }),
        (_, true, 0) => {
            // `ldapr` lies among the atomic operations.
            let writes = field(word.0, 12, 4) != 0b1100;
            let operand = Operand { reads: true, writes, ..operand };
            return with_writeback(word, operand, word.changed(0), None);
        }
        // A signed pointer.
        _ => {
            let operand = Operand { incomplete: true, ..word.at_base(8, true) };
            return with_writeback(word, operand, u32::MAX, None);
        }
    }
    if !is_vector && (size_field, opcode) == (3, 2) {
        // A prefetch.
        return Effect::default();
    }
    let changed = if operand.reads && !is_vector { word.changed(0) } else { 0 };
    let value = Expression::Loaded { signed: opcode >= 2 };
    Effect {
        assigns: (changed != 0).then_some((
            word.register(0),
            value,
            if opcode == 3 { 32 } else { 64 },
        )),
        ..with_writeback(word, operand, changed, writeback)
    }
}

fn with_writeback(word: Word, operand: Operand, changed: u32, step: Option<i64>) -> Effect {
    let base = word.register(5);
    Effect {
        accesses: [Some(operand).filter(|operand| operand.reads || operand.writes), None],
        changed: changed | u32::from(step.is_some()) << base,
        assigns: None,
        moves: step.map(|step| (base, step)),
    }
}

/// SVE's loads and stores. An offset in vector lengths, or a vector of offsets, is left unknown.
fn scalable(word: Word) -> Effect {
    let (reads, form) = (word.0 >> 29 != 0b111, field(word.0, 13, 3));
    let is_contiguous = matches!(word.0 >> 29, 0b101 | 0b111);
    // The element's size in memory, which sign-extending loads give upside down.
    let (in_memory, in_register) = (field(word.0, 23, 2), field(word.0, 21, 2));
    let scale = if reads && in_memory > in_register { 3 - in_memory } else { in_memory };
    let mut operand = word.at_base(0, reads);
    match form {
        0b010 if is_contiguous => operand.index = word.term(16, scale),
        0b101 | 0b111 if is_contiguous && reads == (form == 0b101) && word.register(16) == 0 => {}
        _ => operand.incomplete = true,
    }
    with_writeback(word, operand, 0, None)
}

fn arithmetic(word: Word, address: u64) -> Effect {
    let (target, bits) = (word.register(0), if word.bit(31) { 64 } else { 32 });
    let is_general = matches!(field(word.0, 25, 4), 0b1000 | 0b1001 | 0b0101 | 0b1101);
    let expression = expression(word, address).filter(|_| is_general);
    let may_be_stack_pointer = !word.bit(29)
        && (word.matches(0x1f00_0000, 0x1100_0000)
            || word.matches(0x7f80_0000, 0x1200_0000)
            || word.matches(0x1fe0_0000, 0x0b20_0000));
    let is_move_out = word.matches(0x5f20_fc00, 0x1e20_0000)
        || word.matches(0xbfe0_ec00, 0x0e00_2c00)
        || field(word.0, 25, 4) == 0b0010;
    let is_comparison = word.matches(0x3fe0_0000, 0x3a40_0000);
    let changed = match may_be_stack_pointer {
        true => 1 << target,
        false if (is_general && !is_comparison) || is_move_out => word.changed(0),
        false => 0,
    };
    let moves = match expression {
        Some(Expression::Sum(Operand { base, index: None, offset, .. })) if bits == 64 => {
            (base == Some(target)).then_some((target, offset as i64))
        }
        _ => None,
    };
    let bits = if word.matches(0x1f00_0000, 0x1000_0000) { 64 } else { bits };
    let assigns = expression.map(|expression| (target, expression, bits));
    Effect { accesses: [None; 2], changed, assigns, moves }
}

fn expression(word: Word, address: u64) -> Option<Expression> {
    let (first, subtracts) = (word.register(5), word.bit(30));
    let constant = |offset| Operand { offset, ..Operand::default() };
    let only = |index| Operand { index, ..Operand::default() };
    let plus = |more: Operand| Expression::Sum(Operand { base: Some(first), ..more });
    let add_or_subtract = |second: Option<Term>| match subtracts {
        true => Expression::Apply(Operation::Subtract, Term::whole(first), only(second)),
        false => plus(only(second)),
    };
    let shifted_left = || word.term(16, field(word.0, 10, 6)).filter(|_| field(word.0, 21, 3) == 0);
    Some(if word.matches(0x1f00_0000, 0x1000_0000) {
        let distance = signed_field(word.0, 5, 19) << 2 | i64::from(field(word.0, 29, 2));
        Expression::Sum(constant(match word.bit(31) {
            true => (address & !0xfff).wrapping_add_signed(distance << 12),
            false => address.wrapping_add_signed(distance),
        }))
    } else if word.matches(0x1f80_0000, 0x1100_0000) {
        let amount = u64::from(field(word.0, 10, 12)) << if word.bit(22) { 12 } else { 0 };
        plus(constant(if subtracts { amount.wrapping_neg() } else { amount }))
    } else if word.matches(0x1fe0_0000, 0x0b20_0000) {
        add_or_subtract(word.extended(field(word.0, 10, 3)))
    } else if word.matches(0x1f00_0000, 0x0b00_0000) && first != SPECIAL {
        add_or_subtract(Some(shifted_left()?))
    } else if word.matches(0x7f00_03e0, 0x2a00_03e0) {
        // `mov`.
        Expression::Sum(only(Some(shifted_left()?)))
    } else if word.matches(0x7f00_0000, 0x0a00_0000) {
        Expression::Apply(Operation::And, word.term(5, 0)?, only(Some(shifted_left()?)))
    } else if word.matches(0x7f80_0000, 0x1200_0000) {
        Expression::Apply(Operation::And, word.term(5, 0)?, constant(simple_mask(word)?))
    } else if word.matches(0x3f80_0000, 0x1300_0000) {
        bit_field(word)?
    } else {
        return None;
    })
}

/// A logical immediate that is one run of ones, and not a repeated pattern.
fn simple_mask(word: Word) -> Option<u64> {
    let (rotation, ones) = (field(word.0, 16, 6), field(word.0, 10, 6) + 1);
    let run = u64::MAX >> (64 - ones);
    match word.bit(22) {
        true => Some(run.rotate_right(rotation)),
        false => (ones <= 32).then(|| (run as u32).rotate_right(rotation).into()),
    }
}

/// `ubfm` and `sbfm`, which shifts and extensions are made of.
fn bit_field(word: Word) -> Option<Expression> {
    let (rotation, top) = (field(word.0, 16, 6), field(word.0, 10, 6));
    let (width, signed) = (if word.bit(31) { 64 } else { 32u32 }, !word.bit(30));
    let low = Term { bits: top as u8 + 1, signed, ..word.term(5, 0)? };
    if rotation == 0 || rotation > top {
        let index = Some(Term { shift: (width.wrapping_sub(rotation) % width) as u8, ..low });
        return Some(Expression::Sum(Operand { index, ..Operand::default() }));
    }
    let distance = Operand { offset: rotation.into(), ..Operand::default() };
    (!signed).then_some(Expression::Apply(Operation::ShiftRight, low, distance))
}
