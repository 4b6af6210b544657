//! The costliest functions, instruction by instruction, whether from samples or from a trace.

use std::collections::BTreeSet;

use coreglass_isa::Instruction;
use coreglass_model::event::Arch;
use coreglass_model::stacks::{FunctionId, Line};

use crate::Selection;
use crate::catalog::Address;

/// Which functions are looked into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach<'r> {
    /// The costliest of the selection.
    Hottest,
    /// All that the filter names, and those that they are inlined into.
    Named,
    /// These.
    Among(&'r BTreeSet<FunctionId>),
}

impl Reach<'_> {
    /// How many at most.
    pub fn routines(self) -> usize {
        if self == Self::Hottest { 20 } else { usize::MAX }
    }

    /// Whether the code at an address counts.
    pub fn covers(self, selection: &Selection, at: Address) -> bool {
        match self {
            Self::Hottest => true,
            Self::Named => selection.has_stack(&selection.frames.at(at)),
            Self::Among(functions) => functions.contains(&selection.catalog.function_id(at)),
        }
    }
}

/// An instruction of a function that the filter names, or a line if that is a script's.
pub struct OwnInstruction<'a> {
    /// That function.
    pub function: &'a str,
    /// Its address in its module.
    pub address: u64,
    /// Its assembly, unless it is a script's.
    pub text: Option<String>,
    /// Its line, which may be one of a function that is inlined there.
    pub line: Line<'a>,
    /// Its line in the named function.
    pub own_line: Line<'a>,
    /// Of the cost of all such instructions.
    pub share: f64,
    /// In a trace, how often it ran.
    pub runs: Option<u64>,
}

/// The instructions of the functions that the filter names, by function and address.
pub fn own_instructions<'a>(
    selection: &Selection<'a>,
    routines: &[Routine],
) -> Vec<OwnInstruction<'a>> {
    let mut all = Vec::new();
    for (routine, spot) in
        routines.iter().flat_map(|routine| routine.spots.iter().map(move |spot| (routine, spot)))
    {
        let frames = selection.frames.at(routine.address(spot));
        let own = frames.iter().rfind(|frame| selection.is_named_by_filter(frame));
        all.extend(own.filter(|_| spot.arch != Arch::Counted).map(|own| OwnInstruction {
            function: own.name,
            address: spot.instruction.address,
            text: Some(spot.assembly()),
            line: frames[0].line,
            own_line: own.line,
            share: spot.share,
            runs: spot.runs,
        }));
    }
    for (key, tally) in &selection.samples {
        let at = selection.frames.leaf(key);
        let frame = selection.frame_at(at);
        let is_own = selection.catalog.is_script(at) && selection.is_named_by_filter(&frame);
        all.extend(is_own.then(|| OwnInstruction {
            function: frame.name,
            address: at.offset,
            text: None,
            line: frame.line,
            own_line: frame.line,
            share: tally.weight / selection.total.weight,
            runs: None,
        }));
    }
    let whole = all.iter().map(|own| own.share).sum::<f64>().max(f64::MIN_POSITIVE);
    all.iter_mut().for_each(|own| own.share /= whole);
    all
}

/// One instruction and its cost.
pub(crate) struct Spot {
    pub instruction: Instruction,
    pub arch: Arch,
    pub code: Box<[u8]>,
    /// Of all sampled time, or of all traced instructions.
    pub share: f64,
    /// In a trace, how often it ran.
    pub runs: Option<u64>,
    /// Where its cost was seen: each address, whether that was exact, and the part of the weight there.
    pub blamed: Vec<(u64, bool, f32)>,
}

impl Spot {
    /// `code` starts at `start`, and holds the instruction.
    pub fn new(arch: Arch, code: &[u8], start: u64, instruction: Instruction) -> Self {
        let from = code.iter().skip(instruction.address.wrapping_sub(start) as usize);
        let code = from.take(instruction.length.into()).copied().collect();
        Self { instruction, arch, code, share: 0.0, runs: None, blamed: Vec::new() }
    }

    pub fn assembly(&self) -> String {
        coreglass_isa::disassemble(self.arch, &self.code, self.instruction.address)
            .unwrap_or_else(|| self.instruction.mnemonic.into())
    }
}

/// A function, or a stretch of code that has no known bounds.
pub struct Routine {
    pub(crate) module: u32,
    /// By address; at least one. A trace has only those that ran.
    pub(crate) spots: Vec<Spot>,
}

impl Routine {
    pub(crate) fn address(&self, spot: &Spot) -> Address {
        Address { module: self.module, offset: spot.instruction.address }
    }
}

pub(crate) fn share_of(spots: &[Spot]) -> f64 {
    spots.iter().map(|spot| spot.share).sum()
}
