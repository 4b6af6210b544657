//! The test at the start of a fragment whose code may be out of date.

use super::Point;
use super::assembler::{Assembler, Hole};
use super::plan::{Plan, Planned};
use crate::arena::slot;
use crate::registers::{R11, RAX, Register};

pub fn is_needed(plan: &Plan, least_epoch: u32) -> bool {
    plan.changeable || least_epoch > 0
}

/// Tests that the thread's epoch is late enough, and that changeable code is still the same.
pub fn test(code: &mut Assembler, plan: &Plan, least_epoch: u32) -> Vec<Hole> {
    let mut failures = Vec::new();
    if !is_needed(plan, least_epoch) {
        return failures;
    }
    code.save(RAX);
    code.put(&[&[0x9f, 0x0f, 0x90, 0xc0]]); // lahf; seto al
    code.store(slot::FLAGS, RAX);
    code.state.flags_saved = true;
    if least_epoch > 0 {
        code.with_slot(false, 0x81, Register(7), slot::EPOCH); // cmp
        code.bytes.extend(least_epoch.to_le_bytes());
        failures.push(code.forward(&[0x0f, 0x82], 4)); // jb
    }
    if plan.changeable {
        let bytes: Vec<u8> = plan.instructions.iter().flat_map(Planned::bytes).copied().collect();
        code.set(RAX, plan.steps[0].address);
        let size = [8, 4, 1].into_iter().find(|&size| size <= bytes.len()).unwrap_or(1);
        for offset in (0..bytes.len()).step_by(size).map(|at| at.min(bytes.len() - size)) {
            // cmp [rax+offset], with R11 or with a constant.
            let (opcode, fields, constant): (&[u8], _, _) = match bytes[offset..offset + size]
                .split_first_chunk()
            {
                Some((&word, none)) => {
                    code.set(R11, u64::from_le_bytes(word));
                    (&[0x4c, 0x39], 0x18, none)
                }
                None => {
                    (if size == 1 { &[0x80] } else { &[0x81] }, 0x38, &bytes[offset..offset + size])
                }
            };
            match i8::try_from(offset) {
                Ok(short) => code.put(&[opcode, &[0x40 | fields, short as u8], constant]),
                Err(_) => {
                    code.put(&[opcode, &[0x80 | fields], &(offset as u32).to_le_bytes(), constant])
                }
            }
            failures.push(code.forward(&[0x0f, 0x85], 4)); // jne
        }
        code.load(R11, slot::POSITION);
    }
    restore_flags(code);
    failures
}

/// Sends a thread that fails the test to the gate, at the fragment's `start`.
pub fn fail(code: &mut Assembler, failures: Vec<Hole>, start: u64, gate: usize) {
    if failures.is_empty() {
        return;
    }
    failures.into_iter().for_each(|hole| code.land(hole));
    code.state = Point { saved: R11.bit() | RAX.bit(), flags_saved: true, ..Point::at(start) };
    restore_flags(code);
    code.visit_gate(start, gate);
}

fn restore_flags(code: &mut Assembler) {
    code.load(RAX, slot::FLAGS);
    code.put(&[&[0x04, 0x7f, 0x9e]]); // add al, 0x7f, which overflows if it was 1; sahf
    code.state.flags_saved = false;
    code.restore(RAX);
}
