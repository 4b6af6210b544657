//! Controlling the traces of another process.
#![cfg(target_arch = "x86_64")]
#![allow(clippy::unwrap_used)]

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use coreglass::trace::{Engine, Error, Options, Tracer};
use coreglass_linux::procfs::Procfs;
use coreglass_pt::packet::find_sync;
use coreglass_testkit::Scratch;

fn eventually(mut holds: impl FnMut() -> bool) {
    assert!((0..60_000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        holds()
    }));
}

#[test]
fn traces_are_started_read_and_stopped_and_each_failure_has_its_error() {
    let scratch = Scratch::default();
    let program = scratch.build("threads", &[]);
    let mut child = scratch
        .command(program)
        .args(["service", "1"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut lines, pid) = (BufReader::new(child.stdout.take().unwrap()).lines(), child.id());
    lines.next();
    let [_, sleeper, busy] = Procfs::default().threads(pid)[..] else { panic!() };
    assert!(matches!(Tracer::attach(std::process::id(), Engine::Auto), Err(Error::Unsupported(_))));
    let tracer = Tracer::attach(pid, Engine::Auto).unwrap();

    let options = Options::new().buffer_size(5000);
    let one = tracer.start_thread(busy, options).unwrap();
    let configuration = tracer.configuration(one).unwrap();
    assert_eq!((configuration.buffer_size, configuration.threads), (8192, vec![busy]));
    let read = |offset, length| tracer.read_data(one, None, offset, length);
    eventually(|| read(0, usize::MAX).unwrap().len() > 8000);
    let packets = read(0, usize::MAX).unwrap();
    assert!(
        packets.len() <= 8192
            && find_sync(&packets).is_some()
            && read(100, 10).unwrap().len() == 10
    );
    assert!(tracer.read_metadata(one, None, 0, 100).is_ok());

    assert!(matches!(read(9000, 1), Err(Error::BadOffset { offset: 9000, .. })));
    assert!(
        matches!(tracer.start_thread(busy, options), Err(Error::AlreadyTraced(tid)) if tid == busy)
    );
    assert!(matches!(tracer.start_process(options), Err(Error::AlreadyTraced(_))));
    assert!(matches!(tracer.read_data(one, Some(pid), 0, 1), Err(Error::NotTraced(_))));
    assert!(matches!(tracer.start_thread(1, options), Err(Error::NoSuchThread(1))));
    assert!(matches!(
        tracer.start_thread(pid, options.buffer_size(1 << 40)),
        Err(Error::Unsupported(_))
    ));
    tracer.stop(one).unwrap();
    assert!(matches!(tracer.stop(one), Err(Error::UnknownId(id)) if id == one));

    let all = tracer.start_process(options).unwrap();
    tracer.stop_thread(all, sleeper).unwrap();
    assert!(matches!(tracer.stop_thread(all, sleeper), Err(Error::NotTraced(_))));
    let threads = || tracer.configuration(all).unwrap().threads;
    child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
    let has_packets =
        |tid| tracer.read_data(all, Some(tid), 0, 100).is_ok_and(|data| data.len() == 100);
    eventually(|| threads().into_iter().any(|tid| ![pid, busy].contains(&tid) && has_packets(tid)));
    lines.next();
    eventually(|| threads().len() == 2);

    drop(tracer);
    assert_eq!(Procfs::default().status_number(pid, "TracerPid"), Some(0));
    drop(child.stdin.take());
    assert!(child.wait().unwrap().success());
}
