//! What `serve` must do just as gdbserver and lldb-server do.

use coreglass_testkit::{checker, need};

use super::assert_has;
use crate::support::Lab;

const FLAGS: &str = "-nx -batch -x commands ./debugged";
const ENGINES: [&str; 3] = ["--engine none", "--engine software", "--stores"];
const SCRIPT: &str = "break main\ncontinue\nprint own\nwatch watched\ncontinue\nprint own\nprint errno
    print $_siginfo.si_signo\nawatch copy\ncontinue\nbacktrace 2\ndelete 3\nthread apply all -q print own\ncontinue\ndelete
    continue\nprint $_siginfo.si_signo\nprint $_siginfo.si_code\nset $xmm3.v4_float[2] = 1.5\nprint $xmm3.v4_float[2]
    print $ftag\nprint $mxcsr\nbreak after_child\nbreak in_child";
/// What follows that, for each way of dealing with the fork.
const ENDINGS: [&str; 3] = [
    "continue\nprint status\nprint $eflags & 0x200\ncontinue\nprint $_siginfo._sifields._sigfault.si_addr\ncontinue",
    "set follow-fork-mode child\ncontinue\nbacktrace\nprint own\ncontinue",
    "set detach-on-fork off\nset follow-fork-mode child\ncontinue\ncontinue\ninferior 1\ncontinue\nprint status\nkill",
];

/// From the first breakpoint on, without the numbers that differ in each run and what a server says for itself.
fn comparable(text: &str) -> Vec<String> {
    let is_noise = |line: &str| {
        let starts = [
            "Reading ",
            "Detaching from",
            "Child ",
            "Remote side",
            "Killing ",
            "coreglass:",
            "[New Thread",
            "warning: ",
        ];
        line.trim().is_empty() || starts.iter().any(|start| line.starts_with(start))
    };
    let mask = |line: &str| {
        let most_digits = if line.starts_with('$') { 5 } else { 2 };
        let is_kept = |word: &str| word.chars().filter(char::is_ascii_digit).count() <= most_digits;
        Vec::from_iter(line.split_whitespace().map(|word| if is_kept(word) { word } else { "N" }))
            .join(" ")
    };
    let lines = text
        .lines()
        .skip_while(|line| !line.starts_with("Breakpoint 1,"))
        .filter(|line| !is_noise(line));
    lines.map(mask).collect()
}

#[test]
fn one_script_gives_the_same_output_as_through_gdbserver() {
    let (gdb, gdbserver, lab) =
        (need!(checker("bin/gdb")), need!(checker("bin/gdbserver")), Lab::with(&[]));
    lab.build("debugged", &["-O0"]);
    for ending in ENDINGS {
        let debug = |server: String| {
            comparable(&lab.debug(&gdb, FLAGS, &format!("set sysroot /\ntarget remote | {server} ./debugged 2> /dev/null\n{SCRIPT}\n{ending}")))
        };
        let theirs = debug(format!("{} -", gdbserver.display()));
        assert_has(
            &theirs.join("\n"),
            &["$1 = 5", "New value = 1", "$2 = 42", "$3 = 33", "SIGUSR1"],
        );
        for engine in ENGINES {
            let ours = debug(format!("./coreglass serve {engine} --"));
            let first = ours.iter().zip(&theirs).find(|(ours, theirs)| ours != theirs);
            assert!(ours == theirs, "{engine}: {first:?} in {ours:#?}");
        }
    }
}

#[test]
fn vector_registers_are_read_and_changed_where_the_cpu_has_them() {
    let (gdb, lab) = (need!(checker("bin/gdb")), Lab::with(&[]));
    let is_wide = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" avx512f");
    let (name, lanes) = if is_wide { ("zmm17", 16) } else { ("ymm9", 8) };
    let source = format!(
        r#"int in[16] = {{[{lanes} - 1] = 77}}, out[16];
        int main(void) {{ asm("vmovups in(%rip), %{name}; has_vector: vmovups %{name}, out(%rip)"); return out[{lanes} - 2]; }}"#
    );
    lab.compile("debugged", "", &source);
    for engine in ENGINES {
        let (vector, last) = (format!("${name}.v{lanes}_int32"), lanes - 1);
        let commands = format!(
            "break *&has_vector\ncontinue\nprint {vector}[{last}]\nset {vector}[{last} - 1] = 9\ncontinue"
        );
        let text = lab.debug(
            &gdb,
            FLAGS,
            &format!("target remote | ./coreglass serve {engine} -- ./debugged\n{commands}"),
        );
        assert_has(&text, &["$1 = 77", "exited with code 011"]);
    }
}

#[test]
fn a_process_that_is_let_go_keeps_no_watchpoint() {
    let (gdb, lab) = (need!(checker("bin/gdb")), Lab::with(&[]));
    let source = r#"#include <stdio.h>
        #include <unistd.h>
        volatile int word;
        int main(void) { word = 1; usleep(500000); word = 2; fclose(fopen("survived", "w")); }"#;
    lab.compile("debugged", "", source);
    for engine in ENGINES {
        let server = format!("echo $$ > pid; exec ./coreglass serve {engine} -- ./debugged");
        let commands = "set breakpoint always-inserted on\nbreak main\ncontinue\nwatch word\ncontinue\nshell kill -9 $(cat pid)";
        lab.debug(&gdb, FLAGS, &format!("target remote | {server}\n{commands}"));
        crate::support::eventually(|| std::fs::remove_file(lab.path("survived")).is_ok());
    }
}

#[test]
fn lldb_gets_linuxs_signals_watchpoints_thread_locals_and_the_last_write() {
    let (lldb, lab) = (need!(checker("bin/lldb")), Lab::with(&[]));
    lab.build("debugged", &["-O0"]);
    let (_server, address) = lab.serve("--stores -- ./debugged");
    let commands = "breakpoint set -n main\ncontinue\nwatchpoint set variable watched\ncontinue\nexpression own
        process plugin packet monitor last-write `(long)&watched`\nwatchpoint delete 1\nprocess handle -s false SIGUSR1 SIGSEGV\ncontinue";
    let text = lab.debug(
        &lldb,
        "--no-lldbinit --batch --source commands",
        &format!("target create debugged\ngdb-remote {address}\n{commands}"),
    );
    assert_has(
        &text,
        &[
            "new value: 1",
            "= 42",
            "in work at ",
            "signal: SIGUSR1",
            "signal: SIGSEGV",
            "status = 11",
        ],
    );
}
