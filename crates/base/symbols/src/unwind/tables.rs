//! Looks up a binary's DWARF rule for undoing the frame at an address.

use std::ops::Range;
use std::sync::OnceLock;

use coreglass_model::event::Arch;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice,
    FrameDescriptionEntry, LittleEndian, RegisterRule, UnwindContext, UnwindSection, Vendor,
};

use super::FrameLayout;
use crate::elf::{Binary, Bytes, GoFrame};
use crate::jit::JitFunction;
use coreglass_isa::{Epilogue, Roles, StackFrame, StackSlot};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// How to compute a value, given the frame's registers and its canonical frame address (CFA).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Formula {
    Undefined,
    RegisterPlus(u16, i64),
    CfaPlus(i64),
    StoredAtCfaPlus(i64),
    StoredAtRegisterPlus(u16, i64),
    Expression(Box<[u8]>),
    StoredAtExpression(Box<[u8]>),
}

/// How to get the caller's registers. Those that are not listed keep their values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub function_start: u64,
    pub cfa: Formula,
    pub return_address: Formula,
    pub saved: Vec<(u16, Formula)>,
    pub origin: Origin,
}

/// Where a rule is from, and what that says of its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Dwarf,
    /// The caller did not call: a signal interrupted it.
    SignalFrame,
    /// It follows from the function's instructions, and holds only if it leads to a call.
    Code,
    /// A runtime has told of its frame.
    Layout,
    Go {
        has_frame: bool,
        /// The function may be on another stack than its caller.
        switches_stacks: bool,
    },
}

impl Rule {
    /// That of a function of Go's, which saves no registers.
    pub fn of_go(
        arch: Arch,
        GoFrame { function_start, size, is_root, switches_stacks }: GoFrame,
    ) -> Self {
        let (roles, size) = (Roles::of(arch), size as i64);
        let (pushed, return_address) = match arch {
            Arch::Aarch64 if size == 0 => (0, Formula::RegisterPlus(roles.return_address, 0)),
            Arch::Aarch64 => (0, Formula::StoredAtCfaPlus(-size)),
            _ => (roles.word as i64, Formula::StoredAtCfaPlus(-(roles.word as i64))),
        };
        Self {
            function_start,
            cfa: Formula::RegisterPlus(roles.stack_pointer, size + pushed),
            return_address: if is_root { Formula::Undefined } else { return_address },
            saved: Vec::new(),
            origin: Origin::Go {
                has_frame: size > 0,
                switches_stacks: switches_stacks && !is_root,
            },
        }
    }

    /// That of a function which has none written, as in musl or in assembly.
    pub fn of_code(binary: &Binary, address: u64) -> Option<Self> {
        const LONGEST_FUNCTION: u64 = 64 << 10;
        let function_start =
            binary.symbol(address).filter(|_| binary.arch() == Arch::X86_64)?.start;
        let code = (address - function_start < LONGEST_FUNCTION)
            .then(|| binary.code(function_start..address))?;
        let StackFrame { size, pushed } = coreglass_isa::stack_frame(code)?;
        let slot = |depth: u64| Formula::StoredAtCfaPlus(-8 - depth as i64);
        Some(Self {
            function_start,
            cfa: Formula::RegisterPlus(Roles::of(Arch::X86_64).stack_pointer, size as i64 + 8),
            return_address: slot(0),
            saved: pushed.into_iter().map(|(register, depth)| (register, slot(depth))).collect(),
            origin: Origin::Code,
        })
    }

