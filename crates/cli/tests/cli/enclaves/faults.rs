//! Crashes, loss, and files as people save them.

use coreglass_testkit::{damage, need};

use super::{KNOWN, lab};
use crate::support::Running;

#[test]
fn an_abort_keeps_its_status_and_every_call() {
    let lab = need!(lab());
    for (start, file) in [
        ("./coreglass record -q --enclave", ""),
        ("LD_PRELOAD=$(./coreglass hook)", "out-*.enclave"),
    ] {
        assert_eq!(lab.run(&format!("{start} ./app 'C 20000*a(x) b(y(k))'; echo $?")), "134\n");
        let calls = lab.report(&format!("--view enclave {file}"));
        assert_eq!(
            calls.lines(&["name", "calls", "open"]),
            ["ecall_a 20000 0", "ecall_b 1 1", "ocall_x 20000 0", "ocall_y 1 1"]
        );
        calls.assert_warns("2 open calls");
    }
    assert_eq!(
        lab.report("--view enclave --by signal").lines(&["name", "fatal"]),
        ["SIGABRT true"]
    );
}

#[test]
fn a_full_log_is_counted_as_loss_and_holds_nothing_up() {
    let lab = need!(lab());
    let mut recorder = Running::start(
        &mut lab.shell("exec ./coreglass record -q --enclave ./app 'C r 20000000*a r 1000*b'"),
    );
    recorder.line();
    recorder.signal("STOP");
    recorder.send_byte();
    recorder.line();
    recorder.signal("CONT");
    crate::support::eventually(|| lab.report("").total("lost") > 0);
    recorder.send_byte();
    assert_eq!(recorder.exit_code(), Some(0));
    let calls = lab.report("--view enclave");
    calls.assert_warns("the hook's log was full");
    let kept = calls.sum(|_| true, "calls") - calls.sum(|_| true, "open");
    // The total of lost records has samples too.
    let lost = coreglass_model::units::grouped(20_001_000 - kept as u64);
    calls.assert_warns(&format!("lost {lost} records of enclave calls"));
    assert!(calls.value("ecall_b", "calls") > 500.0, "it recovers");
    lab.report("--view advice").assert_warns("calls are missing");
}

#[test]
fn a_program_with_no_enclave_is_told_so() {
    let lab = need!(lab());
    for (options, cause) in
        [("--enclave", "no enclave was made"), ("", "use coreglass record --enclave")]
    {
        let (code, error) =
            lab.record(&format!("{options} ./app ''")).outcome("./coreglass report --view enclave");
        assert!(code == Some(1) && error.contains(cause), "{error}");
    }
    let (code, error) = lab.outcome("rm enclave; ./coreglass record --enclave ./app C");
    assert!(
        code == Some(1) && error.contains("an enclave could not be made (status 0x200f)"),
        "{error}"
    );
}

#[test]
fn settings_read_the_same_however_they_are_saved() {
    let lab = need!(lab());
    lab.run("./coreglass hook -o hook.so");
    let utf16 =
        Vec::from_iter("\u{feff}Benchmode=true\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    let texts: [(&[u8], bool); 5] = [
        (b"Benchmode=true", false),
        (b"\xef\xbb\xbf# speed\r\n\r\n  benchMODE = TRUE ; no file\r\n", false),
        (&utf16, false),
        (b"#Benchmode=true\n", true),
        (b"Benchmode=false\n", true),
    ];
    for (text, has_file) in texts {
        lab.write(".sgxperf", text);
        assert_eq!(lab.outcome("LD_PRELOAD=./hook.so ./app 'C a'"), (Some(0), String::new()));
        assert_eq!(lab.outcome("rm out-*.enclave").0 == Some(0), has_file);
    }
    lab.write(".sgxperf", "\nCountAXE=true\n");
    lab.play("C a").report("--view enclave").assert_warns(".sgxperf:2: unknown key \"CountAXE\"");
}

#[test]
fn a_damaged_log_or_database_is_read_or_refused() {
    let lab = need!(lab());
    lab.run(&format!("LD_PRELOAD=$(./coreglass hook) ./app '{KNOWN}' && mv out-*.enclave log"));
    lab.run("./coreglass export log --to sgx-perf -o database");
    for file in ["log", "database"] {
        for round in 0..40u32 {
            let mut bytes = lab.read(file);
            // The notes are at the start of the second of a log's three blocks.
            let place = if round % 2 == 0 {
                u32::MAX / 3 + round * 600_000
            } else {
                round.wrapping_mul(0x9e37_79b9)
            };
            damage(&mut bytes, (round as u8 / 2, place, (round * 37) as u8));
            lab.write("damaged", bytes);
            let (code, error) = lab.outcome("./coreglass report damaged > /dev/null");
            assert!(
                code == Some(0) || (code == Some(1) && error.contains("cannot read damaged: ")),
                "{error}"
            );
        }
    }
}
