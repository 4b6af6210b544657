//! Chooses the path that a fragment follows.

use std::ops::ControlFlow;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use super::sequences::{self, Arming};
use super::{Mode, Step, StepKind, Until, is_call, is_return, repeats};
use crate::Reason;
use crate::calls::RT_SIGRETURN;

const LONGEST_INSTRUCTION: usize = 15;
/// So many bytes are fetched at a time.
const WINDOW: usize = 96;
const MAX_STEPS: usize = 160;
/// Each has a way out of its own, which is most of a fragment's size.
const MAX_BRANCHES: usize = 18;
const MAX_COMPUTED: usize = 10;
const MAX_COLD_BRANCHES: usize = 4;

/// How much effort a fragment gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// It is one instruction.
    Single,
    /// It is short, and counts how often it runs and which ways its branches go.
    Cold,
    /// It follows the ways that those counts show to be usual, up to a computed branch. It notes where that goes.
    Warm,
    /// It goes on through such branches too.
    Hot,
}

/// An instruction that may get its result from us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Cpuid,
    Xgetbv,
    /// The last instruction of a client request of Valgrind's.
    Request,
    /// It may leave functions with no return. It runs as it is, and we only take note.
    StackLoad,
}

/// The original code.
pub trait Source {
    /// Fills `bytes` from `address` as far as they may be executed. Gives how many they are, and
    /// whether they can change without our knowing.
    fn fetch(&mut self, address: u64, bytes: &mut [u8]) -> (usize, bool);
    /// Reads any of the process's memory, and gives how much it could.
    fn peek(&self, address: u64, bytes: &mut [u8]) -> usize;
    /// What stands before the abort handler of a restartable sequence, if not the usual.
    fn signature(&self) -> u32;
    /// Whether a thread must come to the gate before it runs the instruction at `address`.
    fn is_barrier(&self, address: u64) -> bool;
    /// Whether a function starts at `address`. `None` unless each fragment is to lie within one call.
    fn begins_function(&self, address: u64) -> Option<bool>;
    /// Whether we are to answer this at `address`.
    fn answers(&self, question: Question, address: u64) -> bool;
    /// What the file whose code is at `code` has for the word at `address`, as far as it has any.
    fn in_file(&self, code: u64, address: u64) -> &[u8];
    /// Whether the branch at `address`, which follows `path`, has mostly been taken, if it has run.
    fn is_mostly_taken(&self, path: &[Step], address: u64) -> Option<bool>;
    /// Where the computed branch that ends `path` has mostly gone, if there is one such place.
    fn usual_target(&self, path: &[Step]) -> Option<u64>;
}

/// Why there can be no fragment at an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Untranslatable {
    /// The instruction has to run where it is, or to fault there.
    InPlace,
    /// The process cannot be traced past it.
    Fatal(Reason),
}

/// An original instruction.
#[derive(Default)]
pub struct Planned {
    pub instruction: Instruction,
    /// Its bytes, and any that follow.
    pub padded: [u8; 16],
    /// Where the displacement of a RIP-relative operand is in those.
    pub displacement_at: u8,
}

impl Planned {
    pub fn bytes(&self) -> &[u8] {
        &self.padded[..self.instruction.len()]
    }
}

/// A path of at least one step.
#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub instructions: Vec<Planned>,
    /// Where it leads, unless it ends in a computed branch.
    pub next: u64,
    /// The code may change at any time. The steps then follow one another in memory.
    pub changeable: bool,
    /// It is right only for the process's data as that is now, so it must not be made early or copied.
    pub depends_on_data: bool,
    /// It is the system call with which a library returns from a signal's handler.
    pub ends_handler: bool,
    /// See [`Source::begins_function`].
    pub begins_function: Option<bool>,
    /// It is that one instruction.
    pub question: Option<Question>,
    branches: usize,
    /// It ends after so many conditional branches, unless that is 0.
    most_branches: usize,
    /// The return addresses of the path's calls that it has not come back from.
    calls: Vec<u64>,
}

