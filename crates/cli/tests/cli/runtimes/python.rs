//! CPython, against programs that measure their own shares.

use std::path::{Path, PathBuf};

use coreglass_testkit::{checker, need};

use super::{lab_with, share};
use crate::support::{Folded, Lab, Running};

const DEBIANS: &str = "/usr/bin/python3";

fn conda(name: &str) -> Result<PathBuf, String> {
    checker(&format!("runtimes/{name}/bin/python3"))
}

/// The samples that have Python's frames. How many have them depends on the machine's load, and is the
/// `python` benchmark's to measure.
#[track_caller]
fn matched(lab: &Lab, options: &str) -> Folded {
    let mut folded = lab.folded(options);
    assert!(share(&folded, "not matched") < 0.75, "{folded:#?}");
    folded.0.retain(|(stack, _)| !stack.contains("not matched"));
    folded
}

/// Records a way of sharing time, and checks the shares against the program's own figures.
#[track_caller]
fn shared(options: &str, python: &Path, way: &str) -> (Lab, Folded) {
    let lab = lab_with(&["shares.py", "turns.c"]);
    lab.run("cc -O2 -shared -fPIC turns.c -o libturns.so");
    let command =
        format!("./coreglass record -q -F 1499 {options} {} shares.py {way} 150", python.display());
    let spent = Vec::from_iter(
        lab.run(&command).split(' ').map(|word| word.trim().parse::<f64>().unwrap()),
    );
    let folded = matched(&lab, "");
    let under = |name: &str| {
        folded.count(|stack| stack.split(';').any(|frame| frame.rsplit('.').next() == Some(name)))
            as f64
    };
    let (found, truth) =
        (under("first") / (under("first") + under("second")), spent[0] / (spent[0] + spent[1]));
    assert!((found - truth).abs() < 0.07, "{command}: {found} for {truth}: {folded:#?}");
    assert!(
        under("first") + under("second") > 0.6 * folded.count(|_| true) as f64,
        "{command}: {folded:#?}"
    );
    (lab, folded)
}

#[test]
fn each_version_shows_its_functions_and_lines() {
    let mut pythons = vec![PathBuf::from(DEBIANS)];
    for version in ["3.10", "3.12", "3.13", "3.14", "3.14t", "3.15"] {
        pythons.push(need!(conda(&format!("python{version}"))));
    }
    for python in pythons {
        let (lab, folded) = shared("", &python, "pure");
        folded.assert_most(0.4, &["<module>;pure;timed;first;count"]);
        folded.assert_most(0.05, &["<module>;pure;timed;second;", "<lambda>;count"]);
        let source = String::from_utf8(lab.read("shares.py")).unwrap();
        let hot = source.lines().position(|line| line.ends_with("# the hot line")).unwrap() + 1;
        let lines = lab.report("--view functions --by line");
        assert_eq!(lines.rows()[0]["name"], format!("shares.py:{hot}"), "{python:?}");
        let annotated = lab.report("--view annotate --function count");
        assert_eq!(annotated.rows()[0]["name"], source.lines().nth(hot - 1).unwrap());
        let whole = ["Py_BytesMain;", ";second;_PyEval_EvalFrameDefault;", "<lambda>;"];
        matched(&lab, "--interpreter").assert_most(0.05, &whole);
    }
}

#[test]
fn arrays_threads_and_tasks_have_their_shares() {
    let python = need!(conda("numpy"));
    shared("", &python, "arrays").1.assert_most(0.1, &["first;", ";sort;", "array_sort"]);
    shared("", &python, "threads").1.assert_most(0.4, &["Thread.run;", "repeat;timed;first;count"]);
    shared("", &python, "tasks").1.assert_most(0.4, &["run_forever;", "repeat;timed;first;count"]);
}

#[test]
fn callers_that_alternate_over_one_c_function_never_get_each_others_native_frames() {
    for sampler in ["timer", "ptrace"] {
        let (_, folded) = shared(&format!("--sampler {sampler}"), DEBIANS.as_ref(), "alternating");
        folded.assert_most(0.3, &[".first;", ".take_turn;", "turn_of_one"]);
        let has = |caller: &str, callee: &str| {
            folded.count(|stack| stack.contains(caller) && stack.contains(callee))
        };
        assert_eq!(
            [has(".first;", "turn_of_two"), has(".second;", "turn_of_one")],
            [0, 0],
            "{sampler}"
        );
    }
}

#[test]
fn the_trampolines_for_perf_cut_no_stack() {
    for (version, option) in [("3.12", "perf"), ("3.13", "perf_jit"), ("3.15", "perf_jit")] {
        let (python, lab) = (need!(conda(&format!("python{version}"))), lab_with(&["shares.py"]));
        let command =
            format!("echo $$ > pid; exec {} -X {option} shares.py pure 60", python.display());
        lab.record(&format!("sh -c '{command}'; rm /tmp/*-$(cat pid).[dm][ua]*p"));
        let folded = matched(&lab, "");
        folded.assert_most(0.4, &["<module>;pure;timed;first;count"]);
        assert!(share(&folded, "[cut") < 0.05, "{version}: {folded:#?}");
    }
}

#[test]
fn perf_data_is_unwound_by_the_records_of_a_jitdump() {
    let (perf, python) = (need!(checker("bin/perf")), need!(conda("python3.13")));
    let lab = lab_with(&["shares.py"]);
    let command = format!("echo $$ > pid; exec {} -X perf_jit shares.py pure 60", python.display());
    lab.run(&format!(
        "{} record -q -N -o perf.data -k 1 -F 500 -e cpu-clock:u --call-graph dwarf,32768 sh -c '{command}'",
        perf.display()
    ));
    let folded = lab.folded("perf.data");
    lab.run("rm /tmp/jit-$(cat pid).dump");
    folded.assert_most(0.4, &["Py_RunMain", "py::pure", "py::first", "py::count"]);
}

