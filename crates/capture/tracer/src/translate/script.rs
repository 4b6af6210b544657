//! What a fragment logs in [`Mode::Memory`](super::Mode::Memory) and for stores, and how to read that.
//!
//! A record is a header and then register values, each taken just before the first instruction
//! that needs it. A register that has only moved by a constant since is not taken again.

use coreglass_isa::reads_and_writes;
use iced_x86::{Code, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, UsedMemory};

use super::gather::{self, Lanes};
use super::operands::number;
use super::{Passed, Plan, is_call, is_return, repeats};
use crate::registers::{RAX, RDI, RDX, RSI, RSP, Register};

/// What `xsave` and its like are taken to touch, as their size depends on the CPU's state.
const SAVE_AREA: u16 = 1024;
/// The most that they write, with AVX-512 but without AMX.
const LARGEST_SAVE_AREA: u16 = 2696;

/// The record of a system call, where stores are logged. Its first two words are not ours.
pub mod call_words {
    /// The times before it and after it.
    pub const STAMPS: u16 = 2;
    /// Its number, and then its result and its six arguments.
    pub const NUMBER: u16 = 4;
    pub const END: u16 = 12;
}

/// A register's value: one of the record's words, and how far it has moved since.
#[derive(Clone, Copy, Debug, Default)]
pub struct Value {
    pub word: u16,
    pub moved: i32,
}

/// A load, a store or else a fetch of instructions, at `base + (index << shift) + offset`. The reader makes word 0 zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    pub offset: u64,
    pub base: u16,
    pub index: u16,
    pub size: u16,
    pub shift: u8,
    pub reads: bool,
    pub writes: bool,
}

impl Operand {
    pub fn is_fetch(&self) -> bool {
        !self.reads && !self.writes
    }
}

/// What is unusual about an operand's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addressing {
    /// It is relative to FS.
    pub is_local: bool,
    /// It has 32 bits.
    pub is_narrow: bool,
    /// The word that has the number of a bit, as for `bts`, which may lie far from it. Only stores have that.
    pub bit: u16,
}

/// How an allocator's function takes its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    Malloc,
    Calloc,
    Realloc,
    Memalign,
    PosixMemalign,
    Free,
}

/// What an address is to the heap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Role {
    pub entry_of: Option<Allocator>,
    /// It is in a function that hands out its block by a store.
    pub stores_block: bool,
}

/// Which flag says that an atomic instruction has taken a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// The zero flag, without which it has stored nothing.
    Exchanged,
    /// The zero flag.
    ReachedZero,
    /// The carry flag, by being clear.
    WasClear,
}

impl Test {
    fn of(instruction: &Instruction) -> Option<Self> {
        match instruction.mnemonic() {
            Mnemonic::Cmpxchg | Mnemonic::Cmpxchg8b | Mnemonic::Cmpxchg16b => Some(Self::Exchanged),
            Mnemonic::Dec | Mnemonic::Sub => Some(Self::ReachedZero),
            Mnemonic::Bts => Some(Self::WasClear),
            _ => None,
        }
    }

    pub fn passes(self, flags: u64) -> bool {
        if self == Self::WasClear { flags & 1 == 0 } else { flags & 0x40 != 0 }
    }
}

/// Something that an instruction does.
#[derive(Clone, Copy, Debug)]
pub enum Deed {
    Access(Operand),
    OddAccess {
        operand: Operand,
        addressing: Addressing,
    },
    /// A repeated string instruction, whose `pointer` is in word `end` afterwards.
    Sweep {
        operand: Operand,
        pointer: Register,
        end: u16,
        /// The instruction's address, in the one of its sweeps that counts its rounds.
        rounds_of: Option<u64>,
        compares: bool,
    },
    /// A gather or a scatter, whose index and mask start at word `vectors`.
    Gather {
        operand: Operand,
        addressing: Addressing,
        lanes: Lanes,
        vectors: u16,
    },
    /// A store that other threads may synchronise by. The times before it and after it start at word `stamps`.
    Atomic {
        operand: Operand,
        addressing: Addressing,
        stamps: u16,
        /// If it can fail, the word after the times says whether it has worked.
        test: Option<Test>,
    },
    /// It writes some of these bytes, but which is not known.
    Vague {
        operand: Operand,
        addressing: Addressing,
    },
    /// A store of those elements, of so many bytes each, that have their bit in word `mask`, or their
    /// highest bit in the `vector` register that starts there.
    Masked {
        operand: Operand,
        addressing: Addressing,
        mask: u16,
        element: u16,
        /// They are moved together.
        is_packed: bool,
        vector: Option<iced_x86::Register>,
    },
    /// It has the [`call_words`].
    SystemCall,
    /// A function starts. The stack pointer is that before the instruction, here and below.
    Begin {
        stack: Value,
    },
    /// Calls whose return addresses lie below this are over, as after `longjmp`.
    Leap {
        stack: Value,
    },
    /// The function that returns from a signal's handler is over. A system call has no values of before it.
    EndHandler,
    Call {
        stack: Value,
    },
    Return {
        stack: Value,
        result: Value,
    },
    Enter {
        allocator: Allocator,
        stack: Value,
        arguments: [Value; 3],
    },
    Store {
        operand: Operand,
        value: Value,
    },
}

