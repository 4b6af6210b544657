//! Tells a loop over arrays, which vectors could speed up, from one that they could not.

use coreglass_model::event::Arch;

use super::{Effect, Expression, Operand, Operation};
use crate::{Category, Class, Flow, decode_all};

/// A longer step does not go through neighbouring values.
const LONGEST_STEP: u64 = 64;

fn bit(register: u8) -> u32 {
    1 << (register % 32)
}

fn registers(operand: &Operand) -> u32 {
    operand.base.map_or(0, bit) | operand.index.map_or(0, |term| bit(term.register))
}

/// The register that an instruction moves on by a small constant.
fn stepped(effect: &Effect) -> u32 {
    let step = match (effect.moves, effect.assigns) {
        (Some(step), _) => Some(step),
        (_, Some((own, Expression::Sum(Operand { base, index: None, offset, .. }), _))) => {
            (base == Some(own)).then_some((own, i64::from(offset as i32)))
        }
        _ => None,
    };
    step.filter(|(_, by)| (1..=LONGEST_STEP).contains(&by.unsigned_abs())).map_or(0, |it| bit(it.0))
}

/// Whether `body`, a loop of one block, works on one value at a time, steps evenly through memory,
/// and carries nothing from round to round in general registers but counters and plain sums.
pub fn is_sweep(arch: Arch, body: &[u8], start: u64) -> bool {
    let mut effects = Vec::new();
    for it in decode_all(arch, body, start).filter(|it| !matches!(it.flow, Flow::Branch(_))) {
        // Compilers clear and copy a scalar float with an instruction on its whole register.
        let is_plain = match it.class {
            Class::Scalar => it.category != Category::Divide,
            Class::Memory => it.category == Category::Move,
            Class::Vector(_) => {
                !it.has_memory_operand && matches!(it.category, Category::Move | Category::Logic)
            }
            other => matches!(other, Class::ScalarFloat | Class::Nop),
        };
        if !is_plain {
            return false;
        }
        effects.push(Effect::of(
            arch,
            &body[it.address.wrapping_sub(start) as usize..],
            it.address,
        ));
    }
    let all = |of: &dyn Fn(&Effect) -> u32| effects.iter().fold(0, |all, it| all | of(it));
    let otherwise_changed = all(&|it| it.changed & !stepped(it));
    // By register: it follows a counter; it is that or constant; it still holds the last round's value.
    let mut counting = all(&stepped) & !otherwise_changed;
    let (mut even, mut carried, mut sweeps) = (!otherwise_changed, otherwise_changed, false);
    for effect in &effects {
        for access in effect.accesses.iter().flatten().map(registers) {
            if access & !even != 0 {
                return false;
            }
            sweeps |= access & counting != 0;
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
    sweeps
}
