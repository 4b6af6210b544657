//! Instructions that do many things in one: `rep` strings, gathers and scatters.

use coreglass_pt::rounds::Repetition;
use iced_x86::Instruction;

use super::{Counted, Emitter};
use crate::arena::slot;
use crate::registers::{R11, RAX, RCX};
use crate::tokens::{Kind, PASSING};
use crate::translate::plan::Planned;
use crate::translate::{Comparison, Mode, Passed, Until, gather};

impl Emitter<'_> {
    pub(super) fn log_vectors(&mut self, gather: &Instruction, word: u16) {
        self.take_r11();
        gather::log(&mut self.code, gather, R11, 8 * u32::from(word));
        self.code.state.begun = Some(self.code.state.passed.steps);
    }

    pub(super) fn log_comparison(&mut self, Comparison { until, word }: Comparison) {
        // setcc [r11+word]
        let opcode = [0x41, 0x0f, 0x90 | until.condition(), 0x83];
        self.code.put(&[&opcode, &(8 * u32::from(word)).to_le_bytes()]);
    }

    /// Runs a `rep` instruction, and accounts for its rounds at once, whatever path comes after.
    pub(super) fn repeat(
        &mut self,
        planned: &Planned,
        (is_narrow, until): (bool, Option<Until>),
        next: u64,
        passed: Passed,
    ) {
        let step = self.code.state.passed.steps;
        self.code.store(slot::ROUNDS, RCX);
        self.code.state.begun = Some(step);
        self.code.put(&[planned.bytes()]);
        if self.setting.script.is_some() {
            // Its sweeps tell them.
            return;
        }
        self.reach(next, passed);
        self.code.state.begun = Some(step);
        self.take_r11();
        [RAX, RCX].into_iter().for_each(|register| self.code.save(register));
        self.code.load(RAX, slot::ROUNDS);
        // not rcx; lea rax, [rax+rcx+1]: a subtraction that leaves the flags alone.
        let width = if is_narrow { 0x40 } else { 0x48 };
        self.code.put(&[&[0x48, 0xf7, 0xd1, width, 0x8d, 0x44, 0x08, 0x01]]);
        if let Some(until) = until {
            // mov rcx, rax; jrcxz more; jcc done; more: lea rax, [rax+1]; done:
            let tests = [0x48, 0x89, 0xc1, 0xe3, 2, 0x70 | until.condition(), 4];
            self.code.put(&[&tests, &[0x48, 0x8d, 0x40, 0x01]]);
        }
        if self.setting.mode == Mode::Counts {
            self.count(Counted::Rounds(step), RCX, &[0x48, 0x8d, 0x0c, 0x01]); // lea rcx, [rcx+rax]
        } else {
            self.code.store_at(R11, PASSING as u32, RAX);
            self.log_token(Kind::Rounds, |out| {
                Repetition { address: planned.instruction.ip(), rounds: 0, is_finished: true }
                    .write(out);
                out.truncate(out.len() - Kind::Rounds.payload());
            });
        }
        self.code.state.begun = None;
        [RAX, RCX].into_iter().for_each(|register| self.code.restore(register));
    }
}
