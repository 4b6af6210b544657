//! sgx-perf's databases, read and written.

use coreglass_testkit::{checker, need, shared, stdout_of};

use super::{KNOWN, assert_known, lab};
use crate::support::Lab;

#[test]
fn its_own_files_give_their_known_counts() {
    let (lab, folder) = (Lab::with(&[]), need!(shared("data/sgx")));
    stdout_of(lab.shell("cp \"$0\"/*.db . && gzip -k known.db").arg(folder));
    for file in ["known.db", "known.db.gz", "- < known.db"] {
        assert_eq!(
            lab.report(&format!("--view enclave {file}")).lines(&["name", "calls"]).join(", "),
            "ecall_a 200, ecall_b 200, ecall_empty 1000, ecall_inner_priv 50, ecall_inner_pub 50, ecall_nest 50, \
             ecall_ocalls 100, ocall_empty 550, ocall_reenter 50"
        );
    }
    let advice = lab.report("known.db --view advice").lines(&["rule", "name"]);
    assert!(
        advice.contains(&"private ecall_inner_pub".into())
            && !advice.contains(&"private ecall_inner_priv".into())
    );
    let threads = lab.report("threads.db --view enclave --by enclave");
    assert_eq!(threads.lines(&["ecalls", "ocalls", "distinct_ocalls"]), ["1750 898 5"]);
    let waits = lab.report("threads.db --view enclave --by wait");
    assert_eq!(waits.value("ecall_lock", "waits"), 99.0);
    assert!(
        waits.rows().iter().all(|row| row["waker_tid"].is_u64() && row["waker_tid"] != row["tid"])
    );
    assert_eq!(lab.report("crash.db --view enclave").lines(&["name", "calls"]), ["ecall_empty 1"]);
    assert_eq!(lab.report("crash.db --view enclave --by signal").names(), ["SIGABRT"]);
}

#[test]
fn queries_on_an_export_find_what_they_find_in_its_own_files() {
    let (lab, sqlite, theirs) =
        (need!(lab()), need!(checker("bin/sqlite3")), need!(shared("data/sgx/known.db")));
    lab.play(KNOWN).run("./coreglass export --to sgx-perf -o out.db");
    let ask = |file: &std::path::Path, sql: &str| {
        stdout_of(lab.command(&sqlite).arg("-readonly").arg(file).arg(sql))
    };
    for sql in [
        "select t.name, c.name, c.type from sqlite_schema t, pragma_table_info(t.name) c where t.name not like 'sqlite%' order by 1, cid",
        "select * from event_map",
        "select key from general",
        "select type, count(*), count(call_id), count(call_event), count(eid), count(aex_count) from events where type > 13 group by 1",
        "select count(*) from events e join events s on e.call_event = s.id join ecalls c on c.id = s.call_id and c.eid = s.eid \
         where e.type = 15 and e.time >= s.time and c.is_private and c.symbol_name like 'sgx_ecall_%'",
    ] {
        assert_eq!(ask(&lab.path("out.db"), sql), ask(&theirs, sql), "{sql}");
    }
    assert_known(&lab.report("out.db --view enclave"));
}

#[test]
fn an_export_reads_back_the_same() {
    let lab = need!(lab());
    lab.outcome(
        "./coreglass record -q --enclave ./app 'C T(a(50*(q0 v1))) b(50*(v0 q1)) J C1 c(y(k))'",
    );
    lab.run("./coreglass export --to sgx-perf -o out.db");
    for (view, columns) in [
        ("call", &["enclave", "name", "calls", "open", "total_ns", "p95_ns"][..]),
        ("wait", &["name", "thread", "waker", "waits", "blocked_ns", "p50_ns"]),
        ("thread", &["name", "function", "inside_ns"]),
    ] {
        let [ours, again] = ["", "out.db"]
            .map(|file| lab.report(&format!("{file} --view enclave --by {view}")).lines(columns));
        assert!(ours.len() >= 2);
        assert_eq!(ours, again);
    }
    let (code, error) = lab.outcome("./coreglass report -o out.db");
    assert!(code == Some(1) && error.contains("would be lost"), "{error}");
}

#[test]
fn another_database_is_refused_by_name() {
    let (lab, sqlite) = (Lab::with(&[]), need!(checker("bin/sqlite3")));
    stdout_of(lab.command(sqlite).args(["other.db", "create table general (key, value)"]));
    let (code, error) = lab.outcome("./coreglass report other.db");
    assert!(
        code == Some(1) && error.contains("not sgx-perf's: it has no table named events"),
        "{error}"
    );
}
