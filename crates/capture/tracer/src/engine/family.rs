//! Threads and processes coming and going: attaching, `clone`, `exec` and exit.

use std::io;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use coreglass_linux::{signals, system};
use coreglass_model::event::{self, Ending, ProcessEnd};
use coreglass_recorder::threads::{Birth, Interest};
use coreglass_symbols::jit::Publisher;

use super::control::Orders;
use super::{Doing, Engine, Phase, Thread, ThreadGroup};
use crate::Shared;
use crate::calls::is_open_memory;
use crate::sandbox::Sandbox;

/// The signals by which a thread's end is worth a look. SIGPIPE and SIGTERM end many that are well.
const CRASHES: [i32; 8] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGABRT,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGQUIT,
];

impl Engine {
    /// Traces our own child from its next `exec`.
    pub fn adopt(&mut self, pid: u32) -> io::Result<()> {
        self.ptrace.seize(pid, Interest::StopsAfterExec)?;
        // While the command is being loaded. Failing that, they are built when they are needed.
        let _ = std::thread::Builder::new().spawn(crate::translate::build_tables);
        let group = self.new_group(None, Sandbox::Open);
        self.add(pid, pid, group).doing = Doing::Starting;
        self.processes.get(pid).start_ns = Some(0);
        Ok(())
    }

    /// Traces a running process.
    pub fn attach(&mut self, pid: u32) -> io::Result<()> {
        let procfs = &self.shared.procfs;
        if procfs.descriptors(pid).into_iter().any(|number| is_open_memory(procfs, pid, number)) {
            self.shared.has_open_memory.store(true, Ordering::Relaxed);
        }
        // While it still runs, so that it need not wait for these.
        self.shared.modules().open_all(pid);
        crate::translate::build_tables();
        let (seized, group) =
            (self.ptrace.seize(pid, Interest::Stops)?, self.new_group(None, Sandbox::Open));
        for tid in seized {
            self.add(tid, pid, group);
        }
        self.ran_before_ns.extend(system::cpu_ns_of(pid).map(|cpu_ns| (pid, cpu_ns)));
        self.describe_process(pid);
        Ok(())
    }

    fn describe_process(&mut self, pid: u32) {
        let (procfs, process) = (&self.shared.procfs, self.processes.get(pid));
        (process.name, process.command) =
            (procfs.stat(pid).map(|stat| stat.name).unwrap_or_default(), None);
        self.processes.set_command(pid, procfs.command_line(pid).unwrap_or_default());
    }

    /// Writes the processes that outlive the trace.
    pub(super) fn write_living_processes(&mut self) {
        self.processes.finish().for_each(|process| self.shared.output.write(process));
    }

    fn new_group(&mut self, born: Option<SystemTime>, sandbox: Sandbox) -> u32 {
        self.groups_made += 1;
        let phase = if self.leaving { Phase::Leaving } else { Phase::Tracing };
        let (server, threads, run_in_place, inheritance, regions, dice, is_new_program) =
            Default::default();
        let group = ThreadGroup {
            server,
            phase,
            threads,
            born,
            run_in_place,
            inheritance,
            regions,
            sandbox,
            dice,
            is_new_program,
        };
        self.groups.insert(self.groups_made, group);
        self.groups_made
    }

    /// The group of process `pid`, which is new or has a new program, and comes from group `old`.
    fn next_group(&mut self, old: u32, pid: u32) -> u32 {
        let ThreadGroup { server, sandbox, phase, .. } = &self.groups[&old];
        let installed = server.as_ref().map_or(Sandbox::Open, |server| server.space().sandbox);
        let is_unwanted =
            *phase == Phase::Leaving || self.debugged.is_some() && !self.is_debugged(pid);
        let id = self.new_group(Some(SystemTime::now()), installed.max(*sandbox));
        let dice = self.groups.get_mut(&old).map(|old| old.dice.split()).unwrap_or_default();
        self.groups.entry(id).and_modify(|group| group.dice = dice);
        if is_unwanted {
            self.groups.entry(id).and_modify(|group| group.phase = Phase::Leaving);
            self.ptrace.leave(pid, false);
        }
        id
    }