/// It ends after so many conditional `branches`, unless that is 0. It takes over the buffers of a plan that is `done` with.
pub fn plan(
    source: &mut impl Source,
    start: u64,
    (mode, tier): (Mode, Tier),
    branches: u8,
    done: Plan,
) -> Result<Plan, Untranslatable> {
    let begins_function = source.begins_function(start);
    let mut plan =
        Plan { next: start, changeable: false, depends_on_data: false, begins_function, ..done };
    plan.steps.clear();
    plan.instructions.clear();
    plan.calls.clear();
    (plan.branches, plan.most_branches) = (0, branches.into());
    let mut code = [0; WINDOW + 16];
    loop {
        // Only the first instruction may reach into another page, which may be of another kind.
        let in_page = 4096 - plan.next as usize % 4096;
        let (length, changeable) =
            source.fetch(plan.next, &mut code[..in_page.clamp(LONGEST_INSTRUCTION, WINDOW)]);
        // Where the vendors differ, AMD's reading is the one that is not copied.
        let mut decoder = Decoder::with_ip(64, &code[..length], plan.next, DecoderOptions::AMD);
        loop {
            let index = plan.instructions.len();
            plan.instructions.push(Planned::default());
            let planned = &mut plan.instructions[index];
            planned.padded.copy_from_slice(&code[decoder.position()..][..16]);
            decoder.decode_out(&mut planned.instruction);
            if planned.instruction.is_ip_rel_memory_operand() {
                let offsets = decoder.get_constant_offsets(&planned.instruction);
                planned.displacement_at = offsets.displacement_offset() as u8;
            }
            if plan.take_last(source, changeable, (mode, tier))?.is_break() {
                plan.instructions.truncate(plan.steps.len());
                return Ok(plan);
            } else if plan.next != decoder.ip() || decoder.position() + LONGEST_INSTRUCTION > length
            {
                break;
            }
        }
    }
}

