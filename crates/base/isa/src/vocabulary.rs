//! Every name that each way of grouping instructions can give.

use std::collections::BTreeSet;

use coreglass_model::event::Arch;
use disarm64_defn::InsnFeatureSet;
use iced_x86::{Code, Mnemonic};
use strum::IntoEnumIterator;

use crate::{Category, Class, Width, aarch64, x86};

const VECTORS: [Width; 5] =
    [Width::Bits64, Width::Bits128, Width::Bits256, Width::Bits512, Width::Scalable];

/// Those of [`Class`].
pub fn classes() -> Vec<&'static str> {
    use Class as C;
    let rest =
        [C::VectorMask, C::Matrix, C::Memory, C::Branch, C::Atomic, C::Crypto, C::System, C::Nop];
    let all = [C::Scalar, C::ScalarFloat].into_iter().chain(VECTORS.map(C::Vector)).chain(rest);
    all.map(C::name).collect()
}

/// Those of [`Width`].
pub fn widths() -> Vec<&'static str> {
    let all = [Width::Scalar, Width::Mask].into_iter().chain(VECTORS).chain([Width::Tile]);
    all.map(Width::name).collect()
}

/// Those of [`Category`].
pub fn categories() -> Vec<&'static str> {
    Category::ALL.iter().map(|category| category.name()).collect()
}

/// In alphabetical order.
pub fn extensions(arch: Arch) -> Vec<&'static str> {
    match arch {
        Arch::Aarch64 => sorted(InsnFeatureSet::iter().map(aarch64::mnemonics::extension)),
        _ => sorted(Code::values().map(|code| x86::mnemonics::extension(code.cpuid_features()))),
    }
}

/// In alphabetical order. For AArch64 this takes a few tenths of a second.
pub fn mnemonics(arch: Arch) -> Vec<&'static str> {
    if arch != Arch::Aarch64 {
        return sorted(
            Mnemonic::values().map(|mnemonic| x86::mnemonics::facts(mnemonic).name.as_str()),
        );
    }
    // The decoder keeps its list to itself. The lowest ten bits mostly just name registers.
    let with_registers =
        |high: u32| [0, 0x010, 0x051, 0x3c0, 0x3e0, 0x3ff].map(|low| high << 10 | low);
    let name = |word| Some(aarch64::mnemonics::usual_name(aarch64::definition(word)?, word));
    let exceptions = (0..32).map(|form| 0xd400_0000 | (form >> 2) << 21 | form & 3);
    let systems = (0xd503_2000..0xd503_4000).chain(exceptions);
    sorted((0..1 << 22).flat_map(with_registers).chain(systems).filter_map(name))
}

fn sorted(names: impl Iterator<Item = &'static str>) -> Vec<&'static str> {
    let mut distinct = BTreeSet::new();
    names.for_each(|name| _ = distinct.insert(name));
    distinct.into_iter().collect()
}