    /// The same from how the function goes on at `address`, and whether that is doubtful.
    pub fn of_epilogue(binary: &Binary, address: u64) -> Option<(Self, bool)> {
        let Epilogue { return_address, popped, is_doubtful } =
            coreglass_isa::epilogue(bitness(binary.arch())?, address, |at| {
                binary.code(at..u64::MAX)
            })?;
        let Roles { stack_pointer, frame_pointer, word, .. } = Roles::of(binary.arch());
        let base = |slot: StackSlot| {
            if slot.is_from_frame_pointer { frame_pointer } else { stack_pointer }
        };
        let stored = |slot: StackSlot| Formula::StoredAtRegisterPlus(base(slot), slot.offset);
        let rule = Self {
            function_start: address,
            cfa: Formula::RegisterPlus(
                base(return_address),
                return_address.offset.wrapping_add(word as i64),
            ),
            return_address: stored(return_address),
            saved: popped.into_iter().map(|(register, slot)| (register, stored(slot))).collect(),
            origin: Origin::Code,
        };
        Some((rule, is_doubtful))
    }

    /// That of generated code at `address`, if its layout is known.
    pub fn of_layout(arch: Arch, layout: &FrameLayout, address: u64) -> Option<Self> {
        let Roles { stack_pointer, frame_pointer, word, .. } = Roles::of(arch);
        let word = word as i64;
        let (cfa, return_address, saved) = match *layout {
            FrameLayout::Sized { bytes, saves_frame_pointer } => (
                Formula::RegisterPlus(stack_pointer, bytes as i64),
                Formula::StoredAtCfaPlus(-word),
                saves_frame_pointer.then_some(Formula::StoredAtCfaPlus(-2 * word)),
            ),
            FrameLayout::Linked { stack_pointer_at } => (
                stack_pointer_at.map_or(Formula::RegisterPlus(frame_pointer, 2 * word), |offset| {
                    Formula::StoredAtRegisterPlus(frame_pointer, offset)
                }),
                Formula::StoredAtRegisterPlus(frame_pointer, word),
                Some(Formula::StoredAtRegisterPlus(frame_pointer, 0)),
            ),
            FrameLayout::Described(ref function) => {
                return UnwindTables::rule_of(arch, function, address);
            }
            FrameLayout::Lost(_) => return None,
        };
        let saved = Vec::from_iter(saved.map(|formula| (frame_pointer, formula)));
        Some(Self { function_start: address, cfa, return_address, saved, origin: Origin::Layout })
    }

    /// Whether an x86 function's table says that it has pushed nothing.
    pub fn is_as_at_entry(&self, arch: Arch) -> bool {
        let Roles { stack_pointer, word, .. } = Roles::of(arch);
        self.origin == Origin::Dwarf
            && bitness(arch).is_some()
            && self.cfa == Formula::RegisterPlus(stack_pointer, word as i64)
            && self.return_address == Formula::StoredAtCfaPlus(-(word as i64))
    }

    /// Where the caller's frame pointer is kept, relative to the CFA.
    pub fn frame_record_offset(&self, arch: Arch) -> Option<i64> {
        let Roles { frame_pointer, word, .. } = Roles::of(arch);
        let offset = self.saved.iter().find_map(|(register, formula)| match formula {
            Formula::StoredAtCfaPlus(offset) if *register == frame_pointer => Some(*offset),
            _ => None,
        })?;
        (self.return_address == Formula::StoredAtCfaPlus(offset.wrapping_add(word as i64)))
            .then_some(offset)
    }

    /// Whether the frame pointer points at this frame's own record.
    pub fn keeps_frame_pointer(&self, arch: Arch) -> bool {
        let Roles { frame_pointer, word, .. } = Roles::of(arch);
        if let Origin::Go { has_frame, .. } = self.origin {
            return has_frame && arch != Arch::X86;
        }
        // AArch64 code keeps one without using it for the CFA.
        self.frame_record_offset(arch).is_some()
            && (arch == Arch::Aarch64
                || self.cfa == Formula::RegisterPlus(frame_pointer, 2 * word as i64))
    }
}

/// That of x86 code.
pub fn bitness(arch: Arch) -> Option<u32> {
    matches!(arch, Arch::X86 | Arch::X86_64).then(|| 8 * Roles::of(arch).word as u32)
}

