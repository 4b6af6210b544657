//! Intel PT on machines that we do not have: sysfs trees, and rings in which we play the kernel.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::sync::atomic::Ordering;

use coreglass_control::intel_pt::proof::{ROUNDS, Trial};
use coreglass_control::intel_pt::{Request, Timing, Unit};
use coreglass_linux::perf::abi::{control, flag};
use coreglass_linux::perf::{PerfEvent, Ring};
use coreglass_linux::probe;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::shared::{SharedMemory, memory_file};
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::page_size;
use coreglass_perf::convert::{Buffers, Filter, Owner};
use coreglass_pt::hardware::Setting;
use coreglass_pt::packet::{Address, Outcomes, Packet};
use coreglass_testkit::{Scratch, installed, need, stdout_of};

const FORMAT: &str = "type 8; format/cyc config:1; format/mtc config:9; format/tsc config:10; \
    format/mtc_period config:14-17; format/cyc_thresh config:19-22; format/psb_period config:24-27";
const BRANCH: &str = "format/pt config:0; format/branch config:13";
const SKYLAKE: &str = "caps/psb_cyc 1; caps/mtc 1; caps/mtc_periods 249; caps/psb_periods 3f; caps/cycle_thresholds 3fff; \
    caps/ip_filtering 1; caps/num_address_ranges 2; tsc_art_ratio 100:2; max_nonturbo_ratio 12";

