//! The JVM of OpenJDK and its relatives.
//!
//! Its code cache says what each piece of generated code is and how large its frame is, and each frame
//! of its interpreter points to its method. That is more than the perf map that it can be asked for,
//! which names neither interpreted methods nor code that has been freed. It also needs no option, and
//! no attaching, which takes a signal that kills a JVM that does not expect it.

mod code_cache;
mod names;
mod structures;

use code_cache::{CodeCache, Kind};
use coreglass_linux::memory as target;
use coreglass_model::caveat::RuntimeFault;
use coreglass_model::event::{Arch, Cut};
use coreglass_symbols::Symbol;
use coreglass_symbols::unwind::{FrameLayout, Visit};
pub use structures::Build;
use structures::Structures;

use crate::memory::{Memory, Read};
use crate::{Generated, Reader};

/// Slots of an interpreter's frame, from its frame pointer.
const CALLERS_STACK_POINTER: i64 = -8;
const METHOD: i64 = -24;
/// How far from the stack pointer the frame record of an innermost function is looked for.
const NEAR: u64 = 4 << 10;
/// How far x87 code moves the stack pointer for its operands, in Java 8's inlined mathematics.
const MOST_SCRATCH: u64 = 32;

pub struct Machine {
    build: Build,
    bias: u64,
    /// It is read when generated code first runs, as the JVM has set it up by then.
    cache: Option<Read<CodeCache>>,
}

impl Machine {
    pub fn new(build: Build, bias: u64) -> Self {
        Self { build, bias, cache: None }
    }
}

impl Reader for Machine {
    fn generated(&mut self, tid: u32, frame: &Visit) -> Result<Generated, RuntimeFault> {
        self.cache.take_if(|cache| matches!(cache, Err(RuntimeFault::Unreadable)));
        let cache = self.cache.get_or_insert_with(|| {
            let memory = &mut Memory::of(tid);
            CodeCache::read(Structures::read(&self.build, memory, self.bias)?, memory)
        });
        let cache = cache.as_mut().map_err(|fault| *fault)?;
        if !cache.holds(frame.address) {
            return Ok(Generated::default());
        }
        let blob = cache.blob(tid, frame.address)?;
        let mut interpreted = None;
        let layout = match blob.kind {
            Kind::Interpreter => {
                let record = frame.registers.frame_pointer();
                let record = record
                    .filter(|&record| !frame.is_innermost || is_set_up(cache, tid, frame, record));
                let method =
                    record.map(|record| frame.snapshot.word_at(record.wrapping_add_signed(METHOD)));
                interpreted = method.flatten().and_then(|method| cache.method(tid, method));
                // If the frame lies past the copy, the step fails for that reason.
                (interpreted.is_some() || method == Some(None)).then_some(FrameLayout::Linked {
                    stack_pointer_at: Some(CALLERS_STACK_POINTER),
                })
            }
            Kind::Framed { bytes } if frame.is_innermost => {
                running_frame(cache, tid, frame, &blob.function.symbol, bytes)
            }
            Kind::Framed { bytes } => Some(FrameLayout::Sized { bytes, saves_frame_pointer: true }),
            Kind::Stub if frame.is_innermost => running_stub(cache, frame),
            Kind::Stub => Some(FrameLayout::Linked { stack_pointer_at: None }),
            // The callers that are still on the heap would be skipped.
            Kind::Thaw => Some(FrameLayout::Lost(Cut::CallersOnHeap)),
        };
        let layout = Some(layout.unwrap_or(FrameLayout::Lost(Cut::NoUnwindInfo)));
        Ok(Generated { code: Some(blob.function), interpreted, layout })
    }
}

/// Whether the word of the stack at `address` could be the return address of Java code.
fn returns_at(cache: &CodeCache, frame: &Visit, address: u64) -> bool {
    frame.snapshot.word_at(address).is_some_and(|word| cache.holds(word))
}

