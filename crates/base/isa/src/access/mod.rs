//! Works out which address a thread was waiting on, from its registers and the code around it.
//!
//! A timer interrupt is taken after the instruction that held the pipeline, so the access is that
//! of the instruction before the sampled one. If that has overwritten its own address register,
//! the register is computed again from the instructions that led up to it.

mod effect;
mod sweep;
mod values;

use coreglass_model::event::{AddressOrigin, Arch};
pub(crate) use effect::{Effect, Expression, Operand, Operation, Term};
pub use sweep::is_sweep;
pub use values::State;
use values::Values;

use crate::{Flow, Instruction, decode_all};

/// How much code is looked at before and after the sampled instruction.
const CODE_BEFORE: u64 = 192;
const CODE_AFTER: u64 = 384;
/// How many instructions of the block are kept on each side of the access.
const REACH: usize = 12;
/// AArch64 ignores the top byte of an address.
const UNTAGGED: u64 = (1 << 56) - 1;

/// The access that samples at one instruction stand for.
#[derive(Clone, Debug, Default)]
pub struct Suspect {
    /// The block around it; empty if there is no single access to blame.
    effects: Vec<Effect>,
    index: usize,
    /// How many of the block's instructions have run when the sample is taken.
    done: usize,
    instruction: u64,
    in_loop: bool,
    /// The block ends in a branch to its own start.
    is_whole_loop: bool,
    /// The code is unknown, or more than one access leads to the sampled instruction.
    obscure: bool,
}

/// What one sample was waiting on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    /// How far the address can be trusted.
    pub origin: AddressOrigin,
    /// The address, or for [`AddressOrigin::ObjectOnly`] one in the same object. Thread-local
    /// storage has that origin and no address.
    pub address: Option<u64>,
    /// The instruction that made the access.
    pub instruction: u64,
    /// How many bytes; 0 if unknown.
    pub size: u32,
    /// It loads.
    pub reads: bool,
    /// It stores.
    pub writes: bool,
    /// A bit for each of the aligned 64 bytes around the address that the block stores to.
    pub stored_nearby: u64,
}

struct Window<'a> {
    arch: Arch,
    bytes: &'a [u8],
    start: u64,
    instructions: Vec<Instruction>,
}

impl Window<'_> {
    fn effect(&self, index: usize) -> Effect {
        let address = self.instructions[index].address;
        let bytes = &self.bytes[address.wrapping_sub(self.start) as usize..];
        Effect::of(self.arch, bytes, address)
    }

    /// The branches to an instruction.
    fn sources(&self, index: usize) -> impl Iterator<Item = usize> {
        let address = self.instructions[index].address;
        (0..self.instructions.len())
            .filter(move |&source| target(&self.instructions[source]) == Some(address))
    }

    fn falls_into(&self, index: usize) -> bool {
        index > 0
            && self.instructions[index - 1].end() == self.instructions[index].address
            && matches!(self.instructions[index - 1].flow, Flow::Next | Flow::Branch(_))
    }

    fn continues_block(&self, index: usize) -> bool {
        self.falls_into(index) && self.sources(index).next().is_none()
    }

    /// The instructions that can have run just before this one. A loop's head is nearly always
    /// reached from its end.
    fn predecessors(&self, index: usize) -> Vec<usize> {
        let (backward, mut others): (Vec<_>, Vec<_>) =
            self.sources(index).partition(|&source| source >= index);
        others.extend(self.falls_into(index).then(|| index - 1));
        if backward.is_empty() { others } else { backward }
    }

    /// The access that ends with this instruction. x86 retires a comparison with its branch.
    fn access_ending_at(&self, index: usize) -> Option<usize> {
        let is_fused = matches!(self.instructions[index].flow, Flow::Branch(_))
            && self.falls_into(index)
            && matches!(self.instructions[index - 1].mnemonic, "cmp" | "test");
        let index = index - usize::from(is_fused);
        self.effect(index).accesses[0].map(|_| index)
    }

    fn is_in_loop(&self, index: usize) -> bool {
        let address = self.instructions[index].address;
        self.instructions[index..].iter().filter_map(target).any(|head| head <= address)
    }
}

fn target(instruction: &Instruction) -> Option<u64> {
    match instruction.flow {
        Flow::Branch(target) | Flow::Jump(Some(target)) => Some(target),
        _ => None,
    }
}

impl Suspect {
    /// For code that cannot be read.
    pub fn unknown() -> Self {
        Self { obscure: true, ..Self::default() }
    }

    /// For the instruction at `sampled`. `read` gives up to so many bytes of code at an address.
    pub fn at(arch: Arch, sampled: u64, read: &dyn Fn(u64, usize) -> Vec<u8>) -> Self {
        // The page before may not be there, or be another segment's.
        let window = |back: u64| {
            let start = sampled.checked_sub(back)?;
            let bytes = read(start, (back + CODE_AFTER) as usize);
            (bytes.len() as u64 > back).then(|| Self::within(arch, &bytes, start, sampled))
        };
        let lengths = [CODE_BEFORE, CODE_BEFORE.min(sampled % 4096), 16];
        lengths.into_iter().find_map(window).unwrap_or_else(Self::unknown)
    }

