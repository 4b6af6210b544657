//! x86-64's registers as the protocol has them: the general ones, x87's and SSE's.

use std::ops::Range;

use coreglass_control::Error;
use coreglass_model::bytes::hex;

use super::{Failure, Reply, Server, needed, ok};
use crate::Subject;
use crate::wire::from_hex;

/// Each with its word in the kernel's `user_regs_struct`.
#[rustfmt::skip]
const GENERAL: [(&str, usize); 24] = [
    ("rax", 10), ("rbx", 5), ("rcx", 11), ("rdx", 12), ("rsi", 13), ("rdi", 14), ("rbp", 4), ("rsp", 19),
    ("r8", 9), ("r9", 8), ("r10", 7), ("r11", 6), ("r12", 3), ("r13", 2), ("r14", 1), ("r15", 0),
    ("rip", 16), ("eflags", 18), ("cs", 17), ("ss", 20), ("ds", 23), ("es", 24), ("fs", 25), ("gs", 26),
];
/// Each with its bytes in the area of `fxsave`. That has the tags in brief, which is what is shown.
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
/// Where the kernel's two sets are in a [`Bank`].
const FLOAT: usize = 27 * 8;
const RIP: Range<usize> = 16 * 8..17 * 8;
const CALL_NUMBER: Range<usize> = 15 * 8..16 * 8;

type Bank = Vec<u8>;

struct Register {
    feature: &'static str,
    name: String,
    kind: &'static str,
    size: usize,
    /// In a [`Bank`]. It may be shorter than `size`.
    place: Range<usize>,
}

fn all() -> Vec<Register> {
    let new = |feature, name: &str, kind, size, place| Register {
        feature,
        name: name.into(),
        kind,
        size,
        place,
    };
    let word = |feature, (name, index): (&str, usize)| {
        let (kind, size) = match name {
            "rip" => ("code_ptr", 8),
            "rbp" | "rsp" => ("data_ptr", 8),
            _ if name.starts_with('r') || name.contains('_') => ("int64", 8),
            _ => ("int32", 4),
        };
        new(feature, name, kind, size, 8 * index..8 * index + size)
    };
    let float = |at: usize, size: usize| FLOAT + at..FLOAT + at + size;
    let mut registers = Vec::from_iter(GENERAL.map(|name| word("core", name)));
    registers.extend((0..8).map(|index| {
        new("core", &format!("st{index}"), "i387_ext", 10, float(32 + 16 * index, 10))
    }));
    registers.extend(
        X87_STATE
            .map(|(name, bytes)| new("core", name, "int32", 4, float(bytes.start, bytes.len()))),
    );
    registers.extend((0..16).map(|index| {
        new("sse", &format!("xmm{index}"), "vec128", 16, float(160 + 16 * index, 16))
    }));
    registers.push(new("sse", "mxcsr", "int32", 4, float(24, 4)));
    registers.extend([
        word("linux", ("orig_rax", 15)),
        word("segments", ("fs_base", 21)),
        word("segments", ("gs_base", 22)),
    ]);
    registers
}

/// The target description.
pub fn description() -> String {
    let lanes = [
        ("v4_float", "ieee_single", 4),
        ("v2_double", "ieee_double", 2),
        ("v16_int8", "int8", 16),
        ("v8_int16", "int16", 8),
        ("v4_int32", "int32", 4),
        ("v2_int64", "int64", 2),
    ];
    let vectors =
        String::from_iter(lanes.map(|(id, kind, count)| {
            format!(r#"<vector id="{id}" type="{kind}" count="{count}"/>"#)
        }));
    let fields =
        String::from_iter(lanes.map(|(id, ..)| format!(r#"<field name="{id}" type="{id}"/>"#)));
    let mut text = String::from(
        r#"<?xml version="1.0"?><target version="1.0"><architecture>i386:x86-64</architecture><osabi>GNU/Linux</osabi>"#,
    );
    for registers in all().chunk_by(|a, b| a.feature == b.feature) {
        text += &format!(r#"<feature name="org.gnu.gdb.i386.{}">"#, registers[0].feature);
        if registers[0].feature == "sse" {
            text += &format!(
                r#"{vectors}<union id="vec128">{fields}<field name="uint128" type="uint128"/></union>"#
            );
        }
        text.extend(registers.iter().map(|register| {
            format!(
                r#"<reg name="{}" bitsize="{}" type="{}"/>"#,
                register.name,
                8 * register.size,
                register.kind
            )
        }));
        text += "</feature>";
    }
    text + "</target>"
}

impl Server {
    pub(super) fn register_request(&mut self, text: &str) -> Reply {
        let (text, tid) = match text.split_once(";thread:") {
            Some((text, thread)) => (text, self.existing_thread(thread.trim_end_matches(';'))?),
            None => (text, self.selected.0),
        };
        let (kind, rest) = text.split_at(1);
        let (number, digits) = rest.split_once('=').unwrap_or((rest, rest));
        let all = all();
        let chosen = match kind {
            "g" | "G" => &all[..],
            _ => needed(
                usize::from_str_radix(number, 16).ok().and_then(|index| all.get(index..=index)),
            )?,
        };
        if let "g" | "p" = kind {
            return Ok(self.read_registers(tid, chosen)?.into());
        }
        let bytes = needed(from_hex(digits).filter(|bytes| {
            bytes.len() == chosen.iter().map(|register| register.size).sum::<usize>()
        }))?;
        let (mut bank, mut rest) = (self.bank(tid)?, &bytes[..]);
        let before = bank[RIP].to_vec();
        for register in chosen {
            bank[register.place.clone()].copy_from_slice(&rest[..register.place.len()]);
            rest = &rest[register.size..];
        }
        // Or the kernel would step a thread that is in a system call back from its new place.
        if kind == "P" && bank[RIP] != before {
            bank[CALL_NUMBER].fill(0xff);
        }
        let session = self.subject.session()?;
        let mut general = session.registers(tid)?;
        general
            .0
            .0
            .iter_mut()
            .zip(bank.as_chunks().0)
            .for_each(|(word, &bytes)| *word = u64::from_le_bytes(bytes));
        session.set_registers(tid, general)?;
        Ok(session.float_registers(tid, Some(bank[FLOAT..].into())).map(|_| ok(()))?)
    }

    fn read_registers(&mut self, tid: u32, chosen: &[Register]) -> Result<String, Failure> {
        if let Subject::Recorded(replay, _) = &self.subject {
            let address = replay.last_address(tid).ok_or(Error::NoSuchThread(tid))?;
            let digits = |register: &Register| {
                if register.place == RIP {
                    hex(&address.to_le_bytes())
                } else {
                    "xx".repeat(register.size)
                }
            };
            return Ok(chosen.iter().map(digits).collect());
        }
        let bank = self.bank(tid)?;
        Ok(chosen
            .iter()
            .map(|register| {
                hex(&bank[register.place.clone()])
                    + &"00".repeat(register.size - register.place.len())
            })
            .collect())
    }

    fn bank(&mut self, tid: u32) -> Result<Bank, Failure> {
        let session = self.subject.session()?;
        let general = session.registers(tid)?.0.0.into_iter().flat_map(u64::to_le_bytes);
        Ok(general.chain(session.float_registers(tid, None)?).collect())
    }
}
