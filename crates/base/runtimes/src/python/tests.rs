//! An interpreter's structures, made up in our own memory, whole and then damaged.

use coreglass_linux::system::thread_id;
use proptest::prelude::*;

use super::*;

/// Where each structure is in the memory.
const RUNTIME: usize = 0;
const INTERPRETER: usize = 100;
const THREAD: usize = 200;
const FRAMES: [usize; 2] = [400, 500];
const CODE: usize = 600;
const CLASS: usize = 900;
const TEXT: usize = 1000;
const TABLE: usize = 1100;
const CFRAME: usize = 1200;
const ENTRY: usize = 1300;
const SIZE: usize = 1400;

/// Python 3.12 in a function `f`, of line 7, that has called itself from line 9 and is now at line 8.
fn made_up() -> Vec<u8> {
    let (build, mut bytes) = (Build::fixed(12).unwrap(), vec![0; SIZE]);
    let base = bytes.as_ptr() as usize;
    let instructions = CODE + build.code_instructions as usize;
    let pointers = [
        (RUNTIME, build.runtime_interpreters, INTERPRETER),
        (INTERPRETER, build.interpreter_threads, THREAD),
        (THREAD, build.thread_frame, CFRAME),
        (CFRAME, 0, FRAMES[0]),
        (FRAMES[0], build.frame_previous, FRAMES[1]),
        (FRAMES[1], build.frame_previous, ENTRY),
        (FRAMES[0], build.frame_code, CODE),
        (FRAMES[1], build.frame_code, CODE),
        (FRAMES[0], build.frame_instruction, instructions),
        (FRAMES[1], build.frame_instruction, instructions + 2),
        (CODE, build.object_type, CLASS),
        (CODE, build.code_name, TEXT),
        (CODE, build.code_file, TEXT),
        (CODE, build.code_lines, TABLE),
        (CLASS, build.type_name, CLASS + 40),
    ];
    let mut put = |structure: usize, field: u32, value: &[u8]| {
        bytes[structure + field as usize..][..value.len()].copy_from_slice(value)
    };
    pointers
        .into_iter()
        .for_each(|(structure, field, to)| put(structure, field, &(base + to).to_le_bytes()));
    put(ENTRY, build.frame_owner, &[3]);
    put(CODE, build.code_first_line, &[7]);
    put(CLASS, 40, b"code");
    put(TEXT, build.text_length, &[1]);
    put(TEXT, build.text_state, &[0b110_0100]);
    put(TEXT, build.text_data, b"f");
    put(TABLE, build.bytes_size, &[6]);
    put(TABLE, build.bytes_data, &[0xd8, 0, 0, 0xd8, 0, 0]);
    bytes
}

fn calls(bytes: &[u8]) -> Calls {
    let base = bytes.as_ptr() as u64;
    Interpreter::new(Build::fixed(12).unwrap(), base).calls(thread_id(), base + CFRAME as u64)
}

#[test]
fn whole_structures_give_their_calls_and_a_circle_gives_none() {
    let mut bytes = made_up();
    let [Evaluation { anchor, calls: found }] = &calls(&bytes).unwrap()[..] else { panic!() };
    assert_eq!(*anchor, Some(bytes.as_ptr() as u64 + ENTRY as u64));
    let found = Vec::from_iter(
        found.iter().map(|(function, line)| (function.name.as_str(), function.lines, *line)),
    );
    assert_eq!(found, [("f", [7, 9], 8), ("f", [7, 9], 9)]);
    bytes.copy_within(CFRAME..CFRAME + 8, FRAMES[1] + 8);
    assert_eq!(calls(&bytes), Ok(Vec::new()));
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(512))]

    #[test]
    fn damaged_structures_give_a_bounded_answer(
        changes in prop::collection::vec((0..SIZE - 8, prop_oneof![Just(u64::MAX), 0..SIZE as u64, any::<u64>()]), 1..40),
    ) {
        let mut bytes = made_up();
        let base = bytes.as_ptr() as u64;
        for (at, value) in changes {
            let value = if value < SIZE as u64 { base + value } else { value };
            bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
        }
        let all = Vec::from_iter(calls(&bytes).into_iter().flatten().flat_map(|evaluation| evaluation.calls));
        prop_assert!(all.len() <= MAX_FRAMES + 1);
        for (function, line) in all {
            prop_assert!(function.name.chars().count() <= 1024);
            prop_assert!((function.lines[0]..=function.lines[1]).contains(&line));
        }
    }
}
