//! The full-screen view, in tmux.

use std::path::PathBuf;

use coreglass_testkit::{checker, need, stdout_of};

use super::ARM;
use crate::support::{Lab, eventually};

/// It runs the watcher again after each end, and says whether the terminal's settings were kept.
const PANE: &str = r#"set -m; before=$(stty -g)
sh -c './loops fma 200000 & ./threads named spinner 200000 & wait' & echo $! > target
trap 'kill -- -$(cat target)' EXIT
check() { echo "status $1 $([ "$(stty -g)" = "$before" ] && echo restored)"; read -r _; clear; }
round() {
    sh -c 'echo $$ > watcher; exec ./coreglass watch -i 0.3 -p $(cat target)'; status=$?
    if [ $status = 148 ]; then check stopped; fg > /dev/null; status=$?; fi
    check $status
}
round; round; round; round; round; round; round"#;

struct Tmux {
    lab: Lab,
    program: PathBuf,
}

impl Tmux {
    fn start(program: PathBuf) -> Self {
        let tmux = Self { lab: Lab::with(&["loops", "threads"]), program };
        tmux.lab.write("pane", PANE);
        tmux.run("-f /dev/null new-session -d -x 80 -y 24 bash pane ; set status off ; resize-window -x 80 -y 24");
        tmux
    }

    fn run(&self, words: &str) -> String {
        stdout_of(
            self.lab.command(&self.program).args(["-u", "-S", "socket"]).args(words.split(' ')),
        )
    }

    fn press(&self, keys: &str) {
        self.run(&format!("send-keys {keys}"));
    }

    #[track_caller]
    fn wait_for(&self, is_ready: impl Fn(&str) -> bool) -> String {
        let mut screen = String::new();
        eventually(|| {
            let now = self.run("capture-pane -p");
            let is_steady = now == std::mem::replace(&mut screen, now.clone());
            if !is_steady {
                println!("{now}");
            }
            is_steady && is_ready(&now)
        });
        screen
    }

    #[track_caller]
    fn shows(&self, parts: &[&str]) -> String {
        self.wait_for(|screen| parts.iter().all(|part| screen.contains(part)))
    }

    #[track_caller]
    fn assert_restored(&self, status: &str) {
        let screen = self.shows(&["status "]);
        assert!(screen.contains(&format!("status {status} restored")), "{screen}");
        assert_eq!(self.run("display -p #{alternate_on}#{cursor_flag}"), "01\n");
        self.press("Enter");
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        let _ = self.lab.shell("kill -s TERM -- -$(cat target)").output();
        let _ = self.lab.command(&self.program).args(["-S", "socket", "kill-server"]).output();
    }
}

fn line_of(screen: &str, part: &str) -> usize {
    screen.lines().position(|line| line.contains(part)).unwrap_or(usize::MAX)
}

#[test]
fn it_sorts_filters_groups_pauses_and_finds_functions() {
    let tmux = Tmux::start(need!(checker("bin/tmux")));
    let vector = if ARM { "vec128" } else { "vec256" };
    let screen =
        tmux.shows(&["By class", vector, " loops ", " spinner ", "History of ALL", "▼CPU"]);
    assert_eq!(line_of(&screen, "q quit"), 23);

    tmux.press("Left r");
    tmux.wait_for(|screen| {
        screen.contains("▼NAME")
            && line_of(screen, " loops ") == line_of(screen, " spinner ").wrapping_add(1)
    });
    tmux.press("/ L o o Enter");
    tmux.wait_for(|screen| {
        screen.contains("rows: Loo") && screen.contains(" loops ") && !screen.contains(" spinner ")
    });
    tmux.press("Enter");
    let screen = tmux.shows(&["Functions of loops", "fma_loop", "History of loops"]);
    let figures = screen.lines().nth(line_of(&screen, "fma_loop")).unwrap().split_whitespace();
    let vector_share = figures.filter_map(|word| word.parse::<f64>().ok()).nth(1).unwrap();
    assert!((vector_share - 80.0).abs() < 10.0, "{screen}");

    tmux.press("Enter g g");
    tmux.shows(&["By category", "mul-add"]);
    tmux.press("p");
    let paused = tmux.shows(&["PAUSED"]);
    std::thread::sleep(std::time::Duration::from_millis(700));
    assert_eq!(tmux.shows(&[]), paused);
    tmux.press("[");
    tmux.shows(&["PAUSED, 1 back"]);

    for (columns, rows) in [(132, 40), (3, 2), (40, 10)] {
        tmux.run(&format!("resize-window -x {columns} -y {rows}"));
        tmux.wait_for(|screen| {
            rows < 10 || (line_of(screen, "q quit") == rows - 1 && screen.contains(" loops "))
        });
    }
}

#[test]
fn every_exit_restores_the_terminal() {
    let tmux = Tmux::start(need!(checker("bin/tmux")));
    for way_out in ["q", "C-c", "TERM", "HUP", "QUIT", "C-z", "target"] {
        tmux.shows(&["By class", " loops "]);
        assert_eq!(tmux.run("display -p #{alternate_on}"), "1\n");
        match way_out {
            "q" | "C-c" => tmux.press(way_out),
            "C-z" => {
                tmux.press(way_out);
                tmux.assert_restored("stopped");
                tmux.shows(&["By class", " loops "]);
                tmux.press("q");
            }
            "target" => {
                tmux.lab.run("kill -s TERM -- -$(cat target)");
                tmux.shows(&["has ended", "%TOTAL"]);
            }
            signal => drop(tmux.lab.run(&format!("kill -{signal} $(cat watcher)"))),
        }
        tmux.assert_restored("0");
    }
}
