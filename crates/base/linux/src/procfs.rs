//! What `/proc` says about processes and the machine.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A mounted proc file system.
#[derive(Clone, Debug)]
pub struct Procfs(pub PathBuf);

impl Default for Procfs {
    fn default() -> Self {
        Self("/proc".into())
    }
}

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mapping {
    /// The first address.
    pub start: u64,
    /// The address past the last.
    pub end: u64,
    /// Whether it may be read.
    pub readable: bool,
    /// Whether it may be executed.
    pub executable: bool,
    /// Whether its bytes can change with no system call: it is writable, or shared.
    pub changeable: bool,
    /// Where in the file it starts.
    pub offset: u64,
    /// The file's inode, or 0.
    pub inode: u64,
    /// The file's path, a name in brackets, or nothing.
    pub path: PathBuf,
}

impl Mapping {
    /// Whether it is of glibc or musl, by its name.
    pub fn is_c_library(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        ["libc.so", "libc-2", "ld-musl"].iter().any(|start| name.starts_with(start))
    }
}

/// Part of a thread's `stat` file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    /// The thread's name.
    pub name: String,
    /// `R` if it runs or could, `Z` if it is dead, and so on.
    pub state: char,
    /// Its parent process.
    pub parent: u32,
    /// It works for its process inside the kernel, as io_uring's threads do, and runs no user code.
    pub is_worker: bool,
    /// It has begun to end, or a signal is ending it.
    pub is_exiting: bool,
    /// Its CPU time in user mode, in steps of 10 ms.
    pub user_ns: u64,
    /// Its CPU time in the kernel, likewise.
    pub system_ns: u64,
    /// The same two times, of the children that its process has waited for.
    pub children_ns: [u64; 2],
    /// Its page faults, and those of such children.
    pub page_faults: u64,
}

/// What the scheduler has counted for a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SchedulerTimes {
    /// Time on a CPU.
    pub running_ns: u64,
    /// Time spent ready to run, waiting for one.
    pub queued_ns: u64,
}

/// Where in user code a sleeping thread will go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SleepingAt {
    /// Its stack pointer.
    pub stack_pointer: u64,
    /// Its next instruction.
    pub instruction: u64,
    /// The number and the first three arguments of its system call, if it is in one.
    pub call: Option<(u64, [u64; 3])>,
}

impl Procfs {
    /// The path of a process's or thread's file. Thread ids work here although they are not listed.
    pub fn path(&self, id: u32, file: &str) -> PathBuf {
        self.0.join(format!("{id}/{file}"))
    }

    pub(crate) fn thread_text(&self, tid: u32, file: &str) -> Option<String> {
        // Through `task`, because `/proc/TID/stat` would add up all threads of the process.
        read_lossy(self.path(tid, &format!("task/{tid}/{file}")))
    }

    /// A number under `sys`, such as `kernel/perf_event_paranoid`.
    pub fn sysctl(&self, name: &str) -> Option<i64> {
        read_lossy(self.0.join("sys").join(name))?.trim().parse().ok()
    }

    /// The ids of all processes.
    pub fn processes(&self) -> Vec<u32> {
        numbered_entries(self.0.clone())
    }

    /// The ids of a process's threads; none if it is gone.
    pub fn threads(&self, pid: u32) -> Vec<u32> {
        numbered_entries(self.path(pid, "task"))
    }

    /// The processes that a thread has started and not yet waited for.
    pub fn children(&self, tid: u32) -> Vec<u32> {
        let text = self.thread_text(tid, "children").unwrap_or_default();
        text.split_whitespace().flat_map(str::parse).collect()
    }

    /// The numbers of a process's open descriptors.
    pub fn descriptors(&self, pid: u32) -> Vec<u32> {
        numbered_entries(self.path(pid, "fd"))
    }

    pub(crate) fn own_descriptors(&self) -> Vec<u32> {
        numbered_entries(self.0.join("self/fd"))
    }

