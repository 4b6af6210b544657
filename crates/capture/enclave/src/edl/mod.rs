//! Reads EDL files, and numbers their functions as Intel's generator does.

mod condition;
mod imports;
mod lexer;
mod parser;
mod preprocessor;

use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use imports::read;

/// Imports, includes, macros and brackets nest no deeper.
const MAX_DEPTH: usize = 64;

/// What the generator was told beside the file.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// Where imports are looked for, after the importing file's own folder.
    pub search_paths: Vec<PathBuf>,
    /// Macros, as `NAME` or `NAME=VALUE`.
    pub defines: Vec<String>,
}

/// What is wrong, and where.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct Error {
    place: String,
    cause: String,
}

type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
struct Place {
    file: Rc<Path>,
    line: u32,
}

impl Place {
    fn error(&self, cause: impl Into<String>) -> Error {
        Error { place: self.to_string(), cause: cause.into() }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}:{}", self.file.display(), self.line)
    }
}

impl Setup {
    /// The file that is named at a place.
    fn find(&self, name: &str, place: &Place) -> Result<PathBuf> {
        let folders =
            place.file.parent().into_iter().chain(self.search_paths.iter().map(AsRef::as_ref));
        let name = name.replace('\\', "/");
        folders.map(|folder| folder.join(&name)).find(|path| path.exists()).ok_or_else(|| {
            let hint = if name.starts_with("sgx_") { ", or set SGX_SDK" } else { "" };
            place.error(format!("{name} is not found; name its folder with -I{hint}"))
        })
    }
}
