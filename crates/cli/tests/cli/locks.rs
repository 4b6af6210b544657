//! Who waited for each lock, and who held it. `scripts/bench locks` has the figures for short waits.

use coreglass_testkit::perfetto::TraceProcessor;
use coreglass_testkit::{Scratch, need};
use serde_json::Value;

use crate::support::{Lab, Report};

/// Each lock's waiter and holder.
const PAIRS: [(&str, &str); 3] = [("append", "flush"), ("look_up", "evict"), ("route", "reload")];
/// So long that every wait is seen, however busy the machine is.
const LONG: &str = "./three 900000 2";

fn has(row: &Value, column: &str, part: &str) -> bool {
    row[column].as_str().is_some_and(|text| text.contains(part))
}

fn waited_ns(report: &Report, wanted: impl Fn(&Value) -> bool) -> f64 {
    report
        .rows()
        .iter()
        .filter(|row| wanted(row))
        .map(|row| row["waited_ns"].as_f64().unwrap())
        .sum()
}

fn built(compiler: &str, extension: &str) -> Lab {
    let (lab, source) = (Lab::with(&[]), Scratch::source(&format!("locks/three.{extension}")));
    lab.run(&format!("{compiler} -g {} -o three", source.display()));
    lab
}

/// Gives the view, whose waits agree with the program's own clock.
fn checked(lab: &Lab, options: &str) -> Report {
    let truth = lab.run(&format!("./coreglass record -q {options} -- {LONG}"));
    let report = lab.report("--view locks");
    for (waiter, ns) in truth.lines().map(|line| line.split_once(' ').unwrap()) {
        let (ours, theirs) =
            (waited_ns(&report, |row| has(row, "waiter", waiter)), ns.parse::<f64>().unwrap());
        assert!((ours - theirs).abs() < 0.1 * theirs + 1e8, "{waiter}: {ours} for {theirs}");
    }
    report
}

#[test]
fn the_locks_of_c_and_cpp_have_their_names_waits_and_holders() {
    for (compiler, extension, options) in [("cc", "c", "--heap"), ("g++", "cpp", "")] {
        let lab = built(&format!("{compiler} -O2 -Wall -Wextra -Werror -pthread"), extension);
        let report = checked(&lab, options);
        let cache = if extension == "c" { "heap: make_cache (three.c:" } else { "cache" };
        for ((waiter, holder), name) in PAIRS.into_iter().zip(["journal", cache, "routes"]) {
            let is_right = |row: &Value| {
                has(row, "name", name) && has(row, "holder", holder) && row["basis"] == "owner"
            };
            let right = waited_ns(&report, |row| has(row, "waiter", waiter) && is_right(row));
            assert!(
                right > 0.8 * waited_ns(&report, |row| has(row, "waiter", waiter)),
                "{waiter}: {:#}",
                report.0
            );
        }
        assert_eq!(waited_ns(&report, |row| has(row, "waiter", "idle")), 0.0);
        let claim = lab.report("").claim("contended-lock").to_owned();
        assert!(
            claim.contains("for journal, most of all in ") && claim.contains("; flush held it"),
            "{claim}"
        );
    }
}

#[test]
fn rusts_locks_have_no_owner_and_their_rows_say_so() {
    let report = checked(&built("rustc --edition 2024 -O -Dwarnings", "rs"), "");
    for (waiter, name) in
        [("append", "three::JOURNAL"), ("look_up", "three::CACHE"), ("route", "three::ROUTES")]
    {
        let rows = Vec::from_iter(report.rows().iter().filter(|row| has(row, "waiter", waiter)));
        assert!(rows.iter().all(|row| row["name"] == name && row["basis"] != "owner"), "{rows:#?}");
    }
}

