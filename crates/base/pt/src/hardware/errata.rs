//! The known faults of Intel's CPUs in writing packets, by the names in its specification updates.

use coreglass_model::event::Processor;

/// Those that a CPU has.
///
/// Two more need no flag, as any packet is taken after an overflow: SKD010, where the FUP after it
/// is missing, and APL11, where a TIP.PGD follows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Errata {
    /// A sync point may give an address although tracing is off.
    pub bdm70: bool,
    /// The last branch before a transaction aborts may be given a wrong target.
    pub bdm64: bool,
    /// An overflow may take the place of all but the first byte of a CYC.
    pub skd007: bool,
    /// Entering a virtual machine may be written as if it had been interrupted.
    pub skd022: bool,
    /// A direct branch out of the address filter may not give its target.
    pub skl014: bool,
    /// A CYC may be dropped before a sync point.
    pub skl168: bool,
    /// In a virtual machine, a TMA may be wrong and a byte too long.
    pub skz84: bool,
    /// An overflow may be followed by an address although tracing is off.
    pub apl12: bool,
}

impl Errata {
    /// None, for a CPU that is unknown.
    pub fn of(processor: &Processor) -> Self {
        let none = Self::default();
        let core = Self { bdm70: true, skd022: true, ..none };
        match (processor.family, processor.model) {
            // Broadwell.
            (6, 0x3d | 0x47 | 0x4f | 0x56) => Self { bdm70: true, bdm64: true, ..none },
            // Skylake to Comet Lake.
            (6, 0x4e | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6) => {
                Self { skd007: true, skl014: true, skl168: true, ..core }
            }
            // Cannon Lake to Rocket Lake.
            (6, 0x66 | 0x7d | 0x7e | 0x8c | 0x8d | 0xa7 | 0xa8) => Self { skl014: true, ..core },
            // Servers: Skylake and Ice Lake, then from Sapphire Rapids.
            (6, 0x55 | 0x6a | 0x6c) => Self { skl014: true, skz84: true, ..core },
            (6, 0x8f | 0xad | 0xae | 0xcf) | (19, _) => Self { skz84: true, ..core },
            // Goldmont, and the later small cores.
            (6, 0x5c | 0x5f) => Self { apl12: true, ..none },
            (0, _) | (6, 0x7a | 0x86 | 0x96 | 0x9c | 0xaf | 0xb6 | 0xdd) => none,
            _ => core,
        }
    }
}
