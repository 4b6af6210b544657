//! The costliest functions, instruction by instruction, whether from samples or from a trace.

use coreglass_isa::Instruction;
use coreglass_model::event::Arch;

use crate::catalog::Address;

/// How many functions are looked into.
pub(crate) const ROUTINES: usize = 20;

/// One instruction and its cost.
pub(crate) struct Spot {
    pub instruction: Instruction,
    pub arch: Arch,
    pub code: Box<[u8]>,
    /// Of all sampled time, or of all traced instructions.
    pub share: f64,
    /// In a trace, how often it ran.
    pub runs: Option<u64>,
}

impl Spot {
    /// `code` starts at `start`, and holds the instruction.
    pub fn new(arch: Arch, code: &[u8], start: u64, instruction: Instruction) -> Self {
        let from = code.iter().skip(instruction.address.wrapping_sub(start) as usize);
        let code = from.take(instruction.length.into()).copied().collect();
        Self { instruction, arch, code, share: 0.0, runs: None }
    }
}

/// A function, or a stretch of code that has no known bounds.
pub(crate) struct Routine {
    pub module: u32,
    /// By address; at least one. A trace has only those that ran.
    pub spots: Vec<Spot>,
}

impl Routine {
    pub fn address(&self, spot: &Spot) -> Address {
        Address { module: self.module, offset: spot.instruction.address }
    }
}

pub(crate) fn share_of(spots: &[Spot]) -> f64 {
    spots.iter().map(|spot| spot.share).sum()
}