/// While the interpreter enters or leaves a method, the frame pointer is an outer frame's. That frame is
/// the caller's, unless compiled code lies between, whose return address is then on the stack or in
/// the register that it is moved through.
fn is_set_up(cache: &mut CodeCache, tid: u32, frame: &Visit, record: u64) -> bool {
    let Some(top) = frame.registers.stack_pointer().filter(|&top| record.wrapping_sub(top) < NEAR)
    else {
        return false;
    };
    let moved_through =
        frame.registers.get(if frame.registers.arch == Arch::X86_64 { 0 } else { 30 });
    let words = (top..record).step_by(8).filter_map(|address| frame.snapshot.word_at(address));
    !words.chain(moved_through).any(|word| {
        cache.holds(word)
            && cache.blob(tid, word).is_ok_and(|blob| matches!(blob.kind, Kind::Framed { .. }))
    })
}

/// The frame of compiled code that may be in its prologue or its epilogue.
fn running_frame(
    cache: &mut CodeCache,
    tid: u32,
    frame: &Visit,
    code: &Symbol,
    bytes: u64,
) -> Option<FrameLayout> {
    let top = frame.registers.stack_pointer()?;
    let (bytes, saves_frame_pointer) = match target::read(tid, frame.address, 4)[..] {
        // There the return address is in a register at first, and the checks below cannot tell.
        _ if frame.registers.arch != Arch::X86_64 => (bytes, true),
        // A whole frame is aligned, so there is just the return address.
        _ if top % 16 == 8 && returns_at(cache, frame, top) => (8, false),
        // pop %rbp, sub $N, %rsp, or mov %rsp, %rbp: the frame pointer has been pushed.
        [0x5d, ..]
        | [0x48, 0x81 | 0x83, 0xec, _]
        | [0x48, 0x8b, 0xec, _]
        | [0x48, 0x89, 0xe5, _]
            if returns_at(cache, frame, top + 8) =>
        {
            (16, true)
        }
        // mov %rbp, N(%rsp): the frame is made, and the frame pointer has yet to be saved.
        [0x48, 0x89, 0x6c | 0xac, 0x24] => (bytes, false),
        _ => (bytes, true),
    };
    let slot = top.wrapping_add(bytes - 8);
    let is_plausible = frame.snapshot.word_at(slot).is_none_or(|word| {
        slot % 16 == 8
            && cache.holds(word)
            && !cache.blob(tid, word).is_ok_and(|blob| blob.is_native)
    });
    let is_callers = |scratch: &u64| {
        let word = frame.snapshot.word_at(slot.wrapping_add(*scratch));
        word.is_some_and(|word| cache.holds(word) && follows_call_of(tid, word, code))
    };
    let scratch = if is_plausible { 0 } else { (8..=MOST_SCRATCH).step_by(8).find(is_callers)? };
    Some(FrameLayout::Sized { bytes: bytes + scratch, saves_frame_pointer })
}

/// Whether an x86 call of `code` comes just before `address`.
fn follows_call_of(tid: u32, address: u64, code: &Symbol) -> bool {
    let [0xe8, a, b, c, d] = target::read(tid, address - 5, 5)[..] else { return false };
    let callee = address.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into());
    callee.wrapping_sub(code.start) < code.size
}

/// Dispatch stubs and adapters have no frame, and intrinsics link theirs.
fn running_stub(cache: &CodeCache, frame: &Visit) -> Option<FrameLayout> {
    let (top, record) = (frame.registers.stack_pointer()?, frame.registers.frame_pointer()?);
    let is_linked = record.wrapping_sub(top) < NEAR && returns_at(cache, frame, record + 8);
    let is_x86 = frame.registers.arch == Arch::X86_64;
    if is_x86 && top % 16 == 8 && returns_at(cache, frame, top) {
        Some(FrameLayout::Sized { bytes: 8, saves_frame_pointer: false })
    } else if is_x86
        && returns_at(cache, frame, top.wrapping_add(8))
        && frame.snapshot.word_at(top) == Some(record)
    {
        Some(FrameLayout::Sized { bytes: 16, saves_frame_pointer: true })
    } else {
        is_linked.then_some(FrameLayout::Linked { stack_pointer_at: None })
    }
}
