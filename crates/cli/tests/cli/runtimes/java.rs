//! The JVM with its default options.

use coreglass_testkit::{checker, installed, need};

use super::{lab_with, share};
use crate::support::{Lab, Running};

const MAIN: &str = "void Shop.main(java.lang.String[]);";

fn compiled() -> Result<Lab, String> {
    let (javac, lab) = (checker("runtimes/java8/bin/javac")?, lab_with(&["Shop.java"]));
    lab.run(&format!("{} Shop.java", javac.display()));
    Ok(lab)
}

/// Whatever has a method of the program's must have all the callers that the source gives that.
#[track_caller]
fn assert_whole_and_named(lab: &Lab, least_whole: f64) {
    let folded = lab.folded("");
    assert!(
        share(&folded, "[cut") <= 1.0 - least_whole && share(&folded, ";[jit]") < 0.03,
        "{folded:#?}"
    );
    folded.assert_count(200, &["start_thread;", MAIN, "void Shop.serve(long)"]);
    let is_orphan = |stack: &str| {
        stack.contains("long Shop.")
            && !stack.contains("[cut")
            && !stack.contains(&format!("{MAIN}void Shop.serve(long);"))
    };
    assert!(folded.count(is_orphan) * 200 <= folded.count(|_| true), "{folded:#?}");
    lab.folded("--off-cpu")
        .assert_count(300_000, &[MAIN, "void Shop.rest();", "java.lang.Thread.sleep("]);
}

#[test]
fn each_version_is_named_and_whole_and_leaves_nothing_behind() {
    let lab = need!(compiled());
    for java in
        [checker("runtimes/java8/bin/java"), installed("java"), checker("runtimes/java25/bin/java")]
    {
        let command = format!("echo $$ > pid; exec {} Shop 1000", need!(java).display());
        assert_eq!(lab.run(&format!("./coreglass record -q sh -c '{command}' 2>&1")), "ready\n");
        assert_whole_and_named(&lab, 0.95);
        lab.run("test ! -e /tmp/perf-$(cat pid).map");
    }
}

const VIRTUAL: &str = "
public class Virtual {
    static volatile long sum;
    static void spin() { long x = sum; for (int i = 0; i < 300000; i++) x = x * 31 + i; sum = x; }
    static void descend(int depth) {
        if (depth > 0) descend(depth - 1);
        else for (int i = 0; i < 3000; i++) { spin(); Thread.yield(); }
    }
    static void serve() { descend(5); }
    public static void main(String[] words) throws Exception { Thread.startVirtualThread(Virtual::serve).join(); }
}";

#[test]
fn a_virtual_threads_stack_is_cut_where_its_callers_are_on_the_heap() {
    let (java, lab) = (need!(checker("runtimes/java25/bin/java")), Lab::with(&[]));
    lab.write("Virtual.java", VIRTUAL);
    let folded = lab.record(&format!("{} Virtual.java", java.display())).folded("");
    let spinning = folded.count(|stack| stack.contains("Virtual.spin"));
    let skips = |stack: &str| {
        stack.contains("Virtual.spin")
            && !stack.contains("Virtual.serve")
            && !stack.contains("[cut: virtual thread's callers on the heap]")
    };
    assert!(spinning > 50 && folded.count(skips) * 20 < spinning, "{folded:#?}");
}

#[test]
fn interpreted_methods_are_named_too() {
    let (lab, java) = (need!(compiled()), need!(installed("java")));
    assert_whole_and_named(lab.record(&format!("{} -Xint Shop 700", java.display())), 0.85);
    lab.folded("").assert_most(0.05, &["long Shop.checksum(Shop$Price[]);Interpreter"]);
}

#[test]
fn a_running_jvm_that_forbids_attaching_is_named_and_undisturbed() {
    let (lab, java) = (need!(compiled()), need!(installed("java")));
    let command = format!("exec {} -Xrs -XX:+DisableAttachMechanism Shop 1500", java.display());
    let mut shop = Running::start(&mut lab.shell(&command));
    shop.line();
    assert_whole_and_named(lab.record(&format!("-p {}", shop.0.id())), 0.95);
    assert_eq!(shop.exit_code(), Some(0));
}
