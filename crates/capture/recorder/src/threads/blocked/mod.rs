//! Makes a blocked system call end as it would have without us.
//!
//! A traced thread is woken by our stops, and by signals that it would ignore. The kernel repeats
//! most calls by itself, but a transfer returns what it has moved so far, some waits fail with
//! EINTR, and a wait that is repeated gets its whole timeout again. What is left of such a call is
//! its [`Remainder`]. The thread makes that in parts, each between two stops, and then gets the
//! registers and the result of one call. A timeout is kept by interrupting the last part in time.
//!
//! A socket keeps its error for the next call if the present one has moved anything. A part that had
//! moved nothing would take that error, or raise SIGPIPE. So there each part follows a poll.
//!
//! Whenever the thread is stopped it has the registers that the kernel gave it. So a signal handler,
//! which ends the call natively too, finds what it would have found.

mod shape;
mod units;

use std::io;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{
    RESTART_BY_CALL, RESTART_UNLESS_HANDLED, RawRegisters, SystemCall, Tracee, was_woken,
};
use coreglass_linux::seccomp::{Filter, Verdict};
use coreglass_linux::system::monotonic_ns;
use coreglass_linux::{descriptor, memory};
use coreglass_model::units::MILLISECOND;
use shape::{EPOLL_WAITS, Progress, Shape};
use units::{Quirk, Units};

const EINTR: i64 = -libc::EINTR as i64;
/// Calls whose EINTR is final: `sigreturn` only restores an earlier result, and `close` has closed.
const NEVER_REPEATED: [i64; 2] = [libc::SYS_rt_sigreturn, libc::SYS_close];
/// How far under the stack pointer a part's arguments go: past the red zone, where a signal's frame would.
const SCRATCH_DEPTH: u64 = 128 + 80;

/// Makes a call that has failed with EINTR start again, unless a handler is about to run.
pub fn undo_needless_wake(call: &SystemCall, registers: &mut RawRegisters) {
    if registers.result() == EINTR && !NEVER_REPEATED.contains(&call.number) {
        registers.leave_call(call, RESTART_UNLESS_HANDLED);
    }
}

/// The kernel goes on with a sleep by `restart_syscall`, for which a seccomp filter might kill the
/// thread. This has the call itself repeated instead.
pub fn avoid_restart_call(
    procfs: &Procfs,
    tracee: Tracee,
    call: &SystemCall,
    registers: &mut RawRegisters,
) {
    if registers.result() == RESTART_BY_CALL
        && call.number != libc::SYS_restart_syscall
        && !may_call(procfs, tracee, libc::SYS_restart_syscall)
    {
        registers.leave_call(call, RESTART_UNLESS_HANDLED);
    }
}

/// Whether the thread's seccomp filters are known to allow a call.
fn may_call(procfs: &Procfs, tracee: Tracee, number: i64) -> bool {
    let allows = |filter: &Vec<u64>| Filter(filter).verdict(number, &[]) == Verdict::Allowed;
    !procfs.has_own_sandbox(tracee.0)
        || tracee.seccomp_filters().is_ok_and(|filters| filters.iter().all(allows))
}

/// What a part does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// It waits until the socket is ready.
    Poll,
    /// It is the call itself, or moves some of the rest.
    Call,
    /// It moves more of a message that is counted already.
    Tail,
    /// It moves nothing, because the rest cannot be moved.
    Nothing,
}

/// What is left of a call that was cut short.
pub struct Remainder {
    pid: u32,
    tid: u32,
    call: SystemCall,
    /// What a transfer's descriptor was of.
    file: Option<(u64, u64)>,
    /// Where a part's arguments go.
    scratch: u64,
    part: Part,
    /// The socket was ready when it was last polled, and nothing has been tried since.
    is_ready: bool,
    /// The original address that it returns to.
    returns_to: u64,
    shape: Shape,
    /// How much it has moved so far.
    done: u64,
    /// Its result while that is nothing.
    interrupted: i64,
    deadline_ns: Option<u64>,
    is_given_up: bool,
}