    /// `roots` and all processes that descend from them.
    pub fn with_descendants(&self, roots: &[u32]) -> Vec<u32> {
        let parent_of = |pid| Some((pid, self.stat(pid)?.parent));
        let mut others: Vec<_> = self.processes().into_iter().filter_map(parent_of).collect();
        others.retain(|(pid, _)| !roots.contains(pid));
        let mut family = roots.to_vec();
        let mut visited = 0;
        while let Some(&member) = family.get(visited) {
            let children = others.extract_if(.., |&mut (_, parent)| parent == member);
            family.extend(children.map(|(pid, _)| pid));
            visited += 1;
        }
        family
    }

    /// A process's mappings, in order of address.
    pub fn maps(&self, pid: u32) -> io::Result<Vec<Mapping>> {
        Ok(parse_maps(&fs::read(self.path(pid, "maps"))?))
    }

    /// A process's soft limit on its address space, in bytes; `None` if it has none.
    pub fn address_space_limit(&self, pid: u32) -> Option<u64> {
        let text = read_lossy(self.path(pid, "limits"))?;
        let line = text.lines().find_map(|line| line.strip_prefix("Max address space"))?;
        line.split_whitespace().next()?.parse().ok()
    }

    /// Whether a thread is under a seccomp filter that this process is not under.
    pub fn has_own_sandbox(&self, tid: u32) -> bool {
        ["Seccomp", "Seccomp_filters"]
            .iter()
            .any(|key| self.status_word(tid, key) != self.status_word(std::process::id(), key))
    }

    /// Whether a thread has ended, has been killed or is in `exit`.
    pub fn is_dying(&self, tid: u32) -> bool {
        self.stat(tid).is_none_or(|stat| stat.is_exiting)
            || ["SigPnd", "ShdPnd"].iter().any(|key| self.has_signal(tid, key, libc::SIGKILL))
    }

    /// A thread's name and state.
    pub fn stat(&self, tid: u32) -> Option<Stat> {
        parse_stat(&self.thread_text(tid, "stat")?)
    }

    /// A thread's state, and the CPU that it last ran on.
    pub(crate) fn state_and_cpu(&self, tid: u32) -> Option<(char, u32)> {
        let text = self.thread_text(tid, "stat")?;
        let mut fields = text.rsplit_once(')')?.1.split_whitespace();
        fields.next()?.chars().next().zip(fields.nth(35)?.parse().ok())
    }

    /// As [`Self::stat`], with the times of all the process's threads, living and dead.
    pub fn process_stat(&self, pid: u32) -> Option<Stat> {
        parse_stat(&read_lossy(self.path(pid, "stat"))?)
    }

    /// Whose a process is. One that its user may not inspect is root's.
    pub fn owner(&self, pid: u32) -> Option<u32> {
        Some(std::os::unix::fs::MetadataExt::uid(&self.path(pid, "maps").metadata().ok()?))
    }

    /// A process's cgroup, in the hierarchy that systemd keeps.
    pub fn cgroup(&self, pid: u32) -> Option<String> {
        let text = read_lossy(self.path(pid, "cgroup"))?;
        let path = |marker| text.lines().find_map(|line| Some(line.split_once(marker)?.1));
        path(":name=systemd:").or_else(|| path("0::")).map(str::to_owned)
    }

    /// A thread's time on and waiting for a CPU, where the kernel counts them.
    pub fn scheduler_times(&self, tid: u32) -> Option<SchedulerTimes> {
        let text = self.thread_text(tid, "schedstat")?;
        let mut numbers = text.split_whitespace().map(|word| word.parse().ok());
        Some(SchedulerTimes { running_ns: numbers.next()??, queued_ns: numbers.next()?? })
    }

    /// How often a thread has blocked or stopped.
    pub fn voluntary_switches(&self, tid: u32) -> Option<u32> {
        self.status_number(tid, "voluntary_ctxt_switches")
    }

    /// Where a thread sleeps; `None` if it is running or may not be inspected.
    pub fn sleeping_at(&self, tid: u32) -> Option<SleepingAt> {
        let text = self.thread_text(tid, "syscall")?;
        let mut last = text.split_whitespace().rev().map(|word| hex(word.strip_prefix("0x")?));
        let (instruction, stack_pointer) = (last.next()??, last.next()??);
        let mut words = text.split_whitespace();
        let number = words.next()?.parse().ok();
        let mut argument = || hex(words.next()?.strip_prefix("0x")?);
        let call =
            number.and_then(|number| Some((number, [argument()?, argument()?, argument()?])));
        (instruction != 0).then_some(SleepingAt { stack_pointer, instruction, call })
    }

