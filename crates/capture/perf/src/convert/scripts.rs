//! Gives the functions that interpreters run a place in the recording.
//!
//! Each source file is a module, in which each function has one address for each of its lines.

use std::sync::Arc;

use coreglass_model::event::{self, Identity, Module, ModuleKind, Toolchain};
use coreglass_runtimes::Function;
use coreglass_symbols::describe::Request;
use coreglass_symbols::{SourceLine, SourceRow};
use foldhash::HashMap;

use super::output::{Frame, Output};

#[derive(Default)]
pub struct Scripts {
    /// By path, each with the first address that is free in it.
    files: HashMap<String, (Module, u64)>,
    starts: HashMap<Arc<Function>, u64>,
}

impl Scripts {
    pub fn frame(
        &mut self,
        output: &mut Output,
        language: Toolchain,
        function: &Arc<Function>,
        line: u32,
    ) -> Frame {
        let Function { name, file, lines: [first, last] } = &**function;
        if !self.files.contains_key(file) {
            let (id, path) = (output.recording.new_module_id(), file.clone());
            let (kind, toolchain) = (ModuleKind::Script.into(), language.into());
            self.files.insert(
                path.clone(),
                (Module { id, path, kind, toolchain, ..Module::default() }, 0),
            );
        }
        let (module, free) = self.files.get_mut(file).expect("it was just added");
        let start = *self.starts.entry(function.clone()).or_insert_with(|| {
            let (start, size) = (*free, u64::from(last.saturating_sub(*first)) + 1);
            let identity =
                Some(Identity { file: file.clone(), line: *first, ..Identity::default() });
            output.announce(module);
            output.push(event::Function {
                module: module.id,
                start,
                size,
                name: name.clone(),
                identity,
                ..Default::default()
            });
            *free += size;
            start
        });
        let address = start + u64::from(line.saturating_sub(*first));
        let (frame, is_new) = output.frame(module, address, false);
        if is_new {
            let source = SourceLine { file: file.as_str().into(), line };
            let rows = vec![SourceRow { range: address..address + 1, source, inlined: Vec::new() }];
            output.request(Request::Lines { module: module.id, rows });
        }
        frame
    }
}
