//! What can be recorded, and finding the processes that make it up.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system;
use coreglass_model::event::Session;

use crate::{Error, Obstacle};

/// What to record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A command to launch, with all that it starts.
    Command(Vec<OsString>),
    /// Running processes, with their descendants.
    Processes(Vec<u32>),
    /// A cgroup, by its directory or by its name in the hierarchy.
    Cgroup(PathBuf),
    /// Everything.
    Machine,
}

impl Target {
    /// Checks that it exists, and replaces thread ids by process ids and names by directories.
    pub fn resolve(&self, procfs: &Procfs, sysfs: &Sysfs) -> Result<Self, Error> {
        let missing = |cause, fix| Error::Blocked {
            action: format!("record {}", self.name()),
            obstacle: Obstacle::new(cause, fix),
        };
        Ok(match self {
            Self::Processes(ids) => {
                let process = |&id: &u32| {
                    let pid = procfs.status_number(id, "Tgid").filter(|&pid| is_alive(procfs, pid));
                    pid.ok_or_else(|| {
                        missing(format!("no process {id} is running"), "check the id with ps")
                    })
                };
                let pids: BTreeSet<_> = ids.iter().map(process).collect::<Result<_, _>>()?;
                Self::Processes(pids.into_iter().collect())
            }
            Self::Cgroup(path) => {
                let name = path.strip_prefix("/").unwrap_or(path);
                let hierarchies = ["fs/cgroup", "fs/cgroup/perf_event", "fs/cgroup/unified"];
                let under = hierarchies.map(|hierarchy| sysfs.0.join(hierarchy).join(name));
                let found = [path.clone()]
                    .into_iter()
                    .chain(under)
                    .find(|path| path.join("cgroup.procs").is_file());
                Self::Cgroup(found.ok_or_else(|| {
                    missing(
                        "there is no such cgroup".into(),
                        "/proc/PID/cgroup names that of a process",
                    )
                })?)
            }
            other => other.clone(),
        })
    }

    /// In a few words.
    pub fn name(&self) -> String {
        match self {
            Self::Command(words) => {
                words.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
            }
            Self::Processes(pids) => {
                format!(
                    "process {}",
                    pids.iter().map(u32::to_string).collect::<Vec<_>>().join(", ")
                )
            }
            Self::Cgroup(path) => format!("cgroup {}", path.display()),
            Self::Machine => "the whole machine".into(),
        }
    }

    /// The first event of a recording that starts after `delay_ns`.
    pub fn session(&self, procfs: &Procfs, delay_ns: u64) -> Session {
        Session {
            recorder: concat!("coreglass ", env!("CARGO_PKG_VERSION")).into(),
            target: self.description(procfs),
            host: system::host_name(),
            kernel: system::kernel_release(),
            cpu: procfs.cpu_info("model name").unwrap_or_default(),
            features: procfs.cpu_features(),
            delay_ns,
            started_unix_ns: Some(system::unix_ns() + delay_ns),
            ..Session::default()
        }
    }

    fn description(&self, procfs: &Procfs) -> String {
        let mut text = self.name();
        if let Self::Processes(pids) = self
            && let Some(command) = pids.first().and_then(|&pid| procfs.command_line(pid))
        {
            text = format!("{text} ({command})");
        }
        text.truncate(text.floor_char_boundary(4096));
        text
    }

    /// The processes that belong to it now, if it is made of running processes.
    pub fn members(&self, procfs: &Procfs) -> Vec<u32> {
        let mut members = match self {
            Self::Processes(pids) => procfs.with_descendants(pids),
            Self::Cgroup(directory) => cgroup_members(directory),
            Self::Command(_) | Self::Machine => Vec::new(),
        };
        // Recording the recorder would feed on itself.
        members.retain(|&pid| pid != std::process::id());
        members
    }

    /// Whether nothing is left to record. A command's end is known from its exit status instead.
    pub fn is_gone(&self, procfs: &Procfs) -> bool {
        match self {
            Self::Processes(pids) => !pids.iter().any(|&pid| is_alive(procfs, pid)),
            Self::Cgroup(directory) => !directory.exists(),
            Self::Command(_) | Self::Machine => false,
        }
    }
}

/// A process whose first thread has ended lives on while it has others.
fn is_alive(procfs: &Procfs, pid: u32) -> bool {
    procfs.stat(pid).is_some_and(|stat| !"ZX".contains(stat.state) || procfs.threads(pid).len() > 1)
}

fn cgroup_members(directory: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
    let mut members: Vec<u32> = listed.lines().filter_map(|line| line.parse().ok()).collect();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            members.extend(cgroup_members(&entry.path()));
        }
    }
    members.retain(|&pid| pid != 0);
    members
}
