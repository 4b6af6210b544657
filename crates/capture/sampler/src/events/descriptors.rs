//! Holds the open events, of which there may be more than the open-file limit allows.
//!
//! Attaching takes several descriptors for each thread on each CPU. The limit applies to a table of
//! descriptors, so the overflow goes to helper threads that each have a table of their own.

use std::io;
use std::os::fd::{AsFd, RawFd};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use coreglass_linux::perf::abi::Attr;
use coreglass_linux::perf::{PerfEvent, Scope};
use coreglass_linux::system;
use foldhash::HashMap;

/// The index of the samples of time that are taken while interpreters are read.
pub const FOR_INTERPRETERS: usize = crate::stack_size::SIZES.len();

/// What an event is for. Events are switched on and off by role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Context,
    /// Those without stacks: of instructions, and of loads and stores.
    Precise,
    /// With the stack size of this index. The kernel cannot change the size of an open event, so
    /// there is one for each size and only one of them runs. The last index is [`FOR_INTERPRETERS`].
    Time(usize),
    /// Samples time more finely, for a moment now and then.
    Burst(Burst),
    /// Reports context switches where nothing else needs them, once threads are seen to be brief.
    Switches,
}

/// Each is an event of its own. The kernel ignores a new period once a thread has ended with the original event, as it may after a swap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Burst {
    Plain,
    /// It copies as much of the stack as can be.
    Deep,
    /// It is deep, and each sample wakes a reader, which must have done before the next one comes.
    Read,
}

impl Role {
    /// Whether it writes to the rings for samples of time.
    pub fn samples_time(self) -> bool {
        matches!(self, Self::Time(_) | Self::Burst(_))
    }
}

#[derive(Clone, Copy)]
pub struct Opening {
    pub attr: Attr,
    pub leader: Option<Attr>,
    pub role: Role,
    pub scope: Scope,
    pub cpu: u32,
    pub ring: RawFd,
}

/// Each event with its role and its CPU.
type Table = Vec<(Role, u32, PerfEvent)>;
type Job = Box<dyn FnOnce(&mut Table) + Send>;

struct Helper {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

pub struct Descriptors {
    own: Table,
    /// Most of our own table stays free, for files and because each helper starts with a copy.
    own_room: usize,
    helpers: Vec<Helper>,
}

impl Descriptors {
    pub fn new() -> Self {
        let own_room = usize::try_from(system::raise_open_file_limit() / 4).unwrap_or(usize::MAX);
        Self { own: Table::new(), own_room, helpers: Vec::new() }
    }

    /// Opens an event into its ring, and gives its id.
    pub fn open(&mut self, opening: Opening) -> io::Result<u64> {
        let open = move |table: &mut Table| {
            let Opening { attr, leader, role, scope, cpu, ring } = opening;
            let (leader, event) =
                coreglass_memory::events::open(leader.as_ref(), &attr, scope, Some(cpu))?;
            event.redirect_to(ring)?;
            let id = event.id()?;
            table.extend([event].into_iter().chain(leader).map(|event| (role, cpu, event)));
            Ok(id)
        };
        if self.own.len() < self.own_room {
            return open(&mut self.own);
        }
        let is_full = |result: &io::Result<u64>| {
            result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EMFILE))
        };
        match self.helpers.last().map(|helper| helper.run(open)) {
            Some(result) if !is_full(&result) => result,
            _ => {
                let helper =
                    Helper::start().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))?;
                let result = helper.run(open);
                self.helpers.push(helper);
                result
            }
        }
    }

    pub fn set_enabled(&mut self, wanted: Role, enabled: bool) -> io::Result<()> {
        let switch = move |table: &mut Table| {
            let mut events = table.iter().filter(|(role, ..)| *role == wanted);
            events.try_for_each(|(.., event)| event.set_enabled(enabled))
        };
        self.in_each_table(switch).map(drop)
    }

    pub fn set_period(&mut self, wanted: Role, period: u64) -> io::Result<()> {
        let set = move |table: &mut Table| {
            let mut events = table.iter().filter(|(role, ..)| *role == wanted);
            events.try_for_each(|(.., event)| event.set_period(period))
        };
        self.in_each_table(set).map(drop)
    }

    /// Has each sample of these events nudge our thread for its CPU, if `threads` has one.
    pub fn nudge(&mut self, wanted: Role, threads: &HashMap<u32, u32>) -> io::Result<()> {
        let threads = threads.clone();
        let set = move |table: &mut Table| {
            let mut events = table.iter().filter(|(role, ..)| *role == wanted);
            events.try_for_each(|(_, cpu, event)| event.nudge(threads.get(cpu).copied()))
        };
        self.in_each_table(set).map(drop)
    }

    /// Closes the events whose threads, and all that inherited from them, have ended.
    pub fn close_finished(&mut self) {
        let close = |table: &mut Table| {
            table.retain(|(.., event)| system::news_of(event.as_fd()) != system::News::Gone);
            Ok(())
        };
        let _ = self.in_each_table(close);
    }

    /// How many records of some roles the kernel has dropped, where it says; otherwise 0.
    pub fn lost(&mut self, is_wanted: fn(Role) -> bool) -> u64 {
        let count = move |table: &mut Table| {
            Ok(table
                .iter()
                .filter(|(role, ..)| is_wanted(*role))
                .map(|(.., event)| event.read().map_or(0, |[_, lost]| lost))
                .sum())
        };
        self.in_each_table::<u64>(count).map_or(0, |counts| counts.iter().sum())
    }

    fn in_each_table<T: Send + 'static>(
        &mut self,
        job: impl Fn(&mut Table) -> io::Result<T> + Clone + Send + 'static,
    ) -> io::Result<Vec<T>> {
        [job(&mut self.own)]
            .into_iter()
            .chain(self.helpers.iter().map(|helper| helper.run(job.clone())))
            .collect()
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        for Helper { jobs, thread } in self.helpers.drain(..) {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

impl Helper {
    fn start() -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let thread = system::spawn_with_own_descriptors(move |own_table| {
            let mut table = Table::new();
            inbox.into_iter().take_while(|_| own_table.is_ok()).for_each(|job| job(&mut table));
        })?;
        let helper = Self { jobs, thread };
        helper.run(|_| Ok(()))?;
        Ok(helper)
    }

    /// A descriptor must never leave its table, so `job` gives back only plain values.
    fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Table) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, answer) = mpsc::channel();
        let _ = self.jobs.send(Box::new(move |table| drop(reply.send(job(table)))));
        answer.recv().map_err(io::Error::other)?
    }
}
