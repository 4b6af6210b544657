//! Findings and caveats are true, and fit their reader.

use coreglass_testkit::{Scratch, checker, installed, need, stdout_of};

use crate::support::{Lab, Report, Running};

/// It spends nearly all of its time in the kernel: in page faults, or with an argument in `read`.
const IN_KERNEL: &str = r#"
    #include <fcntl.h>
    #include <sys/mman.h>
    #include <time.h>
    #include <unistd.h>
    static char buffer[1 << 20];
    int main(int count, char **words) {
        int zero = open("/dev/zero", O_RDONLY);
        write(1, "\n", 1);
        while (clock() < CLOCKS_PER_SEC * (count > 1 ? 20 : 0.5)) {
            if (count > 1) { read(zero, buffer, sizeof buffer); continue; }
            char *pages = mmap(0, 4 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            madvise(pages, 4 << 20, MADV_NOHUGEPAGE);
            for (long at = 0; at < 4 << 20; at += 4096) pages[at] = 1;
            munmap(pages, 4 << 20);
        }
    }"#;

fn kernel_finding(summary: &Report) -> &str {
    let is_wanted =
        |row: &&serde_json::Value| row["rule"] == "kernel" || row["rule"] == "unsampled-kernel";
    summary.rows().iter().find(is_wanted).unwrap_or_else(|| panic!("{summary:?}"))["name"]
        .as_str()
        .unwrap()
}

#[test]
fn kernel_time_is_told_with_its_cause_to_any_user_and_with_p() {
    let lab = Lab::with(&[]);
    lab.compile("busy", "-O1 -w", IN_KERNEL);
    for (name, user) in [("own", None), ("other", Scratch::ordinary_user())] {
        stdout_of(&mut lab.shell_as(user, &format!("./coreglass record -q -o {name} ./busy")));
        assert!(kernel_finding(&lab.report(name)).contains("page faults"));

        let mut target = Running::start(&mut lab.shell_as(user, "exec ./busy read"));
        target.line();
        stdout_of(&mut lab.shell_as(
            user,
            &format!("./coreglass record -q -o {name} -p {} --duration 1500ms", target.0.id()),
        ));
        assert!(!kernel_finding(&lab.report(name)).contains("fault"));
    }
}

#[test]
fn the_kernel_time_of_a_child_that_ends_with_its_parent_is_told_with_p() {
    let (lab, user) = (Lab::with(&[]), Scratch::ordinary_user());
    lab.compile("busy", "-O1 -w", IN_KERNEL);
    let mut target = Running::start(&mut lab.shell_as(user, "echo; read go; ./busy; true"));
    target.line();
    let script = format!("exec ./coreglass record -p {}", target.0.id());
    let mut recorder = Running::start(&mut lab.shell_as(user, &script));
    recorder.error_line();
    target.send_byte();
    assert_eq!([target.exit_code(), recorder.exit_code()], [Some(0); 2]);
    assert!(kernel_finding(&lab.report("")).contains("in the kernel"));
}

#[test]
fn only_a_program_with_too_many_threads_is_told_to_run_fewer() {
    let lab = Lab::with(&["work"]);
    let action = || {
        let summary = lab.report("");
        summary
            .rows()
            .iter()
            .find(|row| row["rule"] == "preempted")
            .unwrap_or_else(|| panic!("{summary:?}"))["action"]
            .to_string()
    };
    let pin = "taskset -c $(taskset -pc $$ | sed 's/.*[ ,-]//')";
    let _rival = Running::start(&mut lab.shell(&format!("exec {pin} ./work hash 999999 0")));
    lab.record(&format!("{pin} ./work hash 200 0"));
    assert!(!action().contains("fewer"));
    lab.record(&format!("{pin} sh -c 'for job in 1 2 3; do ./work hash 100 0 & done; wait'"));
    assert!(action().contains("fewer"));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_stack_that_reaches_main_is_whole_whatever_calls_that() {
    let lab = Lab::with(&[]);
    // As with musl, what calls `main` has no unwind rules.
    let start = r#"__asm__(".globl begin; .skip 100; begin: .skip 100, 0x90; mov (%rsp), %edi; lea 8(%rsp), %rsi; mov $1, %ebp; call main; xor %edi, %edi; mov $60, %eax; syscall");
        __attribute__((noinline)) void spin(void) { for (volatile long left = 2e8; left; left--); }
        int main(void) { spin(); return 0; }"#;
    lab.compile("bare", "-O1 -static -nostdlib -Wl,-e,begin", start);
    let report = lab.record("./bare").report("--view functions");
    assert!(
        report.value("main", "total_share") > 0.8 && !report.has_caveat("cut-stacks"),
        "{report:?}"
    );
}

#[test]
fn a_file_that_supplies_no_names_is_named_and_frame_pointers_are_not_advised_for_it() {
    let (lab, perf) = (Lab::with(&[]), need!(checker("bin/perf")));
    lab.build("shares", &["-Wl,--build-id"]);
    lab.run(&format!(
        "{} record -q -o perf.data -N -e cpu-clock:u --call-graph dwarf ./shares 200 && mv shares moved",
        perf.display()
    ));
    lab.build("work", &[]);
    let report = lab.report("perf.data --view functions --elf work");
    assert!(
        report.has_caveat("elf-unused") && report.warns("work") && !report.warns("frame pointer"),
        "{report:?}"
    );
    let report = lab.report("perf.data --view functions --elf moved");
    assert!(
        !report.has_caveat("elf-unused") && report.value("heavy", "total_share") > 0.3,
        "{report:?}"
    );

    lab.run(&format!(
        "{} stat record -o perf.data -e task-clock:u ./moved 50 2>&1",
        perf.display()
    ));
    let report = lab.report("perf.data");
    assert!(report.has_caveat("only-counters") && !report.has_caveat("no-samples"), "{report:?}");
}

#[test]
fn the_flags_that_are_advised_for_java_name_its_code_in_perf_data() {
    let perf = need!(checker("bin/perf"));
    let (lab, java) = (Lab::with(&[]), need!(installed("java")));
    stdout_of(
        lab.command(need!(installed("javac"))).args(["-d", "."]).arg(Scratch::source("Hot.java")),
    );
    let record = |flags: &str| {
        let java = format!("echo $$ > pid; exec {} {flags} Hot", java.display());
        lab.run(&format!(
            "{} record -q -N -o perf.data -e cpu-clock:u sh -c '{java}'",
            perf.display()
        ));
        lab.report("perf.data --view functions")
    };
    let warnings = record("").0["warnings"].to_string();
    let words = warnings.split([' ', '"', ')']).filter(|word| word.starts_with("-XX:"));
    let flags = Vec::from_iter(words).join(" ");
    assert!(!warnings.contains("node") && !warnings.contains("-fno-omit"), "{warnings}");
    let report = record(&flags);
    lab.run("rm /tmp/perf-$(cat pid).map");
    // On a busy machine the program may end before any of its methods is compiled.
    assert!(
        report.sum(|name| name.contains("Hot.") || name == "Interpreter", "total_share") > 0.0,
        "{flags}: {report:?}"
    );
}

#[test]
fn json_types_each_warning_and_each_field() {
    let lab = Lab::with(&["work"]);
    lab.record("--sampler timer ./work hash 20 0").run("head -c -5 coreglass.rec > cut");
    let report = lab.report("cut --view functions");
    let caveats = report.0["caveats"].as_array().unwrap();
    assert_eq!(
        report.0["warnings"],
        serde_json::Value::from_iter(caveats.iter().map(|caveat| caveat["message"].clone()))
    );
    assert!(caveats.iter().any(|caveat| caveat["effect"] == "counts-incomplete"), "{report:?}");
    let columns = lab.report("--view functions").0["columns"].clone();
    let share = serde_json::json!({"key": "self_share", "type": "float", "unit": "share", "exactness": "sampled"});
    assert!(columns.as_array().unwrap().contains(&share), "{columns}");
}