    /// The thread is about to stop.
    fn add(&mut self, tid: u32, pid: u32, group: u32) -> &mut Thread {
        self.groups.entry(group).and_modify(|group| _ = group.threads.insert(tid));
        self.unended.entry(pid).or_default();
        let thread = Thread {
            pid,
            group,
            recorded: None,
            doing: Doing::AboutToStop,
            borrows: false,
            is_vetted: false,
            signal: None,
            orders: if self.debugged.is_some() {
                Orders::at_birth(self.is_debugged(pid))
            } else {
                Orders::default()
            },
        };
        self.threads.entry(tid).insert_entry(thread).into_mut()
    }

    /// The thread's id in the recording. With `rename`, its name is looked up again.
    pub(super) fn record_thread(&mut self, tid: u32, rename: bool) -> Option<u32> {
        let thread = self.threads.get_mut(&tid)?;
        let name = || self.shared.procfs.stat(tid).map(|stat| stat.name);
        let (id, name) = match &thread.recorded {
            None if rename => return None,
            None => (self.shared.output.recording.new_thread_id(), name().unwrap_or_default()),
            Some((id, old)) => match rename.then(name).flatten().filter(|name| name != old) {
                Some(name) => (*id, name),
                None => return Some(*id),
            },
        };
        self.shared.output.write(event::Thread { id, pid: thread.pid, tid, name: name.clone() });
        thread.recorded = Some((id, name));
        Some(id)
    }

    pub(super) fn born(&mut self, Birth { parent, tid, pid, shares_memory, borrows, .. }: Birth) {
        let Some(&Thread { mut group, is_vetted, doing, .. }) = self.threads.get(&parent) else {
            return;
        };
        if tid == pid {
            let (parent_pid, now_ns) = (self.threads[&parent].pid, self.shared.output.now_ns());
            self.processes.fork(pid, parent_pid, Some(now_ns));
        }
        if !shares_memory {
            let inheritance = self.server_of(parent).and_then(|server| server.space().bequeath());
            let regions =
                self.server_of(parent).map(|server| server.space().regions_of_child(parent));
            group = self.next_group(group, pid);
            self.groups.entry(group).and_modify(|group| {
                (group.inheritance, group.regions) = (inheritance, regions.unwrap_or_default())
            });
        }
        let thread = self.add(tid, pid, group);
        (thread.borrows, thread.is_vetted) = (borrows, is_vetted);
        // It starts where its parent is, and the cache must stay until it has stopped.
        if let Doing::Translated = doing {
            thread.doing = doing;
        }
    }

    /// A thread has replaced its program, and now has its process's id.
    pub(super) fn replaced_program(&mut self, pid: u32, former: u32) {
        let Some(&Thread { orders, group, is_vetted, .. }) = self.threads.get(&former) else {
            return;
        };
        let group = self.next_group(group, pid);
        self.groups.entry(group).and_modify(|group| group.is_new_program = true);
        for tid in [former, pid] {
            // Its name is the new program's by now.
            self.threads.entry(tid).and_modify(|thread| thread.recorded = None);
            self.remove(tid);
        }
        let orders = if self.is_debugged(pid) { orders.after_exec() } else { orders };
        let thread = self.add(pid, pid, group);
        (thread.orders, thread.is_vetted) = (orders, is_vetted);
        self.describe_process(pid);
    }

    /// Says which signal has killed a thread, if that came to it.
    fn note_crash(&self, tid: u32, status: i32) {
        if let Some(&Thread { recorded: Some((thread, _)), signal: Some((signal, fault)), .. }) =
            self.threads.get(&tid)
            && libc::WIFSIGNALED(status)
            && libc::WTERMSIG(status) == signal
            && CRASHES.contains(&signal)
        {
            let at = fault.map(|address| format!(" at address {address:#x}")).unwrap_or_default();
            let what = format!("was killed by {}{at}", signals::name(signal));
            self.shared.output.write(Ending { thread, what, after_slow_call: false });
        }
    }

