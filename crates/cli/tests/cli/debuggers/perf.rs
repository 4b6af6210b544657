//! perf.data with Intel PT, written and read.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_pt::packet::Packet;
use coreglass_testkit::flow::Listing;
use coreglass_testkit::{checker, need, shared, stdout_of};

use crate::support::Lab;

#[test]
fn perf_script_decodes_our_export_and_so_do_we() {
    let (perf, lab) = (need!(checker("bin/perf")), Lab::with_history());
    for (mode, before) in [("threads", "true"), ("spawn", "rm history")] {
        let ours = lab.trace_history(mode);
        lab.run(&format!("{before}; ./coreglass export --to perf -o out.data"));
        let script = stdout_of(
            lab.command(&perf).args("script -i out.data --itrace=i1ie -F tid,ip,sym".split(' ')),
        );
        let mut theirs = BTreeMap::<&str, Vec<u64>>::new();
        for words in script.lines().map(|line| Vec::from_iter(line.split_whitespace())) {
            theirs
                .entry(words[0])
                .or_default()
                .push(u64::from_str_radix(words[1], 16).unwrap_or_else(|_| panic!("{words:?}")));
        }
        assert!(script.contains(" fib\n"));
        // A thread's second program follows its first, and new threads come after both here.
        let mut expected = Vec::from_iter(ours.threads.values().cloned());
        if let Some(second) = expected.pop_if(|_| mode == "spawn") {
            expected[0].extend(second);
        }
        let lengths = |all: &[Vec<u64>]| Vec::from_iter(all.iter().map(Vec::len));
        let theirs = Vec::from_iter(theirs.into_values());
        assert_eq!(lengths(&theirs), lengths(&expected));
        assert!(theirs == expected);
        let again = lab.listing("out.data");
        let sorted = |listing: &Listing| BTreeSet::from_iter(listing.threads.values().cloned());
        assert_eq!(again.gaps, []);
        assert_eq!(
            lengths(&Vec::from_iter(sorted(&again))),
            lengths(&Vec::from_iter(sorted(&ours)))
        );
        assert!(sorted(&again) == sorted(&ours));
    }
}

#[test]
fn a_real_trace_has_the_packets_that_ptdump_counts() {
    let file = std::fs::read(need!(shared("data/perf/intel-pt.data"))).unwrap();
    let mut packets = Vec::new();
    // The two buffers, each after a record of 48 bytes.
    for (record, size) in [(0x29c0, 0x2fd0), (0x7788, 0x21a00)] {
        let mut rest = &file[record + 48..][..size];
        while !rest.is_empty() {
            let (packet, length) = Packet::read(rest).unwrap();
            packets.push(packet);
            rest = &rest[length..];
        }
    }
    let count =
        |is_wanted: fn(&Packet) -> bool| packets.iter().filter(|packet| is_wanted(packet)).count();
    assert_eq!(
        [
            packets.len(),
            count(|packet| matches!(packet, Packet::Mtc(_))),
            count(|packet| matches!(packet, Packet::Tma(_)))
        ],
        [105_109, 2802, 24]
    );
}

#[test]
fn a_real_trace_without_its_code_names_what_is_missing_and_keeps_its_samples() {
    let path = need!(shared("data/perf/intel-pt.data"));
    let report = Lab::with(&[]).report(&format!("{} --view functions", path.display()));
    report.assert_warns("cannot be followed through /");
    report.assert_warns("nothing could be decoded");
    assert_eq!(report.total("samples"), 15);
}
