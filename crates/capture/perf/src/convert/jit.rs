//! One process's generated code.
//!
//! Compilers reuse addresses, but in a recording an address has one meaning in its module. So when
//! new code replaces a function that has been sampled, the process's code becomes a new module.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use coreglass_linux::files::Root;
use coreglass_linux::memory;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::{Code, Module};
use coreglass_model::order::ordered_set;
use coreglass_recorder::modules::generated_module;
use coreglass_symbols::AddressSpace;
use coreglass_symbols::describe::{self, CODE_WINDOW, MAX_STORED_FUNCTION};
use coreglass_symbols::jit::{JitFunction, Publisher};
use foldhash::HashSet;

use super::output::{Frame, Output};
use super::tasks::TaskId;
use super::{Context, Origin};

/// Where a process's files are.
pub struct Surroundings<'a> {
    pub context: &'a Context,
    pub root: &'a Root,
}

pub struct Jit {
    pub publisher: Publisher,
    last_read_ns: Option<u64>,
    /// Read, but created later than the samples so far.
    future: VecDeque<JitFunction>,
    functions: AddressSpace<Arc<JitFunction>>,
    generation: Option<Generation>,
    /// Addresses and their modules that had no name when seen; many compilers write theirs late.
    unnamed: BTreeSet<(u64, u32)>,
}

struct Generation {
    module: Module,
    named: AddressSpace<()>,
    stored: HashSet<u64>,
    /// Addresses well inside a stored window of code.
    windows: AddressSpace<()>,
}

impl Jit {
    pub fn new(context: &Context, task: TaskId, born: Option<SystemTime>) -> Self {
        let publisher = match &context.origin {
            Origin::Live => Publisher::of_thread(&context.procfs, task.tid, born),
            Origin::File(file) => Some(Publisher::new(task.pid, file.owner, born)),
        };
        Self {
            publisher: publisher.unwrap_or_else(|| Publisher::new(task.pid, None, born)),
            last_read_ns: None,
            future: VecDeque::new(),
            functions: AddressSpace::default(),
            generation: None,
            unnamed: BTreeSet::new(),
        }
    }

    /// Learns of the functions that exist at `time_ns`.
    pub fn catch_up(&mut self, surroundings: &Surroundings, output: &mut Output, time_ns: u64) {
        let context = surroundings.context;
        // Samples come in batches, so one read serves many.
        if self.last_read_ns.is_none_or(|read_ns| context.is_live() && time_ns > read_ns) {
            self.last_read_ns = Some(monotonic_ns());
            self.read_files(surroundings, output, !context.is_live());
        }
        let comparable = !matches!(&context.origin, Origin::File(file) if !file.monotonic);
        while let Some(function) =
            self.future.pop_front_if(|next| next.time_ns <= time_ns || !comparable)
        {
            self.add(Arc::new(function), output);
        }
    }

    /// Names what can still be named, once the process or the recording has ended.
    pub fn finish(&mut self, surroundings: &Surroundings, output: &mut Output) {
        if !self.unnamed.is_empty() {
            self.publisher.rewind();
            self.read_files(surroundings, output, true);
            for function in std::mem::take(&mut self.future) {
                self.name_late(&function, output);
            }
        }
    }

    pub fn function(&self, address: u64) -> Option<&Arc<JitFunction>> {
        self.functions.get(address)
    }

    pub fn frame(
        &mut self,
        context: &Context,
        output: &mut Output,
        tid: u32,
        address: u64,
        running: bool,
    ) -> Frame {
        let generation = self.generation.get_or_insert_with(|| Generation::new(context, output));
        let (frame, new) = output.frame(&generation.module, address, running);
        if !new {
            return frame;
        }
        let function = self.functions.get(address);
        match function {
            Some(function) if generation.named.get(address).is_none() => {
                generation.named.insert(bounds(function), ());
                name(frame.module, function, output);
            }
            Some(_) => {}
            None => drop(self.unnamed.insert((address, frame.module))),
        }
        if running {
            let read = |range: std::ops::Range<u64>| match context.origin {
                Origin::Live => memory::read(tid, range.start, (range.end - range.start) as usize),
                Origin::File(_) => Vec::new(),
            };
            let code = generation.new_code(function.map(Arc::as_ref), address, read);
            code.filter(|code| !code.bytes.is_empty())
                .into_iter()
                .for_each(|code| output.push(code));
        }
        frame
    }

    pub fn add(&mut self, function: Arc<JitFunction>, output: &mut Output) {
        let range = bounds(&function);
        if self.functions.get(range.start).is_some_and(|known| *known == function) {
            return;
        }
        if self.generation.as_ref().is_some_and(|generation| generation.named.overlaps(&range)) {
            self.generation = None;
        }
        self.name_late(&function, output);
        self.functions.insert(range, function);
    }

    /// Names the addresses in `function` that were seen before it was.
    fn name_late(&mut self, function: &JitFunction, output: &mut Output) {
        let range = bounds(function);
        let waiting = self.unnamed.extract_if((range.start, 0)..(range.end, 0), |_| true);
        let modules = ordered_set(waiting.map(|(_, module)| module));
        for module in modules {
            name(module, function, output);
            if let Some(current) = self.generation.as_mut().filter(|g| g.module.id == module) {
                current.named.insert(range.clone(), ());
            }
        }
    }

    fn read_files(
        &mut self,
        Surroundings { context, root }: &Surroundings,
        output: &mut Output,
        finished: bool,
    ) {
        if matches!(&context.origin, Origin::File(file) if file.same_host == Some(false)) {
            return;
        }
        let (functions, caveat) = self.publisher.read_new(root, finished);
        self.future.extend(functions);
        caveat.into_iter().for_each(|caveat| output.push(caveat));
    }
}

impl Generation {
    fn new(context: &Context, output: &mut Output) -> Self {
        Self {
            module: generated_module(output.recording.new_module_id(), context.arch),
            named: AddressSpace::default(),
            stored: HashSet::default(),
            windows: AddressSpace::default(),
        }
    }

    /// The code around a sampled address, unless it has been stored.
    fn new_code(
        &mut self,
        function: Option<&JitFunction>,
        address: u64,
        read: impl Fn(std::ops::Range<u64>) -> Vec<u8>,
    ) -> Option<Code> {
        let module = self.module.id;
        match function.filter(|function| function.symbol.size <= MAX_STORED_FUNCTION) {
            Some(function) => self.stored.insert(function.symbol.start).then(|| {
                let bytes = if function.code.is_empty() {
                    read(bounds(function))
                } else {
                    function.code.clone()
                };
                Code { module, start: function.symbol.start, bytes }
            }),
            None => self.windows.get(address).is_none().then(|| {
                self.windows.insert(address..address.saturating_add(CODE_WINDOW / 2), ());
                describe::code_window(module, self.module.arch(), address, read)
            }),
        }
    }
}

fn bounds(function: &JitFunction) -> std::ops::Range<u64> {
    function.symbol.start..function.symbol.start + function.symbol.size
}

fn name(module: u32, function: &JitFunction, output: &mut Output) {
    let (event, lines) = function.describe(module);
    output.push(event);
    lines.into_iter().for_each(|request| output.request(request));
}