/// One instruction's part of a script.
#[derive(Clone, Debug, Default)]
pub struct Line {
    pub deeds: Vec<Deed>,
    /// The registers that are logged before it, and after it.
    pub before: Vec<Register>,
    pub after: Vec<Register>,
    /// The word at which a gather's vectors are logged before it.
    pub vectors: Option<u16>,
    /// The length of the record once it has run, with the header.
    pub words: u16,
}

/// A line for each step of a plan.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub lines: Vec<Line>,
}

/// A record's first word. The last two fields follow from the others, but a reader that has them
/// at once need not wait for its tables.
#[derive(Clone, Copy)]
pub struct Header {
    pub fragment: u32,
    pub passed: Passed,
    /// The record's length, with the header.
    pub words: u16,
    /// How many of its deeds are [`Deed::Access`].
    pub accesses: u16,
}

impl Header {
    pub fn pack(self) -> u64 {
        let way_out = u64::from(self.passed.steps) << 1 | u64::from(self.passed.turned);
        let sizes = u64::from(self.words) << 11 | u64::from(self.accesses);
        u64::from(self.fragment) << 32 | sizes << 9 | way_out
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        Self {
            fragment: (word >> 32) as u32,
            passed: Passed { steps: (word >> 1) as u8, turned: word & 1 == 1 },
            words: (word >> 20) as u16 & 0xfff,
            accesses: (word >> 9) as u16 & 0x7ff,
        }
    }
}

struct Writer {
    known: [Option<Value>; 16],
    line: Line,
}

impl Script {
    pub fn write(plan: &Plan, line_bits: u32, role: impl Fn(u64) -> Role) -> Self {
        let line = Line { words: 1, ..Line::default() };
        let mut writer = Writer { known: [None; 16], line };
        let (mut factory, mut lines) = (InstructionInfoFactory::new(), Vec::new());
        let mut fetched = Vec::new();
        for instruction in plan.instructions.iter().map(|planned| &planned.instruction) {
            let info = factory.info(instruction);
            if instruction.is_vsib() {
                writer.line.vectors = Some(writer.line.words);
                writer.line.words += gather::WORDS as u16;
            }
            if lines.is_empty() && plan.begins_function == Some(true) {
                let stack = writer.value(RSP);
                writer.line.deeds.push(Deed::Begin { stack });
            }
            if plan.begins_function.is_some() && instruction.is_jmp_near_indirect() {
                let stack = writer.value(RSP);
                writer.line.deeds.push(Deed::Leap { stack });
            } else if plan.begins_function.is_some() && plan.ends_handler {
                writer.line.deeds.push(Deed::EndHandler);
            }
            // A line that the path has been through is sure to be in the cache still.
            let [first, last] =
                [instruction.ip(), instruction.next_ip() - 1].map(|byte| byte >> line_bits);
            let offset =
                if fetched.contains(&first) { last << line_bits } else { instruction.ip() };
            if !fetched.contains(&first) || !fetched.contains(&last) {
                let size = (instruction.next_ip() - offset) as u16;
                writer.line.deeds.push(Deed::Access(Operand {
                    offset,
                    size,
                    ..Operand::default()
                }));
                fetched.extend([first, last]);
            }
            writer.add_heap_deeds(instruction, info, role(instruction.ip()));
            writer.add_accesses(instruction, info, |used| {
                reads_and_writes(used.access()) != (false, false)
            });
            writer.follow_changes(instruction, info);
            let next = Line { words: writer.line.words, ..Line::default() };
            lines.push(std::mem::replace(&mut writer.line, next));
        }
        Self { lines }
    }

