//! A stopped thread's general registers, and the system call that they tell of.

use serde::{Deserialize, Serialize};

/// The kernel's result for a call that it will repeat unless a signal handler runs first.
pub const RESTART_UNLESS_HANDLED: i64 = -514;

/// Its result for one that it will go on with by `restart_syscall`, likewise.
pub const RESTART_BY_CALL: i64 = -516;

/// Whether a result is one with which the kernel asks itself to repeat a call.
pub fn is_restart(result: i64) -> bool {
    matches!(result, RESTART_BY_CALL | -514..=-512)
}

/// Whether a result says that a signal or a stop woke the call before it had done anything.
pub fn was_woken(result: i64) -> bool {
    result == -libc::EINTR as i64 || is_restart(result)
}

/// A system call, by this architecture's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemCall {
    /// Which call it is.
    pub number: i64,
    /// Its arguments, and whatever the other registers for arguments hold.
    pub arguments: [u64; 6],
}

impl SystemCall {
    /// With zeros after the given arguments.
    pub fn new(number: i64, given: &[u64]) -> Self {
        Self { number, arguments: std::array::from_fn(|i| given.get(i).copied().unwrap_or(0)) }
    }
}

/// The general registers, in the order of this architecture's `user_regs_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RawRegisters(
    #[serde(with = "serde_big_array::BigArray")] pub [u64; size_of::<libc::user_regs_struct>() / 8],
);

/// Which words of [`RawRegisters`] a system call uses.
#[cfg(not(target_arch = "aarch64"))]
mod layout {
    pub const CALL_NUMBER: usize = 15;
    /// Where the program puts the number, which x86 overwrites with the result.
    pub const NUMBER_BEFORE_CALL: usize = 10;
    pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];
    pub const RESULT: usize = 10;
    pub const INSTRUCTION: usize = 16;
    pub const STACK: usize = 19;
    pub const CALL_LENGTH: u64 = 2;
}

#[cfg(target_arch = "aarch64")]
mod layout {
    pub const CALL_NUMBER: usize = 8;
    pub const NUMBER_BEFORE_CALL: usize = 8;
    pub const ARGUMENTS: [usize; 6] = [0, 1, 2, 3, 4, 5];
    pub const RESULT: usize = 0;
    pub const INSTRUCTION: usize = 32;
    pub const STACK: usize = 31;
    pub const CALL_LENGTH: u64 = 4;
}

const X86_RCX: usize = 11;
const X86_FLAGS: usize = 18;
const X86_TRAP_FLAG: u64 = 1 << 8;

impl RawRegisters {
    /// Whether a call's number and arguments outlast it. On AArch64 the result replaces the first
    /// argument, so a call is known only to a tracer that saw it being entered.
    pub const KEEP_CALLS: bool = cfg!(target_arch = "x86_64");

    /// The address of the next instruction.
    pub fn instruction(&self) -> u64 {
        self.0[layout::INSTRUCTION]
    }

    /// The stack pointer.
    pub fn stack_pointer(&self) -> u64 {
        self.0[layout::STACK]
    }

    /// Moves the thread.
    pub fn set_instruction(&mut self, address: u64) {
        self.0[layout::INSTRUCTION] = address;
    }

    /// The call that the thread is entering, or with [`Self::KEEP_CALLS`] has just left. It is `None`
    /// for x86's `int 0x80`, whose calls have other numbers.
    pub fn call(&self) -> Option<SystemCall> {
        // `syscall` leaves the return address in RCX.
        let is_native = !Self::KEEP_CALLS || self.0[X86_RCX] == self.instruction();
        Some(self.call_in_registers()).filter(|call| is_native && call.number >= 0)
    }

    /// The same, with no check that the thread is at a call at all.
    pub fn call_in_registers(&self) -> SystemCall {
        let arguments = layout::ARGUMENTS.map(|word| self.0[word]);
        SystemCall { number: self.0[layout::CALL_NUMBER] as i64, arguments }
    }

    /// Whether both tell of the same call, with the same result.
    pub fn is_at_call_of(&self, other: &Self) -> bool {
        (self.call_in_registers(), self.result()) == (other.call_in_registers(), other.result())
    }

    /// On leaving a system call, its result.
    pub fn result(&self) -> i64 {
        self.0[layout::RESULT] as i64
    }

    /// Makes them those of a thread that has just left `call` with this `result`.
    pub fn leave_call(&mut self, call: &SystemCall, result: i64) {
        self.load(call);
        self.0[layout::CALL_NUMBER] = call.number as u64;
        self.0[layout::RESULT] = result as u64;
    }

    /// Makes a thread that has just left a call run that instruction again, to make `call`.
    pub fn rewind_to(&mut self, call: &SystemCall) {
        self.prepare_call(self.instruction().wrapping_sub(layout::CALL_LENGTH), call);
    }

    /// Undoes [`Self::rewind_to`] but for the arguments, in a thread that has not run since.
    pub fn skip_call(&mut self) {
        self.set_instruction(self.instruction().wrapping_add(layout::CALL_LENGTH));
    }

    /// Makes the thread go on with `call`, by the system call instruction at `address`.
    pub fn prepare_call(&mut self, address: u64, call: &SystemCall) {
        self.load(call);
        self.forget_call();
        self.0[layout::NUMBER_BEFORE_CALL] = call.number as u64;
        self.set_instruction(address);
    }

    /// Keeps x86's kernel, and [`Self::call`], from taking a register for a call's result.
    pub fn forget_call(&mut self) {
        if Self::KEEP_CALLS {
            self.0[layout::CALL_NUMBER] = u64::MAX;
        }
    }

    /// Takes away the flag by which x86 single-steps.
    pub fn clear_trap_flag(&mut self) {
        if cfg!(target_arch = "x86_64") {
            self.0[X86_FLAGS] &= !X86_TRAP_FLAG;
        }
    }

    fn load(&mut self, call: &SystemCall) {
        for (word, value) in layout::ARGUMENTS.into_iter().zip(call.arguments) {
            self.0[word] = value;
        }
    }
}
