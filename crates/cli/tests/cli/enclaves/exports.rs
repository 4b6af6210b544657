//! The timeline, the graph and the files for plots.

use coreglass_testkit::perfetto::TraceProcessor;
use coreglass_testkit::{checker, need, stdout_of};

use super::{KNOWN, lab};

const CALLS: &str = "select s.name || ' ' || depth || ' ' || count(*) from slice s join track t on t.id = s.track_id \
                     where t.name = 'enclave calls' group by s.name, depth order by 1";

#[test]
fn calls_are_on_the_timeline_beside_the_samples_that_they_hold() {
    let (lab, perfetto) = (need!(lab()), need!(TraceProcessor::find()));
    lab.outcome("./coreglass record -q --enclave ./app 'C 100*b(x) a(w300000) c(y(k))'");
    let query = |options: &str, sql: &str| {
        lab.run(&format!("./coreglass export --to perfetto -o trace {options}"));
        perfetto.query(&lab.path("trace"), sql)
    };
    assert_eq!(
        query("", CALLS),
        [
            "ecall_a 0 1",
            "ecall_b 0 100",
            "ecall_c [open] 0 1",
            "ocall_x 1 100",
            "ocall_y [open] 1 1"
        ]
    );
    let inside = "select distinct '' || (b.ts between a.ts and a.ts + a.dur) || (ta.utid = tb.utid) from slice a, slice b, \
                  thread_track ta, thread_track tb where a.name = 'ecall_a' and b.name = 'enclave_burn_cpu' \
                  and ta.id = a.track_id and tb.id = b.track_id";
    assert_eq!(query("", inside), ["11"]);
    for limit in ["--max-slices 1", "--min-duration 200ms"] {
        assert_eq!(
            query(limit, CALLS),
            ["ecall_a 0 1", "ecall_c [open] 0 1", "ocall_y [open] 1 1"]
        );
    }
}

#[test]
fn graphviz_reads_the_graph_whatever_the_names() {
    let (lab, graphviz) = (need!(lab()), need!(checker("bin/gvpr")));
    lab.run(r#"objcopy --redefine-sym 'app_ocall_y=app_"];x\&' app"#);
    lab.play(KNOWN).run("./coreglass export --to dot -o graph");
    let program = r#"E { printf("%s>%s %s %s\n", tail.label, head.label, style, label) }"#;
    let edges = stdout_of(lab.command(graphviz).args([program, "graph"]));
    let count = |from: &str, to: &str, end: &str| {
        edges
            .lines()
            .filter(|line| {
                line.starts_with(from) && line.contains(&format!(">{to}")) && line.ends_with(end)
            })
            .count()
    };
    assert_eq!(count("ecall_b", "ocall_x", "solid 500"), 1, "{edges}");
    assert_eq!(count("ecall_a", "ecall_a", "dashed 999"), 1);
    assert_eq!(count("\"];x", "ecall_", "solid 50"), 2, "{edges}");
}

#[test]
fn plots_hold_each_run_once() {
    let lab = need!(lab());
    lab.run("objcopy --redefine-sym 'app_ocall_y=app_/etc/x' app");
    lab.play(KNOWN).run("./coreglass export --to plots -o plots");
    let second_column = |file: &str| {
        let text = String::from_utf8(lab.read(&format!("plots/{file}.dat"))).unwrap();
        Vec::from_iter(
            text.lines().map(|line| line.split_once(',').unwrap().1.parse::<f64>().unwrap()),
        )
    };
    let total_ns = lab.report("--view enclave").value("ecall_a", "total_ns");
    assert_eq!(second_column("ecall_a_100_scatter").iter().sum::<f64>(), total_ns);
    assert_eq!(second_column("_etc_x_100_hist").iter().sum::<f64>(), 50.0);
    assert!((950..1000).contains(&second_column("ecall_a_95_scatter").len()));
}
