//! A recording of each format version, which must open whole for ever.

use crate::support::Lab;

/// It is of `sh -c './shares 300; ./threads lock 400'`, on x86-64.
#[test]
fn version_1_opens_whole() {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1.rec"));
    assert_eq!(
        lab.run("./coreglass export --to folded"),
        include_str!("../recordings/version-1.folded")
    );
    let lines = lab.report("--view functions --by line");
    assert_eq!(lines.names()[0], "shares.c:7");
    assert!(!lines.warns("skipped") && !lines.warns("incomplete"));
    lab.report("--view mix --by mnemonic").assert_within("imul", "share", 0.19..=0.21);
    let waits = lab.report("--view off-cpu --by stack");
    assert!(waits.sum(|stack| stack.contains("wait_for_lock"), "blocked_ns") > 3.9e8);
}

/// They are of a program with no C library, which calls `fibonacci(12)`, runs two versions of
/// generated code at one address, and then reads address 0.
#[test]
fn traces_of_version_1_open_whole() {
    let lab = Lab::with(&[]);
    lab.write("counts.rec", include_bytes!("../recordings/version-1-counts.rec"));
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-trace.rec"));
    assert_eq!(
        lab.run("./coreglass export --to folded"),
        include_str!("../recordings/version-1-trace.folded")
    );
    assert!(lab.report("").names()[0].ends_with("was killed by SIGSEGV at address 0x0"));
    assert!(lab.report("--view calls").value("fibonacci", "max_ns") > 0.0);
    for file in ["coreglass.rec", "counts.rec"] {
        assert_eq!(
            lab.report(&format!("{file} --view functions")).value("fibonacci", "calls"),
            465.0
        );
        let mix = lab.report(&format!("{file} --view mix --by mnemonic"));
        assert_eq!(["stc", "clc"].map(|mnemonic| mix.value(mnemonic, "instructions")), [1.0; 2]);
        assert!(!mix.warns("skipped") && !mix.warns("incomplete") && !mix.warns("gap"));
    }
}

/// They are of a child that copies 1,000 or 5,000 bytes with `rep movsb`, and exits with status 3.
#[test]
fn rounds_endings_and_identities_of_version_1_open_whole() {
    let lab = Lab::with(&[]);
    lab.write("old", include_bytes!("../recordings/version-1-rounds-counts.rec"));
    lab.write("new", include_bytes!("../recordings/version-1-rounds.rec"));
    let calls = lab.report("new --view functions");
    assert_eq!(
        ["copy(short int)", "copy(long int)"].map(|name| calls.value(name, "calls")),
        [1.0; 2]
    );
    let (code, error) =
        lab.outcome("./coreglass diff old new --fail-above 2% --function 'copy(long int)'");
    assert!(code == Some(3) && error.contains("from 1,005 to 5,005"), "{error}");
}

/// One is of `sharing false plain 60` and `objects three 150`, with the working set. The other is a
/// trace of a program that reads 64 KiB twice.
#[test]
fn memory_recordings_of_version_1_open_whole() {
    let lab = Lab::with(&[]);
    lab.write("simulated.rec", include_bytes!("../recordings/version-1-simulated.rec"));
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-memory.rec"));
    let (sampled, simulated) =
        (lab.report("--view memory"), lab.report("simulated.rec --view memory"));
    assert_eq!(["loads", "stores"].map(|key| sampled.value("counters", key)), [106.0, 24.0]);
    assert_eq!(sampled.value("heap: three (objects.c:37)", "loads"), 38.0);
    assert_eq!(lab.report("--view sharing").rows()[0]["kind"], "false");
    assert_eq!(lab.report("--view working-set").value("objects", "peak_pages"), 1029.0);
    assert_eq!(
        ["loads", "l1_misses", "last_level_misses"].map(|key| simulated.value("words", key)),
        [16384.0, 2048.0, 1024.0]
    );
    for report in [sampled, simulated] {
        assert!(!report.warns("skipped") && !report.warns("incomplete"));
    }
}

/// It is the same trace, through the decoder for a CPU's own packets.
#[test]
fn a_trace_by_intel_pt_of_version_1_opens_whole() {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-intel-pt.rec"));
    let calls = lab.report("--view calls");
    assert!(
        calls.method().contains("Intel PT")
            && !calls.warns("skipped")
            && !calls.warns("incomplete")
    );
    assert_eq!(calls.value("fibonacci", "calls"), 465.0);
    assert!(calls.value("fibonacci", "max_ns") > 0.0);
}

/// It is of Intel's SDK in simulation: four threads that each take a lock 25 times.
#[test]
fn enclave_calls_of_version_1_open_whole() {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-enclave.rec"));
    lab.write("out-1.enclave.gz", include_bytes!("../recordings/version-1.enclave.gz"));
    for file in ["coreglass.rec", "out-1.enclave.gz"] {
        let report = |view: &str| lab.report(&format!("{file} --view {view}"));
        let calls = report("enclave");
        assert_eq!(
            ["ecall_lock", "ocall_sleep"].map(|name| calls.value(name, "calls")),
            [100.0; 2]
        );
        assert!(!calls.warns("skipped") && !calls.warns("incomplete") && !calls.warns("no end"));
        assert_eq!(report("enclave --by thread").value("worker-3", "ecalls"), 25.0);
        assert_eq!(report("enclave --by wait").value("ecall_lock", "waits"), 99.0);
        assert!(report("working-set").value("enclave.signed.so", "pages") > 10.0);
    }
}

/// It is of the logger in `examples/firmware-regression`, with 300 rounds.
#[test]
fn a_guest_of_version_1_opens_whole() {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-guest.rec"));
    let functions = lab.report("--view functions");
    assert_eq!(
        (functions.value("filter", "calls"), &functions.0["warnings"]),
        (300.0, &serde_json::json!([]))
    );
    assert_eq!(
        lab.report("--view interrupts").value("on_tick", "runs"),
        functions.value("crc", "calls")
    );
    assert!(lab.report("--view memory").value("readings", "loads") >= 300.0 * 256.0);
}

/// It is of a program with no C library, which calls `even` and `odd` in turn through a pointer, 3 million times in all.
#[test]
fn tokens_of_version_1_open_whole() {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-tokens.rec"));
    let functions = lab.report("--view functions");
    assert_eq!(["even", "odd"].map(|name| functions.value(name, "calls")), [1.5e6; 2]);
    assert!(
        !functions.warns("skipped") && !functions.warns("incomplete") && !functions.warns("gap")
    );
}

/// It is of a program that calls `fibonacci` of 3, of 12 between two client requests, and of 5.
#[test]
fn regions_of_version_1_open_whole() {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-regions.rec"));
    let [whole, region] =
        ["", "--region twelve"].map(|filter| lab.report(&format!("--view functions {filter}")));
    assert_eq!([&whole, &region].map(|report| report.value("fibonacci", "calls")), [485.0, 465.0]);
    assert!(
        whole.method().contains("x86-64-v3")
            && !whole.warns("skipped")
            && !region.warns("--region")
    );
    assert!(lab.run("./coreglass report --region twelve").contains("region twelve"));
}
