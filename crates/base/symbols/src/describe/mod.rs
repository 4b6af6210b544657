//! Turns the addresses that samples hold into the events that make a recording self-contained.
//!
//! Names and code are cheap and come at once. Debug information and the kernel's symbol list each
//! take a tenth of a second or far more to load, so that work waits until the caller asks for it.

mod rename;
mod source_map;
mod stored;
mod supplied;
mod worker;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use coreglass_linux::procfs::Procfs;
use coreglass_model::event::{Arch, Code, Event, Function, NameOrigin};
use coreglass_model::text::base_name;
use foldhash::{HashMap, HashSet};
pub use rename::Renamer;
use source_map::SourceMaps;
use stored::{Answer, Stored};
pub use supplied::Supplied;
pub use worker::Worker;

use crate::elf::{Binary, LineReader};
use crate::kernel::KernelSymbols;
use crate::{AddressSpace, SourceRow, Symbol};

/// Of a larger function only the code around each sampled address is kept.
pub const MAX_STORED_FUNCTION: u64 = 512 << 10;
/// How much code is kept on each side of an address whose function is not stored whole.
pub const CODE_WINDOW: u64 = 96;

/// Something that a recording should be able to say more about.
pub enum Request {
    /// An address in a file.
    File {
        /// The module's id.
        module: u32,
        /// The file.
        binary: Arc<Binary>,
        /// The address.
        address: u64,
        /// It was sampled, rather than being a call site, so its function's code is wanted too.
        running: bool,
    },
    /// Code in a file that has run, and that the recording has already.
    Range {
        /// The module's id.
        module: u32,
        /// The file.
        binary: Arc<Binary>,
        /// The code's addresses.
        range: Range<u64>,
    },
    /// An address in the running kernel.
    Kernel {
        /// The module's id.
        module: u32,
        /// The address.
        address: u64,
    },
    /// Source lines that are known already.
    Lines {
        /// The module's id.
        module: u32,
        /// The lines, in order of address.
        rows: Vec<SourceRow>,
    },
}

enum SlowWork {
    Lines {
        module: u32,
        binary: Arc<Binary>,
        range: Range<u64>,
    },
    /// What the debug information says of a function that has been named by its symbol.
    Declaration {
        function: Function,
        binary: Arc<Binary>,
    },
    KernelName {
        module: u32,
        address: u64,
    },
}

/// Answers [`Request`]s, describing each function once.
#[derive(Default)]
pub struct Describer {
    procfs: Procfs,
    /// Functions by module and start.
    named: HashSet<(u32, u64)>,
    stored_whole: HashSet<(u32, u64)>,
    /// By module, the functions that a [`Request::Range`] has reached, each with its end and
    /// whether it has a symbol.
    described: HashMap<u32, AddressSpace<(u64, bool)>>,
    slow_work: VecDeque<SlowWork>,
    /// Each is kept for as long as something else holds its binary.
    line_readers: HashMap<u32, (Weak<Binary>, Option<LineReader>)>,
    /// By module, if answers are kept from run to run.
    stored: Option<HashMap<u32, Option<Stored>>>,
    kernel: Option<KernelSymbols>,
    source_maps: SourceMaps,
}

impl Describer {
    /// Adds what can be said quickly to `out`, and queues the rest.
    pub fn request(&mut self, request: Request, out: &mut Vec<Event>) {
        match request {
            Request::File { module, binary, address, running } => {
                let function = self.name(module, &binary, address, out);
                let whole =
                    function.filter(|bounds| bounds.end - bounds.start <= MAX_STORED_FUNCTION);
                let range = match whole {
                    Some(bounds) if self.stored_whole.contains(&(module, bounds.start)) => return,
                    Some(bounds) if running => {
                        self.stored_whole.insert((module, bounds.start));
                        let bytes = binary.code(bounds.clone()).to_vec();
                        out.push(Code { module, start: bounds.start, bytes }.into());
                        bounds
                    }
                    _ => {
                        if running {
                            let read = |range| binary.code(range).to_vec();
                            out.push(code_window(module, binary.arch(), address, read).into());
                        }
                        address..address.saturating_add(1)
                    }
                };
                self.slow_work.push_back(SlowWork::Lines { module, binary, range });
            }
            Request::Range { module, binary, mut range } => {
                while !range.is_empty() {
                    range.start = self.describe_function(module, &binary, range.clone(), out);
                }
            }
            Request::Kernel { module, address } => {
                self.slow_work.push_back(SlowWork::KernelName { module, address });
            }
            Request::Lines { module, rows } => self.source_maps.write(module, &rows, out),
        }
    }

    /// Whether any slow work is queued.
    pub fn has_slow_work(&self) -> bool {
        !self.slow_work.is_empty()
    }

