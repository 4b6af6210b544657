//! Recovers a call stack from a thread's registers and a copy of its stack. It does no I/O.
//!
//! Each frame is unwound by its rule, from DWARF or Go's own table. Where it has none, its instructions
//! may give one, or else its frame pointer is used. Where the copy or its stack ends, the kernel's own walk of the frame pointers takes over for as long as it can be
//! trusted. A stack that still stops short says why; a frame is never guessed.

mod signal_frame;
mod step;
mod tables;

use std::ops::RangeInclusive;
use std::sync::Arc;

pub use coreglass_isa::Registers;
use coreglass_model::event::{Arch, Cut};
use coreglass_model::stacks::ReturnAddress;
use foldhash::HashMap;
pub use signal_frame::is_sigreturn;
use step::{Caller, StackCopy};
pub(crate) use tables::UnwindTables;
use tables::{Formula, Origin, Rule};

use crate::elf::Binary;
use crate::jit::JitFunction;

/// Deeper stacks are cut, at the root.
pub const MAX_FRAMES: usize = 1024;
/// The cache is emptied when it holds this many rules, which bounds the recorder's memory.
const MAX_CACHED_RULES: usize = 1 << 16;

/// What lies at a run-time address.
#[derive(Clone, Copy)]
pub enum CodeAt<'a> {
    /// No executable mapping.
    Nothing,
    /// Generated code, or a file that cannot be read.
    Opaque,
    /// A readable file.
    File {
        /// The same number whenever it is the same binary.
        key: u32,
        /// The file.
        binary: &'a Binary,
        /// The address in the file's own terms.
        address: u64,
    },
}

/// A thread's user-mode state at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Its registers.
    pub registers: Registers,
    /// Its stack, from the stack pointer up.
    pub stack: Vec<u8>,
    /// The copy stopped before the size asked for, at a page that could not be read.
    pub stopped_early: bool,
}

impl Snapshot {
    /// The word of the stack at `address`, if the copy has it.
    pub fn word_at(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.registers.stack_pointer()?)?).ok()?;
        let rest = self.stack.get(offset..)?;
        match self.registers.arch {
            Arch::X86 => rest.first_chunk().map(|&word| u32::from_le_bytes(word).into()),
            _ => rest.first_chunk().copied().map(u64::from_le_bytes),
        }
    }
}

/// A frame that unwinding has reached in code that no file describes.
pub struct Visit<'a> {
    /// Its address, as in the frames.
    pub address: u64,
    /// It was running, and so may not have made its frame yet.
    pub is_innermost: bool,
    /// What is known of its registers.
    pub registers: &'a Registers,
    /// What is being unwound.
    pub snapshot: &'a Snapshot,
}

/// Where the caller of generated code is.
#[derive(Clone, Debug)]
pub enum FrameLayout {
    /// The frame ends with the return address.
    Sized {
        /// From the stack pointer to the caller's.
        bytes: u64,
        /// The caller's frame pointer comes just before that address.
        saves_frame_pointer: bool,
    },
    /// The frame pointer leads to the caller's own and to the return address.
    Linked {
        /// Where the caller's stack pointer is kept, from there, if the frame does not end with those two.
        stack_pointer_at: Option<i64>,
    },
    /// This function's unwind table says.
    Described(Arc<JitFunction>),
    /// It cannot be found, for this reason, and the frame pointer would mislead.
    Lost(Cut),
}

/// What is known of a [`Visit`].
#[derive(Default)]
pub struct GeneratedFrame {
    /// With none, the frame pointer is tried.
    pub layout: Option<FrameLayout>,
    /// The address that stands for the function which it is interpreting.
    pub interpreted: Option<u64>,
}

/// The outcome of unwinding, apart from the frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unwound {
    /// Why the frames stop short.
    pub cut: Cut,
    /// How many bytes of the copy were needed, or one more than it had if that was too few.
    pub needed_bytes: u64,
    /// Where each frame starts, as far as the copy has shown that.
    pub stack_pointers: Vec<u64>,
    /// The part of a frame that the copy lacks, if it is cut at [`Cut::UntouchedPage`].
    pub untouched: Option<RangeInclusive<u64>>,
}

/// A module, and an address of its own.
type Place = (u32, u64);

