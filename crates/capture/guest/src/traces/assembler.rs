//! Gathers single instructions into blocks, and blocks into events.

use std::io;

use coreglass_isa::Flow;
use coreglass_isa::system::{self, Role};
use coreglass_model::event::Arch;
use coreglass_model::steps::{LONGEST_BLOCK, MAX_BLOCKS, Packer, Step};
use coreglass_model::units::grouped;
use foldhash::{HashMap, HashSet};

use super::{Write, refusal};
use crate::program::Program;

const LONGEST_INSTRUCTION: u64 = 15;
const ECALL: &[u8] = &[0x73, 0, 0, 0];
/// More accesses than these to a block come only from a bad file.
const MAX_HELD: usize = 1 << 14;
/// So many addresses may be reached for no reason that the code shows, as vectors are.
const FEW_ENTRIES: usize = 8;

/// A block's code and its id.
type Numbered = (Box<[u8]>, u32);

#[derive(Clone)]
struct Known {
    arch: Arch,
    bytes: Box<[u8]>,
    ends_block: bool,
    /// Where it may go besides straight on; `None` for anywhere.
    target: Option<u64>,
    /// It branches over a system call, and nothing else.
    skips_call: bool,
}

#[derive(Default)]
struct Pending {
    start: u64,
    code: Vec<u8>,
    count: usize,
    arch: Option<Arch>,
    is_complete: bool,
    steps: Vec<Step>,
}

pub struct Assembler {
    pub program: Program,
    pub has_accesses: bool,
    /// The instruction set that the trace says that it is in.
    pub arch: Option<Arch>,
    packer: Packer,
    cpu: u32,
    known: HashMap<u64, Known>,
    /// By start and length.
    ids: HashMap<(u64, usize), Vec<Numbered>>,
    last_id: u32,
    pending: Pending,
    /// For code that only the ELF file vouches for: the last instruction's address, end and target.
    last: Option<(u64, u64, Option<u64>)>,
    skippable_call: Option<u64>,
    unexplained: HashSet<u64>,
    overlaps: HashSet<u64>,
    is_in_gap: bool,
}

impl Assembler {
    pub fn new(program: Program) -> io::Result<Self> {
        let (known, ids, pending, unexplained, overlaps) = Default::default();
        Ok(Self {
            program,
            has_accesses: false,
            arch: None,
            packer: Packer::new()?,
            cpu: 0,
            known,
            ids,
            last_id: 0,
            pending,
            last: None,
            skippable_call: None,
            unexplained,
            overlaps,
            is_in_gap: false,
        })
    }

    pub fn turn_to(&mut self, cpu: u32) -> io::Result<()> {
        if cpu != self.cpu {
            self.close()?;
            self.packer.push(Step::Cpu(cpu));
            (self.cpu, self.last, self.skippable_call) = (cpu, None, None);
        }
        Ok(())
    }

    /// The instruction set of the code at an address.
    pub fn arch_at(&self, address: u64) -> Option<Arch> {
        self.arch.or_else(|| Some(self.program.code_at(address, 1)?.0))
    }

    fn look_up(&mut self, address: u64, opcode: Option<&[u8]>) -> Option<&Known> {
        if self
            .known
            .get(&address)
            .is_none_or(|known| opcode.is_some_and(|given| *given != *known.bytes))
        {
            let in_file = self.program.code_at(address, LONGEST_INSTRUCTION).map(|found| found.1);
            let (arch, bytes) =
                (self.arch_at(address).unwrap_or(self.program.arch()), opcode.or(in_file)?);
            let decoded = coreglass_isa::decode(arch, bytes, address);
            let length =
                opcode.map(<[u8]>::len).or(decoded.map(|instruction| instruction.length.into()))?;
            let (flow, bytes) =
                (decoded.map_or(Flow::Next, |instruction| instruction.flow), &bytes[..length]);
            let role = system::role(arch, bytes);
            let target = match flow {
                _ if decoded.is_some_and(|instruction| instruction.repeats) => Some(address),
                Flow::Next | Flow::Trap => Some(address.wrapping_add(length as u64)),
                Flow::Branch(target) => Some(target),
                Flow::Jump(target) | Flow::Call(target) => target,
                Flow::Return => None,
            };
            let ends_block = flow != Flow::Next || matches!(role, Role::SystemCall | Role::Sleep);
            let end = address.wrapping_add(length as u64);
            let skips_call = flow == Flow::Branch(end.wrapping_add(ECALL.len() as u64))
                && matches!(arch, Arch::Riscv32 | Arch::Riscv64)
                && self
                    .program
                    .code_at(end, ECALL.len() as u64)
                    .is_some_and(|found| found.1 == ECALL);
            self.known.insert(
                address,
                Known { arch, bytes: bytes.into(), ends_block, target, skips_call },
            );
        }
        self.known.get(&address)
    }

    /// Whether an instruction at this address would be no surprise.
    pub fn expects(&self, address: u64) -> bool {
        self.known.contains_key(&address)
            || self.pending.start.wrapping_add(self.pending.code.len() as u64) == address
    }

