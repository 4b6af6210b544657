//! The table of functions that every Go program has, stripped or not, in the layouts of Go 1.18 and later.
//!
//! It has each function's name and, as runs over its code, its lines, its inlined calls and the size of its
//! frame. Nothing in it is trusted: every offset is checked as it is used.

mod lines;
mod module;

use std::ops::Range;

use coreglass_model::bytes::Cursor;
use gimli::{EndianSlice, LittleEndian, Reader};

use super::{Binary, Bytes};

/// The table's first word from Go 1.18, and from Go 1.20, which added the line at which a function starts.
const MAGIC: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
/// In a function's flags: nothing called it; and it sets the stack pointer as it likes.
const TOP_FRAME: u8 = 1;
const WRITES_STACK_POINTER: u8 = 2;
const LONGEST_NAME: usize = u16::MAX as usize;

/// All places are offsets in the file.
pub struct GoTable {
    bytes: Bytes,
    has_start_lines: bool,
    /// The least length of an instruction.
    quantum: u64,
    count: usize,
    names: usize,
    units: usize,
    files: usize,
    runs: usize,
    functions: usize,
    /// The address that the functions' own are from.
    text: u64,
    /// What the functions' further data are from, if that has been found.
    data: Option<usize>,
}

/// One function's record.
#[derive(Clone)]
pub struct GoFunction {
    pub range: Range<u64>,
    record: usize,
}

/// What is known of a function's frame at one instruction.
pub struct GoFrame {
    pub function_start: u64,
    pub size: u64,
    /// It has no caller, or none whose frames are still as they were.
    pub is_root: bool,
    pub switches_stacks: bool,
}

/// The fields of a record, by their offsets.
#[derive(Clone, Copy)]
enum Field {
    Name = 4,
    Sizes = 16,
    Files = 20,
    Lines = 24,
    RunCount = 28,
    Unit = 32,
}

impl GoTable {
    /// There is none in a file of another language, or of a version of Go that is not known.
    pub fn find(binary: &Binary) -> Option<Self> {
        // A linker other than Go's may merge it into another section.
        let names = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
        let sections = names
            .into_iter()
            .filter(|_| binary.has_section(".go.buildinfo") || binary.has_section(names[0]));
        sections.filter_map(|name| binary.section(name, false)).find_map(|(start, bytes)| {
            let places = (0..)
                .step_by(4)
                .zip(bytes.as_chunks().0)
                .filter(|(_, word)| MAGIC.contains(&u32::from_le_bytes(**word)));
            places.take(16).find_map(|(offset, _)| Self::read(binary, start.wrapping_add(offset)))
        })
    }

    fn read(binary: &Binary, address: u64) -> Option<Self> {
        let start = binary.offset_of(address)?;
        let mut header = Cursor(binary.bytes.get(start..)?);
        let magic = header.u32()?;
        let &[0, 0, quantum @ (1 | 2 | 4), word_size @ (4 | 8)] = header.take(4)? else {
            return None;
        };
        let mut word = || if word_size == 4 { header.u32().map(u64::from) } else { header.u64() };
        let [count, _, text] = [word()?, word()?, word()?];
        let mut part = || {
            start.checked_add(usize::try_from(word()?).ok()?).filter(|&at| at < binary.bytes.len())
        };
        let mut table = Self {
            bytes: binary.bytes.clone(),
            has_start_lines: magic == MAGIC[1],
            quantum: quantum.into(),
            names: part()?,
            units: part()?,
            files: part()?,
            runs: part()?,
            functions: part()?,
            count: usize::try_from(count).ok()?,
            text,
            data: None,
        };
        table.u32(table.functions.checked_add(table.count.checked_mul(8)?)?)?;
        let module = module::words(binary, address, word_size.into());
        table.text = module.get(module::TEXT).copied().or(Some(text)).filter(|&text| text != 0)?;
        let mut bases =
            module.iter().skip(module::FIRST_BASE).filter_map(|&base| binary.offset_of(base));
        table.data = bases.find(|&base| table.has_inlined_calls_from(base));
        Some(table)
    }

