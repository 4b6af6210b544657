//! Packets that today's debuggers do not send: old ones, wrong ones, and none at all.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use coreglass_linux::procfs::Procfs;
use coreglass_testkit::need;

use crate::files::stranger;
use crate::support::{Lab, Running, eventually};

struct Client(BufReader<TcpStream>);

impl Client {
    fn connect(address: &str) -> Self {
        let mut client = Self(BufReader::new(TcpStream::connect(address).unwrap()));
        assert_eq!(client.ask("QStartNoAckMode"), "OK");
        client
    }

    fn send(&mut self, text: &str) {
        let body = text.replace('}', "}]");
        let packet = format!("${body}#{:02x}", body.bytes().fold(0, u8::wrapping_add));
        self.0.get_mut().write_all(packet.as_bytes()).unwrap();
    }

    fn reply(&mut self) -> String {
        let mut body = Vec::new();
        self.0.skip_until(b'$').unwrap();
        self.0.read_until(b'#', &mut body).unwrap();
        self.0.read_exact(&mut [0; 2]).unwrap();
        String::from_utf8_lossy(&body[..body.len() - 1]).replace("}]", "}")
    }

    fn ask(&mut self, text: &str) -> String {
        self.send(text);
        self.reply()
    }
}

fn waiting(lab: &Lab) -> Running {
    let mut target = Running::start(&mut lab.shell("exec ./history wait"));
    target.line();
    target
}

#[test]
fn the_older_packets_control_a_running_process() {
    let lab = Lab::with_history();
    let mut target = waiting(&lab);
    let (pid, (_server, address)) = (target.0.id(), lab.serve(&format!("-p {}", target.0.id())));
    let mut client = Client::connect(&address);
    client.send("vCont;c");
    let start = r#"jTraceStart:{"type": 1, "buffersize": 5000, "metabuffersize": 0}"#;
    assert_eq!([client.ask(start), client.ask(start)], ["1", "E04"]);
    assert!(client.ask(r#"jTraceConfigRead:{"traceid": 1}"#).contains(r#""buffersize":8192"#));
    target.send_byte();
    target.line();

    let mut read = |name: &str, id: u32, tid: u32, offset: u32| {
        client.ask(&format!(r#"jTrace{name}Read:{{"traceid": {id}, "threadid": {tid}, "offset": {offset}, "buffersize": 100}}"#))
    };
    let (first, second) = (read("Buffer", 1, pid, 0), read("Buffer", 1, pid, 2));
    assert!(
        first.len() == 200 && first.starts_with("02820282") && second[..28] == first[4..32],
        "{first}"
    );
    assert_eq!(
        [read("Buffer", 1, 1, 0), read("Meta", 2, pid, 0), read("Buffer", 1, pid, 9000)],
        ["E05", "E06", "E07"]
    );
    assert_eq!(client.ask(&format!(r#"jTraceStop:{{"traceid": 1, "threadid": {pid}}}"#)), "OK");
    assert_eq!(client.ask(r#"jTraceStop:{"traceid": 1}"#), "OK");
    assert_eq!(client.ask(r#"jLLDBTraceStart:{"type": "other", "iptTraceSize": 4096}"#), "E08");

    client.0.get_mut().write_all(&[3]).unwrap();
    assert!(client.reply().starts_with(&format!("T02thread:{pid:x};")));
}

#[test]
fn a_malformed_or_oversized_packet_gets_an_error_and_the_server_lives_on() {
    let lab = Lab::with_history();
    let (_server, address) = lab.serve("-- ./history");
    let mut client = Client::connect(&address);
    let long = "M0,1:".to_owned() + &"0".repeat(3 << 20);
    for packet in [
        &long,
        "m",
        "m0,ffffffffffffffff",
        "mffffffffffffffff,10",
        "Mzz",
        "X1,5:a",
        "p999",
        "P0=1",
        "G00",
        "Hgzz",
        "H",
        "Z0,0,1",
        "vCont;x",
        "vCont;c:1",
        "C",
        "qXfer:threads:read::ffff,1",
        "qXfer:",
        "vFile:pread:1",
        "jTraceStart:{",
        "jTraceStart:[]",
        r#"jLLDBTraceStart:{"iptTraceSize": 1e99}"#,
        r#"jLLDBTraceGetBinaryData:{"kind": "iptTrace", "tid": 1}"#,
    ] {
        assert!(client.ask(packet).starts_with('E'), "{packet:.40}");
    }
    client.0.get_mut().write_all(b"noise$g#00").unwrap();
    assert_eq!(
        [client.reply(), client.ask("unknown"), client.ask("é"), client.ask("")],
        ["E01", "", "", ""]
    );
    assert_eq!(client.ask("c"), "W53");
}

#[test]
fn a_client_that_goes_leaves_the_process_as_it_asked() {
    let lab = Lab::with_history();
    let done = coreglass_symbols::elf::Binary::open(&lab.path("history"))
        .unwrap()
        .functions_named("done")[0];
    for (engine, last, lives) in [
        ("software", "vCont;c", true),
        ("none", "vCont;c", true),
        ("software", "QSetDetachOnError:0", false),
        ("none", "k", false),
    ] {
        let mut target = waiting(&lab);
        let (mut server, address) = lab.serve(&format!("--engine {engine} -p {}", target.0.id()));
        let mut client = Client::connect(&address);
        assert_eq!(client.ask(&format!("Z0,{done:x},1")), "OK");
        client.send(last);
        drop(client);
        assert_eq!(server.exit_code(), Some(0));
        if lives {
            target.send_byte();
            drop(target.0.stdin.take());
        }
        assert_eq!(target.exit_code(), lives.then_some(83));
    }
    let (_server, address) = lab.serve("-- sleep 100");
    let pid = u32::from_str_radix(&Client::connect(&address).ask("qC")[2..], 16).unwrap();
    eventually(|| Procfs::default().stat(pid).is_none_or(|stat| stat.state == 'Z'));
}

#[test]
fn another_users_client_is_turned_away_and_the_server_waits_on() {
    let (stranger, lab) = (need!(stranger()), Lab::with(&[]));
    let (mut server, address) = lab.serve("--engine none -- sleep 100");
    // The packet kills the command, if it is heeded.
    let connect = format!(
        "bash -c 'exec <> /dev/tcp/{} >&0; printf \\$k#6b; cat'",
        address.replace(':', "/")
    );
    let _intruder = Running::start(&mut lab.shell_as(Some(stranger), &connect));
    let line = server.error_line();
    assert!(line.contains(&format!("it is another user's ({stranger})")), "{line}");
    assert!(Client::connect(&address).ask("qC").starts_with("QC"));
}

#[test]
fn wrong_calls_name_their_cause() {
    let lab = Lab::with(&[]);
    for (arguments, status, cause) in [
        ("--listen 0.0.0.0:0 -- true", 2, "--allow-remote"),
        ("-- ./nothing", 1, "cannot debug ./nothing: No such file"),
        ("-p 99999999", 1, "it is not running"),
        ("nothing.rec", 1, "there is no file nothing.rec"),
    ] {
        let (code, error) = lab.outcome(&format!("./coreglass serve {arguments}"));
        assert!(code == Some(status) && error.contains(cause), "{arguments}: {error}");
    }
}
