//! Collects a converter's events, and sees that each id is defined before it is used.

use std::sync::Arc;

use coreglass_model::event::{Arch, Event, Function, Module};
use coreglass_recorder::Recording;
use coreglass_symbols::describe::Request;
pub use coreglass_symbols::stacks::Frame;
use coreglass_symbols::stacks::StackTree;
use foldhash::HashSet;

use super::modules::LoadedModule;

pub struct Output {
    pub recording: Recording,
    /// The record time that is zero in the recording.
    start_ns: Option<u64>,
    events: Vec<Event>,
    requests: Vec<Request>,
    stacks: StackTree,
    announced: HashSet<u32>,
    /// Grows with the code that has been seen, not with time.
    described: HashSet<(Frame, bool)>,
}

impl Output {
    pub fn new(recording: Recording, start_ns: Option<u64>) -> Self {
        Self {
            recording,
            start_ns,
            events: Vec::new(),
            requests: Vec::new(),
            stacks: StackTree::default(),
            announced: HashSet::default(),
            described: HashSet::default(),
        }
    }

    /// A file's recording starts with its first record that has a time.
    pub fn start_clock(&mut self, time_ns: u64) {
        self.start_ns = self.start_ns.or(Some(time_ns).filter(|&time_ns| time_ns > 0));
    }

    pub fn start_ns(&self) -> u64 {
        self.start_ns.unwrap_or(0)
    }

    pub fn elapsed(&self, time_ns: u64) -> u64 {
        self.start_ns.map_or(0, |start_ns| time_ns.saturating_sub(start_ns))
    }

    pub fn push(&mut self, event: impl Into<Event>) {
        self.events.push(event.into());
    }

    pub fn request(&mut self, request: Request) {
        self.requests.push(request);
    }

    pub fn write(&mut self) {
        self.recording.write_all(self.events.drain(..));
        self.recording.describe(std::mem::take(&mut self.requests));
    }

    /// The frame at `address`, and whether it still needs describing. Modules are written on first
    /// use, because most that are mapped are never sampled.
    pub fn frame(&mut self, module: &Module, address: u64, running: bool) -> (Frame, bool) {
        let frame = Frame { module: module.id, address };
        let new = self.described.insert((frame, running));
        if new {
            self.announce(module);
        }
        (frame, new)
    }

    pub fn announce(&mut self, module: &Module) {
        if self.announced.insert(module.id) {
            self.push(module.clone());
        }
    }

    /// A frame that stands for something which is no code, in a module of its own.
    pub fn placeholder(&mut self, name: &str) -> Frame {
        let module = self.recording.new_module_id();
        self.push(Module {
            id: module,
            path: name.into(),
            arch: Arch::host().into(),
            ..Module::default()
        });
        self.push(Function { module, size: 1, name: name.into(), ..Function::default() });
        Frame { module, address: 0 }
    }

    /// The frame for a byte of a mapped file.
    pub fn file_frame(&mut self, module: &LoadedModule, offset: u64, running: bool) -> Frame {
        let located = module.locate(offset);
        let address = located.map_or(offset, |(_, address)| address);
        let (frame, new) = self.frame(&module.description, address, running);
        if new && let Some((binary, _)) = located {
            self.request(Request::File {
                module: frame.module,
                binary: Arc::clone(binary),
                address,
                running,
            });
        }
        frame
    }

    /// The id of a stack whose frames are given innermost first; 0 if there are none.
    pub fn stack(&mut self, frames: &[Frame]) -> u32 {
        let (id, new_nodes) = self.stacks.intern(frames);
        self.events.extend(new_nodes.map(Event::from));
        id
    }
}
