//! Finds the blob of generated code at an address, and remembers it until its memory is reused.

use std::ops::Range;
use std::sync::Arc;

use coreglass_linux::system::monotonic_ns;
use coreglass_model::caveat::RuntimeFault;
use coreglass_model::units::MILLISECOND;
use coreglass_symbols::jit::JitFunction;
use coreglass_symbols::{AddressSpace, Symbol};
use foldhash::HashMap;

use super::names::method_name;
use super::structures::{Heaps, Structures};
use crate::memory::{Memory, Read, check};

/// Code is freed only long after it last ran, so what was read this recently still holds.
const FRESH_NS: u64 = 100 * MILLISECOND;
const MOST_HEAPS: i32 = 8;
const MOST_HOPS: usize = 1 << 16;
const LARGEST_FRAME_WORDS: i32 = 1 << 16;
const MOST_METHODS: usize = 1 << 17;
/// In the map of segments.
const FREE: u8 = 0xff;

struct Heap {
    range: Range<u64>,
    /// It has a byte for each segment, which says how far back to look for the start of its block.
    map: u64,
    segment_bits: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Interpreter,
    /// With the return address.
    Framed {
        bytes: u64,
    },
    /// It has no frame, or one that it links by the frame pointer.
    Stub,
    /// A stub that brings a virtual thread's frames back from the heap, a few at a time.
    Thaw,
}

#[derive(Clone)]
pub struct Blob {
    pub function: Arc<JitFunction>,
    pub kind: Kind,
    /// It wraps a native method, and so calls no Java code itself.
    pub is_native: bool,
    read_ns: u64,
}

pub struct CodeCache {
    at: Structures,
    heaps: Vec<Heap>,
    blobs: AddressSpace<Blob>,
    methods: HashMap<u64, (Arc<JitFunction>, u64)>,
}

impl CodeCache {
    pub fn read(at: Structures, memory: &mut Memory) -> Read<Self> {
        let addresses = match at.heaps {
            Heaps::One(address) => vec![memory.word(address, 0u32)?],
            Heaps::Array { address, length, data } => {
                let array = memory.word(address, 0u32)?;
                let (length, data) = (memory.int(array, length)?, memory.word(array, data)?);
                check((1..=MOST_HEAPS).contains(&length))?;
                (0..length as u64).map(|index| memory.word(data, 8 * index)).collect::<Read<_>>()?
            }
        };
        let heap = |heap: u64| {
            let segment_bits = memory.int(heap, at.heap_segment_bits)?.cast_unsigned();
            check(segment_bits < 16)?;
            let range = memory.word(heap, at.heap_start)?..memory.word(heap, at.heap_end)?;
            Ok(Heap { range, map: memory.word(heap, at.heap_map)?, segment_bits })
        };
        let heaps = addresses.into_iter().map(heap).collect::<Read<_>>()?;
        Ok(Self { at, heaps, blobs: AddressSpace::default(), methods: HashMap::default() })
    }

    pub fn holds(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&address))
    }

    /// What was known before stands if nothing can be read now, as when the process has ended.
    pub fn blob(&mut self, tid: u32, address: u64) -> Read<Blob> {
        let (known, now_ns) = (self.blobs.get(address).cloned(), monotonic_ns());
        if let Some(known) = known.as_ref().filter(|known| now_ns < known.read_ns + FRESH_NS) {
            return Ok(known.clone());
        }
        let read = self.read_blob(&mut Memory::of(tid), address);
        let blob = Blob { read_ns: now_ns, ..read.or_else(|fault| known.ok_or(fault))? };
        let Symbol { start, size, .. } = blob.function.symbol;
        self.blobs.insert(start..start + size, blob.clone());
        Ok(blob)
    }

    /// The method at an address, as a function of one byte there.
    pub fn method(&mut self, tid: u32, address: u64) -> Option<Arc<JitFunction>> {
        let (known, now_ns) = (self.methods.get(&address).cloned(), monotonic_ns());
        if let Some((known, _)) = known.as_ref().filter(|(_, read_ns)| now_ns < read_ns + FRESH_NS)
        {
            return Some(known.clone());
        } else if self.methods.len() >= MOST_METHODS {
            self.methods.clear();
        }
        let read = method_name(&self.at, &mut Memory::of(tid), address).ok();
        let method =
            read.map(|name| function(address, 1, name)).or(known.map(|(known, _)| known))?;
        self.methods.insert(address, (method.clone(), now_ns));
        Some(method)
    }

    fn read_blob(&self, memory: &mut Memory, address: u64) -> Read<Blob> {
        let at = &self.at;
        let heap = self.heaps.iter().find(|heap| heap.range.contains(&address));
        let heap = heap.ok_or(RuntimeFault::Damaged)?;
        let mut segment = (address - heap.range.start) >> heap.segment_bits;
        for _ in 0..MOST_HOPS {
            let hop @ 1.. = memory.byte(heap.map, segment)? else { break };
            check(hop != FREE && u64::from(hop) <= segment)?;
            segment -= u64::from(hop);
        }
        let block = heap.range.start + (segment << heap.segment_bits);
        let start = block.wrapping_add(at.block_size);
        let size = memory.int(start, at.blob_size)?.max(0) as u64;
        let frame_words = memory.int(start, at.blob_frame_size)?;
        check(memory.byte(block, at.block_is_used)? != 0 && frame_words < LARGEST_FRAME_WORDS)?;
        check(
            address.wrapping_sub(start) < size
                && start <= address
                && size <= heap.range.end - start,
        )?;
        let name = memory.word(start, at.blob_name)?;
        let mut name = memory.name(name)?;
        let kind = match frame_words {
            _ if name == "Interpreter" => Kind::Interpreter,
            _ if name.contains("continuation") => Kind::Thaw,
            1.. => Kind::Framed { bytes: 8 * frame_words as u64 },
            _ => Kind::Stub,
        };
        let is_native = name == "native nmethod";
        if name.ends_with("nmethod") {
            let method = memory.word(start, at.nmethod_method)?;
            name = method_name(at, memory, method)?;
        }
        Ok(Blob { function: function(start, size, name), kind, is_native, read_ns: 0 })
    }
}

fn function(start: u64, size: u64, name: String) -> Arc<JitFunction> {
    Arc::new(Symbol { start, size, name }.into())
}
