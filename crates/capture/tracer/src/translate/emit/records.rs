//! The code that adds to a thread's log or to its counters.

use iced_x86::Instruction;

use super::{Counted, Emitter, SideExit, Turn};
use crate::arena::{LOG_BOUNDARY, LOG_SLACK, slot};
use crate::registers::{R11, RAX, RCX, RDX, Register};
use crate::tokens::{Kind, PASSING};
use crate::translate::assembler::Hole;
use crate::translate::template::Field;
use crate::translate::{Deed, Line, Mode, Passed, Path, Point, Test, Tier};

impl Emitter<'_> {
    /// Makes R11 ours. Unless there is no log, it then has the position.
    pub(super) fn take_r11(&mut self) {
        if !self.code.state.has_saved(R11) {
            self.code.save(R11);
            self.reload_position();
        }
    }

    /// For when R11 has been used for something else.
    pub(super) fn reload_position(&mut self) {
        if self.setting.mode != Mode::Counts {
            self.code.load(R11, slot::POSITION);
        }
    }

    /// The log's slack has room for the tokens of two fragments, but for the accesses of only one.
    pub(super) fn may_test_room_early(&self) -> bool {
        !self.has_room && self.setting.script.is_none() && self.setting.tier != Tier::Single
    }

    /// The hole is taken if the log is full. RCX stays saved.
    pub(super) fn test_room_by_rcx(&mut self) -> Hole {
        self.code.save(RCX);
        // lea ecx, [r11*8]; bswap ecx; movzx ecx, ch: bits 13 to 20 of the position.
        self.code.put(&[&[0x42, 0x8d, 0x0c, 0xdd, 0, 0, 0, 0, 0x0f, 0xc9, 0x0f, 0xb6, 0xcd]]);
        self.code.if_rcx_is_zero()
    }

    /// The same in one instruction, for when the next will replace the flags. It spares all later ways out the test.
    pub(super) fn test_room_by_flags(&mut self) {
        if self.may_test_room_early() && self.code.state.has_saved(R11) {
            let mask = (LOG_BOUNDARY - LOG_SLACK) as u32;
            self.code.put(&[&[0x41, 0xf7, 0xc3], &mask.to_le_bytes()]); // test r11d, mask
            let (hole, state) = (self.code.forward(&[0x0f, 0x84], 4), self.code.state); // jz
            self.out.scratch.side_exits.push(SideExit {
                hole,
                state,
                has_room: false,
                cause: Turn::FullLog,
            });
            self.has_room = true;
        }
    }

    /// Counts or logs the path so far, with which the fragment is left.
    pub(super) fn account(&mut self, kind: Kind) {
        self.take_r11();
        let Point { passed, address, .. } = self.code.state;
        if self.setting.mode == Mode::Counts {
            self.count(Counted::Path(passed), R11, &[0x4d, 0x8d, 0x5b, 1]); // lea r11, [r11+1]
        } else if let Some((id, script)) = self.setting.script {
            let header = script.header(id, passed);
            self.write(0, header.pack() as u32);
            self.write(4, (header.pack() >> 32) as u32);
            self.commit(8 * usize::from(header.words));
        } else {
            let path =
                Path { steps: &self.plan.steps[..passed.steps.into()], turned: passed.turned };
            let target = matches!(kind, Kind::Exit { is_computed: false, .. }).then_some(address);
            self.log_token(kind, |out| path.write_packets(target, out));
        }
        self.code.state.passed = Passed::default();
    }

    /// Logs a new token, whose packets are what `write` appends. Any payload is in place.
    pub(super) fn log_token(&mut self, kind: Kind, write: impl FnOnce(&mut Vec<u8>)) {
        let (known, mut field) = (self.meanings.stored_count(), Field::LongToken);
        let write = |out: &mut Vec<u8>| {
            let before = out.len();
            write(out);
            if out.len() <= before + 1 {
                field = Field::Token(kind, out.get(before).copied());
            }
        };
        let (token, size) =
            self.meanings.add(self.plan.steps[0].address, kind, self.setting.tier, write);
        if self.meanings.stored_count() > known {
            self.out.counters.push(Counted::Path(self.code.state.passed));
        }
        self.write(0, token);
        self.code.note(field, false);
        self.commit(size + kind.payload());
    }

    /// `mov dword [r11+offset], value`.
    fn write(&mut self, offset: u8, value: u32) {
        self.code.put(&[&[0x41, 0xc7, 0x43, offset], &value.to_le_bytes()]);
    }

    /// Makes the record part of the log, by one store.
    fn commit(&mut self, size: usize) {
        self.code.add(R11, size as i32);
        self.code.store(slot::POSITION, R11);
    }

    /// Fills in the first or second time stamp of the record that is yet to be written.
    pub(super) fn stamp(&mut self, index: u8) {
        self.take_r11();
        if self.setting.mode == Mode::Counts {
            self.code.load(R11, slot::POSITION);
        }
        let offset = PASSING as u8 + 8 * index;
        [RAX, RDX].into_iter().for_each(|register| self.code.save(register));
        // rdtsc; mov [r11+offset], eax; mov [r11+offset+4], edx
        self.code.put(&[&[0x0f, 0x31, 0x41, 0x89, 0x43, offset, 0x41, 0x89, 0x53, offset + 4]]);
        [RAX, RDX].into_iter().for_each(|register| self.code.restore(register));
    }

    /// Puts the time in a word of the record. With `waits`, all earlier instructions are done by then.
    pub(super) fn stamp_word(&mut self, word: u16, waits: bool) {
        self.take_r11();
        [RAX, RDX].into_iter().for_each(|register| self.code.save(register));
        let [low, high] = [0, 4].map(|half| (8 * u32::from(word) + half).to_le_bytes());
        let fence: &[u8] = if waits { &[0x0f, 0xae, 0xe8] } else { &[] };
        // lfence; rdtsc; mov [r11+low], eax; mov [r11+high], edx
        self.code.put(&[fence, &[0x0f, 0x31, 0x41, 0x89, 0x83], &low, &[0x41, 0x89, 0x93], &high]);
        [RAX, RDX].into_iter().for_each(|register| self.code.restore(register));
    }

    /// Logs what a line's stores need besides registers, before its instruction or `is_after` it.
    pub(super) fn log_for_stores(
        &mut self,
        line: &Line,
        instruction: &Instruction,
        is_after: bool,
    ) {
        for deed in &line.deeds {
            match *deed {
                Deed::Atomic { stamps, test, .. } => {
                    self.stamp_word(stamps + u16::from(is_after), is_after);
                    if let Some(test) = test.filter(|_| is_after) {
                        // setnc or setz [r11+word]
                        let condition = if test == Test::WasClear { 0x93 } else { 0x94 };
                        self.code.put(&[
                            &[0x41, 0x0f, condition, 0x83],
                            &(8 * u32::from(stamps + 2)).to_le_bytes(),
                        ]);
                    }
                }
                Deed::Masked { mask, vector: Some(vector), .. } if !is_after => {
                    self.take_r11();
                    // movdqu, or for a wider one vmovdqu: [r11+word], vector
                    let (high, place) =
                        (vector.number() as u8 >> 3, 0x83 | (vector.number() as u8 & 7) << 3);
                    let start = if vector.is_xmm() {
                        [0xf3, 0x41 | high << 2, 0x0f]
                    } else {
                        [0xc4, 0xc1 ^ high << 7, 0x7e]
                    };
                    self.code.put(&[&start, &[0x7f, place], &(8 * u32::from(mask)).to_le_bytes()]);
                }
                Deed::Masked { operand, mask, element, .. } if !is_after => {
                    self.take_r11();
                    // kmovq, or kmovw where that is enough, as the CPU may lack the first: [r11+word], k
                    let width = if operand.size / element > 16 { 0xf8 } else { 0x78 };
                    let place = 0x83 | (instruction.op_mask().number() as u8) << 3;
                    self.code.put(&[
                        &[0xc4, 0xc1, width, 0x91, place],
                        &(8 * u32::from(mask)).to_le_bytes(),
                    ]);
                }
                _ => {}
            }
        }
    }

    /// Stores registers in the record that is yet to be committed, as its words before `end`.
    pub(super) fn log(&mut self, registers: &[Register], end: usize) {
        for (word, &register) in (end - registers.len()..).zip(registers) {
            self.take_r11();
            if register == R11 {
                self.code.save(RCX);
                self.code.load(RCX, slot::saved(R11));
                self.code.store_at(R11, 8 * word as u32, RCX);
                self.code.restore(RCX);
            } else {
                self.code.restore(register);
                self.code.store_at(R11, 8 * word as u32, register);
            }
        }
    }

    /// Adds to a new counter, by an instruction that `adds` to a register.
    pub(super) fn count(&mut self, counted: Counted, register: Register, adds: &[u8; 4]) {
        let number = self.setting.first_counter + self.out.counters.len();
        let counter = slot::COUNTERS + 8 * number as u32;
        self.out.counters.push(counted);
        self.code.load(register, counter);
        self.code.note(Field::Counter, false);
        self.code.put(&[adds]);
        self.code.store(counter, register);
        self.code.note(Field::Counter, false);
    }
}
