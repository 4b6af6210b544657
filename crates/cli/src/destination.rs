//! Where output goes. An existing file is touched only once its replacement is known to be good.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempPath;

/// A file being written beside the place that it will take.
pub struct Pending {
    /// `None` for a device or a pipe, which is written directly, and once it has been put in place.
    temporary: Option<TempPath>,
    path: PathBuf,
}

impl Pending {
    /// The mode is reduced by the umask.
    pub fn create(path: &Path, mode: u32) -> Result<(Self, File)> {
        let context = || format!("cannot write {}", path.display());
        // A link in /dev or /proc names a stream that is already open, such as standard output.
        let is_stream = path.starts_with("/dev") && path.is_symlink() || path.starts_with("/proc");
        if is_stream || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            let file = File::options().append(true).open(path).with_context(context)?;
            return Ok((Self { temporary: None, path: path.into() }, file));
        }
        let path =
            path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(context)?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(".coreglass-").permissions(fs::Permissions::from_mode(mode));
        let created = builder.tempfile_in(path.parent().unwrap_or(&path));
        // The library's own message would name the temporary file.
        let (file, temporary) = created
            .map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => io::Error::other("its folder does not exist"),
                kind => kind.into(),
            })
            .with_context(context)?
            .into_parts();
        Ok((Self { temporary: Some(temporary), path }, file))
    }

    /// Moves the file into place, where it may go on being written. With `keep_old`, what was
    /// there gets `.old` added to its name.
    pub fn put_in_place(&mut self, keep_old: bool) -> Result<()> {
        let Some(temporary) = self.temporary.take() else { return Ok(()) };
        // From here on it holds data, and is not removed whatever happens.
        let temporary = temporary.keep()?;
        let backed_up = if keep_old && self.path.exists() {
            fs::rename(&self.path, self.path.with_added_extension("old"))
        } else {
            Ok(())
        };
        backed_up.and_then(|()| fs::rename(&temporary, &self.path)).with_context(|| {
            let wanted = std::mem::replace(&mut self.path, temporary);
            format!(
                "the output is in {}, because {} cannot be replaced",
                self.path.display(),
                wanted.display()
            )
        })
    }

    /// Where the file can be read back, if anywhere.
    pub fn readable_path(&self) -> Option<&Path> {
        Some(self.path.as_path()).filter(|path| path.is_file() && !path.is_symlink())
    }
}

/// Runs `write` on the file at `path`, or on standard output if there is none or it is `-`.
pub fn write_to(
    path: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let Some(path) = path.filter(|&path| path != "-") else {
        let mut out = BufWriter::new(io::stdout().lock());
        write(&mut out)?;
        return out.flush().context("cannot write to standard output");
    };
    refuse_to_replace_a_recording(path)?;
    write_file(path, path.metadata().map_or(0o666, |old| old.mode() & 0o777), false, write)
}

/// The same for what is a recording itself: only its owner may read it, and an old one is kept.
pub fn write_private(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    write_file(path, 0o600, true, write)
}

/// Lets `write` fill a new folder, which then takes the place of none or of an empty one.
pub fn write_folder(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    if path.exists() && !path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
        bail!("{} exists; remove it, or name another folder", path.display());
    }
    let fill = || {
        let path = std::path::absolute(path)?;
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(".coreglass-").permissions(fs::Permissions::from_mode(0o700));
        let folder = builder
            .tempdir_in(path.parent().unwrap_or(&path))
            .map_err(|error| io::Error::from(error.kind()))?;
        write(folder.path())?;
        fs::rename(folder.path(), path)
    };
    fill().with_context(|| format!("cannot write {}", path.display()))
}

fn write_file(
    path: &Path,
    mode: u32,
    keep_old: bool,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let (mut pending, file) = Pending::create(path, mode)?;
    let mut out = BufWriter::new(file);
    write(&mut out)
        .and_then(|()| Ok(out.flush()?))
        .with_context(|| format!("cannot write {}", path.display()))?;
    pending.put_in_place(keep_old)
}

/// `-o` names the recording for `record`, so it is an easy slip to give it to `report` too.
fn refuse_to_replace_a_recording(path: &Path) -> Result<()> {
    let mut start = [0; 8];
    if path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && crate::input::is_profile(&start)
    {
        bail!(
            "{} is a recording and would be lost; -o names the output, and the input comes without a flag",
            path.display()
        );
    }
    Ok(())
}
