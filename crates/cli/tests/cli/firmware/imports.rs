//! The traces of Renode, QEMU and Spike, as those programs wrote them and as people save them.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::{need, shared};

use super::{assert_calls, assert_two_tasks};
use crate::support::Lab;

fn lab() -> Result<Lab, String> {
    let lab = Lab::with(&[]);
    lab.run(&format!("ln -s {}/*/*.gz {0}/guests/*.elf .", shared("data/guest")?.display()));
    Ok(lab)
}

#[test]
fn freertos_is_right_from_every_kind_of_trace() {
    let lab = need!(lab());
    let renode = ["pc.bin", "pc.txt", "pcop.bin"]
        .map(|kind| (format!("m3.{kind}.gz --elf m3.elf"), 374_538));
    let qemu = [72, 100]
        .map(|version| (format!("qemu{version}-m3.exec.log.gz --elf m3-semihost.elf"), 374_535));
    for (file, instructions) in renode.into_iter().chain(qemu) {
        assert_two_tasks(&lab, &file);
        let interrupts = lab.report(&format!("{file} --view interrupts"));
        assert_eq!(interrupts.total("instructions"), instructions, "{file}");
        assert_eq!(interrupts.0["warnings"], serde_json::json!([]), "{file}");
        let runs = ["xPortSysTickHandler", "xPortPendSVHandler", "vPortSVCHandler"]
            .map(|handler| interrupts.value(handler, "runs"));
        assert_eq!(runs, [11.0, 11.0, 1.0], "{file}");
    }
}

#[test]
fn bare_programs_give_their_known_counts() {
    let lab = need!(lab());
    for (file, elf) in [
        ("rv32.pcop.mem.bin", "rv32"),
        ("rv32.pcop.mem.txt", "rv32"),
        ("rv64.pcop.bin", "rv64"),
        ("rv64.disasm.txt", "rv64"),
        ("spike-rv32.commits.log", "rv32"),
        ("spike-rv32.l.log", "rv32"),
        ("spike-rv64.l-commits.log", "rv64"),
    ] {
        let file = format!("{file}.gz --elf {elf}.elf");
        assert_calls(
            &lab.report(&format!("{file} --view functions")),
            &[("tail", 300), ("leaf", 300), ("fib", 177), ("on_ecall", 1)],
        );
        assert_eq!(
            lab.report(&format!("{file} --view interrupts")).value("trap", "system_calls"),
            1.0,
            "{file}"
        );
        let folded = lab.folded(&file);
        let is_possible = |stack: &str| {
            stack.starts_with("_start;_start") && !stack.contains("trap")
                || stack.starts_with("interrupt: trap;trap") && !stack.contains("main")
        };
        assert_eq!(folded.count(|stack| !is_possible(stack)), 0, "{file}: {folded:?}");
        if file.contains("mem") || file.contains("commits") {
            let stores =
                lab.report(&format!("{file} --view memory --function fib")).value("sink", "stores");
            assert_eq!(stores, 176.0, "{file}");
            lab.report(&format!("{file} --view tasks")).assert_within(
                "_start",
                "stack_bytes",
                150.0..=400.0,
            );
        }
    }
    assert_calls(&lab.report("a64.pcop.bin.gz --elf a64.elf --view functions"), &[("fib", 177)]);
}

#[test]
fn version_5_of_renodes_format_is_read_and_others_are_named() {
    let lab = need!(lab());
    lab.run("zcat m3.pcop.bin.gz > trace");
    let mut trace = lab.read("trace");
    (trace[7], trace[10]) = (5, 1);
    lab.write("five", &trace);
    assert_two_tasks(&lab, "five --elf m3.elf");
    trace[7] = 9;
    lab.write("nine", &trace);
    let (code, error) = lab.outcome("./coreglass report nine --elf m3.elf");
    assert!(
        code == Some(1) && error.contains("version 9") && error.lines().count() == 1,
        "{error}"
    );
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let lab = need!(lab());
    for (file, elf) in [
        ("rv32.pcop.mem.txt", "rv32"),
        ("spike-rv32.l.log", "rv32"),
        ("qemu72-m3.exec.log", "m3-semihost"),
    ] {
        let clean = lab.run(&format!("zcat {file}.gz"));
        let report = |bytes: &[u8]| {
            lab.write("saved", bytes);
            lab.report(&format!("saved --elf {elf}.elf --view functions"))
        };
        let noisy = clean.lines().enumerate().map(|(index, line)| match index % 500 {
            0 => format!("[INFO] uart: booting at 0x80000000, \x1b[1mcore 0\x1b[0m\n\n{line}  \n"),
            _ => format!("{line}\n"),
        });
        let wide = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved = [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            noisy.collect(),
            clean.trim_end().into(),
            clean.replace(' ', "\u{a0}"),
            clean.replace(' ', "\t"),
            clean.replace("0x", "\x1b[32m0x\x1b[0m"),
        ];
        let latin = clean.bytes().map(|byte| if byte == b' ' { 0xa0 } else { byte }).collect();
        let expected = report(clean.as_bytes());
        for (index, bytes) in
            saved.map(String::into_bytes).into_iter().chain([wide, latin]).enumerate()
        {
            assert_eq!(report(&bytes), expected, "{file}, variant {index}");
        }
    }
}