#[test]
fn idling_is_told_from_contention_and_a_release_has_an_arrow() {
    let (processor, lab) = (need!(TraceProcessor::find()), built("cc -O2 -pthread", "c"));
    let kinds = lab.record("-- ./three 40000 40").report("--view locks --by kind");
    let idle = kinds.rows().iter().find(|row| row["name"] == "condition variable").unwrap();
    assert!(idle["contention"] == false && idle["waited_ns"].as_f64().unwrap() > 1e9, "{idle}");
    lab.run("./coreglass export --to perfetto -o out.pftrace");
    let ends = "select distinct a.name || b.name || ' ' || (a.track_id = b.track_id) || ' ' || (a.ts <= b.ts) from flow join slice a on a.id = slice_out join slice b on b.id = slice_in";
    assert_eq!(processor.query(&lab.path("out.pftrace"), ends), ["[releases lock][woken] 0 1"]);
}

#[test]
fn a_deadlock_is_named_with_its_locks_and_the_program_keeps_its_status() {
    let source = "#include <pthread.h>
        #include <unistd.h>
        pthread_mutex_t left = PTHREAD_MUTEX_INITIALIZER, right = PTHREAD_MUTEX_INITIALIZER;
        static pthread_barrier_t both;
        void *pay(void *_) { pthread_mutex_lock(&left); pthread_barrier_wait(&both); pthread_mutex_lock(&right); return _; }
        int main(void) {
            pthread_t thread;
            pthread_barrier_init(&both, 0, 2); pthread_create(&thread, 0, pay, 0);
            pthread_mutex_lock(&right); pthread_barrier_wait(&both); alarm(2); pthread_mutex_lock(&left);
        }";
    let lab = Lab::with(&[]);
    lab.compile("stuck", "-pthread", source);
    assert_eq!(lab.outcome("./coreglass record -q -- ./stuck").0, Some(128 + 14));
    let claim = lab.report("").claim("deadlock").to_owned();
    assert!(
        claim.contains("waits in main for left") && claim.contains("waits in pay for right"),
        "{claim}"
    );
}

#[test]
fn a_timeout_is_no_deadlock_but_locking_twice_is_and_an_idle_pool_is_no_contention() {
    let source = "#include <pthread.h>
        #include <time.h>
        #include <unistd.h>
        pthread_mutex_t left, right;
        static pthread_barrier_t both;
        void *ask(void *_) {
            pthread_mutex_lock(&left), pthread_barrier_wait(&both);
            pthread_mutex_timedlock(&right, &(struct timespec){time(0) + 2}), pthread_mutex_unlock(&left);
            return _;
        }
        int main(int count, char **words) {
            pthread_t thread;
            if (count > 1) alarm(2), pthread_mutex_lock(&left), pthread_mutex_lock(&left);
            pthread_barrier_init(&both, 0, 2), pthread_create(&thread, 0, ask, 0);
            return pthread_mutex_lock(&right), pthread_barrier_wait(&both), pthread_mutex_lock(&left);
        }";
    let lab = Lab::with(&[]);
    lab.compile("stuck", "-pthread", source);
    let summary = lab.record("-- ./stuck").report("");
    assert!(summary.finding("deadlock").is_none() && summary.finding("contended-lock").is_some());
    assert!(
        lab.record("-- ./stuck twice || true")
            .report("")
            .claim("deadlock")
            .contains("waits in main for left")
    );
    let pool = "use std::sync::{Mutex, mpsc};
        fn main() {
            let (jobs, queue) = mpsc::channel();
            let queue = Mutex::new(queue);
            std::thread::scope(|scope| {
                (0..4).for_each(|_| drop(scope.spawn(|| while queue.lock().unwrap().recv().is_ok() {})));
                (0..3).for_each(|job| (std::thread::sleep(std::time::Duration::from_millis(700)), jobs.send(job).unwrap()).1);
                drop(jobs);
            });
        }";
    lab.write("pool.rs", pool);
    lab.run("rustc --edition 2024 -O -g pool.rs");
    assert_eq!(lab.record("-- ./pool").report("").claim("contended-lock"), "");
}
