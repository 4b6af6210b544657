//! Reads code objects, and remembers them for as long as their addresses hold the same ones.

use std::sync::Arc;

use foldhash::HashMap;

use super::Build;
use super::lines::{self, Lines};
use crate::Function;
use crate::memory::{Memory, Read, check};

const MOST_REMEMBERED: usize = 32 << 10;
/// In characters. The rest of a longer name is left out.
const LONGEST_TEXT: u64 = 1 << 10;
/// In bytes. The instructions that the rest of a longer table is for get the function's first line.
const LONGEST_TABLE: u64 = 1 << 20;

/// What tells a code object from a later one at its address.
#[derive(PartialEq)]
struct Signature {
    name: String,
    first_line: i32,
    /// The addresses of its file's name and of its line table.
    parts: [u64; 2],
}

struct Code {
    signature: Signature,
    /// The interpreter's own shims have none.
    function: Option<Arc<Function>>,
    lines: Lines,
}

#[derive(Default)]
pub struct Codes(HashMap<u64, Code>);

impl Codes {
    /// The function that a frame runs and the line that it is at, unless it runs no code of the user's.
    pub fn call(
        &mut self,
        build: &Build,
        memory: &mut Memory,
        frame: u64,
    ) -> Read<Option<(Arc<Function>, u32)>> {
        // From 3.14 a reference has tags in its low bits, and is emptied while its frame ends.
        let address = memory.word(frame, build.frame_code)? & !3;
        if address == 0 {
            return Ok(None);
        }
        let name = memory.word(address, build.code_name)?;
        let signature = Signature {
            name: text(build, memory, name)?,
            first_line: memory.int(address, build.code_first_line)?,
            parts: [
                memory.word(address, build.code_file)?,
                memory.word(address, build.code_lines)?,
            ],
        };
        if self
            .0
            .get(&address)
            .is_none_or(|known| known.signature != signature || known.is_generated())
        {
            if self.0.len() >= MOST_REMEMBERED {
                self.0.clear();
            }
            self.0.insert(address, Code::read(build, memory, address, signature)?);
        }
        let Code { function, lines, .. } = &self.0[&address];
        let index = instruction_index(build, memory, frame, address)?;
        let stretch = lines.get(lines.partition_point(|&(end, _)| i64::from(end) <= index));
        Ok(function.clone().map(|function| {
            let line = stretch.and_then(|&(_, line)| line).filter(|_| index >= 0);
            let line = line.unwrap_or(function.lines[0]);
            (function, line)
        }))
    }
}

impl Code {
    /// Code from `exec` comes and goes, and the next may differ in nothing but its lines.
    fn is_generated(&self) -> bool {
        let is_made_up = |file: &str| file.starts_with('<') && !file.starts_with("<frozen ");
        self.function.as_ref().is_some_and(|function| is_made_up(&function.file))
    }

    fn read(build: &Build, memory: &mut Memory, address: u64, signature: Signature) -> Read<Self> {
        let class = memory.word(address, build.object_type)?;
        let class_name = memory.word(class, build.type_name)?;
        check(memory.name(class_name)? == "code")?;
        let [file, table] = signature.parts;
        let size = memory.word(table, build.bytes_size)?.min(LONGEST_TABLE);
        let table =
            memory.bytes(table.wrapping_add(build.bytes_data.into()), size, LONGEST_TABLE)?;
        let first_line = signature.first_line.max(0).cast_unsigned();
        let lines = lines::decode(build.minor, &table, first_line);
        let all = || lines.iter().filter_map(|&(_, line)| line);
        let (name, file) = (signature.name.clone(), text(build, memory, file)?);
        let function = all().min().zip(all().max()).map(|(lowest, highest)| {
            Arc::new(Function { name, file, lines: [lowest.min(first_line.max(1)), highest] })
        });
        Ok(Self { signature, function, lines })
    }
}

/// It is negative until the frame has begun.
fn instruction_index(build: &Build, memory: &mut Memory, frame: u64, code: u64) -> Read<i64> {
    if build.minor == 10 {
        return memory.int(frame, build.frame_instruction).map(i64::from);
    }
    let mut first = code.wrapping_add(build.code_instructions.into());
    if build.frame_copy != 0
        && let copy @ 1.. = memory.int(frame, build.frame_copy)?
    {
        // The array starts with its length.
        let copies = memory.word(code, build.code_copies)?;
        first = memory.word(copies, 8 + 8 * copy as u64)?;
    }
    Ok(memory.word(frame, build.frame_instruction)?.wrapping_sub(first).cast_signed() / 2)
}

/// A `str`, which has one, two or four bytes for each character.
fn text(build: &Build, memory: &mut Memory, address: u64) -> Read<String> {
    let interned_bits = if build.is_free_threaded && build.minor >= 14 { 8 } else { 2 };
    let state = memory.short(address, build.text_state)? >> interned_bits;
    let (width, is_compact, is_ascii) = (u64::from(state & 7), state & 8 != 0, state & 16 != 0);
    check(matches!(width, 1 | 2 | 4))?;
    let after_ascii = address.wrapping_add(build.text_data.into());
    let after_wide = after_ascii.wrapping_add(if build.minor < 12 { 24 } else { 16 });
    let data = match (is_compact, is_ascii) {
        (true, true) => after_ascii,
        (true, false) => after_wide,
        (false, _) => memory.word(after_wide, 0u32)?,
    };
    let length = memory.word(address, build.text_length)?.min(LONGEST_TEXT);
    let bytes = memory.bytes(data, length * width, 4 * LONGEST_TEXT)?;
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
    let letters = bytes.chunks(width as usize).map(|bytes| char::from_u32(number(bytes)));
    Ok(letters.map(|letter| letter.unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
}
