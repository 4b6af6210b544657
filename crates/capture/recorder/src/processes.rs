//! Keeps what is known of each process until it ends, when that becomes its event.

use std::collections::BTreeMap;

use coreglass_model::event::Process;

/// A longer command line is cut, and ends in an ellipsis.
const LONGEST_COMMAND: usize = 32 << 10;

/// The processes of one run. Times are those of its recording.
#[derive(Default)]
pub struct Processes {
    living: BTreeMap<u32, Process>,
    /// By pid, the id of the last that has ended with no status known.
    unexplained: BTreeMap<u32, u32>,
    count: u32,
}

impl Processes {
    /// A process, which is taken to have been running already if nothing was heard of it.
    pub fn get(&mut self, pid: u32) -> &mut Process {
        self.living.entry(pid).or_insert_with(|| {
            self.count += 1;
            Process { id: self.count, pid, ..Process::default() }
        })
    }

    /// A new process runs its parent's program.
    pub fn fork(&mut self, pid: u32, parent_pid: u32, start_ns: Option<u64>) {
        let Process { id: parent, name, command, .. } = self.get(parent_pid).clone();
        let child = self.get(pid);
        *child =
            Process { id: child.id, pid, parent, name, command, start_ns, ..Process::default() };
    }

    /// Gives a living process its command line, unless that is empty, as it is for a moment in `exec`.
    pub fn set_command(&mut self, pid: u32, mut command: String) {
        if let Some(process) = self.living.get_mut(&pid).filter(|_| !command.is_empty()) {
            if command.len() > LONGEST_COMMAND {
                command.replace_range(command.floor_char_boundary(LONGEST_COMMAND).., "…");
            }
            process.command = Some(command);
        }
    }

    /// Gives its event.
    pub fn end(&mut self, pid: u32, end_ns: u64) -> Option<Process> {
        let process = self.living.remove(&pid)?;
        self.unexplained.extend(process.status.is_none().then_some((pid, process.id)));
        Some(Process { end_ns: Some(end_ns), ..process })
    }

    /// Notes how a process has ended. If its event has been given already, this gives one more.
    pub fn set_status(&mut self, pid: u32, status: i32) -> Option<Process> {
        if let Some(process) = self.living.get_mut(&pid) {
            process.status = Some(status);
            return None;
        }
        Some(Process {
            id: self.unexplained.remove(&pid)?,
            pid,
            status: Some(status),
            ..Process::default()
        })
    }

    /// The events of those that outlive the recording.
    pub fn finish(&mut self) -> impl Iterator<Item = Process> + use<> {
        std::mem::take(&mut self.living).into_values()
    }
}
