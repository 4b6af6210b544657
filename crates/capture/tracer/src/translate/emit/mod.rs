//! Writes the code of a fragment.

mod exits;
mod records;
mod sweeping;
mod system_calls;

use iced_x86::{Code, Instruction};

use super::assembler::{Assembler, Hole};
use super::gate::Gate;
use super::landing::{self, Landing};
use super::operands::{self, Relocated, Uses};
use super::plan::{Plan, Planned, Question, Tier};
use super::point::PackedPoint;
use super::template::{Field, Relocation, Site};
use super::{Mode, Passed, Point, Script, StepKind, guard, is_call, is_return};
use crate::arena::{Arena, JumpTable, slot};
use crate::registers::{R11, RAX, RBX, RCX, RDX, Register};
use crate::tokens::Meanings;

/// A warm fragment keeps so many of the targets of its last branch.
pub const TARGETS: usize = 256;

/// The circumstances of a fragment.
pub struct Setting<'a> {
    pub arena: &'a Arena,
    pub gate: Gate,
    pub table: JumpTable,
    pub mode: Mode,
    /// The arena's offset at which it goes.
    pub base: usize,
    /// Its number, and what it is to log, in [`Mode::Memory`].
    pub script: Option<(u32, &'a Script)>,
    /// The number of its first counter.
    pub first_counter: usize,
    /// A thread in an earlier epoch must come to the gate first.
    pub least_epoch: u32,
    /// For a cold or warm fragment, the arena's offset of its heat: 32-bit words, the first of which counts its runs down to
    /// a visit to the gate. If it is cold, one for each branch counts the times that it turns off. If it is warm, the
    /// third starts a ring of [`TARGETS`] addresses.
    pub heat: Option<usize>,
    /// Computed branches arrive at it.
    pub with_landing: bool,
    /// See [`landing::write`].
    pub with_loop: bool,
    /// A single step is made just after we have checked the code. It always ends at the gate, and
    /// unless it is a system call it makes no unaligned access.
    pub tier: Tier,
}

/// A fragment's code, and the arena's offsets of the places in it that matter.
#[derive(Default)]
pub struct Emitted {
    pub site: Site,
    pub bytes: Vec<u8>,
    pub points: Vec<PackedPoint>,
    pub relocations: Vec<Relocation>,
    pub entry: usize,
    pub landing: Option<Landing>,
    /// Each direct way out: its link, and the original address that it leads to.
    pub links: Vec<(usize, u64)>,
    /// What each of its counters or stored tokens counts.
    pub counters: Vec<Counted>,
    /// Only buffers, for the next fragment.
    pub scratch: Scratch,
    /// For a system call: just after the test of its number, and just after the call itself. R11 is saved
    /// at the first, as it is at the entry.
    pub around_call: [usize; 2],
}

/// What a counter counts.
#[derive(Clone, Copy, Debug)]
pub enum Counted {
    /// The times that a thread went this far.
    Path(Passed),
    /// The rounds of this step.
    Rounds(u8),
}

/// What is needed while a fragment is written.
#[derive(Default)]
pub struct Scratch {
    side_exits: Vec<SideExit>,
    /// Return addresses, which are pushed from memory so that a return can load them at once.
    literals: Vec<(Hole, u64)>,
}

/// A branch off the path.
struct SideExit {
    hole: Hole,
    /// How things stand once it is taken.
    state: Point,
    /// See [`Emitter::has_room`].
    has_room: bool,
    cause: Turn,
}

/// Why a thread leaves the path.
enum Turn {
    /// A conditional branch has gone the other way.
    Branch,
    /// The next step is a computed branch, and goes elsewhere.
    Target,
    FullLog,
}

struct Emitter<'a> {
    setting: &'a Setting<'a>,
    plan: &'a Plan,
    meanings: &'a mut Meanings,
    code: Assembler,
    out: Emitted,
    /// The log has been found not to be full since the fragment was entered.
    has_room: bool,
    /// The saved registers to which the present instruction gives new values.
    replaced: u16,
}

/// `None` if an operand cannot be moved. It takes over the buffers of code that is `done` with.
pub fn emit(
    plan: &Plan,
    setting: &Setting,
    meanings: &mut Meanings,
    done: &mut Emitted,
) -> Option<Emitted> {
    let start = plan.steps[0].address;
    let code = Assembler::new(setting.base, Point::at(start), done);
    let &Setting { table, base, first_counter, .. } = setting;
    let (arena, heat) = (setting.arena.address(0), setting.heat.unwrap_or(0));
    let site = Site { start, arena, table, base, heat, first_counter };
    let mut out = Emitted { site, landing: None, around_call: [0; 2], ..std::mem::take(done) };
    out.links.clear();
    out.counters.clear();
    let has_room = setting.mode == Mode::Counts;
    let mut emitter = Emitter { setting, plan, meanings, code, out, has_room, replaced: 0 };
    let lands_lazily = emitter.begin();
    let (body, first_state) = (emitter.out.entry, emitter.code.state);
    let failures = match setting.tier == Tier::Single {
        true => Vec::new(),
        false => guard::test(&mut emitter.code, plan, setting.least_epoch),
    };
    emitter.path()?;
    emitter.side_exits();
    let Emitter { mut code, mut out, .. } = emitter;
    guard::fail(&mut code, failures, start, setting.gate.enter);
    if lands_lazily {
        (out.entry, code.state) = (code.here(), Point::at(start));
        [RAX, RCX].into_iter().for_each(|register| code.save(register));
        debug_assert_eq!(code.state, first_state);
        code.jump(body);
    }
    for (hole, value) in out.scratch.literals.drain(..) {
        code.bytes.resize(code.here().next_multiple_of(8) - setting.base, 0xcc);
        code.land(hole);
        code.bytes.extend(value.to_le_bytes());
        code.note(Field::Original, true);
    }
    Some(code.finish(out))
}

