//! What each of a guest's blocks says about where control goes next, and about the system.

use coreglass_isa::system::{self, Role, StackUse};
use coreglass_isa::{Flow, Instruction};
use coreglass_model::event::{Arch, GuestBlock, ModuleKind};
use coreglass_model::flow::{Block, Exit};
use coreglass_model::steps::{LONGEST_BLOCK, MAX_BLOCKS};
use foldhash::{HashMap, HashSet};

use super::constants::{Constants, MaskUse};
use super::context::{ANYWHERE, Frame};
use coreglass_analysis::call_stack::Position;
use coreglass_analysis::catalog::{Address, Catalog};

/// No instruction is at this address.
pub const NOWHERE: u64 = u64::MAX;
/// The block that stands for none.
pub const NONE: u32 = 0;

/// The bytes of `pause; lfence; jmp`, with some padding.
const LONGEST_TRAP: u64 = 12;

/// The little that every step needs.
#[derive(Clone, Copy)]
pub struct Brief {
    pub start: u64,
    /// If the next block starts at one of these, there is nothing more to do.
    pub runs_into: [u64; 2],
    pub instructions: u32,
    /// It starts a function whose every entry matters.
    pub is_marked: bool,
    /// It sleeps, or has to do with the mask.
    is_notable: bool,
    loops_to_start: bool,
}

#[derive(Clone)]
pub struct Facts {
    pub block: Block,
    pub start: u64,
    pub end: u64,
    /// Where it may go, as far as its instructions tell.
    pub targets: [u64; 2],
    /// Equal for all parts of one function; 0 if it is in none.
    pub function: u32,
    pub position: Position,
    /// Its call, return or jump may not be made.
    pub is_conditional: bool,
    /// That of its last instruction.
    pub ending: Role,
    /// The index of the last instruction that gives a stack pointer a new value.
    pub loads_stack: Option<u32>,
    pub masking: Box<[MaskUse]>,
    pub leaves: Constants,
    /// Each instruction's offset in the block, and whether it works on the stack.
    pub instructions: Box<[(u16, bool)]>,
    /// That of all its instructions together.
    pub stack_use: StackUse,
    /// Each access that shows where the pointer is, by its index, with the use of it and all that follow.
    pub stack_anchors: Box<[(u32, StackUse)]>,
    /// How far the pointer gets below where the block leaves it.
    pub stack_dip: u32,
    /// It may jump to the start of its own function, or of a part that was split from that.
    pub loops_to_start: bool,
    pub is_in_file: bool,
    /// It is the call of a retpoline, whose callee returns to an address of its own choice.
    is_retpoline: bool,
}

impl Facts {
    pub fn is_arm(&self) -> bool {
        matches!(self.block.arch, Arch::Arm | Arch::Thumb)
    }

    pub fn is_computed(&self) -> bool {
        matches!(self.block.exit, Exit::Computed | Exit::Call) && self.targets[0] == NOWHERE
    }

    /// That of the call that it ends with.
    #[inline]
    pub fn frame(&self) -> Frame {
        Frame {
            returns_to: if self.is_retpoline { ANYWHERE } else { self.end },
            caller: self.function,
        }
    }

    pub fn place(&self) -> Address {
        Address { module: self.block.module, offset: self.block.address }
    }
}

#[derive(Clone)]
pub struct Blocks {
    pub briefs: Vec<Brief>,
    pub facts: Vec<Facts>,
    pub any_in_file: bool,
    /// By the id in the recording.
    indices: Vec<u32>,
    /// By a block and a count of instructions, and by an address, those that were made from others.
    cuts: HashMap<(u32, u32), u32>,
    empties: HashMap<u64, u32>,
}

impl Blocks {
    pub fn new(catalog: &Catalog, defined: Vec<GuestBlock>) -> Self {
        let (briefs, facts, indices, cuts, empties) = Default::default();
        let mut blocks = Self { briefs, facts, any_in_file: false, indices, cuts, empties };
        blocks.add(catalog, GuestBlock { start: NOWHERE, ..GuestBlock::default() });
        blocks.briefs[0].runs_into = [NOWHERE - 1; 2];
        for block in defined.into_iter().filter(|block| block.id < MAX_BLOCKS) {
            let id = block.id as usize;
            blocks.indices.resize(blocks.indices.len().max(id + 1), NONE);
            blocks.indices[id] = blocks.add(catalog, block);
        }
        blocks.find_speculation_guards();
        blocks
    }

