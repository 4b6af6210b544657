//! Where names come from, and that they stay with the recording.

use std::fmt::Write;

use coreglass_testkit::{Scratch, installed, need, stdout_of};

use crate::support::Lab;

#[test]
fn cpp_and_rust_names_are_readable() {
    let lab = Lab::with(&[]);
    lab.build_with(need!(installed("c++")), "names.cpp", &[]);
    assert_eq!(
        lab.record("-- ./names").report("--view functions").names()[0],
        "geometry::Mesh<int>::refine"
    );
    for mangling in [&[][..], &["-Csymbol-mangling-version=v0"]] {
        let mut rustc = std::process::Command::new("rustc");
        stdout_of(
            rustc
                .args(["-O", "-g", "-Dwarnings"])
                .args(mangling)
                .arg(Scratch::source("names.rs"))
                .arg("-o")
                .arg(lab.path("names")),
        );
        lab.record("-- ./names")
            .folded("")
            .assert_most(0.9, &[";names::main;", "names::Mesh", "::refine;names::mix"]);
    }
}

#[test]
fn a_separate_debug_file_is_found_by_its_link_and_never_if_it_is_another_build() {
    let lab = Lab::with(&[]);
    let split = "mkdir -p .debug && objcopy --only-keep-debug --compress-debug-sections shares .debug/shares.dbg \
        && strip shares && objcopy --add-gnu-debuglink=.debug/shares.dbg shares";
    for build_id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        lab.build("shares", &[build_id]);
        lab.run(split);
        lab.record("-- ./shares 150")
            .folded("")
            .assert_most(0.6, &[";main;heavy;leaf;inlined_work"]);

        lab.run("mv shares first");
        lab.build("shares", &[build_id, "-O1"]);
        lab.run(split);
        assert_eq!(
            lab.record("-- ./first 100").folded("").count(|stack| stack.contains("heavy")),
            0
        );
    }
}

#[test]
fn debug_files_are_found_by_build_id_and_inside_the_binary() {
    let lab = Lab::with(&[]);
    lab.build("shares", &["-Wl,--build-id=0xabcdef01"]);
    lab.run("mkdir -p cache/abcdef01 && objcopy --only-keep-debug shares cache/abcdef01/debuginfo && strip shares");
    lab.run("DEBUGINFOD_CACHE_PATH=$PWD/cache ./coreglass record -q -- ./shares 150");
    lab.folded("").assert_most(0.6, &[";heavy;leaf;inlined_work"]);

    need!(installed("xz"));
    lab.run("objcopy -g cache/abcdef01/debuginfo small && xz small && objcopy --add-section .gnu_debugdata=small.xz shares");
    lab.record("-- ./shares 150").folded("").assert_most(0.6, &[";main;heavy;leaf"]);
}

#[test]
fn a_stripped_program_still_has_functions_and_gets_names_from_elf() {
    let lab = Lab::with(&["shares", "loops"]);
    let address =
        lab.run("strip -o stripped shares && nm shares | sed -n 's/^0*\\(.*\\) T leaf$/\\1/p'");
    let report = lab.record("-- ./stripped 300").report("--view functions");
    assert_eq!(report.names()[0], format!("stripped+0x{}", address.trim()));
    assert!(report.total("unnamed_samples") > 200);

    lab.folded("--elf shares").assert_most(0.6, &[";main;heavy;leaf;inlined_work"]);
    assert!(!lab.report("--elf shares").warns("stripped:"));
    lab.report("--elf loops").assert_warns("loops was not used");
}

#[test]
fn a_recording_needs_no_binary_afterwards() {
    let lab = Lab::with(&["shares"]);
    lab.record("-- ./shares 200");
    let views = || {
        ["functions", "functions --by line", "mix --by mnemonic"]
            .map(|view| lab.report(&format!("--view {view}")))
    };
    let before = views();
    assert!(before[1].names()[0].starts_with("shares.c:") && before[2].names().len() > 2);
    lab.build("loops", &[]);
    lab.run("mv loops shares");
    assert_eq!(views(), before);
}

#[test]
fn a_program_that_is_overwritten_during_the_recording_keeps_each_version_apart() {
    let lab = Lab::with(&[]);
    for program in ["shares", "threads"] {
        lab.build(program, &["-Wl,--build-id=none"]);
    }
    let script = "cp shares app; ./app 300; sleep 1; cat threads > app; ./app named app 300; sleep 1; : > app";
    let report = lab.record(&format!("-- sh -c '{script}'")).report("--view functions --no-inline");
    report.assert_within("leaf", "self_share", 0.35..=0.65);
    report.assert_within("busy", "self_share", 0.35..=0.65);
}

#[test]
fn a_program_in_another_mount_namespace_is_read_through_its_own_root() {
    let lab = Lab::with(&["shares", "loops"]);
    let unshare = if coreglass_testkit::is_root() { "unshare -m" } else { "unshare -rm" };
    need!(if lab.outcome(&format!("{unshare} true")).0 == Some(0) {
        Ok(())
    } else {
        Err("no mount namespace can be made".to_owned())
    });
    // At the same path outside is another program.
    lab.run("mkdir box && cp loops box/app");
    lab.record(&format!(
        "-- {unshare} sh -c 'mount -t tmpfs none box && cp shares box/app && box/app 500'"
    ));
    lab.folded("").assert_most(0.6, &["app;_start", ";main;heavy;leaf;inlined_work"]);
}

#[test]
fn a_million_symbols_fit_under_a_memory_limit() {
    let lab = Lab::with(&[]);
    let mut assembly = String::from(".section .note.GNU-stack,\"\"\n.text\n");
    for number in 0..1_000_000 {
        writeln!(assembly, "generated_{number}: ret").unwrap();
    }
    lab.write("many.s", assembly);
    lab.run("cc -c many.s");
    lab.build("shares", &["many.o"]);
    lab.run("ulimit -d 150000 && ./coreglass record -q -- ./shares 300");
    lab.folded("").assert_most(0.6, &[";main;heavy;leaf"]);
}
