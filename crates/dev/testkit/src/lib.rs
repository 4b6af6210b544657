//! What the tests and benchmarks share: programs to profile, outside checkers, and guests.
//!
//! Everything here panics when it fails, which is what a test wants.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used)]

pub mod browser;
pub mod enclave;
pub mod firmware;
pub mod flow;
pub mod guest;
pub mod numap;
pub mod perf_data;
pub mod perfetto;
mod scratch;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use proptest::test_runner::{Config, RngSeed};
pub use scratch::Scratch;

/// Settings for a property test that runs the same cases every time.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x636f_7265),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The value of a `Result<T, String>`, or else skips the test with that reason.
#[macro_export]
macro_rules! need {
    ($requirement:expr) => {
        match $requirement {
            Ok(value) => value,
            Err(reason) => return $crate::skip(&reason),
        }
    };
}

/// Says why the running test does nothing. Under `CI=true` that is a failure.
pub fn skip(reason: &str) {
    assert!(
        !std::env::var("CI").is_ok_and(|value| value == "true"),
        "CI may skip nothing: {reason}"
    );
    let thread = std::thread::current();
    // Written directly, because the test harness hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", thread.name().unwrap_or("a test"));
}

fn existing(path: PathBuf, remedy: &str) -> Result<PathBuf, String> {
    if path.exists() { Ok(path) } else { Err(format!("{} is missing; {remedy}", path.display())) }
}

/// A file that `scripts/checkers` sets up, such as `bin/perf`.
pub fn checker(name: &str) -> Result<PathBuf, String> {
    let folder =
        std::env::var_os("COREGLASS_CHECKERS").ok_or(format!("{name} comes with scripts/test"))?;
    existing(Path::new(&folder).join(name), "scripts/checkers could not set it up")
}

/// A program on the `PATH`.
pub fn installed(name: &str) -> Result<PathBuf, String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found =
        std::env::split_paths(&path).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.ok_or(format!("{name} is not installed"))
}

/// Recordings from other machines, which are kept beside the repository rather than in it.
pub fn shared(name: &str) -> Result<PathBuf, String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../../shared").join(name);
    existing(path, "it is not part of the repository")
}

/// Whether the tests run as root.
pub fn is_root() -> bool {
    std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").unwrap()) == 0
}

/// Runs a command that must succeed, and gives its standard output.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(
        status.success(),
        "{command:?} ended with {status}:\n{}",
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8_lossy(&stdout).into_owned()
}

/// Damages `bytes` in one of the ways that files get damaged; `place` is scaled to their length.
pub fn damage(bytes: &mut Vec<u8>, (kind, place, value): (u8, u32, u8)) {
    let at = ((u64::from(place) * bytes.len() as u64) >> 32) as usize;
    let end = bytes.len().min(at + 1 + usize::from(value));
    match kind % 8 {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => bytes[at..end].fill(0),
        // A huge count, size or offset.
        3 | 4 => bytes[at..end.min(at + 8)].fill(0xff),
        _ => bytes[at..end.min(at + 1)].fill(value),
    }
}
