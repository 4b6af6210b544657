//! Writes the code of a fragment.

mod sweeping;

use coreglass_pt::packet::{Address, Packet, TSC, WHOLE_TIP};
use iced_x86::Code;

use super::assembler::{Assembler, Hole, PlacedPoint};
use super::gate::Gate;
use super::guard;
use super::landing::{self, Landing};
use super::operands::{self, Relocated};
use super::plan::{Plan, Planned};
use super::point::Held;
use super::{Mode, Passed, Path, Point, Script, StepKind, is_call, is_return};
use crate::arena::{Arena, JUMP_TABLE, WATCHED_CALLS, slot};
use crate::registers::SYSCALL;
use crate::registers::{RAX, RCX, RDX, Register};

const STAMP_SIZE: usize = 8;
const TIP_SIZE: usize = 7;

/// The circumstances of a fragment.
pub struct Setting<'a> {
    pub arena: &'a Arena,
    pub gate: Gate,
    pub mode: Mode,
    /// The arena's offset at which it goes.
    pub base: usize,
    /// Its number, and what it is to log, in [`Mode::Memory`].
    pub script: Option<(u32, &'a Script)>,
    /// The number of its first counter.
    pub first_counter: usize,
    /// A thread in an earlier epoch must come to the gate first.
    pub least_epoch: u32,
    /// For a cold fragment, the arena's offset of its heat: 32-bit words, the first of which counts
    /// its runs down to a visit to the gate. One for each branch counts the times that it turns off.
    pub heat: Option<usize>,
    /// Computed branches arrive at it.
    pub with_landing: bool,
    /// See [`landing::write`].
    pub with_loop: bool,
    /// It is for one step, just after we have checked the code. It always ends at the gate, and
    /// unless it is a system call it makes no unaligned access.
    pub single: bool,
}

/// A fragment's code, and the arena's offsets of the places in it that matter.
#[derive(Default)]
pub struct Emitted {
    pub bytes: Vec<u8>,
    pub points: Vec<PlacedPoint>,
    pub entry: usize,
    pub landing: Option<Landing>,
    /// Each direct way out: its link, and the original address that it leads to.
    pub links: Vec<(usize, u64)>,
    /// What each of its counters counts.
    pub counters: Vec<Counted>,
    /// For a system call: just after the test of its number, and just after the call itself.
    pub around_call: (usize, usize),
}

/// What a counter counts.
#[derive(Clone, Copy)]
pub enum Counted {
    /// The times that a thread went this far.
    Path(Passed),
    /// The rounds of this step.
    Rounds(u8),
}

struct Emitter<'a> {
    setting: &'a Setting<'a>,
    plan: &'a Plan,
    code: Assembler,
    out: Emitted,
    /// Those of the way out that is being written.
    packets: Vec<u8>,
    /// Branches off the path, each with how things stand once it is taken.
    side_exits: Vec<(Hole, Point)>,
    /// Return addresses, which are pushed from memory so that a return can load them at once.
    literals: Vec<(Hole, u64)>,
}

/// `None` if an operand cannot be moved. It takes over the buffers of code that is `done` with.
pub fn emit(plan: &Plan, setting: &Setting, done: &mut Emitted) -> Option<Emitted> {
    let start = plan.steps[0].address;
    let mut emitter = Emitter {
        setting,
        plan,
        code: Assembler::new(setting.base, Point::at(start), done),
        out: Emitted { links: Vec::with_capacity(8), ..Emitted::default() },
        packets: Vec::with_capacity(64),
        side_exits: Vec::new(),
        literals: Vec::new(),
    };
    if setting.with_landing {
        emitter.out.landing = Some(landing::write(&mut emitter.code, start, setting.with_loop));
    }
    emitter.out.entry = emitter.code.here();
    let failures = if setting.single {
        Vec::new()
    } else {
        guard::test(&mut emitter.code, plan, setting.least_epoch)
    };
    emitter.cool_down();
    emitter.path()?;
    for (index, (hole, state)) in std::mem::take(&mut emitter.side_exits).into_iter().enumerate() {
        emitter.code.land(hole);
        emitter.code.state = state;
        setting.heat.into_iter().for_each(|heat| emitter.add_to_word(heat + 4 * (index + 1), 1));
        emitter.exit(false);
    }
    guard::fail(&mut emitter.code, failures, start, setting.gate.enter);
    let Emitter { mut code, out, literals, .. } = emitter;
    for (hole, value) in literals {
        code.bytes.resize(code.here().next_multiple_of(8) - setting.base, 0xcc);
        code.land(hole);
        code.bytes.extend(value.to_le_bytes());
    }
    Some(Emitted { bytes: code.bytes, points: code.points, ..out })
}