    /// Against speculation, x86 kernels call just past a trap and never return there. A retpoline goes on to
    /// replace the return address, and any other such call only fills the CPU's predictor.
    fn find_speculation_guards(&mut self) {
        let is_x86 = |facts: &&Facts| facts.block.arch == Arch::X86_64;
        let replaces = |facts: &&Facts| matches!(facts.block.code[..], [0x48 | 0x4c, 0x89, how, 0x24, ..] if how & 0xc7 == 4);
        let replacers = HashSet::from_iter(
            self.facts.iter().filter(is_x86).filter(replaces).map(|facts| facts.start),
        );
        for (facts, brief) in self.facts.iter_mut().zip(&mut self.briefs) {
            let skipped = facts.targets[0].wrapping_sub(facts.end);
            if is_x86(&&*facts)
                && facts.block.exit == Exit::Call
                && (1..=LONGEST_TRAP).contains(&skipped)
            {
                facts.is_retpoline = replacers.contains(&facts.targets[0]);
                if !facts.is_retpoline && skipped == 1 {
                    facts.block.exit = Exit::Direct;
                    brief.runs_into =
                        if facts.loads_stack.is_none() { facts.targets } else { brief.runs_into };
                }
            }
        }
    }

    #[inline]
    pub fn index(&self, id: u32) -> u32 {
        self.indices.get(id as usize).copied().unwrap_or(NONE)
    }

    #[inline]
    pub fn get(&self, index: u32) -> &Facts {
        &self.facts[index as usize]
    }

    /// Marks the blocks that start at some addresses, and no others.
    pub fn mark(&mut self, is_wanted: impl Fn(u64) -> bool) {
        self.briefs.iter_mut().for_each(|brief| brief.is_marked = is_wanted(brief.start));
    }

    /// Whether `block`, which starts a function, is run as that is entered, and not by a loop in it.
    #[inline]
    pub fn is_entry(&self, before: u32, block: u32) -> bool {
        !self.briefs[before as usize].loops_to_start
            || self.get(before).targets[0] != self.get(block).start
    }

    /// Whether going from one block to the next may end a job, change the mask or close a loop.
    #[inline]
    pub fn is_notable_step(&self, before: u32, block: u32) -> bool {
        self.briefs[block as usize].is_notable | self.briefs[before as usize].loops_to_start
    }

    /// The first instructions of a block, as a block.
    pub fn cut(&mut self, catalog: &Catalog, index: u32, ran: u32) -> u32 {
        let Facts { block, start, instructions, .. } = self.get(index);
        let Some(&(length, _)) = instructions.get(ran as usize) else { return index };
        if let Some(&cut) = self.cuts.get(&(index, ran)) {
            return cut;
        }
        let code = block.code[..length.into()].into();
        let cut = self.add(catalog, GuestBlock { code, ..moved(block, *start, *start) });
        self.cuts.insert((index, ran), cut);
        cut
    }

    /// A block of no instructions at `start`, which is near the block `neighbour`.
    pub fn empty(&mut self, catalog: &Catalog, neighbour: u32, start: u64) -> u32 {
        if let Some(&empty) = self.empties.get(&start) {
            return empty;
        }
        let near = self.get(neighbour);
        let empty = self.add(catalog, moved(&near.block, near.start, start));
        self.empties.insert(start, empty);
        empty
    }

    fn add(&mut self, catalog: &Catalog, mut defined: GuestBlock) -> u32 {
        let (arch, GuestBlock { start, module, address, .. }) = (defined.arch(), defined.clone());
        let (decoded, roles) = decode(arch, &defined.code, start);
        let offset = |address: u64| address.wrapping_sub(start) as usize;
        defined.code.truncate(decoded.last().map_or(0, |last| offset(last.end())));
        let end = start.wrapping_add(defined.code.len() as u64);
        let is_conditional = decoded.last().is_some_and(|last| {
            let is_covered = |(distance, role): (u8, &Role)| matches!(role, Role::IfThen(count) if (1..=*count).contains(&distance));
            system::is_conditional(arch, &defined.code[offset(last.address)..])
                || (0..5).zip(roles.iter().rev()).any(is_covered)
        });
        let (exit, targets) = match defined.calls {
            Some(calls) => (if calls { Exit::Call } else { Exit::Return }, [NOWHERE; 2]),
            None => way_out(decoded.last(), is_conditional, end),
        };
        let function = catalog.function(Address { module, offset: address });
        let own_start = function.map(|symbol| start.wrapping_sub(address - symbol.start));
        let target = address.wrapping_add(targets[0].wrapping_sub(start));
        let id_at = |offset| catalog.function_id(Address { module, offset });
        let goes_to_own_start = function.is_some()
            && catalog
                .function(Address { module, offset: target })
                .is_some_and(|other| other.start == target)
            && id_at(target) == id_at(address);
        let (stack_use, stack_anchors, stack_dip) = stack_uses(arch, &defined.code, &decoded);
        let changes = decoded.iter().map(|instruction| {
            system::changed_registers(
                arch,
                &defined.code[offset(instruction.address)..offset(instruction.end())],
            )
        });
        let (masking, leaves) = Constants::follow(roles.iter().copied().zip(changes));
        let facts = Facts {
            stack_use,
            stack_anchors,
            stack_dip,
            start,
            end,
            targets,
            function: function.map_or(0, |_| id_at(address).0),
            position: match own_start {
                Some(own) if own == start => Position::Start,
                Some(_) => Position::Inside,
                None => Position::Unknown,
            },
            is_conditional,
            is_retpoline: false,
            is_in_file: catalog
                .modules
                .get(&module)
                .is_some_and(|module| module.kind() == ModuleKind::File),
            ending: roles.last().copied().unwrap_or_default(),
            loads_stack: roles
                .iter()
                .rposition(|&index| index == Role::LoadsStack)
                .map(|index| index as u32),
            masking,
            leaves,
            instructions: (decoded.iter().zip(&roles))
                .map(|(instruction, &role)| {
                    (offset(instruction.address) as u16, role == Role::UsesStack)
                })
                .collect(),
            loops_to_start: exit == Exit::Direct && goes_to_own_start && end != start,
            block: Block {
                module,
                address,
                arch,
                code: defined.code.into(),
                instructions: decoded.len() as u32,
                exit,
            },
        };
        self.any_in_file |= facts.is_in_file;
        let sleeps = facts.ending == Role::Sleep;
        let is_plain = exit == Exit::Direct && facts.loads_stack.is_none() && !sleeps;
        self.briefs.push(Brief {
            start,
            runs_into: if is_plain { targets } else { [NOWHERE - 1; 2] },
            instructions: facts.block.instructions,
            is_marked: false,
            is_notable: sleeps || !facts.masking.is_empty(),
            loops_to_start: facts.loops_to_start,
        });
        self.facts.push(facts);
        self.facts.len() as u32 - 1
    }
}

