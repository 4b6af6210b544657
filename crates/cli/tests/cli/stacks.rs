//! Stacks that are hard to unwind.

use coreglass_testkit::{checker, need};

use crate::support::{Folded, Lab};

#[test]
fn signal_frames_callbacks_recursion_and_odd_frames_unwind_without_frame_pointers() {
    let lab = Lab::with(&["frames"]);
    let recursion = format!(";main;{}leaf", "recurse;".repeat(200));
    for (shape, parts) in [
        ("signal", &[";main;interrupted;", ";handler;leaf"][..]),
        ("callback", &[";main;qsort", ";compare;leaf"]),
        ("realigned", &[";main;realigned;leaf"]),
        ("recursion", &[&recursion]),
    ] {
        let stacks = lab.record(&format!("-- ./frames {shape} 300")).folded("");
        stacks.assert_most(0.9, &[&["frames;_start"], parts].concat());
    }
}

#[test]
fn a_crowd_of_threads_under_large_frames_has_whole_stacks_and_right_shares() {
    let lab = Lab::with(&["crowd"]);
    let user = coreglass_testkit::Scratch::ordinary_user();
    coreglass_testkit::stdout_of(&mut lab.shell_as(user, "./coreglass record -q -- ./crowd 200"));
    let stacks = lab.folded("");
    let count = |part: &str| stacks.count(|stack| stack.contains(part)) as f64;
    // How soon the recorder hears of the crowd is up to the scheduler, so `scripts/bench crowd` has the
    // exact figure. A copy that shrank under pressure would cut every stack of `parse`.
    assert!(count("[cut") <= 0.15 * count(""), "{stacks:#?}");
    // Most of the crowd's samples are dropped, and only their weights keep `alone` at its share.
    assert!((count(";main;alone;spin") / count("") - 0.2).abs() < 0.1, "{stacks:#?}");
    let [parse, greet] = [";serve;parse;spin", ";serve;greet;spin"].map(count);
    assert!(parse > greet && greet > 0.0, "{stacks:#?}");
}

#[test]
fn a_stack_that_no_copy_holds_is_marked_with_the_cause() {
    let lab = Lab::with(&["frames"]);
    let cause = "deeper than the stack copy";
    lab.record("-- ./frames two-large 200")
        .folded("")
        .assert_most(0.9, &[&format!("frames;[cut: {cause}];"), "large;leaf"]);
    let report = lab.report("");
    report.assert_warns(cause);
    assert!(report.total("cut_stacks") * 10 >= report.total("selected_samples") * 9);
}

