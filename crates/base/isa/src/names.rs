//! Names of 32-bit Arm and RISC-V instructions, through Capstone.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use capstone::{Capstone, ExtraMode, Mode};
use coreglass_model::event::Arch;

/// There are some hundreds, and each is kept once.
static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());

thread_local! {
    static DECODERS: [OnceCell<Option<Capstone>>; 5] = Default::default();
}

fn open(index: usize) -> Option<Capstone> {
    use capstone::Arch::{ARM, RISCV};
    let (arch, mode, more) = match index {
        0 => (ARM, Mode::Arm, ExtraMode::V8),
        1 => (ARM, Mode::Thumb, ExtraMode::MClass),
        2 => (ARM, Mode::Thumb, ExtraMode::V8),
        3 => (RISCV, Mode::RiscV32, ExtraMode::RiscVC),
        _ => (RISCV, Mode::RiscV64, ExtraMode::RiscVC),
    };
    Capstone::new_raw(arch, mode, [more].into_iter(), None).ok()
}

/// Shows `read` the one instruction that `bytes` hold.
fn with_decoded<T>(
    arch: Arch,
    bytes: &[u8],
    address: u64,
    read: impl Fn(&Capstone, &capstone::Insn) -> Option<T>,
) -> Option<T> {
    let indices: &[usize] = match arch {
        Arch::Arm => &[0],
        Arch::Thumb => &[1, 2],
        Arch::Riscv32 => &[3],
        _ => &[4],
    };
    DECODERS.with(|decoders| {
        indices.iter().find_map(|&index| {
            let decoder = decoders[index].get_or_init(|| open(index)).as_ref()?;
            read(decoder, decoder.disasm_count(bytes, address, 1).ok()?.first()?)
        })
    })
}

/// The name without any condition or size, and the operands as text.
pub(crate) fn of(arch: Arch, bytes: &[u8]) -> Option<(&'static str, String)> {
    let (name, operands) = with_decoded(arch, bytes, 0, |decoder, instruction| {
        let suffix = instruction.mnemonic()?.split_once('.').map_or("", |(_, suffix)| suffix);
        Some((decoder.insn_name(instruction.id())?, format!("{suffix} {}", instruction.op_str()?)))
    })?;
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let known = names.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
    names.insert(known);
    Some((known, operands))
}

pub(crate) fn disassemble(arch: Arch, bytes: &[u8], address: u64) -> Option<String> {
    with_decoded(arch, bytes, address, |_, decoded| {
        Some(format!("{} {}", decoded.mnemonic()?, decoded.op_str()?))
    })
}
