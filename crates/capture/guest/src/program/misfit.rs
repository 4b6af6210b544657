//! Notices that a file which was given is not of the program that ran.

use std::path::Path;

use coreglass_model::text::base_name;
use coreglass_model::units::grouped;
use foldhash::HashMap;

use super::Program;

/// How the blocks have fitted the files.
#[derive(Default)]
pub struct Tally {
    blocks: u64,
    /// By file: the blocks that are its own, and those of them that have other bytes.
    own: HashMap<usize, [u64; 2]>,
    /// By file and number of page, the blocks at its addresses that are no file's.
    strangers: HashMap<(usize, u64), u64>,
    /// The first file that each page has been seen to be of. Other code there is another program's.
    seen: HashMap<u64, usize>,
    /// Two files have had one page.
    has_rivals: bool,
    /// By file, the blocks at its addresses that are another file's, and have other bytes.
    outranked: HashMap<usize, u64>,
}

impl Tally {
    pub fn explained(&mut self, file: usize, page: Option<u64>, is_as_expected: bool) {
        let [own, different] = self.own.entry(file).or_default();
        (self.blocks, *own, *different) =
            (self.blocks + 1, *own + 1, *different + u64::from(!is_as_expected));
        self.has_rivals |= page.is_some_and(|page| *self.seen.entry(page).or_insert(file) != file);
    }

    pub fn outranked(&mut self, file: usize) {
        *self.outranked.entry(file).or_default() += 1;
    }

    /// Those of a file that has none of its own. Where programs take turns at its addresses, it has just not run.
    fn of_unused(&self, file: usize) -> Option<[u64; 2]> {
        let take_turns =
            self.has_rivals || self.strangers.keys().any(|(_, page)| self.seen.contains_key(page));
        self.outranked
            .get(&file)
            .filter(|_| !take_turns && !self.own.contains_key(&file))
            .map(|&count| [count; 2])
    }

    /// A block is at the addresses of these files, if any, and is of none.
    pub fn unexplained(&mut self, files: impl Iterator<Item = usize>, page: u64) {
        self.blocks += 1;
        files.for_each(|file| *self.strangers.entry((file, page)).or_default() += 1);
    }

    /// The blocks that should have been those of some files, and how many were not.
    fn of(&self, is_meant: impl Fn(usize) -> bool) -> [u64; 2] {
        let strangers = self
            .strangers
            .iter()
            .filter(|((file, page), _)| is_meant(*file) && !self.seen.contains_key(page));
        let own = self.own.iter().filter(|(file, _)| is_meant(**file)).map(|(_, counts)| *counts);
        own.chain(strangers.map(|(_, &count)| [count; 2]))
            .fold([0; 2], |sum, more| [sum[0] + more[0], sum[1] + more[1]])
    }
}

/// Some programs patch themselves, so a few blocks may differ.
fn difference([blocks, different]: [u64; 2]) -> Option<String> {
    (different * 3 > blocks)
        .then(|| format!("{} of {} blocks have other code", grouped(different), grouped(blocks)))
}

fn name_of(path: &Path) -> String {
    base_name(&path.to_string_lossy()).into()
}

impl Program {
    pub fn names(&self) -> String {
        Vec::from_iter(self.files[..self.given].iter().map(|file| name_of(file.binary.path())))
            .join(" and ")
    }

    /// Why the files that were given cannot be the guest's, if they cannot.
    pub fn misfit(&self) -> Option<String> {
        let (names, cause) = match (&self.symbol_map, self.tally.of(|_| true)) {
            _ if self.tally.blocks == 0 => return None,
            (Some(map), _) if map.slide.is_none() => {
                (name_of(&map.path), "no calls led to its symbols".into())
            }
            _ if self.given == 0 => return None,
            (_, [0, _]) => (self.names(), "the guest ran no address of it".into()),
            (_, counts) => (self.names(), difference(counts)?),
        };
        Some(format!("{names} is not the program that ran: {cause}"))
    }

    /// The same of any one of them.
    pub fn odd_one_out(&self) -> Option<String> {
        (0..self.given).find_map(|file| {
            let cause = difference(
                self.tally.of_unused(file).unwrap_or_else(|| self.tally.of(|other| other == file)),
            )?;
            Some(format!(
                "{} is not the program that ran: {cause}",
                name_of(self.files[file].binary.path())
            ))
        })
    }
}