    /// Does the oldest piece of slow work.
    pub fn work(&mut self, out: &mut Vec<Event>) {
        match self.slow_work.pop_front() {
            Some(SlowWork::Lines { module, binary, range }) => {
                let answer = self.answer((module, &binary), (range.start, range.end), |reader| {
                    let (mut events, mut answer) = (Vec::new(), Answer::default());
                    SourceMaps::default().write(module, &reader.rows(range), &mut events);
                    for event in events {
                        match event {
                            Event::Text(text) => answer.texts.push(text),
                            Event::SourceMap(map) => answer.maps.push(map),
                            _ => {}
                        }
                    }
                    answer
                });
                self.source_maps.adopt(module, answer.texts, answer.maps, out);
            }
            Some(SlowWork::Declaration { function, binary }) => {
                let (module, start) = (function.module, function.start);
                let ask = |reader: &mut LineReader| Answer {
                    function: reader.complete(function),
                    ..Answer::default()
                };
                let declared = self.answer((module, &binary), (start, start), ask).function;
                out.extend(declared.map(|function| Function { module, ..function }.into()));
            }
            Some(SlowWork::KernelName { module, address }) => {
                // Reports say that names are missing, and `doctor` says why.
                let kernel = self
                    .kernel
                    .get_or_insert_with(|| KernelSymbols::load(&self.procfs).unwrap_or_default());
                if let Some(function) = kernel.find(address)
                    && self.named.insert((module, function.start))
                {
                    out.push(Function { module, ..function }.into());
                }
            }
            None => {}
        }
    }

    /// What is stored for a range, or else what `ask` makes of the debug information.
    fn answer(
        &mut self,
        (module, binary): (u32, &Arc<Binary>),
        range: (u64, u64),
        ask: impl FnOnce(&mut LineReader) -> Answer,
    ) -> Answer {
        let stored = self
            .stored
            .as_mut()
            .map(|all| all.entry(module).or_insert_with(|| Stored::open(binary)));
        if let Some(answer) = stored.and_then(|stored| stored.as_ref()?.get(range)) {
            return answer;
        }
        let answer = self.reader(module, binary).map(ask).unwrap_or_default();
        let stored = self.stored.as_mut().and_then(|all| all.get_mut(&module)?.as_mut());
        stored.into_iter().for_each(|stored| stored.add(range, &answer));
        answer
    }

    fn reader(&mut self, module: u32, binary: &Arc<Binary>) -> Option<&mut LineReader> {
        if !self.line_readers.contains_key(&module) {
            self.line_readers.retain(|_, (binary, _)| binary.strong_count() > 0);
        }
        let open = || (Arc::downgrade(binary), LineReader::open(binary));
        self.line_readers.entry(module).or_insert_with(open).1.as_mut()
    }

    /// Names the function at the start of `range` and queues its lines. Gives where to go on.
    fn describe_function(
        &mut self,
        module: u32,
        binary: &Arc<Binary>,
        range: Range<u64>,
        out: &mut Vec<Event>,
    ) -> u64 {
        let described = self.described.entry(module).or_default();
        // Bounds from an unwind table may hold named functions, as those of the PLT hold its stubs.
        match described.get(range.start) {
            Some(&(end, true)) => return end,
            Some(_) if binary.symbol(range.start).is_none() => return range.end,
            _ => {}
        }
        let Some(bounds) = self.name(module, binary, range.start, out) else {
            return range.start + 1;
        };
        self.described
            .entry(module)
            .or_default()
            .insert(bounds.clone(), (bounds.end, binary.symbol(range.start).is_some()));
        let end = bounds.end.max(range.start + 1);
        self.slow_work.push_back(SlowWork::Lines { module, binary: binary.clone(), range: bounds });
        end
    }

    /// Names the function at `address` unless that is done, and gives its bounds.
    fn name(
        &mut self,
        module: u32,
        binary: &Arc<Binary>,
        address: u64,
        out: &mut Vec<Event>,
    ) -> Option<Range<u64>> {
        let (symbol, origin) = match binary.symbol(address) {
            Some(symbol) => (symbol, NameOrigin::Symbol),
            None => {
                let Range { start, end } = binary.function_bounds(address)?;
                let name = format!("{}+{start:#x}", base_name(&binary.path().to_string_lossy()));
                (Symbol { start, size: end.checked_sub(start)?, name }, NameOrigin::Address)
            }
        };
        let bounds = symbol.start..symbol.start.checked_add(symbol.size)?;
        if self.named.insert((module, symbol.start)) {
            let mut function = function(module, symbol, origin);
            if binary.identify(&mut function) {
                let (function, binary) = (function.clone(), binary.clone());
                self.slow_work.push_back(SlowWork::Declaration { function, binary });
            }
            out.push(function.into());
        }
        Some(bounds)
    }
}

/// The event that names `symbol`.
pub fn function(module: u32, symbol: Symbol, origin: NameOrigin) -> Function {
    let Symbol { start, size, name } = symbol;
    Function { module, start, size, name, origin: origin.into(), ..Function::default() }
}

/// The code on both sides of the instruction at `address`, as far as `read` can supply it.
pub fn code_window(
    module: u32,
    arch: Arch,
    address: u64,
    read: impl Fn(Range<u64>) -> Vec<u8>,
) -> Code {
    // The page before may not be mapped.
    let starts =
        [CODE_WINDOW, CODE_WINDOW.min(address % 4096)].map(|back| address.saturating_sub(back));
    let whole =
        |start| Some(read(start..address)).filter(|bytes| bytes.len() as u64 == address - start);
    let mut bytes = starts.into_iter().find_map(whole).unwrap_or_default();
    bytes.drain(..coreglass_isa::earliest_start(arch, &bytes));
    let start = address - bytes.len() as u64;
    bytes.extend(read(address..address.saturating_add(CODE_WINDOW)));
    Code { module, start, bytes }
}
