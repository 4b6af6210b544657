//! What is peculiar to 32-bit Arm: two encodings in one file, and a Cortex-M's vector table.

use std::ops::Range;

use coreglass_isa::Instruction;
use coreglass_model::event::Arch;
use coreglass_model::order::Order;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::Binary;

/// The 16 of the core, and at most 496 interrupts.
const MAX_VECTORS: u64 = 512;

/// Where an instruction set starts, or with [`Arch::Other`] where data does.
pub(super) type Encoding = (u64, Arch);

impl Binary {
    /// The instruction set at an address, unless the file has two and does not say.
    pub fn arch_at(&self, address: u64) -> Option<Arch> {
        if !matches!(self.arch, Arch::Arm | Arch::Thumb) {
            return Some(self.arch);
        }
        // Assembly may write an instruction as data.
        let (before, _) = self.encodings_around(address);
        before.iter().rev().map(|&(_, arch)| arch).find(|&arch| arch != Arch::Other)
    }

    /// The instructions of `range`, without the constants that a compiler for Arm puts among them.
    pub fn instructions(&self, range: Range<u64>) -> impl Iterator<Item = Instruction> {
        let (before, after) = self.encodings_around(range.start);
        let first = (range.start, before.last().map_or(self.arch, |&(_, arch)| arch));
        let later = after.iter().copied().take_while(move |&(start, _)| start < range.end);
        let ends = later.clone().map(|(start, _)| start).chain([range.end]);
        [first].into_iter().chain(later).zip(ends).flat_map(|((start, arch), end)| {
            coreglass_isa::decode_all(arch, self.code(start..end), start)
        })
    }

    /// The starts of encodings up to `address`, and those after it.
    fn encodings_around(&self, address: u64) -> (&[Encoding], &[Encoding]) {
        let is_arm = matches!(self.arch, Arch::Arm | Arch::Thumb);
        let starts = self
            .encodings
            .get_or_init(|| is_arm.then(|| self.read_encodings()).flatten().unwrap_or_default());
        starts.split_at(starts.partition_point(|&(start, _)| start <= address))
    }

    /// They are told by the marks `$t`, `$a` and `$d`, and by the low bit of functions.
    fn read_encodings(&self) -> Option<Vec<Encoding>> {
        let file = object::File::parse(&*self.bytes).ok()?;
        let start = |symbol: object::Symbol| {
            let is_thumb = match symbol.name_bytes().ok()? {
                [b'$', b'd', ..] => return Some((symbol.address(), Arch::Other)),
                [b'$', kind @ (b't' | b'a'), ..] => *kind == b't',
                _ if symbol.kind() == SymbolKind::Text && symbol.is_definition() => {
                    symbol.address() & 1 == 1
                }
                _ => return None,
            };
            Some((symbol.address() & !1, if is_thumb { Arch::Thumb } else { Arch::Arm }))
        };
        let mut starts = Vec::from_iter(file.symbols().filter_map(start));
        starts.order_by_key(|&(start, _)| start);
        Some(starts)
    }

    /// A Cortex-M's handlers by exception number, with 0 for none, if a section starts with them.
    pub fn vectors(&self) -> Vec<u64> {
        let Ok(file) = object::File::parse(&*self.bytes) else { return Vec::new() };
        let is_handler = |word: u64| {
            let at = word & !1;
            word & 1 == 1
                && self.code_segments().any(|(range, _)| range.contains(&at))
                && self.symbol(at).is_none_or(|function| function.start == at)
        };
        let table = |section: object::Section| {
            let start = section.address();
            let length = section.size().min(MAX_VECTORS * 4);
            let words = self.code(start..start.saturating_add(length)).as_chunks().0;
            let words =
                Vec::from_iter(words.iter().map(|&word| u64::from(u32::from_le_bytes(word))));
            let [stack, reset, rest @ ..] = &words[..] else { return None };
            let handlers = rest.iter().take_while(|&&word| word == 0 || is_handler(word));
            (stack % 4 == 0 && is_handler(*reset) && start % 128 == 0)
                .then(|| [0, 0].into_iter().chain(handlers.map(|word| word & !1)).collect())
        };
        let is_arm = matches!(self.arch, Arch::Arm | Arch::Thumb);
        file.sections().filter(|_| is_arm).find_map(table).unwrap_or_default()
    }
}
