//! Whose samples are whose, and what they are samples of.

use coreglass_testkit::{Scratch, is_root, need, stdout_of};

use super::{ARM, VECTOR, Watched};
use crate::support::{Lab, Running};

#[test]
fn known_loops_are_right_within_three_points_also_after_exec() {
    let lab = Lab::with(&["loops"]);
    lab.run("cp loops divides; ln loops fuses");
    let watched = lab.watch("--by mnemonic", "./divides divide 1500; exec ./fuses fma 400");
    let (divides, fuses): (&[_], &[_]) = match ARM {
        true => (&[("fdiv", 0.1), ("add", 0.5), ("eor", 0.2)], &[("fmla", 0.4), ("ldr", 0.2)]),
        false => (
            &[("vdivpd", 0.1), ("add", 0.5), ("xor", 0.2), ("dec", 0.1), ("jne", 0.1)],
            &[("vfmadd231ps", 0.4), ("vmovups", 0.2), ("vpxor", 0.2), ("dec", 0.1), ("jne", 0.1)],
        ),
    };
    divides.iter().for_each(|&(name, share)| watched.assert_share("divides", name, share));
    fuses.iter().for_each(|&(name, share)| watched.assert_share("fuses", name, share));
}

#[test]
fn short_lived_processes_are_decoded_after_they_have_gone() {
    let watched = Lab::with(&["loops"]).watch("", "for n in $(seq 40); do ./loops fma 20; done");
    assert!(watched.named("loops").len() >= 36, "{watched:?}");
    assert!(watched.sum("loops", "undecoded_samples") <= 0.02 * watched.sum("loops", "samples"));
    let vector = watched.0["all"]["mix"][VECTOR].as_f64().unwrap();
    assert!((0.7..0.83).contains(&vector), "{watched:?}");
}

#[test]
fn generated_code_is_read_from_the_process() {
    let watched = Lab::with(&["jit"]).watch("--by category", "exec ./jit silent 1000");
    watched.assert_share("jit", "multiply", 1.0 / 3.0);
    assert!(watched.sum("jit", "undecoded_samples") <= 0.2 * watched.sum("jit", "samples"));
}

#[test]
fn threads_from_before_are_seen() {
    let lab = Lab::with(&["threads"]);
    let mut service = Running::start(&mut lab.shell("exec ./threads service 50"));
    service.line();
    let watch =
        format!("./coreglass watch --timer --json -s 500000 -i 1 -n 1 -p {}", service.0.id());
    assert!(Watched::parse(&lab.run(&watch)).sum("threads", "samples") > 20.0);
}

#[test]
fn kernel_time_and_unreadable_code_are_shown() {
    let lab = Lab::with(&["loops"]);
    let copy = "exec dd if=/dev/urandom of=/dev/null bs=1M count=200 2> /dev/null";
    need!(is_root().then_some(()).ok_or("only root may sample the kernel".to_owned()));
    let (table, notes) = lab.watch_with("./coreglass watch -i 100", copy);
    assert!(table.contains(" dd ") && notes.contains("of the CPU time, in the kernel"), "{notes}");
    let watched = lab.watch("", copy);
    assert!(watched.sum("dd", "kernel_ns") > 5.0 * watched.sum("dd", "user_ns"));

    // It is gone, and so is its file, before the stopped watcher can look.
    let vanish = "kill -STOP $(cat watcher); ./loops fma 200; rm loops; kill -CONT $(cat watcher)";
    let watcher =
        "sh -c 'echo $$ > watcher; exec ./coreglass watch --timer --json -i 100 \"$@\"' -";
    let watched = Watched::parse(&lab.watch_with(watcher, vanish).0);
    assert!(watched.sum("loops", "undecoded_samples") > 0.8 * watched.sum("loops", "samples"));
}

#[test]
fn an_ordinary_user_sees_their_own_processes_and_why_not_the_rest() {
    let user =
        need!(Scratch::ordinary_user().ok_or("it takes a user with no other processes".to_owned()));
    let lab = Lab::with(&["loops"]);
    let script =
        "./loops fma 60000 > /dev/null & echo $!; dd if=/dev/zero of=/dev/null bs=64M 2>&- & echo $!
        exec ./coreglass watch --timer --json -i 0.5";
    let mut watcher = Running::start(&mut lab.shell_as(Some(user), script));
    let pids = [watcher.line(), watcher.line()];
    let first = Watched::parse(&watcher.line());
    // This one is no child of any that has the events.
    let _late =
        Running::start(&mut lab.shell_as(Some(user), "cp loops late; exec ./late divide 60000"));
    let later = (0..200)
        .map(|_| Watched::parse(&watcher.line()))
        .find(|interval| interval.sum("late", "samples") > 5.0);
    stdout_of(&mut lab.shell(&format!("kill {}", pids.join(" "))));

    assert!(
        first.0["warnings"][0]
            .as_str()
            .unwrap()
            .starts_with("only your own processes are shown, because")
    );
    first.assert_share("loops", VECTOR, 0.8);
    let later = later.unwrap();
    assert!(first.sum("dd", "kernel_ns") + later.sum("dd", "kernel_ns") > 0.0, "{later:?}");
}

#[test]
fn a_program_that_is_overwritten_is_not_taken_for_the_new_one() {
    let lab = Lab::with(&["loops", "threads"]);
    let watched = lab.watch("", "./loops fma 300; cp threads loops; sleep 0.1");
    assert!(
        watched.sum("loops", "undecoded_samples") > 0.8 * watched.sum("loops", "samples"),
        "{watched:?}"
    );
}
