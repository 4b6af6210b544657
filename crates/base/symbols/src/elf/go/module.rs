//! Finds the runtime's `moduledata`, which says where a Go program's code and its functions' data start.

use foldhash::HashMap;
use object::Object;

use crate::elf::Binary;

/// Which of its words has the start of the code, and the first that may have the start of the data.
/// Each few versions of Go add a word before that.
pub const TEXT: usize = 22;
pub const FIRST_BASE: usize = 37;
const WORDS: u64 = 48;
/// The word that points to the names, which come just after the table's header.
const NAMES: usize = 1;
const LARGEST_HEADER: u64 = 256;

/// Its first words, or none. The very first is the address of the `table`.
pub fn words(binary: &Binary, table: u64, word_size: u64) -> Vec<u64> {
    let Ok(file) = object::File::parse(&*binary.bytes) else { return Vec::new() };
    // In a file that can be loaded anywhere, a pointer may be only in its relocation.
    let relocations = file
        .dynamic_relocations()
        .into_iter()
        .flatten()
        .filter(|(_, relocation)| relocation.addend() != 0);
    let relocated: HashMap<u64, u64> =
        relocations.map(|(address, relocation)| (address, relocation.addend() as u64)).collect();
    let stored =
        |bytes: &[u8]| bytes.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte));
    let word = |address: u64| {
        relocated
            .get(&address)
            .copied()
            .unwrap_or_else(|| stored(binary.code(address..address.saturating_add(word_size))))
    };
    let data = binary.segments.iter().filter(|segment| !segment.executable).flat_map(|segment| {
        let bytes = binary.code(segment.address..u64::MAX).chunks_exact(word_size as usize);
        (segment.address..=u64::MAX)
            .step_by(word_size as usize)
            .zip(bytes)
            .filter(|(_, bytes)| stored(bytes) == table)
            .map(|(address, _)| address)
    });
    let starts = relocated
        .iter()
        .filter(|(_, value)| **value == table)
        .map(|(&address, _)| address)
        .chain(data);
    let mut candidates = starts.map(|start| {
        Vec::from_iter((0..WORDS).map(|index| word(start.wrapping_add(index * word_size))))
    });
    candidates
        .find(|words| (1..=LARGEST_HEADER).contains(&words[NAMES].wrapping_sub(table)))
        .unwrap_or_default()
}
