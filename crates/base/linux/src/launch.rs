//! Starting a command so that it can be watched from its first instruction.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::pipe::{PipeFlags, pipe_with};

use crate::checked;
use crate::signals::Signals;

/// The file that `exec` would run for a command's first word.
pub fn find_program(word: &OsStr) -> Option<PathBuf> {
    let can_run = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if word.as_bytes().contains(&b'/') {
        return Some(word.into()).filter(can_run);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(word)).find(can_run)
}

/// A forked process that waits, before `exec`, to be released. If dropped first, it exits.
pub struct Child {
    pid: u32,
    gate: Option<File>,
    /// Gives a byte once the process waits, then an errno if `exec` fails, and closes if it succeeds.
    exec_report: File,
}

impl Child {
    /// Forks. The command keeps our standard streams, process group and environment, in which
    /// `variables` are set.
    pub fn suspended(
        command: &[OsString],
        variables: &[(OsString, OsString)],
        signals: &Signals,
    ) -> io::Result<Self> {
        let words = c_strings(command.iter().cloned())?;
        let program = words.first().ok_or(io::ErrorKind::InvalidInput)?;
        let kept =
            std::env::vars_os().filter(|(name, _)| variables.iter().all(|(set, _)| set != name));
        let settings = kept.chain(variables.iter().cloned());
        let settings = c_strings(settings.map(|(name, value)| [name, value].join("=".as_ref())))?;
        let (argv, environment) = (pointers(&words), pointers(&settings));
        let (gate_out, gate_in) = pipe_with(PipeFlags::CLOEXEC)?;
        let (report_out, report_in) = pipe_with(PipeFlags::CLOEXEC)?;
        // SAFETY: the child allocates nothing, takes no lock and never returns, and both arrays are
        // null-terminated ones of strings that outlive the call.
        let pid = unsafe {
            let pid = checked(libc::fork())?;
            if pid == 0 {
                libc::close(gate_in.as_raw_fd());
                // Under Yama this lets our other child, which holds ptrace, attach.
                libc::prctl(libc::PR_SET_PTRACER, libc::getppid() as libc::c_ulong);
                libc::write(report_in.as_raw_fd(), c"".as_ptr().cast(), 1);
                let mut byte = 0u8;
                if libc::read(gate_out.as_raw_fd(), (&raw mut byte).cast(), 1) == 1 {
                    libc::prctl(libc::PR_SET_PTRACER, 0 as libc::c_ulong);
                    signals.inherited.restore();
                    libc::execvpe(program.as_ptr(), argv.as_ptr(), environment.as_ptr());
                    libc::write(report_in.as_raw_fd(), libc::__errno_location().cast(), 4);
                }
                libc::_exit(127);
            }
            pid
        };
        drop(report_in);
        let mut exec_report = File::from(report_out);
        exec_report.read_exact(&mut [0])?;
        rustix::io::ioctl_fionbio(&exec_report, true)?;
        Ok(Self { pid: pid as u32, gate: Some(gate_in.into()), exec_report })
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Lets it call `exec`.
    pub fn release(&mut self) -> io::Result<()> {
        self.gate.take().map_or(Ok(()), |mut gate| gate.write_all(&[1]))
    }

    /// Whether `exec` worked, or `None` if that is not known yet. It never blocks.
    pub fn exec_outcome(&mut self) -> Option<io::Result<()>> {
        let mut errno = [0; 4];
        match self.exec_report.read(&mut errno).ok()? {
            0 => Some(Ok(())),
            _ => Some(Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno)))),
        }
    }

    /// Collects it if it has ended. It never blocks.
    pub fn poll_exit(&self) -> Option<Exit> {
        let (pid, mut status) = (self.pid as i32, 0);
        // SAFETY: all-zero bytes are a valid `rusage`.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: both pointers are to live locals.
        let ended = unsafe { libc::wait4(pid, &raw mut status, libc::WNOHANG, &raw mut usage) };
        let ns =
            |time: libc::timeval| time.tv_sec as u64 * 1_000_000_000 + time.tv_usec as u64 * 1_000;
        (ended == pid).then(|| Exit {
            code: libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status)),
            signal: libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)),
            user_ns: ns(usage.ru_utime),
            system_ns: ns(usage.ru_stime),
            page_faults: (usage.ru_minflt + usage.ru_majflt) as u64,
        })
    }
}

fn c_strings(words: impl Iterator<Item = OsString>) -> io::Result<Vec<CString>> {
    words.map(|word| Ok(CString::new(word.as_bytes())?)).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const libc::c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// Its exit code, unless a signal killed it.
    pub code: Option<i32>,
    /// The signal that killed it.
    pub signal: Option<i32>,
    /// CPU time in user mode, that of the children it waited for included.
    pub user_ns: u64,
    /// CPU time in the kernel, likewise.
    pub system_ns: u64,
    /// Page faults, likewise.
    pub page_faults: u64,
}
