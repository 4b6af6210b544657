//! Finds a thread's copy of a thread-local variable, by x86-64's ABI and the C library's own descriptions.

use std::fs;

use coreglass_control::Error;
use coreglass_linux::procfs::parse_maps;
use coreglass_symbols::elf::Binary;

use super::{Reply, Server, needed};
use crate::wire::numbers;

/// Offsets in the public part of a `link_map`.
const BIAS: u64 = 0;
const PREVIOUS: u64 = 32;
const MOST_LIBRARIES: usize = 1 << 16;
const HEADER_SIZE: usize = 56;

impl Server {
    /// `THREAD,OFFSET,LINK_MAP`.
    pub(super) fn thread_local_address(&mut self, text: &str) -> Reply {
        let (thread, rest) = needed(text.split_once(','))?;
        let (tid, [offset, link_map]) = (self.existing_thread(thread)?, needed(numbers(rest))?);
        self.select(tid);
        let pointer = self.subject.session()?.registers(tid)?.fs_base();
        let block = self.block(pointer, link_map).filter(|_| pointer != 0);
        let block = block
            .ok_or_else(|| Error::Unsupported("the thread has no such variables yet".into()))?;
        Ok(format!("{:x}", block.wrapping_add(offset)).into())
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.subject.read_memory(address, 8).try_into().ok().map(u64::from_le_bytes)
    }

    /// Where the thread with this `pointer` has the variables of a file.
    fn block(&self, pointer: u64, link_map: u64) -> Option<u64> {
        let previous =
            |&link: &u64| self.word(link.wrapping_add(PREVIOUS)).filter(|&link| link != 0);
        if link_map == 0 || previous(&link_map).is_none() {
            return Some(pointer.wrapping_sub(self.program_offset()?));
        }
        let vector = self.word(pointer.wrapping_add(8))?;
        let Some([id, offset]) = self.glibc_fields() else {
            // musl never unloads a file, and numbers those that have such variables in order.
            let has_any = |&link: &u64| match previous(&link) {
                Some(_) => self
                    .word(link.wrapping_add(BIAS))
                    .and_then(|start| self.library_offset(start))
                    .is_some(),
                None => self.program_offset().is_some(),
            };
            let id = std::iter::successors(Some(link_map), previous)
                .take(MOST_LIBRARIES)
                .filter(has_any)
                .count();
            return self.word(vector.wrapping_add(8 * id as u64));
        };
        let (id, offset) =
            (self.word(link_map.wrapping_add(id))?, self.word(link_map.wrapping_add(offset))?);
        if offset.cast_signed() > 0 {
            return Some(pointer.wrapping_sub(offset));
        }
        // The vector's length comes before it, and a block is made when it is first used.
        (id <= self.word(vector.wrapping_sub(16))?).then_some(())?;
        self.word(vector.wrapping_add(id.wrapping_mul(16))).filter(|block| block.cast_signed() > 0)
    }

    /// How far under a thread's pointer the program's own variables start.
    fn program_offset(&self) -> Option<u64> {
        let bytes = fs::read(self.subject.proc_file("auxv")?).ok()?;
        let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        let value =
            |key| words.as_chunks().0.iter().find(|[own, _]| *own == key).map(|[_, value]| *value);
        self.offset_by_headers(value(libc::AT_PHDR)?, value(libc::AT_PHNUM)? as u16)
    }

    /// The same as if the library that is loaded at `start` were the program.
    fn library_offset(&self, start: u64) -> Option<u64> {
        self.offset_by_headers(
            start.wrapping_add(self.word(start.wrapping_add(32))?),
            self.word(start.wrapping_add(56))? as u16,
        )
    }

    fn offset_by_headers(&self, address: u64, count: u16) -> Option<u64> {
        let headers = self.subject.read_memory(address, HEADER_SIZE * usize::from(count));
        let header = headers
            .as_chunks::<HEADER_SIZE>()
            .0
            .iter()
            .find(|header| header[..4] == libc::PT_TLS.to_le_bytes())?;
        let [start, size, alignment] =
            [2, 5, 6].map(|index| u64::from_le_bytes(header.as_chunks().0[index]));
        Some(
            size.wrapping_add(
                start.wrapping_add(size).wrapping_neg() & alignment.saturating_sub(1),
            ),
        )
    }

    /// Where a `link_map` has its file's number, and its offset if that is fixed, as the GNU C library tells debuggers.
    fn glibc_fields(&self) -> Option<[u64; 2]> {
        let mappings = parse_maps(&fs::read(self.subject.proc_file("maps")?).ok()?);
        let is_library = |name: &str| {
            ["libc.so", "libc-", "libpthread"].iter().any(|start| name.starts_with(start))
        };
        let mut files = mappings.iter().filter(|mapping| {
            mapping.executable
                && mapping.path.file_name().is_some_and(|name| is_library(&name.to_string_lossy()))
        });
        files.find_map(|mapping| {
            let binary = Binary::open(
                &self.subject.proc_file("root")?.join(mapping.path.strip_prefix("/").ok()?),
            )
            .ok()?;
            let [id, offset] = binary.globals(
                ["_thread_db_link_map_l_tls_modid", "_thread_db_link_map_l_tls_offset"],
                true,
            );
            // Each has a size, a count and an offset.
            let field = |bytes| {
                Some(u32::from_le_bytes(*binary.code(bytes).get(8..)?.first_chunk()?).into())
            };
            Some([field(id?)?, field(offset?)?])
        })
    }
}
