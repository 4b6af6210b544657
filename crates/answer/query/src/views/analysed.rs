//! The views that the analyses answer by themselves, and that `diff` can compare.

use coreglass_analysis::mix::Grouping;
use coreglass_analysis::{
    EnclaveKey, FunctionKey, InterruptKey, MemoryKey, OffCpuKey, SharingKey, View as Analysis,
    WorkingSetKey,
};

use super::descriptor::Answer::Analysed;
use super::descriptor::View;

pub const SUMMARY: View = View {
    name: "summary",
    about: "Findings, and the top of each view",
    needs_function: false,
    keys: &[("", Analysed(Analysis::Summary))],
};

pub const FUNCTIONS: View = View {
    name: "functions",
    about: "Where the time or the instructions went, by function, line, module or thread",
    needs_function: false,
    keys: &[
        ("function", Analysed(Analysis::Functions(FunctionKey::Function))),
        ("line", Analysed(Analysis::Functions(FunctionKey::Line))),
        ("module", Analysed(Analysis::Functions(FunctionKey::Module))),
        ("thread", Analysed(Analysis::Functions(FunctionKey::Thread))),
    ],
};

pub const CALLERS: View = View {
    name: "callers",
    about: "Who called the --function",
    needs_function: true,
    keys: &[("", Analysed(Analysis::Callers))],
};

pub const OFF_CPU: View = View {
    name: "off-cpu",
    about: "Time blocked or preempted, by thread or stack",
    needs_function: false,
    keys: &[
        ("thread", Analysed(Analysis::OffCpu(OffCpuKey::Thread))),
        ("stack", Analysed(Analysis::OffCpu(OffCpuKey::Stack))),
    ],
};

pub const MIX: View = View {
    name: "mix",
    about: "Which instructions ran, by class, width, extension, category or mnemonic",
    needs_function: false,
    keys: &[
        ("class", Analysed(Analysis::Mix(Grouping::Class))),
        ("width", Analysed(Analysis::Mix(Grouping::Width))),
        ("extension", Analysed(Analysis::Mix(Grouping::Extension))),
        ("category", Analysed(Analysis::Mix(Grouping::Category))),
        ("mnemonic", Analysed(Analysis::Mix(Grouping::Mnemonic))),
    ],
};

pub const CALLS: View = View {
    name: "calls",
    about: "From a trace: each function's calls, and percentiles of their length",
    needs_function: false,
    keys: &[("", Analysed(Analysis::Calls))],
};

pub const LAST_CALLS: View = View {
    name: "last-calls",
    about: "From a trace: where threads stopped or crashed, and the calls before that",
    needs_function: false,
    keys: &[("", Analysed(Analysis::LastCalls))],
};

pub const MEMORY: View = View {
    name: "memory",
    about: "From --memory: which data was waited on, by object, function, line, thread, \
        level, thread-level, node, page, sample or controller",
    needs_function: false,
    keys: &[
        ("object", Analysed(Analysis::Memory(MemoryKey::Object))),
        ("function", Analysed(Analysis::Memory(MemoryKey::Function))),
        ("line", Analysed(Analysis::Memory(MemoryKey::Line))),
        ("thread", Analysed(Analysis::Memory(MemoryKey::Thread))),
        ("level", Analysed(Analysis::Memory(MemoryKey::Level))),
        ("thread-level", Analysed(Analysis::Memory(MemoryKey::ThreadLevel))),
        ("node", Analysed(Analysis::Memory(MemoryKey::Node))),
        ("page", Analysed(Analysis::Memory(MemoryKey::Page))),
        ("sample", Analysed(Analysis::Memory(MemoryKey::Sample))),
        ("controller", Analysed(Analysis::Memory(MemoryKey::Controller))),
    ],
};

pub const SHARING: View = View {
    name: "sharing",
    about: "From record --memory: cache lines that threads fight over, by line or offset",
    needs_function: false,
    keys: &[
        ("line", Analysed(Analysis::Sharing(SharingKey::Line))),
        ("offset", Analysed(Analysis::Sharing(SharingKey::Offset))),
    ],
};

pub const WORKING_SET: View = View {
    name: "working-set",
    about: "From record --working-set: pages touched, by region or interval",
    needs_function: false,
    keys: &[
        ("region", Analysed(Analysis::WorkingSet(WorkingSetKey::Region))),
        ("interval", Analysed(Analysis::WorkingSet(WorkingSetKey::Interval))),
    ],
};

pub const ENCLAVE: View = View {
    name: "enclave",
    about: "From record --enclave: ecalls and ocalls, by call, enclave, caller, thread, \
        wait, histogram, scatter, page or signal",
    needs_function: false,
    keys: &[
        ("call", Analysed(Analysis::Enclave(EnclaveKey::Call))),
        ("enclave", Analysed(Analysis::Enclave(EnclaveKey::Enclave))),
        ("caller", Analysed(Analysis::Enclave(EnclaveKey::Caller))),
        ("thread", Analysed(Analysis::Enclave(EnclaveKey::Thread))),
        ("wait", Analysed(Analysis::Enclave(EnclaveKey::Wait))),
        ("histogram", Analysed(Analysis::Enclave(EnclaveKey::Histogram))),
        ("scatter", Analysed(Analysis::Enclave(EnclaveKey::Scatter))),
        ("page", Analysed(Analysis::Enclave(EnclaveKey::Page))),
        ("signal", Analysed(Analysis::Enclave(EnclaveKey::Signal))),
    ],
};

pub const ADVICE: View = View {
    name: "advice",
    about: "From record --enclave: what to change about an enclave's interface, and what \
        that would save",
    needs_function: false,
    keys: &[("", Analysed(Analysis::Advice))],
};

pub const TASKS: View = View {
    name: "tasks",
    about: "From a guest: each task's share of the CPU, response times and deepest stack",
    needs_function: false,
    keys: &[("", Analysed(Analysis::Tasks))],
};

pub const INTERRUPTS: View = View {
    name: "interrupts",
    about: "From a guest: how often and how long, by handler or callee, or where they \
        were masked",
    needs_function: false,
    keys: &[
        ("handler", Analysed(Analysis::Interrupts(InterruptKey::Handler))),
        ("callee", Analysed(Analysis::Interrupts(InterruptKey::Callee))),
        ("masked", Analysed(Analysis::Interrupts(InterruptKey::Masked))),
    ],
};
