//! Going from one frame to its caller. On failure the registers are left as they were.

use std::cell::Cell;
use std::ops::RangeInclusive;

use coreglass_isa::{Flow, Instruction};
use coreglass_model::event::{Arch, Cut};
use gimli::{EndianSlice, EvaluationResult, LittleEndian, Value};

use super::tables::{Formula, Origin, Rule, bitness};
use super::{CodeAt, Registers, Snapshot, is_sigreturn};
use coreglass_isa::Roles;

/// An address further than this from the stack pointer is taken to be on another stack.
const LARGEST_STACK: u64 = 64 << 20;
/// AArch64 signs return addresses in the bits above these.
const USER_ADDRESS_BITS: u64 = (1 << 48) - 1;

/// How the frame that was left came to run.
pub enum Caller {
    None,
    Called,
    Interrupted,
}

/// Reads words from a copied stack, noting how much of it is needed.
pub struct StackCopy<'a> {
    snapshot: &'a Snapshot,
    start: u64,
    used: Cell<u64>,
    /// The furthest word that was asked for past a copy that had stopped early.
    missed: Cell<Option<u64>>,
}

impl<'a> StackCopy<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let start = snapshot.registers.stack_pointer().unwrap_or(0);
        Self { snapshot, start, used: Cell::new(0), missed: Cell::new(None) }
    }

    pub fn used(&self) -> u64 {
        self.used.get()
    }

    /// From where the copy stopped early to the last word that was wanted of it.
    pub fn untouched(&self) -> Option<RangeInclusive<u64>> {
        Some(self.start.wrapping_add(self.snapshot.stack.len() as u64)..=self.missed.get()?)
    }

    fn read(&self, address: u64) -> Result<u64, Cut> {
        let offset = address.wrapping_sub(self.start);
        if offset > LARGEST_STACK {
            return Err(Cut::OtherStack);
        }
        match self.snapshot.word_at(address) {
            Some(word) => {
                self.used
                    .set(self.used().max(offset + Roles::of(self.snapshot.registers.arch).word));
                Ok(word)
            }
            None if self.snapshot.stopped_early => {
                self.missed.set(self.missed.get().max(Some(address)));
                Err(Cut::UntouchedPage)
            }
            None => Err(Cut::CopyTooSmall),
        }
    }

    /// The part of the kernel's walk that starts with the return address of the frame `reached`.
    ///
    /// The walk is replayed on the copy up to that frame's record. If it never gets there, some
    /// inner function used the frame pointer for something else, and none of the walk is of use.
    pub fn rest_of_walk<'w>(&self, reached: &Registers, walk: &'w [u64]) -> &'w [u64] {
        let mut record = self.snapshot.registers.frame_pointer();
        // The walk starts with the sampled address itself.
        for index in 1..walk.len() {
            let Some(address) = record else { break };
            if record == reached.frame_pointer() {
                return &walk[index..];
            }
            record = self.read(address).ok();
        }
        &[]
    }
}

pub fn by_rule(rule: &Rule, registers: &mut Registers, stack: &StackCopy) -> Result<Caller, Cut> {
    if rule.return_address == Formula::Undefined {
        return Ok(Caller::None);
    }
    let roles = Roles::of(registers.arch);
    let cfa = evaluate(&rule.cfa, None, registers, stack).or_else(|cut| {
        // A step by frame pointer leaves the AArch64 stack pointer unknown.
        let record = registers.frame_pointer().filter(|_| rule.keeps_frame_pointer(registers.arch));
        let cfa = record.zip(rule.frame_record_offset(registers.arch));
        cfa.map(|(record, offset)| record.wrapping_sub(offset as u64)).ok_or(cut)
    })?;
    // In an epilogue the rule still names slots that have been popped back into their registers.
    let is_popped = |formula: &Formula| match *formula {
        Formula::StoredAtCfaPlus(offset) => {
            (1..=4096).contains(&stack.start.wrapping_sub(cfa.wrapping_add_signed(offset)))
        }
        _ => false,
    };
    let mut caller = registers.clone();
    caller.set(roles.stack_pointer, Some(cfa));
    caller.set(roles.return_address, None);
    caller.instruction = evaluate(&rule.return_address, Some(cfa), registers, stack)?;
    for (register, formula) in rule.saved.iter().filter(|(_, formula)| !is_popped(formula)) {
        caller.set(*register, evaluate(formula, Some(cfa), registers, stack).ok());
    }
    let before = registers.stack_pointer().unwrap_or(0);
    let advanced = cfa > before || (cfa == before && caller.instruction != registers.instruction);
    if !advanced && rule.origin != Origin::SignalFrame {
        return Err(Cut::NoUnwindInfo);
    }
    *registers = caller;
    Ok(if rule.origin == Origin::SignalFrame { Caller::Interrupted } else { returned(registers) })
}