/// A binary's `.eh_frame` and `.debug_frame`.
pub struct UnwindTables {
    arch: Arch,
    bases: BaseAddresses,
    eh_frame: Option<Table>,
    /// The linker's sorted index of `.eh_frame`, which saves building one.
    eh_frame_index: Option<Bytes>,
    debug_frame: Option<Table>,
}

struct Table {
    bytes: Bytes,
    /// Each entry's first address and offset, in order of address.
    index: OnceLock<Vec<(u64, usize)>>,
}

impl UnwindTables {
    pub fn new(binary: &Binary) -> Self {
        let (eh_frame_address, eh_frame) = binary.section(".eh_frame", false).unzip();
        let (index_address, eh_frame_index) = binary.section(".eh_frame_hdr", false).unzip();
        let debug_frame = binary.section(".debug_frame", true).map(|(_, bytes)| bytes);
        let table = |bytes| Table { bytes, index: OnceLock::new() };
        Self {
            arch: binary.arch(),
            bases: BaseAddresses::default()
                .set_eh_frame(eh_frame_address.unwrap_or(0))
                .set_eh_frame_hdr(index_address.unwrap_or(0)),
            eh_frame: eh_frame.map(table),
            eh_frame_index,
            debug_frame: debug_frame.map(table),
        }
    }

    /// From a generated function's own table. Compilers disagree on where that is taken to lie, so its
    /// first entry is taken to start where the function does.
    fn rule_of(arch: Arch, function: &JitFunction, address: u64) -> Option<Rule> {
        let (eh_frame, eh_frame_index, debug_frame) = (None, None, None);
        let bases = BaseAddresses::default().set_eh_frame(1 << 32);
        let tables = Self { arch, bases, eh_frame, eh_frame_index, debug_frame };
        let mut section = EhFrame::new(&function.unwind_table, LittleEndian);
        section.set_address_size(tables.address_size());
        section.set_vendor(tables.vendor());
        let mut entries = section.entries(&tables.bases);
        let entry = std::iter::from_fn(|| entries.next().ok()?).find_map(|entry| match entry {
            CieOrFde::Fde(partial) => partial.parse(EhFrame::cie_from_offset).ok(),
            CieOrFde::Cie(_) => None,
        })?;
        let address =
            entry.initial_address().wrapping_add(address.checked_sub(function.symbol.start)?);
        Some(Rule { origin: Origin::Layout, ..tables.read_rule(&section, &entry, address)? })
    }

    pub fn function_bounds(&self, address: u64) -> Option<Range<u64>> {
        let entry = self.in_eh_frame(address).map(|(_, entry)| entry);
        let entry = entry.or_else(|| Some(self.in_debug_frame(address)?.1))?;
        Some(entry.initial_address()..entry.end_address())
    }

    pub fn rule(&self, address: u64) -> Option<Rule> {
        match self.in_eh_frame(address) {
            Some((section, entry)) => self.read_rule(&section, &entry, address),
            None => {
                let (section, entry) = self.in_debug_frame(address)?;
                self.read_rule(&section, &entry, address)
            }
        }
    }

    fn vendor(&self) -> Vendor {
        if self.arch == Arch::Aarch64 { Vendor::AArch64 } else { Vendor::Default }
    }

    fn address_size(&self) -> u8 {
        if self.arch == Arch::X86 { 4 } else { 8 }
    }