/// Unwinds stacks, remembering the rule for each address that it meets.
#[derive(Default)]
pub struct Unwinder {
    rules: HashMap<Place, Option<Arc<Rule>>>,
    /// By the next instruction of a function that has no rule: see [`Rule::of_epilogue`].
    epilogues: HashMap<Place, Option<(Arc<Rule>, bool)>>,
    roots: HashMap<Place, bool>,
    trampolines: HashMap<Place, bool>,
}

impl Unwinder {
    /// Appends the thread's frames, innermost first. A caller's address lies inside its call.
    ///
    /// `kernel_walk` is the kernel's frame-pointer chain for the same moment, or empty.
    pub fn unwind<'a>(
        &mut self,
        snapshot: &Snapshot,
        kernel_walk: &[u64],
        code_at: impl Fn(u64) -> CodeAt<'a>,
        frames: &mut Vec<u64>,
    ) -> Unwound {
        self.unwind_generated(
            snapshot,
            kernel_walk,
            code_at,
            &mut |_| GeneratedFrame::default(),
            frames,
        )
    }

    /// The same, with someone to ask about generated code.
    pub fn unwind_generated<'a>(
        &mut self,
        snapshot: &Snapshot,
        kernel_walk: &[u64],
        code_at: impl Fn(u64) -> CodeAt<'a>,
        ask: &mut dyn FnMut(&Visit) -> GeneratedFrame,
        frames: &mut Vec<u64>,
    ) -> Unwound {
        let mut stack_pointers = Vec::new();
        let mut registers = snapshot.registers.clone();
        let stack = StackCopy::new(snapshot);
        let first = frames.len();
        let mut address = registers.instruction;
        let cut = loop {
            let code = code_at(address);
            if matches!(code, CodeAt::Nothing) {
                break Cut::UnknownCode;
            }
            let innermost = frames.len() == first;
            let GeneratedFrame { layout, interpreted } = match code {
                CodeAt::Opaque => ask(&Visit {
                    address,
                    is_innermost: innermost,
                    registers: &registers,
                    snapshot,
                }),
                _ => GeneratedFrame::default(),
            };
            // An interpreter is a frame of its own only where it runs.
            frames.extend((innermost || interpreted.is_none()).then_some(address));
            frames.extend(interpreted);
            // Where a step has lost the stack pointer, the frame counts as part of the one inside it.
            let stack_pointer = registers.stack_pointer().or(stack_pointers.last().copied());
            stack_pointers.resize(frames.len() - first, stack_pointer.unwrap_or(0));
            if frames.len() - first >= MAX_FRAMES {
                break Cut::TooDeep;
            }
            // A fiber's trampoline may lie inside a function whose rule is not its own.
            if !innermost
                && address == registers.instruction
                && !is_sigreturn(code)
                && step::halts(code)
            {
                break Cut::Whole;
            }
            let rule = match &layout {
                &Some(FrameLayout::Lost(cut)) => break cut,
                Some(layout) => Rule::of_layout(registers.arch, layout, address).map(Arc::new),
                None => self.rule(code),
            };
            let origin = rule.as_ref().map(|rule| rule.origin);
            let without_rule = |registers: &mut Registers| {
                let stub =
                    innermost.then(|| step::without_frame(code, registers, &stack, &code_at));
                stub.flatten()
                    .map_or_else(|| step::by_frame_pointer(registers, &stack, innermost), Ok)
            };
            let next = code_at(registers.instruction);
            let caller = match (&rule, origin) {
                (_, Some(Origin::Go { switches_stacks: true, .. })) => Err(Cut::OtherStack),
                (_, None | Some(Origin::Code))
                    if is_entry_point(code) || innermost && is_new_thread(code, &registers) =>
                {
                    Ok(Caller::None)
                }
                (None, _) | (_, Some(Origin::Code)) => {
                    if !innermost && step::halts(next) {
                        break Cut::Whole;
                    }
                    self.likely_rules(next, rule.clone())
                        .find_map(|rule| {
                            step::by_likely_rule(&rule, &mut registers, &stack, &code_at)
                        })
                        .unwrap_or_else(|| without_rule(&mut registers))
                }
                // Assembly often has an entry in the table that omits its pushes.
                (Some(rule), _) if rule.is_as_at_entry(registers.arch) => {
                    let mut by =
                        |rule: &Rule| step::by_likely_rule(rule, &mut registers, &stack, &code_at);
                    by(rule)
                        .or_else(|| self.likely_rules(next, None).find_map(|rule| by(&rule)))
                        .unwrap_or_else(|| step::by_rule(rule, &mut registers, &stack))
                }
                (Some(rule), _) => {
                    step::recover_frame_pointer(rule, code, &mut registers, &stack, &code_at);
                    step::by_rule(rule, &mut registers, &stack)
                }
            };
            match caller {
                Ok(Caller::None) => break Cut::Whole,
                Ok(Caller::Called) => address = self.call_site(registers.instruction, &code_at),
                Ok(Caller::Interrupted) => address = registers.instruction,
                Err(cut @ (Cut::CopyTooSmall | Cut::UntouchedPage | Cut::OtherStack)) => {
                    let rest = match origin {
                        Some(Origin::Go { .. }) => step::walk_after(&frames[first..], kernel_walk),
                        Some(Origin::Layout) => &[],
                        _ => stack.rest_of_walk(&registers, kernel_walk),
                    };
                    let rest = rest.iter().copied().map(ReturnAddress);
                    self.follow_frame_pointers(rest, address, registers.arch, &code_at, frames);
                    let whole = self.reaches_root(&frames[first..], &code_at);
                    let enough = whole || cut != Cut::CopyTooSmall;
                    let needed_bytes =
                        if enough { stack.used() } else { snapshot.stack.len() as u64 + 1 };
                    let cut = if whole { Cut::Whole } else { cut };
                    let untouched = stack.untouched().filter(|_| cut == Cut::UntouchedPage);
                    return Unwound { cut, needed_bytes, stack_pointers, untouched };
                }
                // The function may be one that never returns, as those that run `main` and a thread are. If
                // nothing lies between it and a root, that is its caller.
                Err(cut) => {
                    let nearest = step::nearest_return_address(&registers, &stack, &code_at);
                    let is_last =
                        |&next: &u64| step::halts(code_at(next)) || is_entry_point(code_at(next));
                    let Some(root) = nearest.filter(is_last) else { break cut };
                    frames.push(ReturnAddress(root).call());
                    break Cut::Whole;
                }
            }
        };
        // What calls `main` or starts a fiber often has no rules, and has nothing to add either.
        let is_whole = cut == Cut::Whole
            || cut != Cut::TooDeep && self.reaches_root(&frames[first..], &code_at);
        Unwound {
            cut: if is_whole { Cut::Whole } else { cut },
            needed_bytes: stack.used(),
            stack_pointers,
            untouched: None,
        }
    }

    /// Whether a chain of frame pointers, innermost first, got as far as such a chain can.
    pub fn reaches_root<'a>(
        &mut self,
        frames: &[u64],
        code_at: impl Fn(u64) -> CodeAt<'a>,
    ) -> bool {
        frames.iter().rev().take(3).any(|&frame| match code_at(frame) {
            CodeAt::File { key, binary, address } => {
                *self.roots.entry((key, address)).or_insert_with(|| is_root(binary, address))
            }
            _ => false,
        })
    }

    /// Whether the frame pointer is known not to be the running function's own.
    pub fn lacks_frame(&mut self, code: CodeAt) -> bool {
        let (CodeAt::File { binary, .. }, Some(rule)) = (code, self.rule(code)) else {
            return false;
        };
        !rule.keeps_frame_pointer(binary.arch())
    }

    /// Takes return addresses for as long as the function being left keeps a frame pointer.
    fn follow_frame_pointers<'a>(
        &mut self,
        return_addresses: impl Iterator<Item = ReturnAddress>,
        mut address: u64,
        arch: Arch,
        code_at: &impl Fn(u64) -> CodeAt<'a>,
        frames: &mut Vec<u64>,
    ) {
        for return_address in return_addresses {
            let trusted = self.rule(code_at(address)).is_none_or(|rule| match rule.origin {
                Origin::Go { .. } if rule.return_address == Formula::Undefined => false,
                // Before Go 1.21 such a function has no frame, and the chain goes on from its caller's.
                Origin::Go { switches_stacks: true, .. } => true,
                _ => rule.keeps_frame_pointer(arch),
            });
            address = return_address.call();
            if !trusted || matches!(code_at(address), CodeAt::Nothing) {
                break;
            }
            frames.push(address);
        }
    }

    /// An address inside the call that leads back to `return_address`. A signal's handler and a fiber's first
    /// function return to the start of code that has called nothing.
    fn call_site<'a>(&mut self, return_address: u64, code_at: &impl Fn(u64) -> CodeAt<'a>) -> u64 {
        let code @ CodeAt::File { key, address, .. } = code_at(return_address) else {
            return ReturnAddress(return_address).call();
        };
        let find = || is_sigreturn(code) || step::halts(code) && step::call_before(code).is_none();
        match *self.trampolines.entry((key, address)).or_insert_with(find) {
            true => return_address,
            false => ReturnAddress(return_address).call(),
        }
    }

    /// What to try for a function that has no rule written, the likeliest first. `next` is where it goes on.
    fn likely_rules(
        &mut self,
        next: CodeAt,
        of_prologue: Option<Arc<Rule>>,
    ) -> impl Iterator<Item = Arc<Rule>> + use<> {
        let of_epilogue = match next {
            CodeAt::File { key, binary, address } => {
                let find = || {
                    Rule::of_epilogue(binary, address)
                        .map(|(rule, is_doubtful)| (rule.into(), is_doubtful))
                };
                self.epilogues.entry((key, address)).or_insert_with(find).clone()
            }
            _ => None,
        };
        let rules = match of_epilogue {
            Some((rule, false)) => [Some(rule), of_prologue],
            doubtful => [of_prologue, doubtful.map(|(rule, _)| rule)],
        };
        rules.into_iter().flatten()
    }

    fn rule(&mut self, code: CodeAt) -> Option<Arc<Rule>> {
        let CodeAt::File { key, binary, address } = code else { return None };
        if self.rules.len() >= MAX_CACHED_RULES {
            *self = Self::default();
        }
        let rule = self.rules.entry((key, address)).or_insert_with(|| {
            let rule = signal_frame::rule(code)
                .or_else(|| Some(Rule::of_go(binary.arch(), binary.go_frame(address)?)))
                .or_else(|| binary.unwind_tables().rule(address))
                .or_else(|| Rule::of_code(binary, address));
            rule.map(Arc::new)
        });
        rule.clone()
    }
}