/// Files are `PATH TEXT; PATH TEXT`.
fn unit(files: &[&str]) -> (Scratch, Unit) {
    let scratch = Scratch::default();
    for (name, text) in
        files.iter().flat_map(|file| file.split("; ")).map(|entry| entry.split_once(' ').unwrap())
    {
        let path = scratch.path("bus/event_source/devices/intel_pt").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    fs::write(
        scratch.path("cpuinfo"),
        "cpu family\t: 6\nmodel\t\t: 78\nmodel name\t: m7\nstepping\t: 3\n",
    )
    .unwrap();
    let unit = Unit::find(&Sysfs(scratch.path("")), &Procfs(scratch.path(""))).unwrap();
    (scratch, unit)
}

#[test]
fn skylake_gets_the_bits_that_perf_gives_it() {
    let (_files, unit) = unit(&[FORMAT, BRANCH, SKYLAKE]);
    let config = |timing, period| unit.event(timing, period).map(|attr| attr.config);
    assert_eq!(config(Timing::Crystal, None), Ok(0x300_e601));
    assert_eq!(config(Timing::Cycles, None), Ok(0x300_e601 | 1 << 1 | 1 << 19));
    assert_eq!(config(Timing::Off, Some(0)), Ok(0x2001));
    assert!(config(Timing::Stamps, Some(9)).unwrap_err().contains("the nearest is 5"));
    let (attr, it) = (unit.event(Timing::Stamps, None).unwrap(), unit.processor);
    assert!(attr.kind == 8 && attr.has(flag::EXCLUDE_KERNEL) && !attr.has(flag::USE_CLOCKID));
    assert_eq!(
        [it.family, it.model, it.stepping, it.counter_ticks, it.crystal_ticks, it.nominal_ratio],
        [6, 78, 3, 100, 2, 12]
    );
    assert_eq!(unit.filter_count(), 2);
}

#[test]
fn bits_follow_sysfs_and_what_a_cpu_lacks_is_left_out() {
    let (_files, broadwell) = unit(&[FORMAT, "caps/psb_cyc 0; caps/mtc 0; caps/mtc_periods 0"]);
    assert_eq!(broadwell.event(Timing::Cycles, Some(0)).unwrap().config, 1 << 10);
    assert_eq!((broadwell.filter_count(), broadwell.mtc_period(Timing::Cycles)), (0, None));
    let (_files, moved) =
        unit(&[FORMAT, SKYLAKE, "format/tsc config:40; caps/mtc_periods 200; caps/psb_periods 1"]);
    assert_eq!(moved.event(Timing::Crystal, None).unwrap().config, 1 << 40 | 1 << 9 | 9 << 14);
}

/// A ring with two pages for packets, and the same memory as the kernel sees it.
fn ring(map: fn(Ring, usize) -> std::io::Result<Ring>) -> (Ring, impl FnMut(&[u8], bool) -> u64) {
    let (file, size) = (memory_file("ring").unwrap(), 2 * page_size());
    file.set_len(2 * size as u64).unwrap();
    let kernel = SharedMemory::map(&file).unwrap();
    let ring = map(Ring::map(PerfEvent::from(file), page_size()).unwrap(), size).unwrap();
    let (word, mut head) = (|kernel: &SharedMemory, at| kernel.word(at).load(Ordering::SeqCst), 0);
    assert_eq!(
        [control::AUX_OFFSET, control::AUX_SIZE].map(|at| word(&kernel, at)),
        [size as u64; 2]
    );
    for (at, value) in [
        (control::CAPABILITIES, 0x1a),
        (control::TIME_SCALE, 7 << 32 | 31 << 16 | 48),
        (control::TIME_ZERO, 5),
    ] {
        kernel.word(at).store(value, Ordering::SeqCst);
    }
    (ring, move |bytes, is_overwritten| {
        for &byte in bytes {
            kernel.write(size + head % size, &[byte]);
            head += 1;
        }
        kernel
            .word(control::AUX_HEAD)
            .store(if is_overwritten { head % size } else { head } as u64, Ordering::SeqCst);
        word(&kernel, control::AUX_TAIL)
    })
}

#[test]
fn rings_give_their_oldest_byte_first_across_the_wrap() {
    let (size, all) = (
        2 * page_size(),
        Vec::from_iter((0..5 * page_size()).map(|index| (index % 251) as u8 + 1)),
    );
    let ((mut streamed, mut stream), (overwritten, mut overwrite)) =
        (ring(Ring::with_aux), ring(Ring::with_overwritten_aux));
    let mut written = 0;
    assert!(overwritten.copy_aux().is_empty());
    for piece in all.chunks(size * 3 / 8) {
        assert_eq!(stream(piece, false), written as u64, "the tail frees all that was taken");
        overwrite(piece, true);
        written += piece.len();
        assert_eq!(streamed.take_aux(), piece);
        assert_eq!(overwritten.copy_aux(), all[written.saturating_sub(size)..written]);
    }
    assert_eq!(streamed.time_conversion(), Some((5, 7, 31)));
}

#[test]
fn a_filter_has_the_offset_and_size_that_objdump_gives() {
    let (objdump, scratch) = (need!(installed("objdump")), Scratch::default());
    let program = scratch.build("shares", &["-no-pie"]);
    let filters = |only: &str| {
        Request { only: vec![only.into()], ..Request::default() }.filters(Some(&program))
    };
    let [filter] = &filters("leaf").unwrap()[..] else { panic!() };
    let listing = stdout_of(scratch.command(objdump).args(["-tdF", "shares"]));
    assert!(listing.contains(&format!("<leaf> (File Offset: {:#x}):", filter.range.start)));
    assert!(listing.lines().any(|line| line.ends_with(" leaf")
        && line.contains(&format!("{:016x}", filter.range.end - filter.range.start))));
    assert_eq!(Filter::parse_all(&format!("{filter}, {filter}")), [filter.clone(), filter.clone()]);
    assert!(
        filters(&format!("@{}", program.display())).unwrap()[0].range.contains(&filter.range.start)
    );
    assert!(filters("nothing").unwrap_err().contains("no function named nothing"));
}

/// What a CPU would give if the known routine made so many rounds.
fn trial(rounds: u64) -> Trial {
    let mut packets = Vec::new();
    coreglass_pt::stretch::begin(1, probe::address(), &mut packets);
    for round in 1..=rounds {
        // The return is compressed, and the branch is taken in all but the last round.
        Packet::Tnt(Outcomes::NONE.then(true).then(round < rounds)).write(&mut packets);
    }
    Packet::Disable(Address::SUPPRESSED).write(&mut packets);
    let mut buffers =
        Buffers::new(Setting { compresses_returns: true, ..Setting::default() }).unwrap();
    buffers.add(Owner::Thread(coreglass_linux::system::thread_id()), &packets).unwrap();
    Trial { buffers, occupancy: Default::default(), sizes: None, was_suppressed: false }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn only_the_right_flow_from_large_enough_buffers_passes_the_trial() {
    let cause = |trial: Trial| trial.judge().unwrap_err().cause;
    assert_eq!(trial(ROUNDS).judge(), Ok(()));
    for rounds in [0, ROUNDS - 1, ROUNDS + 1] {
        assert!(cause(trial(rounds)).contains("wrong flow"));
    }
    assert!(cause(Trial { was_suppressed: true, ..trial(ROUNDS) }).contains("virtual machines"));
    let for_cpus = |bytes| Trial { sizes: Some((bytes, 4 << 20)), ..trial(ROUNDS) };
    assert!(cause(for_cpus(4 << 20)).contains("time by the TSC"));
    let with_time = |mut trial: Trial| {
        trial.buffers.setting.processor.time_multiplier = 1;
        trial
    };
    assert!(cause(with_time(for_cpus(512 << 10))).contains("only 512"));
    assert_eq!(with_time(for_cpus(2 << 20)).judge(), Ok(()));
}