/// By a rule that is not sure to hold. It does if it leads to just after a call, or to a signal's frame.
pub fn by_likely_rule<'a>(
    rule: &Rule,
    registers: &mut Registers,
    stack: &StackCopy,
    code_at: &impl Fn(u64) -> CodeAt<'a>,
) -> Option<Result<Caller, Cut>> {
    let mut caller = registers.clone();
    match by_rule(rule, &mut caller, stack) {
        Ok(Caller::Called) => {
            let code = code_at(caller.instruction);
            (call_before(code).is_some() || is_sigreturn(code) || halts(code))
                .then(|| *registers = caller)
                .map(|()| Ok(Caller::Called))
        }
        Err(cut @ (Cut::CopyTooSmall | Cut::UntouchedPage)) => Some(Err(cut)),
        _ => None,
    }
}

/// The part of the kernel's walk that follows `frames`, if that has come the same way. Go's rules do not say
/// where the frame pointer is, so the two are matched by their return addresses. The walk passes over the
/// caller of each function that has no frame, and over the one that a signal has interrupted.
pub fn walk_after<'w>(frames: &[u64], walk: &'w [u64]) -> &'w [u64] {
    let (mut rest, mut unmatched) = (walk.get(1..).unwrap_or_default(), 0);
    for &frame in frames.iter().skip(1) {
        match rest.split_first() {
            Some((&next, later)) if next.wrapping_sub(frame) <= 1 => (rest, unmatched) = (later, 0),
            _ => unmatched += 1,
        }
    }
    if unmatched <= 1 { rest } else { &[] }
}

pub fn by_frame_pointer(
    registers: &mut Registers,
    stack: &StackCopy,
    innermost: bool,
) -> Result<Caller, Cut> {
    let record = registers.frame_pointer().ok_or(Cut::MissingRegister)?;
    // Go ends its chains with a null pointer. In the first frame that could be any variable.
    if record == 0 && !innermost && stack.snapshot.registers.frame_pointer() != Some(0) {
        return Ok(Caller::None);
    }
    let lowest = registers.stack_pointer().unwrap_or(stack.start);
    let word = Roles::of(registers.arch).word;
    if record.wrapping_sub(lowest) > LARGEST_STACK || !record.is_multiple_of(word) {
        return Err(Cut::NoUnwindInfo);
    }
    let (outer_record, return_address) =
        (stack.read(record)?, stack.read(record.wrapping_add(word))?);
    // Nothing says where this function saved the other registers.
    *registers = Registers::new(registers.arch, return_address, record.wrapping_add(2 * word));
    let roles = Roles::of(registers.arch);
    registers.set(roles.frame_pointer, Some(outer_record).filter(|&outer| outer != record));
    if registers.arch == Arch::Aarch64 {
        registers.set(roles.stack_pointer, None);
    }
    Ok(returned(registers))
}

/// Leaves an innermost function that has no rule and no frame, such as a PLT stub or `clone`.
///
/// It counts as one only if the return address is that of a call to just before where we are.
pub fn without_frame<'a>(
    code: CodeAt,
    registers: &mut Registers,
    stack: &StackCopy,
    code_at: &impl Fn(u64) -> CodeAt<'a>,
) -> Option<Caller> {
    const LONGEST_STUB: u64 = 128;
    let CodeAt::File { key, address, .. } = code else { return None };
    let roles = Roles::of(registers.arch);
    let stack_pointer = registers.stack_pointer()?;
    let (return_address, popped) = match registers.arch {
        Arch::Aarch64 => (registers.get(roles.return_address)? & USER_ADDRESS_BITS, 0),
        _ => (stack.read(stack_pointer).ok()?, roles.word),
    };
    let caller = code_at(return_address);
    let Flow::Call(Some(target)) = call_before(caller)?.flow else { return None };
    let same_file = matches!(caller, CodeAt::File { key: other, .. } if other == key);
    (same_file && address.wrapping_sub(target) < LONGEST_STUB).then(|| {
        registers.instruction = return_address;
        registers.set(roles.stack_pointer, Some(stack_pointer.wrapping_add(popped)));
        Caller::Called
    })
}

/// Whether this return address is one that a C library gives to the first function of a stack.
pub fn halts(return_address: CodeAt) -> bool {
    let CodeAt::File { binary, address, .. } = return_address else { return false };
    bitness(binary.arch())
        .is_some_and(|bitness| coreglass_isa::halts(bitness, binary.code(address..u64::MAX)))
}

