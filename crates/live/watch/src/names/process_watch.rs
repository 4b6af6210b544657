//! Process Watch's names: Zydis's on x86, and on Arm the features as Capstone spells them.

use std::sync::LazyLock;

use coreglass_isa::{Class, Flow, Instruction, Width, vocabulary};
use coreglass_model::event::Arch;
use foldhash::HashMap;

/// What Process Watch can group by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// Its default.
    Category,
    /// `-e`. On Arm it is the category.
    Extension,
    /// `-m`.
    Mnemonic,
}

#[derive(Default)]
struct Table {
    /// For each field, all names in Zydis's order, which begins with the one for no instruction.
    lists: [Vec<&'static str>; 3],
    /// By our extension, the [`table_key`], and a width or nothing.
    names: HashMap<[&'static str; 3], [&'static str; 3]>,
}

/// `tests/zydis.rs` writes and checks the file, and says what its lines mean.
static ZYDIS: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::default();
    let lines = include_str!("zydis.txt").lines().filter(|line| !line.starts_with('#'));
    for (head, words) in lines.filter_map(|line| line.split_once(": ")) {
        let words = words.split(' ');
        match head.split(' ').collect::<Vec<_>>()[..] {
            [own, category, extension] => table.names.extend(words.map(|word| {
                let (place, mnemonic) =
                    word.split_once('=').map_or((word, None), |halves| (halves.0, Some(halves.1)));
                let (key, width) = place.split_once('@').unwrap_or((place, ""));
                ([own, key, width], [category, extension, mnemonic.unwrap_or(key)])
            })),
            ["categories"] => table.lists[0].extend(words),
            ["extensions"] => table.lists[1].extend(words),
            _ => table.lists[2].extend(words),
        }
    }
    table
});

const ARM_FLOWS: [&str; 4] = ["BASE", "jump", "call", "return"];

/// By our name. Each is made once and kept for good.
static ARM_FEATURES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let features = vocabulary::extensions(Arch::Aarch64).into_iter().filter(|&name| name != "BASE");
    let spell = |own| match own {
        "FP" => "HasFPARMv8",
        _ => &*format!("Has{own}").leak(),
    };
    features.map(|own| (own, spell(own))).collect()
});

/// Zydis has a category for the no-ops that pad, which have an operand.
pub(super) fn is_wide_nop(instruction: &Instruction) -> bool {
    instruction.class == Class::Nop && instruction.length > 2 && instruction.mnemonic == "nop"
}

/// What the table lists an x86 instruction under.
pub fn table_key(instruction: &Instruction) -> &'static str {
    if is_wide_nop(instruction) { "widenop" } else { instruction.mnemonic }
}

impl Field {
    /// The group of an instruction. One that is newer than Zydis 4.0 is in that for invalid ones.
    pub fn of(self, arch: Arch, instruction: &Instruction) -> &'static str {
        match (arch, self) {
            (Arch::Aarch64, Self::Mnemonic) => instruction.mnemonic,
            (Arch::Aarch64, _) => arm_group(instruction),
            _ => {
                let find = |width| {
                    ZYDIS.names.get(&[instruction.extension, table_key(instruction), width])
                };
                let names = find(instruction.width.name()).or_else(|| find(""));
                names.unwrap_or(&["INVALID", "INVALID", "invalid"])[self as usize]
            }
        }
    }

    /// All groups, in the order that Process Watch lists them.
    pub fn names(self, arch: Arch) -> Vec<&'static str> {
        match (arch, self) {
            (Arch::Aarch64, Self::Mnemonic) => vocabulary::mnemonics(arch),
            (Arch::Aarch64, _) => {
                ARM_FLOWS.into_iter().chain(ARM_FEATURES.iter().map(|feature| feature.1)).collect()
            }
            _ => ZYDIS.lists[self as usize].clone(),
        }
    }

    /// The columns that it shows unless told otherwise.
    pub fn defaults(self, arch: Arch) -> &'static [&'static str] {
        match (arch, self) {
            (_, Self::Mnemonic) => &[],
            (Arch::Aarch64, _) => &["HasFPARMv8", "HasNEON", "HasSVE", "HasSVE2"],
            (_, Self::Category) => &["SSE", "AVX", "AVX2", "AVX512", "AMX_TILE"],
            (_, Self::Extension) => {
                &["BASE", "AVX512EVEX", "AVX512VEX", "AMX_BF16", "AMX_INT8", "AMX_TILE"]
            }
        }
    }
}

fn arm_group(instruction: &Instruction) -> &'static str {
    let [base, jump, call, ret] = ARM_FLOWS;
    // Loads and stores of vector registers are in the base set, but need those registers.
    let is_vector = instruction.extension == "BASE" && instruction.width != Width::Scalar;
    let own = if is_vector { "FP" } else { instruction.extension };
    ARM_FEATURES.iter().find(|feature| feature.0 == own).map_or_else(
        || match instruction.flow {
            Flow::Branch(_) | Flow::Jump(_) => jump,
            Flow::Call(_) => call,
            Flow::Return => ret,
            Flow::Next | Flow::Trap => base,
        },
        |feature| feature.1,
    )
}
