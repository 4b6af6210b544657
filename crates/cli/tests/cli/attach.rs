//! `record -p`.

use coreglass_testkit::{Scratch, need};

use crate::support::{Lab, Running};

fn start_service(lab: &Lab, user: Option<u32>, sleepers: u32) -> Running {
    let mut service =
        Running::start(&mut lab.shell_as(user, &format!("exec ./threads service {sleepers}")));
    assert_eq!(service.line(), "ready");
    service
}

fn attach(lab: &Lab, user: Option<u32>, service: &Running) -> Running {
    let mut recorder = Running::start(
        &mut lab.shell_as(user, &format!("exec ./coreglass record -p {}", service.0.id())),
    );
    assert_eq!(recorder.error_line(), "coreglass: recording; press Ctrl-C to stop");
    recorder
}

#[test]
fn old_and_new_threads_and_children_are_seen_once_beyond_the_open_file_limit() {
    let (lab, user) = (Lab::with(&["threads"]), Scratch::ordinary_user());
    let mut service = start_service(&lab, user, 600);
    let mut recorder = attach(&lab, user, &service);
    service.send_byte();
    assert_eq!(service.line(), "ready");
    recorder.signal("INT");
    assert_eq!(recorder.exit_code(), Some(0));

    let threads = lab.report("--view functions --by thread");
    threads.assert_within("early", "samples", 10.0..=1e4);
    // Each ran for 300 ms, and a doubled event would give twice as many.
    threads.assert_within("late", "samples", 200.0..=450.0);
    threads.assert_within("child", "samples", 200.0..=450.0);
    lab.folded("--thread child").assert_most(0.9, &["_start", ";main;", "busy"]);
    assert!(lab.report("--view off-cpu").rows().len() > 600);

    service.send_byte();
    assert_eq!(service.line(), "ready", "the target must run on");
}

#[test]
fn it_ends_with_the_target_or_after_the_duration() {
    let lab = Lab::with(&["threads"]);
    let mut service = start_service(&lab, None, 1);
    // The binary can be gone, as after an upgrade.
    lab.run("rm threads");
    let report =
        lab.record(&format!("-p {} --duration 500ms", service.0.id())).report("--view functions");
    assert!(report.total("duration_ns") >= 500_000_000);
    assert_eq!(report.names()[0], "early");

    let mut recorder = attach(&lab, None, &service);
    drop(service.0.stdin.take());
    assert_eq!(recorder.exit_code(), Some(0));
}

#[test]
fn a_process_that_is_missing_or_not_ours_is_explained() {
    let lab = Lab::with(&["threads"]);
    let (status, errors) = lab.outcome("./coreglass record -p 4194305");
    assert!(status == Some(125) && errors.contains("no process 4194305 is running"), "{errors}");
    assert!(!lab.path("coreglass.rec").exists());

    let user = need!(Scratch::ordinary_user().ok_or("a second user needs root".to_owned()));
    let service = start_service(&lab, Some(user), 0);
    let mut recorder =
        Running::start(&mut lab.shell_as(
            Scratch::ordinary_user(),
            &format!("./coreglass record -p {}", service.0.id()),
        ));
    assert!(recorder.error_line().contains(&format!("it belongs to user {user}")));
    assert_eq!(recorder.exit_code(), Some(125));
}