impl Emitter<'_> {
    /// Writes the landing, and the count of a cold fragment's runs. Gives whether RAX and RCX stay saved after
    /// the landing, which saves an interpreter most of their stores and loads.
    fn begin(&mut self) -> bool {
        let (Setting { heat, with_landing, gate, .. }, plan) = (self.setting, self.plan);
        let (start, to_gate) = (plan.steps[0].address, self.code.here());
        if heat.is_some() {
            self.code.state.saved |= RCX.bit();
            self.code.visit_gate(start, gate.enter_without_rcx);
            self.code.state = Point::at(start);
        }
        let lands_lazily = *with_landing
            && heat.is_none()
            && self.setting.script.is_none()
            && !guard::is_needed(plan, self.setting.least_epoch)
            && plan.steps[0].kind != StepKind::SystemCall
            && (plan.next != start || plan.ends_computed());
        if *with_landing {
            self.out.landing = Some(landing::write(&mut self.code, start, self.setting.with_loop));
        }
        if !lands_lazily {
            [RCX, RAX].into_iter().for_each(|register| self.code.restore(register));
        }
        self.out.entry = self.code.here();
        heat.iter().for_each(|&heat| self.cool_down(heat, to_gate));
        lands_lazily
    }

    /// Threads share the words of heat, and may lose one another's changes. That does no harm.
    fn cool_down(&mut self, heat: usize, to_gate: usize) {
        self.code.save(RCX);
        self.code.with_heat(&[0x8b, 0x0d], heat); // mov ecx, [heat]
        // lea ecx, [rcx-1]; mov [heat], ecx
        self.code.with_heat(&[0x8d, 0x49, 0xff, 0x89, 0x0d], heat);
        let hot = self.code.if_rcx_is_zero();
        self.code.fill(hot, to_gate);
        if self.may_test_room_early() {
            let full = self.test_room_by_rcx();
            self.code.fill(full, to_gate);
            self.has_room = true;
        }
        self.code.restore(RCX);
    }

    fn path(&mut self) -> Option<()> {
        let plan = self.plan;
        for (index, (step, planned)) in plan.steps.iter().zip(&plan.instructions).enumerate() {
            let instruction = &planned.instruction;
            let next = plan.steps.get(index + 1).map_or(plan.next, |step| step.address);
            let passed = Passed { steps: index as u8 + 1, turned: false };
            let stamped = self.setting.mode == Mode::TimedFlow
                && (is_call(instruction) || is_return(instruction));
            if stamped {
                self.stamp(0);
            }
            let line = self.setting.script.map(|(_, script)| &script.lines[index]);
            if let Some(line) = line {
                self.log(&line.before, usize::from(line.words) - line.after.len());
                line.vectors.into_iter().for_each(|word| self.log_vectors(instruction, word));
                self.log_for_stores(line, instruction, false);
            }
            if step.kind == StepKind::SystemCall {
                self.system_call(next, passed);
                return Some(());
            }
            self.hand_back(instruction);
            match step.kind {
                StepKind::Plain
                    if plan.question.is_some_and(|asked| asked != Question::StackLoad) =>
                {
                    self.take_answer()
                }
                StepKind::Plain => self.copy(planned, next, passed)?,
                StepKind::Repeat { is_narrow, until } => {
                    self.repeat(planned, (is_narrow, until), next, passed)
                }
                StepKind::Branch { taken } => self.branch(planned, taken, next, passed),
                StepKind::Computed if index + 1 < plan.steps.len() => self.expect(planned, next),
                StepKind::Computed => {
                    self.computed(planned, passed, stamped);
                    return Some(());
                }
                _ if instruction.is_call_near() => self.push(step.end()),
                _ => {}
            }
            self.reach(next, passed);
            if let Some(line) = line {
                self.log(&line.after, line.words.into());
                line.comparison.into_iter().for_each(|comparison| self.log_comparison(comparison));
                self.log_for_stores(line, instruction, true);
            }
            if index + 1 == plan.steps.len() {
                self.exit(stamped);
            }
        }
        Some(())
    }

    /// Gives back the saved registers that an instruction needs.
    #[inline(always)]
    fn hand_back(&mut self, instruction: &Instruction) {
        if !self.has_room && operands::replaces_flags(instruction) {
            self.test_room_by_flags();
        }
        let saved = self.code.state.saved;
        if saved & !R11.bit() != 0 || (saved != 0 && operands::names_r11(instruction)) {
            let Uses { needed, replaced } = operands::uses(instruction);
            let is_needed = |register: &Register| needed & register.bit() != 0;
            [RAX, RCX, R11]
                .into_iter()
                .filter(is_needed)
                .for_each(|needed| self.code.restore(needed));
            self.replaced = replaced;
        }
    }

    /// The present instruction has run, and the one at `address` is next.
    #[inline(always)]
    fn reach(&mut self, address: u64, passed: Passed) {
        let saved = self.code.state.saved & !std::mem::take(&mut self.replaced);
        self.code.state = Point { address, passed, saved, ..Point::default() };
    }

    #[inline(always)]
    fn copy(&mut self, planned: &Planned, next: u64, passed: Passed) -> Option<()> {
        if planned.displacement_at == 0 {
            self.code.put_original(&planned.padded, planned.instruction.len(), true);
            return Some(());
        }
        self.relocate(planned, next, passed)
    }

    fn relocate(&mut self, planned: &Planned, next: u64, passed: Passed) -> Option<()> {
        let (instruction, here) =
            (&planned.instruction, self.setting.arena.address(self.code.here()));
        let address = instruction.ip_rel_memory_address();
        if instruction.code() == Code::Lea_r64_m {
            self.code.set_address(
                operands::number(instruction.op0_register())?,
                address,
                Field::Original,
            );
            return Some(());
        }
        let Relocated { bytes, length, base } = operands::relocate(planned, here)?;
        let Some(base) = base else {
            // An absolute address takes a byte more than a distance, just before it.
            let is_near = length == instruction.len();
            let end = self.code.bytes.len() + usize::from(planned.displacement_at) + 4;
            let field = if is_near { Field::ToOriginal } else { Field::Original };
            self.code.put_original(&bytes, length, is_near);
            self.code.note_at(end + usize::from(!is_near), field, false);
            return Some(());
        };
        if base == R11 {
            self.code.save(R11);
            self.code.set_address(R11, address, Field::Original);
            self.code.put(&[&bytes[..length]]);
            self.reach(next, passed);
            self.reload_position();
            return Some(());
        }
        self.code.store(slot::BORROWED, base);
        self.code.state.borrowed = base.0 + 1;
        self.code.set_address(base, address, Field::Original);
        self.code.put(&[&bytes[..length]]);
        self.reach(next, passed);
        self.code.state.borrowed = base.0 + 1;
        self.code.load(base, slot::BORROWED);
        Some(())
    }

    /// Until all of it is loaded, a thread that is stopped gets back the registers that put the question.
    fn take_answer(&mut self) {
        let registers: &[Register] = match self.plan.question {
            Some(Question::Cpuid) => &[RAX, RCX, RDX, RBX],
            Some(Question::Xgetbv) => &[RAX, RDX],
            _ => &[RDX],
        };
        for &register in registers {
            self.code.save(register);
            self.code.load(register, slot::ANSWER + 8 * u32::from(register.0));
            self.replaced |= register.bit();
        }
        self.code.store_constant(slot::ANSWERED, 0);
    }

    fn push(&mut self, address: u64) {
        match i32::try_from(address) {
            Ok(short) => {
                self.code.put(&[&[0x68], &short.to_le_bytes()]);
                self.code.note(Field::Original, false);
            }
            Err(_) => {
                self.out.scratch.literals.push((self.code.forward(&[0xff, 0x35], 4), address))
            }
        }
    }

    fn branch(&mut self, planned: &Planned, taken: bool, next: u64, passed: Passed) {
        let instruction = &planned.instruction;
        let address = if taken { instruction.next_ip() } else { instruction.near_branch_target() };
        let saved = self.code.state.saved;
        let state =
            Point { passed: Passed { turned: true, ..passed }, saved, ..Point::at(address) };
        let hole = if instruction.is_jcc_short_or_near() {
            self.code.put_branch((instruction.condition_code() as u8 - 1) ^ u8::from(taken))
        } else {
            // `loop` and `jrcxz` have neither a long form nor an opposite.
            let bytes = planned.bytes();
            let went = self.code.forward(&bytes[..bytes.len() - 1], 1);
            if taken {
                self.code.state = state;
                let hole = self.code.forward(&[0xe9], 4);
                self.code.land(went);
                hole
            } else {
                self.reach(next, passed);
                let stayed = self.code.forward(&[0xeb], 1);
                self.code.land(went);
                self.code.state = state;
                let hole = self.code.forward(&[0xe9], 4);
                self.code.land(stayed);
                hole
            }
        };
        self.out.scratch.side_exits.push(SideExit {
            hole,
            state,
            has_room: self.has_room,
            cause: Turn::Branch,
        });
    }
}
