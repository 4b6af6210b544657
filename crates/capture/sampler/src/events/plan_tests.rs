//! Machines that we do not have, made of a sysfs tree and the rules by which their kernel answers.

use std::fs;

use coreglass_model::event::Counted;

use super::*;

struct Rules {
    allows: fn(&Attr) -> bool,
    counts: bool,
    release: &'static str,
    opens_ibs_on_threads: bool,
}

impl Probe for Rules {
    fn open_under(&self, _leader: Option<&Attr>, attr: &Attr, cpu: Option<u32>) -> io::Result<()> {
        let fits_scope = attr.kind != 11 || cpu.is_some() || self.opens_ibs_on_threads;
        if (self.allows)(attr) && fits_scope {
            Ok(())
        } else {
            Err(io::ErrorKind::InvalidInput.into())
        }
    }

    fn any_counts(&self, _counters: &[Attr]) -> bool {
        self.counts
    }

    fn release(&self) -> String {
        self.release.into()
    }
}

/// `files` are under `bus/event_source/devices`.
fn machine(
    files: &[(&str, &str)],
    allows: fn(&Attr) -> bool,
) -> (tempfile::TempDir, Planner, Rules) {
    let folder = tempfile::tempdir().unwrap();
    let devices =
        files.iter().map(|(path, text)| (format!("bus/event_source/devices/{path}"), *text));
    for (path, text) in devices.chain([("devices/system/cpu/online".into(), "0-3")]) {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let rules = Rules { allows, counts: true, release: "6.12.0", opens_ibs_on_threads: true };
    let planner = Planner::new(&Sysfs(folder.path().into()), &rules).unwrap();
    (folder, planner, rules)
}

fn names(events: &[Planned]) -> Vec<&str> {
    events.iter().map(|event| event.name.as_str()).collect()
}

fn counted(event: &Planned) -> Counted {
    coreglass_perf::describe_event(1, &event.attr, Some(&event.name)).counted()
}

const AMD: [(&str, &str); 4] = [
    ("cpu/type", "4"),
    ("ibs_op/type", "11"),
    ("ibs_op/format/cnt_ctl", "config:19"),
    ("ibs_op/format/swfilt", "config2:0"),
];

/// The checks of `perf_ibs_init`, and of a core PMU that has no precise mode.
fn amd_allows(attr: &Attr) -> bool {
    let filtered = attr.has(flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV) && attr.config2 & 1 == 0;
    attr.precision() == 0
        && (attr.kind != 11 || !(filtered || attr.has(flag::EXCLUDE_GUEST | flag::EXCLUDE_IDLE)))
}

#[test]
fn precision_is_the_highest_that_opens_but_none_with_stacks() {
    let (_folder, planner, rules) =
        machine(&[("cpu/type", "4"), ("cpu/caps/max_precise", "3")], |attr| attr.precision() <= 2);
    assert_eq!(names(&planner.cycles(997, &rules).unwrap()), ["cycles"]);
    assert_eq!(names(&planner.instructions(997, &rules).unwrap()), ["instructions:pp"]);
}

#[test]
fn each_kind_of_core_gets_its_own_event_on_its_own_cpus() {
    let files = [
        ("cpu_core/type", "4"),
        ("cpu_core/cpus", "0-1"),
        ("cpu_core/events/cpu-cycles", "event=0x3c"),
        ("cpu_core/events/instructions", "event=0xc0"),
        ("cpu_core/format/event", "config:0-7"),
        ("cpu_core/caps/max_precise", "3"),
        ("cpu_atom/caps/max_precise", "3"),
        ("cpu_atom/type", "10"),
        ("cpu_atom/cpus", "2-5"),
    ];
    let (_folder, planner, rules) = machine(&files, |attr| attr.kind == 4 || attr.precision() <= 1);
    let events = planner.cycles(997, &rules).unwrap();
    assert_eq!(names(&events), ["cpu_atom/cycles/", "cpu_core/cycles/"]);
    let instructions = planner.instructions(997, &rules).unwrap();
    assert_eq!(names(&instructions), ["cpu_atom/instructions/p", "cpu_core/instructions/ppp"]);
    assert_eq!((events[0].attr.config, &events[0].cpus[..]), (10 << 32, &[2, 3][..]));
    assert_eq!((events[1].attr.config, &events[1].cpus[..]), (0x3c, &[0, 1][..]));
    assert!(events.iter().all(|event| counted(event) == Counted::Cycles));
}

#[test]
fn amd_counts_operations_with_ibs() {
    let (_folder, planner, rules) = machine(&AMD, amd_allows);
    assert_eq!(names(&planner.cycles(997, &rules).unwrap()), ["cycles"]);
    let ibs = &planner.instructions(997, &rules).unwrap()[0];
    assert_eq!((ibs.attr.kind, ibs.attr.config, counted(ibs)), (11, 1 << 19, Counted::Operations));
}

#[test]
fn an_ordinary_user_gets_ibs_only_with_the_software_filter() {
    let unprivileged = |attr: &Attr| attr.has(flag::EXCLUDE_KERNEL) && amd_allows(attr);
    let (_folder, planner, rules) = machine(&AMD, unprivileged);
    assert_eq!(names(&planner.instructions(997, &rules).unwrap()), ["ibs_op/cnt_ctl=1,swfilt=1/"]);
    let (_folder, planner, rules) = machine(&AMD[..3], unprivileged);
    assert_eq!(names(&planner.instructions(997, &rules).unwrap()), ["instructions"]);
}

#[test]
fn ibs_samples_memory_only_where_the_kernel_fills_in_its_data() {
    let (_folder, planner, rules) = machine(&AMD, amd_allows);
    for (release, opens_ibs_on_threads, has_data) in [
        ("5.10.0-28-amd64", false, false),
        ("6.0.12", false, false),
        ("6.1.0-13-amd64", false, true),
        ("6.10-rc1", false, true),
        ("5.14.0-427.el9.x86_64", true, true),
    ] {
        let kernel = Rules { release, opens_ibs_on_threads, ..rules };
        assert_eq!(planner.accesses(997, None, &kernel).is_ok(), has_data, "{release}");
        assert_eq!(names(&planner.instructions(997, &kernel).unwrap()), ["ibs_op/cnt_ctl=1/"]);
    }
}

#[test]
fn counters_that_are_missing_or_dead_are_explained() {
    let (_folder, planner, rules) = machine(&[("software/type", "1")], |_| true);
    assert_eq!(planner.cycles(997, &rules).unwrap_err().cause, "the kernel sees no PMU");
    let (_folder, planner, rules) =
        machine(&[("armv8/type", "8"), ("armv8/cpus", "0-1")], |_| true);
    assert_eq!(planner.cycles(997, &rules).unwrap_err().cause, "some CPUs have no PMU");
    let (_folder, planner, rules) = machine(&[("cpu/type", "4")], |_| true);
    let dead = Rules { counts: false, ..rules };
    assert!(planner.cycles(997, &dead).unwrap_err().cause.contains("never counts"));
}

#[test]
fn an_old_kernel_is_not_asked_for_what_it_lacks() {
    let old = |attr: &Attr| attr.read_format == 0 && !attr.has(flag::BUILD_ID);
    let (_folder, planner, _) = machine(&[], old);
    assert!(old(&planner.context(true).attr) && old(&planner.timer(997).attr));
}
