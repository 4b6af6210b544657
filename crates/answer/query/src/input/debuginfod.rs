//! Fetches the debug files that a recording lacks from the servers in `DEBUGINFOD_URLS`.
//!
//! `curl` does the talking, as it knows this machine's proxies and certificates.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coreglass_model::bytes::hex;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Module, ModuleKind};
use coreglass_model::order::Order;
use coreglass_symbols::elf::{Binary, downloaded_path};
use foldhash::{HashMap, HashSet};
use tempfile::NamedTempFile;

use super::formats::events_of;
use super::progress::Progress;

/// For all files together, unless `DEBUGINFOD_MAXTIME` says otherwise.
const USUAL_SECONDS: u64 = 120;
/// A server may have to unpack a package before it sends anything.
const LIMITS: &str = "--connect-timeout 5 --speed-time 30 --speed-limit 1000 --max-filesize 4G";
/// An empty file in the cache says for so long that no server has it, as with other clients.
const MISS_LASTS: Duration = Duration::from_secs(600);
const CURL_NO_SUCH_FILE: i32 = 37;

struct Servers {
    /// Those that have not failed.
    urls: Vec<String>,
    has_failed: bool,
    started: Instant,
    allowed: Duration,
}

/// The debug files for what a recording has no lines of. `supplied` are at hand already.
pub fn fetch(
    recording: &mut File,
    supplied: &[Arc<Binary>],
    caveats: &mut Vec<Caveat>,
) -> Result<Vec<Arc<Binary>>> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let urls = Vec::from_iter(
        variable("DEBUGINFOD_URLS")
            .split_whitespace()
            .filter(|url| url.contains("://"))
            .map(String::from),
    );
    if urls.is_empty() {
        return Ok(Vec::new());
    }
    let mut seen = HashSet::from_iter(supplied.iter().map(|file| file.build_id().to_vec()));
    let modules =
        without_lines(recording)?.into_iter().filter(|module| seen.insert(module.build_id.clone()));
    let seconds = variable("DEBUGINFOD_MAXTIME").parse().ok().filter(|&seconds| seconds > 0);
    let allowed = Duration::from_secs(seconds.unwrap_or(USUAL_SECONDS));
    let mut servers = Servers { urls, has_failed: false, started: Instant::now(), allowed };
    let debug_file = |module: Module| {
        let _progress =
            Progress::start(&format!("fetching the debug file of {}", module.path), None);
        let mut failed =
            |cause| caveats.push(Caveat::DebugFileUnfetched { module: module.path.clone(), cause });
        let file = servers
            .file(&module.build_id, &mut failed)
            .filter(|file| file.has_section(".symtab"))?;
        // The reader of its DWARF finds this in the cache.
        file.supplement_id().and_then(|id| servers.file(id, &mut failed));
        Some(Arc::new(file))
    };
    Ok(modules.filter_map(debug_file).collect())
}

/// The modules that ran, have a build id and have no lines. The busiest is first, as time may run out.
fn without_lines(recording: &mut File) -> Result<Vec<Module>> {
    let (mut modules, mut described, mut uses) =
        (Vec::new(), HashSet::default(), HashMap::<u32, u64>::default());
    let mut count = |module| *uses.entry(module).or_default() += 1;
    for event in events_of(recording)? {
        match event {
            Event::Module(module) if module.unreadable.is_none() && !module.build_id.is_empty() => {
                modules.push(module)
            }
            Event::SourceMap(map) => _ = described.insert(map.module),
            Event::Sample(sample) => count(sample.module),
            Event::Mapped(mapped) => count(mapped.module),
            Event::Stack(stack) => stack.modules.into_iter().for_each(&mut count),
            _ => {}
        }
    }
    modules.retain(|module| {
        module.kind() == ModuleKind::File
            && uses.contains_key(&module.id)
            && !described.contains(&module.id)
    });
    modules.order_by_key(|module| Reverse(uses[&module.id]));
    Ok(modules)
}

impl Servers {
    /// From the cache, or else from the first server that has it. One that fails is not asked again.
    fn file(&mut self, id: &[u8], failed: &mut impl FnMut(String)) -> Option<Binary> {
        let path = downloaded_path(id)?;
        let is_recent_miss = |file: fs::Metadata| {
            file.len() == 0
                && file.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age < MISS_LASTS))
        };
        let cached = open(&path, id);
        if cached.is_none() && !fs::metadata(&path).is_ok_and(is_recent_miss) {
            for url in self.urls.clone() {
                match self.download(&url, id, &path) {
                    Ok(true) => return open(&path, id),
                    Ok(false) => {}
                    Err(error) => {
                        failed(format!("{error:#}"));
                        self.urls.retain(|other| *other != url);
                        self.has_failed = true;
                    }
                }
            }
            // Failing to note the miss only costs another request.
            _ = (!self.has_failed).then(|| File::create(&path));
        }
        cached
    }

    /// Whether the server has the file. It reaches `path` only whole and with the right id.
    fn download(&self, url: &str, id: &[u8], path: &Path) -> Result<bool> {
        let left = self.allowed.saturating_sub(self.started.elapsed());
        ensure!(
            left.as_millis() > 0,
            "the {} seconds of DEBUGINFOD_MAXTIME are over",
            self.allowed.as_secs()
        );
        let folder = path.parent().unwrap_or(path);
        let file = fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder));
        let file = file.with_context(|| format!("cannot write to {}", folder.display()))?;
        let answer = Command::new("curl")
            .args("--disable --silent --show-error --fail --globoff --location --write-out %{http_code}".split(' '))
            .args(LIMITS.split(' '))
            .args(["--max-time", &format!("{:.3}", left.as_secs_f64())])
            .args(["--url", &format!("{}/buildid/{}/debuginfo", url.trim_end_matches('/'), hex(id))])
            .arg("--output")
            .arg(file.path())
            .stdin(Stdio::null())
            .output()
            .context("cannot run curl")?;
        if answer.stdout == b"404" || answer.status.code() == Some(CURL_NO_SUCH_FILE) {
            return Ok(false);
        } else if !answer.status.success() {
            bail!(
                "{}",
                String::from_utf8_lossy(&answer.stderr).lines().next().unwrap_or("curl was killed")
            );
        }
        ensure!(open(file.path(), id).is_some(), "the server sent another file");
        file.persist(path)?;
        Ok(true)
    }
}

fn open(path: &Path, id: &[u8]) -> Option<Binary> {
    Binary::open(path).ok().filter(|file| file.build_id() == id)
}