/// The dynamic loader's first few instructions have no unwind rule to say that they are first.
fn is_entry_point(code: CodeAt) -> bool {
    let CodeAt::File { binary, address, .. } = code else { return false };
    let is_start_up =
        |symbol: crate::Symbol| symbol.start <= binary.entry() || symbol.name.starts_with('_');
    address.wrapping_sub(binary.entry()) < 64 && binary.symbol(address).is_none_or(is_start_up)
}

/// Whether `clone` or `clone3` has just returned in the child, on a stack of its own. glibc has no unwind rule
/// for those instructions, as the parent runs them too.
fn is_new_thread(code: CodeAt, registers: &Registers) -> bool {
    // mov $number, %eax; syscall
    const CLONES: [&[u8]; 2] = [b"\xb8\x38\0\0\0\x0f\x05", b"\xb8\xb3\x01\0\0\x0f\x05"];
    // The test of the result, and its two jumps.
    const SHARED_BYTES: u64 = 7;
    let CodeAt::File { binary, address, .. } = code else { return false };
    // RAX, and RSI, which a call that only forks leaves at zero.
    let [result, stack] = [0, 4].map(|number| registers.get(number));
    let before =
        || binary.code(address.saturating_sub(CLONES[0].len() as u64 + SHARED_BYTES)..address);
    registers.arch == Arch::X86_64
        && result == Some(0)
        && stack != Some(0)
        && before().windows(CLONES[0].len()).any(|bytes| CLONES.contains(&bytes))
}

/// The C library's start-up code keeps no frame pointers, so a chain can get no further than this.
/// Nor can one that has come to the start of a fiber.
fn is_root(binary: &Binary, address: u64) -> bool {
    const ROOTS: [&str; 12] = [
        "main",
        "__libc_start_call_main",
        "_start",
        "start_thread",
        "thread_start",
        "runtime.goexit",
        "runtime.mcall",
        "runtime.morestack",
        "runtime.mstart",
        "__clone",
        "__start_context",
        "make_fcontext",
    ];
    binary
        .symbol(address)
        .is_some_and(|symbol| ROOTS.contains(&symbol.name.trim_end_matches(".abi0")))
}
