//! The fragment of a system call.

use super::Emitter;
use crate::arena::{WATCHED_CALLS, slot};
use crate::calls::RT_SIGRETURN;
use crate::registers::{
    ALIGNMENT_CHECK, R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI, RSP, SYSCALL, TRAP_FLAG,
};
use crate::tokens::Kind;
use crate::translate::template::Field;
use crate::translate::{Held, Mode, Passed, Point, call_words};

/// The kernel's `ucontext`: its size, and where it has the alternate stack, RIP, the flags and CS.
const CONTEXT_SIZE: u32 = 0x130;
const ALTERNATE_STACK_AT: u8 = 0x10;
const RIP_AT: u32 = 0xa8;
const FLAGS_AT: u32 = 0xb0;
const SEGMENT_AT: u32 = 0xb8;
/// That of 64-bit code.
const CODE_SEGMENT: u8 = 0x33;

impl Emitter<'_> {
    /// The call is logged only once it has returned, so that one that is repeated counts once.
    pub(super) fn system_call(&mut self, next: u64, passed: Passed) {
        let start = self.code.state.address;
        self.code.save(RCX);
        if self.plan.ends_handler {
            self.return_from_handler(passed);
        }
        self.code.set_address(RCX, self.setting.arena.address(WATCHED_CALLS), Field::InArena);
        self.code.put(&[&[0x66, 0x89, 0xc1, 0x0f, 0xb6, 0x09]]); // mov cx, ax; movzx ecx, byte [rcx]
        let unwatched = self.code.if_rcx_is_zero();
        self.code.visit_gate(start, self.setting.gate.system_call);
        self.code.land(unwatched);
        self.code.restore(RCX);

        self.out.around_call[0] = self.code.here();
        self.stamp_before_call();
        self.code.restore(R11);
        self.code.put(&[&SYSCALL]);
        self.out.around_call[1] = self.code.here();
        self.reach(next, passed);
        self.code.state.held = Held::KnownAndDueInRcx;
        self.code.set_address(RCX, next, Field::Original);
        self.reach(next, passed);
        self.account_for_call(Kind::SystemCall);
        self.leave();
    }

    /// `rt_sigreturn` would take the thread to original code, so it is given a copy of its context that leads here
    /// instead. A context that is unusual, and any other call, goes on after this.
    fn return_from_handler(&mut self, passed: Passed) {
        let (before, had_room) = (self.code.state, self.has_room);
        self.code.put(&[&[0x8d, 0x48, -RT_SIGRETURN as u8]]); // lea ecx, [rax-number]
        let is_return = self.code.if_rcx_is_zero();
        let is_other = self.code.forward(&[0xe9], 4);
        self.code.land(is_return);
        // The call replaces the flags. test dword [rsp+flags], traps; jnz
        let traps = (TRAP_FLAG | ALIGNMENT_CHECK) as u32;
        self.code.put(&[&[0xf7, 0x84, 0x24], &FLAGS_AT.to_le_bytes(), &traps.to_le_bytes()]);
        let has_traps = self.code.forward(&[0x0f, 0x85], 4);
        // cmp word [rsp+segment], usual; jne
        self.code.put(&[&[0x66, 0x83, 0xbc, 0x24], &SEGMENT_AT.to_le_bytes(), &[CODE_SEGMENT]]);
        let changes_mode = self.code.forward(&[0x0f, 0x85], 4);
        // The kernel goes by RSP in deciding whether that stack may change. cmp qword [rsp+stack], 0; jne
        self.code.put(&[&[0x48, 0x83, 0x7c, 0x24, ALTERNATE_STACK_AT, 0]]);
        let has_other_stack = self.code.forward(&[0x0f, 0x85], 4);

        for offset in (0..CONTEXT_SIZE).step_by(8) {
            self.code.put(&[&[0x48, 0x8b, 0x8c, 0x24], &offset.to_le_bytes()]); // mov rcx, [rsp+offset]
            self.code
                .store(if offset == RIP_AT { slot::ADDRESS } else { slot::CONTEXT + offset }, RCX);
        }
        let after = self.code.forward(&[0x48, 0x8d, 0x0d], 4); // lea rcx, [after]
        self.code.store(slot::CONTEXT + RIP_AT, RCX);
        self.stamp_before_call();
        self.code.load(RCX, slot::AREA);
        self.code.save(RSP);
        self.code.put(&[&[0x48, 0x8d, 0xa1], &slot::CONTEXT.to_le_bytes(), &SYSCALL]); // lea rsp, [rcx+context]

        self.code.land(after);
        self.code.state = Point { held: Held::InGate, passed, ..Point::default() };
        self.account_for_call(Kind::SignalReturn);
        [RAX, RCX].into_iter().for_each(|register| self.code.save(register));
        self.code.load(RAX, slot::ADDRESS);
        self.dispatch();

        [is_other, has_traps, changes_mode, has_other_stack]
            .into_iter()
            .for_each(|hole| self.code.land(hole));
        (self.code.state, self.has_room) = (before, had_room);
    }

    fn stamp_before_call(&mut self) {
        self.stamp(0);
        if self.setting.mode == Mode::Stores {
            self.stamp_word(call_words::STAMPS, false);
            self.log(&[RAX], usize::from(call_words::NUMBER) + 1);
        }
    }

    fn account_for_call(&mut self, kind: Kind) {
        // A thread that goes on after the test of its number has not been through the entry.
        self.has_room = self.setting.mode == Mode::Counts;
        if matches!(self.setting.mode, Mode::Flow | Mode::TimedFlow) {
            self.stamp(1);
        } else if self.setting.mode == Mode::Stores {
            self.stamp_word(call_words::STAMPS + 1, true);
            self.log(&[RAX, RDI, RSI, RDX, R10, R8, R9], call_words::END.into());
        }
        self.account(kind);
    }
}