    fn within(arch: Arch, bytes: &[u8], start: u64, sampled: u64) -> Self {
        if !matches!(arch, Arch::X86_64 | Arch::Aarch64) {
            return Self::unknown();
        }
        let skipped = crate::earliest_start(arch, &bytes[..(sampled - start) as usize]);
        let (bytes, start) = (&bytes[skipped..], start + skipped as u64);
        let instructions = decode_all(arch, bytes, start).collect();
        let window = Window { arch, bytes, start, instructions };
        let Some(here) = window.instructions.iter().position(|found| found.address == sampled)
        else {
            return Self::unknown();
        };
        if window.instructions[here].repeats {
            return Self::around(&window, here, here);
        }
        let blamed = |last| Some((window.access_ending_at(last)?, last + 1));
        let mut accesses = window.predecessors(here).into_iter().filter_map(blamed);
        match (accesses.next(), accesses.next()) {
            (None, _) => Self::default(),
            (Some((index, done)), None) => Self::around(&window, index, done),
            _ => Self::unknown(),
        }
    }

    fn around(window: &Window, index: usize, done: usize) -> Self {
        let (mut first, mut end) = (index, done.max(index + 1));
        while index - first < REACH && window.continues_block(first) {
            first -= 1;
        }
        while end - index < REACH
            && end < window.instructions.len()
            && window.instructions[end - 1].flow == Flow::Next
        {
            end += 1;
        }
        Self {
            effects: (first..end).map(|index| window.effect(index)).collect(),
            index: index - first,
            done: done - first,
            instruction: window.instructions[index].address,
            in_loop: window.is_in_loop(index),
            is_whole_loop: window.sources(first).any(|source| source + 1 == end),
            obscure: false,
        }
    }

    /// The access of one sample, unless the instruction that held it up makes none.
    pub fn locate(&self, state: &State) -> Option<Found> {
        let nothing = Found {
            origin: AddressOrigin::Unrecoverable,
            address: None,
            instruction: self.instruction,
            size: 0,
            reads: false,
            writes: false,
            stored_nearby: 0,
        };
        let Some(effect) = self.effects.get(self.index) else {
            return self.obscure.then_some(nothing);
        };
        let values =
            Values { effects: &self.effects, done: self.done, state, trusts_later_memory: false };
        let operand = match effect.accesses {
            // A copy waits on both of its ends, which get every other line.
            [Some(first), Some(second)] => {
                let is_odd = values.address(self.index, &first).is_some_and(|at| at & 64 != 0);
                if is_odd { second } else { first }
            }
            [only, _] => only?,
        };
        let (origin, address) = self.address(&values, &operand);
        let address = address.map(|address| address & UNTAGGED);
        let exact = address.filter(|_| origin == AddressOrigin::Computed);
        Some(Found {
            origin,
            address,
            size: operand.size.into(),
            reads: operand.reads,
            writes: operand.writes,
            stored_nearby: exact.map_or(0, |address| self.stores_near(&values, address)),
            ..nothing
        })
    }

    fn address(&self, values: &Values, operand: &Operand) -> (AddressOrigin, Option<u64>) {
        if operand.thread_local {
            return (AddressOrigin::ObjectOnly, None);
        } else if let Some(address) = values.address(self.index, operand) {
            return (AddressOrigin::Computed, Some(address));
        }
        let is_mapped = |address: &u64| (values.state.is_mapped)(address & UNTAGGED);
        let next = values.address(self.done, operand).filter(|_| self.chases(operand));
        if let Some(next) = next.filter(is_mapped) {
            return (AddressOrigin::NextRound, Some(next));
        }
        // Pointers to whole objects seldom change, so those may be read after the fact.
        let later = Values { trusts_later_memory: true, ..*values };
        let whole = Operand { incomplete: false, ..*operand };
        let near = values.anchors(self.index, operand).into_iter().find(is_mapped).or_else(|| {
            let exact = later.address(self.index, &whole);
            exact.into_iter().chain(later.anchors(self.index, operand)).find(is_mapped)
        });
        match near {
            Some(near) => (AddressOrigin::ObjectOnly, Some(near)),
            None => (AddressOrigin::Unrecoverable, None),
        }
    }

    /// Whether the load follows a chain: in a loop, nothing else gives it its pointer or index.
    fn chases(&self, operand: &Operand) -> bool {
        let load = &self.effects[self.index];
        let is_own = |register: u8, others: &[Effect]| {
            load.changes(register)
                && others.iter().all(|other| !other.changes(register) || other == load)
        };
        let by_pointer = operand.base.is_some_and(|base| is_own(base, &self.effects[..self.index]));
        // Any small number passes for an index, so all of the loop must be in sight.
        let by_index = operand.index.is_some_and(|index| is_own(index.register, &self.effects));
        (by_pointer && operand.size == 8 && self.in_loop) || (by_index && self.is_whole_loop)
    }

    /// A plain `x += 1` stalls on its load, so that is where its samples are.
    fn stores_near(&self, values: &Values, address: u64) -> u64 {
        let mut stored = 0;
        for (index, effect) in self.effects.iter().enumerate() {
            for store in effect.accesses.iter().flatten().filter(|operand| operand.writes) {
                if let Some(at) = values.address(index, store).map(|at| at & UNTAGGED)
                    && at / 64 == address / 64
                {
                    stored |= (u64::MAX >> (64 - store.size.clamp(1, 64))) << (at % 64);
                }
            }
        }
        stored
    }
}
