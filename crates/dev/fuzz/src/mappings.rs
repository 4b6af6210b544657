//! The memory that a target shares with its recorder, and may scribble on.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use coreglass_guest::program::Program;
use coreglass_guest::qemu::shared::Shared;
use coreglass_heap::{Kind, Log};
use coreglass_model::event::Arch;
use coreglass_model::steps::MAX_UNPACKED;
use coreglass_symbols::data::Heap;
use coreglass_symbols::elf::Binary;

/// The first four bytes are the state of the first chunk, and the rest is that chunk.
pub fn heap_log(bytes: &[u8]) {
    const TICKETS: u64 = 32;
    const STATES: u64 = 64;
    const FIRST_CHUNK: u64 = 32 << 10;
    let Some((state, chunk)) = bytes.split_at_checked(4) else { return };
    let (mut log, file) = Log::create(coreglass_heap::Purpose::Sites, false).unwrap();
    file.write_all_at(&[0xff; 8], TICKETS).unwrap();
    let mut heap = Heap::default();
    // The second round rewrites a chunk that has been read in part.
    for chunk in [chunk, &chunk[chunk.len() / 2..]] {
        file.write_all_at(state, STATES).unwrap();
        file.write_all_at(chunk, FIRST_CHUNK).unwrap();
        log.drain(|entry| {
            match entry.kind {
                Kind::Freed => heap.free(entry.address),
                kind => heap.allocate(
                    entry.address,
                    entry.size,
                    entry.caller.0 as u16,
                    kind == Kind::Sampled,
                ),
            }
            for address in [entry.address, entry.stack_pointer] {
                heap.find(address, &mut (0..u64::MAX));
            }
        });
    }
}

/// The bytes are the header, and then both the first CPU's stage and the ring of notes.
pub fn plugin_log(bytes: &[u8], guest: Arc<Binary>) {
    const HEADER: usize = 288;
    const FIRST_STAGE: u64 = 4096;
    const KERNEL_CODE: u64 = 1 << 20;
    let Some((header, rest)) = bytes.split_at_checked(HEADER) else { return };
    let shared = Shared::new(0).unwrap();
    let notes = shared.file.metadata().unwrap().len() - KERNEL_CODE - MAX_UNPACKED as u64;
    for (part, offset) in [(header, 0), (rest, FIRST_STAGE), (rest, notes)] {
        shared.file.write_all_at(part, offset).unwrap();
    }
    let arch = [Arch::Riscv32, Arch::Arm, Arch::Aarch64, Arch::X86_64][rest.len() % 4];
    let mut program = Program::new(arch, &[guest]);
    shared.read(&mut program, &mut Vec::new());
    shared.leftovers().for_each(drop);
    let _ = (program.misfit(), shared.marks_cuts(), shared.limit());
}