    fn u32(&self, at: usize) -> Option<u32> {
        Cursor(self.bytes.get(at..)?).u32()
    }

    fn field(&self, function: &GoFunction, field: Field) -> Option<usize> {
        Some(self.u32(function.record + field as usize)? as usize)
    }

    /// Where the record's last four bytes are, which end in its flags and the count of its further data.
    fn tail(&self, function: &GoFunction) -> usize {
        function.record + if self.has_start_lines { 40 } else { 36 }
    }

    fn text_at(&self, at: usize) -> Option<&[u8]> {
        let rest = self.bytes.get(at..)?;
        Some(&rest[..rest.iter().take(LONGEST_NAME).position(|&byte| byte == 0)?])
    }

    fn start_of(&self, index: usize) -> Option<u64> {
        self.text.checked_add(self.u32(self.functions + 8 * index)?.into())
    }

    fn function(&self, index: usize) -> Option<GoFunction> {
        let range =
            self.start_of(index).filter(|_| index < self.count)?..self.start_of(index + 1)?;
        Some(GoFunction {
            range,
            record: self.functions + self.u32(self.functions + 8 * index + 4)? as usize,
        })
    }

    /// The functions that end after `address`, in order.
    pub fn functions_from(&self, address: u64) -> impl Iterator<Item = GoFunction> {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low + (high - low) / 2;
            if self.start_of(middle + 1) <= Some(address) {
                low = middle + 1
            } else {
                high = middle
            }
        }
        (low..).map_while(|index| self.function(index))
    }

    /// It is a part of the file's own bytes.
    pub fn name(&self, function: &GoFunction) -> Option<&[u8]> {
        self.text_at(self.names + self.field(function, Field::Name)?)
            .filter(|name| !name.is_empty())
    }

    /// The values of one of a function's tables, each with the address at which it ends.
    fn runs(
        &self,
        function: &GoFunction,
        table: Option<usize>,
    ) -> impl Iterator<Item = (u64, i32)> {
        let bytes = table
            .filter(|&offset| offset != 0)
            .and_then(|offset| self.bytes.get(self.runs + offset..));
        let (mut cursor, Range { start, end: limit }) =
            (EndianSlice::new(bytes.unwrap_or_default(), LittleEndian), function.range.clone());
        let (mut end, mut value) = (start, -1i32);
        std::iter::from_fn(move || {
            let zigzag =
                varint(&mut cursor).filter(|&step| (step != 0 || end == start) && end < limit)?;
            value = value.wrapping_add((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32));
            end = end.checked_add(
                u64::from(varint(&mut cursor).filter(|&length| length > 0)?) * self.quantum,
            )?;
            Some((end, value))
        })
    }

    /// The frame of the function that has `address`.
    pub fn frame(&self, address: u64) -> Option<GoFrame> {
        let function = self
            .functions_from(address)
            .next()
            .filter(|function| function.range.contains(&address))?;
        let (_, size) = self
            .runs(&function, self.field(&function, Field::Sizes))
            .find(|&(end, _)| address < end)?;
        let flags = *self.bytes.get(self.tail(&function) + 1)?;
        // The goroutine that these have left may be running elsewhere, or be on its way to another stack.
        let has_left =
            [&b"runtime.mcall"[..], b"runtime.morestack"].map(Some).contains(&self.name(&function));
        // The kernel has called this one, and its frame of the signal leads on.
        let is_handler = self.name(&function) == Some(b"runtime.sigtramp");
        Some(GoFrame {
            function_start: function.range.start,
            size: u64::try_from(size).ok()?,
            is_root: flags & TOP_FRAME != 0 && !is_handler || has_left,
            switches_stacks: flags & WRITES_STACK_POINTER != 0,
        })
    }
}

fn varint(bytes: &mut EndianSlice<LittleEndian>) -> Option<u32> {
    bytes.read_uleb128_u32().ok()
}
