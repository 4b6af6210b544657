//! x86-64's registers as the protocol describes them, and where the kernel has each.

use std::ops::Range;

/// Each with its word in the kernel's `user_regs_struct`.
#[rustfmt::skip]
const GENERAL: [(&str, usize); 24] = [
    ("rax", 10), ("rbx", 5), ("rcx", 11), ("rdx", 12), ("rsi", 13), ("rdi", 14), ("rbp", 4), ("rsp", 19),
    ("r8", 9), ("r9", 8), ("r10", 7), ("r11", 6), ("r12", 3), ("r13", 2), ("r14", 1), ("r15", 0),
    ("rip", 16), ("eflags", 18), ("cs", 17), ("ss", 20), ("ds", 23), ("es", 24), ("fs", 25), ("gs", 26),
];
/// Each with its bytes in the area of `fxsave`. That has the tags in brief.
const X87_STATE: [(&str, Range<usize>); 8] = [
    ("fctrl", 0..2),
    ("fstat", 2..4),
    ("ftag", 4..5),
    ("fiseg", 12..16),
    ("fioff", 8..12),
    ("foseg", 20..24),
    ("fooff", 16..20),
    ("fop", 6..8),
];
/// A *bank* has the kernel's general registers, and from here the area of `xsave`.
pub const FLOAT: usize = 27 * 8;

/// The flags that have names, by their bits.
const EFLAGS: &str = "CF  PF  AF  ZF SF TF IF DF OF   NT  RF VM AC VIF VIP ID";
const MXCSR: &str = "IE DE ZE OE UE PE DAZ IM DM ZM OM UM PM   FZ";

pub struct Register {
    feature: &'static str,
    pub name: String,
    kind: &'static str,
    pub size: usize,
    /// In a bank. It may be shorter than `size`.
    pub place: Range<usize>,
    /// The part of the area of `xsave` that has it, if any does.
    pub component: Option<u32>,
}

/// Where this CPU's `xsave` puts AVX's upper halves, and AVX-512's masks, upper halves and further registers.
fn extensions() -> [Option<(u32, usize)>; 4] {
    #[cfg(target_arch = "x86_64")]
    return [2, 5, 6, 7].map(|component| {
        let is_there = if component == 2 {
            is_x86_feature_detected!("avx")
        } else {
            is_x86_feature_detected!("avx512f")
        };
        is_there.then(|| (component, std::arch::x86_64::__cpuid_count(0xd, component).ebx as usize))
    });
    #[cfg(not(target_arch = "x86_64"))]
    [None; 4]
}

/// In the protocol's order.
pub fn all() -> Vec<Register> {
    let word = |feature, (name, index): (&str, usize)| {
        let (kind, size) = match name {
            "rip" => ("code_ptr", 8),
            "rbp" | "rsp" => ("data_ptr", 8),
            "eflags" => ("i386_eflags", 4),
            _ if name.starts_with('r') || name.contains('_') => ("int64", 8),
            _ => ("int32", 4),
        };
        Register {
            feature,
            name: name.into(),
            kind,
            size,
            place: 8 * index..8 * index + size,
            component: None,
        }
    };
    let saved =
        |feature, name: &str, kind, size, (component, bytes): (u32, Range<usize>)| Register {
            feature,
            name: name.into(),
            kind,
            size,
            place: FLOAT + bytes.start..FLOAT + bytes.end,
            component: Some(component),
        };
    // The registers whose names are `pattern` with these numbers, which lie `stride` bytes apart.
    let row = |feature,
               pattern: &'static str,
               numbers: Range<usize>,
               (kind, size),
               (component, start): (u32, usize),
               stride| {
        numbers.enumerate().map(move |(index, number)| {
            let at = start + index * stride;
            saved(
                feature,
                &pattern.replace('#', &number.to_string()),
                kind,
                size,
                (component, at..at + size),
            )
        })
    };
    let mut registers = Vec::from_iter(GENERAL.map(|name| word("core", name)));
    registers.extend(row("core", "st#", 0..8, ("i387_ext", 10), (0, 32), 16));
    registers.extend(X87_STATE.map(|(name, bytes)| saved("core", name, "int32", 4, (0, bytes))));
    registers.extend(row("sse", "xmm#", 0..16, ("vec128", 16), (1, 160), 16));
    registers.push(saved("sse", "mxcsr", "i386_mxcsr", 4, (1, 24..28)));
    registers.extend([
        word("linux", ("orig_rax", 15)),
        word("segments", ("fs_base", 21)),
        word("segments", ("gs_base", 22)),
    ]);
    let [halves, masks, upper, further] = extensions();
    registers.extend(
        halves.into_iter().flat_map(|at| row("avx", "ymm#h", 0..16, ("uint128", 16), at, 16)),
    );
    if let (Some(masks), Some(upper), Some((component, further))) = (masks, upper, further) {
        registers.extend(row("avx512", "xmm#", 16..32, ("vec128", 16), (component, further), 64));
        registers.extend(row(
            "avx512",
            "ymm#h",
            16..32,
            ("uint128", 16),
            (component, further + 16),
            64,
        ));
        registers.extend(row("avx512", "k#", 0..8, ("uint64", 8), masks, 8));
        registers.extend(row("avx512", "zmm#h", 0..16, ("v2ui128", 32), upper, 32));
        registers.extend(row(
            "avx512",
            "zmm#h",
            16..32,
            ("v2ui128", 32),
            (component, further + 32),
            64,
        ));
    }
    registers
}