/// An empty block at `to`, in the module of one at `from`.
fn moved(&Block { module, address, arch, .. }: &Block, from: u64, to: u64) -> GuestBlock {
    let address = address.wrapping_add(to.wrapping_sub(from));
    GuestBlock { start: to, module, address, arch: arch.into(), ..GuestBlock::default() }
}

/// QEMU may translate past a RISC-V `wfi`, but always leaves the block there.
fn decode(arch: Arch, code: &[u8], start: u64) -> (Vec<Instruction>, Vec<Role>) {
    let (mut decoded, mut roles) = (Vec::new(), Vec::new());
    let code = &code[..code.len().min(LONGEST_BLOCK * 15)];
    for instruction in coreglass_isa::decode_all(arch, code, start).take(LONGEST_BLOCK) {
        let bytes = &code[instruction.address.wrapping_sub(start) as usize..];
        roles.push(system::role(arch, &bytes[..instruction.length.into()]));
        decoded.push(instruction);
        if roles.last() == Some(&Role::Sleep) && matches!(arch, Arch::Riscv32 | Arch::Riscv64) {
            break;
        }
    }
    (decoded, roles)
}

fn stack_uses(
    arch: Arch,
    code: &[u8],
    decoded: &[Instruction],
) -> (StackUse, Box<[(u32, StackUse)]>, u32) {
    let mut dip = 0;
    let (mut later, mut anchors, mut end) = (StackUse::default(), Vec::new(), code.len());
    for (index, instruction) in decoded.iter().enumerate().rev() {
        let start = end - usize::from(instruction.length);
        let own = system::stack_use(arch, &code[start..std::mem::replace(&mut end, start)]);
        let leaves_at = own.leaves_at.map(|offset| offset.wrapping_add(later.moves));
        anchors.extend(leaves_at.map(|_| (index as u32, StackUse { leaves_at, ..later })));
        later.moves = later.moves.wrapping_add(own.moves);
        (later.drift, dip) = (later.drift.saturating_add(own.drift), dip.max(later.moves));
        later.uses_float |= own.uses_float;
    }
    (later, anchors.into(), dip as u32)
}

fn way_out(last: Option<&Instruction>, is_conditional: bool, end: u64) -> (Exit, [u64; 2]) {
    let Some(last) = last else { return (Exit::Direct, [end; 2]) };
    match last.flow {
        _ if last.repeats => (Exit::Direct, [end, last.address]),
        Flow::Next | Flow::Trap => (Exit::Direct, [end; 2]),
        Flow::Branch(target) => (Exit::Direct, [target, end]),
        Flow::Jump(Some(target)) if is_conditional => (Exit::Direct, [target, end]),
        Flow::Jump(Some(target)) => (Exit::Direct, [target; 2]),
        Flow::Jump(None) => (Exit::Computed, [NOWHERE; 2]),
        Flow::Call(target) => (Exit::Call, [target.unwrap_or(NOWHERE); 2]),
        Flow::Return => (Exit::Return, [NOWHERE; 2]),
    }
}
