//! Capture by Intel PT, and its absence.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use coreglass_control::Engine;
use coreglass_linux::system::{host_name, monotonic_ns};
use coreglass_model::event::{Event, Finish, Session};
use coreglass_perf::convert::{Buffers, Owner};
use coreglass_perf::journal::Journal;
use coreglass_perf::record::{Body, FileIdentity, Map, Record};
use coreglass_pt::hardware::Setting;
use coreglass_pt::stretch::Unpacker;
use coreglass_recorder::Recording;
use coreglass_symbols::elf::Binary;
use coreglass_testkit::checker;

use super::listed;
use crate::support::{Lab, Running};
use crate::trace::recording::events;

#[test]
fn what_needs_intel_pt_is_refused_where_there_is_none() {
    let (lab, has_pt) = (Lab::with(&[]), Engine::best().0 == Engine::IntelPt);
    for flags in ["--engine pt", "--buffers thread", "--buffer-size 1M"] {
        let (status, error) = lab.outcome(&format!("./coreglass trace -q {flags} true"));
        assert!(
            if has_pt {
                status == Some(0)
            } else {
                status == Some(125) && error.contains("cannot use Intel PT: ")
            },
            "{error}"
        );
    }
    assert!(
        lab.outcome("./coreglass trace --engine pt --counts true").1.contains("cannot do --counts")
    );
}

/// The translator's packets stand in for a CPU's.
#[test]
fn a_capture_that_is_cut_is_decoded_when_it_is_read_and_one_that_ends_keeps_no_journal() {
    let lab = Lab::with_history();
    lab.trace_history("");
    let (whole, path) = (lab.report("--view functions"), lab.path("history"));
    let mut buffers = Buffers::new(Setting::default()).unwrap();
    let journal = buffers.journal.insert(Journal::default());
    journal.describe(&Setting::default(), &[], 0);
    let record = |body| Record { time_ns: monotonic_ns(), pid: 7, tid: 7, body };
    journal.add_own(&record(Body::Name { name: "history".into(), exec: true }));
    for (range, offset) in Binary::open(&path).unwrap().code_segments() {
        let file = FileIdentity {
            path: path.clone(),
            inode: path.metadata().unwrap().ino(),
            build_id: Vec::new(),
        };
        let map = Map {
            start: range.start,
            end: range.end,
            offset,
            file,
            executable: true,
            ..Map::default()
        };
        journal.add_own(&record(Body::Map(map.into())));
    }
    let traced = events(&lab.path("coreglass.rec"));
    let image = crate::trace::recording::image_of(&traced);
    for event in traced {
        if let Event::Packets(stretch) = event {
            buffers
                .add(Owner::Thread(7), Unpacker::default().unpack(&image, &stretch).unwrap())
                .unwrap();
        }
    }
    let recording = Recording::create(File::create(lab.path("cut.rec")).unwrap()).unwrap();
    recording.write(Session { host: host_name(), ..Session::default() });
    assert!(recording.mark());
    recording.write_all(buffers.journal.as_mut().unwrap().take());
    recording.flush();
    let cut = lab.report("cut.rec --view functions");
    cut.assert_warns("incomplete");
    assert!(cut.method().contains("Intel PT"));
    for function in ["work", "twice"] {
        assert_eq!(cut.value(function, "instructions"), whole.value(function, "instructions"));
    }

    recording.rewind();
    recording.finish(Finish::default()).unwrap();
    assert!(matches!(events(&lab.path("cut.rec"))[..], [Event::Session(_), Event::Finish(_)]));
}

#[test]
#[ignore = "it needs Intel PT; scripts/check-intel-pt runs it"]
fn intel_pt_gives_the_instructions_that_translation_gives() {
    let lab = Lab::with_history();
    let software = lab.trace_history("");
    let work = lab.work_in(software.addresses(1));
    for flags in ["", "--timed", "--buffers thread", "--buffer-size 64K", "--ring 1M"] {
        let (status, error) =
            lab.outcome(&format!("./coreglass trace -q --engine pt {flags} ./history threads"));
        assert_eq!(status, Some(83), "{flags}: {error}");
        assert!(lab.report("--view mix").method().contains("Intel PT"));
        // A thread with a buffer of its own may have ended before it had one.
        let threads = lab
            .listing("coreglass.rec")
            .threads
            .into_values()
            .take(if flags.contains("thread") { 1 } else { 3 });
        assert_eq!(
            threads.map(|thread| assert_eq!(lab.work_in(&thread), work, "{flags}")).count() % 2,
            1
        );
    }
    lab.outcome("./coreglass trace -q --engine pt --only twice ./history");
    assert_eq!(lab.report("--view functions").names(), ["twice"]);

    let mut target = Running::start(&mut lab.shell("exec ./history wait"));
    target.line();
    let mut tracer =
        Running::start(&mut lab.shell(&format!(
            "exec ./coreglass trace --engine pt --trigger done -p {}",
            target.0.id()
        )));
    tracer.error_line();
    target.send_byte();
    assert_eq!(tracer.exit_code(), Some(0));
    assert!(
        lab.listing("coreglass.rec")
            .threads
            .values()
            .any(|thread| thread.len() > work.len() && lab.work_in(thread) == work)
    );

    let commands = "target remote | ./coreglass serve --engine pt -- ./history\nbreak *work\nbreak *done\ncontinue
        record btrace pt\ncontinue\nset record instruction-history-size unlimited\nrecord instruction-history 1";
    let theirs = listed(&lab.debug(
        &checker("bin/gdb").unwrap(),
        "-nx -batch -x commands ./history",
        commands,
    ));
    assert_eq!(lab.work_in(&theirs), work);
}
