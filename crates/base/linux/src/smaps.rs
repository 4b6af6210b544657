//! Which pages a process has touched, by the accessed bits of its page tables.

use std::fs;
use std::io;

use crate::procfs::{Mapping, Procfs, parse_mapping};

/// A mapping, and what `smaps` says of its pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// The mapping.
    pub mapping: Mapping,
    /// The bytes that have been touched since the bits were last cleared. The kernel keeps no such
    /// count for hugetlbfs, all of which is taken to have been.
    pub touched: u64,
    /// The bytes that are in memory.
    pub resident: u64,
    /// Some of its pages are huge ones.
    pub huge: bool,
}

impl Procfs {
    /// The mappings of the process of a thread.
    pub fn page_usage(&self, tid: u32) -> io::Result<Vec<Usage>> {
        Ok(parse(&fs::read(self.path(tid, "smaps"))?))
    }

    /// Marks every page as untouched.
    pub fn clear_accessed_bits(&self, tid: u32) -> io::Result<()> {
        fs::write(self.path(tid, "clear_refs"), "1")
    }

    /// Empties the process's TLB entries, as a page that has one never sets its accessed bit.
    ///
    /// The one request that does so also clears the soft-dirty bits, where the kernel has those.
    pub fn flush_translations(&self, tid: u32) -> io::Result<()> {
        fs::write(self.path(tid, "clear_refs"), "4")
    }

    /// Whether the process tracks its own writes by soft-dirty bits, as Boehm's collector may.
    pub fn uses_soft_dirty_bits(&self, tid: u32) -> bool {
        let descriptors = fs::read_dir(self.path(tid, "fd")).into_iter().flatten().flatten();
        descriptors
            .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
            .any(|file| file.ends_with("clear_refs"))
    }
}

fn parse(text: &[u8]) -> Vec<Usage> {
    let mut all: Vec<Usage> = Vec::new();
    for line in text.split(|&byte| byte == b'\n') {
        if !line.first().is_some_and(u8::is_ascii_uppercase) {
            let new = |mapping| Usage { mapping, touched: 0, resident: 0, huge: false };
            all.extend(parse_mapping(line).map(new));
        } else if let (Some(usage), Some((key, bytes @ 1..))) = (all.last_mut(), size_field(line)) {
            match key {
                "Rss" => usage.resident += bytes,
                "Referenced" => usage.touched += bytes,
                "AnonHugePages" | "ShmemPmdMapped" | "FilePmdMapped" => usage.huge = true,
                "Shared_Hugetlb" | "Private_Hugetlb" => {
                    (usage.touched, usage.resident) =
                        (usage.touched + bytes, usage.resident + bytes);
                    usage.huge = true;
                }
                _ => {}
            }
        }
    }
    all
}

fn size_field(line: &[u8]) -> Option<(&str, u64)> {
    let (key, value) = str::from_utf8(line).ok()?.split_once(':')?;
    Some((key, value.strip_suffix(" kB")?.trim().parse::<u64>().ok()? << 10))
}

#[cfg(test)]
mod tests {
    #[test]
    fn hugetlb_pages_count_whole_although_the_kernel_leaves_them_out() {
        let text = "\
a000-e000 rw-p 00000000 00:00 0 \nRss:  12 kB\nReferenced:  8 kB\nAnonHugePages:  0 kB\nVmFlags: rd
200000-600000 rw-p 00000000 00:0f 9 /anon_hugepage (deleted)\nRss: 0 kB\nPrivate_Hugetlb: 2048 kB\n";
        let found = super::parse(text.as_bytes());
        let found: Vec<_> = found
            .iter()
            .map(|mapping| (mapping.touched >> 10, mapping.resident >> 10, mapping.huge))
            .collect();
        assert_eq!(found, [(8, 12, false), (2048, 2048, true)]);
    }
}
