//! Everything that a recording defines, for looking up what its samples refer to.
//!
//! Any definition may be missing, because a damaged file loses chunks.

pub(crate) mod identity;
pub(crate) mod lines;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::OnceLock;

use coreglass_model::event::{
    Code, Event, Function, Module, ModuleKind, Object, Source, Stack, Thread,
};
use coreglass_model::stacks::FunctionId;
use coreglass_model::text::base_name;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use identity::{Functions, Known};
use lines::Lines;

/// A recorder writes no deeper stacks, so this only bounds the work that a bad file can cause.
const MAX_DEPTH: usize = 2048;

/// An address in a module.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Address {
    /// The module.
    pub module: u32,
    /// The address as its file has it.
    pub offset: u64,
}

/// The definitions so far.
#[derive(Default)]
pub struct Catalog {
    pub(crate) sources: BTreeMap<u32, Source>,
    /// By id.
    pub threads: BTreeMap<u32, Thread>,
    /// The latest first thread of each process.
    pub leaders: HashMap<u32, u32>,
    /// By id.
    pub modules: HashMap<u32, Module>,
    pub(crate) objects: HashMap<u32, Object>,
    pub(crate) lines: Lines,
    /// Each stack node's parent and address.
    nodes: HashMap<u32, (u32, Address)>,
    symbols: BTreeMap<Address, Function>,
    /// Worked out from all of the above when first needed.
    functions: OnceLock<Functions>,
    code: BTreeMap<Address, Code>,
}

impl Catalog {
    /// Takes a definition; other events are ignored.
    pub fn define(&mut self, event: Event) {
        self.functions.take();
        match event {
            Event::Source(source) => drop(self.sources.insert(source.id, source)),
            Event::Thread(thread) => {
                if thread.pid == thread.tid {
                    let leader = self.leaders.entry(thread.pid).or_default();
                    *leader = thread.id.max(*leader);
                }
                self.threads.insert(thread.id, thread);
            }
            Event::Module(module) => drop(self.modules.insert(module.id, module)),
            Event::Object(object) => drop(self.objects.insert(object.id, object)),
            Event::Text(text) => self.lines.add_text(text),
            Event::SourceMap(map) => self.lines.add_map(map),
            Event::Stack(stack) => self.add_nodes(&stack),
            Event::Function(function) => {
                self.symbols
                    .insert(Address { module: function.module, offset: function.start }, function);
            }
            Event::Code(code) => {
                let known = self
                    .code
                    .entry(Address { module: code.module, offset: code.start })
                    .or_default();
                if code.bytes.len() > known.bytes.len() {
                    *known = code;
                }
            }
            _ => {}
        }
    }

    fn add_nodes(&mut self, stack: &Stack) {
        let mut parent = stack.parent;
        let addresses = stack.modules.iter().zip(&stack.addresses);
        // A parent that is not older than its child could make a cycle.
        for (id, (&module, &offset)) in (stack.first_id..=u32::MAX).zip(addresses) {
            if parent < id {
                self.nodes.insert(id, (parent, Address { module, offset }));
            }
            parent = id;
        }
    }

    /// The addresses of a stack, innermost first. A node that is missing ends it in module 0.
    pub fn stack(&self, mut node: u32) -> impl Iterator<Item = Address> {
        let walk = std::iter::from_fn(move || {
            let missing = (0, Address { module: 0, offset: 0 });
            let (parent, address) =
                (node != 0).then(|| self.nodes.get(&node).copied().unwrap_or(missing))?;
            node = parent;
            Some(address)
        });
        walk.take(MAX_DEPTH)
    }

    /// The symbol whose code holds an address.
    pub fn function(&self, at: Address) -> Option<&Function> {
        covering(&self.symbols, at, |function| function.size)
    }

    /// An address up to which all code from `at` has its function, its line and its inlined calls.
    pub(crate) fn end_of_likeness(&self, at: Address) -> Address {
        let end =
            self.function(at).map_or(0, |function| function.start.saturating_add(function.size));
        let offset = end.min(next_start(&self.symbols, at)).min(self.lines.end_of_row(at));
        Address { offset, ..at }
    }

    /// All symbols, by their start.
    pub fn symbols(&self) -> &BTreeMap<Address, Function> {
        &self.symbols
    }

    /// Every function, by its identity.
    pub fn functions(&self) -> &Functions {
        self.functions.get_or_init(|| Functions::of(self))
    }

    /// The function that holds an address, whatever is inlined there.
    pub fn function_id(&self, at: Address) -> FunctionId {
        self.functions().of_symbol(at.module, self.function(at))
    }

    /// The same, if it has a symbol.
    pub fn known(&self, at: Address) -> Option<&Known> {
        self.function(at).map(|_| self.functions().get(self.function_id(at)))
    }

    /// The stored code that holds an address.
    pub fn code(&self, at: Address) -> Option<&Code> {
        covering(&self.code, at, |code| code.bytes.len() as u64)
    }

    /// Whether an address stands for a line that an interpreter runs.
    pub fn is_script(&self, at: Address) -> bool {
        self.modules.get(&at.module).is_some_and(|module| module.kind() == ModuleKind::Script)
    }

    /// A module's file name.
    pub fn module_name(&self, module: u32) -> &str {
        self.modules.get(&module).map_or("[unknown]", |module| base_name(&module.path))
    }

    /// A thread's process.
    pub fn pid(&self, thread: u32) -> u32 {
        self.threads.get(&thread).map_or(0, |thread| thread.pid)
    }

    /// A thread's latest name.
    pub fn thread_name(&self, thread: u32) -> &str {
        let name = self.threads.get(&thread).map(|thread| thread.name.as_str());
        name.filter(|name| !name.is_empty()).unwrap_or("[unnamed]")
    }
}

/// The entry that covers `at`. Entries seldom overlap, so only the nearest few are tried.
pub(crate) fn covering<T>(
    entries: &BTreeMap<Address, T>,
    at: Address,
    size: impl Fn(&T) -> u64,
) -> Option<&T> {
    let mut nearest = entries.range(Address { offset: 0, ..at }..=at).rev().take(8);
    nearest.find(|(start, entry)| at.offset - start.offset < size(entry)).map(|(_, entry)| entry)
}

/// Where the first entry after `at` starts, in the same module.
pub(crate) fn next_start<T>(entries: &BTreeMap<Address, T>, at: Address) -> u64 {
    let later =
        entries.range((Bound::Excluded(at), Bound::Included(Address { offset: u64::MAX, ..at })));
    later.map(|(start, _)| start.offset).next().unwrap_or(u64::MAX)
}
