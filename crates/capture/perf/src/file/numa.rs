//! What a perf.data file says about its machine's NUMA nodes.

use coreglass_linux::sysfs::parse_list;
use coreglass_model::bytes::Cursor;
use coreglass_model::event::Node;
use foldhash::HashMap;

use crate::convert::Placement;

/// Far more than the kernel supports.
const MAX_NODES: u32 = 4096;
const MAX_BLOCKS: usize = 1 << 22;

/// From the feature that lists each node's CPUs.
pub fn read_nodes(body: &mut Cursor) -> Option<Vec<Node>> {
    let node = |body: &mut Cursor| {
        let (id, _total, _free, length) = (body.u32()?, body.u64()?, body.u64()?, body.u32()?);
        let list = Cursor(body.take(length.into())?).string();
        Some(Node { id, cpus: parse_list(list.trim())? })
    };
    (0..body.u32().filter(|&count| count <= MAX_NODES)?).map(|_| node(body)).collect()
}

/// From the feature that has, for each node, a bit for each block of physical memory.
pub fn read_blocks(body: &mut Cursor) -> Option<Placement> {
    let (_version, block_size, count) = (body.u64()?, body.u64()?, body.u64()?);
    let mut nodes = HashMap::default();
    for _ in 0..count {
        let (node, _size, bits) = (body.u64()? as u32, body.u64()?, body.u64()?);
        for (first, word) in (0..).step_by(64).zip(body.u64s(bits.div_ceil(64))?) {
            nodes.extend((0..64).filter(|bit| word >> bit & 1 == 1).map(|bit| (first + bit, node)));
            if nodes.len() > MAX_BLOCKS {
                return None;
            }
        }
    }
    Some(Placement::Physical(block_size, nodes))
}
