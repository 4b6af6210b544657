//! Follows threads through their stops, into translated code and out of it.
//!
//! The guardian holds ptrace, and reports each stop of a thread once that has its original registers
//! again. The engine accounts for the way that the thread had come, finds or makes the translation
//! of where it is, and sends it there. What translated code cannot do, the thread does in place
//! between two stops: entering a signal handler, a system call that makes a process or runs a program or that
//! changes code, and an instruction that cannot be copied. Most handlers are entered by the guardian alone.

mod control;
mod family;
mod leaving;
mod resume;
mod stops;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::SystemTime;

pub use control::{Halt, HaltCause};
use coreglass_linux::procfs::Procfs;
use coreglass_model::caveat::Caveat;
use coreglass_recorder::Processes;
use coreglass_recorder::threads::{Home, Threads, Translation};
use foldhash::HashMap;

use crate::calls::Call;
use crate::memory::Inheritance;
use crate::modules::Modules;
use crate::repeatable::Dice;
use crate::sandbox::Sandbox;
use crate::space::{Regions, Server};
use crate::translate::sequences::USUAL_SIGNATURE;
use crate::translate::{enter_handler, restore};
use crate::{Mode, Output, Reason, Setup, Shared, Trigger, lock};

/// Busy threads must not keep the engine's caller from its other work.
const REPORTS_AT_ONCE: usize = 256;

/// What a thread is doing, as far as we are concerned.
#[derive(Clone, Copy, Debug)]
enum Doing {
    /// It is our own child, and has not run the command yet.
    Starting,
    /// It runs translated code, or is in a system call from there.
    Translated,
    /// It has its original registers, and will stop before it runs any instruction.
    AboutToStop,
    /// It makes a system call in place.
    Calling(Call),
    /// It runs the instruction at this address in place.
    Stepping(u64),
    /// It is stopped by job control.
    Suspended,
    /// It is stopped, and stays so while its group's cache is being emptied.
    Stopped,
    /// It is stopped until the thread with this id, which it wants to trace, has been let go.
    Awaiting(u32),
    /// It is stopped for our caller.
    Halted,
}

struct Thread {
    pid: u32,
    group: u32,
    /// Its id and name in the recording, once it has run.
    recorded: Option<(u32, String)>,
    doing: Doing,
    /// It is the child of a `vfork`, in its parent's memory.
    borrows: bool,
    /// We know what its seccomp filters leave room for.
    is_vetted: bool,
    /// The signal that is being delivered to it, and for a fault the address.
    signal: Option<(i32, Option<u64>)>,
    orders: control::Orders,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Tracing,
    /// Its threads are being gathered, so that its cache can be emptied.
    Clearing,
    /// Its threads are being let go.
    Leaving,
}

/// The threads that share an address space.
struct ThreadGroup {
    /// It is made at the first stop of any of them.
    server: Option<Server>,
    phase: Phase,
    threads: BTreeSet<u32>,
    /// When its process began, if we saw that.
    born: Option<SystemTime>,
    run_in_place: u64,
    inheritance: Option<Inheritance>,
    regions: Regions,
    /// What the filters that its threads came with leave room for.
    sandbox: Sandbox,
    /// For a repeatable run.
    dice: Dice,
    /// It has a new program, which has not run yet.
    is_new_program: bool,
}

/// The software tracer, for any number of processes.
pub struct Engine {
    /// The threads' guardian. It is first, so that they are let go before all else is dropped.
    pub ptrace: Threads,
    shared: Arc<Shared>,
    threads: HashMap<u32, Thread>,
    groups: BTreeMap<u32, ThreadGroup>,
    groups_made: u32,
    leaving: bool,
    /// The processes that a debugger wants, if there is one.
    debugged: Option<BTreeSet<u32>>,
    has_traced: bool,
    /// Why the first process that was let go early was.
    first_reason: Option<Reason>,
    halts: Vec<Halt>,
    /// The names of the processes that were let go early, each with why.
    announced: BTreeSet<(String, Reason)>,
    /// The processes that have not ended, each with the worst status of any of its threads so far.
    unended: HashMap<u32, i32>,
    processes: Processes,
    /// By pid, the CPU time that a process had used when it was attached to.
    ran_before_ns: HashMap<u32, u64>,
    abandonment: Option<Caveat>,
    last_report_ns: u64,
    /// How many instructions ran in place, and the address of the first.
    run_in_place: (u64, u64),
}

