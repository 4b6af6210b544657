//! Tells a file's format from its first bytes.
//!
//! Whatever is not a plain recording becomes one, in a temporary file, so that everything after
//! this point has one format to read and can read it twice.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coreglass_enclave::{log, sgx_perf};
use coreglass_guest::Format;
use coreglass_linux::files::open_input;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::Event;
use coreglass_model::recording::{MAGIC, Reader, Writer};
use coreglass_perf::file::{ImportOptions, import, is_perf_data};
use coreglass_perf::journal;
use coreglass_remote::bundle;
use coreglass_symbols::describe::Renamer;
use coreglass_symbols::elf::Binary;
use flate2::read::MultiGzDecoder;
use tempfile::NamedTempFile;

/// How a program starts.
pub const ELF_MAGIC: &[u8] = b"\x7fELF";
/// That of a folder from `perf record --threads` or `--kcore`.
const PERF_MAIN_FILE: &str = "data";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
/// The most that is copied from a pipe or out of a gzip file.
const MAX_SPOOLED: u64 = 32 << 30;

pub fn cannot_read(path: &Path) -> String {
    format!(
        "cannot read {}",
        if path == "-" { "standard input".into() } else { path.to_string_lossy() }
    )
}

pub fn read_events(
    file: impl Read,
    path: &Path,
    mut visit: impl FnMut(Event) -> io::Result<()>,
) -> Result<Vec<Caveat>> {
    let mut reader = Reader::new(file).with_context(|| cannot_read(path))?;
    while let Some(event) = reader.next_event().with_context(|| cannot_read(path))? {
        visit(event)?;
    }
    Ok(reader.damage().caveats())
}

pub fn as_recording(
    path: &Path,
    supplied: Vec<Arc<Binary>>,
    caveats: &mut Vec<Caveat>,
) -> Result<File> {
    let mut file = match open_input(if path == "-" { Path::new("/dev/stdin") } else { path }) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("there is no such file; make one with: coreglass record -- COMMAND")
        }
        opened => opened?,
    };
    let metadata = file.metadata()?;
    let import_bundle = |path: &Path, supplied| {
        rewrite(|writer| Ok(bundle::import(path, supplied, &mut |event| writer.write(event))?))
    };
    if metadata.is_dir() && path.join(bundle::DESCRIPTION).exists() {
        return import_bundle(&path.join(bundle::DESCRIPTION), supplied);
    } else if metadata.is_dir() && path.join(PERF_MAIN_FILE).is_file() {
        return as_recording(&path.join(PERF_MAIN_FILE), supplied, caveats);
    } else if metadata.is_dir() {
        bail!("it is a folder with no trace.json; name a recording or a perf.data file");
    }
    let mut head = read_head(&mut file)?;
    let is_packed = head.starts_with(GZIP_MAGIC);
    let mut rest: Box<dyn Read> = Box::new(file.try_clone()?);
    if is_packed {
        rest = Box::new(MultiGzDecoder::new(io::Cursor::new(head).chain(rest)));
        head = read_head(&mut rest).context("its gzip data is damaged")?;
    }
    let start = &head[..head.len().min(MAGIC.len())];
    if let Some(format) =
        Format::of(&head).filter(|_| !is_profile(start) && !start.starts_with(ELF_MAGIC))
    {
        let trace = head.chain(rest);
        return rewrite(|writer| {
            Ok(coreglass_guest::import(format, trace, &supplied, &mut |event| writer.write(event))?)
        });
    } else if metadata.is_file() && !is_packed && bundle::may_be_description(&head) {
        return import_bundle(path, supplied);
    }
    check_format(start)?;
    if is_packed || !metadata.is_file() {
        file = spool(head.chain(rest), caveats)?;
    }
    let written =
        Some(if metadata.is_file() { metadata.modified()? } else { std::time::SystemTime::now() });
    let folder = path.parent().filter(|_| metadata.is_file() && path != "-").map(Into::into);
    let options =
        |supplied| ImportOptions { supplied, written, owner: Some(metadata.uid()), folder };
    if is_perf_data(start) {
        rewrite(|writer| Ok(import(file, options(supplied), &mut |event| writer.write(event))?))
    } else if start == log::MAGIC {
        file.rewind()?;
        rewrite(|writer| Ok(log::import(file, &mut |event| writer.write(event))?))
    } else if start == sgx_perf::MAGIC {
        import_database(file, path)
    } else if matches!(events_of(&mut file)?.nth(1), Some(Event::Undecoded(_))) {
        let events = events_of(&mut file)?;
        rewrite(|writer| {
            Ok(journal::recover(events, options(supplied), &mut |event| writer.write(event))?)
        })
    } else {
        renamed(file, path, supplied, caveats)
    }
}

