//! Finds debug information that is kept apart from a binary.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use coreglass_linux::files::Root;
use coreglass_model::bytes::hex;
use object::Object;

use super::{Binary, Bytes, build_id, section};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";
const MAX_EMBEDDED_SIZE: usize = 256 << 20;

pub struct DebugFile {
    pub bytes: Bytes,
    pub path: PathBuf,
}

/// Looks where GDB does: by build id, then by the name in `.gnu_debuglink`.
pub fn find(binary: &Binary) -> Option<DebugFile> {
    let file = object::File::parse(&*binary.bytes).ok()?;
    let link = file.gnu_debuglink().ok().flatten();
    let mut candidates = by_build_id(&binary.build_id);
    if let Some((name, _)) = link
        && let Some(folder) = binary.path.parent()
    {
        let mirrored = Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        let folders = [folder.to_owned(), folder.join(".debug"), mirrored];
        candidates.extend(folders.map(|folder| folder.join(OsStr::from_bytes(name))));
    }
    candidates.retain(|path| *path != binary.path);
    first_match(&binary.root, candidates, |bytes| match link {
        Some((_, checksum)) if binary.build_id.is_empty() => crc32fast::hash(bytes) == checksum,
        _ => has_build_id(bytes, &binary.build_id),
    })
}

/// The file into which `dwz` moved what several debug files share.
pub fn find_supplement(root: &Root, debug_file: &DebugFile) -> Option<DebugFile> {
    let file = object::File::parse(&*debug_file.bytes).ok()?;
    let (name, id) = file.gnu_debugaltlink().ok()??;
    let mut candidates = by_build_id(id);
    candidates.push(debug_file.path.parent()?.join(OsStr::from_bytes(name)));
    first_match(root, candidates, |bytes| has_build_id(bytes, id))
}

/// The small symbol file that Fedora and its relatives pack into stripped binaries.
pub fn embedded_symbols(binary: &Binary) -> Option<Bytes> {
    struct Limited(Vec<u8>);
    impl Write for Limited {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            if self.0.len() + bytes.len() > MAX_EMBEDDED_SIZE {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            self.0.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let (_, packed) = section(&binary.bytes, ".gnu_debugdata")?;
    let mut unpacked = Limited(Vec::new());
    lzma_rs::xz_decompress(&mut &*packed, &mut unpacked).ok()?;
    Some(unpacked.0.into())
}

fn by_build_id(id: &[u8]) -> Vec<PathBuf> {
    let Some((first, rest)) = id.split_first() else { return Vec::new() };
    let installed = format!("{SYSTEM_FOLDER}/.build-id/{first:02x}/{}.debug", hex(rest));
    [installed.into()].into_iter().chain(downloaded_path(id)).collect()
}

/// Where every client of debuginfod keeps the debug file that has this build id.
pub fn downloaded_path(id: &[u8]) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let cache = variable("DEBUGINFOD_CACHE_PATH").or_else(|| {
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        Some(caches?.join("debuginfod_client"))
    });
    Some(cache?.join(hex(id)).join("debuginfo"))
}

fn has_build_id(bytes: &[u8], id: &[u8]) -> bool {
    object::File::parse(bytes).is_ok_and(|file| build_id(&file) == id)
}

/// Tries each path in the target's file system, and then in ours.
pub fn first_match(
    root: &Root,
    candidates: Vec<PathBuf>,
    matches: impl Fn(&Bytes) -> bool,
) -> Option<DebugFile> {
    candidates.into_iter().find_map(|path| {
        let bytes = [root, &Root::default()].into_iter().find_map(|root| {
            Bytes::map(&root.open(&path).ok()?).ok().filter(|bytes| matches(bytes))
        })?;
        Some(DebugFile { bytes, path })
    })
}