const CORNERS: &str = r#"
import asyncio, sys, threading, time
SPIN = """
import time
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: sum(range(2000))
"""
exec(SPIN)
def in_thread(): spin(0.25)
thread = threading.Thread(target=in_thread); thread.start(); thread.join()

async def cancelled():
    try: await asyncio.get_running_loop().create_future()
    except asyncio.CancelledError: spin(0.25)
async def passing(depth): await (passing(depth - 1) if depth else cancelled())
async def main():
    task = asyncio.create_task(passing(1)); await asyncio.sleep(0); task.cancel(); await task
asyncio.run(main())

import importlib
interpreters = importlib.import_module("_xxsubinterpreters" if sys.version_info < (3, 13) else "_interpreters")
def host():
    other = interpreters.create()
    interpreters.run_string(other, SPIN + "def guest(): spin(0.25)\nguest()")
    interpreters.destroy(other)
host()
"#;

#[test]
fn a_thread_a_cancelled_task_and_a_subinterpreter_have_all_their_frames() {
    let lab = Lab::with(&[]);
    lab.write("corners.py", CORNERS);
    for python in [need!(conda("python3.10")), DEBIANS.into(), need!(conda("python3.14"))] {
        let folded = matched(lab.record(&format!("-F 997 {} corners.py", python.display())), "");
        folded.assert_most(0.1, &["run;in_thread;spin"]);
        folded.assert_most(0.1, &["passing;passing;", "cancelled;spin"]);
        folded.assert_most(0.1, &["<module>;host;", "<module>;guest;spin"]);
    }
}

const REGENERATING: &str = r#"
import time
def run(gap):
    names = {}
    exec("def work():\n" + "\n" * gap + "    for i in range(200000): j = i + i", names)
    names["work"]()
    names.clear()
while time.process_time() < 0.8: run(10); run(20)
"#;

#[test]
fn code_that_is_generated_anew_at_one_address_has_its_own_lines() {
    let lab = Lab::with(&[]);
    lab.write("again.py", REGENERATING);
    let report = lab.record(&format!("{DEBIANS} again.py")).report("--view functions --by line");
    let mut names = [0, 1].map(|row| report.rows()[row]["name"].as_str().unwrap().to_owned());
    names.sort();
    assert_eq!(names, ["<string>:12", "<string>:22"]);
}

const SERVER: &str = "
import os, sys, threading, time
def größe():
    while time.process_time() < 0.4: pass
def 待つ(): time.sleep(1000)
def descend(depth): größe() if depth == 0 else descend(depth - 1)
def in_child(): größe(); os._exit(0)
threading.Thread(target=待つ, daemon=True).start()
print(flush=True)
input()
if os.fork() == 0: in_child()
os.wait()
sys.setrecursionlimit(5000)
descend(3000)
";

#[test]
fn an_attached_process_shows_its_sleepers_its_children_and_the_inner_end_of_a_deep_stack() {
    let lab = Lab::with(&[]);
    lab.write("server.py", SERVER);
    let mut server = Running::start(&mut lab.shell(&format!("exec {DEBIANS} server.py")));
    server.line();
    let mut recorder =
        Running::start(&mut lab.shell(&format!("exec ./coreglass record -p {}", server.0.id())));
    recorder.error_line();
    server.send_byte();
    assert_eq!([server.exit_code(), recorder.exit_code()], [Some(0); 2]);
    let folded = lab.folded("");
    folded.assert_most(0.3, &["<module>;in_child;größe"]);
    // So long a reading often loses the CPU on a busy machine. Its sample then says so.
    let deep = "[cut: too many frames];descend;descend;";
    folded.assert_most(0.01, &[deep, "descend;größe"]);
    assert!(share(&folded, deep) + share(&folded, "not matched") > 0.3, "{folded:#?}");
    lab.folded("--off-cpu").assert_most(0.3, &["Thread.run;待つ;"]);
}

#[test]
fn a_damaged_interpreter_and_an_unknown_one_give_native_frames_and_one_note() {
    let lab = Lab::with(&[]);
    let wrecker = "
import ctypes, os, sys, time
ctypes.c_uint64.from_address(id(sys._getframe().f_code) + 128).value = 0x4141414141414141
while time.process_time() < 0.6: sum(range(10000))
os._exit(0)";
    lab.write("wrecker.py", wrecker);
    let future = "const unsigned long Py_Version = 0x036300f0; char _PyRuntime[4096] = \"xdebugpy\";
        void _PyEval_EvalFrameDefault(void) { for (volatile long turn = 0; turn < 300000000; turn++) continue; }
        int main(void) { _PyEval_EvalFrameDefault(); }";
    lab.compile("future", "-rdynamic", future);
    for (command, cause) in
        [(format!("{DEBIANS} wrecker.py"), "make no sense"), ("./future".into(), "from 3.10")]
    {
        lab.record(&command).folded("").assert_most(0.7, &["_PyEval_EvalFrameDefault"]);
        let report = lab.report("--view tree");
        let warnings = report.0["warnings"].as_array().unwrap().iter().map(ToString::to_string);
        let notes = Vec::from_iter(warnings.filter(|warning| warning.contains("Python")));
        assert!(matches!(&notes[..], [note] if note.contains(cause)), "{notes:?}");
    }
}
