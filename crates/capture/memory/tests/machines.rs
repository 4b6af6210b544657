//! Machines that we do not have, made of a sysfs tree and the rules by which their kernel answers.
#![allow(clippy::unwrap_used)]

use std::{fs, io};

use coreglass_linux::perf::abi::{Attr, flag, sample};
use coreglass_linux::sysfs::Sysfs;
use coreglass_memory::controllers;
use coreglass_memory::events::{Chooser, MemoryEvent, Pace, Wish};
use coreglass_testkit::Scratch;

const WISH: Wish = Wish { loads: true, stores: true, min_latency: None, pace: Pace::Hertz(1000) };
const USER_ONLY: u64 = flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV;
const INTEL_FORMAT: &str =
    "format/event config:0-7; format/umask config:8-15; format/ldlat config1:0-15";
const IBS: &str = "type 11; format/cnt_ctl config:19";

/// Each PMU with its files, as `PATH TEXT; PATH TEXT`.
fn sysfs(pmus: &[(&str, &str)]) -> (Scratch, Sysfs) {
    let scratch = Scratch::default();
    for (pmu, files) in pmus {
        for (name, text) in files.split("; ").map(|file| file.split_once(' ').unwrap()) {
            let path = scratch.path("bus/event_source/devices").join(pmu).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
    }
    let sysfs = Sysfs(scratch.path(""));
    (scratch, sysfs)
}

fn choose(
    pmus: &[(&str, &str)],
    wish: Wish,
    allows: impl Fn(Option<&Attr>, &Attr) -> bool,
) -> Result<Vec<MemoryEvent>, String> {
    let (_scratch, sysfs) = sysfs(pmus);
    let probe = &|leader: Option<&Attr>, attr: &Attr, _| {
        allows(leader, attr).then_some(()).ok_or(io::Error::from_raw_os_error(22))
    };
    let common = Attr { flags: USER_ONLY | flag::USE_CLOCKID, clockid: 1, ..Attr::default() };
    Chooser { pmus: &sysfs.pmus(), cpus: &[0, 1, 2, 3], common, wish, probe }.choose()
}

#[test]
fn an_old_intel_kernel_gets_loads_and_stores_on_one_clock_with_the_old_weight() {
    let cpu = "type 4; events/mem-loads event=0xcd,umask=0x1,ldlat=3; events/mem-stores event=0xd0,umask=0x82";
    let allows = |_: Option<&Attr>, attr: &Attr| {
        (1..=2).contains(&attr.precision()) && attr.sample_type & sample::WEIGHT_STRUCT == 0
    };
    for (min_latency, expected) in [(None, 30), (Some(128), 128)] {
        let wish = Wish { min_latency, ..WISH };
        let events = choose(&[("cpu", cpu), ("cpu", INTEL_FORMAT)], wish, allows).unwrap();
        let essence = |MemoryEvent { attr, .. }: &MemoryEvent| {
            (
                attr.config,
                attr.config1,
                attr.precision(),
                attr.clockid,
                attr.sample_type & sample::WEIGHT,
            )
        };
        assert_eq!(
            Vec::from_iter(events.iter().map(essence)),
            [(0x1cd, expected, 2, 1, sample::WEIGHT), (0x82d0, 0, 2, 1, sample::WEIGHT)]
        );
    }
}

#[test]
fn a_hybrid_cpu_has_events_for_each_core_and_a_leader_where_one_is_listed() {
    let core = "type 4; cpus 0-1; events/mem-loads event=0xcd,umask=0x1,ldlat=3; \
        events/mem-loads-aux event=0x03,umask=0x82; events/mem-stores event=0xcd,umask=0x2";
    let atom = "type 10; cpus 2-5; events/mem-loads event=0xd0,umask=0x5,ldlat=3; \
        events/mem-stores event=0xd0,umask=0x6";
    let pmus = [
        ("cpu_core", core),
        ("cpu_core", INTEL_FORMAT),
        ("cpu_atom", atom),
        ("cpu_atom", INTEL_FORMAT),
    ];
    let allows = |leader: Option<&Attr>, attr: &Attr| {
        attr.config != 0x1cd
            || leader
                .is_some_and(|leader| leader.config == 0x8203 && leader.clockid == attr.clockid)
    };
    let events = choose(&pmus, WISH, allows).unwrap();
    let essence = events
        .iter()
        .map(|event| (event.attr.kind, event.attr.config, event.leader.is_some(), &event.cpus[..]));
    assert_eq!(
        Vec::from_iter(essence),
        [
            (10, 0x5d0, false, &[2, 3][..]),
            (10, 0x6d0, false, &[2, 3]),
            (4, 0x1cd, true, &[0, 1]),
            (4, 0x2cd, false, &[0, 1])
        ]
    );
}

#[test]
fn ibs_leaves_the_kernel_out_only_where_it_has_the_software_filter() {
    let allows = |_: Option<&Attr>, attr: &Attr| {
        !attr.has(flag::EXCLUDE_HV) && (!attr.has(flag::EXCLUDE_KERNEL) || attr.config2 == 1)
    };
    let wish = Wish { pace: Pace::Every(1001), min_latency: Some(300), ..WISH };
    let [old] = &choose(&[("ibs_op", IBS)], wish, allows).unwrap()[..] else { panic!() };
    assert_eq!((&*old.name, old.attr.period % 16), ("ibs_op/cnt_ctl=1/", 0));

    let zen_5 = "format/swfilt config2:0; format/ldlat config1:0-11; caps/ldlat 1";
    let [new] = &choose(&[("ibs_op", IBS), ("ibs_op", zen_5)], wish, allows).unwrap()[..] else {
        panic!()
    };
    assert_eq!(new.name, "ibs_op/cnt_ctl=1,ldlat=256,swfilt=1/");
    assert!(new.attr.has(flag::EXCLUDE_KERNEL));
}

#[test]
fn spe_gets_a_period_and_its_filters_on_its_own_cpus() {
    let spe = "type 9; cpumask 1-2; caps/min_interval 1024; format/ts_enable config:0; format/jitter config:16; \
        format/load_filter config:33; format/store_filter config:34; format/min_latency config2:0-11";
    let wish = Wish { stores: false, min_latency: Some(50), pace: Pace::Every(10), ..WISH };
    let events = choose(&[("arm_spe_0", spe)], wish, |_, attr| !attr.has(flag::FREQ)).unwrap();
    let [MemoryEvent { attr, cpus, .. }] = &events[..] else { panic!("{events:?}") };
    assert_eq!((attr.config, attr.config2, attr.period), (1 << 33 | 1 << 16 | 1, 50, 1024));
    assert_eq!(cpus, &[1, 2]);
}

#[test]
fn a_machine_without_them_says_why() {
    let cause = |pmus: &[_]| choose(pmus, WISH, |_, _| false).unwrap_err();
    assert_eq!(cause(&[("software", "type 1")]), "the kernel sees no PMU");
    assert!(cause(&[("cpu", "type 4")]).contains("hypervisor hides it"));
    assert!(cause(&[("ibs_op", IBS)]).contains("refuses ibs_op/cnt_ctl=1/ (Invalid argument"));
}

#[test]
fn controllers_are_found_for_each_socket_and_counted_once() {
    let found = |pmus: &[_]| {
        let describe = |controller: controllers::Controller| {
            let configs = controller.events.concat().into_iter().map(|attr| attr.config);
            format!("{} {} {:x?}", controller.name, controller.cpu, Vec::from_iter(configs))
        };
        Vec::from_iter(controllers::list(&sysfs(pmus).1).into_iter().map(describe))
    };
    let split = "type 20; cpumask 0,56; format/event config:0-7; events/cas_count_read_sch0 event=5; \
        events/cas_count_write_sch0 event=6; events/cas_count_read_sch1 event=7; events/cas_count_write_sch1 event=8";
    let free = "type 21; cpumask 0; format/event config:0-7; events/data_read event=1; events/data_write event=2";
    let amd = "type 22; cpumask 3; format/event config:0-7; format/rdwrmask config:8-9";
    assert_eq!(
        found(&[("uncore_imc_0", split), ("uncore_imc_free_running_0", free)]),
        ["uncore_imc_0 0 [5, 6, 7, 8]", "uncore_imc_0 56 [5, 6, 7, 8]"]
    );
    assert_eq!(
        found(&[("uncore_imc_free_running_0", free)]),
        ["uncore_imc_free_running_0 0 [1, 2]"]
    );
    assert_eq!(found(&[("amd_umc_0", amd)]), ["amd_umc_0 3 [10a, 20a]"]);
}
