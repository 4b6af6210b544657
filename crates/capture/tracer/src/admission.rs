//! What can be seen, without touching it, to stand in the way of tracing a process or a program.

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;

use coreglass_linux::files::Root;
use coreglass_linux::launch::find_program;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::{file_size_limit, user_id};
use coreglass_recorder::threads::is_traced_by_another;
use coreglass_symbols::elf::{Binary, Bytes};

use crate::Reason;
use crate::arena::Shape;
use crate::calls::loses_privileges;
use crate::modules::has_restartable_sequences;

const ELF_64: u8 = 2;
const MACHINE_X86_64: [u8; 2] = [62, 0];

/// Of a limited address space, the arena takes no more than one part in this many.
const FAIR_SHARE: u64 = 8;

/// A translated call does not push on it.
pub fn check_shadow_stack(procfs: &Procfs, tid: u32) -> Result<(), Reason> {
    let has_one =
        procfs.status_line(tid, "x86_Thread_features").is_some_and(|on| on.contains("shstk"));
    if has_one { Err(Reason::ShadowStack) } else { Ok(()) }
}

/// The shapes that a process can spare the address space for, the largest first.
pub fn fitting_shapes(procfs: &Procfs, tid: u32, counting: bool) -> Result<Vec<Shape>, Reason> {
    let most = procfs.address_space_limit(tid).map_or(u64::MAX, |limit| limit / FAIR_SHARE);
    let shapes: Vec<_> =
        Shape::choices(counting).into_iter().filter(|shape| shape.size() as u64 <= most).collect();
    // Shared memory is a file, and we are the ones who size it.
    match (shapes.last(), file_size_limit()) {
        (None, _) => Err(Reason::AddressSpaceLimit),
        (Some(least), Some(limit)) if least.layout().size > limit => Err(Reason::FileSizeLimit),
        _ => Ok(shapes),
    }
}

/// Checks a running process.
pub fn check_process(procfs: &Procfs, pid: u32) -> Result<(), Reason> {
    let threads = procfs.threads(pid);
    for &tid in &threads {
        check_shadow_stack(procfs, tid)?;
        // Only a filter of a thread that is stopped can be read, and only by root. A thread that has
        // ended since it was listed stands in nobody's way.
        if user_id() != 0 && procfs.has_own_sandbox(tid) && procfs.stat(tid).is_some() {
            return Err(Reason::HiddenSeccomp);
        } else if is_traced_by_another(procfs, tid) {
            return Err(Reason::Ptrace);
        }
    }
    // The first thread may have ended.
    let tid = threads.last().copied().unwrap_or(pid);
    check_architecture(&procfs.path(tid, "exe"))?;
    fitting_shapes(procfs, tid, false)?;
    let root = Root::at(&procfs.path(tid, "root")).unwrap_or_default();
    for mapping in
        procfs.maps(tid).unwrap_or_default().into_iter().filter(|mapping| mapping.executable)
    {
        if mapping.changeable && mapping.path == Path::new("/memfd: (deleted)") {
            return Err(Reason::Orphaned);
        }
        check_sequences(&root, &mapping.path)?;
    }
    Ok(())
}

/// Checks the program that a command's first word names. One that is not found passes.
pub fn check_program(procfs: &Procfs, word: &OsStr) -> Result<(), Reason> {
    // It will have our own limits.
    fitting_shapes(procfs, std::process::id(), false)?;
    let Some(program) = find_program(word) else { return Ok(()) };
    if loses_privileges(&program) {
        return Err(Reason::GainsPrivileges);
    }
    check_architecture(&program)?;
    check_sequences(&Root::default(), &program)
}

fn check_architecture(program: &Path) -> Result<(), Reason> {
    let mut header = [0; 20];
    let read = Root::default().open(program).and_then(|mut file| file.read_exact(&mut header));
    let foreign = read.is_ok()
        && header.starts_with(b"\x7fELF")
        && (header[4] != ELF_64 || header[18..] != MACHINE_X86_64);
    if foreign { Err(Reason::NotX86_64) } else { Ok(()) }
}

fn check_sequences(root: &Root, path: &Path) -> Result<(), Reason> {
    let bytes = root.open(path).and_then(|file| Bytes::map(&file)).ok();
    match bytes.and_then(|bytes| Binary::parse(bytes, path.into(), Default::default()).ok()) {
        Some(binary) if has_restartable_sequences(&binary) => {
            Err(Reason::restartable_sequences(path))
        }
        _ => Ok(()),
    }
}
