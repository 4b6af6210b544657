//! Makes an ELF file again from what a process has loaded of it, for want of the file itself.
//!
//! The program headers, the dynamic symbols and the unwind tables are all loaded, but the headers of the
//! sections are not. So those that names and stacks need are written anew.

use coreglass_model::bytes::Cursor;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};

/// No more is copied from a process.
const LARGEST: u64 = 512 << 20;
const PAGE: u64 = 4096;
const SYMBOL_SIZE: u64 = 24;
/// Where the file's header has the place of the sections' headers, and their size, count and names.
const HEADERS_AT: usize = 40;
const COUNTS_AT: usize = 58;

#[derive(Default)]
struct Section {
    name: &'static str,
    kind: u32,
    flags: u64,
    address: u64,
    offset: u64,
    size: u64,
    link: u32,
}

/// The file whose first byte a process has at `start`. `read` gives as much of a range of its memory as it can.
pub fn rebuild(start: u64, read: impl Fn(u64, usize) -> Vec<u8>) -> Option<Vec<u8>> {
    let head = read(start, PAGE as usize);
    let segments = FileHeader64::<LE>::parse(&*head).ok()?.program_headers(LE, &*head).ok()?;
    let of_kind = |kind| segments.iter().filter(move |segment| segment.p_type(LE) == kind);
    let first = of_kind(elf::PT_LOAD).next()?;
    let bias = start.wrapping_sub(first.p_vaddr(LE).wrapping_sub(first.p_offset(LE)));
    let mut file = Vec::new();
    for segment in of_kind(elf::PT_LOAD).rev() {
        let (offset, size) = segment.file_range(LE);
        let end = offset.checked_add(size).filter(|&end| end <= LARGEST)? as usize;
        let bytes = read(segment.p_vaddr(LE).wrapping_add(bias), size as usize);
        file.resize(file.len().max(end), 0);
        file[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
    }
    // It reaches to the end of the segment that has `address`.
    let section = |name, kind, address: u64| {
        let segment = of_kind(elf::PT_LOAD)
            .find(|segment| address.wrapping_sub(segment.p_vaddr(LE)) < segment.p_filesz(LE))?;
        let within = address.wrapping_sub(segment.p_vaddr(LE));
        let (offset, size) = (segment.p_offset(LE) + within, segment.p_filesz(LE) - within);
        Some(Section { name, kind, flags: elf::SHF_ALLOC.0, address, offset, size, link: 0 })
    };
    let dynamic = of_kind(elf::PT_DYNAMIC)
        .find_map(|segment| segment.dynamic(LE, &*file).ok()?)
        .unwrap_or_default();
    let value =
        |tag| dynamic.iter().find(|entry| entry.d_tag(LE) == tag).map(|entry| entry.d_val(LE));
    // glibc's loader adds the bias to these, and musl's does not.
    let table = |name, kind, tag| {
        section(name, kind, value(tag)?)
            .or_else(|| section(name, kind, value(tag)?.wrapping_sub(bias)))
    };
    let mut sections = vec![Section::default()];
    if let (Some(names), Some(symbols)) = (
        table(".dynstr", elf::SHT_STRTAB.0, elf::DT_STRTAB),
        table(".dynsym", elf::SHT_DYNSYM.0, elf::DT_SYMTAB),
    ) {
        // Nothing gives their count, but another table comes next.
        let others = [elf::DT_STRTAB, elf::DT_VERSYM, elf::DT_GNU_HASH, elf::DT_HASH, elf::DT_RELA];
        let ends = others
            .into_iter()
            .filter_map(|tag| table("", 0, tag)?.address.checked_sub(symbols.address));
        let size = ends.fold(symbols.size, u64::min) / SYMBOL_SIZE * SYMBOL_SIZE;
        sections.extend([
            Section { size: names.size.min(value(elf::DT_STRSZ)?), ..names },
            Section { size, link: 1, ..symbols },
        ]);
    }
    if let Some(index) = of_kind(elf::PT_GNU_EH_FRAME)
        .find_map(|segment| section(".eh_frame_hdr", elf::SHT_PROGBITS.0, segment.p_vaddr(LE)))
    {
        // Every linker gives the table's place from that of this field.
        let distance = Cursor(file.get(index.offset as usize + 4..)?).u32()? as i32;
        sections.extend(section(
            ".eh_frame",
            elf::SHT_PROGBITS.0,
            index.address.wrapping_add_signed(4 + i64::from(distance)),
        ));
        sections.push(index);
    }
    let notes = of_kind(elf::PT_NOTE).filter_map(|note| {
        Some(Section {
            size: note.p_filesz(LE),
            ..section(".note", elf::SHT_NOTE.0, note.p_vaddr(LE))?
        })
    });
    let code = of_kind(elf::PT_LOAD).filter(|segment| segment.p_flags(LE).0 & elf::PF_X.0 != 0);
    let code =
        code.filter_map(|segment| section(".text", elf::SHT_PROGBITS.0, segment.p_vaddr(LE)));
    sections.extend(notes.chain(
        code.map(|text| Section { flags: (elf::SHF_ALLOC | elf::SHF_EXECINSTR).0, ..text }),
    ));
    add_headers(&mut file, sections).map(|()| file)
}

fn add_headers(file: &mut Vec<u8>, mut sections: Vec<Section>) -> Option<()> {
    let names_at = file.len();
    sections.push(Section {
        name: ".shstrtab",
        kind: elf::SHT_STRTAB.0,
        offset: names_at as u64,
        ..Section::default()
    });
    sections.iter().for_each(|section| file.extend(section.name.bytes().chain([0])));
    sections.last_mut()?.size = (file.len() - names_at) as u64;
    file.resize(file.len().next_multiple_of(8), 0);
    let (headers_at, count, mut name) = (file.len() as u64, sections.len() as u16, 0);
    for Section { name: own, kind, flags, address, offset, size, link } in sections {
        let entry_size = if kind == elf::SHT_DYNSYM.0 { SYMBOL_SIZE } else { 0 };
        let words = [
            u64::from(kind) << 32 | name,
            flags,
            address,
            offset,
            size,
            link.into(),
            4,
            entry_size,
        ];
        file.extend(words.into_iter().flat_map(u64::to_le_bytes));
        name += own.len() as u64 + 1;
    }
    file.get_mut(HEADERS_AT..HEADERS_AT + 8)?.copy_from_slice(&headers_at.to_le_bytes());
    file.get_mut(COUNTS_AT..COUNTS_AT + 6)?
        .copy_from_slice([64, count, count - 1].map(u16::to_le_bytes).as_flattened());
    Some(())
}
