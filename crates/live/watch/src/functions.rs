//! Splits a process's mix by function. This is all that symbols are read for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use coreglass_linux::procfs::Procfs;
use coreglass_symbols::AddressSpace;
use coreglass_symbols::elf::Binary;
use coreglass_symbols::jit::Publisher;

use crate::code::CodeFile;
use crate::evidence::{Origin, Scale};
use crate::interval::{Mix, MixSum, Row};
use crate::names::Kinds;

pub const GENERATED: &str = "[generated code]";

pub struct Function {
    pub name: String,
    pub module: String,
    pub mix: Mix,
}

/// The symbols of one process, which are kept for as long as it is looked at.
pub struct Namer {
    binaries: Vec<(Rc<CodeFile>, Option<Arc<Binary>>)>,
    publisher: Option<Publisher>,
    generated: AddressSpace<Rc<str>>,
}

impl Namer {
    pub fn new() -> Self {
        Self { binaries: Vec::new(), publisher: None, generated: AddressSpace::default() }
    }

    pub fn functions(&mut self, row: &Row, scale: Scale, kinds: &mut Kinds) -> Vec<Function> {
        let mut sums: BTreeMap<(String, String), MixSum> = BTreeMap::new();
        self.read_generated_names(row.pid);
        for evidence in &row.evidence {
            let (module, binary) = match &evidence.origin {
                Origin::File(file) => (base_name(&file.path), self.binary(file)),
                Origin::Memory(_) => ("[anonymous]".into(), None),
            };
            // Instructions come block by block, so the function is mostly that of the one before.
            let mut latest = (0..0, String::new());
            evidence.estimate(scale, |instruction, count| {
                let offset = instruction.address;
                if !latest.0.contains(&offset) {
                    latest = match &binary {
                        Some(binary) => function_in(binary, &module, offset),
                        None => {
                            (0..0, self.generated.get(offset).map_or(GENERATED, |name| name).into())
                        }
                    };
                }
                let sum = sums.entry((latest.1.clone(), module.clone())).or_default();
                sum.add(kinds.of(evidence.arch(), instruction), count);
            });
        }
        let function =
            |((name, module), sum): (_, MixSum)| Function { name, module, mix: sum.finish() };
        sums.into_iter().map(function).collect()
    }

    fn binary(&mut self, file: &Rc<CodeFile>) -> Option<Arc<Binary>> {
        if let Some((_, binary)) = self.binaries.iter().find(|known| Rc::ptr_eq(&known.0, file)) {
            return binary.clone();
        }
        self.binaries.push((file.clone(), file.binary()));
        self.binaries.last()?.1.clone()
    }

    fn read_generated_names(&mut self, pid: u32) -> Option<()> {
        let procfs = Procfs::default();
        self.publisher = self.publisher.take().or_else(|| Publisher::of_thread(&procfs, pid, None));
        let (functions, _) = self.publisher.as_mut()?.read_running(&procfs, pid, false);
        for symbol in functions.into_iter().map(|function| function.symbol) {
            self.generated.insert(symbol.start..symbol.start + symbol.size, symbol.name.into());
        }
        Some(())
    }
}

fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The function's offsets from this one on, and its name. Without a symbol that is its start.
fn function_in(binary: &Binary, module: &str, offset: u64) -> (Range<u64>, String) {
    let address = binary.address_of_offset(offset).unwrap_or(offset);
    let named = binary
        .symbol(address)
        .map(|symbol| (symbol.start.saturating_add(symbol.size), symbol.name));
    let bare = || {
        binary
            .function_bounds(address)
            .map(|bounds| (bounds.end, format!("{module}+{:#x}", bounds.start)))
    };
    let (end, name) = named.or_else(bare).unwrap_or_else(|| (address, format!("[{module}]")));
    (offset..offset.saturating_add(end.saturating_sub(address)), name)
}
