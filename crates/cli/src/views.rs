//! `--view` and `--by`, which `report` and `diff` share.

use anyhow::Result;
use clap::{Args, ValueEnum};
use coreglass_analysis::mix::Grouping;
use coreglass_analysis::{
    EnclaveKey, FunctionKey, InterruptKey, MemoryKey, OffCpuKey, SharingKey, View, WorkingSetKey,
};

use crate::filters::Filters;
use crate::wrong_call;

#[derive(Args)]
pub struct Views {
    /// What to show
    #[arg(long, value_enum, default_value_t = ViewName::Summary)]
    view: ViewName,
    /// What a row is; each view lists its keys, the default first
    #[arg(long, value_name = "KEY")]
    by: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ViewName {
    /// Findings, and the top of each view
    Summary,
    /// Where the time or the instructions went, by function, line, module or thread
    Functions,
    /// Who called the --function
    Callers,
    /// Time blocked or preempted, by thread or stack
    OffCpu,
    /// Which instructions ran, by class, width, extension, category or mnemonic
    Mix,
    /// From a trace: each function's calls, and percentiles of their length
    Calls,
    /// From a trace: where threads stopped or crashed, and the calls before that
    LastCalls,
    /// From --memory: which data was waited on, by object, function, line, thread, level,
    /// thread-level, node, page, sample or controller
    Memory,
    /// From record --memory: cache lines that threads fight over, by line or offset
    Sharing,
    /// From record --working-set: pages touched, by region or interval
    WorkingSet,
    /// From record --enclave: ecalls and ocalls, by call, enclave, caller, thread, wait, histogram,
    /// scatter, page or signal
    Enclave,
    /// From record --enclave: what to change about an enclave's interface, and what that would save
    Advice,
    /// From a guest: each task's share of the CPU, response times and deepest stack
    Tasks,
    /// From a guest: how often and how long, by handler or callee, or where they were masked
    Interrupts,
}

impl ViewName {
    /// Each `--by` key with the view that it gives, the default first.
    fn keys(self) -> &'static [(&'static str, View)] {
        match self {
            Self::Summary => &[("", View::Summary)],
            Self::Callers => &[("", View::Callers)],
            Self::Advice => &[("", View::Advice)],
            Self::Enclave => &[
                ("call", View::Enclave(EnclaveKey::Call)),
                ("enclave", View::Enclave(EnclaveKey::Enclave)),
                ("caller", View::Enclave(EnclaveKey::Caller)),
                ("thread", View::Enclave(EnclaveKey::Thread)),
                ("wait", View::Enclave(EnclaveKey::Wait)),
                ("histogram", View::Enclave(EnclaveKey::Histogram)),
                ("scatter", View::Enclave(EnclaveKey::Scatter)),
                ("page", View::Enclave(EnclaveKey::Page)),
                ("signal", View::Enclave(EnclaveKey::Signal)),
            ],
            Self::Tasks => &[("", View::Tasks)],
            Self::Interrupts => &[
                ("handler", View::Interrupts(InterruptKey::Handler)),
                ("callee", View::Interrupts(InterruptKey::Callee)),
                ("masked", View::Interrupts(InterruptKey::Masked)),
            ],
            Self::Calls => &[("", View::Calls)],
            Self::LastCalls => &[("", View::LastCalls)],
            Self::Functions => &[
                ("function", View::Functions(FunctionKey::Function)),
                ("line", View::Functions(FunctionKey::Line)),
                ("module", View::Functions(FunctionKey::Module)),
                ("thread", View::Functions(FunctionKey::Thread)),
            ],
            Self::OffCpu => &[
                ("thread", View::OffCpu(OffCpuKey::Thread)),
                ("stack", View::OffCpu(OffCpuKey::Stack)),
            ],
            Self::Memory => &[
                ("object", View::Memory(MemoryKey::Object)),
                ("function", View::Memory(MemoryKey::Function)),
                ("line", View::Memory(MemoryKey::Line)),
                ("thread", View::Memory(MemoryKey::Thread)),
                ("level", View::Memory(MemoryKey::Level)),
                ("thread-level", View::Memory(MemoryKey::ThreadLevel)),
                ("node", View::Memory(MemoryKey::Node)),
                ("page", View::Memory(MemoryKey::Page)),
                ("sample", View::Memory(MemoryKey::Sample)),
                ("controller", View::Memory(MemoryKey::Controller)),
            ],
            Self::Sharing => &[
                ("line", View::Sharing(SharingKey::Line)),
                ("offset", View::Sharing(SharingKey::Offset)),
            ],
            Self::WorkingSet => &[
                ("region", View::WorkingSet(WorkingSetKey::Region)),
                ("interval", View::WorkingSet(WorkingSetKey::Interval)),
            ],
            Self::Mix => &[
                ("class", View::Mix(Grouping::Class)),
                ("width", View::Mix(Grouping::Width)),
                ("extension", View::Mix(Grouping::Extension)),
                ("category", View::Mix(Grouping::Category)),
                ("mnemonic", View::Mix(Grouping::Mnemonic)),
            ],
        }
    }
}

impl Views {
    pub fn chosen(&self, filters: &Filters) -> Result<View> {
        let keys = self.view.keys();
        let found = keys
            .iter()
            .find(|(key, _)| self.by.as_ref().is_none_or(|by| by.eq_ignore_ascii_case(key)));
        match found {
            Some((_, View::Callers)) if filters.function.is_empty() => {
                Err(wrong_call("--view callers needs --function NAME"))
            }
            Some(&(_, view)) => Ok(view),
            None if keys.len() == 1 => Err(wrong_call(
                "--by goes with --view functions, off-cpu, mix, memory, sharing, working-set, enclave or interrupts",
            )),
            None => {
                let names: Vec<_> = keys.iter().map(|&(key, _)| key).collect();
                Err(wrong_call(&format!("for this view, --by takes one of: {}", names.join(", "))))
            }
        }
    }
}
