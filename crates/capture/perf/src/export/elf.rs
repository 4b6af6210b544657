//! Makes an ELF file of recorded code, for tools that can read code from nothing else.

use coreglass_model::event::Function;

const PAGE: u64 = 4096;
const SECTION_NAMES: &[u8] = b"\0.text\0.symtab\0.strtab\0";

/// Appends each number, little-endian, in so many bytes.
pub(crate) fn put(out: &mut Vec<u8>, fields: &[(u64, usize)]) {
    fields.iter().for_each(|&(value, size)| out.extend(&value.to_le_bytes()[..size]));
}

/// `pieces` are code at addresses. A later one covers an earlier, and holes hold `int3`.
pub fn make(pieces: &[(u64, &[u8])], functions: &[Function]) -> Vec<u8> {
    let start = pieces.iter().map(|piece| piece.0).min().unwrap_or(0) / PAGE * PAGE;
    let size = pieces
        .iter()
        .map(|piece| piece.0 - start + piece.1.len() as u64)
        .max()
        .unwrap_or(0)
        .next_multiple_of(PAGE);
    let mut code = vec![0xcc; size as usize];
    for &(address, bytes) in pieces {
        code[(address - start) as usize..][..bytes.len()].copy_from_slice(bytes);
    }
    let (mut symbols, mut names) = (vec![0; 24], SECTION_NAMES.to_vec());
    for function in functions.iter().filter(|function| function.start.wrapping_sub(start) < size) {
        // A global function in the first section.
        put(
            &mut symbols,
            &[(names.len() as u64, 4), (0x12, 2), (1, 2), (function.start, 8), (function.size, 8)],
        );
        names.extend(function.name.bytes().filter(|&byte| byte != 0).chain([0]));
    }
    names.resize(names.len().next_multiple_of(8), 0);
    let symbols_at = PAGE + size;
    let names_at = symbols_at + symbols.len() as u64;
    let table_at = names_at + names.len() as u64;

    let mut out = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    // A shared object for x86-64, with one segment and four sections, of which the last has names.
    put(&mut out, &[(3, 2), (62, 2), (1, 4), (0, 8), (64, 8), (table_at, 8), (0, 4)]);
    put(&mut out, &[64, 56, 1, 64, 4, 3].map(|value| (value, 2)));
    put(
        &mut out,
        &[(1, 4), (5, 4), (PAGE, 8), (start, 8), (start, 8), (size, 8), (size, 8), (PAGE, 8)],
    );
    out.resize(PAGE as usize, 0);
    out.extend([code, symbols, names, vec![0; 64]].concat());
    // Name, type, flags, address, offset, size, link, information, alignment and size of an entry.
    for section in [
        [1, 1, 6, start, PAGE, size, 0, 0, 16, 0],
        [7, 2, 0, 0, symbols_at, names_at - symbols_at, 3, 1, 8, 24],
        [15, 3, 0, 0, names_at, table_at - names_at, 0, 0, 1, 0],
    ] {
        put(&mut out, &Vec::from_iter(section.into_iter().zip([4, 4, 8, 8, 8, 8, 4, 4, 8, 8])));
    }
    out
}
