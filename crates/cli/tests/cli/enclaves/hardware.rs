//! AEX and paging, on a stand-in that looks as SGX does from outside.

use coreglass_testkit::guest::Guest;
use coreglass_testkit::need;

use super::lab;
use crate::support::Report;

const SCRIPT: &str = r#"
mount -t tracefs tracefs /sys/kernel/tracing
cp /bin/enclave .; export STAND_IN_HARDWARE=1 LD_LIBRARY_PATH=/bin
probes=/sys/kernel/tracing/kprobe_events
echo 'p:others/probe do_exit' > $probes
report() { name=$1; shift; show $name coreglass report --format json "$@"; }
coreglass record -q --enclave --paging app 'C a'; report real --view enclave
show probes cat $probes

echo "p:coreglass_sgx/page_in /bin/stand_in_urts:0x$ELDU address=+0(%di):x64
p:coreglass_sgx/page_out /bin/stand_in_urts:0x$EWB address=+0(+8(%di)):x64" > /sys/kernel/tracing/uprobe_events
echo TracePaging=true > .sgxperf
coreglass record -q --enclave app 'C a(f9) 20*b(f1 f2)'
report calls --view enclave; report pages --view enclave --by page; report thrashing --view advice
coreglass export --to sgx-perf -o paging.db; report database paging.db --view enclave --by page
coreglass record -q --enclave app 'C 20*a(f1) b(f3 f4 f5 f6)'; report calm --view advice
as_user coreglass record -q -o user.rec --enclave app C; report user user.rec --view enclave
"#;

#[test]
fn exits_are_counted_for_the_ecall_that_they_interrupt() {
    let lab = need!(lab());
    let record = |options: &str| {
        let script = "C 10*a(e3 x e4) b(y(c(e2))) p(e3000)";
        lab.run(&format!(
            "STAND_IN_HARDWARE=1 ./coreglass record -q --enclave {options} ./app '{script}'"
        ));
        lab.report("--view enclave")
    };
    let unasked = record("");
    unasked.assert_warns("AEX are not measured: it takes --aex");
    assert!(unasked.method().contains("on SGX hardware"));
    let expected = [
        "ecall_a 70 7",
        "ecall_b 0 0",
        "ecall_c 2 2",
        "ecall_private 3000 3000",
        "ocall_x null null",
        "ocall_y null null",
    ];
    assert_eq!(record("--aex count").lines(&["name", "aex", "most_aex"]), expected);
    lab.write(".sgxperf", "TraceAEX=true");
    assert_eq!(record("").lines(&["name", "aex", "most_aex"]), expected);
    lab.run("./coreglass export --to sgx-perf -o out.db");
    assert_eq!(lab.report("out.db --view enclave").lines(&["name", "aex", "most_aex"]), expected);
}

/// The kernel's own driver takes the probes, though it never pages. The stand-in's functions do.
#[test]
fn paging_is_followed_by_probes_that_leave_others_alone() {
    let (lab, guest) = (need!(lab()), need!(Guest::x86_64()));
    lab.run("mkdir small && strip -o small/coreglass coreglass");
    guest.install_with_libraries(&lab.path("small/coreglass"));
    ["app", "enclave", "stand_in_urts"].into_iter().for_each(|file| guest.install(&lab.path(file)));
    let places = lab.run(
        r#"nm -D stand_in_urts | awk '/stand_in_e/ { print toupper(substr($3, 10)) "=" $1 }'"#,
    );
    let shown = guest.run(&format!("{places}{SCRIPT}"));
    let report = |name: &str| Report::parse(&shown[name]);

    assert_eq!(report("real").lines(&["name", "page_ins"]), ["ecall_a 0"]);
    assert_eq!(shown["probes"].trim(), "p:others/probe do_exit");
    assert_eq!(report("calls").lines(&["name", "page_ins"]), ["ecall_a 1", "ecall_b 40"]);
    for pages in [report("pages"), report("database")] {
        assert_eq!(
            pages.lines(&["name", "call", "page_ins", "thrashing"]),
            ["0x101000 ecall_b 20 true", "0x102000 ecall_b 20 true", "0x109000 ecall_a 1 false"]
        );
        // Two of a page in a row count as one, so it is the first that is certain.
        assert_eq!(pages.value("0x109000", "evictions"), 1.0);
    }
    assert!(
        report("thrashing")
            .lines(&["rule", "name", "saving_ns"])
            .contains(&"paging ecall_b 456000".into())
    );
    assert!(!report("calm").lines(&["rule"]).contains(&"paging".into()));
    report("user").assert_warns("paging is not measured: it takes root");
}
