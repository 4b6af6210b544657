//! What a seccomp filter would do with a system call of ours, worked out without making the call.

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
const ARCH: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };
/// A filter that takes longer to follow down all its ways is assumed to be fatal.
const MOST_STEPS: u32 = 1 << 18;
/// Where `seccomp_data` has the address of the calling instruction.
const INSTRUCTION_POINTER: std::ops::Range<u32> = 8..16;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// The call is made.
    Allowed,
    /// It fails, and nothing else comes of it.
    Refused,
    /// It kills, raises SIGSYS, or is shown to a supervisor.
    Noticed,
}

/// A filter, as `sock_filter` instructions.
#[derive(Clone, Copy)]
pub struct Filter<'a>(pub &'a [u64]);

/// The machine of classic BPF. `None` is a value that is not known.
#[derive(Clone, Copy, Default)]
struct Machine {
    next: usize,
    accumulator: Option<u32>,
    index: Option<u32>,
    scratch: [Option<u32>; 16],
}

impl Filter<'_> {
    /// Whether it looks at where a call is made from.
    pub fn reads_instruction_pointer(self) -> bool {
        let loads = |&word: &u64| {
            word as u16 == 0x20 && INSTRUCTION_POINTER.contains(&((word >> 32) as u32))
        };
        self.0.iter().any(loads)
    }

    /// The worst that it may do with a call, of whose first arguments some are known.
    pub fn verdict(self, number: i64, arguments: &[Option<u64>]) -> Verdict {
        let data = |offset: u32| match offset {
            0 => Some(number as u32),
            4 => Some(ARCH),
            _ => {
                let argument = (*arguments.get(offset.checked_sub(16)? as usize / 8)?)?;
                Some((argument >> (offset % 8 * 8)) as u32)
            }
        };
        let (mut ways, mut worst) = (vec![Machine::default()], Verdict::Allowed);
        for _ in 0..MOST_STEPS {
            let Some(mut machine) = ways.pop() else { return worst };
            let Some(&word) = self.0.get(machine.next) else { break };
            match machine.step(word, data, &mut ways) {
                Some(verdict) => worst = worst.max(verdict),
                None => ways.push(machine),
            }
        }
        Verdict::Noticed
    }
}

impl Machine {
    /// Runs one instruction. A branch that may go either way adds the other to `ways`.
    fn step(
        &mut self,
        word: u64,
        data: impl Fn(u32) -> Option<u32>,
        ways: &mut Vec<Self>,
    ) -> Option<Verdict> {
        let (code, constant) = (word as u16, (word >> 32) as u32);
        let [if_true, if_false] = [16, 24].map(|shift| usize::from((word >> shift) as u8));
        let operand = if code & 8 == 0 { Some(constant) } else { self.index };
        let both = self.accumulator.zip(operand);
        self.next += 1;
        match (code & 7, code & 0xf0) {
            (class @ (0 | 1), mode) => {
                let value = match mode {
                    0x00 => Some(constant),
                    0x20 => data(constant),
                    0x60 => self.scratch[constant as usize % 16],
                    _ => None,
                };
                *(if class == 0 { &mut self.accumulator } else { &mut self.index }) = value;
            }
            (2, _) => self.scratch[constant as usize % 16] = self.accumulator,
            (3, _) => self.scratch[constant as usize % 16] = self.index,
            (4, operation) => {
                self.accumulator = both.and_then(|(left, right)| match operation {
                    0x00 => Some(left.wrapping_add(right)),
                    0x10 => Some(left.wrapping_sub(right)),
                    0x20 => Some(left.wrapping_mul(right)),
                    0x30 => left.checked_div(right),
                    0x40 => Some(left | right),
                    0x50 => Some(left & right),
                    0x60 => left.checked_shl(right),
                    0x70 => left.checked_shr(right),
                    0x80 => Some(left.wrapping_neg()),
                    _ => Some(left ^ right),
                });
            }
            (5, 0x00) => self.next += constant as usize,
            (5, test) => {
                let holds = both.map(|(left, right)| match test {
                    0x10 => left == right,
                    0x20 => left > right,
                    0x30 => left >= right,
                    _ => left & right != 0,
                });
                ways.extend(holds.is_none().then_some(Self { next: self.next + if_true, ..*self }));
                self.next += if holds == Some(true) { if_true } else { if_false };
            }
            (6, source) => {
                let returned = if source == 0x10 { self.accumulator } else { Some(constant) };
                return Some(match returned {
                    Some(action)
                        if [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_LOG]
                            .contains(&(action & !0xffff)) =>
                    {
                        Verdict::Allowed
                    }
                    // An errno of 0 would pass for success.
                    Some(action)
                        if action & !0xffff == libc::SECCOMP_RET_ERRNO && action & 0xffff != 0 =>
                    {
                        Verdict::Refused
                    }
                    _ => Verdict::Noticed,
                });
            }
            (_, 0x00) => self.index = self.accumulator,
            _ => self.accumulator = self.index,
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};

    use super::*;

    fn instruction(code: u32, constant: u32, if_true: u64, if_false: u64) -> u64 {
        u64::from(code) | if_true << 16 | if_false << 24 | u64::from(constant) << 32
    }

    #[test]
    fn an_argument_that_is_not_known_gives_the_worse_way() {
        // Call 7 fails if bit 2 of its third argument is set, and call 8 kills if its first is 5.
        let program = [
            instruction(BPF_LD | BPF_ABS, 0, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, 7, 0, 4),
            instruction(BPF_LD | BPF_ABS, 32, 0, 0),
            instruction(BPF_ALU | BPF_AND, 4, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, 4, 0, 5),
            instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | 1, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, 8, 0, 3),
            instruction(BPF_LD | BPF_ABS, 16, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, 5, 0, 1),
            instruction(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0, 0),
            instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        ];
        let filter = Filter(&program);
        assert_eq!(filter.verdict(9, &[]), Verdict::Allowed);
        assert_eq!(filter.verdict(7, &[None, None, Some(3)]), Verdict::Allowed);
        assert_eq!(filter.verdict(7, &[None, None, Some(5)]), Verdict::Refused);
        assert_eq!(filter.verdict(7, &[]), Verdict::Refused);
        assert_eq!(filter.verdict(8, &[Some(6)]), Verdict::Allowed);
        assert_eq!(filter.verdict(8, &[None]), Verdict::Noticed);
        assert!(!filter.reads_instruction_pointer());
        assert_eq!(Filter(&program[..2]).verdict(9, &[]), Verdict::Noticed);
    }
}