    /// The number of the system call that a thread sleeps in.
    pub fn blocking_call(&self, tid: u32) -> Option<i64> {
        self.thread_text(tid, "syscall")?.split(' ').next()?.parse().ok()
    }

    /// The last word of a line of `status`. For `NSpid` that is the id that the process knows.
    pub fn status_word(&self, id: u32, key: &str) -> Option<String> {
        self.status_line(id, key)?.split_whitespace().next_back().map(str::to_owned)
    }

    /// All that follows the key on a line of `status`.
    pub fn status_line(&self, id: u32, key: &str) -> Option<String> {
        let text = read_lossy(self.path(id, "status"))?;
        text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.into()))
    }

    /// [`Self::status_word`], as a decimal number.
    pub fn status_number(&self, id: u32, key: &str) -> Option<u32> {
        self.status_word(id, key)?.parse().ok()
    }

    /// Whether a signal is in a set that `status` has, such as `SigCgt`.
    pub fn has_signal(&self, tid: u32, key: &str, signal: i32) -> bool {
        self.signals(tid, key) >> (signal - 1) & 1 == 1
    }

    /// Whether a signal waits that the thread does not block.
    pub fn has_deliverable_signal(&self, tid: u32) -> bool {
        (self.signals(tid, "SigPnd") | self.signals(tid, "ShdPnd")) & !self.signals(tid, "SigBlk")
            != 0
    }

    /// Whether the kernel would drop a signal to the thread, if that were not traced.
    pub fn ignores(&self, tid: u32, signal: i32) -> bool {
        match signal {
            libc::SIGCHLD | libc::SIGCONT | libc::SIGURG | libc::SIGWINCH => {
                !self.has_signal(tid, "SigCgt", signal)
            }
            _ => self.has_signal(tid, "SigIgn", signal),
        }
    }

    fn signals(&self, tid: u32, key: &str) -> u64 {
        self.status_word(tid, key).and_then(|set| hex(&set)).unwrap_or(0)
    }

    /// The flags that a thread's descriptor is open with.
    pub fn descriptor_flags(&self, tid: u32, descriptor: u32) -> Option<i32> {
        let text = read_lossy(self.path(tid, &format!("fdinfo/{descriptor}")))?;
        i32::from_str_radix(text.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8)
            .ok()
    }

    /// A process's command line, quoted as for a shell. A title that a server has put there stays as it is.
    pub fn command_line(&self, pid: u32) -> Option<String> {
        let text = read_lossy(self.path(pid, "cmdline"))?;
        match text.trim_end_matches('\0') {
            title if title.is_empty() || title.contains(' ') && !title.contains('\0') => {
                Some(title.into())
            }
            _ => shlex::try_join(text.split_terminator('\0')).ok(),
        }
    }

    /// How many threads of the machine are running or ready to.
    pub fn runnable_threads(&self) -> Option<usize> {
        let text = read_lossy(self.0.join("loadavg"))?;
        text.split_whitespace().nth(3)?.split('/').next()?.parse().ok()
    }

    /// The flags that decide which code a compiler or a library picks, on x86-64 or AArch64.
    pub fn cpu_features(&self) -> Vec<String> {
        const STARTS: &str = "sse ssse avx fma f16c bmi abm adx popcnt movbe erms fsrm aes vaes \
            pclmul vpclmul sha gfni amx apx asimd sve sme atomics crc32 bf16 i8mm mops";
        let flags =
            self.cpu_info("flags").or_else(|| self.cpu_info("Features")).unwrap_or_default();
        let matters = |flag: &&str| STARTS.split(' ').any(|start| flag.starts_with(start));
        flags.split(' ').filter(matters).filter(|&flag| flag != "smep").map(Into::into).collect()
    }

    /// The first CPU's value for a key of `cpuinfo`.
    pub fn cpu_info(&self, key: &str) -> Option<String> {
        use io::BufRead;
        // Read by line, because the whole file is slow to produce on a large machine.
        let lines = io::BufReader::new(fs::File::open(self.0.join("cpuinfo")).ok()?).lines();
        lines.map_while(Result::ok).take_while(|line| !line.is_empty()).find_map(|line| {
            let (name, value) = line.split_once(':')?;
            (name.trim() == key).then(|| value.trim().to_owned())
        })
    }
}