impl Engine {
    /// Starts with nothing to trace.
    pub fn new(home: Home, output: Output, mode: Mode, setup: Setup) -> io::Result<Self> {
        let ptrace = Threads::start(home, Some(Translation { restore, enter_handler }))?;
        let procfs = Procfs::default();
        let shared = Arc::new(Shared {
            mode,
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            is_amd: procfs.cpu_info("vendor_id").is_some_and(|vendor| vendor == "AuthenticAMD"),
            has_rdtscp: procfs.cpu_info("flags").is_some_and(|flags| flags.contains(" rdtscp")),
            modules: Mutex::new(Modules::new(
                procfs.clone(),
                output.clone(),
                setup.clone(),
                matches!(mode, Mode::Memory(_)) && !setup.omits_objects,
            )),
            setup,
            simulations: Mutex::default(),
            procfs,
            output,
            fired: OnceLock::new(),
            slowest: Mutex::default(),
            has_open_memory: false.into(),
            has_open_random: false.into(),
            parts: 0.into(),
            has_regions: false.into(),
            signature: USUAL_SIGNATURE.into(),
            kept_bytes: 0.into(),
            remote: ptrace.remote.clone(),
            serving: RwLock::default(),
        });
        let (threads, groups, halts, announced, unended, processes, ran_before_ns) =
            Default::default();
        Ok(Self {
            ptrace,
            shared,
            threads,
            groups,
            groups_made: 0,
            leaving: false,
            debugged: None,
            has_traced: false,
            first_reason: None,
            halts,
            announced,
            unended,
            processes,
            ran_before_ns,
            abandonment: None,
            last_report_ns: 0,
            run_in_place: (0, 0),
        })
    }

    /// Deals with reports. Call it whenever the guardian's descriptor is readable.
    pub fn poll(&mut self) {
        for _ in 0..REPORTS_AT_ONCE {
            let Some(report) = self.ptrace.next_of_run() else { break };
            self.take(report);
        }
    }

    /// Whether [`Self::poll`] has work that the descriptor does not tell of.
    pub fn has_work(&self) -> bool {
        self.ptrace.has_reports()
    }

    /// When a thread was last heard of, by the recording's clock.
    pub fn last_report_ns(&self) -> u64 {
        self.last_report_ns
    }

    /// Whether all threads are being let go.
    pub fn is_leaving(&self) -> bool {
        self.leaving
    }

    /// Says once that the guardian has let all threads go.
    pub fn take_abandonment(&mut self) -> Option<Caveat> {
        self.abandonment.take()
    }

    /// Sends on what threads did before `older_than_ns`, even if their buffers are far from full.
    pub fn flush(&mut self, older_than_ns: u64) {
        for server in self.groups.values().filter_map(|group| group.server.as_ref()) {
            server.space().flush(older_than_ns);
        }
    }

    /// Whether no thread is traced any more.
    pub fn is_idle(&self) -> bool {
        self.threads.is_empty()
    }

    /// The processes that are still traced.
    pub fn processes(&self) -> BTreeSet<u32> {
        self.threads.values().map(|thread| thread.pid).collect()
    }

    fn has_fired(&self) -> bool {
        self.shared.fired.get().is_some()
    }

    /// Whether any thread has run translated code.
    pub fn has_traced(&self) -> bool {
        self.has_traced
    }

    /// Whether the trigger function is in any module that has run, or that one of `pids` has mapped.
    pub fn knows_trigger(&self, pids: &[u32]) -> bool {
        let mut modules = self.shared.modules();
        modules.has_trigger()
            || pids.iter().any(|&pid| {
                modules.open_all(pid);
                modules.has_trigger()
            })
    }

    /// Writes what can only be said at the end, and gives the guardian's CPU time.
    pub fn finish(mut self) -> u64 {
        let guardian_ns = self.ptrace.close();
        self.disown();
        self.write_living_processes();
        self.await_simulators();
        let Shared { output, setup: Setup { trigger, .. }, fired, slowest, .. } = &*self.shared;
        let (calls, kept): (Vec<_>, Vec<_>) =
            std::mem::take(&mut lock(slowest).0).into_iter().unzip();
        output.finish(kept.into_iter().flatten().collect());
        if let (instructions @ 1.., first) = self.run_in_place {
            output.write(Caveat::Untranslated { instructions, first });
        }
        match (trigger, fired.get()) {
            (_, Some(ending)) => output.write(ending.clone()),
            (Some(Trigger { function, .. }), None) if !self.knows_trigger(&[]) => {
                output.write(Caveat::TriggerUnknown { function: function.clone() })
            }
            (Some(_), None) if calls.is_empty() => output.write(Caveat::TriggerNotFired),
            (_, None) => {}
        }
        calls.into_iter().for_each(|call| output.write(call));
        drop(self.shared.serving.write());
        let files = self.shared.modules().files();
        files.iter().for_each(|file| file.trail().save());
        guardian_ns
    }

    fn await_simulators(&mut self) {
        let Shared { simulations, output, .. } = &*self.shared;
        let threads = std::mem::take(&mut lock(simulations).threads);
        if threads.into_iter().filter_map(|thread| thread.join().err()).count() > 0 {
            output.write(Caveat::SimulatorFailed);
        }
    }

    fn server_of(&self, tid: u32) -> Option<&Server> {
        self.groups.get(&self.threads.get(&tid)?.group)?.server.as_ref()
    }

    fn set_doing(&mut self, tid: u32, doing: Doing) {
        self.threads.entry(tid).and_modify(|thread| thread.doing = doing);
    }
}
