//! Perf maps and jitdump files, as they are while being written and as people save them.
#![allow(clippy::unwrap_used)]

use std::os::unix::fs::FileExt;

use coreglass_symbols::jit::{JitFile, JitFunction};
use proptest::prelude::*;

/// Reads the file once when `split` bytes have been written, and again when all have.
fn read(mut reader: JitFile, bytes: &[u8], split: usize) -> Vec<JitFunction> {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&bytes[..split], 0).unwrap();
    let early = reader.read_new(&file, false);
    file.write_all_at(bytes, 0).unwrap();
    [early, reader.read_new(&file, true)].concat()
}

fn summary(functions: &[JitFunction]) -> Vec<String> {
    functions
        .iter()
        .map(|JitFunction { symbol, .. }| {
            format!("{:x} {:x} {}", symbol.start, symbol.size, symbol.name)
        })
        .collect()
}

/// Lines in `file` for a function, the function, a kind from the future, and the function's move.
fn jitdump(file: &str) -> Vec<u8> {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let record = |kind: u64, body: Vec<u8>| {
        [words(&[kind | (16 + body.len() as u64) << 32, 55]), body].concat()
    };
    [
        // Signed as V8 does, whose lines are 64 bytes late.
        words(&[0x1_4a69_5444, 40, 0xdead_beef, 0, 0]),
        record(
            2,
            [
                words(&[0x100, 2, 0x140, 7]),
                format!("{file}\0").into(),
                words(&[0x141, 9]),
                b"\xff\0".into(),
            ]
            .concat(),
        ),
        record(0, [words(&[0, 0x100, 0x100, 2, 1]), b"f a.js:7\0\x90\xc3".into()].concat()),
        record(77, vec![1, 2, 3]),
        record(1, words(&[0, 0x200, 0x100, 0x200, 2, 1])),
    ]
    .concat()
}

#[test]
fn a_jitdump_reads_the_same_wherever_its_writer_had_got_to() {
    let bytes = jitdump("a.js");
    for split in 0..bytes.len() {
        let functions = read(JitFile::jitdump(), &bytes, split);
        assert_eq!(summary(&functions), ["100 2 f a.js:7", "200 2 f a.js:7"]);
        let JitFunction { code, time_ns, rows, .. } = &functions[0];
        let lines: Vec<_> =
            rows.iter().map(|row| (row.range.start, &*row.source.file, row.source.line)).collect();
        assert_eq!(
            (&code[..], *time_ns, &lines[..]),
            (&[0x90, 0xc3][..], 55, &[(0x100, "a.js", 7), (0x101, "a.js", 9)][..])
        );
    }
}

#[test]
fn bytes_of_a_pointer_are_no_files_name_even_if_they_read_as_text() {
    for (file, lines) in [("\u{713}", 0), ("Q7", 0), ("s", 0), ("/app/inlined.js", 2)] {
        assert_eq!(read(JitFile::jitdump(), &jitdump(file), 0)[0].rows.len(), lines, "{file}");
    }
}

#[test]
fn a_perf_map_reads_the_same_however_it_was_saved() {
    let marked = "\u{feff}0x7F00  0X1A\tJS:*ƒ a.js:1 \r\n\r\nwarning: not an entry\r\n8f00 2 g";
    let saved = [
        "7f00 1a JS:*ƒ a.js:1\n8f00 2 g\n",
        marked,
        "7f00 1a JS:*ƒ a.js:1\r8f00 2 g\r1 0 empty\rffffffffffffffff 9 past the end\r",
        "7f00\u{a0}1a\u{a0}JS:*ƒ a.js:1\n\x1b[32m8f00\x1b[0m 2 g\x1b[K\n",
    ];
    let stray = b"7f00\xa01a\xa0JS:*\xc6\x92 a.js:1\n8f00 2 g\0\0\n".into();
    let wide = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in saved.map(Vec::from).into_iter().chain([wide, stray]) {
        for split in 0..bytes.len() {
            assert_eq!(
                summary(&read(JitFile::perf_map(), &bytes, split)),
                ["7f00 1a JS:*ƒ a.js:1", "8f00 2 g"]
            );
        }
    }
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(1000))]

    #[test]
    fn damage_gives_only_functions_that_make_sense(damages: [(u8, u32, u8); 2], text in "[0-9a-fx \r\n]{0,80}") {
        let mut bytes = jitdump("a.js");
        damages.into_iter().for_each(|damage| coreglass_testkit::damage(&mut bytes, damage));
        for JitFunction { symbol, rows, .. } in [read(JitFile::jitdump(), &bytes, 0), read(JitFile::perf_map(), text.as_bytes(), 0)].concat() {
            let end = symbol.start.checked_add(symbol.size).filter(|&end| end > symbol.start).unwrap();
            prop_assert!(rows.iter().all(|row| symbol.start <= row.range.start && row.range.end <= end));
        }
    }
}
