//! A folder for one test, in which it builds and runs programs.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{is_root, stdout_of};

/// These serve as the linter for the C and C++ sources.
const C_FLAGS: [&str; 9] = [
    "-O2",
    "-g",
    "-pthread",
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wconversion",
    "-Werror",
    "-fomit-frame-pointer",
];

/// A temporary folder that any user may write to.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        Self(folder)
    }
}

impl Scratch {
    /// The path of a file in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The path of one of the programs' sources.
    pub fn source(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(name)
    }

    /// Builds `programs/NAME.c` as `NAME`, with debug information and no frame pointers.
    pub fn build(&self, name: &str, flags: &[&str]) -> PathBuf {
        self.build_with("cc", &format!("{name}.c"), flags)
    }

    /// Builds a C or C++ source with this compiler.
    pub fn build_with(&self, compiler: impl AsRef<OsStr>, source: &str, flags: &[&str]) -> PathBuf {
        let program = self.path(source.rsplit('/').next().unwrap()).with_extension("");
        let mut command = self.command(compiler);
        stdout_of(
            command.args(C_FLAGS).args(flags).arg(Self::source(source)).arg("-o").arg(&program),
        );
        program
    }

    /// A command that runs in it, and has it as its home.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env("HOME", self.0.path());
        command.env("XDG_CACHE_HOME", self.path(".cache")).env_remove("DEBUGINFOD_URLS");
        command
    }

    /// A shell script that runs in it.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }

    /// A user id that nothing else uses, so that it has all of its locked memory; `None` unless
    /// the tests run as root, as they are an ordinary user's already.
    pub fn ordinary_user() -> Option<u32> {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        is_root().then(|| {
            40_000 + std::process::id() % 200 * 100 + TAKEN.fetch_add(1, Ordering::Relaxed)
        })
    }

    /// A script that runs as `user`, under the tightest limits that systems come with.
    pub fn shell_as(&self, user: Option<u32>, script: &str) -> Command {
        let mut command = self.shell(&format!("ulimit -l 64 && ulimit -n 1024 && {script}"));
        if let Some(user) = user {
            command.uid(user).gid(user).env("PATH", "/usr/bin:/bin");
        }
        command
    }
}