impl Plan {
    /// Makes a step of the last instruction, unless the path must end before it. Says whether the path goes on.
    #[inline(always)]
    fn take_last(
        &mut self,
        source: &mut impl Source,
        changeable: bool,
        (mode, tier): (Mode, Tier),
    ) -> Result<ControlFlow<()>, Untranslatable> {
        let first = self.steps.is_empty();
        let Planned { instruction, padded, .. } = &self.instructions[self.steps.len()];
        let is_planted = instruction.code() == Code::Int3
            && source.in_file(self.next, self.next).first().is_some_and(|&byte| byte != padded[0]);
        let arming = sequences::arming(source, instruction);
        self.depends_on_data |= arming == Arming::NotYet;
        let kind = if is_planted {
            Err(Untranslatable::Fatal(Reason::Probed))
        } else if arming == Arming::Yes {
            Err(Untranslatable::Fatal(Reason::UnlistedSequence))
        } else {
            self.kind_of(instruction, changeable)
        };
        let question =
            question_of(source, instruction).filter(|&asked| source.answers(asked, self.next));
        let mut kind = match kind {
            Err(why) if first => return Err(why),
            Ok(kind) if first => kind,
            _ if question.is_some() => return Ok(ControlFlow::Break(())),
            Ok(kind) if kind != StepKind::SystemCall && changeable == self.changeable => kind,
            _ => return Ok(ControlFlow::Break(())),
        };
        if let (StepKind::Branch { taken }, Tier::Warm | Tier::Hot) = (&mut kind, tier) {
            *taken = source.is_mostly_taken(&self.steps, self.next).unwrap_or(*taken);
        }
        (self.changeable, self.question) = (changeable, question);
        self.ends_handler = kind == StepKind::SystemCall
            && tier != Tier::Single
            && follows_sigreturn_number(source, self.next);
        self.steps.push(Step { address: self.next, length: instruction.len() as u8, kind });
        let leaves_line = !matches!(
            kind,
            StepKind::Plain | StepKind::Repeat { .. } | StepKind::Branch { taken: false }
        );
        self.next = match leaves_line && kind != StepKind::SystemCall {
            true => instruction.near_branch_target(),
            false => instruction.next_ip(),
        };
        self.branches += usize::from(matches!(kind, StepKind::Branch { .. }));
        let may_follow =
            matches!(tier, Tier::Warm | Tier::Hot) && mode.follows_computed() && !changeable;
        if may_follow && is_call(instruction) {
            self.calls.push(instruction.next_ip());
        }
        let ends = match kind {
            _ if question.is_some() => true,
            StepKind::Computed if may_follow && instruction.code() != Code::Retnq_imm16 => {
                let caller = is_return(instruction).then(|| self.calls.pop()).flatten();
                let usual =
                    || (tier == Tier::Hot).then(|| source.usual_target(&self.steps)).flatten();
                let target = caller.or_else(usual);
                self.next = target.unwrap_or(0);
                let count =
                    self.steps.iter().filter(|step| step.kind == StepKind::Computed).count();
                target.is_none() || count == MAX_COMPUTED || !self.has_room_for_another_round()
            }
            StepKind::Computed | StepKind::SystemCall | StepKind::Spin { .. } => true,
            _ if leaves_line
                && source
                    .begins_function(self.next)
                    .is_some_and(|begins| begins || is_call(instruction)) =>
            {
                true
            }
            // A program that changes its code must jump or serialise before it runs it.
            _ if changeable && (leaves_line || serialises(instruction)) => true,
            StepKind::Jump
                if instruction.is_call_near()
                    && (mode == Mode::TimedFlow || tier == Tier::Cold) =>
            {
                true
            }
            StepKind::Branch { taken } if tier == Tier::Cold => {
                taken || [MAX_COLD_BRANCHES, self.most_branches].contains(&self.branches)
            }
            // Jumps are followed only so that a loop of nothing else is seen whole.
            StepKind::Jump if tier == Tier::Cold => self.branches > 0,
            // A record has room for the vectors of just one.
            _ if matches!(mode, Mode::Memory(_) | Mode::Stores) && instruction.is_vsib() => true,
            StepKind::Plain | StepKind::Repeat { .. } => {
                instruction.flow_control() != FlowControl::Next
            }
            _ => !self.has_room_for_another_round(),
        };
        let full = self.steps.len() == MAX_STEPS || self.branches == MAX_BRANCHES;
        Ok(match ends || full || tier == Tier::Single || source.is_barrier(self.next) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        })
    }

    pub fn ends_computed(&self) -> bool {
        self.steps.last().is_some_and(|last| last.kind == StepKind::Computed)
    }

    /// The steps since the path was last at `address`.
    fn round_from(&self, address: u64) -> Option<&[Step]> {
        Some(&self.steps[self.steps.iter().rposition(|step| step.address == address)?..])
    }

    /// A loop is unrolled by whole rounds, and only from its head, so that it leads back to itself.
    fn has_room_for_another_round(&self) -> bool {
        self.round_from(self.next).is_none_or(|round| {
            self.next == self.steps[0].address
                && self.steps.len() + round.len() <= MAX_STEPS
                && self.branches + round.iter().filter(|step| step.has_packet()).count()
                    <= MAX_BRANCHES
        })
    }

    #[inline(always)]
    fn kind_of(
        &self,
        instruction: &Instruction,
        changeable: bool,
    ) -> Result<StepKind, Untranslatable> {
        if uses_gs(instruction) {
            return Err(Untranslatable::Fatal(Reason::UsesGs));
        }
        let is_plain = instruction.flow_control() == FlowControl::Next && !repeats(instruction);
        if is_plain {
            return Ok(StepKind::Plain);
        }
        let (address, target) = (instruction.ip(), instruction.near_branch_target());
        let round = || if target == address { Some(&[][..]) } else { self.round_from(target) };
        Ok(match instruction.code() {
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Call_rel32_64 => {
                match i32::try_from(target.wrapping_sub(address) as i64) {
                    Ok(distance)
                        if round().is_some_and(|steps| !steps.iter().any(Step::has_packet)) =>
                    {
                        StepKind::Spin { distance: distance.to_le_bytes() }
                    }
                    // Such code is not followed through jumps, so any that goes back may close a loop.
                    Ok(distance @ ..0)
                        if changeable
                            && !instruction.is_call_near()
                            && !self.steps.iter().any(Step::has_packet) =>
                    {
                        StepKind::Spin { distance: distance.to_le_bytes() }
                    }
                    _ => StepKind::Jump,
                }
            }
            Code::Jmp_rm64 | Code::Call_rm64 | Code::Retnq | Code::Retnq_imm16 => {
                StepKind::Computed
            }
            Code::Syscall if instruction.len() == 2 => StepKind::SystemCall,
            Code::Int_imm8 if instruction.immediate8() != 0x80 => {
                return Err(Untranslatable::InPlace);
            }
            Code::Syscall | Code::Sysenter | Code::Int_imm8 => {
                return Err(Untranslatable::Fatal(Reason::OddSystemCall));
            }
            Code::INVALID => return Err(Untranslatable::InPlace),
            _ if repeats(instruction) => StepKind::Repeat {
                is_narrow: instruction
                    .op_kinds()
                    .any(|kind| matches!(kind, OpKind::MemorySegESI | OpKind::MemoryESEDI)),
                until: Until::of(instruction),
            },
            _ => match instruction.flow_control() {
                FlowControl::Exception | FlowControl::Interrupt => StepKind::Plain,
                FlowControl::ConditionalBranch
                    if instruction.op0_kind() == OpKind::NearBranch64 =>
                {
                    StepKind::Branch { taken: round().is_some() }
                }
                _ => return Err(Untranslatable::InPlace),
            },
        })
    }
}

