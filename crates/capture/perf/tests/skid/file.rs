//! Writes the perf.data that PEBS or IBS would give for a program that was single-stepped.

use coreglass_isa::Registers;
use coreglass_linux::perf::abi::{Attr, REGS_ABI_64, branch, context, flag, misc, record, sample};
use coreglass_model::event::Arch;

pub const THREAD: u64 = 7 << 32 | 7;
const ATTR_RECORD: u32 = 64;
const FEATURE_RECORD: u32 = 80;
const HOST_FEATURE: u64 = 3;
const STACK_WORDS: usize = 256;
/// The words of the kernel's `user_regs_struct`.
const REGISTER_WORDS: usize = 27;
/// Where that has each register, in perf's order.
const PERF_ORDER: [usize; 17] = [10, 5, 11, 12, 13, 14, 4, 19, 16, 9, 8, 7, 6, 3, 2, 1, 0];
const FRAME_POINTER: usize = 4;
const INSTRUCTION: usize = 16;
const STACK_POINTER: usize = 19;

/// The thread's state before one instruction.
pub struct Moment(Vec<u64>);

impl Moment {
    /// From the output of `moments.c`.
    pub fn read_all(bytes: &[u8]) -> Vec<Self> {
        let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        words.chunks(REGISTER_WORDS + STACK_WORDS).map(|words| Self(words.into())).collect()
    }

    pub fn instruction(&self) -> u64 {
        self.0[INSTRUCTION]
    }

    fn word(&self, address: u64) -> Option<u64> {
        let index = address.checked_sub(self.0[STACK_POINTER])? / 8;
        self.0[REGISTER_WORDS..].get(index as usize).copied()
    }

    /// As the kernel follows frame pointers.
    fn chain(&self) -> Vec<u64> {
        let records = std::iter::successors(Some(self.0[FRAME_POINTER]), |&at| self.word(at));
        let returns = records.map_while(|at| self.word(at.wrapping_add(8))).take(32);
        [context::USER, self.instruction()].into_iter().chain(returns).collect()
    }
}

/// What a sample holds of its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacks {
    /// `perf record -g`.
    Chain,
    /// `perf record --call-graph dwarf`.
    Copy,
    Both,
    /// `perf record --call-graph lbr`.
    Branches,
}

/// The moments that one sample is put together from.
pub struct Parts<'a> {
    pub sampled: &'a Moment,
    pub registers: &'a Moment,
    pub interrupt: &'a Moment,
    /// The calls that are open at the interrupt, innermost first.
    pub open_calls: &'a [u64],
}

pub fn encode(kind: u32, flags: u16, words: &[u64]) -> Vec<u8> {
    let header = u64::from(kind) | u64::from(flags) << 32 | (8 + 8 * words.len() as u64) << 48;
    [&header.to_le_bytes(), bytemuck::cast_slice(words)].concat()
}

fn padded(text: &[u8]) -> Vec<u64> {
    [text, &[0; 8]].concat().as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// A file in pipe mode.
pub struct File {
    pub bytes: Vec<u8>,
    stacks: Stacks,
    is_precise: bool,
}

impl File {
    /// `mappings` is the text of `/proc/PID/maps`.
    pub fn new(mappings: &str, stacks: Stacks, is_precise: bool) -> Self {
        let fields = match stacks {
            Stacks::Chain => 0,
            Stacks::Copy | Stacks::Both => sample::REGS_USER | sample::STACK_USER,
            Stacks::Branches => sample::BRANCH_STACK,
        };
        let attr = Attr {
            size: size_of::<Attr>() as u32,
            period: 1000,
            sample_type: sample::IP | sample::TID | sample::CALLCHAIN | fields,
            flags: if is_precise { 2 << flag::PRECISE_SHIFT } else { 0 },
            sample_regs_user: Registers::perf_mask(Arch::X86_64),
            branch_sample_type: branch::CALL_STACK,
            ..Attr::default()
        };
        let mut bytes = b"PERFILE2\x10\0\0\0\0\0\0\0".to_vec();
        bytes.extend(encode(ATTR_RECORD, 0, &bytemuck::cast::<_, [u64; 16]>(attr)));
        // Files with no build id are read only on the host that made the recording.
        let host = coreglass_linux::system::host_name();
        let host = padded(&[&(host.len() as u32).to_le_bytes(), host.as_bytes()].concat());
        bytes.extend(encode(FEATURE_RECORD, 0, &[vec![HOST_FEATURE], host].concat()));
        for line in mappings.lines() {
            let [range, "r-xp", offset, _, _, path] = Vec::from_iter(line.split_whitespace())[..]
            else {
                continue;
            };
            let (start, end) = range.split_once('-').unwrap();
            let [start, end, offset] =
                [start, end, offset].map(|digits| u64::from_str_radix(digits, 16).unwrap());
            let words =
                [vec![THREAD, start, end - start, offset], padded(path.as_bytes())].concat();
            bytes.extend(encode(record::MMAP, misc::USER, &words));
        }
        Self { bytes, stacks, is_precise }
    }

    pub fn add(&mut self, Parts { sampled, registers, interrupt, open_calls }: Parts) {
        let has_chain = matches!(self.stacks, Stacks::Chain | Stacks::Both);
        let chain = if has_chain { interrupt.chain() } else { Vec::new() };
        let mut words = [vec![sampled.instruction(), THREAD, chain.len() as u64], chain].concat();
        match self.stacks {
            Stacks::Chain => {}
            Stacks::Branches => {
                words.push(open_calls.len() as u64);
                // Only the innermost target is read, and only for its function.
                words
                    .extend(open_calls.iter().flat_map(|&call| [call, interrupt.instruction(), 0]));
            }
            Stacks::Copy | Stacks::Both => {
                let of = |index| if index == INSTRUCTION { sampled } else { registers }.0[index];
                words.push(REGS_ABI_64);
                words.extend(PERF_ORDER.map(of));
                // Frames that the interrupt's stack pointer has left behind are still in memory.
                let word = |at| interrupt.word(at).or_else(|| registers.word(at)).unwrap_or(0);
                let addresses = (registers.0[STACK_POINTER]..).step_by(8).take(STACK_WORDS);
                let size = 8 * STACK_WORDS as u64;
                words.extend([size].into_iter().chain(addresses.map(word)).chain([size]));
            }
        }
        let exact = if self.is_precise { misc::EXACT_IP } else { 0 };
        self.bytes.extend(encode(record::SAMPLE, misc::USER | exact, &words));
    }
}
