//! ELF files, checked against binutils, and damaged.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use coreglass_model::event::{Arch, Cut};
use coreglass_symbols::describe::{Describer, Request};
use coreglass_symbols::elf::{Binary, LineReader};
use coreglass_symbols::unwind::{CodeAt, MAX_FRAMES, Registers, Snapshot, Unwinder};
use coreglass_testkit::{Scratch, checker, installed, need, stdout_of};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

/// Each `ADDRESS <NAME>:` of a disassembly.
fn labels(listing: &str) -> Vec<(u64, &str)> {
    let label = |line| {
        let (address, name) = str::strip_suffix(line, ">:")?.split_once(" <")?;
        Some((u64::from_str_radix(address, 16).ok()?, name))
    };
    listing.lines().filter_map(label).collect()
}

#[test]
fn functions_and_plt_stubs_have_the_names_that_objdump_gives() {
    let native = ("cc".into(), need!(installed("objdump")));
    let arm = (need!(checker("bin/aarch64-cc")), need!(checker("bin/aarch64-objdump")));
    let scratch = Scratch::default();
    for ((compiler, objdump), flags) in
        [(&native, &[][..]), (&native, &["-fcf-protection", "-Wl,-z,ibtplt"]), (&arm, &[])]
    {
        let program = scratch.build_with(compiler, "threads.c", flags);
        let listing = stdout_of(scratch.command(objdump).arg("-d").arg(&program));
        let binary = Binary::open(&program).unwrap();
        let labels = labels(&listing);
        assert!(labels.iter().any(|&(_, name)| name == "pthread_create@plt"));
        for (address, name) in labels.into_iter().filter(|(_, name)| !name.contains(['.', '-'])) {
            assert_eq!(
                binary.symbol(address + 1).map(|symbol| symbol.name).as_deref(),
                Some(name),
                "{flags:?}"
            );
        }
    }
}

#[test]
fn lines_and_inlined_calls_are_those_that_addr2line_gives() {
    let (addr2line, scratch) = (need!(installed("addr2line")), Scratch::default());
    let program = scratch.build("shares", &["-gdwarf-4"]);
    let binary = Binary::open(&program).unwrap();
    let leaf = (0..0x10000)
        .find_map(|address| binary.symbol(address).filter(|symbol| symbol.name == "leaf"))
        .unwrap();
    let rows = LineReader::open(&binary).unwrap().rows(leaf.start..leaf.start + leaf.size);
    assert!(rows.iter().any(|row| row.inlined.len() >= 3));
    for row in rows {
        let output = stdout_of(
            scratch
                .command(&addr2line)
                .args(["-f", "-i", "-e"])
                .arg(&program)
                .arg(format!("{:x}", row.range.start)),
        );
        let theirs: Vec<_> =
            output.lines().map(|line| line.split(" (discriminator").next().unwrap()).collect();
        let names = row.inlined.iter().rev().map(|call| &*call.callee.name).chain(["leaf"]);
        let places =
            [&row.source].into_iter().chain(row.inlined.iter().rev().map(|call| &call.site));
        let ours: Vec<_> = names
            .zip(places)
            .flat_map(|(name, place)| [name.to_owned(), format!("{}:{}", place.file, place.line)])
            .collect();
        assert_eq!(ours, theirs);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_thread_that_has_just_been_made_has_a_whole_stack_and_its_parent_has_not() {
    let (objdump, scratch) = (need!(installed("objdump")), Scratch::default());
    let program = scratch.build_with("cc", "threads.c", &["-static"]);
    let binary = Binary::open(&program).unwrap();
    let listing = stdout_of(scratch.command(&objdump).arg("--disassemble=__clone3").arg(&program));
    let next =
        listing.lines().skip_while(|line| !line.ends_with("syscall")).nth(1).expect(&listing);
    let address = u64::from_str_radix(next.split(':').next().unwrap().trim(), 16).unwrap();
    let cut = |result| {
        let mut registers = Registers::new(Arch::X86_64, address, 0x7000);
        registers.set(0, Some(result));
        let snapshot = Snapshot { registers, stack: Vec::new(), stopped_early: true };
        let code_at = |address| CodeAt::File { key: 1, binary: &binary, address };
        Unwinder::default().unwind(&snapshot, &[], code_at, &mut Vec::new()).cut
    };
    assert_eq!([cut(0), cut(4242)], [Cut::Whole, Cut::UntouchedPage]);
}

#[test]
fn a_damaged_binary_and_a_stack_of_rubbish_give_bounded_answers() {
    let original = std::fs::read(Scratch::default().build("frames", &["-gz"])).unwrap();
    let stack = prop::collection::vec(
        prop_oneof![0x1000..0x1600u64, 0x7000..0x7200u64, any::<u64>()],
        0..64,
    );
    let cases = (any::<[(u8, u32, u8); 4]>(), 0x1000..0x1600u64, stack);
    let outcome = TestRunner::new(coreglass_testkit::seeded(2000)).run(
        &cases,
        |(damages, address, stack)| {
            let mut bytes = original.clone();
            // Only overwriting, because a file whose parts have moved is refused at once.
            damages.into_iter().for_each(|(kind, place, value)| {
                coreglass_testkit::damage(&mut bytes, (2 + kind % 6, place, value))
            });
            let Ok(binary) =
                Binary::parse(bytes.into(), "/nowhere".into(), Arc::default()).map(Arc::new)
            else {
                return Ok(());
            };
            prop_assert!(binary.symbol(address).is_none_or(
                |symbol| symbol.start <= address && address - symbol.start < symbol.size
            ));

            let (mut describer, mut events) = (Describer::default(), Vec::new());
            describer.request(
                Request::File { module: 1, binary: binary.clone(), address, running: true },
                &mut events,
            );
            // One piece for its declaration, and one for its lines.
            (0..2).for_each(|_| describer.work(&mut events));
            prop_assert!(!events.is_empty() && !describer.has_slow_work());

            let stack = stack.iter().flat_map(|word| word.to_le_bytes()).collect();
            let snapshot = Snapshot {
                registers: Registers::new(Arch::host(), address, 0x7000),
                stack,
                stopped_early: false,
            };
            let code_at = |address| {
                if address < 0x2000 {
                    CodeAt::File { key: 1, binary: &binary, address }
                } else {
                    CodeAt::Nothing
                }
            };
            let mut frames = Vec::new();
            let unwound = Unwinder::default().unwind(&snapshot, &[], code_at, &mut frames);
            prop_assert!(frames[0] == address && frames.iter().all(|&frame| frame < 0x2000));
            prop_assert_eq!(frames.len() == MAX_FRAMES, unwound.cut == Cut::TooDeep);
            Ok(())
        },
    );
    outcome.unwrap();
}