    /// One with only stores, calls and returns.
    pub fn of_stores(plan: &Plan) -> Self {
        let mut writer = Writer { known: [None; 16], line: Line { words: 1, ..Line::default() } };
        let (mut factory, mut lines) = (InstructionInfoFactory::new(), Vec::new());
        for instruction in plan.instructions.iter().map(|planned| &planned.instruction) {
            let (info, extra) = (factory.info(instruction), writer.line.words);
            let is_store = |used: &UsedMemory| reads_and_writes(used.access()).1;
            let stores = info.used_memory().iter().any(is_store);
            let is_atomic = stores
                && (instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg);
            let vector = vector_mask(instruction).filter(|_| stores);
            let is_masked =
                vector.is_some() || stores && !instruction.is_vsib() && instruction.has_op_mask();
            let test = Test::of(instruction).filter(|_| is_atomic);
            if stores && instruction.is_vsib() {
                (writer.line.vectors, writer.line.words) =
                    (Some(extra), extra + gather::WORDS as u16);
            }
            writer.line.words += 2 * u16::from(is_atomic) + u16::from(test.is_some());
            writer.line.words += vector.map_or(is_masked.into(), |vector| vector.size() as u16 / 8);
            let is_bit =
                matches!(instruction.mnemonic(), Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc);
            let bit = number(instruction.op1_register()).filter(|_| stores && is_bit).map_or(
                0,
                |register| {
                    writer.known[usize::from(register.0)] = None;
                    writer.value(register).word
                },
            );
            writer.add_accesses(instruction, info, is_store);
            for deed in &mut writer.line.deeds {
                let (operand, addressing) = match *deed {
                    Deed::Access(operand) => (operand, Addressing::default()),
                    Deed::OddAccess { operand, addressing } => (operand, addressing),
                    _ => continue,
                };
                let (addressing, name) =
                    (Addressing { bit, ..addressing }, format!("{:?}", instruction.mnemonic()));
                if is_atomic {
                    *deed = Deed::Atomic { operand, addressing, stamps: extra, test };
                } else if name.starts_with("Xsave") || name == "Maskmovq" {
                    let size = if name == "Maskmovq" { operand.size } else { LARGEST_SAVE_AREA };
                    *deed = Deed::Vague { operand: Operand { size, ..operand }, addressing };
                } else if bit > 0 {
                    *deed = Deed::OddAccess { operand, addressing };
                } else if is_masked {
                    let element = match name.ends_with("askmovdqu") {
                        true => 1,
                        false => {
                            (instruction.memory_size().element_size() as u16).clamp(1, operand.size)
                        }
                    };
                    let is_packed = name.contains("compress");
                    *deed = Deed::Masked {
                        operand,
                        addressing,
                        mask: extra,
                        element,
                        is_packed,
                        vector,
                    };
                }
            }
            if instruction.code() == Code::Syscall {
                writer.line.deeds.push(Deed::SystemCall);
                writer.line.words = call_words::END;
            } else if is_call(instruction) || is_return(instruction) {
                let stack = writer.value(RSP);
                let result = Value::default();
                writer.line.deeds.push(if is_call(instruction) {
                    Deed::Call { stack }
                } else {
                    Deed::Return { stack, result }
                });
            }
            writer.follow_changes(instruction, info);
            let next = Line { words: writer.line.words, ..Line::default() };
            lines.push(std::mem::replace(&mut writer.line, next));
        }
        Self { lines }
    }

    pub fn header(&self, fragment: u32, passed: Passed) -> Header {
        let lines = &self.lines[..passed.steps.into()];
        let deeds = lines.iter().flat_map(|line| &line.deeds);
        let accesses = deeds.filter(|deed| matches!(deed, Deed::Access(_))).count() as u16;
        Header { fragment, passed, words: lines.last().map_or(1, |line| line.words), accesses }
    }
}

impl Writer {
    fn value(&mut self, register: Register) -> Value {
        *self.known[usize::from(register.0)].get_or_insert_with(|| {
            self.line.before.push(register);
            self.line.words += 1;
            Value { word: self.line.words - 1, moved: 0 }
        })
    }

