//! Tells a loop over arrays, which vectors could speed up, from one that they could not.

use coreglass_model::event::Arch;

use super::{Effect, Expression, Operand, Operation};
use crate::{Category, Class, Flow, decode_all};

/// A longer step, as a multiple of what is accessed, does not go through neighbouring values.
const LONGEST_STEP: u64 = 8;

fn bit(register: u8) -> u32 {
    1 << (register % 32)
}

fn registers(operand: &Operand) -> u32 {
    operand.base.map_or(0, bit) | operand.index.map_or(0, |term| bit(term.register))
}

/// The register that an instruction moves on by a constant, and how far.
fn step(effect: &Effect) -> Option<(u8, u64)> {
    let (register, by) = match (effect.moves, effect.assigns) {
        (Some(step), _) => step,
        (_, Some((own, Expression::Sum(Operand { base, index: None, offset, .. }), _)))
            if base == Some(own) =>
        {
            (own, i64::from(offset as i32))
        }
        _ => return None,
    };
    (by != 0).then_some((register, by.unsigned_abs()))
}

fn stepped(effect: &Effect) -> u32 {
    step(effect).map_or(0, |(register, _)| bit(register))
}

fn takes_long_steps(access: &Operand, effects: &[Effect]) -> bool {
    effects.iter().filter_map(step).any(|(register, by)| {
        let shift =
            access.index.filter(|index| index.register == register).map(|index| index.shift);
        let shift = shift.or((access.base == Some(register)).then_some(0));
        shift.is_some_and(|shift| by << shift > LONGEST_STEP * u64::from(access.size))
    })
}

/// Whether `body`, a loop of one block, works on one value at a time, steps evenly through memory,
/// and carries nothing from round to round in general registers but counters and plain sums.
pub fn is_sweep(arch: Arch, body: &[u8], start: u64) -> bool {
    let (mut effects, mut has_floats) = (Vec::new(), false);
    for instruction in
        decode_all(arch, body, start).filter(|next| !matches!(next.flow, Flow::Branch(_)))
    {
        // Compilers clear and copy a scalar float with an instruction on its whole register.
        let is_plain = match instruction.class {
            Class::Scalar => instruction.category != Category::Divide,
            Class::Memory => instruction.category == Category::Move,
            Class::Vector(_) => {
                !instruction.has_memory_operand
                    && matches!(instruction.category, Category::Move | Category::Logic)
            }
            other => matches!(other, Class::ScalarFloat | Class::Nop),
        };
        has_floats |=
            instruction.class == Class::ScalarFloat && instruction.category != Category::Compare;
        if !is_plain {
            return false;
        }
        effects.push(Effect::of(
            arch,
            &body[instruction.address.wrapping_sub(start) as usize..],
            instruction.address,
        ));
    }
    let all = |of: &dyn Fn(&Effect) -> u32| effects.iter().fold(0, |all, effect| all | of(effect));
    let otherwise_changed = all(&|instruction| instruction.changed & !stepped(instruction));
    // By register: it follows a counter; it is that or constant; it still holds the last round's value.
    let mut counting = all(&stepped) & !otherwise_changed;
    let (mut even, mut carried, mut sweeps) = (!otherwise_changed, otherwise_changed, false);
    let mut stores = false;
    for effect in &effects {
        for access in effect.accesses.iter().flatten() {
            if registers(access) & !even != 0 || takes_long_steps(access, &effects) {
                return false;
            }
            sweeps |= registers(access) & counting != 0;
            stores |= access.writes;
        }
        let changed = effect.changed & otherwise_changed;
        let (inputs, only_gathers) = match effect.assigns {
            Some((_, Expression::Loaded { .. }, _)) => (0, false),
            Some((own, Expression::Sum(sum), _)) => (
                registers(&sum),
                sum.base == Some(own) && sum.index.is_none_or(|term| term.register != own),
            ),
            Some((_, Expression::Apply(operation, left, right), _)) => (
                bit(left.register) | registers(&right),
                !matches!(operation, Operation::Multiply | Operation::ShiftRight),
            ),
            // Of the operations that are not modelled, those with memory are nearly all sums.
            None => (changed, effect.accesses[0].is_some()),
        };
        if changed != 0 && inputs & carried & !(if only_gathers { changed } else { 0 }) != 0 {
            return false;
        }
        let is_even =
            matches!(effect.assigns, Some((_, Expression::Sum(_), _))) && inputs & !even == 0;
        let set = |all: u32, is_set: bool| if is_set { all | changed } else { all & !changed };
        (even, counting) = (set(even, is_even), set(counting, is_even && inputs & counting != 0));
        carried = set(carried, inputs & carried != 0);
    }
    // A sum that is stored as it grows is a chain, and a loop with no result is a search.
    sweeps && if carried != 0 { !stores } else { stores || has_floats }
}
