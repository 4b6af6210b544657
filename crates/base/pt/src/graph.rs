//! Code as blocks that are decoded once and linked to their successors.

use coreglass_model::event::Arch;
use coreglass_model::flow::{Block, Exit};
use foldhash::HashMap;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};

use crate::Code;

/// A longer run of straight-line code is split.
const WINDOW: usize = 256;
const LONGEST_INSTRUCTION: usize = 15;
const MOST_NODES: usize = 1 << 20;
const UNLINKED: u32 = u32::MAX;

/// How a node ends, which says what the trace must tell next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Last {
    /// It runs on into the next.
    Straight,
    /// It runs on too, but has changed the address space, which may turn tracing off.
    Switch,
    Jump,
    Call,
    Branch,
    ComputedJump,
    ComputedCall,
    Return,
    /// A system call or another far transfer.
    Far,
    /// There is no instruction here that is known.
    NoCode,
}

/// The epochs in which something holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lifetime {
    first: u32,
    last: u32,
}

impl Lifetime {
    pub const ALWAYS: Self = Self { first: 0, last: u32::MAX };

    pub fn contains(self, epoch: u32) -> bool {
        self.first <= epoch && epoch <= self.last
    }

    pub fn within(self, other: Self) -> Self {
        Self { first: self.first.max(other.first), last: self.last.min(other.last) }
    }
}

/// A block at a run-time address.
#[derive(Clone, Copy)]
pub struct Node {
    pub start: u64,
    pub end: u64,
    /// Where a direct branch goes.
    pub target: u64,
    pub block: u32,
    pub last: Last,
    bits: u8,
    pub lifetime: Lifetime,
    /// The node at `end`, and the one at `target` or at the latest computed target.
    successors: [u32; 2],
}

pub struct Graph<'a> {
    image: &'a dyn Code,
    /// The width of the code that is looked up.
    pub bits: u8,
    pub space: u32,
    pub epoch: u32,
    pub nodes: Vec<Node>,
    by_address: HashMap<(u32, u8, u64), u32>,
    pub blocks: Vec<Block>,
    block_ids: HashMap<Block, u32>,
}

impl<'a> Graph<'a> {
    pub fn new(image: &'a dyn Code) -> Self {
        let (by_address, block_ids) = Default::default();
        Self {
            image,
            bits: 64,
            space: 0,
            epoch: 0,
            nodes: Vec::new(),
            by_address,
            blocks: Vec::new(),
            block_ids,
        }
    }

    /// Whether it has so many nodes that it should start again.
    pub fn is_full(&self) -> bool {
        self.nodes.len() > MOST_NODES
    }

    /// Forgets all nodes. Blocks keep their ids.
    pub fn clear(&mut self) {
        self.nodes.clear();
        self.by_address.clear();
    }

    pub fn node_at(&mut self, address: u64) -> u32 {
        match self.by_address.get(&(self.space, self.bits, address)) {
            Some(&id) if self.nodes[id as usize].lifetime.contains(self.epoch) => id,
            _ => self.add_node(address),
        }
    }

    /// The node at `address`, which `from` runs on into or, if `taken`, branches to.
    #[inline]
    pub fn successor(&mut self, from: u32, taken: bool, address: u64) -> u32 {
        let linked = self.nodes[from as usize].successors[usize::from(taken)];
        match self.nodes.get(linked as usize) {
            Some(node)
                if (node.start, node.bits) == (address, self.bits)
                    && node.lifetime.contains(self.epoch) =>
            {
                linked
            }
            _ => {
                let found = self.node_at(address);
                self.nodes[from as usize].successors[usize::from(taken)] = found;
                found
            }
        }
    }

    /// The block of the node's instructions before `address`, unless that is inside one of them.
    pub fn part(&mut self, node: &Node, address: u64, exit: Exit) -> Option<u32> {
        let whole = &self.blocks[node.block as usize];
        let code: Box<[u8]> = whole.code.get(..address.checked_sub(node.start)? as usize)?.into();
        let mut instructions = 0;
        for instruction in Decoder::new(node.bits.into(), &code, DecoderOptions::NONE) {
            instructions += (!instruction.is_invalid()).then_some(1)?;
        }
        Some(self.intern(Block { code, instructions, exit, ..*whole }))
    }

    #[cold]
    fn add_node(&mut self, start: u64) -> u32 {
        let window = self.image.read(self.space, self.epoch, start, WINDOW);
        let (mut size, mut instructions, mut last, mut target) = (0, 0, Last::Straight, 0);
        for instruction in
            Decoder::with_ip(self.bits.into(), &window.bytes, start, DecoderOptions::NONE)
        {
            if instruction.is_invalid() || last != Last::Straight {
                break;
            }
            (size, instructions) = (size + instruction.len(), instructions + 1);
            (last, target) = (ending(&instruction), instruction.near_branch_target());
        }
        if instructions == 0 {
            last = Last::NoCode;
        }
        let end = start.wrapping_add(size as u64);
        // A call to the next instruction only fetches its address, and never returns.
        if last == Last::Call && target == end {
            last = Last::Jump;
        }
        let exit = match last {
            Last::Straight | Last::Switch | Last::Jump | Last::Branch | Last::NoCode => {
                Exit::Direct
            }
            Last::Call | Last::ComputedCall => Exit::Call,
            Last::ComputedJump => Exit::Computed,
            Last::Return => Exit::Return,
            Last::Far => Exit::Kernel,
        };
        let (module, address, code) = (window.module, window.address, window.bytes[..size].into());
        let arch = if self.bits == 64 { Arch::X86_64 } else { Arch::X86 };
        let block = self.intern(Block { module, address, arch, code, instructions, exit });
        let relevant = if last == Last::NoCode { LONGEST_INSTRUCTION } else { size };
        let epochs = self.image.lifetime(
            self.space,
            self.epoch,
            start..start.saturating_add(relevant as u64),
        );
        let lifetime = Lifetime { first: *epochs.start(), last: *epochs.end() };
        let id = self.nodes.len() as u32;
        self.nodes.push(Node {
            start,
            end,
            target,
            block,
            last,
            bits: self.bits,
            lifetime,
            successors: [UNLINKED; 2],
        });
        self.by_address.insert((self.space, self.bits, start), id);
        id
    }

    fn intern(&mut self, block: Block) -> u32 {
        *self.block_ids.entry(block).or_insert_with_key(|block| {
            self.blocks.push(block.clone());
            self.blocks.len() as u32 - 1
        })
    }
}

fn ending(instruction: &Instruction) -> Last {
    match instruction.flow_control() {
        FlowControl::ConditionalBranch => Last::Branch,
        FlowControl::UnconditionalBranch if instruction.is_jmp_short_or_near() => Last::Jump,
        FlowControl::IndirectBranch if instruction.is_jmp_near_indirect() => Last::ComputedJump,
        FlowControl::Call if instruction.is_call_near() => Last::Call,
        FlowControl::IndirectCall if instruction.is_call_near_indirect() => Last::ComputedCall,
        FlowControl::Return if instruction.mnemonic() == Mnemonic::Ret => Last::Return,
        FlowControl::Interrupt if instruction.mnemonic() != Mnemonic::Int => Last::Straight,
        FlowControl::Next if instruction.op0_register() == Register::CR3 => Last::Switch,
        FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend => {
            Last::Straight
        }
        _ => Last::Far,
    }
}
