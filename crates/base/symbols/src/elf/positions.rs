//! Where an instruction is in the source, in the terms by which LLVM matches a profile to a function.

use super::declarations::Slice;

/// A place in one function, which may be inlined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    /// The function's name for the linker.
    pub function: String,
    /// The line of its declaration.
    pub first_line: u32,
    /// That of the place, which in an outer function is that of the call.
    pub line: u32,
    /// As DWARF has it.
    pub discriminator: u32,
}

/// The first address of each row of the line tables, in order, with its discriminator.
pub(super) fn discriminators(dwarf: &gimli::Dwarf<Slice>) -> Vec<(u64, u32)> {
    let (mut all, mut headers) = (Vec::new(), dwarf.units());
    while let Ok(Some(header)) = headers.next() {
        let Some(program) = dwarf.unit(header).ok().and_then(|unit| unit.line_program) else {
            continue;
        };
        let mut rows = program.rows();
        while let Ok(Some((_, row))) = rows.next_row() {
            all.extend((!row.end_sequence()).then(|| (row.address(), row.discriminator() as u32)));
        }
    }
    all.sort_by_key(|&(address, _)| address);
    all
}
