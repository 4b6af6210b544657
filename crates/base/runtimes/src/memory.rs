//! A process's memory, read in blocks and remembered for the length of one question.

use coreglass_linux::memory;
use coreglass_model::caveat::RuntimeFault;
use coreglass_model::order::Order;
use foldhash::HashMap;

/// It divides a page, so that a block can be read whole or not at all.
const BLOCK: u64 = 512;
/// No question needs more, so a chain that runs wild ends here at the latest.
const MOST_BLOCKS: usize = 16 << 10;

/// What was read, or that it made no sense.
pub type Read<T> = Result<T, RuntimeFault>;

/// Goes on only if what was read makes sense.
pub fn check(makes_sense: bool) -> Read<()> {
    makes_sense.then_some(()).ok_or(RuntimeFault::Damaged)
}

pub struct Memory {
    tid: u32,
    bytes: Vec<u8>,
    /// By address, where each block is in `bytes`, and whether it has been asked for.
    blocks: HashMap<u64, (usize, bool)>,
}

impl Memory {
    pub fn of(tid: u32) -> Self {
        Self { tid, bytes: Vec::new(), blocks: HashMap::default() }
    }

    /// Starts with the blocks that an earlier question [`used`](Self::used). One system call gets them
    /// all, where following pointers would take one each.
    pub fn expecting(tid: u32, blocks: &[u64]) -> Self {
        let runs = blocks.chunk_by(|&one, &next| one + BLOCK == next);
        let ranges = Vec::from_iter(runs.map(|run| (run[0], run.len() * BLOCK as usize)));
        let bytes = memory::read_ranges(tid, &ranges);
        let starts = (0..bytes.len() / BLOCK as usize).map(|index| (index * BLOCK as usize, false));
        Self { tid, blocks: blocks.iter().copied().zip(starts).collect(), bytes }
    }

    /// The blocks that have been asked for, in order.
    pub fn used(&self) -> Vec<u64> {
        let used = self.blocks.iter().filter(|(_, (_, is_used))| *is_used);
        let mut used = Vec::from_iter(used.map(|(&address, _)| address));
        used.order();
        used
    }

    /// The bytes from `address` to the end of its block.
    fn rest_of_block(&mut self, address: u64) -> Read<&[u8]> {
        let block = address - address % BLOCK;
        if !self.blocks.contains_key(&block) {
            check(self.blocks.len() < MOST_BLOCKS)?;
            let bytes = memory::read(self.tid, block, BLOCK as usize);
            check(bytes.len() == BLOCK as usize)?;
            self.blocks.insert(block, (self.bytes.len(), false));
            self.bytes.extend(bytes);
        }
        let (start, is_used) = self.blocks.get_mut(&block).ok_or(RuntimeFault::Damaged)?;
        *is_used = true;
        Ok(&self.bytes[*start..][(address - block) as usize..BLOCK as usize])
    }

    fn fill(&mut self, mut address: u64, mut out: &mut [u8]) -> Read<()> {
        while !out.is_empty() {
            let rest = self.rest_of_block(address)?;
            let length = rest.len().min(out.len());
            out[..length].copy_from_slice(&rest[..length]);
            (address, out) = (address + length as u64, &mut out[length..]);
        }
        Ok(())
    }

    /// `length` comes from the target, and `most` from us.
    pub fn bytes(&mut self, address: u64, length: u64, most: u64) -> Read<Vec<u8>> {
        check(length <= most)?;
        let mut bytes = vec![0; length as usize];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    /// The field at `offset` in the structure at `base`.
    pub fn field<const SIZE: usize>(
        &mut self,
        base: u64,
        offset: impl Into<u64>,
    ) -> Read<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        self.fill(base.wrapping_add(offset.into()), &mut bytes).map(|()| bytes)
    }

    pub fn word(&mut self, base: u64, offset: impl Into<u64>) -> Read<u64> {
        self.field(base, offset).map(u64::from_le_bytes)
    }

    pub fn int(&mut self, base: u64, offset: impl Into<u64>) -> Read<i32> {
        self.field(base, offset).map(i32::from_le_bytes)
    }

    pub fn short(&mut self, base: u64, offset: impl Into<u64>) -> Read<u16> {
        self.field(base, offset).map(u16::from_le_bytes)
    }

    pub fn byte(&mut self, base: u64, offset: impl Into<u64>) -> Read<u8> {
        self.field(base, offset).map(u8::from_le_bytes)
    }

    /// A short string of C's.
    pub fn name(&mut self, address: u64) -> Read<String> {
        const LONGEST: u64 = 256;
        let mut name = Vec::new();
        for offset in 0..LONGEST {
            match self.byte(address, offset)? {
                0 => break,
                byte => name.push(byte),
            }
        }
        Ok(String::from_utf8_lossy(&name).into_owned())
    }
}