    /// An instruction has run. Without an `opcode` it is looked up in the ELF file.
    pub fn instruction(&mut self, address: u64, opcode: Option<&[u8]>) -> io::Result<()> {
        // Emulators leave out an instruction that traps. Its return shows most such, but not one
        // that a branch could have skipped.
        if let Some(call) = self
            .skippable_call
            .take()
            .filter(|&call| address.wrapping_sub(call) > ECALL.len() as u64)
        {
            self.instruction(call, Some(ECALL))?;
        }
        let Pending { start, code, count, is_complete, .. } = &self.pending;
        if *is_complete
            || *count == LONGEST_BLOCK
            || start.wrapping_add(code.len() as u64) != address
        {
            self.close()?;
        }
        if let Some((before, end, target)) = self.last.take().filter(|last| last.1 != address) {
            self.overlaps.extend((before < address && address < end).then_some(address));
            if target.is_some_and(|target| target != address)
                && !self.program.starts_function(address, None)
            {
                self.unexplained.insert(address);
            }
        }
        if self.known.len() > MAX_BLOCKS as usize || self.unexplained.len() > MAX_BLOCKS as usize {
            return Err(too_much_code());
        }
        if self.look_up(address, opcode).is_none() {
            self.close()?;
            if !std::mem::replace(&mut self.is_in_gap, true) {
                self.packer.push(Step::Gap);
            }
            return Ok(());
        }
        let (known, pending) = (&self.known[&address], &mut self.pending);
        if pending.count == 0 {
            (pending.start, pending.arch) = (address, Some(known.arch));
        }
        pending.code.extend_from_slice(&known.bytes);
        (pending.count, pending.is_complete, self.is_in_gap) =
            (pending.count + 1, known.ends_block, false);
        let end = address.wrapping_add(known.bytes.len() as u64);
        self.skippable_call = known.skips_call.then_some(end);
        self.last = opcode.is_none().then_some((address, end, known.target));
        Ok(())
    }

    /// The instructions from `start` on have run, up to the first that jumps, or to `next`.
    pub fn run_towards(&mut self, start: u64, next: Option<u64>) -> io::Result<()> {
        let mut address = start;
        for _ in 0..LONGEST_BLOCK {
            self.instruction(address, None)?;
            address = self.pending.start.wrapping_add(self.pending.code.len() as u64);
            if self.pending.is_complete || self.is_in_gap || Some(address) == next {
                break;
            }
        }
        Ok(())
    }

    /// The last instruction has loaded or stored.
    pub fn access(&mut self, stores: bool, address: u64) {
        self.has_accesses = true;
        let instruction = self.pending.count.saturating_sub(1) as u32;
        self.hold(Step::Access { instruction, stores, address });
    }

    /// The last instruction has set the stack pointer.
    pub fn stack(&mut self, address: u64) {
        self.hold(Step::Stack(address));
    }

    fn hold(&mut self, step: Step) {
        if self.pending.count > 0 && self.pending.steps.len() < MAX_HELD {
            self.pending.steps.push(step);
        }
    }

    /// The id of a whole block.
    pub fn id_of(
        &mut self,
        start: u64,
        code: &[u8],
        arch: Option<Arch>,
        count: usize,
    ) -> io::Result<u32> {
        let same = self.ids.entry((start, code.len())).or_default();
        if let Some(&(_, id)) = same.iter().rfind(|(known, _)| **known == *code) {
            return Ok(id);
        } else if self.last_id + 1 == MAX_BLOCKS {
            return Err(too_much_code());
        }
        self.last_id += 1;
        // Code that is rewritten again and again must not make the search long.
        same.drain(..same.len().saturating_sub(FEW_ENTRIES));
        same.push((code.into(), self.last_id));
        self.program.define(self.last_id, start, code, arch, Some(count));
        Ok(self.last_id)
    }

    /// A whole block has run.
    pub fn run(&mut self, step: Step) -> io::Result<()> {
        self.close()?;
        self.packer.push(step);
        (self.last, self.skippable_call) = (None, None);
        Ok(())
    }

    fn close(&mut self) -> io::Result<()> {
        if self.pending.count > 0 {
            let mut pending = std::mem::take(&mut self.pending);
            let id = self.id_of(pending.start, &pending.code, pending.arch, pending.count)?;
            [Step::Run(id)]
                .into_iter()
                .chain(pending.steps.drain(..))
                .for_each(|step| self.packer.push(step));
            pending.code.clear();
            self.pending = Pending { count: 0, is_complete: false, ..pending };
        }
        Ok(())
    }

    /// Writes what has gathered, once that is enough.
    pub fn pass_on(&mut self, write: Write) -> io::Result<()> {
        if self.packer.is_full() { self.write(write) } else { Ok(()) }
    }

    pub fn flush(&mut self, write: Write) -> io::Result<()> {
        self.close()?;
        self.write(write)
    }

    fn write(&mut self, write: Write) -> io::Result<()> {
        self.program.events.extend(self.packer.take()?.map(Into::into));
        self.program.events.drain(..).try_for_each(|event| write(&event))
    }

    /// For a reader that stores the steps itself.
    pub fn take_steps(&mut self) -> io::Result<Vec<u8>> {
        self.close()?;
        Ok(self.packer.take_unpacked())
    }

    /// Why the ELF files cannot be those of the trace, if they cannot.
    pub fn misfit(&self) -> Option<String> {
        let strays = self.unexplained.len();
        let cause = match () {
            _ if self.last_id == 0 && self.is_in_gap => "the guest ran no address of it".into(),
            _ if self.overlaps.len() > 1
                || strays > FEW_ENTRIES && strays * 10 > self.last_id as usize =>
            {
                format!(
                    "its code cannot lead to {} of the addresses that ran",
                    grouped(strays.max(self.overlaps.len()) as u64)
                )
            }
            _ => return self.program.misfit(),
        };
        Some(format!("{} is not the program that ran: {cause}", self.program.names()))
    }
}

fn too_much_code() -> io::Error {
    refusal(format!("it has more than {} different pieces of code", grouped(MAX_BLOCKS.into())))
}
