//! What is peculiar to 32-bit Arm: two encodings in one file, and a Cortex-M's vector table.

use coreglass_model::event::Arch;
use coreglass_model::order::Order;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::Binary;

/// The 16 of the core, and at most 496 interrupts.
const MAX_VECTORS: u64 = 512;

impl Binary {
    /// The instruction set at an address, unless the file has two and does not say.
    pub fn arch_at(&self, address: u64) -> Option<Arch> {
        if !matches!(self.arch, Arch::Arm | Arch::Thumb) {
            return Some(self.arch);
        }
        let starts = self.encodings.get_or_init(|| self.read_encodings().unwrap_or_default());
        let before = &starts[..starts.partition_point(|&(start, _)| start <= address)];
        before.last().map(|&(_, arch)| arch)
    }

    /// Where each encoding starts, by the marks `$t` and `$a` and by the low bit of functions.
    fn read_encodings(&self) -> Option<Vec<(u64, Arch)>> {
        let file = object::File::parse(&*self.bytes).ok()?;
        let start = |symbol: object::Symbol| {
            let is_thumb = match symbol.name_bytes().ok()? {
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
