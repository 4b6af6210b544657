//! Split DWARF: the units that a build has left in `.dwo` files, or has packed into one `.dwp`.

use std::cell::{Cell, OnceCell};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use coreglass_linux::files::Root;
use gimli::{Dwarf, DwarfPackageSections, DwarfSections, EndianSlice, LittleEndian, SectionId};

use super::debug_file::first_match;
use super::declarations::Slice;
use super::{Binary, Bytes, section};

/// The files of one binary's split units. Each is opened when its unit is first needed.
pub struct SplitUnits {
    root: Arc<Root>,
    binary: PathBuf,
    package: OnceCell<Option<DwarfPackageSections<Bytes>>>,
    /// There is a place for each unit, since what has been read borrows from it.
    files: Vec<OnceCell<DwarfSections<Bytes>>>,
    used: Cell<usize>,
}

fn part(file: &Bytes, id: SectionId) -> Result<Bytes, gimli::Error> {
    Ok(id
        .dwo_name()
        .and_then(|name| section(file, name))
        .map_or_else(|| Vec::new().into(), |found| found.1))
}

fn slice(bytes: &Bytes) -> Slice<'_> {
    EndianSlice::new(bytes, LittleEndian)
}

impl SplitUnits {
    pub fn new(binary: &Binary, units: usize) -> Self {
        let files = std::iter::repeat_with(OnceCell::new).take(units).collect();
        Self {
            root: binary.root.clone(),
            binary: binary.path.clone(),
            package: OnceCell::new(),
            files,
            used: Cell::new(0),
        }
    }

    /// Finishes a lookup, with any unit that it asks for.
    pub fn resolve<'a, L: LookupContinuation<Buf = Slice<'a>>>(
        &'a self,
        mut lookup: LookupResult<L>,
    ) -> L::Output {
        loop {
            lookup = match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => continuation.resume(
                    self.in_package(&load).or_else(|| self.in_own_file(&load)).map(Arc::new),
                ),
            };
        }
    }

    fn in_package<'a>(&'a self, wanted: &SplitDwarfLoad<Slice<'a>>) -> Option<Dwarf<Slice<'a>>> {
        let package = self.package.get_or_init(|| {
            let file =
                first_match(&self.root, vec![self.binary.with_added_extension("dwp")], |_| true)?;
            DwarfPackageSections::load(|id| part(&file.bytes, id)).ok()
        });
        let package = package.as_ref()?.borrow(slice, EndianSlice::new(&[], LittleEndian)).ok()?;
        package.find_cu(wanted.dwo_id, &wanted.parent).ok()?
    }

    /// The file is where the compiler put it, or beside the binary. One of another build is not used.
    fn in_own_file<'a>(&'a self, wanted: &SplitDwarfLoad<Slice<'a>>) -> Option<Dwarf<Slice<'a>>> {
        let path = |bytes: Option<Slice<'a>>| Some(Path::new(OsStr::from_bytes(bytes?.slice())));
        let name = path(wanted.path)?;
        let candidates = vec![
            path(wanted.comp_dir).unwrap_or(Path::new("")).join(name),
            self.binary.with_file_name(name.file_name()?),
        ];
        let read = |file: &Bytes| DwarfSections::load(|id| part(file, id)).ok();
        let is_wanted = |sections: DwarfSections<Bytes>| {
            let mut dwarf = sections.borrow(slice);
            dwarf.file_type = gimli::DwarfFileType::Dwo;
            let mut headers = dwarf.units();
            let mut units = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok());
            units.any(|unit| unit.dwo_id == Some(wanted.dwo_id))
        };
        let file = first_match(&self.root, candidates, |file| read(file).is_some_and(is_wanted))?;
        let (place, sections) =
            (self.files.get(self.used.replace(self.used.get() + 1))?, read(&file.bytes)?);
        let mut dwarf = place.get_or_init(|| sections).borrow(slice);
        dwarf.make_dwo(&wanted.parent);
        Some(dwarf)
    }
}