/// The first return address near the top of a frame that has no rule. It may be a stale one of a callee.
pub fn nearest_return_address<'a>(
    registers: &Registers,
    stack: &StackCopy,
    code_at: &impl Fn(u64) -> CodeAt<'a>,
) -> Option<u64> {
    const WORDS: u64 = 64;
    let (top, word) = (registers.stack_pointer()?, Roles::of(registers.arch).word);
    let mut words = (0..WORDS).map_while(|index| stack.read(top.wrapping_add(index * word)).ok());
    words.find(|&word| match code_at(word) {
        CodeAt::Opaque => true,
        code => call_before(code).is_some() || is_sigreturn(code),
    })
}

pub fn call_before(return_address: CodeAt) -> Option<Instruction> {
    const LONGEST_CALL: u64 = 8;
    let CodeAt::File { binary, address, .. } = return_address else { return None };
    let before = binary.code(address.saturating_sub(LONGEST_CALL)..address);
    coreglass_isa::call_before(binary.arch(), before, address)
}

fn returned(registers: &mut Registers) -> Caller {
    if registers.arch == Arch::Aarch64 {
        registers.instruction &= USER_ADDRESS_BITS;
    }
    if registers.instruction == 0 { Caller::None } else { Caller::Called }
}

/// Supplies x86's frame pointer where a rule needs it and it was not captured, as for a
/// sleeping thread. It follows from the function's prologue, and must lead to a return address.
pub fn recover_frame_pointer<'a>(
    rule: &Rule,
    code: CodeAt,
    registers: &mut Registers,
    stack: &StackCopy,
    code_at: &impl Fn(u64) -> CodeAt<'a>,
) {
    let arch = registers.arch;
    if registers.frame_pointer().is_some()
        || rule.origin != Origin::Dwarf
        || !rule.keeps_frame_pointer(arch)
    {
        return;
    }
    let (CodeAt::File { binary, address, .. }, Some(bitness)) = (code, bitness(arch)) else {
        return;
    };
    let offset =
        coreglass_isa::frame_pointer_offset(bitness, binary.code(rule.function_start..address));
    let record = offset.zip(registers.stack_pointer()).map(|(offset, sp)| sp.wrapping_add(offset));
    let follows_call =
        |record: &u64| match stack.read(record.wrapping_add(Roles::of(arch).word)).map(code_at) {
            Ok(code @ CodeAt::File { .. }) => call_before(code).is_some(),
            Ok(CodeAt::Nothing) => false,
            // If it lies past the copy, the step fails for that reason.
            Ok(CodeAt::Opaque) | Err(_) => true,
        };
    registers.set(Roles::of(arch).frame_pointer, record.filter(follows_call));
}

fn evaluate(
    formula: &Formula,
    cfa: Option<u64>,
    registers: &Registers,
    stack: &StackCopy,
) -> Result<u64, Cut> {
    let plus = |base: Option<u64>, offset| {
        base.map(|base| base.wrapping_add_signed(offset)).ok_or(Cut::MissingRegister)
    };
    match formula {
        Formula::Undefined => Err(Cut::MissingRegister),
        Formula::RegisterPlus(register, offset) => plus(registers.get(*register), *offset),
        Formula::CfaPlus(offset) => plus(cfa, *offset),
        Formula::StoredAtCfaPlus(offset) => stack.read(plus(cfa, *offset)?),
        Formula::StoredAtRegisterPlus(register, offset) => {
            stack.read(plus(registers.get(*register), *offset)?)
        }
        Formula::Expression(program) => run(program, cfa, registers, stack),
        Formula::StoredAtExpression(program) => stack.read(run(program, cfa, registers, stack)?),
    }
}

fn run(
    program: &[u8],
    cfa: Option<u64>,
    registers: &Registers,
    stack: &StackCopy,
) -> Result<u64, Cut> {
    let word = Roles::of(registers.arch).word as u8;
    let encoding =
        gimli::Encoding { address_size: word, format: gimli::Format::Dwarf32, version: 4 };
    let mut machine = gimli::Evaluation::new(EndianSlice::new(program, LittleEndian), encoding);
    machine.set_max_iterations(256);
    if let Some(cfa) = cfa {
        machine.set_initial_value(cfa);
    }
    let mut state = machine.evaluate();
    loop {
        state = match state {
            Ok(EvaluationResult::Complete) => break,
            Ok(EvaluationResult::RequiresMemory { address, size, .. }) if size == word => {
                machine.resume_with_memory(Value::Generic(stack.read(address)?))
            }
            Ok(EvaluationResult::RequiresRegister { register, .. }) => {
                let value = registers.get(register.0).ok_or(Cut::MissingRegister)?;
                machine.resume_with_register(Value::Generic(value))
            }
            _ => return Err(Cut::NoUnwindInfo),
        };
    }
    match machine.as_result() {
        [gimli::Piece { location: gimli::Location::Address { address }, .. }] => Ok(*address),
        _ => Err(Cut::NoUnwindInfo),
    }
}