impl Emitter<'_> {
    fn path(&mut self) -> Option<()> {
        let plan = self.plan;
        for (index, (step, planned)) in plan.steps.iter().zip(&plan.instructions).enumerate() {
            let instruction = &planned.instruction;
            let next = plan.steps.get(index + 1).map_or(plan.next, |step| step.address);
            let passed = Passed { steps: index as u8 + 1, turned: false };
            let after = Point { passed, ..Point::at(next) };
            let stamped = self.setting.mode == Mode::TimedFlow
                && (is_call(instruction) || is_return(instruction));
            if stamped {
                let offset = self.packets(passed).len();
                self.stamp(offset);
            }
            let line = self.setting.script.map(|(_, script)| &script.lines[index]);
            if let Some(line) = line {
                self.log(&line.before, usize::from(line.words) - line.after.len());
                line.vectors.into_iter().for_each(|word| self.log_vectors(instruction, word));
            }
            match step.kind {
                StepKind::Plain => self.copy(planned, after)?,
                StepKind::Repeat { is_narrow } => self.repeat(planned, is_narrow, after),
                StepKind::Jump | StepKind::Spin { .. } if instruction.is_call_near() => {
                    self.push(step.end());
                }
                StepKind::Jump | StepKind::Spin { .. } => {}
                StepKind::Branch { taken } => self.branch(planned, taken, after),
                StepKind::Computed => {
                    self.computed(planned, passed, stamped);
                    return Some(());
                }
                StepKind::SystemCall => {
                    self.system_call(after);
                    return Some(());
                }
            }
            self.code.state = after;
            line.into_iter().for_each(|line| self.log(&line.after, line.words.into()));
            if index + 1 == plan.steps.len() {
                self.exit(stamped);
            }
        }
        Some(())
    }

    /// Stores registers in the record that is yet to be committed, as its words before `end`.
    fn log(&mut self, registers: &[Register], end: usize) {
        let mut spare = self.setting.script.iter().flat_map(|(_, script)| &script.spare);
        if !registers.is_empty()
            && let Some(&pointer) = spare.find(|spare| !registers.contains(spare))
        {
            self.code.save(pointer);
            self.code.load(pointer, slot::POSITION);
            for (word, &register) in (end - registers.len()..).zip(registers) {
                self.code.store_at(pointer, 8 * word as u32, register);
            }
            self.code.restore(pointer);
        }
    }

    /// Gives the record of accesses its header, and commits it.
    fn commit_accesses(&mut self, id: u32, script: &Script) -> Hole {
        let header = script.header(id, self.code.state.passed);
        self.code.save(RCX);
        self.code.load(RCX, slot::POSITION);
        self.write(0, &header.pack().to_le_bytes(), true);
        self.commit(8 * usize::from(header.words))
    }

    fn copy(&mut self, planned: &Planned, after: Point) -> Option<()> {
        let (code, instruction) = (&mut self.code, &planned.instruction);
        if !instruction.is_ip_rel_memory_operand() {
            code.put(&[planned.bytes()]);
            return Some(());
        }
        let address = instruction.ip_rel_memory_address();
        if instruction.code() == Code::Lea_r64_m {
            code.set(operands::number(instruction.op0_register())?, address);
            return Some(());
        }
        match operands::relocate(instruction, planned.bytes())? {
            Relocated::Absolute(bytes) => code.put(&[&bytes]),
            Relocated::Based(bytes, base) => {
                code.store(slot::BORROWED, base);
                code.state.borrowed = base.0 + 1;
                code.set(base, address);
                code.put(&[&bytes]);
                code.state = Point { borrowed: base.0 + 1, ..after };
                code.load(base, slot::BORROWED);
            }
        }
        Some(())
    }

    fn push(&mut self, address: u64) {
        match i32::try_from(address) {
            Ok(short) => self.code.put(&[&[0x68], &short.to_le_bytes()]),
            Err(_) => self.literals.push((self.code.forward(&[0xff, 0x35], 4), address)),
        }
    }

    fn branch(&mut self, planned: &Planned, taken: bool, after: Point) {
        let instruction = &planned.instruction;
        let other = if taken { instruction.next_ip() } else { instruction.near_branch_target() };
        let off_path =
            Point { passed: Passed { turned: true, ..after.passed }, ..Point::at(other) };
        let hole = if instruction.is_jcc_short_or_near() {
            let condition = instruction.condition_code() as u8 - 1;
            self.code.forward(&[0x0f, 0x80 | (condition ^ u8::from(taken))], 4)
        } else {
            // `loop` and `jrcxz` have neither a long form nor an opposite.
            let bytes = planned.bytes();
            let went = self.code.forward(&bytes[..bytes.len() - 1], 1);
            if taken {
                self.code.state = off_path;
                let hole = self.code.forward(&[0xe9], 4);
                self.code.land(went);
                hole
            } else {
                self.code.state = after;
                let stayed = self.code.forward(&[0xeb], 1);
                self.code.land(went);
                self.code.state = off_path;
                let hole = self.code.forward(&[0xe9], 4);
                self.code.land(stayed);
                hole
            }
        };
        self.side_exits.push((hole, off_path));
    }

    fn computed(&mut self, planned: &Planned, passed: Passed, stamped: bool) {
        let instruction = &planned.instruction;
        self.code.save(RAX);
        match instruction.code() {
            Code::Retnq => self.code.put(&[&[0x58]]), // pop rax
            Code::Retnq_imm16 => {
                let popped = u32::from(instruction.immediate16()) + 8;
                self.code.put(&[&[0x48, 0x8b, 0x04, 0x24]]); // mov rax, [rsp]
                self.code.put(&[&[0x48, 0x8d, 0xa4, 0x24], &popped.to_le_bytes()]); // lea rsp
            }
            _ => self.code.put(&[&operands::load_target(instruction, planned.bytes())]),
        }
        if instruction.is_call_near_indirect() {
            self.push(instruction.next_ip());
        }
        self.code.state =
            Point { held: Held::InRax, passed, saved: 1 << RAX.0, ..Point::default() };
        self.code.save(RCX);
        let full = if self.setting.mode == Mode::Counts {
            self.count();
            None
        } else if let Some((id, script)) = self.setting.script {
            Some(self.commit_accesses(id, script))
        } else {
            let size = self.begin_record(stamped, &[WHOLE_TIP]);
            self.code.put(&[&[0x48, 0x89, 0x41, size as u8]]); // mov [rcx+size], rax
            Some(self.commit(size + TIP_SIZE - 1))
        };
        if !self.setting.single {
            self.code.set(RCX, self.setting.arena.address(JUMP_TABLE) / 8);
            // mov cx, ax; jmp [rcx*8]
            self.code.put(&[&[0x66, 0x89, 0xc1, 0xff, 0x24, 0xcd, 0, 0, 0, 0]]);
        }
        full.into_iter().for_each(|hole| self.code.land(hole));
        self.code.jump(self.setting.gate.miss);
    }

    /// The call is logged only once it has returned, so that one that is repeated counts once.
    fn system_call(&mut self, after: Point) {
        let start = self.code.state.address;
        self.code.save(RCX);
        self.code.set(RCX, self.setting.arena.address(WATCHED_CALLS));
        self.code.put(&[&[0x66, 0x89, 0xc1, 0x0f, 0xb6, 0x09]]); // mov cx, ax; movzx ecx, byte [rcx]
        let unwatched = self.code.if_rcx_is_zero();
        let tested = self.code.state;
        self.visit_gate(start, self.setting.gate.system_call);
        self.code.land(unwatched);
        self.code.state = tested;
        self.code.restore(RCX);

        self.out.around_call.0 = self.code.here();
        self.stamp(0);
        self.code.put(&[&SYSCALL]);
        self.out.around_call.1 = self.code.here();
        self.code.state = Point { held: Held::KnownAndDueInRcx, ..after };
        self.code.set(RCX, after.address);
        self.code.state = after;
        if matches!(self.setting.mode, Mode::Counts | Mode::Memory(_)) {
            return self.exit(false);
        }
        self.stamp(STAMP_SIZE + 1);
        let (mut between, mut last) = (Vec::new(), Vec::new());
        Packet::Disable(Address::SUPPRESSED).write(&mut between);
        between.push(TSC);
        Packet::Enable(Address::whole(after.address)).write(&mut last);
        self.code.save(RCX);
        self.code.load(RCX, slot::POSITION);
        self.write(0, &[TSC], false);
        self.write(STAMP_SIZE, &between, false);
        self.write(2 * STAMP_SIZE + 1, &last, true);
        let full = self.commit(2 * STAMP_SIZE + 1 + last.len());
        self.leave(Some(full));
    }

    /// A direct way out, to the state's address.
    fn exit(&mut self, stamped: bool) {
        let mut full = None;
        if self.setting.mode == Mode::Counts {
            self.count();
        } else if let Some((id, script)) = self.setting.script {
            full = Some(self.commit_accesses(id, script));
        } else if stamped
            || self.has_logged_rounds()
            || !self.packets(self.code.state.passed).is_empty()
        {
            let size = self.begin_record(stamped, &[]);
            full = Some(self.commit(size));
        }
        self.code.state.passed = Passed::default();
        self.leave(full);
    }

    fn leave(&mut self, full: Option<Hole>) {
        let (target, saved) = (self.code.state.address, self.code.state.saved);
        self.code.restore(RCX);
        self.out.links.push((self.code.link(), target));
        // The slot still has RCX if it was saved before.
        self.code.state.saved = saved;
        self.code.save(RCX);
        full.into_iter().for_each(|hole| self.code.land(hole));
        self.visit_gate(target, self.setting.gate.enter);
    }

    fn visit_gate(&mut self, address: u64, way_in: usize) {
        self.code.set(RCX, address);
        self.code.jump(way_in);
    }

    fn packets(&mut self, Passed { steps, turned }: Passed) -> &mut Vec<u8> {
        self.packets.clear();
        Path { steps: &self.plan.steps[..steps.into()], turned }.write_packets(&mut self.packets);
        &mut self.packets
    }

    /// Writes the path's packets, a stamp's first byte, and `more`. Gives the size of it all.
    fn begin_record(&mut self, stamped: bool, more: &[u8]) -> usize {
        let mut packets = std::mem::take(self.packets(self.code.state.passed));
        self.code.save(RCX);
        self.code.load(RCX, slot::POSITION);
        if stamped {
            packets.push(TSC);
            let after_stamp = packets.len() + STAMP_SIZE - 1;
            self.write(0, &packets, false);
            self.write(after_stamp, more, true);
            return after_stamp + more.len();
        }
        packets.extend(more);
        self.write(0, &packets, true);
        self.packets = packets;
        self.packets.len()
    }

    /// Stores constant bytes at `rcx + offset`. If they are the `last`, it may write past them.
    fn write(&mut self, mut offset: usize, mut bytes: &[u8], last: bool) {
        while !bytes.is_empty() {
            let wide = bytes.len() >= 4 || (last && bytes.len() > 1);
            let size = if wide && !self.setting.single { 4 } else { 1 };
            let (now, later) = bytes.split_at(size.min(bytes.len()));
            let [a, b, c, d] = std::array::from_fn(|index| now.get(index).copied().unwrap_or(0));
            match size {
                4 => self.code.put(&[&[0xc7, 0x41, offset as u8, a, b, c, d]]),
                _ => self.code.put(&[&[0xc6, 0x41, offset as u8, a]]),
            }
            (offset, bytes) = (offset + size, later);
        }
    }

    /// Fills in a time stamp, but for its first byte, in the record that is yet to be written.
    fn stamp(&mut self, offset: usize) {
        [RCX, RAX, RDX].into_iter().for_each(|register| self.code.save(register));
        self.code.load(RCX, slot::POSITION);
        // rdtsc; mov [rcx+offset+1], eax; mov [rcx+offset+5], edx
        self.code.put(&[&[0x0f, 0x31, 0x89, 0x41, offset as u8 + 1, 0x89, 0x51, offset as u8 + 5]]);
        [RCX, RAX, RDX].into_iter().for_each(|register| self.code.restore(register));
    }

    /// Makes the record part of the log, by one store. The hole is taken if the log is then full.
    fn commit(&mut self, size: usize) -> Hole {
        self.code.add_to_rcx(size as i32);
        self.code.store(slot::POSITION, RCX);
        self.code.state.passed = Passed::default();
        // lea ecx, [rcx*8]; bswap ecx; movzx ecx, ch: bits 13 to 20 of the position.
        self.code.put(&[&[0x8d, 0x0c, 0xcd, 0, 0, 0, 0, 0x0f, 0xc9, 0x0f, 0xb6, 0xcd]]);
        self.code.if_rcx_is_zero()
    }

    /// Gives its slot.
    fn new_counter(&mut self, counted: Counted) -> u32 {
        self.out.counters.push(counted);
        slot::COUNTERS + 8 * (self.setting.first_counter + self.out.counters.len() - 1) as u32
    }

    fn count(&mut self) {
        let counter = self.new_counter(Counted::Path(self.code.state.passed));
        self.code.save(RCX);
        self.code.load(RCX, counter);
        self.code.add_to_rcx(1);
        self.code.store(counter, RCX);
        self.code.state.passed = Passed::default();
    }

    /// Threads share these words, and may lose one another's changes. That does no harm.
    fn add_to_word(&mut self, word: usize, amount: i32) {
        self.code.save(RCX);
        let load = self.code.forward(&[0x8b, 0x0d], 4); // mov ecx, [word]
        self.code.fill(load, word);
        self.code.add_to_rcx(amount);
        let store = self.code.forward(&[0x89, 0x0d], 4); // mov [word], ecx
        self.code.fill(store, word);
    }

    fn cool_down(&mut self) {
        let Some(heat) = self.setting.heat else { return };
        self.add_to_word(heat, -1);
        let hot = self.code.if_rcx_is_zero();
        let cold = self.code.forward(&[0xeb], 1);
        self.code.land(hot);
        self.visit_gate(self.plan.steps[0].address, self.setting.gate.enter);
        self.code.land(cold);
        self.code.restore(RCX);
    }
}