impl Remainder {
    /// For a thread that has just left `call` with these `registers`, unless the call is over or the
    /// kernel will repeat it rightly.
    pub fn of(
        procfs: &Procfs,
        thread @ (pid, tid): (u32, u32),
        call: SystemCall,
        registers: &RawRegisters,
        began_ns: impl FnOnce() -> u64,
    ) -> Option<Self> {
        let result = registers.result();
        let was_woken = was_woken(result);
        if (result < 0 && !was_woken)
            || result == RESTART_BY_CALL
            || NEVER_REPEATED.contains(&call.number)
        {
            return None;
        }
        let done = result.max(0) as u64;
        let mut shape = Shape::of(procfs, thread, &call, (!was_woken).then_some(done));
        let is_needed = match &shape.progress {
            // Only x86's kernel can be asked to repeat a call.
            _ if was_woken => {
                shape.timeout.is_some() || (!RawRegisters::KEEP_CALLS && result == EINTR)
            }
            Progress::None => false,
            Progress::Units(units) => done > 0 && units.is_unfinished(tid, done),
            Progress::Submissions => RawRegisters::KEEP_CALLS,
        };
        if !is_needed {
            return None;
        }
        let start_ns = |timeout: &shape::Timeout| match timeout.renewed_past {
            Some(free) if done > free => monotonic_ns(),
            _ => began_ns(),
        };
        let deadline_ns =
            shape.timeout.map(|timeout| start_ns(&timeout).saturating_add(timeout.ns));
        let interrupted = match result {
            _ if !RawRegisters::KEEP_CALLS => EINTR,
            EINTR => RESTART_UNLESS_HANDLED,
            other => other.min(0),
        };
        let mut file = None;
        if let Progress::Units(units) = &mut shape.progress {
            units.awaits.take_if(|_| !may_call(procfs, Tracee(tid), libc::SYS_ppoll));
            file = units.descriptor.and_then(|number| descriptor::identity(procfs, tid, number));
        }
        Some(Self {
            pid,
            tid,
            call,
            file,
            scratch: registers.stack_pointer().wrapping_sub(SCRATCH_DEPTH) & !7,
            part: Part::Call,
            is_ready: false,
            returns_to: registers.instruction(),
            shape,
            done,
            interrupted,
            deadline_ns,
            is_given_up: false,
        })
    }

    /// When its time is up.
    pub fn due_ns(&self) -> Option<u64> {
        self.deadline_ns
    }

    /// Whether a thread with these original registers is still at the call, and not in a handler.
    pub fn is_at(&self, registers: &RawRegisters) -> bool {
        registers.instruction() == self.returns_to
    }

    /// Whether registers that the owner gives a thread, original or not, go on with the call.
    pub fn fits(&self, registers: &RawRegisters) -> bool {
        (registers.call_in_registers(), registers.result()) == (self.call, self.result_so_far())
    }

    fn result_so_far(&self) -> i64 {
        if self.done > 0 { self.done as i64 } else { self.interrupted }
    }

    /// Makes `registers` those of the call as far as it has got.
    pub fn suspend(&self, registers: &mut RawRegisters) {
        registers.leave_call(&self.call, self.result_so_far());
    }

    /// The call that the thread is to make next.
    pub fn next_part(&mut self, procfs: &Procfs) -> SystemCall {
        match &self.shape.progress {
            Progress::Units(units) if self.done > 0 => {
                let nothing =
                    (Part::Nothing, SystemCall::new(self.call.number, &[u64::from(u32::MAX)]));
                let (part, call) = self.prepare_part(procfs, units).unwrap_or(nothing);
                self.part = part;
                call
            }
            Progress::Submissions => {
                let mut call = self.call;
                call.arguments[1] = 0;
                call
            }
            _ => self.call,
        }
    }

    /// Puts the arguments of a transfer's next part in the thread's memory, unless it cannot go on.
    fn prepare_part(&self, procfs: &Procfs, units: &Units) -> Option<(Part, SystemCall)> {
        let (tid, done, scratch) = (self.tid, self.done, self.scratch);
        let number = units.descriptor.unwrap_or_default();
        // Another thread may have closed the descriptor, and opened something else.
        if self.file.is_some() && self.file != descriptor::identity(procfs, tid, number) {
            return None;
        }
        let (part, (call, words)) = if let (Some(event), false) = (units.awaits, self.is_ready) {
            let entry = u64::from(number) | (event as u64) << 32;
            (Part::Poll, (SystemCall::new(libc::SYS_ppoll, &[scratch, 1]), vec![entry]))
        } else if let Some(tail) = units.message_tail(tid, done, scratch) {
            (Part::Tail, tail)
        } else if units.quirk == Some(Quirk::TakesDescriptors) {
            let most = descriptor::plain_bytes(self.pid, number, units.least - done)?;
            (Part::Call, units.after(done, most, scratch))
        } else {
            (Part::Call, units.after(done, u64::MAX, scratch))
        };
        let bytes = Vec::from_iter(words.into_iter().flat_map(u64::to_ne_bytes));
        (bytes.is_empty() || memory::write(tid, scratch, &bytes)).then_some((part, call))
    }

