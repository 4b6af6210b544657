//! A routine whose flow is known, for a tracer to prove itself on.

/// Each round makes a call, which returns at once, and ends in a branch back to the start.
#[cfg(target_arch = "x86_64")]
// SAFETY: it changes only its argument's register and the flags, and returns.
#[unsafe(naked)]
extern "C" fn routine(_rounds: u64) {
    std::arch::naked_asm!("2: call 3f", "dec rdi", "jnz 2b", "ret", "3: ret")
}

/// No other machine has a tracer that needs it.
#[cfg(not(target_arch = "x86_64"))]
extern "C" fn routine(_rounds: u64) {}

/// Where each round starts.
pub fn address() -> u64 {
    routine as *const () as u64
}

/// Runs so many rounds, and at least one.
pub fn run(rounds: u64) {
    routine(rounds.max(1));
}
