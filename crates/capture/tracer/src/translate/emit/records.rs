//! The code that adds to a thread's log or to its counters.

use coreglass_pt::packet::TSC;

use super::{Counted, Emitter, SideExit};
use crate::arena::{LOG_BOUNDARY, LOG_SLACK, slot};
use crate::registers::{R11, RAX, RCX, RDX, Register};
use crate::translate::assembler::Hole;
use crate::translate::{Mode, Passed, Path, Script};

pub const STAMP_SIZE: usize = 8;

impl Emitter<'_> {
    /// Makes R11 ours. Unless there is no log, it then has the position.
    pub(super) fn take_r11(&mut self) {
        if !self.code.state.has_saved(R11) {
            self.code.save(R11);
            if self.setting.mode != Mode::Counts {
                self.code.load(R11, slot::POSITION);
            }
        }
    }

    /// The log's slack has room for the packets of two fragments, but for the accesses of only one.
    pub(super) fn may_test_room_early(&self) -> bool {
        !self.has_room && self.setting.script.is_none() && !self.setting.single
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
            self.out.scratch.side_exits.push(SideExit { hole, state, has_room: None });
            self.has_room = true;
        }
    }

    pub(super) fn packets(&mut self, Passed { steps, turned }: Passed) -> &mut Vec<u8> {
        let packets = &mut self.out.scratch.packets;
        packets.clear();
        Path { steps: &self.plan.steps[..steps.into()], turned }.write_packets(packets);
        packets
    }

    /// Writes the path's packets, a stamp's first byte, and `more`. Gives the size of it all.
    pub(super) fn begin_record(&mut self, stamped: bool, more: &[u8]) -> usize {
        let mut packets = std::mem::take(self.packets(self.code.state.passed));
        let size = if stamped {
            packets.push(TSC);
            let after_stamp = packets.len() + STAMP_SIZE - 1;
            self.write(0, &packets, false);
            self.write(after_stamp, more, true);
            after_stamp + more.len()
        } else {
            packets.extend(more);
            self.write(0, &packets, true);
            packets.len()
        };
        self.out.scratch.packets = packets;
        size
    }

    /// Stores constant bytes at `r11 + offset`. If they are the `last`, it may write past them.
    pub(super) fn write(&mut self, mut offset: usize, mut bytes: &[u8], last: bool) {
        while !bytes.is_empty() {
            let wide = bytes.len() >= 4 || (last && bytes.len() > 1);
            let size = if wide && !self.setting.single { 4 } else { 1 };
            let (now, later) = bytes.split_at(size.min(bytes.len()));
            let [a, b, c, d] = std::array::from_fn(|index| now.get(index).copied().unwrap_or(0));
            match size {
                4 => self.code.put(&[&[0x41, 0xc7, 0x43, offset as u8, a, b, c, d]]),
                _ => self.code.put(&[&[0x41, 0xc6, 0x43, offset as u8, a]]),
            }
            (offset, bytes) = (offset + size, later);
        }
    }

    /// Fills in a time stamp, but for its first byte, in the record that is yet to be written.
    pub(super) fn stamp(&mut self, offset: usize) {
        self.take_r11();
        if self.setting.mode == Mode::Counts {
            self.code.load(R11, slot::POSITION);
        }
        [RAX, RDX].into_iter().for_each(|register| self.code.save(register));
        self.code.put(&[&[0x0f, 0x31]]); // rdtsc
        self.code.put(&[&[0x41, 0x89, 0x43, offset as u8 + 1]]); // mov [r11+offset+1], eax
        self.code.put(&[&[0x41, 0x89, 0x53, offset as u8 + 5]]); // mov [r11+offset+5], edx
        [RAX, RDX].into_iter().for_each(|register| self.code.restore(register));
    }

    /// Makes the record part of the log, by one store.
    pub(super) fn commit(&mut self, size: usize) {
        self.code.add(R11, size as i32);
        self.code.store(slot::POSITION, R11);
        self.code.state.passed = Passed::default();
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
                self.code.store_at(R11, 8 * word as u32, register);
            }
        }
    }

    /// Gives the record of accesses its header, and commits it.
    pub(super) fn commit_accesses(&mut self, id: u32, script: &Script) {
        let header = script.header(id, self.code.state.passed);
        self.write(0, &header.pack().to_le_bytes(), true);
        self.commit(8 * usize::from(header.words));
    }

    /// Gives its slot.
    pub(super) fn new_counter(&mut self, counted: Counted) -> u32 {
        self.out.counters.push(counted);
        slot::COUNTERS + 8 * (self.setting.first_counter + self.out.counters.len() - 1) as u32
    }

    pub(super) fn count(&mut self) {
        let counter = self.new_counter(Counted::Path(self.code.state.passed));
        self.code.load(R11, counter);
        self.code.add(R11, 1);
        self.code.store(counter, R11);
    }
}
