//! One way into each parser. What it makes of the bytes goes on to whatever would use that.

use std::fs::{self, File};
use std::io::{self, Cursor, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use coreglass_guest::Format;
use coreglass_isa::access::{Suspect, is_sweep};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::signals::Signals;
use coreglass_linux::sysfs::Sysfs;
use coreglass_model::event::{Arch, Event};
use coreglass_perf::export::Gatherer;
use coreglass_remote::{Connection, Replay, Subject};
use coreglass_symbols::describe::{Describer, Request};
use coreglass_symbols::elf::Binary;
use coreglass_symbols::jit::JitFile;
use coreglass_symbols::unwind::{CodeAt, Registers, Snapshot, Unwinder};

use crate::{events, mappings, typed};

type Sink<'a> = &'a mut dyn FnMut(&Event) -> io::Result<()>;

fn import(read: impl FnOnce(Sink) -> bool) {
    let mut all = Vec::new();
    let keep = &mut |event: &Event| {
        all.push(event.clone());
        Ok(())
    };
    if read(keep) {
        events::analyse(all);
    }
}

fn saved<'p>(path: &'p str, bytes: &[u8]) -> &'p Path {
    fs::write(path, bytes).unwrap();
    path.as_ref()
}

pub fn feed(parser: &str, bytes: &[u8]) {
    match parser {
        "unpack" => io::stdout().write_all(&events::unpack(bytes)).unwrap(),
        "recording" => events::analyse(events::read(bytes)),
        "events" => events::analyse(events::pack(bytes)),
        "perf" | "intel-pt" => import(|sink| {
            coreglass_perf::file::import(Cursor::new(bytes), Default::default(), sink).is_ok()
        }),
        "bundle" => import(|sink| {
            coreglass_remote::bundle::import(saved("bundle/trace.json", bytes), Vec::new(), sink)
                .is_ok()
        }),
        "enclave-log" => import(|sink| coreglass_enclave::log::import(bytes, sink).is_ok()),
        "sgx-perf" => import(|sink| {
            coreglass_enclave::sgx_perf::import(saved("input.db", bytes), sink).is_ok()
        }),
        "edl" => drop(coreglass_enclave::edl::read(saved("input.edl", bytes), &Default::default())),
        "guest-traces" => guest_trace(bytes),
        "elf" => elf(bytes),
        "remote" => remote(bytes),
        "heap-log" => mappings::heap_log(bytes),
        "plugin-log" => mappings::plugin_log(bytes, guest_program()),
        "values" => typed::values(bytes),
        "qemu-command" => typed::qemu_command(bytes),
        "topology" => topology(bytes),
        "small" => small(bytes),
        other => panic!("no parser is named {other}"),
    }
}

fn guest_program() -> Arc<Binary> {
    static PROGRAM: OnceLock<Arc<Binary>> = OnceLock::new();
    PROGRAM.get_or_init(|| Binary::open("guest.elf".as_ref()).unwrap().into()).clone()
}

fn guest_trace(bytes: &[u8]) {
    let program = guest_program();
    import(|sink| {
        Format::of(bytes)
            .is_some_and(|format| coreglass_guest::import(format, bytes, &[program], sink).is_ok())
    });
}

fn elf(bytes: &[u8]) {
    let Ok(binary) =
        Binary::parse(bytes.to_vec().into(), "/nowhere".into(), Arc::default()).map(Arc::new)
    else {
        return;
    };
    binary.probes();
    let (mut describer, mut unwinder, mut described) =
        (Describer::default(), Unwinder::default(), Vec::new());
    for address in (0x1000..0x1400).step_by(41) {
        describer.request(
            Request::File { module: 1, binary: binary.clone(), address, running: true },
            &mut described,
        );
        describer.work(&mut described);
        let registers = Registers::new(Arch::host(), address, 0x7000);
        let stack = bytes.iter().rev().take(512).copied().collect();
        let code_at = |address| CodeAt::File { key: 1, binary: &binary, address };
        unwinder.unwind(
            &Snapshot { registers, stack, stopped_early: false },
            &[],
            code_at,
            &mut Vec::new(),
        );
    }
}

/// Each line is sent as a packet, and then all as they are. The subject is a recording.
fn remote(bytes: &[u8]) {
    static SIGNALS: OnceLock<Signals> = OnceLock::new();
    let mut gatherer = Gatherer::default();
    events::read(&fs::read("trace.rec").unwrap())
        .into_iter()
        .for_each(|event| gatherer.add(event, &(0..u64::MAX)));
    let (replay, _) = Replay::new(gatherer.finish(|_| true)).unwrap();
    let frame = |line: &[u8]| {
        let sum = line.iter().fold(0u8, |sum, &byte| sum.wrapping_add(byte));
        [b"$", line, format!("#{sum:02x}").as_bytes()].concat()
    };
    let requests = Vec::from_iter(
        bytes.split(|&byte| byte == b'\n').flat_map(frame).chain(bytes.iter().copied()),
    );
    let connection = Connection(
        File::open(saved("requests", &requests)).unwrap(),
        tempfile::tempfile().unwrap(),
    );
    let signals = SIGNALS.get_or_init(|| Signals::take_over().unwrap());
    let _ = coreglass_remote::serve(
        Subject::Recorded(replay.into(), Default::default()),
        connection,
        signals,
    );
}

/// Each line is one file, so that a cache can have a valid level beside any size.
fn topology(bytes: &[u8]) {
    const FILES: [&str; 8] = [
        "node/node0/cpumap",
        "node/node1/cpulist",
        "cpu/cpu0/cache/index0/type",
        "cpu/cpu0/cache/index0/level",
        "cpu/cpu0/cache/index0/size",
        "cpu/cpu0/cache/index0/ways_of_associativity",
        "cpu/cpu0/cache/index0/coherency_line_size",
        "cpu/cpu0/regs/identification/midr_el1",
    ];
    let mut lines = bytes.split(|&byte| byte == b'\n');
    for file in FILES {
        let path = Path::new("kernel/devices/system").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, lines.next().unwrap_or_default()).unwrap();
    }
    let sysfs = Sysfs("kernel".into());
    let _ = (sysfs.nodes(), sysfs.caches(), sysfs.arm_cpu_id(0));
}

/// These are so quick that every input goes to all of them.
fn small(bytes: &[u8]) {
    coreglass_memory::spe::decode(bytes, drop);
    let file = File::open(saved("jit", bytes)).unwrap();
    for mut reader in [JitFile::perf_map(), JitFile::jitdump()] {
        reader.read_new(&file, true);
    }
    let code = &bytes[..bytes.len().min(64)];
    for arch in [
        Arch::X86_64,
        Arch::X86,
        Arch::Aarch64,
        Arch::Arm,
        Arch::Thumb,
        Arch::Riscv32,
        Arch::Riscv64,
    ] {
        coreglass_isa::disassemble(arch, code, u64::MAX - 8);
        coreglass_isa::system::role(arch, code);
        is_sweep(arch, code, 0);
        Suspect::at(arch, 16, &|at, _| code.get(at as usize..).unwrap_or_default().into());
    }
    coreglass_symbols::readable_name(bytes);
    // Every file that is read under this folder is a link to the same one.
    let (procfs, sysfs) = (Procfs("kernel".into()), Sysfs("kernel".into()));
    let _ = (
        procfs.maps(1),
        procfs.page_usage(1),
        procfs.stat(1),
        procfs.sleeping_at(1),
        procfs.cpu_features(),
    );
    let _ = (sysfs.online_cpus(), sysfs.pmus().iter().find_map(|pmu| pmu.event("event")));
}
