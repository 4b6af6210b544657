//! The views that are written as tables for SQL.

use coreglass_model::table::Column;

use crate::mix::Grouping;
use crate::views::{functions, memory, mix, off_cpu};
use crate::{
    EnclaveKey, FunctionKey, InterruptKey, MemoryKey, OffCpuKey, View, enclave, flow, guest,
};

/// One table. Its columns are the same whatever was recorded.
pub struct Exported {
    /// What queries call it.
    pub name: &'static str,
    /// Where its rows come from.
    pub view: View,
    /// Those of the view's that it has.
    pub columns: &'static [Column],
}

/// All of them.
pub fn exported() -> [Exported; 11] {
    let table = |name, view, columns: &'static [Column]| Exported { name, view, columns };
    [
        table("functions", View::Functions(FunctionKey::Function), &functions::EXPORTED),
        table("lines", View::Functions(FunctionKey::Line), &functions::EXPORTED_BY_LINE),
        table("classes", View::Mix(Grouping::Class), &mix::EXPORTED),
        table("extensions", View::Mix(Grouping::Extension), &mix::EXPORTED),
        table("mnemonics", View::Mix(Grouping::Mnemonic), &mix::EXPORTED),
        table("calls", View::Calls, &flow::calls::COLUMNS),
        table("off_cpu", View::OffCpu(OffCpuKey::Thread), &off_cpu::EXPORTED),
        table("memory", View::Memory(MemoryKey::Object), &memory::EXPORTED),
        table("enclave", View::Enclave(EnclaveKey::Call), &enclave::calls::EXPORTED),
        table("tasks", View::Tasks, &guest::views::EXPORTED_TASKS),
        table(
            "interrupts",
            View::Interrupts(InterruptKey::Handler),
            &guest::views::EXPORTED_INTERRUPTS,
        ),
    ]
}
