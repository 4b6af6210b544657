//! Debian's GDB, through `serve` on standard streams.

use coreglass_testkit::{checker, need};

use super::{assert_has, listed};
use crate::support::{Lab, Running};

const FLAGS: &str = "-nx -batch -x commands ./history";
const WHOLE_HISTORY: &str =
    "set record instruction-history-size unlimited\nrecord instruction-history 1";

#[test]
fn it_lists_calls_and_steps_backwards_through_the_instructions_that_we_decode() {
    let (gdb, lab) = (need!(checker("bin/gdb")), Lab::with_history());
    let ours = lab.trace_history("");
    let work = lab.work_in(ours.addresses(1));
    let text = lab.debug(&gdb, FLAGS, &format!(
        "target remote | ./coreglass serve --engine software -- ./history
        break *work\nbreak *done\ncontinue\nrecord btrace pt\ncontinue\ninfo record\n{WHOLE_HISTORY}
        record function-call-history /c 1,6\nreverse-stepi 3\nprint $pc == {}\nrecord goto end\ncontinue",
        work[work.len() - 3]
    ));
    assert_eq!(listed(&text), work);
    assert_has(
        &text,
        &[
            "Intel Processor Trace",
            "(0 gaps)",
            "1\t  work",
            "2\t    fib",
            "getppid",
            "$1 = 1",
            "exited with code 0123",
        ],
    );
}

#[test]
fn registers_memory_signals_threads_and_children_work_with_and_without_translation() {
    let (gdb, lab) = (need!(checker("bin/gdb")), Lab::with(&["history"]));
    for engine in ["software", "none"] {
        let debug = |mode: &str, commands: &str| {
            lab.debug(&gdb, FLAGS, &format!("target remote | ./coreglass serve --engine {engine} -- ./history {mode}\n{commands}"))
        };
        let text = debug("signal", "break done\ncontinue\nbacktrace\ninfo sharedlibrary\nprint twice(21)
            set $xmm1.v2_double[1] = 1.5\nset $rdi = 5\nstepi\nprint result\nprint $xmm1.v2_double[1]
            set var result = 20\ncontinue\ncontinue");
        assert_has(
            &text,
            &[
                "sum=83",
                " main ",
                "libc.so",
                "= 42",
                "= 5",
                "= 1.5",
                "signal SIGUSR1",
                "exited with code 036",
            ],
        );

        let text = debug("threads", "break twice\nignore 1 1000\ncontinue\ninfo breakpoints");
        assert_has(&text, &["exited with code 0123", "hit 15 times"]);
        let text = debug("spawn", "break work\ncontinue\ncontinue\ncontinue");
        assert_has(
            &text,
            &[
                "Breakpoint 1, ",
                "is executing new program",
                "Breakpoint 1, ",
                "exited with code 0123",
            ],
        );
        // The code of `twice` becomes `mov $1, %eax; ret` after it has run.
        let text = debug(
            "",
            "tbreak twice\ncontinue\nfinish\nset {char[6]} twice = {0xb8, 1, 0, 0, 0, 0xc3}\ncontinue",
        );
        assert_has(&text, &["exited with code 047"]);
    }
}

#[test]
fn a_process_that_it_detaches_from_runs_on() {
    let (gdb, lab) = (need!(checker("bin/gdb")), Lab::with_history());
    for engine in ["software", "none"] {
        let mut target = Running::start(&mut lab.shell("exec ./history wait"));
        target.line();
        let (engine, pid) = (format!("--engine {engine}"), target.0.id());
        let commands = format!(
            "target remote | ./coreglass serve {engine} -p {pid}\nbreak done\nshell echo > /proc/{pid}/fd/0\ncontinue\ndetach"
        );
        assert_has(&lab.debug(&gdb, FLAGS, &commands), &["Breakpoint 1, done", "detached"]);
        assert_eq!(target.line(), "ok");
        drop(target.0.stdin.take());
        assert_eq!(target.exit_code(), Some(83));
    }
}

#[test]
fn a_recording_has_its_history() {
    let (gdb, lab) = (need!(checker("bin/gdb")), Lab::with_history());
    let ours = lab.trace_history("");
    let serve = "target remote | ./coreglass serve coreglass.rec\nset record btrace pt buffer-size unlimited\nrecord btrace pt";
    assert_eq!(
        listed(&lab.debug(&gdb, FLAGS, &format!("{serve}\n{WHOLE_HISTORY}"))),
        ours.addresses(1)
    );

    lab.build("history", &[]);
    lab.trace_history("");
    let text = lab.debug(
        &gdb,
        FLAGS,
        &format!("{serve}\ninfo symbol $pc\nbreak getppid\nreverse-continue\nbacktrace"),
    );
    assert_has(&text, &["_exit + ", "Breakpoint 1, ", "getppid", "#1 ", " work "]);
}