    /// Takes the registers after a part, and a test of whether a stop or a signal is waiting. If the
    /// call is over, it makes the registers those of the whole call.
    pub fn ends_with(
        &mut self,
        registers: &mut RawRegisters,
        is_disturbed: impl FnOnce() -> bool,
    ) -> bool {
        let (result, now_ns) = (registers.result(), monotonic_ns());
        let mut goes_on = was_woken(result);
        self.is_ready = self.part == Part::Poll && result > 0 && !self.has_socket_ended();
        if let Part::Poll | Part::Nothing = self.part {
            goes_on |= self.is_ready;
        } else if let (Progress::Submissions, 0) = (&self.shape.progress, result) {
            // Once anything has completed, the result does not say whether the wait was woken.
            goes_on = is_disturbed();
        } else if let (Progress::Units(units), 1..) = (&self.shape.progress, result) {
            goes_on = if self.part == Part::Tail {
                units.count_tail(self.tid, self.done, self.scratch)
            } else if units.quirk == Some(Quirk::Peeks) {
                self.done = result as u64;
                is_disturbed()
            } else {
                self.done += result as u64;
                true
            } && units.is_unfinished(self.tid, self.done);
            self.is_given_up = false;
            if let Some(timeout) =
                self.shape.timeout.filter(|timeout| timeout.renewed_past.is_some())
            {
                self.deadline_ns = Some(now_ns.saturating_add(timeout.ns));
            }
        }
        let is_late = self.deadline_ns.is_some_and(|deadline_ns| deadline_ns <= now_ns);
        let whole = match self.shape.timeout {
            _ if goes_on && !is_late => return false,
            // With no poll, the part has taken the socket's error, and no later call would tell of it.
            _ if result == -libc::ECONNRESET as i64 && shape::sends(self.call.number) => result,
            _ if self.done > 0 => self.done as i64,
            Some(timeout) if goes_on => timeout.result,
            _ => result,
        };
        registers.leave_call(&self.call, whole);
        registers.forget_call();
        true
    }

    /// Whether the last poll has found that the call would end now, with what it has moved.
    fn has_socket_ended(&self) -> bool {
        let entry = memory::read(self.tid, self.scratch + 4, 4);
        let &[awaited, found] = entry.as_chunks().0 else { return true };
        let [awaited, found] = [awaited, found].map(i16::from_ne_bytes);
        // POLLERR by itself tells of the error queue, which ends no call.
        found & libc::POLLHUP != 0 && (awaited == libc::POLLOUT || found & libc::POLLERR != 0)
    }

    /// Leaves the call to the kernel from its next stop on, unless it is part-way through a transfer.
    /// Gives whether it will be. Its timeout then starts afresh.
    pub fn give_up_waiting(&mut self) -> bool {
        self.is_given_up = self.done == 0 || matches!(self.shape.progress, Progress::Submissions);
        self.is_given_up
    }

    /// Makes a stopped thread end the call rightly with no more help, if that can be done.
    pub fn hand_to_kernel(&self, procfs: &Procfs, tracee: Tracee) -> io::Result<bool> {
        let Some(deadline_ns) = self.deadline_ns.filter(|_| !self.is_given_up) else {
            return Ok(self.is_given_up && RawRegisters::KEEP_CALLS);
        };
        if !RawRegisters::KEEP_CALLS || !EPOLL_WAITS.contains(&self.call.number) {
            return Ok(false);
        }
        // The timeout is in a register, which the C library's wrappers do not use again.
        let is_in_library = procfs.maps(tracee.0).unwrap_or_default().iter().any(|mapping| {
            (mapping.start..mapping.end).contains(&self.returns_to) && mapping.is_c_library()
        });
        let Some(mut registers) = tracee.registers()?.filter(|_| is_in_library) else {
            return Ok(false);
        };
        let mut call = self.call;
        call.arguments[3] = deadline_ns.saturating_sub(monotonic_ns()).div_ceil(MILLISECOND);
        registers.leave_call(&call, self.interrupted);
        tracee.set_registers(registers).map(|()| true)
    }
}