    fn in_eh_frame(
        &self,
        address: u64,
    ) -> Option<(EhFrame<Slice<'_>>, FrameDescriptionEntry<Slice<'_>>)> {
        let table = self.eh_frame.as_ref()?;
        let mut section = EhFrame::new(&table.bytes, LittleEndian);
        section.set_address_size(self.address_size());
        section.set_vendor(self.vendor());
        let header = self.eh_frame_index.as_ref().and_then(|bytes| {
            EhFrameHdr::new(bytes, LittleEndian).parse(&self.bases, self.address_size()).ok()
        });
        let entry = match header.as_ref().and_then(|header| Some((header, header.table()?))) {
            Some((header, index)) => {
                let pointer = index.lookup(address, &self.bases).ok()?.direct().ok()?;
                let offset = pointer.checked_sub(header.eh_frame_ptr().direct().ok()?)?;
                entry_at(&section, &self.bases, offset as usize, address)
            }
            None => table.find(&section, &self.bases, address),
        };
        Some((section, entry?))
    }

    fn in_debug_frame(
        &self,
        address: u64,
    ) -> Option<(DebugFrame<Slice<'_>>, FrameDescriptionEntry<Slice<'_>>)> {
        let table = self.debug_frame.as_ref()?;
        let mut section = DebugFrame::new(&table.bytes, LittleEndian);
        section.set_address_size(self.address_size());
        section.set_vendor(self.vendor());
        Some((section, table.find(&section, &self.bases, address)?))
    }

    fn read_rule<'a>(
        &self,
        section: &impl UnwindSection<Slice<'a>>,
        entry: &FrameDescriptionEntry<Slice<'a>>,
        address: u64,
    ) -> Option<Rule> {
        let mut context = UnwindContext::new();
        let row =
            entry.unwind_info_for_address(section, &self.bases, &mut context, address).ok()?;
        let bytes = |expression: &gimli::UnwindExpression<usize>| {
            Some(expression.get(section).ok()?.0.slice().into())
        };
        let return_register = entry.cie().return_address_register().0;
        let mut rule = Rule {
            function_start: entry.initial_address(),
            cfa: match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Formula::RegisterPlus(register.0, *offset)
                }
                CfaRule::Expression(expression) => Formula::Expression(bytes(expression)?),
            },
            // An AArch64 leaf function leaves it in the link register and says nothing.
            return_address: match self.arch {
                Arch::Aarch64 => Formula::RegisterPlus(return_register, 0),
                _ => Formula::Undefined,
            },
            saved: Vec::new(),
            origin: if entry.is_signal_trampoline() { Origin::SignalFrame } else { Origin::Dwarf },
        };
        for (register, how) in row.registers() {
            let formula = match how {
                RegisterRule::SameValue => continue,
                RegisterRule::Offset(offset) => Formula::StoredAtCfaPlus(*offset),
                RegisterRule::ValOffset(offset) => Formula::CfaPlus(*offset),
                RegisterRule::Register(other) => Formula::RegisterPlus(other.0, 0),
                RegisterRule::Expression(place) => Formula::StoredAtExpression(bytes(place)?),
                RegisterRule::ValExpression(value) => Formula::Expression(bytes(value)?),
                _ => Formula::Undefined,
            };
            if register.0 == return_register {
                rule.return_address = formula;
            } else if register.0 < 32 {
                rule.saved.push((register.0, formula));
            }
        }
        Some(rule)
    }
}

impl Table {
    fn find<'a, S: UnwindSection<Slice<'a>>>(
        &self,
        section: &S,
        bases: &BaseAddresses,
        address: u64,
    ) -> Option<FrameDescriptionEntry<Slice<'a>>> {
        let index = self.index.get_or_init(|| {
            let mut index = Vec::new();
            let mut entries = section.entries(bases);
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(S::cie_from_offset)
                {
                    index.push((entry.initial_address(), entry.offset()));
                }
            }
            index.sort_unstable();
            index
        });
        let &(_, offset) = index[..index.partition_point(|&(start, _)| start <= address)].last()?;
        entry_at(section, bases, offset, address)
    }
}

/// The entry at `offset`, if it covers `address`.
fn entry_at<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<FrameDescriptionEntry<Slice<'a>>> {
    let entry = section.fde_from_offset(bases, offset.into(), S::cie_from_offset).ok()?;
    entry.contains(address).then_some(entry)
}
