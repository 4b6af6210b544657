//! What each of a guest's blocks says about where control goes next, and about the system.

use coreglass_isa::system::{self, Masking, Role, StackUse};
use coreglass_isa::{Flow, Instruction};
use coreglass_model::event::{Arch, GuestBlock, ModuleKind};
use coreglass_model::flow::{Block, Exit};
use coreglass_model::steps::{LONGEST_BLOCK, MAX_BLOCKS};
use foldhash::HashMap;

use coreglass_analysis::call_stack::Position;
use coreglass_analysis::catalog::{Address, Catalog};

/// No instruction is at this address.
pub const NOWHERE: u64 = u64::MAX;
/// The block that stands for none.
pub const NONE: u32 = 0;

/// The little that every step needs.
#[derive(Clone, Copy)]
pub struct Brief {
    pub start: u64,
    /// If the next block starts at one of these, there is nothing more to do.
    pub runs_into: [u64; 2],
    pub instructions: u32,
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
    /// Each with its instruction's index, and 0 for the mask or 1 for the threshold. Constants are resolved.
    pub masking: Box<[(u32, usize, Masking)]>,
    /// Each instruction's offset in the block, and whether it works on the stack.
    pub instructions: Box<[(u16, bool)]>,
    /// That of all its instructions together.
    pub stack_use: StackUse,
    /// Each push or pop by its index, and where the pointer is after the block, from that one's first access.
    pub stack_anchors: Box<[(u32, i32)]>,
    /// It may jump to the start of its own function, or of a part that was split from that.
    pub loops_to_start: bool,
    pub is_in_file: bool,
}

impl Facts {
    pub fn is_arm(&self) -> bool {
        matches!(self.block.arch, Arch::Arm | Arch::Thumb)
    }

    pub fn is_computed(&self) -> bool {
        matches!(self.block.exit, Exit::Computed | Exit::Call) && self.targets[0] == NOWHERE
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
        blocks
    }

    #[inline]
    pub fn index(&self, id: u32) -> u32 {
        self.indices.get(id as usize).copied().unwrap_or(NONE)
    }

    #[inline]
    pub fn get(&self, index: u32) -> &Facts {
        &self.facts[index as usize]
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
        let (stack_use, stack_anchors) = stack_uses(arch, &defined.code, &decoded);
        let facts = Facts {
            stack_use,
            stack_anchors,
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
            is_in_file: catalog
                .modules
                .get(&module)
                .is_some_and(|module| module.kind() == ModuleKind::File),
            ending: roles.last().copied().unwrap_or_default(),
            loads_stack: roles
                .iter()
                .rposition(|&index| index == Role::LoadsStack)
                .map(|index| index as u32),
            masking: masking(&roles),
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

fn stack_uses(arch: Arch, code: &[u8], decoded: &[Instruction]) -> (StackUse, Box<[(u32, i32)]>) {
    let (mut later, mut anchors, mut end) = (StackUse::default(), Vec::new(), code.len());
    for (index, instruction) in decoded.iter().enumerate().rev() {
        let start = end - usize::from(instruction.length);
        let own = system::stack_use(arch, &code[start..std::mem::replace(&mut end, start)]);
        anchors
            .extend(own.leaves_at.map(|offset| (index as u32, offset.wrapping_add(later.moves))));
        later.moves = later.moves.wrapping_add(own.moves);
        later.uses_float |= own.uses_float;
    }
    (later, anchors.into())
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

fn masking(roles: &[Role]) -> Box<[(u32, usize, Masking)]> {
    let resolved = |(index, role): (usize, &Role)| {
        let (layer, masking) = match *role {
            Role::Mask(masking) => (0, masking),
            Role::Threshold(masking) => (1, masking),
            _ => return None,
        };
        Some((index as u32, layer, resolve(masking, roles[..index].iter().rev().take(4))))
    };
    roles.iter().enumerate().filter_map(resolved).collect()
}

/// A write of a constant to the mask says what the mask becomes. `before` is latest first.
pub fn resolve<'a>(masking: Masking, before: impl Iterator<Item = &'a Role>) -> Masking {
    let (Masking::Write(wanted) | Masking::Clear(wanted, _)) = masking else { return masking };
    // Any other instruction may have changed the register.
    let mut constants = before.map_while(|role| match *role {
        Role::Constant { register, value } => Some(Some((register, value))),
        Role::Mask(Masking::Set(_)) => Some(None),
        _ => None,
    });
    match (constants.find_map(|constant| constant.filter(|known| known.0 == wanted)), masking) {
        (Some((_, value)), Masking::Write(_)) => Masking::Set(value != 0),
        (Some((_, value)), Masking::Clear(_, bits)) if value & bits != 0 => Masking::Set(true),
        _ => masking,
    }
}
