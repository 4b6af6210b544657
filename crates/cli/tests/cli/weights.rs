//! Shares are of weights, and weights are of time, however briefly threads live.

use coreglass_model::event::Event;
use coreglass_model::recording::{Reader, Writer};
use coreglass_testkit::Scratch;

use crate::support::Lab;

#[test]
fn brief_threads_and_processes_get_the_share_that_their_own_clocks_give() {
    let lab = Lab::with(&["churn"]);
    for (user, options, arguments) in [
        (None, "", "thread 250000"),
        // The parent's work is over before a timer that starts afresh would tick.
        (None, "", "thread 300000 40000"),
        (None, "--no-off-cpu", "thread 700000"),
        (None, "", "process 500000"),
        (Scratch::ordinary_user(), "", "thread 500000"),
    ] {
        let script =
            format!("rm -f brief; ./coreglass record -q -o brief {options} ./churn {arguments}");
        let truth: f64 =
            coreglass_testkit::stdout_of(&mut lab.shell_as(user, &script)).trim().parse().unwrap();
        let functions = lab.report("brief --view functions");
        let [child, parent] =
            ["in_child", "in_parent"].map(|name| functions.value(name, "self_share"));
        assert!(
            (child / (child + parent) - truth).abs() < ((1.0 - truth) / 2.0).min(0.1),
            "{arguments}: not {truth} in {functions:?}"
        );
    }
}

#[test]
fn folded_stacks_and_findings_go_by_weight() {
    let lab = Lab::with(&[]);
    lab.build("work", &["-fno-tree-vectorize"]);
    lab.record("--sampler timer -F 2999 sh -c './work divide 30 0; ./work hash 0 60'");
    let (bytes, mut threads) = (lab.read("coreglass.rec"), Vec::new());
    for (is_heavy, least, most) in [(true, 0.95, 1.0), (false, 0.0, 0.05)] {
        let (mut reader, mut writer) =
            (Reader::new(&bytes[..]).unwrap(), Writer::new(Vec::new()).unwrap());
        while let Some(mut event) = reader.next_event().unwrap() {
            match &mut event {
                Event::Thread(thread) if thread.name == "work" => threads.push(thread.id),
                Event::Sample(sample) if (Some(&sample.thread) == threads.first()) == is_heavy => {
                    sample.weight *= 1000
                }
                _ => {}
            }
            writer.write(&event).unwrap();
        }
        lab.write("weighted", writer.finish().unwrap());
        let folded = lab.folded("weighted");
        let share =
            folded.count(|stack| stack.contains(";first")) as f64 / folded.count(|_| true) as f64;
        assert!((least..=most).contains(&share), "{folded:?}");
        assert_eq!(lab.report("weighted").finding("divide").is_some(), is_heavy);
    }
}
