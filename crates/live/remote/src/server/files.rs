//! Lets a debugger on another machine read a live process's program and libraries.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use coreglass_linux::files::Root;

use super::{Reply, Server, needed};
use crate::wire::{MAX_PACKET, from_hex, numbers};

const MOST_OPEN: usize = 512;
/// The size of the protocol's `struct stat`, and where the mode and the size are in it.
const STAT: (usize, usize, usize) = (64, 8, 28);

impl Server {
    pub(super) fn file_request(&mut self, text: &str) -> Reply {
        let (operation, rest) = needed(text.split_once(':'))?;
        let Some(root) = self.subject.proc_file("root") else { return Ok(Vec::new()) };
        let file =
            |number| self.files.get(&number).ok_or(io::Error::from_raw_os_error(libc::EBADF));
        let with_data = |bytes: Vec<u8>| [format!("F{:x};", bytes.len()).into(), bytes].concat();
        let outcome = match operation {
            "setfs" => Ok(b"F0".into()),
            "open" => {
                let (path, flags) = needed(rest.split_once(','))?;
                let (path, [flags, _]) = (needed(from_hex(path))?, needed(numbers(flags))?);
                self.open(&root, Path::new(OsStr::from_bytes(&path)), flags)
            }
            "close" => Ok(self
                .files
                .remove(&needed(numbers::<1>(rest))?[0])
                .map_or("F-1,9", |_| "F0")
                .into()),
            "pread" => {
                let [number, length, offset] = needed(numbers(rest))?;
                let mut bytes = vec![0; length.min(MAX_PACKET as u64 / 2) as usize];
                file(number)
                    .and_then(|file| file.read_at(&mut bytes, offset))
                    .map(|length| with_data(bytes[..length].into()))
            }
            "fstat" => file(needed(numbers::<1>(rest))?[0]).and_then(|file| file.metadata()).map(
                |metadata| {
                    let mut bytes = vec![0; STAT.0];
                    bytes[STAT.1..][..4].copy_from_slice(&0o100_444u32.to_be_bytes());
                    bytes[STAT.2..][..8].copy_from_slice(&metadata.len().to_be_bytes());
                    with_data(bytes)
                },
            ),
            _ => Ok(Vec::new()),
        };
        Ok(outcome.unwrap_or_else(|error| {
            format!("F-1,{:x}", error.raw_os_error().unwrap_or(libc::EINVAL)).into()
        }))
    }

    fn open(&mut self, root: &Path, path: &Path, flags: u64) -> io::Result<Vec<u8>> {
        // LLDB sets a high bit for close-on-exec.
        if flags & 0xfff != 0 || self.files.len() >= MOST_OPEN {
            return Err(io::Error::from_raw_os_error(if flags & 0xfff == 0 {
                libc::EMFILE
            } else {
                libc::EROFS
            }));
        }
        let number = self.files.last_key_value().map_or(1, |last| last.0 + 1);
        let root = if path.starts_with("/proc") { Root::default() } else { Root::at(root)? };
        self.files.insert(number, root.open(path)?);
        Ok(format!("F{number:x}").into())
    }
}