fn read_lossy(path: PathBuf) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn numbered_entries(directory: PathBuf) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

/// The lines of a `maps` file.
pub fn parse_maps(text: &[u8]) -> Vec<Mapping> {
    text.split(|&byte| byte == b'\n').filter_map(parse_mapping).collect()
}

pub(crate) fn parse_mapping(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let (start, end) = word()?.split_once('-')?;
    let (permissions, offset, _device, inode) = (word()?, word()?, word()?, word()?);
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        readable: permissions.contains('r'),
        executable: permissions.contains('x'),
        changeable: permissions.contains(['w', 's']),
        offset: hex(offset)?,
        inode: inode.parse().ok()?,
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    })
}

fn parse_stat(text: &str) -> Option<Stat> {
    // `PF_IO_WORKER`.
    const WORKER_FLAGS: u64 = 0x10;
    // `PF_EXITING` and `PF_SIGNALED`.
    const EXITING_FLAGS: u64 = 0x404;
    // The name may itself hold spaces and parentheses.
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let mut fields = rest.split_whitespace();
    let tick_ns = 1_000_000_000 / rustix::param::clock_ticks_per_second();
    let ticks_to_ns = |ticks: &str| ticks.parse::<u64>().ok()?.checked_mul(tick_ns);
    let (state, parent) = (fields.next()?.chars().next()?, fields.next()?.parse().ok()?);
    let flags: u64 = fields.nth(4)?.parse().ok()?;
    Some(Stat {
        name: name.to_owned(),
        state,
        parent,
        is_worker: flags & WORKER_FLAGS != 0,
        is_exiting: flags & EXITING_FLAGS != 0,
        page_faults: fields
            .by_ref()
            .take(4)
            .map(|count| count.parse::<u64>().ok())
            .sum::<Option<_>>()?,
        user_ns: ticks_to_ns(fields.next()?)?,
        system_ns: ticks_to_ns(fields.next()?)?,
        children_ns: [ticks_to_ns(fields.next()?)?, ticks_to_ns(fields.next()?)?],
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_path_keeps_its_spaces() {
        let line = b"7f00-8f00 r-xp 00002000 fe:00 42      /opt/my app/lib.so (deleted)";
        let mapping = parse_mapping(line).unwrap();
        assert_eq!((mapping.start, mapping.end, mapping.offset), (0x7f00, 0x8f00, 0x2000));
        assert_eq!(mapping.path.to_str(), Some("/opt/my app/lib.so (deleted)"));
    }

    #[test]
    fn this_process_is_described_rightly() {
        let (procfs, pid) = (Procfs::default(), std::process::id());
        let parent = std::os::unix::process::parent_id();
        assert_eq!(procfs.stat(pid).unwrap().parent, parent);
        assert!(procfs.with_descendants(&[parent]).contains(&pid));
        let here = parse_stat as *const () as u64;
        let maps = procfs.maps(pid).unwrap();
        let code =
            maps.iter().find(|mapping| (mapping.start..mapping.end).contains(&here)).unwrap();
        assert!(code.executable);
        assert_eq!(code.path, std::env::current_exe().unwrap());
    }

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(256))]

        #[test]
        fn any_name_comes_back_from_stat(name in "[ ()\n\\PC]{0,15}") {
            let text = format!("7 ({name}) S 3 {}1 2 3 4 4 5 6 7 0", "0 ".repeat(5));
            let expected = Stat { name, state: 'S', parent: 3, is_worker: false, is_exiting: false, user_ns: 40_000_000, system_ns: 50_000_000, children_ns: [60_000_000, 70_000_000], page_faults: 10 };
            prop_assert_eq!(parse_stat(&text), Some(expected));
        }
    }
}
