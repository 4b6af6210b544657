//! The parts of caveats whose words depend on a cause or a language.

use coreglass_model::caveat::{Axis, Ended, Nameless, RuntimeFault, StackRemedy, Unused};
use coreglass_model::event::{Cut, LossCause, Toolchain};
use coreglass_model::units::{counted, duration, grouped, percent};

const MOST_NAMED: usize = 3;

pub fn first_few(names: &[String]) -> String {
    let more = if names.len() > MOST_NAMED { " and more" } else { "" };
    format!("{}{more}", names[..names.len().min(MOST_NAMED)].join(", "))
}

pub fn loss(cause: LossCause, count: u64) -> String {
    let records = counted(count, "record");
    match cause {
        LossCause::RingFull => {
            format!("lost {records} because a ring buffer was full; lower -F, or raise ulimit -l")
        }
        LossCause::Hardware => {
            format!("lost {} in the kernel or the PMU", counted(count, "sample"))
        }
        LossCause::EnclaveLog => {
            format!(
                "lost {records} of enclave calls, because the hook's log was full or could not grow"
            )
        }
        LossCause::Malformed => format!("lost {records} that could not be parsed"),
        LossCause::Throttled => format!(
            "the kernel paused sampling {} for taking too long; lower -F",
            counted(count, "time")
        ),
    }
}

pub fn cut_stacks(share: f64, causes: &[(Cut, u64)], remedy: Option<&StackRemedy>) -> String {
    let cause = |&(cut, count): &(Cut, u64)| Some(format!("{}: {}", cut.cause()?, grouped(count)));
    let remedy = remedy.map(|remedy| match remedy {
        StackRemedy::StackCopies => {
            "; use perf record --call-graph dwarf, or coreglass record".into()
        }
        StackRemedy::PlainEvent => "; use perf record -e cycles, or coreglass record".into(),
        StackRemedy::Ptrace => "; record --sampler ptrace matches them all".into(),
        StackRemedy::File(module) => format!("; {module} could not be read, so give it with --elf"),
        StackRemedy::FramePointers(toolchain) => {
            let flag = match toolchain {
                Toolchain::Gcc | Toolchain::Clang => " (-fno-omit-frame-pointer)",
                Toolchain::Rust => " (RUSTFLAGS='-C force-frame-pointers=yes')",
                Toolchain::Java => " (java -XX:+PreserveFramePointer)",
                Toolchain::Unknown | Toolchain::Go | Toolchain::Node | Toolchain::Python => "",
            };
            format!("; frame pointers would help{flag}")
        }
    });
    let causes = Vec::from_iter(causes.iter().filter_map(cause)).join(", ");
    format!("{} of stacks are cut ({causes}){}", percent(share), remedy.unwrap_or_default())
}

pub fn nameless(cause: &Nameless) -> &str {
    match cause {
        Nameless::Unmapped => "no mapping is known at the address",
        Nameless::Unreadable(cause) => cause,
        Nameless::Stripped => {
            "it is stripped; install its debug symbols and record again, or give them with --elf"
        }
        Nameless::Vdso => "the kernel strips it",
        Nameless::BeyondPtrace => "ptrace cannot see inside it",
        Nameless::Unlisted => {
            "it is unlisted code, or /proc/kallsyms is hidden; see coreglass doctor"
        }
        Nameless::Generated(Toolchain::Java) => {
            "no perf map or jitdump names it; try java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit"
        }
        Nameless::Generated(Toolchain::Node) => {
            "no perf map or jitdump names it; start it as node --perf-basic-prof --interpreted-frames-native-stack"
        }
        Nameless::Generated(_) => "no perf map or jitdump names it",
    }
}

pub fn language(toolchain: Toolchain) -> &'static str {
    match toolchain {
        Toolchain::Python => "Python",
        Toolchain::Java => "Java",
        Toolchain::Node => "Node",
        _ => "a runtime",
    }
}

pub fn runtime_unread(toolchain: Toolchain, fault: RuntimeFault) -> String {
    let cause = match (fault, toolchain) {
        (RuntimeFault::UnknownVersion, Toolchain::Python) => {
            "it is not a 64-bit CPython from 3.10 to 3.15"
        }
        (RuntimeFault::UnknownVersion, _) => "its version is not known",
        (RuntimeFault::Unreadable, _) => "its memory may not be read; see coreglass doctor",
        (RuntimeFault::Damaged, _) => "its structures make no sense",
    };
    format!("{} shows native frames in place of its own, because {cause}", language(toolchain))
}

pub fn unused(why: &Unused) -> &'static str {
    match why {
        Unused::NoBuildId => {
            "it has no build id, so nothing shows that it is what ran; for perf.data, give it the name that it had then"
        }
        Unused::OtherBuild => "the module of its name has another build id",
        Unused::NoModule => "no module that was read has its build id",
        Unused::Unplaced => "its module could not be read while recording, so record again",
    }
}

pub fn clock(axis: Axis) -> &'static str {
    match axis {
        Axis::Instructions => {
            "the clock is each thread's own instructions, shown as nanoseconds, so threads do not line up"
        }
        Axis::Virtual => {
            "the clock is virtual time, from the count of instructions; --mips sets its rate"
        }
        Axis::Hardware => {
            "the clock is the CPU's, spread evenly over the instructions between its timing packets; --clock instructions is exact"
        }
        Axis::Timed => {
            "the clock is the time under tracing, which is not native time; --clock instructions is exact"
        }
        Axis::Spread => {
            "the clock is the time under tracing, spread evenly over the instructions between system calls; trace --timed measures each call, and --clock instructions is exact"
        }
    }
}

/// `ended` has those of a run's processes that did not exit with status 0.
pub fn ending(recording: &str, ended: &[Ended]) -> String {
    let one = |Ended { child, signal, exit_code }: &Ended| {
        let how = match signal {
            Some(signal) => format!("by signal {signal}"),
            None => format!("with status {}", exit_code.unwrap_or(0)),
        };
        match child {
            Some(child) => format!("{recording}'s child {child} ended {how}"),
            None => format!("{recording} ended {how}"),
        }
    };
    match ended {
        [] => format!("{recording} ended normally"),
        _ => first_few(&Vec::from_iter(ended.iter().map(one))),
    }
}

pub fn short_calls(
    calls: u64,
    floor_ns: u64,
    floor_instructions: u64,
    budget: Option<u64>,
) -> String {
    let floors = [
        (floor_ns > 0).then(|| duration(floor_ns)),
        (floor_instructions > 0).then(|| counted(floor_instructions, "instruction")),
    ];
    let why = budget.map(|most| {
        format!(
            ", to keep within {}; --from and --until show every call of a part",
            counted(most, "slice")
        )
    });
    format!(
        "left out {} shorter than {}{}",
        counted(calls, "call"),
        Vec::from_iter(floors.into_iter().flatten()).join(" or "),
        why.unwrap_or_default()
    )
}
