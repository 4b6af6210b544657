//! Debug files from a server, which here is one on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use coreglass_testkit::{installed, need};

use crate::support::{Lab, Report};

const ID: &str = "abcdef01";

/// Serves the lab's files `ID.debug`, and gives its address and the ids that it is asked for.
fn serve(lab: &Lab) -> (String, mpsc::Receiver<String>) {
    let (listener, folder, (tell, asked)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), lab.path(""), mpsc::channel());
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let id =
                request.strip_prefix("GET /buildid/").unwrap().split_once("/debuginfo ").unwrap().0;
            _ = tell.send(id.to_owned());
            let body = std::fs::read(folder.join(format!("{id}.debug"))).unwrap_or_default();
            let status = if body.is_empty() { 404 } else { 200 };
            let head = format!("HTTP/1.0 {status} -\r\nContent-Length: {}\r\n\r\n", body.len());
            _ = client.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (url, asked)
}

fn stripped_lab(before_splitting: &str) -> Lab {
    let lab = Lab::with(&["loops"]);
    lab.build("shares", &[&format!("-Wl,--build-id=0x{ID}")]);
    lab.run(&format!(
        "{before_splitting} && objcopy --only-keep-debug shares {ID}.debug && strip shares"
    ));
    lab.record("-- ./shares 200");
    lab
}

fn report(lab: &Lab, variables: &str) -> Report {
    Report::parse(
        &lab.run(&format!(
            "no_proxy=* {variables} ./coreglass report --view functions --format json"
        )),
    )
}

#[test]
fn a_stripped_program_is_named_and_no_server_is_asked_twice() {
    need!(installed("curl").and(installed("dwz")));
    // The name of an inlined function is then in a file that the debug file refers to.
    let lab = stripped_lab(
        "cp shares twin && dwz -m common -M /nowhere shares twin && \
         mv common $(readelf -n common | sed -n 's/.*Build ID: //p').debug",
    );
    let (url, asked) = serve(&lab);
    assert!(report(&lab, "").names()[0].starts_with("shares+0x"));
    for is_first in [true, false] {
        let functions = report(&lab, &format!("DEBUGINFOD_URLS='file:///nowhere {url}'"));
        assert!(
            functions.value("heavy", "total_share") > 0.6
                && functions.value("inlined_work", "total_share") > 0.6
        );
        assert!(!functions.has_caveat("debug-file-unfetched"));
        assert_eq!(asked.try_iter().next().as_deref(), is_first.then_some(ID));
        asked.try_iter().for_each(drop);
    }
}

#[test]
fn a_server_that_is_silent_or_sends_another_file_gives_one_note() {
    need!(installed("curl"));
    let (lab, silent) = (stripped_lab("true"), TcpListener::bind("127.0.0.1:0").unwrap());
    lab.run(&format!("cp loops {ID}.debug"));
    let silent_url = format!("http://{} DEBUGINFOD_MAXTIME=1", silent.local_addr().unwrap());
    for (server, cause) in [(silent_url, "timed out"), (serve(&lab).0, "sent another file")] {
        let functions = report(&lab, &format!("DEBUGINFOD_URLS={server}"));
        functions.assert_warns(cause);
        assert_eq!(functions.0["warnings"].to_string().matches("could not be fetched").count(), 1);
        assert!(functions.names()[0].starts_with("shares+0x"));
        assert_eq!(lab.run("find .cache/debuginfod_client -type f"), "");
    }
}