#[test]
fn a_buffer_that_was_never_written_cuts_only_the_first_stacks() {
    let stacks = Lab::with(&["frames"]).record("-- ./frames untouched 1500").folded("");
    stacks.assert_count(1, &["frames;[cut: untouched stack page];", "large;leaf"]);
    stacks.assert_most(0.5, &["frames;_start;", ";main;large;leaf"]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn assembly_whose_rule_omits_its_pushes_is_unwound_by_its_instructions() {
    let lab = Lab::with(&[]);
    let source = r#"asm(".type count, @function; count: .cfi_startproc; push %rdi; push %rdi;"
        "1: dec %rdi; jnz 1b; pop %rdi; pop %rdi; ret; .cfi_endproc; .size count, . - count");
        void count(long);
        int main(void) { count(1000000000); return 0; }"#;
    lab.compile("careless", "-O2", source);
    lab.record("-- ./careless").folded("").assert_most(0.9, &["careless;_start;", ";main;count"]);
}

#[test]
fn frame_pointers_continue_a_cut_stack() {
    let lab = Lab::with(&[]);
    lab.build("frames", &["-fno-omit-frame-pointer"]);
    for (shape, stack) in
        [("two-large", ";main;large;large;leaf"), ("untouched", ";main;large;leaf")]
    {
        let stacks = lab.record(&format!("-- ./frames {shape} 200")).folded("");
        stacks.assert_most(0.9, &[stack]);
        assert!(stacks.count(|stack| stack.contains("[cut")) * 10 < stacks.count(|_| true));
    }
}

#[test]
fn code_with_only_frame_pointers_or_only_debug_frames_unwinds() {
    let lab = Lab::with(&[]);
    for flags in [&["-g0", "-fno-omit-frame-pointer"][..], &[]] {
        lab.build("shares", &[flags, &["-fno-asynchronous-unwind-tables"]].concat());
        lab.record("-- ./shares 300")
            .folded("--no-inline")
            .assert_most(0.6, &["_start", ";main;heavy;leaf"]);
    }
}

#[test]
fn every_linker_and_layout_gives_the_same_stack() {
    let linkers = need!(checker("bin/ld.lld").and(checker("bin/ld.mold"))).with_file_name("");
    let search = format!("-B{}", linkers.display());
    let lab = Lab::with(&[]);
    for flags in [
        &["-fuse-ld=bfd", "-no-pie"][..],
        &["-fuse-ld=bfd", "-Wl,-z,noseparate-code,-z,max-page-size=0x200000"],
        &["-static"],
        &["-static-pie"],
        &["-fuse-ld=gold"],
        &["-fuse-ld=lld"],
        &["-fuse-ld=lld", "-Wl,--no-rosegment,--no-eh-frame-hdr,--build-id=none"],
        &["-fuse-ld=mold"],
    ] {
        println!("{flags:?}");
        lab.build("shares", &[flags, &[&search]].concat());
        lab.record("-- ./shares 150")
            .folded("")
            .assert_most(0.6, &["_start", ";main;heavy;leaf;inlined_work"]);
    }
}

#[test]
fn kernel_frames_sit_on_top_of_user_frames_where_allowed() {
    let lab = Lab::with(&["calls"]);
    let report = lab.record("-- ./calls storm 4000000").report("--view functions --by module");
    if report.method().contains("user and kernel code") {
        report.assert_within("[kernel]", "self_share", 0.05..=1.0);
        lab.folded("").assert_most(0.05, &[";main;", "getppid;", "syscall"]);
        if report.value("[kernel]", "self_share") > 0.31 {
            assert!(lab.report("").names()[0].ends_with("getppid"));
        }
    } else {
        assert_eq!(report.value("[kernel]", "self_share"), 0.0);
        report.assert_warns("was in the kernel and is left out");
    }
}

#[test]
fn a_library_with_no_file_is_named_for_an_ordinary_user() {
    let lab = Lab::with(&[]);
    lab.build("elsewhere", &["-DLIBRARY", "-shared", "-fPIC"]);
    lab.run("mv elsewhere library.so");
    lab.build("elsewhere", &[]);
    let user = coreglass_testkit::Scratch::ordinary_user();
    for how in ["memfd", "closed", "deleted"] {
        coreglass_testkit::stdout_of(
            &mut lab.shell_as(user, &format!("./coreglass record -q -- ./elsewhere {how} 1000")),
        );
        lab.folded("").assert_most(0.9, &["_start", ";main;entry;leaf"]);
    }
}

#[test]
fn text_that_has_been_moved_to_anonymous_memory_keeps_its_names() {
    let lab = Lab::with(&["elsewhere"]);
    let whole = ["_start", ";main;entry;leaf"];
    for sampler in ["auto", "ptrace"] {
        lab.record(&format!("--sampler {sampler} -- ./elsewhere moved 500"))
            .folded("")
            .assert_most(0.9, &whole);
    }
    lab.record("-- ./elsewhere copied 500").folded("").assert_most(0.9, &whole);
    lab.trace("-- ./elsewhere moved 5").folded("").assert_most(0.9, &whole);
    lab.run("mkfifo ready; ./elsewhere moved 1000000 > ready & read line < ready; ./coreglass record -q -p $! --duration 0.3s; kill $!");
    lab.folded("").assert_most(0.9, &whole);
}

#[test]
fn split_dwarf_gives_inlined_frames_from_its_own_files_or_a_package() {
    let lab = Lab::with(&[]);
    let record = || lab.record("-- ./shares 150").folded("");
    for (version, afterwards) in [("-gdwarf-5", "true"), ("-gdwarf-4", "dwp -e shares && rm *.dwo")]
    {
        lab.build("shares", &["-gsplit-dwarf", version]);
        lab.run(afterwards);
        record().assert_most(0.6, &[";main;heavy;leaf;inlined_work"]);
    }
    lab.run("rm shares.dwp");
    record().assert_most(0.6, &[";main;heavy;leaf"]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn code_with_no_rules_and_no_frame_pointers_unwinds_by_its_instructions() {
    let lab = Lab::with(&[]);
    lab.build("frames", &["-g0", "-fno-asynchronous-unwind-tables"]);
    lab.record("-- ./frames callback 300")
        .folded("")
        .assert_most(0.9, &["_start", ";main;qsort", ";compare;leaf"]);
    let recursion = format!(";main;{}leaf", "recurse;".repeat(200));
    lab.record("-- ./frames recursion 300").folded("").assert_most(0.9, &["_start", &recursion]);
}

/// Once it is stripped, its static functions have neither names nor rules.
#[cfg(target_arch = "x86_64")]
const UNDESCRIBED: &str = r#"
#include <stdlib.h>
#include <ucontext.h>
#define KEPT __attribute__((noipa))
volatile long sink;
static KEPT long hidden(long turns) { volatile char pad[72]; pad[0] = 1; while (turns--) sink += pad[0]; return sink; }
static KEPT long early(long turns) { if (turns < 0) abort(); long sum = hidden(turns); return sum + hidden(turns) + turns; }
KEPT void known(void) { sink += early(100000000); }
KEPT void fiber(void) { known(); sink++; }
int main(void) {
    static ucontext_t own, other;
    static char stack[1 << 16];
    known();
    getcontext(&other);
    other.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    other.uc_link = &own;
    makecontext(&other, fiber, 0);
    return swapcontext(&own, &other);
}"#;

#[cfg(target_arch = "x86_64")]
#[test]
fn stripped_code_with_no_rules_keeps_its_callers_and_a_fibers_stack_is_whole() {
    let lab = Lab::with(&[]);
    lab.compile("bare", "-O2 -g0 -fno-asynchronous-unwind-tables -rdynamic -s", UNDESCRIBED);
    let stacks = lab.record("-- ./bare").folded("");
    stacks.assert_most(0.2, &["_start", ";main;known;[unknown];[unknown]"]);
    stacks.assert_most(0.2, &[";fiber;known;[unknown];[unknown]"]);
    assert!(stacks.having(&["[cut"]) * 20 < stacks.having(&[]), "{stacks:#?}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_program_has_whole_stacks() {
    let lab = Lab::with(&[]);
    for flags in [&[][..], &["-g0", "-fno-asynchronous-unwind-tables", "-fno-omit-frame-pointer"]] {
        lab.build(
            "narrow",
            &[&["-m32", "-nostdlib", "-static", "-fno-stack-protector"], flags].concat(),
        );
        let assert_whole = |stacks: Folded| {
            stacks.assert_most(0.9, &["narrow;_start;main;", "middle;leaf"]);
            for trampoline in ["__kernel_sigreturn", "__kernel_rt_sigreturn"] {
                stacks
                    .assert_most(0.05, &[";main;interrupted;", trampoline, ";handler;middle;leaf"]);
            }
        };
        assert_whole(lab.record("-- ./narrow").folded(""));
        lab.folded("--off-cpu").assert_count(300_000, &["narrow;_start;main;nap"]);
        lab.run(&format!(
            "{} record -q -N --call-graph dwarf -o perf.data ./narrow",
            need!(checker("bin/perf")).display()
        ));
        lab.folded("perf.data").assert_most(0.1, &["narrow;_start;main;middle;leaf"]);
    }
}
