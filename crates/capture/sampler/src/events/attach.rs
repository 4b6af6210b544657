//! Opens the planned events on a target.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_linux::perf::{self, Scope};
use coreglass_model::caveat::Caveat;
use coreglass_perf::Decoder;
use foldhash::HashSet;

use super::descriptors::{Descriptors, Opening, Role};
use crate::access::{self, Need};
use crate::session::Setting;
use crate::{Error, Obstacle, Target};

/// A thread that is born while we attach may be missed by one pass over the threads. Once its
/// creator has the events it inherits them, so few passes are needed however fast threads come.
pub const MAX_PASSES: usize = 6;

/// An event to open for each thread, cgroup or machine. Its index is that of its layout.
pub struct Blueprint {
    pub attr: Attr,
    pub leader: Option<Attr>,
    pub role: Role,
    /// Each CPU that has it, with the ring that it writes to.
    pub rings: Vec<(u32, RawFd)>,
}

pub struct Attacher<'a> {
    pub setting: &'a Setting<'a>,
    pub blueprints: &'a [Blueprint],
    pub descriptors: &'a mut Descriptors,
    pub decoder: &'a mut Decoder,
    pub caveats: &'a mut Vec<Caveat>,
}

impl Attacher<'_> {
    /// Gives whether events were opened thread by thread on running processes.
    pub fn attach(&mut self) -> Result<bool, Error> {
        let Setting { target, procfs, child_pid, .. } = self.setting;
        let machine_wide = |error: &io::Error| {
            access::perf_obstacle(procfs, Need::Machine, error, perf::is_filtered_or_absent())
        };
        match target {
            Target::Command(_) => {
                let pid = child_pid.unwrap_or_default();
                self.open_all(Scope::Thread(pid)).map_err(|error| self.failure(pid, error))?;
            }
            Target::Processes(_) => return self.attach_threads().map(|()| true),
            Target::Machine => {
                self.open_all(Scope::Machine).map_err(|error| self.blocked(machine_wide(&error)))?
            }
            Target::Cgroup(path) => {
                let directory = File::open(path).map_err(Error::while_trying("open the cgroup"))?;
                if let Err(error) = self.open_all(Scope::Cgroup(directory.as_raw_fd())) {
                    let cause = match error.kind() {
                        io::ErrorKind::PermissionDenied => machine_wide(&error).cause,
                        _ => format!(
                            "the kernel cannot sample it as a whole ({})",
                            coreglass_linux::error_text(&error)
                        ),
                    };
                    self.caveats.push(Caveat::LaterMembersMissing { cause });
                    return self.attach_threads().map(|()| true);
                }
            }
        }
        Ok(false)
    }

    fn attach_threads(&mut self) -> Result<(), Error> {
        let Setting { target, procfs, .. } = self.setting;
        let (mut seen, mut refused) = (HashSet::default(), HashSet::default());
        for _ in 0..MAX_PASSES {
            let before = seen.len();
            for pid in target.members(procfs) {
                for tid in procfs.threads(pid).into_iter().filter(|&tid| seen.insert(tid)) {
                    let named = matches!(target, Target::Processes(pids) if pids.contains(&pid));
                    match self.open_all(Scope::Thread(tid)) {
                        Ok(()) => {}
                        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !named => {
                            refused.insert(pid);
                        }
                        Err(error) => return Err(self.failure(pid, error)),
                    }
                }
            }
            if seen.len() == before {
                break;
            }
        }
        if let Some(&pid) = refused.iter().min() {
            let cause = access::process_obstacle(procfs, pid).cause;
            self.caveats.push(Caveat::ProcessesUnsampled {
                count: refused.len() as u64,
                pid,
                cause,
            });
        }
        if let Some(Obstacle { cause, fix }) = access::inspection_obstacle(procfs) {
            self.caveats.push(Caveat::Uninspectable { cause, fix });
        }
        Ok(())
    }

    fn open_all(&mut self, scope: Scope) -> io::Result<()> {
        for (layout, blueprint) in self.blueprints.iter().enumerate() {
            let inherit = if matches!(scope, Scope::Thread(_)) { flag::INHERIT } else { 0 };
            let inherited = |attr: Attr| Attr { flags: attr.flags | inherit, ..attr };
            let (attr, leader) = (inherited(blueprint.attr), blueprint.leader.map(inherited));
            for &(cpu, ring) in &blueprint.rings {
                let opening = Opening { attr, leader, role: blueprint.role, scope, cpu, ring };
                self.decoder.add_id(self.descriptors.open(opening)?, layout);
            }
        }
        Ok(())
    }

    fn failure(&self, pid: u32, cause: io::Error) -> Error {
        match cause.raw_os_error() {
            Some(libc::EACCES | libc::EPERM) => {
                self.blocked(access::process_obstacle(&self.setting.procfs, pid))
            }
            Some(libc::EMFILE) => self
                .blocked(Obstacle::new("it needs more open files than allowed", "raise ulimit -n")),
            _ => Error::System { action: "open a perf event", cause },
        }
    }

    fn blocked(&self, obstacle: Obstacle) -> Error {
        Error::Blocked { action: format!("record {}", self.setting.target.name()), obstacle }
    }
}
