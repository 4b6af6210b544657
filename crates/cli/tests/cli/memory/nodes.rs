//! Placement and memory controllers, in a guest with two NUMA nodes.

use coreglass_testkit::guest::Guest;
use coreglass_testkit::{need, numap};

use crate::support::{Lab, Report};

/// No emulator has a memory controller, so the script lists one in sysfs whose reads are the
/// kernel's clock, and whose writes are its dummy event.
const SCRIPT: &str = r#"
echo 2 > /proc/sys/kernel/perf_event_paranoid
coreglass record -q --memory -F 499 -- placed 1600
for key in object node; do show $key coreglass report --format json --view memory --by $key; done
show summary coreglass report --format json

mount -t tmpfs none /sys/bus/event_source/devices
mkdir -p /sys/bus/event_source/devices/uncore_imc_0 && cd /sys/bus/event_source/devices/uncore_imc_0
mkdir events format; echo 1 > type; echo 0-1 > cpumask; echo config:0-7 > format/event
echo event=0 > events/cas_count_read; echo event=9 > events/cas_count_write
echo MiB > events/cas_count_read.unit; cd /tmp
coreglass record -q --memory -- sleep 1
show controllers coreglass report --format json --view memory --by controller
show counting numap_user counting
show doctor coreglass doctor --format json
show refused as_user coreglass doctor --format json
show events coreglass doctor --events --format json
show events-refused as_user coreglass doctor --events
"#;

#[test]
fn remote_pages_and_controllers_are_found_on_two_nodes() {
    let (guest, lab) = (need!(Guest::two_nodes()), Lab::with(&[]));
    lab.run("mkdir small && strip -o small/coreglass coreglass");
    guest.install_with_libraries(&lab.path("small/coreglass"));
    guest.install_with_libraries(&need!(numap::build_user(&lab)));
    guest.install(&lab.build("memory/placed", &["-static"]));
    let shown = guest.run(SCRIPT);
    let report = |name: &str| Report::parse(&shown[name]);

    for (name, node, share, remote) in [("near", "node 0", 0.25, 0.0), ("far", "node 1", 0.75, 1.0)]
    {
        report("object").assert_within(name, "remote_share", remote..=remote);
        report("node").assert_within(node, "share", share - 0.15..=share + 0.15);
    }
    assert!(report("summary").names().concat().contains("thread's, most of all to far"));
    assert!(report("summary").finding("remote-pages").unwrap().starts_with("placed.c:"));

    let controllers = report("controllers");
    assert_eq!(controllers.rows().len(), 2);
    assert!(controllers.value("uncore_imc_0", "reads") >= 1.8e9, "{controllers:?}");
    assert_eq!(controllers.value("uncore_imc_0", "writes"), 0.0);
    for (node, line) in ["0", "1"].into_iter().zip(shown["counting"].lines()) {
        let [id, reads, writes] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert!(id == node && reads.parse::<f64>().unwrap() >= 1e8 && writes == "0", "{line}");
    }

    let field = |shown: &str, name: &str, key: &str| {
        let report = report(shown);
        let row = report.rows().iter().find(|row| row["name"] == name).unwrap();
        row[key].to_string()
    };
    assert!(field("doctor", "memory-controllers", "detail").contains("2 controllers"));
    assert!(field("doctor", "numa-nodes", "detail").contains("node 1 with 1 CPU"));
    assert!(field("refused", "memory-controllers", "cause").contains("paranoid"));
    assert_eq!(report("events").names()[2..], ["cas_count_read", "cas_count_write"]);
    assert_eq!(field("events", "cas_count_read", "available"), "true");
    assert!(shown["events-refused"].contains("event=9   no: it needs privileges"));
    assert!(shown["events-refused"].contains("config=0  yes"));
}