/// A recording with the names and lines of these binaries in place of its own.
pub fn renamed(
    mut file: File,
    path: &Path,
    supplied: Vec<Arc<Binary>>,
    caveats: &mut Vec<Caveat>,
) -> Result<File> {
    if supplied.is_empty() {
        return Ok(file);
    }
    rewrite(|writer| {
        let (mut renamer, mut events) = (Renamer::new(supplied), Vec::new());
        file.rewind()?;
        caveats.extend(read_events(&file, path, |event| {
            renamer.pass(event, &mut events);
            events.drain(..).try_for_each(|event| writer.write(&event))
        })?);
        renamer.finish(&mut events);
        Ok(events.iter().try_for_each(|event| writer.write(event))?)
    })
}

/// SQLite reads only a file that has a name, which a stream's copy lacks.
fn import_database(mut file: File, path: &Path) -> Result<File> {
    let mut copy = None;
    let path = if file.metadata()?.nlink() > 0 {
        (if path == "-" { Path::new("/dev/stdin") } else { path }).canonicalize()?
    } else {
        let copy = copy.insert(named_temporary_file()?);
        file.rewind()?;
        io::copy(&mut file, copy).context("copying it to a temporary file failed")?;
        copy.path().into()
    };
    rewrite(|writer| Ok(sgx_perf::import(&path, &mut |event| writer.write(event))?))
}

/// A recording's events up to any fault, which whoever reads it again will meet too.
pub fn events_of(file: &mut File) -> io::Result<impl Iterator<Item = Event>> {
    file.rewind()?;
    let mut reader = Reader::new(file).ok();
    Ok(std::iter::from_fn(move || reader.as_mut()?.next_event().ok()?))
}

/// Whether these first bytes are those of a file that holds a profile.
pub fn is_profile(start: &[u8]) -> bool {
    [&MAGIC[..], log::MAGIC, sgx_perf::MAGIC].contains(&start) || is_perf_data(start)
}

/// An error after the first byte is left for whoever reads on, who meets it again.
fn read_head(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    match input.take(coreglass_guest::HEAD as u64).read_to_end(&mut head) {
        Err(error) if head.is_empty() => Err(error),
        _ => Ok(head),
    }
}

fn check_format(start: &[u8]) -> Result<()> {
    match start {
        [] => bail!("it is empty; record again"),
        _ if MAGIC.starts_with(start) || is_profile(start) => Ok(()),
        _ if start.starts_with(ELF_MAGIC) => {
            bail!("it is a program; profile it with: coreglass record -- PROGRAM")
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', ..]
        | [b'B', b'Z', b'h', ..]
        | [b'P', b'K', 3, 4, ..] => {
            bail!("it is compressed, and only gzip is read directly; unpack it first")
        }
        _ => bail!(
            "it is neither a coreglass recording nor a perf.data file, nor a trace of QEMU, Renode or Spike"
        ),
    }
}

fn no_temporary_file() -> String {
    format!("no temporary file can be made in {}; set TMPDIR", std::env::temp_dir().display())
}

fn temporary_file() -> Result<File> {
    tempfile::tempfile().with_context(no_temporary_file)
}

pub fn named_temporary_file() -> Result<NamedTempFile> {
    NamedTempFile::new().with_context(no_temporary_file)
}

/// Copies a stream to where it can be read again.
fn spool(stream: impl Read, caveats: &mut Vec<Caveat>) -> Result<File> {
    let mut file = temporary_file()?;
    match io::copy(&mut stream.take(MAX_SPOOLED + 1), &mut file) {
        Ok(..=MAX_SPOOLED) => {}
        Ok(_) => bail!("it is larger than 32 GiB; save it as a plain file first"),
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::UnexpectedEof
                    | io::ErrorKind::InvalidInput
                    | io::ErrorKind::InvalidData
            ) =>
        {
            caveats.push(Caveat::GzipDamaged { cause: error.to_string() });
        }
        Err(error) => return Err(error).context("copying it to a temporary file failed"),
    }
    Ok(file)
}

fn rewrite(fill: impl FnOnce(&mut Writer<BufWriter<File>>) -> Result<()>) -> Result<File> {
    let mut writer = Writer::new(BufWriter::new(temporary_file()?))?;
    fill(&mut writer)?;
    Ok(writer.finish()?.into_inner()?)
}
