//! Checks our table of Zydis's names against Zydis. With `REWRITE=1` it writes the table instead.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use coreglass_isa::{Instruction, decode};
use coreglass_model::event::Arch::X86_64;
use coreglass_symbols::elf::Binary;
use coreglass_testkit::{Scratch, checker, need, stdout_of};
use coreglass_watch::names::process_watch::{Field, table_key};

const FIELDS: [Field; 3] = [Field::Category, Field::Extension, Field::Mnemonic];
const HEADER: &str = "\
# The names that Zydis 4.0 (MIT) gives to instructions, as written by tests/zydis.rs.
# After the lists, a line is: our extension, Zydis's category and extension, and our mnemonics,
# each with a width if the line is for that alone, and with Zydis's mnemonic if that differs.
";

type Encoding = [u8; 16];

/// Every opcode of every map, under every prefix, width and length, with each form of ModRM.
fn encodings() -> Vec<Encoding> {
    let mut heads: Vec<Vec<u8>> = Vec::new();
    for (kind, wide) in (0..4).flat_map(|kind| [(kind, 0), (kind, 0x80)]) {
        let prefixes = [
            [&[][..], &[0x66], &[0xf3], &[0xf2]][usize::from(kind)],
            &[0x48][..usize::from(wide > 0)],
        ];
        heads.extend(
            [&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]]
                .map(|map| [&prefixes.concat(), map].concat()),
        );
        for (escape, map) in [(0xc4, 1), (0xc4, 2), (0xc4, 3), (0x8f, 8), (0x8f, 9), (0x8f, 10)] {
            heads.extend(
                [0x78, 0x7c, 0x50].map(|rest| vec![escape, 0xe0 | map, wide | rest | kind]),
            );
        }
        for map in [1, 2, 3, 5, 6] {
            heads.extend(
                [0x09, 0x29, 0x49, 0x08, 0x48]
                    .map(|rest| vec![0x62, 0xf0 | map, wide | 0x7c | kind, rest]),
            );
        }
    }
    // Their last byte is the opcode.
    heads.push(vec![0x0f, 0x0f, 0xc1]);
    heads.push(vec![0x67]);
    let mut all = Vec::new();
    for (head, opcode) in heads.iter().flat_map(|head| (0..=255).map(move |opcode| (head, opcode)))
    {
        let is_legacy = !matches!(head[..], [0xc4 | 0x8f | 0x62, ..]);
        let registers = (0xc0..=0xff).filter(|modrm| is_legacy || modrm & 7 == 3 || *modrm == 0xc0);
        for modrm in (0..8).map(|register| register << 3 | 4).chain(registers) {
            let mut bytes = [0; 16];
            bytes[..head.len() + 3].copy_from_slice(&[head, &[opcode, modrm, 0x38][..]].concat());
            if let Some(instruction) = decode(X86_64, &bytes, 0) {
                bytes[instruction.length.into()..].fill(0);
                all.push(bytes);
            }
        }
    }
    all.dedup();
    all
}

/// Zydis's three lists, and each instruction with Zydis's names for it.
fn ask_zydis(compiler: &Path, encodings: &[Encoding]) -> (Vec<String>, Vec<(Instruction, String)>) {
    let scratch = Scratch::default();
    scratch.build_with(compiler, "zydis.c", &[]);
    fs::write(scratch.path("input"), encodings.as_flattened()).unwrap();
    let output = stdout_of(&mut scratch.shell("./zydis < input"));
    let mut lines = output.lines().map(str::to_owned);
    let lists = lines.by_ref().take(3).collect();
    (lists, encodings.iter().map(|bytes| decode(X86_64, bytes, 0).unwrap()).zip(lines).collect())
}

fn table(lists: &[String], answers: &[(Instruction, String)]) -> String {
    let mut votes: BTreeMap<_, BTreeMap<&str, u32>> = BTreeMap::new();
    for (ours, names) in answers.iter().filter(|(_, names)| !names.starts_with("INVALID")) {
        for width in ["", ours.width.name()] {
            *votes
                .entry((ours.extension, table_key(ours), width))
                .or_default()
                .entry(names)
                .or_default() += 1;
        }
    }
    let winner =
        |key| votes[&key].iter().max_by_key(|&(_, count)| count).map(|winner| *winner.0).unwrap();
    let mut groups: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for &(own, key, width) in votes.keys() {
        let names = winner((own, key, width));
        let (group, mnemonic) = names.rsplit_once(' ').unwrap();
        let word = if width.is_empty() { key.into() } else { format!("{key}@{width}") };
        let word = if key == mnemonic { word } else { format!("{word}={mnemonic}") };
        if width.is_empty() || names != winner((own, key, "")) {
            groups.entry(format!("{own} {group}")).or_default().push(word);
        }
    }
    let lists = ["categories", "extensions", "mnemonics"].into_iter().zip(lists);
    let lists = lists.map(|(head, list)| (head.into(), list.split(' ').map(Into::into).collect()));
    let lines = |(head, words): (String, Vec<String>)| {
        String::from_iter(words.chunks(12).map(|words| format!("{head}: {}\n", words.join(" "))))
    };
    String::from_iter([HEADER.into()].into_iter().chain(lists.chain(groups).map(lines)))
}

/// How often we differ from Zydis, by its names and ours.
fn differences(answers: &[(Instruction, String)]) -> BTreeMap<(&str, String), usize> {
    let mut found = BTreeMap::new();
    for (instruction, theirs) in answers {
        let ours = FIELDS.map(|field| field.of(X86_64, instruction)).join(" ");
        if ours != *theirs {
            *found.entry((theirs.as_str(), ours)).or_default() += 1;
        }
    }
    found
}

#[test]
fn every_opcode_has_the_names_that_zydis_gives() {
    let (lists, answers) = ask_zydis(&need!(checker("bin/cc-zydis")), &encodings());
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/names/zydis.txt");
    if std::env::var_os("REWRITE").is_some() {
        return fs::write(path, table(&lists, &answers)).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == table(&lists, &answers), "the table is stale");
    assert_eq!(FIELDS.map(|field| field.names(X86_64).join(" ")), lists[..]);
    let mut differences = differences(&answers);
    differences.retain(|(theirs, _), _| !theirs.starts_with("INVALID"));
    // Our decoder takes MPX, which no CPU runs any more, for no-ops, and has its own names for reserved hints.
    differences
        .retain(|(_, ours), _| !ours.starts_with("WIDENOP") && !ours.ends_with(" prefetchw"));
    assert_eq!(differences, BTreeMap::new());
}

#[cfg(target_arch = "x86_64")]
#[test]
fn so_has_every_instruction_of_the_c_library() {
    let compiler = need!(checker("bin/cc-zydis"));
    let scratch = Scratch::default();
    let program = Binary::open(&scratch.build("threads", &["-static"])).unwrap();
    let mut encodings = Vec::new();
    for (_, range) in program.functions_where(|_| Some(())) {
        for instruction in
            coreglass_isa::decode_all(X86_64, program.code(range.clone()), range.start)
        {
            encodings.extend(Encoding::try_from(
                program.code(instruction.address..instruction.address + 16),
            ));
        }
    }
    assert!(encodings.len() > 100_000);
    assert_eq!(differences(&ask_zydis(&compiler, &encodings).1), BTreeMap::new());
}
