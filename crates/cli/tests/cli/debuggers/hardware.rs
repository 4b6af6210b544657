//! Capture by Intel PT, and its absence.

use coreglass_control::Engine;
use coreglass_testkit::checker;

use super::listed;
use crate::support::{Lab, Running};

#[test]
fn what_needs_intel_pt_is_refused_where_there_is_none() {
    let (lab, has_pt) = (Lab::with(&[]), Engine::best().0 == Engine::IntelPt);
    for flags in ["--engine pt", "--buffers thread", "--buffer-size 1M"] {
        let (status, error) = lab.outcome(&format!("./coreglass trace -q {flags} true"));
        assert!(
            if has_pt {
                status == Some(0)
            } else {
                status == Some(125) && error.contains("cannot use Intel PT: ")
            },
            "{error}"
        );
    }
    assert!(
        lab.outcome("./coreglass trace --engine pt --counts true").1.contains("cannot do --counts")
    );
}

#[test]
#[ignore = "it needs Intel PT; scripts/check-intel-pt runs it"]
fn intel_pt_gives_the_instructions_that_translation_gives() {
    let lab = Lab::with_history();
    let software = lab.trace_history("");
    let work = lab.work_in(software.addresses(1));
    for flags in ["", "--timed", "--buffers thread", "--buffer-size 64K", "--ring 1M"] {
        let (status, error) =
            lab.outcome(&format!("./coreglass trace -q --engine pt {flags} ./history threads"));
        assert_eq!(status, Some(83), "{flags}: {error}");
        assert!(lab.report("--view mix").method().contains("Intel PT"));
        // A thread with a buffer of its own may have ended before it had one.
        let threads = lab
            .listing("coreglass.rec")
            .threads
            .into_values()
            .take(if flags.contains("thread") { 1 } else { 3 });
        assert_eq!(threads.map(|it| assert_eq!(lab.work_in(&it), work, "{flags}")).count() % 2, 1);
    }
    lab.outcome("./coreglass trace -q --engine pt --only twice ./history");
    assert_eq!(lab.report("--view functions").names(), ["twice"]);

    let mut target = Running::start(&mut lab.shell("exec ./history wait"));
    target.line();
    let mut tracer =
        Running::start(&mut lab.shell(&format!(
            "exec ./coreglass trace --engine pt --trigger done -p {}",
            target.0.id()
        )));
    tracer.error_line();
    target.send_byte();
    assert_eq!(tracer.exit_code(), Some(0));
    assert!(
        lab.listing("coreglass.rec")
            .threads
            .values()
            .any(|it| it.len() > work.len() && lab.work_in(it) == work)
    );

    let commands = "target remote | ./coreglass serve --engine pt -- ./history\nbreak *work\nbreak *done\ncontinue
        record btrace pt\ncontinue\nset record instruction-history-size unlimited\nrecord instruction-history 1";
    let theirs = listed(&lab.debug(
        &checker("bin/gdb").unwrap(),
        "-nx -batch -x commands ./history",
        commands,
    ));
    assert_eq!(lab.work_in(&theirs), work);
}
