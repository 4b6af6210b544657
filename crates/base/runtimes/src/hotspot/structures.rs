//! Finds HotSpot's fields in the tables that it exports for debuggers, so that no version is assumed.

use coreglass_model::caveat::RuntimeFault;
use coreglass_model::event::Arch;
use coreglass_symbols::elf::Binary;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::memory::{Memory, Read};

const MOST_ENTRIES: u64 = 8192;
/// For each table: where it is, its entries' size, and where an entry has each of its parts.
const EXPORTS: [&str; 11] = [
    "gHotSpotVMStructs",
    "gHotSpotVMStructEntryArrayStride",
    "gHotSpotVMStructEntryTypeNameOffset",
    "gHotSpotVMStructEntryFieldNameOffset",
    "gHotSpotVMStructEntryIsStaticOffset",
    "gHotSpotVMStructEntryOffsetOffset",
    "gHotSpotVMStructEntryAddressOffset",
    "gHotSpotVMTypes",
    "gHotSpotVMTypeEntryArrayStride",
    "gHotSpotVMTypeEntryTypeNameOffset",
    "gHotSpotVMTypeEntrySizeOffset",
];

/// The addresses of [`EXPORTS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build([u64; EXPORTS.len()]);

impl Build {
    pub fn find(binary: &Binary) -> Option<Self> {
        let found = binary.globals(EXPORTS, false).into_iter().map(|symbol| Some(symbol?.start));
        let addresses = found.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        matches!(binary.arch(), Arch::X86_64 | Arch::Aarch64).then_some(Self(addresses))
    }

    /// By `Type::field`, each field's offset or each static one's address, and by `Type` its size.
    fn entries(&self, memory: &mut Memory, bias: u64) -> Read<HashMap<String, u64>> {
        let mut values = self.0;
        for value in &mut values {
            *value = memory.word(*value, bias).map_err(|_| RuntimeFault::Unreadable)?;
        }
        let [fields, field_size, owner, name, is_static, offset, address, ..] = values;
        let [.., types, type_size, type_name, size] = values;
        let each = |table: u64, size: u64| {
            (0..MOST_ENTRIES).map(move |index| table.wrapping_add(index.wrapping_mul(size)))
        };
        let mut entries = HashMap::default();
        for entry in each(fields, field_size) {
            let (owner @ 1.., name) = (memory.word(entry, owner)?, memory.word(entry, name)?)
            else {
                break;
            };
            let value = if memory.int(entry, is_static)? == 0 { offset } else { address };
            let key = format!("{}::{}", memory.name(owner)?, memory.name(name)?);
            entries.insert(key, memory.word(entry, value)?);
        }
        for entry in each(types, type_size) {
            let name @ 1.. = memory.word(entry, type_name)? else { break };
            entries.insert(memory.name(name)?, memory.word(entry, size)?);
        }
        Ok(entries)
    }
}

/// Where the list of code heaps is.
#[derive(Clone, Copy)]
pub enum Heaps {
    /// Up to Java 8.
    One(u64),
    Array {
        address: u64,
        length: u64,
        data: u64,
    },
}

/// Offsets, each under the name of the structure that it is into, and a few addresses and sizes.
#[derive(Clone, Copy)]
pub struct Structures {
    pub heaps: Heaps,
    pub heap_start: u64,
    pub heap_end: u64,
    pub heap_map: u64,
    pub heap_segment_bits: u64,
    pub block_is_used: u64,
    /// A blob of code follows this header.
    pub block_size: u64,
    pub blob_name: u64,
    pub blob_size: u64,
    /// In words.
    pub blob_frame_size: u64,
    pub nmethod_method: u64,
    pub method_constants: u64,
    pub constants_pool: u64,
    pub constants_name: u64,
    pub constants_signature: u64,
    pub pool_class: u64,
    /// The pool's entries follow it.
    pub pool_size: u64,
    pub class_name: u64,
    pub symbol_length: u64,
    pub symbol_text: u64,
}

impl Structures {
    pub fn read(build: &Build, memory: &mut Memory, bias: u64) -> Read<Self> {
        let entries = build.entries(memory, bias)?;
        let any = |names: &[&str]| {
            names
                .iter()
                .find_map(|&name| entries.get(name).copied())
                .ok_or(RuntimeFault::UnknownVersion)
        };
        let get = |name| any(&[name]);
        let inner = |outer, inner| Ok(get(outer)?.wrapping_add(get(inner)?));
        let heaps = match get("CodeCache::_heaps") {
            Ok(address) => Heaps::Array {
                address,
                length: any(&["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?,
                data: get("GrowableArray<int>::_data")?,
            },
            Err(_) => Heaps::One(get("CodeCache::_heap")?),
        };
        Ok(Self {
            heaps,
            heap_start: inner("CodeHeap::_memory", "VirtualSpace::_low_boundary")?,
            heap_end: inner("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
            heap_map: inner("CodeHeap::_segmap", "VirtualSpace::_low")?,
            heap_segment_bits: get("CodeHeap::_log2_segment_size")?,
            block_is_used: inner("HeapBlock::_header", "HeapBlock::Header::_used")?,
            block_size: get("HeapBlock")?,
            blob_name: get("CodeBlob::_name")?,
            blob_size: get("CodeBlob::_size")?,
            blob_frame_size: get("CodeBlob::_frame_size")?,
            nmethod_method: any(&["nmethod::_method", "CompiledMethod::_method"])?,
            method_constants: get("Method::_constMethod")?,
            constants_pool: get("ConstMethod::_constants")?,
            constants_name: get("ConstMethod::_name_index")?,
            constants_signature: get("ConstMethod::_signature_index")?,
            pool_class: get("ConstantPool::_pool_holder")?,
            pool_size: get("ConstantPool")?,
            class_name: get("Klass::_name")?,
            symbol_length: get("Symbol::_length")?,
            symbol_text: any(&["Symbol::_body", "Symbol::_body[0]"])?,
        })
    }
}
