//! The exports for pprof and for SQL engines, as `go tool pprof` and DuckDB read them.

use coreglass_testkit::{checker, need};

use crate::support::Lab;

#[test]
fn pprof_agrees_on_samples_lines_threads_and_instructions() {
    let (lab, go) = (Lab::with(&["shares", "work"]), need!(checker("bin/go")));
    let pprof = |options: &str| {
        lab.run(&format!(
            "./coreglass export --to pprof -o out; {} tool pprof {options} out 2>&1",
            go.display()
        ))
    };
    let column = |top: &str, name: &str, index: usize| {
        let row = top.lines().find(|line| line.split_whitespace().nth(5) == Some(name));
        row.unwrap_or_else(|| panic!("{top}"))
            .split_whitespace()
            .nth(index)
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    let functions = lab.record("--sampler timer ./shares 300").report("--view functions");
    let top = pprof("-top -sample_index=samples");
    assert_eq!(column(&top, "inlined_work", 0), functions.value("inlined_work", "samples"));
    assert!(
        (column(&top, "heavy", 3) / functions.total("samples") as f64
            - functions.value("heavy", "total_share"))
        .abs()
            < 1e-6
    );
    assert!(top.contains("inlined_work (inline)") && pprof("-top").contains("Type: cpu"));
    assert!(pprof("-top -lines").contains(lab.report("--view functions --by line").names()[0]));
    assert!(pprof("-tags").contains(": shares"));

    let functions = lab.trace("./work sweep 3 1").report("--view functions");
    let top = pprof("-top");
    assert_eq!(column(&top, "sweep", 0), functions.value("sweep", "instructions"));
    assert_eq!(column(&top, "second", 3), functions.value("second", "total_instructions"));
}

#[test]
fn duckdb_queries_many_machines_and_kinds_of_recording_as_one() {
    let (lab, duckdb) = (Lab::with(&["shares"]), need!(checker("duckdb/duckdb")));
    let root = env!("CARGO_MANIFEST_DIR");
    lab.record("--sampler timer -o a ./shares 200").record("--sampler timer -o b ./shares 300");
    lab.run(&format!(
        "for it in a b; do ./coreglass export $it --to parquet --host $it -o fleet/$it || exit; done
        for it in trace counts simulated enclave guest; do
            ./coreglass export {root}/tests/recordings/version-1-$it.rec --to parquet --host $it -o fleet/$it || exit
        done"
    ));
    let tables = lab.run("ls fleet/a").replace(".parquet", "");
    let views = String::from_iter(
        tables
            .lines()
            .map(|table| format!("CREATE VIEW {table} AS FROM 'fleet/*/{table}.parquet';\n")),
    );
    let query = |sql: &str| {
        lab.write("query", format!("{views}{sql}"));
        lab.run(&format!("{} -bail -csv -noheader < query", duckdb.display())).trim().to_owned()
    };
    let samples = ["a", "b"].map(|file| lab.report(file).total("samples"));
    assert_eq!(
        query("SELECT count(*) FROM samples WHERE host IN ('a', 'b') GROUP BY host ORDER BY host"),
        format!("{}\n{}", samples[0], samples[1])
    );
    let heavy = lab.folded("b").count(|stack| stack.contains(";heavy;")).to_string();
    assert_eq!(
        query(
            "SELECT count(*) FROM samples JOIN stacks USING (recording, stack_id) WHERE samples.host = 'b' AND stack LIKE '%;heavy;%'"
        ),
        heavy
    );
    assert_eq!(
        query(
            "SELECT abs(epoch(now()) - epoch(min(time))) < 3600, max(time) > min(time) FROM samples WHERE host = 'a'"
        ),
        "true,true"
    );
    assert_eq!(
        query("SELECT host, calls FROM functions WHERE name = 'fibonacci' ORDER BY host"),
        "counts,465\ntrace,465"
    );
    assert_eq!(query("SELECT calls FROM enclave WHERE name = 'ecall_lock'"), "100");
    assert_eq!(query("SELECT l1_misses FROM memory WHERE name = 'words'"), "2048");
    assert_eq!(
        query(
            "SELECT sum(weight) = (SELECT instructions FROM recordings WHERE host = 'guest') FROM stacks WHERE host = 'guest'"
        ),
        "true"
    );
    let hottest = query(
        &std::fs::read_to_string(format!("{root}/../../examples/fleet/hottest.sql")).unwrap(),
    );
    assert!(
        hottest.starts_with("inlined_work,shares,0.")
            && hottest.lines().next().unwrap().ends_with(",2"),
        "{hottest}"
    );
    let manual = std::fs::read_to_string(format!("{root}/../../docs/fleet.md")).unwrap();
    for table in tables.lines() {
        let row = manual
            .lines()
            .find(|line| {
                line.split('|').nth(1).is_some_and(|cell| cell.contains(&format!("`{table}`")))
            })
            .unwrap();
        let columns = query(&format!("SELECT column_name FROM (DESCRIBE {table}) OFFSET 3"));
        assert!(
            columns.lines().all(|column| row.contains(&format!("`{column}`"))),
            "{table}: {columns}"
        );
        assert_ne!(query(&format!("SELECT count(*) FROM {table}")), "0", "{table}");
    }
}
