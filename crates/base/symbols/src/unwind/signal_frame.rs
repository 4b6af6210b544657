//! The frame that the kernel makes for a signal's handler, as a rule. Not every vDSO and C library supplies one.

use coreglass_isa::Roles;
use coreglass_model::event::Arch;

use super::CodeAt;
use super::tables::{Formula, Origin, Rule};

/// The code to which a handler returns.
struct Trampoline {
    arch: Arch,
    code: &'static [u8],
    /// Where a thread can be in that, each with how far above the stack pointer `sigcontext`'s registers then are.
    stops: &'static [(u64, i64)],
    /// Their DWARF numbers. The program counter is so many words from the first.
    registers: &'static [u16],
    program_counter: usize,
}

const I386: Trampoline = Trampoline {
    arch: Arch::X86,
    // mov $173, %eax; int $0x80
    code: b"\xb8\xad\0\0\0\xcd\x80",
    stops: &[(0, 176), (5, 176), (7, 176)],
    registers: &[7, 6, 5, 4, 3, 2, 1, 0],
    program_counter: 10,
};

const TRAMPOLINES: [Trampoline; 4] = [
    Trampoline {
        arch: Arch::X86_64,
        // mov $15, %rax; syscall
        code: b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05",
        stops: &[(0, 40), (7, 40), (9, 40)],
        registers: &[8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7],
        program_counter: 16,
    },
    Trampoline {
        arch: Arch::Aarch64,
        // mov x8, #139; svc #0
        code: b"\x68\x11\x80\xd2\x01\0\0\xd4",
        stops: &[(0, 312), (4, 312), (8, 312)],
        registers: &[
            0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23,
            24, 25, 26, 27, 28, 29, 30, 31,
        ],
        program_counter: 32,
    },
    I386,
    Trampoline {
        // pop %eax; mov $119, %eax; int $0x80, for a handler that takes only the signal's number
        code: b"\x58\xb8\x77\0\0\0\xcd\x80",
        stops: &[(0, 20), (1, 16), (6, 16), (8, 16)],
        ..I386
    },
];

impl Trampoline {
    /// Whether `code` is so many bytes into it.
    fn holds(&self, code: CodeAt, offset: u64) -> bool {
        let CodeAt::File { binary, address, .. } = code else { return false };
        let start = address.wrapping_sub(offset);
        binary.arch() == self.arch
            && binary.code(start..start.saturating_add(self.code.len() as u64)) == self.code
    }
}

/// Whether `code` is the start of the trampoline that ends a signal handler.
pub fn is_sigreturn(code: CodeAt) -> bool {
    TRAMPOLINES.iter().any(|trampoline| trampoline.holds(code, 0))
}

/// There is one if `code` is in such a trampoline.
pub fn rule(code: CodeAt) -> Option<Rule> {
    let CodeAt::File { address, .. } = code else { return None };
    let stops = TRAMPOLINES.iter().flat_map(|own| own.stops.iter().map(move |stop| (own, *stop)));
    let (trampoline, (offset, first)) =
        { stops }.find(|(own, (offset, _))| own.holds(code, *offset))?;
    let Roles { stack_pointer, word, .. } = Roles::of(trampoline.arch);
    let slot = |index: usize| Formula::StoredAtCfaPlus(first + word as i64 * index as i64);
    Some(Rule {
        function_start: address - offset,
        cfa: Formula::RegisterPlus(stack_pointer, 0),
        return_address: slot(trampoline.program_counter),
        saved: trampoline.registers.iter().copied().zip((0..).map(slot)).collect(),
        origin: Origin::SignalFrame,
    })
}
