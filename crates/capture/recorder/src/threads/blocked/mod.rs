//! Makes a blocked system call end as it would have without us.
//!
//! A traced thread is woken by our stops, and by signals that it would ignore. The kernel repeats
//! most calls by itself, but a transfer returns what it has moved so far, some waits fail with
//! EINTR, and a wait that is repeated gets its whole timeout again. What is left of such a call is
//! its [`Remainder`]. The thread makes that in parts, each between two stops, and then gets the
//! registers and the result of one call. A timeout is kept by interrupting the last part in time.
//!
//! Whenever the thread is stopped it has the registers that the kernel gave it. So a signal handler,
//! which ends the call natively too, finds what it would have found.

mod messages;
mod shape;
mod transfer;
mod units;

use std::io;

use coreglass_linux::descriptor;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{
    RESTART_BY_CALL, RESTART_UNLESS_HANDLED, RawRegisters, SystemCall, Tracee, was_woken,
};
use coreglass_linux::system::monotonic_ns;
use coreglass_model::units::MILLISECOND;
use shape::{EPOLL_WAITS, Progress, Shape, Timeout, may_call};
use transfer::Transfer;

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

/// A send with `MSG_FASTOPEN` that is woken while it connects has sent its first bytes, though it does
/// not say so. This makes it, or the kernel would send them again.
pub fn count_early_bytes(pid: u32, call: &SystemCall, registers: &mut RawRegisters) {
    let flags = match call.number {
        libc::SYS_sendto => call.arguments[3],
        libc::SYS_sendmsg => call.arguments[2],
        _ => 0,
    };
    if flags as i32 & libc::MSG_FASTOPEN != 0
        && was_woken(registers.result())
        && let Some(sent @ 1..) = descriptor::bytes_sent(pid, call.arguments[0] as u32)
    {
        registers.leave_call(call, sent as i64);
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

/// What is left of a call that was cut short.
pub struct Remainder {
    call: SystemCall,
    /// The original address that it returns to.
    returns_to: u64,
    transfer: Option<Transfer>,
    /// For `io_uring_enter`, how much it has submitted. It only waits from now on.
    submitted: Option<u64>,
    timeout: Option<Timeout>,
    /// Its result while it has done nothing.
    interrupted: i64,
    deadline_ns: Option<u64>,
    is_given_up: bool,
}

impl Remainder {
    /// For a thread that has just left `call` with these `registers`, unless the call is over or the
    /// kernel will repeat it rightly.
    pub fn of(
        procfs: &Procfs,
        thread: (u32, u32),
        call: SystemCall,
        registers: &RawRegisters,
        mut began_ns: impl FnMut() -> u64,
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
        let Shape { progress, timeout } =
            Shape::of(procfs, thread, &call, (!was_woken).then_some(done));
        let submitted = matches!(progress, Progress::Submissions).then_some(done);
        let scratch = registers.stack_pointer().wrapping_sub(SCRATCH_DEPTH) & !7;
        let mut transfer = match progress {
            Progress::Units(units) if was_woken || done < units.least || units.quirk.is_some() => {
                Some(Transfer::new(procfs, thread, units, done, scratch))
            }
            _ => None,
        };
        let counts_down =
            transfer.as_mut().is_some_and(|transfer| transfer.start_countdown(&mut began_ns));
        let is_needed = match &transfer {
            // Only x86's kernel can be asked to repeat a call.
            _ if was_woken => {
                timeout.is_some() || counts_down || (!RawRegisters::KEEP_CALLS && result == EINTR)
            }
            Some(transfer) => done > 0 && transfer.is_unfinished(),
            None => submitted.is_some() && RawRegisters::KEEP_CALLS,
        };
        if !is_needed {
            return None;
        }
        let mut start_ns = |timeout: &Timeout| match timeout.renewed_past {
            Some(free) if done > free => monotonic_ns(),
            _ => began_ns(),
        };
        let deadline_ns = timeout.map(|timeout| start_ns(&timeout).saturating_add(timeout.ns));
        let interrupted = match result {
            _ if !RawRegisters::KEEP_CALLS => EINTR,
            EINTR => RESTART_UNLESS_HANDLED,
            other => other.min(0),
        };
        let returns_to = registers.instruction();
        Some(Self {
            call,
            returns_to,
            transfer,
            submitted,
            timeout,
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

    fn done(&self) -> u64 {
        self.transfer.as_ref().map(|transfer| transfer.done).or(self.submitted).unwrap_or(0)
    }

    fn result_so_far(&self) -> i64 {
        if self.done() > 0 { self.done() as i64 } else { self.interrupted }
    }

    /// Makes `registers` those of the call as far as it has got.
    pub fn suspend(&self, registers: &mut RawRegisters) {
        registers.leave_call(&self.call, self.result_so_far());
    }

    /// The call that the thread is to make next.
    pub fn next_part(&mut self, procfs: &Procfs) -> SystemCall {
        let mut call = self.call;
        if self.submitted.is_some() {
            call.arguments[1] = 0;
        }
        self.transfer.as_mut().map_or(call, |transfer| transfer.next_part(procfs, call))
    }

    /// Takes the registers after a part, and a test of whether a stop or a signal may have cut that. If
    /// the call is over, it makes the registers those of the whole call.
    pub fn ends_with(
        &mut self,
        registers: &mut RawRegisters,
        was_disturbed: impl FnOnce() -> bool,
    ) -> bool {
        let (result, now_ns) = (registers.result(), monotonic_ns());
        let is_past = |deadline_ns: Option<u64>| deadline_ns.is_some_and(|due_ns| due_ns <= now_ns);
        let goes_on = match &mut self.transfer {
            Some(transfer) => {
                transfer.goes_on_after(result, || is_past(self.deadline_ns) || was_disturbed())
            }
            // Once anything has completed, the result does not say whether the wait was woken.
            None if self.submitted.is_some() && result == 0 => was_disturbed(),
            // A driver may give EINTR for reasons of its own.
            None if self.call.number == libc::SYS_ioctl => was_woken(result) && was_disturbed(),
            None => was_woken(result),
        };
        if result > 0 && self.transfer.as_ref().is_some_and(Transfer::is_moving) {
            self.is_given_up = false;
            if let Some(Timeout { ns, renewed_past: Some(_), .. }) = self.timeout {
                self.deadline_ns = Some(now_ns.saturating_add(ns));
            }
        }
        let whole = match self.timeout {
            _ if goes_on && !is_past(self.deadline_ns) => return false,
            _ if self
                .transfer
                .as_ref()
                .is_some_and(|transfer| transfer.has_taken_error(result)) =>
            {
                result
            }
            _ if self.done() > 0 => self.done() as i64,
            Some(timeout) if goes_on => timeout.result,
            _ => result,
        };
        registers.leave_call(&self.call, whole);
        registers.forget_call();
        true
    }

    /// Leaves the call to the kernel from its next stop on, unless it is part-way through a transfer.
    /// Gives whether it will be. Its timeout then starts afresh.
    pub fn give_up_waiting(&mut self) -> bool {
        self.is_given_up = self.done() == 0 || self.submitted.is_some();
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
