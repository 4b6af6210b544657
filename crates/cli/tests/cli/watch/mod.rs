//! `coreglass watch`.

mod formats;
mod machine;
mod processes;
mod prometheus;
mod screen;

use serde_json::Value;

use crate::support::Lab;

const ARM: bool = cfg!(target_arch = "aarch64");
const VECTOR: &str = if ARM { "128-bit vector" } else { "256-bit vector" };

impl Lab {
    /// Watches a script from its start to its end, and gives the standard output and error.
    #[track_caller]
    fn watch_with(&self, watcher: &str, script: &str) -> (String, String) {
        self.write("script", script);
        let output = self.run(&format!(
            "rm -f gate; mkfifo gate; sh -c 'read _ < gate; . ./script' > /dev/null &
            {{ {watcher} -p $! 2>&1 > out; echo $? > status; }} | {{ read _; echo > gate; cat > err; }}
            cat out; exit $(cat status)"
        ));
        (output, String::from_utf8(self.read("err")).unwrap())
    }

    /// The processes of one interval that spans the script.
    #[track_caller]
    fn watch(&self, flags: &str, script: &str) -> Watched {
        let watcher = format!("./coreglass watch --timer --json -i 1000 -s 1000000 {flags}");
        Watched::parse(&self.watch_with(&watcher, script).0)
    }
}

/// A line of JSON.
#[derive(Debug)]
struct Watched(Value);

impl Watched {
    #[track_caller]
    fn parse(text: &str) -> Self {
        let line = text.lines().find(|line| line.starts_with('{'));
        Self(serde_json::from_str(line.unwrap_or_else(|| panic!("no JSON in {text}"))).unwrap())
    }

    fn named(&self, name: &str) -> Vec<&Value> {
        self.0["processes"].as_array().unwrap().iter().filter(|row| row["name"] == name).collect()
    }

    fn sum(&self, name: &str, key: &str) -> f64 {
        self.named(name).iter().map(|row| row[key].as_f64().unwrap()).sum()
    }

    /// Over all processes of that name, by their samples in user code.
    #[track_caller]
    fn assert_share(&self, name: &str, group: &str, expected: f64) {
        let weighed = |row: &&Value| {
            row["user_ns"].as_f64().unwrap() * row["mix"][group].as_f64().unwrap_or(0.0)
        };
        let share = self.named(name).iter().map(weighed).sum::<f64>() / self.sum(name, "user_ns");
        assert!((share - expected).abs() <= 0.03, "{group} of {name} is {share}: {}", self.0);
    }
}
