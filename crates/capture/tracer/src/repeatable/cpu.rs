//! A made-up CPU for `cpuid` and `xgetbv` to tell of, so that a program picks the same code on any machine.
//!
//! It has the features of one of the x86-64 psABI's levels and no others. It calls itself Intel's, as the C library
//! reads the sizes of caches only from vendors that it knows. The leaves are in Intel's manual, under `CPUID`.

use std::ops::BitOr;

use coreglass_linux::procfs::Procfs;

/// One of the psABI's levels. Each has all that the one before has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// SSE4.2.
    V2,
    /// AVX2.
    V3,
    /// AVX-512.
    V4,
}

/// The register of a leaf that has a feature's bit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Word {
    FirstEcx,
    SeventhEbx,
    ExtendedEcx,
}

/// Each with its name in `/proc/cpuinfo`.
const FEATURES: [(Level, &str, Word, u32); 21] = {
    use Level::{V2, V3, V4};
    use Word::{ExtendedEcx, FirstEcx, SeventhEbx};
    [
        (V2, "pni", FirstEcx, 0),
        (V2, "ssse3", FirstEcx, 9),
        (V2, "cx16", FirstEcx, 13),
        (V2, "sse4_1", FirstEcx, 19),
        (V2, "sse4_2", FirstEcx, 20),
        (V2, "popcnt", FirstEcx, 23),
        (V2, "lahf_lm", ExtendedEcx, 0),
        (V3, "fma", FirstEcx, 12),
        (V3, "movbe", FirstEcx, 22),
        (V3, "xsave", FirstEcx, 26),
        (V3, "avx", FirstEcx, 28),
        (V3, "f16c", FirstEcx, 29),
        (V3, "bmi1", SeventhEbx, 3),
        (V3, "avx2", SeventhEbx, 5),
        (V3, "bmi2", SeventhEbx, 8),
        (V3, "abm", ExtendedEcx, 5),
        (V4, "avx512f", SeventhEbx, 16),
        (V4, "avx512dq", SeventhEbx, 17),
        (V4, "avx512cd", SeventhEbx, 28),
        (V4, "avx512bw", SeventhEbx, 30),
        (V4, "avx512vl", SeventhEbx, 31),
    ]
};
/// The kernel has turned `xsave` on.
const OSXSAVE: u32 = 1 << 27;
/// Those of every x86-64 CPU: x87, `rdtsc`, `cmpxchg8b`, `cmov`, `clflush`, MMX, `fxsave`, SSE and SSE2.
const BASELINE: u32 = 1 | 1 << 4 | 1 << 8 | 1 << 15 | 1 << 19 | 0xf << 23;
/// `syscall`, the no-execute bit and 64-bit mode.
const EXTENDED_BASELINE: u32 = 1 << 11 | 1 << 20 | 1 << 29;
/// Each one's type (data, instructions or both), level, ways and KiB. Lines have 64 bytes.
const LEAF_CACHES: [[u32; 4]; 4] = [[1, 1, 8, 32], [2, 1, 8, 32], [3, 2, 8, 256], [3, 3, 16, 8192]];
const XSAVE_LEAF: u32 = 0xd;
const EXTENDED: u32 = 0x8000_0000;

impl Level {
    /// The caches that each tells of, as `--cache` has them.
    pub const CACHES: &str = "32K:8,256K:8,8M:16,i1=32K:8,line=64";

    /// The psABI's name.
    pub fn name(self) -> &'static str {
        ["x86-64-v2", "x86-64-v3", "x86-64-v4"][self as usize]
    }

    fn features(self) -> impl Iterator<Item = (Level, &'static str, Word, u32)> {
        FEATURES.into_iter().filter(move |feature| feature.0 <= self)
    }

    /// A feature of it that this machine lacks.
    pub fn missing_feature(self, procfs: &Procfs) -> Option<&'static str> {
        let flags = procfs.cpu_info("flags").unwrap_or_default();
        self.features()
            .map(|feature| feature.1)
            .find(|&name| !flags.split(' ').any(|flag| flag == name))
    }

    fn bits(self, word: Word) -> u32 {
        self.features()
            .filter(|feature| feature.2 == word)
            .map(|feature| 1 << feature.3)
            .fold(0, BitOr::bitor)
    }

    /// What `xgetbv` gives: the kinds of register that the kernel saves.
    pub(crate) fn saved_registers(self) -> u32 {
        [0x03, 0x07, 0xe7][self as usize]
    }

    /// What `cpuid` gives in EAX, EBX, ECX and EDX.
    pub(crate) fn cpuid(self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let text = |text: &str, at: usize| {
            u32::from_le_bytes(std::array::from_fn(|index| {
                text.as_bytes().get(4 * at + index).copied().unwrap_or(0)
            }))
        };
        let has_xsave = self >= Self::V3;
        match (leaf, subleaf) {
            (0, _) => {
                let [ebx, edx, ecx] = [0, 1, 2].map(|at| text("GenuineIntel", at));
                [XSAVE_LEAF, ebx, ecx, edx]
            }
            (1, _) => {
                // Nehalem, Haswell and Skylake's server.
                let model = [0x106a5, 0x306c3, 0x50654][self as usize];
                [
                    model,
                    8 << 8 | 1 << 16,
                    self.bits(Word::FirstEcx) | if has_xsave { OSXSAVE } else { 0 },
                    BASELINE,
                ]
            }
            // It says to ask leaf 4.
            (2, _) => [0xff01, 0, 0, 0],
            (4, 0..4) => {
                let [kind, level, ways, kib] = LEAF_CACHES[subleaf as usize];
                [kind | level << 5 | 1 << 8, (ways - 1) << 22 | 63, kib * 1024 / 64 / ways - 1, 0]
            }
            (7, 0) => [0, self.bits(Word::SeventhEbx), 0, 0],
            // The real `xsave` still writes where this machine has each kind of register, and needs room for all.
            (XSAVE_LEAF, 0) if has_xsave => {
                let size = own_cpuid(leaf, 0)[1];
                [self.saved_registers(), size, size, 0]
            }
            (XSAVE_LEAF, 2..8) if has_xsave && self.saved_registers() >> subleaf & 1 == 1 => {
                own_cpuid(leaf, subleaf)
            }
            (EXTENDED, _) => [EXTENDED + 8, 0, 0, 0],
            (0x8000_0001, _) => [0, 0, self.bits(Word::ExtendedEcx), EXTENDED_BASELINE],
            (0x8000_0002..=0x8000_0004, _) => std::array::from_fn(|index| {
                text(self.name(), 4 * (leaf - EXTENDED - 2) as usize + index)
            }),
            // The second level's KiB, ways and line.
            (0x8000_0006, _) => [0, 0, LEAF_CACHES[2][3] << 16 | 6 << 12 | 64, 0],
            // The bits of a virtual address and of a physical one.
            (0x8000_0008, _) => [48 << 8 | 39, 0, 0, 0],
            _ => [0; 4],
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn own_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let found = std::arch::x86_64::__cpuid_count(leaf, subleaf);
    [found.eax, found.ebx, found.ecx, found.edx]
}

#[cfg(not(target_arch = "x86_64"))]
fn own_cpuid(_: u32, _: u32) -> [u32; 4] {
    [0; 4]
}
