//! Recognises a build of CPython, and knows where its structures have their fields.
//!
//! Up to 3.12 the offsets are fixed for each version, on any 64-bit machine. From 3.13 the binary
//! starts its `_PyRuntime` with a table of them, whose own layout is fixed for each version.

use coreglass_model::caveat::RuntimeFault;
use coreglass_model::event::Arch;
use coreglass_symbols::elf::Binary;
use serde::{Deserialize, Serialize};

pub const COOKIE: &[u8; 8] = b"xdebugpy";

/// Each field but the first few is an offset, and has the name of the structure that it is into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    /// The 10 of 3.10.
    pub minor: u8,
    pub is_free_threaded: bool,
    /// The address of `_PyRuntime`.
    pub runtime: u64,
    /// The bounds of `_PyEval_EvalFrameDefault`.
    evaluator: [u64; 2],
    pub runtime_interpreters: u32,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub thread_next: u32,
    /// The innermost frame in 3.10 and from 3.13, and the innermost `CFrame` between those.
    pub thread_frame: u32,
    /// The `pthread_t`. From 3.11 the kernel's id comes next.
    pub thread_id: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    /// An index in 3.10, and later a pointer.
    pub frame_instruction: u32,
    /// From 3.12.
    pub frame_owner: u32,
    /// Which thread's copy of the bytecode it runs; 0 unless threads have copies.
    pub frame_copy: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_lines: u32,
    pub code_first_line: u32,
    /// From 3.11.
    pub code_instructions: u32,
    pub code_copies: u32,
    pub object_type: u32,
    pub type_name: u32,
    pub bytes_size: u32,
    pub bytes_data: u32,
    pub text_state: u32,
    pub text_length: u32,
    /// That of ASCII text.
    pub text_data: u32,
}

impl Build {
    pub fn find(binary: &Binary) -> Option<Result<Self, RuntimeFault>> {
        let names = ["_PyRuntime", "_PyEval_EvalFrameDefault", "Py_Version", "Py_NewRef"];
        // A program that has the interpreter linked in need not export it.
        let [runtime, evaluator, version, new_in_3_10] =
            binary.globals(names, binary.has_section(".PyRuntime"));
        let evaluator = evaluator?;
        let (major, minor) = match version.map(|version| binary.code(version)) {
            Some(&[_, _, minor, major, ..]) => (major, minor),
            _ => (3, if new_in_3_10.is_some() { 10 } else { 0 }),
        };
        let is_64_bit = matches!(binary.arch(), Arch::X86_64 | Arch::Aarch64);
        let build = runtime.filter(|_| major == 3 && is_64_bit).and_then(|runtime| {
            let offsets =
                Self::fixed(minor).or_else(|| Self::listed(minor, binary.code(runtime.clone())))?;
            let evaluator = [evaluator.start, evaluator.end];
            Some(Self { minor, runtime: runtime.start, evaluator, ..offsets })
        });
        Some(build.ok_or(RuntimeFault::UnknownVersion))
    }

    pub fn evaluates(&self, address: u64) -> bool {
        (self.evaluator[0]..self.evaluator[1]).contains(&address)
    }

    pub(super) fn fixed(minor: u8) -> Option<Self> {
        let column = usize::from(minor.checked_sub(10).filter(|&column| column < 3)?);
        let of = |by_version: [u32; 3]| by_version[column];
        Some(Self {
            minor,
            runtime_interpreters: of([32, 40, 40]),
            interpreter_next: 0,
            interpreter_threads: of([8, 16, 72]),
            thread_next: 8,
            thread_frame: of([24, 56, 56]),
            thread_id: of([176, 152, 136]),
            frame_previous: of([24, 48, 8]),
            frame_code: of([32, 32, 0]),
            frame_instruction: of([96, 56, 56]),
            frame_owner: of([0, 0, 70]),
            code_name: of([112, 128, 128]),
            code_file: of([104, 112, 112]),
            code_lines: of([120, 136, 136]),
            code_first_line: of([40, 72, 68]),
            code_instructions: of([0, 184, 192]),
            object_type: 8,
            type_name: 24,
            bytes_size: 16,
            bytes_data: 32,
            text_state: 32,
            text_length: 16,
            text_data: of([48, 48, 40]),
            ..Self::default()
        })
    }

    /// From `_Py_DebugOffsets`. It has a group of words for each structure, which starts with its size.
    fn listed(minor: u8, table: &[u8]) -> Option<Self> {
        let column = usize::from(minor.checked_sub(13).filter(|&column| column < 3)?);
        let of = |by_version: [usize; 3]| by_version[column];
        let (words, _) = table.strip_prefix(COOKIE)?.as_chunks();
        let word = |index: usize| u32::try_from(u64::from_le_bytes(*words.get(index)?)).ok();
        // An offset outside its structure shows that the table is not laid out as we think.
        let field = |group: usize, index: usize| {
            word(group + index).filter(|&offset| Some(offset) < word(group))
        };
        let (is_free_threaded, runtime) = (word(1)? != 0, 2);
        let interpreter = runtime + 3;
        let thread = interpreter + of([13, 16, 16]);
        let frame = thread + of([9, 9, 17]);
        let code = frame + of([6, 8, 8]);
        let object = code + of([10, 11, 11]);
        let class = object + 2;
        let bytes = class + of([18, 22, 26]);
        let text = bytes + 3;
        let has_copies = is_free_threaded && minor >= 14;
        Some(Self {
            is_free_threaded,
            runtime_interpreters: field(runtime, 2)?,
            interpreter_next: field(interpreter, 2)?,
            interpreter_threads: field(interpreter, 3)?,
            thread_next: field(thread, 2)?,
            thread_frame: field(thread, 4)?,
            thread_id: field(thread, of([5, 5, 8]))?,
            frame_previous: field(frame, 1)?,
            frame_code: field(frame, 2)?,
            frame_instruction: field(frame, 3)?,
            frame_owner: field(frame, 5)?,
            frame_copy: if has_copies { field(frame, 7)? } else { 0 },
            code_file: field(code, 1)?,
            code_name: field(code, 3)?,
            code_lines: field(code, 4)?,
            code_first_line: field(code, 5)?,
            code_instructions: field(code, 9)?,
            code_copies: if has_copies { field(code, 10)? } else { 0 },
            object_type: field(object, 1)?,
            type_name: field(class, 1)?,
            bytes_size: field(bytes, 1)?,
            bytes_data: field(bytes, 2)?,
            text_state: field(text, 1)?,
            text_length: field(text, 2)?,
            text_data: field(text, 3)?,
            ..Self::default()
        })
    }
}
