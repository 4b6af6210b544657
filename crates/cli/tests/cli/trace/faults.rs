//! Crashes of the target, signals to coreglass, and damaged traces.

use coreglass_model::event::Event;
use coreglass_model::recording::Writer;
use coreglass_pt::stretch::{Packer, Unpacker};
use coreglass_testkit::Scratch;

use super::attach::{assert_ends_well, has_arena, is_traced, start_service};
use super::recording::events;
use crate::support::{Lab, Running, eventually};

#[test]
fn a_crash_keeps_the_flow_up_to_the_faulting_instruction() {
    let lab = Lab::with_shapes();
    let (code, summary) = lab.outcome("ulimit -c 0; ./coreglass trace ./shapes crash");
    assert_eq!(code, Some(128 + 11));
    assert!(
        summary.contains("was killed by SIGSEGV at address 0x0")
            && summary.contains("Last calls of shapes"),
        "{summary}"
    );
    let last = lab.report("--view last-calls");
    let source = std::fs::read_to_string(Scratch::source("shapes.c")).unwrap();
    let line = source.lines().position(|line| line.ends_with("// the crash")).unwrap() + 1;
    assert_eq!(last.names()[..2], ["crash", "main"]);
    assert_eq!(last.rows()[0]["line"], format!("shapes.c:{line}"));
    let calls: Vec<_> = last.rows().iter().filter(|row| row["view"] == "last-calls").collect();
    assert!(calls[0]["name"] == "leaf" && calls[0]["instructions"].is_u64());
    assert!(calls[1]["name"] == "crash" && calls[1]["instructions"].is_null());
}

#[test]
fn a_signal_to_coreglass_lets_the_target_go_and_ends_the_recording() {
    let lab = Lab::with(&["service"]);
    let service = start_service(&lab);
    let pid = service.0.id();
    for (signal, mode) in [("INT", "--trigger slow_path"), ("TERM", "--counts"), ("HUP", "")] {
        let mut tracer = Running::start(
            &mut lab
                .shell(&format!("exec env --default-signal ./coreglass trace -q {mode} -p {pid}")),
        );
        eventually(|| has_arena(pid));
        std::thread::sleep(std::time::Duration::from_millis(200));
        tracer.signal(signal);
        assert_eq!(tracer.exit_code(), Some(0));
        assert!(!is_traced(pid) && !has_arena(pid));
        let report = lab.report("");
        assert!(report.value("mix", "instructions") > 0.0 && !report.warns("incomplete"));
    }
    assert_ends_well(service);
}

#[test]
fn a_command_is_let_go_and_gets_the_signal_itself() {
    let lab = Lab::with(&[]);
    lab.write("script", "trap 'sleep 0.3; grep TracerPid /proc/$$/status; exit 7' TERM; echo ready; while :; do :; done");
    let mut traced = Running::start(&mut lab.shell("exec ./coreglass trace -q sh script"));
    assert_eq!(traced.line(), "ready");
    traced.signal("TERM");
    assert_eq!((traced.line(), traced.exit_code()), ("TracerPid:\t0".into(), Some(7)));
    assert!(!lab.report("").warns("incomplete"));
}

#[test]
fn a_target_outlives_a_tracer_that_is_killed_outright_and_the_trace_so_far_opens() {
    let lab = Lab::with(&[]);
    lab.run("head -c 3000000 coreglass > input");
    let mut target = Running::start(&mut lab.shell("echo ready; read line; while [ ! -e stop ]; do : $((n += 1)); done; gzip -c input | gzip -dc | cmp - input && echo ok"));
    assert_eq!(target.line(), "ready");
    let mut tracer =
        Running::start(&mut lab.shell(&format!("exec ./coreglass trace -q -p {}", target.0.id())));
    eventually(|| has_arena(target.0.id()));
    target.send_byte();
    eventually(|| {
        lab.path("coreglass.rec").exists() && lab.report("").total("instructions") > 1_000_000
    });
    tracer.signal("KILL");
    assert_eq!(tracer.exit_code(), None);
    eventually(|| !is_traced(target.0.id()) && !has_arena(target.0.id()));
    lab.write("stop", "");
    assert_eq!((target.line(), target.exit_code()), ("ok".into(), Some(0)));
    lab.report("").assert_warns("incomplete");
}

