//! Finds the code whose stores the plugin must report.

use std::ops::Range;

use coreglass_isa::Flow;
use coreglass_model::order::Order;
use coreglass_symbols::elf::{Binary, LineReader};

use super::description::Description;

/// A caller stores what a function has returned within so many bytes of code.
const AFTER_CALL: u64 = 24;

/// In order, and with no overlaps.
pub fn watched(
    description: &Description,
    binary: &Binary,
    reader: &mut LineReader,
) -> Vec<Range<u64>> {
    let mut all =
        [kernel_code(description, binary, reader), after_makers(description, binary)].concat();
    all.order_by_key(|range| range.start);
    all.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        earlier.end = if touches { earlier.end.max(later.end) } else { earlier.end };
        touches
    });
    all
}

/// Where the firmware stores the handles of new objects, whose variables give those their names.
fn after_makers(description: &Description, binary: &Binary) -> Vec<Range<u64>> {
    let is_maker = |name: &str| description.words("makers").any(|start| name.starts_with(start));
    let makers = binary.functions_where(|name| is_maker(name).then_some(()));
    // A Thumb function's symbol is odd.
    let makes = |target: u64| makers.iter().any(|(_, range)| range.start & !1 == target);
    let mut places = Vec::new();
    for (_, range) in binary.functions_where(|_| (!makers.is_empty()).then_some(())) {
        let start = range.start & !1;
        let (arch, code) =
            (binary.arch_at(start).unwrap_or(binary.arch()), binary.code(start..range.end & !1));
        let calls = coreglass_isa::decode_all(arch, code, start).filter(
            |instruction| matches!(instruction.flow, Flow::Call(Some(target)) if makes(target)),
        );
        places.extend(calls.map(|call| call.end()..call.end().saturating_add(AFTER_CALL)));
    }
    places
}

/// All code but that which is known not to be the kernel's. Assembly may have no lines, and the
/// kernel's functions may be inlined anywhere.
fn kernel_code(
    description: &Description,
    binary: &Binary,
    reader: &mut LineReader,
) -> Vec<Range<u64>> {
    let sources = Vec::from_iter(description.words("sources").map(|start| format!("/{start}")));
    let is_kernels = |file: &str| {
        let path = format!("/{file}");
        file.is_empty() || sources.iter().any(|start| path.contains(start))
    };
    // These often have no lines either, and may make most of a program's stores.
    let is_bulk = |name: &str| name.trim_start_matches("__aeabi_").starts_with("mem").then_some(());
    let bulk = binary.functions_where(is_bulk);
    let mut code = Vec::new();
    for (segment, _) in binary.code_segments() {
        let rows = reader.rows(segment.clone()).into_iter();
        let others = rows.filter(|row| !is_kernels(&row.source.file)).map(|row| row.range);
        let bulk = bulk.iter().map(|(_, range)| range.clone());
        let mut others =
            Vec::from_iter(others.chain(bulk.filter(|range| segment.contains(&range.start))));
        others.order_by_key(|range| range.start);
        let mut start = segment.start;
        for other in others.into_iter().chain(Some(segment.end..segment.end)) {
            code.extend((start < other.start).then_some(start..other.start));
            start = start.max(other.end);
        }
    }
    code
}
