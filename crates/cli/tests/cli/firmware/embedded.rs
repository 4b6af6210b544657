//! An emulator that tells the library of calls, tasks and interrupts itself.

use std::fs::File;
use std::time::Duration;

use coreglass::guest::Profiler;

use super::assert_calls;
use crate::support::Lab;

#[test]
fn told_events_give_every_view_of_a_guest() {
    let lab = Lab::with(&[]);
    let mut profiler =
        Profiler::new(File::create(lab.path("coreglass.rec")).unwrap(), "board", 1000.0).unwrap();
    profiler.leave();
    profiler.switch_to("long");
    profiler.enter("outer");
    profiler.enter("inner");
    for _ in 0..10 {
        profiler.run(1000);
        profiler.interrupt("tick");
        profiler.enter("schedule");
        profiler.run(7);
        profiler.interrupt("uart");
        profiler.run(2);
        profiler.resume();
        profiler.switch_to("short");
        profiler.resume();
        profiler.enter("job");
        profiler.run(50);
        profiler.leave();
        profiler.switch_to("long");
    }
    profiler.leave();
    profiler.run(3);
    profiler.sleep(Duration::from_micros(5));
    profiler.finish().unwrap();

    let stacks = [
        ("interrupt: tick;schedule", 70),
        ("interrupt: uart;[no function]", 20),
        ("long;outer", 3),
        ("long;outer;inner", 10_000),
        ("short;job", 500),
    ];
    assert_eq!(lab.folded("").0, stacks.map(|(stack, count)| (stack.to_owned(), count)));
    assert_calls(&lab.report(""), &[("inner", 1), ("job", 10), ("schedule", 10)]);
    let tasks = lab.report("--view tasks");
    assert_eq!(
        [
            tasks.value("short", "runs"),
            tasks.value("short", "max_ns"),
            tasks.value("[idle]", "total_ns")
        ],
        [10.0, 59.0, 5000.0]
    );
    assert_eq!(lab.report("--view interrupts").value("tick", "max_ns"), 9.0);
    tasks.assert_warns("1 return found nothing");
}
