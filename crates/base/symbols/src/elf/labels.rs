//! Finds where the code of a label ends, when neither its symbol nor an unwind table says.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_isa::{Class, Flow, decode, decode_all};

use super::Binary;

/// No routine in assembly is longer, and this bounds the work for each label.
const LONGEST: u64 = 64 << 10;

/// `room` runs from the label to the next symbol.
///
/// A label owns the code that control flows into from it. What follows may be more of the same, such
/// as a table of jumps or a handler, or it may be functions whose symbols were stripped. It is taken
/// for those if the file has no local symbols, if it holds calls to itself, or if it returns
/// although no computed jump can lead there.
pub fn end(binary: &Binary, room: Range<u64>, is_stripped: bool) -> u64 {
    let bounded = room.start..room.end.min(room.start.saturating_add(LONGEST));
    let (arch, code) =
        (binary.arch_at(room.start).unwrap_or(binary.arch()), binary.code(bounded.clone()));
    let from = |address: u64| code.get(address.checked_sub(room.start)? as usize..);
    let (mut reached, mut pending) = (BTreeMap::new(), vec![room.start]);
    let mut may_go_anywhere = false;
    while let Some(address) = pending.pop() {
        let instruction = from(address).and_then(|bytes| decode(arch, bytes, address));
        let Some(instruction) = instruction.filter(|_| !reached.contains_key(&address)) else {
            continue;
        };
        reached.insert(address, instruction.end());
        match instruction.flow {
            Flow::Next | Flow::Call(_) => pending.push(instruction.end()),
            Flow::Branch(target) => pending.extend([instruction.end(), target]),
            Flow::Jump(Some(target)) => pending.push(target),
            Flow::Jump(None) => may_go_anywhere = true,
            Flow::Return | Flow::Trap => {}
        }
    }
    // A debug file has no code to go by.
    if reached.is_empty() {
        return room.end;
    }
    let mut end = room.start;
    for (&start, &after) in &reached {
        let between = from(end).and_then(|bytes| bytes.get(..start.checked_sub(end)? as usize));
        if decode_all(arch, between.unwrap_or_default(), end).any(|one| one.class != Class::Nop) {
            break;
        }
        end = end.max(after);
    }
    let is_foreign = || {
        decode_all(arch, from(end).unwrap_or_default(), end).any(|instruction| {
            match instruction.flow {
                Flow::Call(Some(target)) => (end..room.end).contains(&target),
                flow => flow == Flow::Return && !may_go_anywhere,
            }
        })
    };
    if is_stripped || is_foreign() { end } else { room.end }
}