/// Unwinders know the end of a handler by these very bytes, so every library has them.
fn follows_sigreturn_number(source: &mut impl Source, address: u64) -> bool {
    let mut before = [0; 5];
    source.fetch(address.wrapping_sub(5), &mut before);
    matches!(before, [0xb8 | 0xc0, number, 0, 0, 0] if i64::from(number) == RT_SIGRETURN)
}

#[inline(always)]
fn question_of(source: &mut impl Source, instruction: &Instruction) -> Option<Question> {
    use iced_x86::Register::{R12, R13, R14, R15, RBP, RBX, RSP};
    /// `rol rdi` by 3, 13, 61 and 51, which together change nothing.
    const MARKER: &[u8; 16] = b"\x48\xc1\xc7\x03\x48\xc1\xc7\x0d\x48\xc1\xc7\x3d\x48\xc1\xc7\x33";
    match instruction.code() {
        Code::Cpuid => Some(Question::Cpuid),
        Code::Xgetbv => Some(Question::Xgetbv),
        Code::Xchg_rm64_r64
            if [instruction.op0_register(), instruction.op1_register()] == [RBX; 2] =>
        {
            let mut before = [0; 16];
            source.fetch(instruction.ip().wrapping_sub(16), &mut before);
            (before == *MARKER).then_some(Question::Request)
        }
        // A function that only gives back its own frame has kept the pointer in that, or in a register that calls save.
        Code::Mov_r64_rm64 | Code::Mov_rm64_r64 if instruction.op0_register() == RSP => {
            let is_own = [RBX, RBP, R12, R13, R14, R15].contains(&instruction.op1_register())
                || [RBP, RSP].contains(&instruction.memory_base());
            (!is_own).then_some(Question::StackLoad)
        }
        _ => None,
    }
}

fn serialises(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Cpuid | Mnemonic::Serialize)
}

fn uses_gs(instruction: &Instruction) -> bool {
    use iced_x86::Register::GS;
    instruction.segment_prefix() == GS
        || instruction.op0_register() == GS && instruction.mnemonic() != Mnemonic::Push
        || matches!(instruction.mnemonic(), Mnemonic::Rdgsbase | Mnemonic::Wrgsbase | Mnemonic::Lgs)
}

/// The decoder builds its tables when it is first used, which takes a millisecond.
pub fn build_tables() {
    std::hint::black_box(Decoder::new(64, &[], DecoderOptions::AMD));
}
