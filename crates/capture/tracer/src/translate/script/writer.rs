//! Works out a fragment's script from its instructions.

use coreglass_isa::reads_and_writes;
use iced_x86::{Code, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, UsedMemory};

use super::{Addressing, Comparison, Deed, Line, Operand, Role, Script, Test, Value, call_words};
use crate::registers::{RAX, RDI, RDX, RSI, RSP, Register};
use crate::translate::gather::{self, Lanes};
use crate::translate::operands::number;
use crate::translate::{Plan, Until, is_call, is_return, repeats};

/// What `xsave` and its like are taken to touch, as their size depends on the CPU's state.
const SAVE_AREA: u16 = 1024;
/// The most that they write, with AVX-512 but without AMX.
const LARGEST_SAVE_AREA: u16 = 2696;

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
            } else if let Some(until) = Until::of(instruction) {
                writer.line.comparison = Some(Comparison { until, word: writer.line.words });
                writer.line.words += 1;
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
            let comparison = self.line.comparison;
            self.line.deeds.push(Deed::Sweep { operand, pointer, end, rounds_of, comparison });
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