fn flags(id: &str, names: &str) -> String {
    let named = names.split(' ').enumerate().filter(|(_, name)| !name.is_empty());
    let fields =
        named.map(|(bit, name)| format!(r#"<field name="{name}" start="{bit}" end="{bit}"/>"#));
    format!(r#"<flags id="{id}" size="4">{}</flags>"#, String::from_iter(fields))
}

/// The target description. A debugger that `has_halves` knows of 16-bit floating point.
pub fn description(has_halves: bool) -> String {
    let lanes = [
        ("v8_bfloat16", "bfloat16", 8),
        ("v8_half", "ieee_half", 8),
        ("v4_float", "ieee_single", 4),
        ("v2_double", "ieee_double", 2),
        ("v16_int8", "int8", 16),
        ("v8_int16", "int16", 8),
        ("v4_int32", "int32", 4),
        ("v2_int64", "int64", 2),
    ];
    let lanes = &lanes[if has_halves { 0 } else { 2 }..];
    let vector = |&(id, kind, count): &(&str, &str, u8)| {
        format!(r#"<vector id="{id}" type="{kind}" count="{count}"/>"#)
    };
    let fields = String::from_iter(
        lanes.iter().map(|(id, ..)| format!(r#"<field name="{id}" type="{id}"/>"#)),
    );
    let vectors = String::from_iter(lanes.iter().chain(&[("v2ui128", "uint128", 2)]).map(vector))
        + &format!(r#"<union id="vec128">{fields}<field name="uint128" type="uint128"/></union>"#);
    let mut text = String::from(
        r#"<?xml version="1.0"?><target version="1.0"><architecture>i386:x86-64</architecture><osabi>GNU/Linux</osabi>"#,
    );
    for registers in all().chunk_by(|a, b| a.feature == b.feature) {
        let types = match registers[0].feature {
            "core" => flags("i386_eflags", EFLAGS),
            "sse" => vectors.clone() + &flags("i386_mxcsr", MXCSR),
            "avx512" => vectors.clone(),
            _ => String::new(),
        };
        text += &format!(r#"<feature name="org.gnu.gdb.i386.{}">{types}"#, registers[0].feature);
        for Register { name, size, kind, .. } in registers {
            let more = match &**name {
                // LLDB finds thread-local variables by it.
                "fs_base" => r#" generic="tp""#,
                "mxcsr" => r#" group="vector""#,
                _ if X87_STATE.iter().any(|(own, _)| own == name) => r#" group="float""#,
                _ => "",
            };
            text += &format!(r#"<reg name="{name}" bitsize="{}" type="{kind}"{more}/>"#, 8 * size);
        }
        text += "</feature>";
    }
    text + "</target>"
}
