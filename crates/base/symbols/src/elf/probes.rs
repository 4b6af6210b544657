//! LLVM's pseudo probes, which `-fpseudo-probe-for-profiling` leaves in a file. Each marks where a block or a
//! call of the unoptimised code has come to be, so counts fit the compiler's own graph, which lines cannot.
//!
//! `llvm/MC/MCPseudoProbe.h` gives the layout of both sections.

use foldhash::HashMap;
use gimli::{LittleEndian, Reader};

use super::Binary;
use super::declarations::Slice;

/// Of a probe's byte of flags: its kind, which is 0 for a block.
const KIND: u8 = 0x0f;
/// It is no probe, but names the symbol from which addresses count.
const SENTINEL: u8 = 0x20;
const HAS_DISCRIMINATOR: u8 = 0x40;
/// Its address counts from that of the one before.
const IS_RELATIVE: u8 = 0x80;
/// More inlining than this is a damaged file.
const DEEPEST: usize = 256;

/// One copy of a block or of a call.
pub struct Probe {
    /// Its number in its function.
    pub index: u32,
    /// That of an instruction in the block, or of the call.
    pub address: u64,
    /// It is of a call.
    pub is_call: bool,
}

/// A function, or a copy of one that is inlined.
pub struct Probed {
    /// The compiler's name for it.
    pub name: String,
    /// That of its graph, by which the compiler knows that a profile is still of this code.
    pub checksum: u64,
    /// Those of its own code.
    pub probes: Vec<Probe>,
    /// By the index of the call that each has replaced.
    pub inlined: Vec<(u32, Probed)>,
}

struct Decoder<'a> {
    rest: Slice<'a>,
    /// By GUID, which is half of the MD5 of a name: each function's name and checksum, and each symbol's address.
    described: HashMap<u64, (String, u64)>,
    starts: HashMap<u64, u64>,
    address: u64,
}

impl Decoder<'_> {
    fn function(&mut self, depth: usize) -> Option<Probed> {
        let guid = self.rest.read_u64().ok().filter(|_| depth < DEEPEST)?;
        let (probe_count, inlined_count) =
            (self.rest.read_uleb128().ok()?, self.rest.read_uleb128().ok()?);
        if depth == 0 {
            self.count_from(guid);
        }
        let mut probes = Vec::new();
        for _ in 0..probe_count {
            let (index, flags) = (self.rest.read_uleb128_u32().ok()?, self.rest.read_u8().ok()?);
            self.address = match flags & IS_RELATIVE {
                0 => self.rest.read_u64().ok()?,
                _ => self.address.wrapping_add_signed(self.rest.read_sleb128().ok()?),
            };
            if flags & HAS_DISCRIMINATOR != 0 {
                self.rest.skip_leb128().ok()?;
            }
            match flags & SENTINEL {
                0 => {
                    probes.push(Probe { index, address: self.address, is_call: flags & KIND != 0 })
                }
                _ => self.count_from(self.address),
            }
        }
        let inlined = (0..inlined_count)
            .map(|_| Some((self.rest.read_uleb128_u32().ok()?, self.function(depth + 1)?)));
        let inlined = inlined.collect::<Option<_>>()?;
        let (name, checksum) = self.described.get(&guid).cloned().unwrap_or_default();
        Some(Probed { name, checksum, probes, inlined })
    }

    /// The probes of a function that the linker has dropped go where there is no code.
    fn count_from(&mut self, guid: u64) {
        self.address = self.starts.get(&guid).copied().unwrap_or(1 << 63);
    }
}

impl Binary {
    /// The functions that have pseudo probes. One that is in several pieces comes once for each.
    pub fn probes(&self) -> Vec<Probed> {
        let [Some((_, probes)), Some((_, descriptions))] =
            [".pseudo_probe", ".pseudo_probe_desc"].map(|name| self.section(name, true))
        else {
            return Vec::new();
        };
        let mut rest = Slice::new(&descriptions, LittleEndian);
        let described = std::iter::from_fn(|| {
            let (guid, checksum, length) =
                (rest.read_u64().ok()?, rest.read_u64().ok()?, rest.read_uleb128().ok()?);
            Some((
                guid,
                (rest.split(length as usize).ok()?.to_string_lossy().into_owned(), checksum),
            ))
        });
        let guid = |name: &str| Some(u128::from_le_bytes(md5::compute(name).0) as u64);
        let starts =
            self.functions_where(guid).into_iter().map(|(guid, bounds)| (guid, bounds.start));
        let mut decoder = Decoder {
            rest: Slice::new(&probes, LittleEndian),
            described: described.collect(),
            starts: starts.collect(),
            address: 0,
        };
        std::iter::from_fn(|| decoder.function(0)).collect()
    }
}
