//! What an x86-64 instruction does to memory and to the general registers.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register, UsedMemory,
};

use crate::access::{Effect, Expression, Operand, Operation, Term};

const STACK_POINTER: u8 = 7;

/// Whether an operand that is used in this way is loaded, and whether it is stored.
pub fn reads_and_writes(access: OpAccess) -> (bool, bool) {
    match access {
        OpAccess::Read | OpAccess::CondRead => (true, false),
        OpAccess::Write | OpAccess::CondWrite => (false, true),
        OpAccess::ReadWrite | OpAccess::ReadCondWrite => (true, true),
        _ => (false, false),
    }
}

fn number(register: Register) -> Option<u8> {
    const FIRST_EIGHT: [u8; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
    let encoded = register.is_gpr().then(|| register.full_register().number())?;
    Some(FIRST_EIGHT.get(encoded).copied().unwrap_or(encoded as u8))
}

fn term(register: Register) -> Option<Term> {
    let is_high_byte =
        matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
    let number = number(register).filter(|_| !is_high_byte)?;
    Some(Term { bits: register.size() as u8 * 8, ..Term::whole(number) })
}

fn sum(base: Register, index: Register, scale: u32, offset: u64) -> Operand {
    Operand {
        base: number(base),
        index: term(index).map(|index| Term { shift: scale.ilog2() as u8, ..index }),
        offset,
        incomplete: index != Register::None && !index.is_gpr(),
        ..Operand::default()
    }
}

fn access(used: &UsedMemory) -> Option<Operand> {
    let (reads, writes) = reads_and_writes(used.access());
    (reads || writes).then(|| Operand {
        thread_local: matches!(used.segment(), Register::FS | Register::GS),
        size: used.memory_size().size() as u16,
        reads,
        writes,
        ..sum(used.base(), used.index(), used.scale(), used.displacement())
    })
}

pub(crate) fn effect(bytes: &[u8], address: u64) -> Effect {
    let raw = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
    if !matches!(raw.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch) {
        return Effect::ANYTHING;
    }
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(&raw);
    let mut accesses = info.used_memory().iter().filter_map(access);
    let written = info.used_registers().iter().filter(|used| reads_and_writes(used.access()).1);
    let assigns = assignment(&raw);
    let moves = match (raw.mnemonic(), assigns) {
        (Mnemonic::Push | Mnemonic::Pop, _) if raw.op0_register() != Register::RSP => {
            Some((STACK_POINTER, raw.stack_pointer_increment().into()))
        }
        (_, Some((register, Expression::Sum(Operand { base, index: None, offset, .. }), 64))) => {
            (base == Some(register)).then_some((register, offset as i64))
        }
        _ => None,
    };
    Effect {
        accesses: [accesses.next(), accesses.next()],
        changed: written.filter_map(|used| number(used.register())).fold(0, |all, n| all | 1 << n),
        assigns,
        moves,
    }
}

fn assignment(raw: &Instruction) -> Option<(u8, Expression, u8)> {
    // A narrower one keeps the rest of its register.
    let target = term(raw.op0_register()).filter(|target| target.bits >= 32);
    if raw.mnemonic() == Mnemonic::Cdqe {
        let index = Some(Term { signed: true, ..term(Register::EAX)? });
        return Some((0, Expression::Sum(Operand { index, ..Operand::default() }), 64));
    }
    let target = target?;
    let constant = |offset| Operand { offset, ..Operand::default() };
    let operand = |at: u32, signed: bool| match raw.op_kind(at) {
        OpKind::Register => {
            let index = Term { signed, ..term(raw.op_register(at))? };
            Some(Operand { index: Some(index), ..Operand::default() })
        }
        _ => raw.try_immediate(at).ok().map(constant),
    };
    let apply = |operation| Some(Expression::Apply(operation, target, operand(1, false)?));
    let plus = |more: Operand| Expression::Sum(Operand { base: Some(target.register), ..more });
    let signed = matches!(raw.mnemonic(), Mnemonic::Movsx | Mnemonic::Movsxd);
    let expression = match raw.mnemonic() {
        Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx | Mnemonic::Movsxd => {
            match raw.op1_kind() {
                OpKind::Memory => Expression::Loaded { signed },
                _ => Expression::Sum(operand(1, signed)?),
            }
        }
        Mnemonic::Lea => Expression::Sum(sum(
            raw.memory_base(),
            raw.memory_index(),
            raw.memory_index_scale(),
            raw.memory_displacement64(),
        )),
        Mnemonic::Add => plus(operand(1, false)?),
        Mnemonic::Inc => plus(constant(1)),
        Mnemonic::Dec => plus(constant(u64::MAX)),
        Mnemonic::Sub if raw.op1_kind() != OpKind::Register => {
            plus(constant(raw.try_immediate(1).ok()?.wrapping_neg()))
        }
        Mnemonic::Sub => apply(Operation::Subtract)?,
        Mnemonic::And => apply(Operation::And)?,
        Mnemonic::Or => apply(Operation::Or)?,
        Mnemonic::Xor => apply(Operation::Xor)?,
        Mnemonic::Shr if raw.op1_kind() != OpKind::Register => apply(Operation::ShiftRight)?,
        Mnemonic::Shl | Mnemonic::Sal => {
            let index = Some(Term { shift: raw.try_immediate(1).ok()? as u8, ..target });
            Expression::Sum(Operand { index, ..Operand::default() })
        }
        Mnemonic::Imul if raw.op_count() == 2 => apply(Operation::Multiply)?,
        Mnemonic::Imul if raw.op_count() == 3 => {
            Expression::Apply(Operation::Multiply, term(raw.op1_register())?, operand(2, false)?)
        }
        _ => return None,
    };
    Some((target.register, expression, target.bits))
}