    fn operand(&mut self, used: &UsedMemory) -> Operand {
        // `xlat` has a byte as its index, which moves it by too little to matter.
        let mut term = |register: iced_x86::Register| {
            number(register).filter(|_| register.size() >= 4).map(|index| self.value(index))
        };
        let [base, index] =
            [used.base(), used.index()].map(|register| term(register).unwrap_or_default());
        let shift = used.scale().ilog2() as u8;
        let moved = i64::from(base.moved) + (i64::from(index.moved) << shift);
        let (reads, writes) = reads_and_writes(used.access());
        Operand {
            offset: used.displacement().wrapping_add_signed(moved),
            base: base.word,
            index: index.word,
            size: Some(used.memory_size().size() as u16)
                .filter(|&size| size > 0)
                .unwrap_or(SAVE_AREA),
            shift,
            reads,
            writes,
        }
    }

    fn add_heap_deeds(&mut self, instruction: &Instruction, info: &InstructionInfo, role: Role) {
        if let Some(allocator) = role.entry_of {
            let (stack, arguments) =
                (self.value(RSP), [RDI, RSI, RDX].map(|register| self.value(register)));
            self.line.deeds.push(Deed::Enter { allocator, stack, arguments });
        }
        let deed = if is_call(instruction) {
            Deed::Call { stack: self.value(RSP) }
        } else if is_return(instruction) {
            Deed::Return { stack: self.value(RSP), result: self.value(RAX) }
        } else if role.stores_block
            && instruction.code() == Code::Mov_rm64_r64
            && let ([used], Some(source)) = (info.used_memory(), number(instruction.op1_register()))
        {
            Deed::Store { operand: self.operand(used), value: self.value(source) }
        } else {
            return;
        };
        self.line.deeds.push(deed);
    }

    fn add_accesses(
        &mut self,
        instruction: &Instruction,
        info: &InstructionInfo,
        is_wanted: impl Fn(&UsedMemory) -> bool,
    ) {
        let mut swept = Vec::new();
        for used in info.used_memory().iter().filter(|used| is_wanted(used)) {
            let operand = self.operand(used);
            let addressing = Addressing {
                is_local: used.segment() == iced_x86::Register::FS,
                is_narrow: used.base().size() == 4 || used.index().size() == 4,
                bit: 0,
            };
            if let Some(pointer) = number(used.base()).filter(|_| repeats(instruction)) {
                swept.push((operand, pointer));
                continue;
            }
            self.line.deeds.push(match self.line.vectors {
                Some(vectors) => Deed::Gather {
                    operand,
                    addressing,
                    lanes: Lanes::of(instruction, used),
                    vectors,
                },
                None if addressing != Addressing::default() => {
                    Deed::OddAccess { operand, addressing }
                }
                None => Deed::Access(operand),
            });
        }
        let mut address = Some(instruction.ip());
        for (operand, pointer) in swept {
            let operand = Operand { size: instruction.memory_size().size() as u16, ..operand };
            let (end, rounds_of) = (self.line.words, address.take());
            let compares = instruction.rflags_written() != 0;
            self.line.deeds.push(Deed::Sweep { operand, pointer, end, rounds_of, compares });
            self.line.after.push(pointer);
            self.line.words += 1;
        }
    }

    fn follow_changes(&mut self, instruction: &Instruction, info: &InstructionInfo) {
        let moved = constant_move(instruction).and_then(|(register, step)| {
            let Value { word, moved } = self.known[usize::from(register.0)]?;
            Some((register, Value { word, moved: moved.checked_add(step)? }))
        });
        let written = info.used_registers().iter().filter(|used| reads_and_writes(used.access()).1);
        for register in written.filter_map(|used| number(used.register())) {
            self.known[usize::from(register.0)] = None;
        }
        if let Some((register, value)) = moved {
            self.known[usize::from(register.0)] = Some(value);
        }
    }
}

/// The register that masks a store of SSE or AVX.
fn vector_mask(instruction: &Instruction) -> Option<iced_x86::Register> {
    use Mnemonic::{Maskmovdqu, Vmaskmovdqu, Vmaskmovpd, Vmaskmovps, Vpmaskmovd, Vpmaskmovq};
    match instruction.mnemonic() {
        Maskmovdqu | Vmaskmovdqu => Some(instruction.op2_register()),
        Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => Some(instruction.op1_register()),
        _ => None,
    }
}

fn constant_move(instruction: &Instruction) -> Option<(Register, i32)> {
    let target = number(instruction.op0_register());
    let immediate = || i32::try_from(instruction.immediate(1) as i64).ok();
    match instruction.code() {
        Code::Push_r64 | Code::Call_rel32_64 => Some((RSP, -8)),
        Code::Pop_r64 if target != Some(RSP) => Some((RSP, 8)),
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => target.zip(immediate()),
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => target.zip(immediate()?.checked_neg()),
        _ => None,
    }
}
