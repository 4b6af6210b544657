//! Works out why the kernel refuses something, and the narrowest change that would allow it.

use std::io;

use coreglass_linux::error_text;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::user_id;

const GRANT_PERFMON: &str = "sudo setcap cap_perfmon+ep \"$(command -v coreglass)\"";

/// Something that stands in the way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// What it is.
    pub cause: String,
    /// The least that removes it.
    pub fix: String,
}

impl Obstacle {
    /// From any kind of text.
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }
}

/// What perf events are wanted for. Each has its own level of `perf_event_paranoid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The user code of one's own processes.
    OwnProcesses = 2,
    /// Kernel code too.
    Kernel = 1,
    /// Every process.
    Machine = 0,
}

fn under_seccomp(procfs: &Procfs) -> bool {
    procfs.status_number(std::process::id(), "Seccomp").is_some_and(|mode| mode != 0)
}

/// `filtered` says that the call never reaches the kernel's own code.
pub fn perf_obstacle(procfs: &Procfs, need: Need, error: &io::Error, filtered: bool) -> Obstacle {
    let paranoid = procfs.sysctl("kernel/perf_event_paranoid");
    let refused = error.kind() == io::ErrorKind::PermissionDenied;
    match paranoid {
        _ if filtered && under_seccomp(procfs) => Obstacle::new(
            "a seccomp filter blocks perf_event_open",
            "allow that call in the filter; in Docker, add --cap-add PERFMON",
        ),
        _ if filtered => Obstacle::new(
            "this kernel or sandbox has no perf events",
            "use a kernel built with CONFIG_PERF_EVENTS",
        ),
        Some(level) if refused && level > need as i64 => Obstacle::new(
            format!("kernel.perf_event_paranoid is {level}"),
            match need {
                Need::OwnProcesses => "run: sudo sysctl kernel.perf_event_paranoid=2".into(),
                _ => format!("use sudo, or let this one program do it: {GRANT_PERFMON}"),
            },
        ),
        _ if refused => Obstacle::new(
            "a security module such as SELinux or AppArmor refuses perf events",
            "allow perf_event in the policy for this program",
        ),
        _ => Obstacle::new(
            format!("perf_event_open failed ({})", error_text(error)),
            "use Linux 4.17 or later",
        ),
    }
}

/// Why a process may not be sampled although our own may.
pub fn process_obstacle(procfs: &Procfs, pid: u32) -> Obstacle {
    match procfs.status_number(pid, "Uid") {
        Some(owner) if owner != user_id() => {
            Obstacle::new(format!("it belongs to user {owner}"), "run as that user, or use sudo")
        }
        _ => Obstacle::new(
            "it has more privileges than coreglass, or is marked not dumpable",
            "use sudo",
        ),
    }
}

/// Why a child of ours may not be traced.
pub fn ptrace_obstacle(procfs: &Procfs, error: &io::Error) -> Obstacle {
    match procfs.sysctl("kernel/yama/ptrace_scope") {
        Some(2) => Obstacle::new(
            "kernel.yama.ptrace_scope is 2",
            "run: sudo sysctl kernel.yama.ptrace_scope=1",
        ),
        Some(3) => Obstacle::new(
            "kernel.yama.ptrace_scope is 3",
            "set it to 1 in /etc/sysctl.d and reboot",
        ),
        _ if under_seccomp(procfs) => Obstacle::new(
            "a seccomp filter blocks ptrace",
            "allow that call in the filter; in Docker, add --cap-add SYS_PTRACE",
        ),
        _ => Obstacle::new(
            format!("ptrace failed ({})", error_text(error)),
            "run coreglass outside any debugger, and check the security policy",
        ),
    }
}

/// Why a running process may not be traced.
pub fn attach_obstacle(procfs: &Procfs, pid: u32, error: &io::Error) -> Obstacle {
    let is_ours = procfs.status_number(pid, "Uid") == Some(user_id());
    match inspection_obstacle(procfs).filter(|_| is_ours) {
        Some(obstacle) => obstacle,
        None if error.kind() == io::ErrorKind::PermissionDenied && user_id() != 0 => {
            process_obstacle(procfs, pid)
        }
        None => ptrace_obstacle(procfs, error),
    }
}

/// Why the memory of our own user's processes may not be read, unless they are our descendants.
pub fn inspection_obstacle(procfs: &Procfs) -> Option<Obstacle> {
    const CAP_SYS_PTRACE: u32 = 19;
    let capabilities = procfs.status_word(std::process::id(), "CapEff");
    let capable = capabilities
        .and_then(|mask| u64::from_str_radix(&mask, 16).ok())
        .is_some_and(|mask| mask >> CAP_SYS_PTRACE & 1 == 1);
    let scope = procfs.sysctl("kernel/yama/ptrace_scope")?;
    (scope == 3 || (scope > 0 && !capable)).then(|| {
        Obstacle::new(
            format!("kernel.yama.ptrace_scope is {scope}"),
            "launch the program with coreglass, or use sudo",
        )
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn machine(paranoid: i64, ptrace_scope: i64, seccomp: u32) -> (tempfile::TempDir, Procfs) {
        let folder = tempfile::tempdir().unwrap();
        let procfs = Procfs(folder.path().into());
        let kernel = folder.path().join("sys/kernel");
        fs::create_dir_all(kernel.join("yama")).unwrap();
        fs::write(kernel.join("perf_event_paranoid"), format!("{paranoid}\n")).unwrap();
        fs::write(kernel.join("yama/ptrace_scope"), format!("{ptrace_scope}\n")).unwrap();
        let status = procfs.path(std::process::id(), "status");
        fs::create_dir_all(status.parent().unwrap()).unwrap();
        fs::write(status, format!("CapEff:\t0000\nSeccomp:\t{seccomp}\n")).unwrap();
        (folder, procfs)
    }

    #[test]
    fn a_sysctl_is_told_from_a_filter_and_from_a_policy() {
        let denied = io::ErrorKind::PermissionDenied.into();
        let (_folder, ubuntu_container) = machine(4, 1, 2);
        let obstacle =
            |filtered| perf_obstacle(&ubuntu_container, Need::OwnProcesses, &denied, filtered);
        assert!(obstacle(true).cause.contains("seccomp"));
        assert_eq!(obstacle(false).cause, "kernel.perf_event_paranoid is 4");
        assert!(obstacle(false).fix.ends_with("paranoid=2"));

        let (_folder, stock) = machine(2, 0, 0);
        assert!(
            perf_obstacle(&stock, Need::OwnProcesses, &denied, false).cause.contains("SELinux")
        );
        assert!(perf_obstacle(&stock, Need::Machine, &denied, false).fix.contains("cap_perfmon"));
        assert!(
            perf_obstacle(&stock, Need::Kernel, &denied, true).fix.contains("CONFIG_PERF_EVENTS")
        );
    }

    #[test]
    fn the_ptrace_scope_is_named() {
        let denied = io::ErrorKind::PermissionDenied.into();
        assert_eq!(
            ptrace_obstacle(&machine(2, 2, 0).1, &denied).cause,
            "kernel.yama.ptrace_scope is 2"
        );
        assert_eq!(
            inspection_obstacle(&machine(2, 1, 0).1).unwrap().cause,
            "kernel.yama.ptrace_scope is 1"
        );
        assert_eq!(inspection_obstacle(&machine(2, 0, 0).1), None);
    }
}
