//! The counters, as Prometheus reads them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use coreglass_testkit::{checker, need, stdout_of};
use serde_json::Value;

use crate::support::{Lab, Running, eventually};

const TARGETS: &str =
    r#"./loops fma 200000 & ./threads named 'a"b\c,=' 200000 & trap 'kill 0' EXIT; echo; read _"#;

/// The processes, the watcher and its address. The first must be ended by closing its input.
fn serve(lab: &Lab) -> (Running, Running, String) {
    let mut targets = Running::start(lab.command("setsid").args(["sh", "-c", TARGETS]));
    targets.line();
    let watch = format!("exec ./coreglass watch --prometheus 0 -i 0.2 -p {}", targets.0.id());
    let mut watcher = Running::start(&mut lab.shell(&watch));
    let address = watcher.error_line().split('/').nth(2).unwrap().to_owned();
    (targets, watcher, address)
}

fn ask(address: &str, request: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(request.as_bytes()).unwrap();
    let _ = stream.read_to_string(&mut answer);
    answer
}

/// Each block of PromQL in the manual.
fn documented_queries() -> Vec<&'static str> {
    let blocks = include_str!("../../../../../docs/watch.md").split("```promql\n").skip(1);
    blocks.map(|block| block.split_once("```").unwrap().0).collect()
}

#[test]
fn prometheus_scrapes_it_and_answers_the_documented_queries() {
    let (prometheus, promtool) = (need!(checker("bin/prometheus")), need!(checker("bin/promtool")));
    let lab = Lab::with(&["loops", "threads"]);
    let (mut targets, mut watcher, address) = serve(&lab);
    assert!(address.starts_with("127.0.0.1:"));
    // A client that says nothing holds up no other.
    let _silent = TcpStream::connect(&address).unwrap();
    assert!(ask(&address, "GET /other HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(ask(&address, "nonsense\0\r\n\r\n").starts_with("HTTP/1.1 400"));

    let job = format!(
        "{{job_name: coreglass, scrape_interval: 500ms, static_configs: [{{targets: ['{address}']}}]}}"
    );
    lab.write("prometheus.yml", format!("scrape_configs: [{job}]"));
    let own = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"];
    let _server = Running::start(
        lab.command(prometheus).args(flags).arg(format!("--web.listen-address={own}")),
    );
    let query = |text: &str| {
        let mut command = lab.command(&promtool);
        let output = command
            .args(["query", "instant", "-o", "json", &format!("http://{own}"), text])
            .output();
        serde_json::from_slice::<Vec<Value>>(&output.unwrap().stdout).ok()
    };
    let queries = documented_queries();
    let has_answer = |text| query(text).is_some_and(|rows| !rows.is_empty());
    eventually(|| {
        has_answer(queries[0]) && has_answer(r#"coreglass_cpu_seconds_total{process="a\"b\\c,="}"#)
    });
    assert_eq!(query(queries[0]).unwrap()[0]["metric"]["process"], "loops");
    assert!(queries.len() >= 3 && queries.iter().all(|text| query(text).is_some()));

    let page = ask(&address, "GET /metrics HTTP/1.0\r\n\r\n");
    lab.write("page", page.split_once("\r\n\r\n").unwrap().1);
    stdout_of(lab.shell("\"$0\" check metrics < page").arg(&promtool));
    targets.send_byte();
    assert_eq!(watcher.exit_code(), Some(0));
}
