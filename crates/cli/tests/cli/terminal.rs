//! Help, colour, progress and closed pipes.

use coreglass_testkit::{installed, need};

use crate::support::Lab;

fn lab() -> Lab {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1-trace.rec"));
    lab
}

#[test]
fn every_command_has_help_with_examples() {
    let lab = lab();
    let help = lab.run("./coreglass --help");
    let listed = help.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap().lines();
    let commands = Vec::from_iter(
        listed
            .filter(|line| !line.starts_with("   "))
            .filter_map(|line| line.split_whitespace().next()),
    );
    assert!(commands.len() > 10, "{commands:?}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        let help = lab.run(&format!("./coreglass {command} --help"));
        assert!(
            help.split("Examples:")
                .nth(1)
                .is_some_and(|line| line.contains(&format!("coreglass {command}"))),
            "{help}"
        );
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let lab = lab();
    for command in [
        "report",
        "report --format html",
        "report --format csv",
        "diff coreglass.rec coreglass.rec",
        "doctor",
        "export --to pprof",
        "export --to folded",
        "export --to perfetto",
        "completions bash",
        "--help",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let (code, error) = crate::support::outcome(
            lab.shell(&format!("exec ./coreglass {command}")).stdout(writer),
        );
        assert!(code == Some(0) && !error.contains("pipe"), "{command}: {code:?} {error}");
    }
}

#[test]
fn a_terminal_gets_styles_unless_no_color_and_progress_only_for_long_work() {
    need!(installed("script"));
    let lab = lab();
    let on_terminal = |command: &str| {
        lab.run(&format!("TERM=xterm script -qec '{command}' /dev/null < /dev/null"))
    };
    assert!(on_terminal("NO_COLOR= ./coreglass report").contains("\x1b[1m"));
    for command in ["report", "diff coreglass.rec coreglass.rec", "doctor", "--help"] {
        assert!(
            !on_terminal(&format!("NO_COLOR=1 ./coreglass {command}")).contains("\x1b[1m"),
            "{command}"
        );
    }
    let slow = "(sleep 3; cat coreglass.rec) | ./coreglass report -";
    assert!(on_terminal(slow).contains("importing"));
    assert!(!lab.outcome(slow).1.contains("importing"));
    assert!(
        on_terminal("./coreglass report --format html || true").contains("name a file with -o")
    );
}
