//! The ways out of a fragment: direct ones, computed branches and system calls.

use coreglass_pt::packet::{Address, Packet, TSC, WHOLE_TIP};
use iced_x86::Code;

use super::records::STAMP_SIZE;
use super::{Emitter, SideExit};
use crate::arena::{JUMP_TABLE, WATCHED_CALLS, slot};
use crate::registers::{R11, RAX, RCX, SYSCALL};
use crate::translate::plan::Planned;
use crate::translate::{Held, Mode, Passed, Point, operands};

const TIP_SIZE: usize = 7;

impl Emitter<'_> {
    pub(super) fn side_exits(&mut self) {
        let (mut side_exits, mut word) =
            (std::mem::take(&mut self.out.scratch.side_exits), self.setting.heat);
        for SideExit { hole, state, has_room } in side_exits.drain(..) {
            self.code.land(hole);
            self.code.state = state;
            let Some(has_room) = has_room else {
                self.account(false);
                [RAX, RCX].into_iter().for_each(|register| self.code.restore(register));
                self.code.visit_gate(state.address, self.setting.gate.enter);
                continue;
            };
            (self.has_room, word) = (has_room, word.map(|word| word + 4));
            word.into_iter().for_each(|word| self.count_turn(word));
            self.exit(false);
        }
        self.out.scratch.side_exits = side_exits;
    }

    /// Adds one to a word of heat.
    fn count_turn(&mut self, word: usize) {
        self.code.save(R11);
        let load = self.code.forward(&[0x44, 0x8b, 0x1d], 4); // mov r11d, [word]
        self.code.fill(load, word);
        // lea r11d, [r11+1]; mov [word], r11d
        let store = self.code.forward(&[0x45, 0x8d, 0x5b, 0x01, 0x44, 0x89, 0x1d], 4);
        self.code.fill(store, word);
        if self.setting.mode != Mode::Counts {
            self.code.load(R11, slot::POSITION);
        }
    }

    /// A direct way out, to the state's address.
    pub(super) fn exit(&mut self, stamped: bool) {
        let has_logged = self.account(stamped);
        self.leave(has_logged);
    }

    /// Counts or logs the path so far, and gives whether the log may have grown.
    fn account(&mut self, stamped: bool) -> bool {
        self.take_r11();
        let has_logged = match self.setting.script {
            _ if self.setting.mode == Mode::Counts => {
                self.count();
                false
            }
            Some((id, script)) => {
                self.commit_accesses(id, script);
                true
            }
            None => {
                let size = self.begin_record(stamped, &[]);
                (size > 0).then(|| self.commit(size)).is_some() || self.has_logged_rounds()
            }
        };
        self.code.state.passed = Passed::default();
        has_logged
    }

    fn leave(&mut self, has_logged: bool) {
        let (target, gate) = (self.code.state.address, self.setting.gate);
        self.code.restore(RAX);
        let full = (has_logged && !self.has_room).then(|| self.test_room_by_rcx());
        self.code.restore(RCX);
        self.out.links.push((self.code.link(), target));
        let Some(full) = full else { return self.code.visit_gate(target, gate.enter) };
        // The slot still has RCX.
        self.code.state.saved |= RCX.bit();
        self.code.land(full);
        self.code.visit_gate(target, gate.enter_without_rcx);
    }

    pub(super) fn computed(&mut self, planned: &Planned, passed: Passed, stamped: bool) {
        let instruction = &planned.instruction;
        self.code.save(RAX);
        match instruction.code() {
            Code::Retnq => self.code.put(&[&[0x58]]), // pop rax
            Code::Retnq_imm16 => {
                let popped = u32::from(instruction.immediate16()) + 8;
                self.code.put(&[&[0x48, 0x8b, 0x04, 0x24]]); // mov rax, [rsp]
                self.code.put(&[&[0x48, 0x8d, 0xa4, 0x24], &popped.to_le_bytes()]); // lea rsp
            }
            _ if instruction.op0_register() == iced_x86::Register::RAX => {}
            _ => self.code.put(&[&operands::load_target(instruction, planned.bytes())]),
        }
        if instruction.is_call_near_indirect() {
            self.push(instruction.next_ip());
        }
        self.code.state = Point { passed, saved: self.code.state.saved, ..Point::landing() };
        self.code.save(RCX);
        self.take_r11();
        if self.setting.mode == Mode::Counts || self.setting.script.is_some() {
            self.account(false);
        } else {
            let size = self.begin_record(stamped, &[WHOLE_TIP]);
            self.code.store_at(R11, size as u32, RAX);
            self.commit(size + TIP_SIZE - 1);
        }
        let full = (!self.has_room).then(|| self.test_room_by_rcx());
        if !self.setting.single {
            self.code.set(RCX, self.setting.arena.address(JUMP_TABLE) / 8);
            // mov cx, ax; jmp [rcx*8]
            self.code.put(&[&[0x66, 0x89, 0xc1, 0xff, 0x24, 0xcd, 0, 0, 0, 0]]);
        }
        if full.map(|hole| self.code.land(hole)).is_some() || self.setting.single {
            self.code.jump(self.setting.gate.miss);
        }
    }

    /// The call is logged only once it has returned, so that one that is repeated counts once.
    pub(super) fn system_call(&mut self, next: u64, passed: Passed) {
        let start = self.code.state.address;
        self.code.save(RCX);
        self.code.set(RCX, self.setting.arena.address(WATCHED_CALLS));
        self.code.put(&[&[0x66, 0x89, 0xc1, 0x0f, 0xb6, 0x09]]); // mov cx, ax; movzx ecx, byte [rcx]
        let unwatched = self.code.if_rcx_is_zero();
        self.code.visit_gate(start, self.setting.gate.system_call);
        self.code.land(unwatched);
        self.code.restore(RCX);

        self.out.around_call[0] = self.code.here();
        self.stamp(0);
        self.code.restore(R11);
        self.code.put(&[&SYSCALL]);
        self.out.around_call[1] = self.code.here();
        self.reach(next, passed);
        self.code.state.held = Held::KnownAndDueInRcx;
        self.code.set(RCX, next);
        self.reach(next, passed);
        // A thread that goes on after the test of its number has not been through the entry.
        self.has_room = self.setting.mode == Mode::Counts;
        if matches!(self.setting.mode, Mode::Counts | Mode::Memory(_)) {
            return self.exit(false);
        }
        self.stamp(STAMP_SIZE + 1);
        let (mut between, mut last) = (Vec::new(), Vec::new());
        Packet::Disable(Address::SUPPRESSED).write(&mut between);
        between.push(TSC);
        Packet::Enable(Address::whole(next)).write(&mut last);
        self.write(0, &[TSC], false);
        self.write(STAMP_SIZE, &between, false);
        self.write(2 * STAMP_SIZE + 1, &last, true);
        self.commit(2 * STAMP_SIZE + 1 + last.len());
        self.leave(true);
    }
}