/// Rewrites the trace, with `change` applied to the packets of one stretch in its middle.
fn with_middle_stretch(lab: &Lab, change: impl Fn(&mut Vec<u8>)) {
    let mut writer = Writer::new(Vec::new()).unwrap();
    let events = events(&lab.path("whole.rec"));
    let image = super::recording::image_of(&events);
    for mut event in events {
        if let Event::Packets(stretch) = &mut event
            && stretch.sequence == 3
        {
            let mut packets = Unpacker::default().unpack(&image, stretch).unwrap().to_vec();
            change(&mut packets);
            if packets.is_empty() {
                continue;
            }
            (stretch.packed, stretch.token_table) =
                (Packer::new().unwrap().pack(&packets).unwrap(), 0);
        }
        writer.write(&event).unwrap();
    }
    lab.write("coreglass.rec", writer.finish().unwrap());
}

#[test]
fn damage_gives_a_marked_gap_and_decoding_resumes() {
    let lab = Lab::with_shapes();
    let whole =
        lab.trace("-o whole.rec ./shapes recursion 31").report("whole.rec").total("instructions");
    let scribble = |packets: &mut Vec<u8>| packets[100..140].fill(0xad);
    for (change, cause) in
        [(&scribble as &dyn Fn(&mut Vec<u8>), "is damaged"), (&Vec::clear, "is missing")]
    {
        with_middle_stretch(&lab, change);
        for view in ["mix", "functions"] {
            let report = lab.report(&format!("--view {view}"));
            report.assert_warns("1 gap");
            report.assert_warns(cause);
            assert!((whole * 3 / 4..whole).contains(&report.total("instructions")));
        }
        // The frames below the gap are found again from the returns.
        assert_eq!(
            lab.folded("").count(|stack| stack.ends_with("fibonacci") && !stack.contains(";main;")),
            0
        );
        assert_eq!(lab.report("--view calls").value("exit", "calls"), 1.0);
    }
}

#[test]
fn a_piece_cut_from_the_middle_of_the_file_is_a_gap() {
    let lab = Lab::with(&[]);
    lab.run("head -c 20000000 coreglass > input");
    let whole = lab.trace("gzip -c input > /dev/null").report("").total("instructions");
    let mut bytes = lab.read("coreglass.rec");
    bytes.drain(bytes.len() / 2..bytes.len() / 2 + 1000);
    lab.write("coreglass.rec", bytes);
    let report = lab.report("");
    report.assert_warns("part of the trace is missing");
    assert!((whole / 2..whole).contains(&report.total("instructions")));
}

#[test]
fn a_million_symbols_fit_under_a_memory_limit() {
    let lab = Lab::with(&[]);
    let functions: String = (0..1_000_000)
        .map(|n| format!(".type f{n}, @function; f{n}: ret; .size f{n}, 1\n"))
        .collect();
    lab.write("many.s", format!("{functions}.globl main; main: call f999999; call f5; xor %eax, %eax; ret\n.section .note.GNU-stack\n"));
    lab.run("cc many.s -o many && ulimit -v 1000000 && ./coreglass trace -q --trigger f5 ./many");
    let last = lab.report("--view last-calls");
    assert!(last.names()[0] == "f5" && last.names().contains(&"f999999"));
}

#[test]
fn an_overflowed_stack_is_folded_and_a_closed_pipe_is_no_crash() {
    let lab = Lab::with(&[]);
    lab.write(
        "endless.c",
        "int down(int n) { return down(n + 1) + 1; } int main(void) { return down(0); }",
    );
    lab.run("cc endless.c -o endless; ulimit -c 0; ./coreglass trace -q sh -c './endless; yes | head -1'");
    let last = lab.report("--view last-calls");
    let names = last.names();
    assert!(
        matches!(names[..6], ["down", "down", more, "main", ..] | ["down", more, "main", ..] if more.ends_with("more frames]")),
        "{names:?}"
    );
    assert_eq!(lab.report("").rows().iter().filter(|row| row["view"] == "finding").count(), 1);
}
