//! Finds source files for a page or a listing.
//!
//! A recording may be a stranger's, and a page may be passed on. So only what is named like source
//! code is read, whatever path the recording gives.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use coreglass_analysis::page::annotated::Sources;
use coreglass_linux::files::open_input;
use coreglass_model::event::Session;
use coreglass_model::text::{base_name, decode_source};

const LARGEST: u64 = 32 << 20;
const ENDINGS: &str = "c h cc cpp cxx c++ hh hpp hxx tcc inc inl ipp def s asm rs go zig d nim swift m mm \
    f for f77 f90 f95 f03 f08 adb ads pas ml hs jl cu java js y l py pyw pyx";
const TAB: &str = "    ";

/// Where source code is looked for.
#[derive(Default)]
pub struct SourceSearch {
    /// These come first, and are searched by the longest end of each file's path.
    pub folders: Vec<PathBuf>,
    /// Source code is left out.
    pub is_off: bool,
}

pub struct Finder<'o> {
    search: &'o SourceSearch,
    started: Option<SystemTime>,
    files: HashMap<String, Result<Vec<String>, String>>,
}

impl SourceSearch {
    pub(crate) fn for_run(&self, session: &Session) -> Finder<'_> {
        let started =
            session.started_unix_ns.map(|ns| SystemTime::UNIX_EPOCH + Duration::from_nanos(ns));
        Finder { search: self, started, files: HashMap::new() }
    }
}

fn is_source(path: &Path) -> bool {
    match path.extension() {
        Some(ending) => ENDINGS.split(' ').any(|known| ending.eq_ignore_ascii_case(known)),
        // The headers of C++'s library have no ending.
        None => path.starts_with("/usr/include"),
    }
}

impl Finder<'_> {
    fn read(&self, path: &Path) -> Result<Vec<String>, &'static str> {
        if self.search.is_off {
            return Err("is left out");
        }
        let parts = Vec::from_iter(path.iter().filter(|&part| part != "/"));
        let ends = || (0..parts.len()).map(|from| PathBuf::from_iter(&parts[from..]));
        let mut given =
            self.search.folders.iter().flat_map(|folder| ends().map(|end| folder.join(end)));
        let given = given.find(|path| path.is_file());
        let found =
            given.as_deref().unwrap_or(path).canonicalize().ok().filter(|path| path.is_file());
        let found = found.ok_or("was not found; --source FOLDER says where it is")?;
        if !is_source(&found) {
            return Err("is not named like source code");
        }
        let (mut bytes, unreadable) = (Vec::new(), |_| "cannot be read");
        let file = open_input(&found).map_err(unreadable)?;
        let modified =
            file.metadata().and_then(|metadata| metadata.modified()).map_err(unreadable)?;
        if given.is_none() && self.started.is_some_and(|started| modified > started) {
            return Err("has changed since the recording; --source FOLDER shows it all the same");
        } else if file.take(LARGEST + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64
            > LARGEST
        {
            return Err("is larger than 32 MiB");
        }
        Ok(decode_source(&bytes).lines().map(|line| line.trim_end().replace('\t', TAB)).collect())
    }
}

impl Sources for Finder<'_> {
    fn lines(&mut self, path: &str) -> Result<&[String], &str> {
        if !self.files.contains_key(path) {
            let lines =
                self.read(Path::new(path)).map_err(|cause| format!("{} {cause}", base_name(path)));
            self.files.insert(path.into(), lines);
        }
        self.files[path].as_deref().map_err(String::as_str)
    }
}
