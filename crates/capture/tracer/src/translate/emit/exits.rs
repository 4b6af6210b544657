//! The ways out of a fragment: direct ones, and computed branches.

use iced_x86::Code;

use super::{Emitter, SideExit, Turn};
use crate::registers::{R11, RAX, RCX};
use crate::tokens::Kind;
use crate::translate::plan::Planned;
use crate::translate::template::Field;
use crate::translate::{Passed, Point, Tier, is_return, landing, operands};

impl Emitter<'_> {
    pub(super) fn side_exits(&mut self) {
        let mut side_exits = std::mem::take(&mut self.out.scratch.side_exits);
        let mut word = self.setting.heat.filter(|_| self.setting.tier == Tier::Cold);
        for SideExit { hole, state, has_room, cause } in side_exits.drain(..) {
            self.code.land(hole);
            (self.code.state, self.has_room) = (state, has_room);
            match cause {
                Turn::Branch => {
                    word = word.map(|word| word + 4);
                    word.into_iter().for_each(|word| self.count_turn(word));
                    self.exit(false);
                }
                Turn::Target => {
                    let planned = &self.plan.instructions[usize::from(state.passed.steps)];
                    self.hand_back(&planned.instruction);
                    self.computed(
                        planned,
                        Passed { steps: state.passed.steps + 1, turned: false },
                        false,
                    );
                }
                Turn::FullLog => {
                    self.account(Kind::Exit { is_computed: false, is_stamped: false });
                    [RAX, RCX].into_iter().for_each(|register| self.code.restore(register));
                    self.code.visit_gate(state.address, self.setting.gate.enter);
                }
            }
        }
        self.out.scratch.side_exits = side_exits;
    }

    /// A computed branch in the middle of the path: the CPU predicts a test far better than a jump, and it
    /// needs no record.
    pub(super) fn expect(&mut self, planned: &Planned, target: u64) {
        let instruction = &planned.instruction;
        self.code.save(RCX);
        if instruction.op0_register() == iced_x86::Register::RAX {
            landing::add_to_rax(&mut self.code, target.wrapping_neg());
        } else {
            match is_return(instruction) {
                true => self.code.put(&[&[0x48, 0x8b, 0x0c, 0x24]]), // mov rcx, [rsp]
                false => operands::load_target(&mut self.code, planned, RCX),
            }
            if let Ok(short) = i32::try_from(target) {
                self.code.add(RCX, -short);
            } else {
                self.code.save(R11);
                self.code.set(R11, target.wrapping_neg());
                self.code.put(&[&[0x4a, 0x8d, 0x0c, 0x19]]); // lea rcx, [rcx+r11]
                self.reload_position();
            }
        }
        let hit = self.code.if_rcx_is_zero();
        let (hole, state, has_room) =
            (self.code.forward(&[0xe9], 4), self.code.state, self.has_room);
        self.out.scratch.side_exits.push(SideExit { hole, state, has_room, cause: Turn::Target });
        self.code.land(hit);
        if is_return(instruction) {
            self.code.put(&[&[0x48, 0x8d, 0x64, 0x24, 8]]); // lea rsp, [rsp+8]
        } else if instruction.is_call_near_indirect() {
            self.push(instruction.next_ip());
        }
    }

    /// Adds one to a word of heat.
    fn count_turn(&mut self, word: usize) {
        self.code.save(R11);
        self.code.with_heat(&[0x44, 0x8b, 0x1d], word); // mov r11d, [word]
        // lea r11d, [r11+1]; mov [word], r11d
        self.code.with_heat(&[0x45, 0x8d, 0x5b, 0x01, 0x44, 0x89, 0x1d], word);
        self.reload_position();
    }

    /// Puts RAX in a warm fragment's ring, at the place that the count of its runs gives.
    fn note_target(&mut self, heat: usize) {
        self.code.with_heat(&[0x0f, 0xb6, 0x0d], heat); // movzx ecx, byte [heat]
        self.code.set(R11, self.setting.arena.address(heat + 8));
        self.code.put(&[&[0x49, 0x89, 0x04, 0xcb]]); // mov [r11+rcx*8], rax
        self.reload_position();
    }

    /// A direct way out, to the state's address.
    pub(super) fn exit(&mut self, is_stamped: bool) {
        self.account(Kind::Exit { is_computed: false, is_stamped });
        self.leave();
    }

    pub(super) fn leave(&mut self) {
        let (target, gate) = (self.code.state.address, self.setting.gate);
        self.code.restore(RAX);
        let full = (!self.has_room).then(|| self.test_room_by_rcx());
        self.code.restore(RCX);
        self.out.links.push((self.code.link(), target));
        let Some(full) = full else { return self.code.visit_gate(target, gate.enter) };
        // The slot still has RCX.
        self.code.state.saved |= RCX.bit();
        self.code.land(full);
        self.code.visit_gate(target, gate.enter_without_rcx);
    }

    pub(super) fn computed(&mut self, planned: &Planned, passed: Passed, is_stamped: bool) {
        let instruction = &planned.instruction;
        self.code.save(RAX);
        match instruction.code() {
            Code::Retnq => self.code.put(&[&[0x58]]), // pop rax
            Code::Retnq_imm16 => {
                let popped = u32::from(instruction.immediate16()) + 8;
                self.code.put(&[&[0x48, 0x8b, 0x04, 0x24]]); // mov rax, [rsp]
                self.code.put(&[&[0x48, 0x8d, 0xa4, 0x24], &popped.to_le_bytes()]); // lea rsp
            }
            _ => operands::load_target(&mut self.code, planned, RAX),
        }
        if instruction.is_call_near_indirect() {
            self.push(instruction.next_ip());
        }
        self.code.state = Point { passed, saved: self.code.state.saved, ..Point::landing() };
        self.code.save(RCX);
        self.account(Kind::Exit { is_computed: true, is_stamped });
        let is_watched =
            self.setting.tier == Tier::Warm && usize::from(passed.steps) == self.plan.steps.len();
        self.setting
            .heat
            .filter(|_| is_watched)
            .into_iter()
            .for_each(|heat| self.note_target(heat));
        self.dispatch();
    }

    /// Goes to the landing for the address in RAX.
    pub(super) fn dispatch(&mut self) {
        let full = (!self.has_room).then(|| self.test_room_by_rcx());
        if self.setting.tier != Tier::Single {
            self.code.put(&[&landing::dispatch(self.setting.table, self.setting.arena.address(0))]);
            self.code.note(Field::Dispatch, false);
        }
        if full.map(|hole| self.code.land(hole)).is_some() || self.setting.tier == Tier::Single {
            self.code.jump_to_gate(self.setting.gate.miss);
        }
    }
}