#[test]
fn a_wrong_or_missing_elf_gives_one_message() {
    let lab = need!(lab());
    for (arguments, cause) in [
        ("m3.pc.bin.gz --elf m3-semihost.elf", "m3-semihost.elf is not the program that ran"),
        ("m3.pcop.bin.gz --elf m3-semihost.elf", "blocks have other code"),
        ("qemu72-m3.exec.log.gz --elf m3.elf", "m3.elf is not the program that ran"),
        ("m3.pc.txt.gz --elf rv32.elf", "ran no address of it"),
        ("rv64.pcop.bin.gz --elf rv32.elf", "it is for 32-bit RISC-V, and the trace is of 64-bit"),
        ("m3.pc.bin.gz", "--elf FILE"),
    ] {
        let (code, error) = lab.outcome(&format!("./coreglass report {arguments}"));
        assert!(
            code == Some(1) && error.contains(cause) && error.lines().count() == 1,
            "{arguments}: {error}"
        );
    }
    lab.report("m3.pcop.bin.gz").assert_warns("give the file that has this code with --elf");
}

#[test]
fn a_trace_that_lacks_its_start_or_its_end_gives_one_warning() {
    let lab = need!(lab());
    let warnings = |script: &str| {
        lab.run(&format!("{script} > part"));
        let report = lab.report("part --elf m3.elf --view functions");
        assert!(report.value("a_leaf", "calls") > 500.0, "{script}");
        Vec::from_iter(
            report.0["warnings"].as_array().unwrap().iter().map(|warning| warning.to_string()),
        )
    };
    for script in [
        "head -c 6000 m3.pc.bin.gz",
        "zcat m3.pcop.bin.gz | head -c 2000003",
        "(zcat m3.pc.txt.gz | head -n 200000; printf 0x1)",
    ] {
        assert!(matches!(&warnings(script)[..], [only] if only.contains("cut short")), "{script}");
    }
    let late = warnings("zcat m3.pc.txt.gz | tail -n +100003");
    assert!(
        matches!(&late[..], [only] if only.contains("found nothing to return from")),
        "{late:?}"
    );
    assert_eq!(
        lab.folded("part --elf m3.elf")
            .count(|stack| stack.ends_with("a_leaf") && stack != "task_a;task_a;a_mid;a_leaf"),
        0
    );
}

/// The trace is QEMU's, written as Renode would: addresses alone, and none of an `ecall`.
#[test]
fn a_yield_that_the_trace_leaves_out_still_ends_a_response() {
    let bench = need!(super::Bench::with_tasks(Board::Riscv32, "-DSCENE=2"));
    let objdump =
        need!(coreglass_testkit::checker("debian/root/usr/bin/riscv64-unknown-elf-objdump"));
    let listing = bench.run(&format!("{} -d app.elf | grep ecall", objdump.display()));
    let log = bench.run(&format!("{} | cut -d / -f 2", bench.single_steps("/dev/stdout")));
    let mut addresses = Vec::new();
    for line in log.lines() {
        if line.contains(' ') {
            _ = addresses.pop()
        } else {
            addresses.push(line.trim_start_matches('0'))
        }
    }
    addresses.retain(|address| address.starts_with('8') && !listing.contains(address));
    bench.write(
        "trace",
        String::from_iter(addresses.iter().map(|address| format!("0x{address}\n"))),
    );
    let (live, imported) = (
        bench.guest("").report("--view tasks"),
        bench.report("trace --elf app.elf --mips 31.25 --view tasks"),
    );
    let worst = live.value("control", "max_ns");
    imported.assert_within("control", "max_ns", worst * 0.99..=worst * 1.01);
}
