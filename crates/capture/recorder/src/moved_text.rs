//! Knows a file's code again once a program has copied it to anonymous memory or a deleted file at the same address, as
//! servers do in order to run from huge pages.

use std::ops::Range;

use coreglass_linux::files::{MappedFile, Root, undeleted};
use coreglass_linux::memory;
use coreglass_linux::procfs::{Mapping, Procfs};
use coreglass_symbols::data::is_anonymous;

const PAGE: u64 = 4096;
/// So many stretches of this length are compared.
const PROBES: u64 = 8;
const PROBE_SIZE: usize = 256;
/// A linker may leave so many pages more between two segments in memory than in the file.
const MOST_SLACK: u64 = 2;

/// Whether a thread has at `range` what `file` starts with. There is no telling if its memory cannot be read.
pub fn has_copy(tid: u32, range: Range<u64>, file: &[u8]) -> Option<bool> {
    let length = (range.end - range.start).min(file.len() as u64);
    let (mut equal, mut telling) = (0, 0);
    for offset in (0..PROBES).map(|probe| length / PROBES * probe) {
        let found = Some(memory::read(tid, range.start + offset, PROBE_SIZE))
            .filter(|found| !found.is_empty())?;
        if found.iter().any(|&byte| byte != 0) {
            (telling, equal) =
                (telling + 1, equal + u64::from(file[offset as usize..].starts_with(&found)));
        }
    }
    // A probe or a debugger may have patched one.
    Some(equal > 0 && equal * 4 >= telling * 3)
}

/// A process's executable mappings, among which such copies are the files' own.
pub fn code_maps(procfs: &Procfs, tid: u32) -> Vec<Mapping> {
    let mut mappings = procfs.maps(tid).unwrap_or_default();
    restore_files(procfs, tid, &mut mappings);
    mappings.retain(|mapping| mapping.executable);
    mappings
}

/// Makes each such copy among a process's mappings that of its file, which the mapping beside it still is of.
pub fn restore_files(procfs: &Procfs, tid: u32, mappings: &mut [Mapping]) {
    for index in 0..mappings.len() {
        let neighbours = [index.wrapping_sub(1), index + 1].map(|index| mappings.get(index));
        let found = neighbours
            .iter()
            .flatten()
            .find_map(|other| as_part_of(procfs, tid, &mappings[index], other));
        if let Some(mapping) = found {
            mappings[index] = mapping;
        }
    }
}

/// What `own` would be as a mapping of the file that `other` has, if it is a copy of that.
fn as_part_of(procfs: &Procfs, tid: u32, own: &Mapping, other: &Mapping) -> Option<Mapping> {
    let adjoins = other.end == own.start || own.end == other.start;
    let name = own.path.to_string_lossy();
    let has_no_file = is_anonymous(&name) || name.starts_with("[anon") || undeleted(&own.path).1;
    if !own.executable || !adjoins || [0, own.inode].contains(&other.inode) || !has_no_file {
        return None;
    }
    let path = procfs.path(tid, "root").join(other.path.strip_prefix("/").ok()?);
    let file = MappedFile::new(&Root::default().open(&path).ok()?).ok()?;
    let even = other.offset.wrapping_add(own.start).wrapping_sub(other.start);
    let mut offsets = (0..=2 * MOST_SLACK)
        .map(|step| even.wrapping_add(step * PAGE).wrapping_sub(MOST_SLACK * PAGE));
    let has_it = |&offset: &u64| {
        file.as_ref()
            .get(offset as usize..)
            .and_then(|rest| has_copy(tid, own.start..own.end, rest))
            == Some(true)
    };
    Some(Mapping {
        offset: offsets.find(has_it)?,
        inode: other.inode,
        path: other.path.clone(),
        ..own.clone()
    })
}