    /// Thread `tid` has ended with this status, as `wait` has it. Its process ends with its last thread.
    pub(super) fn ended(&mut self, tid: u32, status: i32) {
        self.note_crash(tid, status);
        let thread = self.threads.get(&tid).map(|thread| (thread.pid, thread.group));
        self.remove(tid);
        // A process that was killed during a stop has lost its threads already.
        let (pid, group) = thread.unwrap_or((tid, 0));
        let Some(worst) = self.unended.get_mut(&pid) else { return };
        // A thread that returns just as another ends the process has status 0.
        *worst = if status == 0 { *worst } else { status };
        let mut others = self.groups.get(&group).into_iter().flat_map(|group| &group.threads);
        if !others.any(|other| self.threads[other].pid == pid)
            && let Some(status) = self.unended.remove(&pid)
        {
            self.ran_before_ns.remove(&pid);
            self.processes.set_status(pid, status);
            let process = self.processes.end(pid, self.shared.output.now_ns());
            process.into_iter().for_each(|process| self.shared.output.write(process));
            self.shared.output.write(ProcessEnd {
                pid,
                exit_code: libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status)),
                signal: libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)),
            });
        }
    }

    /// Lets the last thread of a process end before its trace is closed, so that the parent need not wait for
    /// that. Gives whether it has. Any other must be counted before a thread that joins it can end a region.
    pub(super) fn release_early(&mut self, tid: u32) -> bool {
        let is_needed = self.groups[&self.threads[&tid].group].threads.len() > 1
            || self.server_of(tid).is_none_or(|server| server.space().reads_process());
        if !is_needed {
            self.note_name_and_time(tid);
            self.ptrace.release(tid);
        }
        !is_needed
    }

    fn note_name_and_time(&mut self, tid: u32) -> Option<()> {
        self.record_thread(tid, true);
        let pid = self.threads.get(&tid)?.pid;
        let before_ns = self.ran_before_ns.get(&pid).unwrap_or(&0);
        self.processes.get(pid).cpu_ns = Some(system::cpu_ns_of(pid)?.saturating_sub(*before_ns));
        Some(())
    }

    /// Ends a thread's trace and forgets it, and its group if it was the last.
    pub(super) fn remove(&mut self, tid: u32) {
        self.note_name_and_time(tid);
        let Some(thread) = self.threads.remove(&tid) else { return };
        let Some(group) = self.groups.get_mut(&thread.group) else { return };
        group.threads.remove(&tid);
        group.server.iter().for_each(|server| server.space().dismiss(tid));
        if group.threads.is_empty() {
            self.name_generated_code(thread.group, tid);
            self.groups.remove(&thread.group);
        } else {
            self.settle(thread.group);
        }
        let awaits =
            |thread: &Thread| matches!(thread.doing, Doing::Awaiting(other) if other == tid);
        let waiting: Vec<_> =
            self.threads.iter().filter(|(_, thread)| awaits(thread)).map(|(&tid, _)| tid).collect();
        waiting.into_iter().for_each(|tid| self.go_on(tid));
    }

    /// `tid` is any thread of the group that still exists.
    fn name_generated_code(&self, group: u32, tid: u32) -> Option<()> {
        let (ThreadGroup { server, born, .. }, Shared { procfs, output, .. }) =
            (&self.groups[&group], &*self.shared);
        let module = server.as_ref()?.space().jit_module()?;
        let (functions, caveat) =
            Publisher::of_thread(procfs, tid, *born)?.read_running(procfs, tid, true);
        let (events, lines): (Vec<_>, Vec<_>) =
            functions.iter().map(|function| function.describe(module)).unzip();
        events.into_iter().for_each(|event| output.write(event));
        output.recording.describe(lines.into_iter().flatten().collect());
        caveat.map(|caveat| output.write(caveat))
    }
}
