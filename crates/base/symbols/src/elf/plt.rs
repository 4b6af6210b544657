//! Names for the stubs through which a binary calls other libraries.

use coreglass_model::order::Order;
use foldhash::HashMap;
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::Binary;
use crate::Symbol;
use crate::demangle::readable_name;

/// Stubs are 8, 16 or 24 bytes long, depending on the linker and its options.
const STEP: usize = 8;
const LONGEST_STUB: u64 = 24;

/// Each stub as `NAME@plt`, in order of address. `name_at` names the binary's own functions.
pub fn stubs(binary: &Binary, name_at: impl Fn(u64) -> Option<String>) -> Vec<Symbol> {
    let Ok(file) = object::File::parse(&*binary.bytes) else { return Vec::new() };
    // For each slot, the stub that jumps through it and the end of that stub's section.
    let mut by_slot: HashMap<u64, (u64, u64)> = HashMap::default();
    for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
        let Some(section) = file.section_by_name(name) else { continue };
        let code = section.data().unwrap_or_default();
        let Some(end) = section.address().checked_add(code.len() as u64) else { continue };
        for offset in (0..code.len()).step_by(STEP) {
            let start = section.address() + offset as u64;
            let stub = &code[offset..code.len().min(offset + LONGEST_STUB as usize)];
            if let Some(slot) = coreglass_isa::plt_slot(binary.arch, stub, start) {
                by_slot.entry(slot).or_insert((start, end));
            }
        }
    }
    let imports = file.dynamic_symbol_table();
    let relocations = file.dynamic_relocations().into_iter().flatten();
    let named = relocations.filter_map(|(slot, relocation)| {
        let (start, end) = by_slot.remove(&slot)?;
        let target = match relocation.target() {
            RelocationTarget::Symbol(index) => {
                readable_name(imports.as_ref()?.symbol_by_index(index).ok()?.name_bytes().ok()?)
            }
            // An ifunc: the addend is its resolver, which bears the function's name.
            _ => name_at(relocation.addend() as u64)?,
        };
        Some(Symbol { start, size: (end - start).min(LONGEST_STUB), name: format!("{target}@plt") })
    });
    let mut stubs: Vec<Symbol> = named.collect();
    // What the stubs jump to on their first call, to have their functions looked up.
    if let Some(start) = file.section_by_name(".plt").map(|section| section.address())
        && stubs.iter().all(|stub| stub.start != start)
    {
        stubs.push(Symbol { start, size: 16, name: "[resolver]@plt".into() });
    }
    stubs.order_by_key(|stub| stub.start);
    for index in 1..stubs.len() {
        let room = stubs[index].start - stubs[index - 1].start;
        stubs[index - 1].size = stubs[index - 1].size.min(room);
    }
    stubs
}
