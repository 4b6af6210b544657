//! The whole machine, in a guest.

use coreglass_testkit::guest::Guest;
use coreglass_testkit::need;

use super::Watched;
use crate::support::Lab;

const SCRIPT: &str = r#"
mkdir -p /box/bin /sys/fs/cgroup/box.service; cp /bin/busybox /box/bin/sh
# The same path holds another program on each side.
mv /bin/loops /box/bin/work; cp /bin/threads /bin/work; cp /box/bin/work /bin/first; cp /bin/first /bin/second
coreglass watch --json -i 1000 > out 2> err & watcher=$!
until [ -s err ]; do sleep 0.1; done
for name in "first fma" "second divide"; do echo 4999 > /proc/sys/kernel/ns_last_pid; $name 400; done
(echo 0 > /sys/fs/cgroup/box.service/cgroup.procs
    unshare -m -p -f chroot /box /bin/sh -c 'for n in 1 2 3 4 5 6 7 8 9 10; do /bin/work fma 30; done; read -t 1 x; true')
kill $watcher; wait; show machine cat out
"#;

#[test]
fn reused_pids_and_containers_are_told_apart() {
    let (guest, lab) = (need!(Guest::x86_64()), Lab::with(&[]));
    lab.run("mkdir small && strip -o small/coreglass coreglass");
    guest.install_with_libraries(&lab.path("small/coreglass"));
    ["threads", "loops"].iter().for_each(|name| guest.install(&lab.build(name, &["-static"])));
    let watched = Watched::parse(&guest.run(SCRIPT)["machine"]);

    assert_eq!(watched.0["target"], "the whole machine");
    for (name, shares) in [("first", 0.55..0.83), ("second", 0.01..0.2)] {
        let row = watched.named(name)[0];
        assert!(
            row["pid"] == 5000 && shares.contains(&row["mix"]["256-bit vector"].as_f64().unwrap()),
            "{row}"
        );
    }
    let inside = watched.named("work");
    assert!(inside.len() >= 8 && inside.iter().all(|row| row["service"] == "box.service"));
    assert!(watched.sum("work", "undecoded_samples") == 0.0, "{watched:?}");
    assert!(inside.iter().any(|row| row["mix"]["256-bit vector"].as_f64() > Some(0.7)));
    assert!(watched.0["all"]["kernel_samples"].as_u64() > Some(0));
}
