//! Names for generated code, from the perf map or jitdump file that its compiler wrote.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use coreglass_linux::files::Root;
use coreglass_linux::procfs::Procfs;
use coreglass_model::event::NameOrigin;
use coreglass_symbols::describe::{Request, function};
use coreglass_symbols::jit::JitFile;

use crate::Output;

/// File times come from a coarser clock.
const TIME_SLACK: Duration = Duration::from_millis(50);

/// Writes the names that thread `tid`'s process has published, for `module`. A file from before it
/// was `born` belongs to an earlier process with the same id.
pub fn write(procfs: &Procfs, tid: u32, born: Option<SystemTime>, module: u32, output: &Output) {
    let (Ok(root), Some(pid)) =
        (Root::at(&procfs.path(tid, "root")), procfs.status_number(tid, "NStgid"))
    else {
        return;
    };
    let owner = procfs.status_number(tid, "Uid");
    let dump_name = format!("jit-{pid}.dump");
    let mapped = procfs.maps(tid).unwrap_or_default().into_iter().map(|mapping| mapping.path);
    let dumps =
        mapped.filter(|path| path.ends_with(&dump_name)).map(|path| (path, JitFile::jitdump()));
    let perf_map = (PathBuf::from(format!("/tmp/perf-{pid}.map")), JitFile::perf_map());
    for (path, mut reader) in [perf_map].into_iter().chain(dumps) {
        let Ok((Ok(metadata), file)) = root.open(&path).map(|file| (file.metadata(), file)) else {
            continue;
        };
        let stale = born
            .zip(metadata.modified().ok())
            .is_some_and(|(born, written)| written + TIME_SLACK < born);
        if stale || owner.is_some_and(|owner| ![owner, 0].contains(&metadata.uid())) {
            continue;
        }
        let mut lines = Vec::new();
        for found in reader.read_new(&file, true) {
            output.write(function(module, found.symbol, NameOrigin::Symbol));
            lines.extend(
                (!found.rows.is_empty()).then_some(Request::Lines { module, rows: found.rows }),
            );
        }
        output.describe(lines);
    }
}
