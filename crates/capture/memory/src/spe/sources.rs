//! What the code in a load's source packet means. The architecture leaves that to each CPU.

use coreglass_model::event::Level;

/// A set of source codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sources {
    /// Only a record's events can tell its level.
    #[default]
    Unknown,
    /// Those that Arm's own recent cores share.
    Common,
    /// Ampere's.
    AmpereOne,
    /// HiSilicon's.
    Hip12,
}

const ARM: u64 = 0x41;
const HISILICON: u64 = 0x48;
const NVIDIA: u64 = 0x4e;
const MICROSOFT: u64 = 0x6d;
const AMPERE: u64 = 0xc0;

impl Sources {
    /// Those of a CPU, by its `MIDR_EL1`.
    pub fn of_cpu(cpu_id: u64) -> Self {
        match (cpu_id >> 24 & 0xff, cpu_id >> 4 & 0xfff) {
            // Neoverse N1, N2, N3, V1, V2 and V3.
            (ARM, 0xd0c | 0xd49 | 0xd8e | 0xd40 | 0xd4f | 0xd84)
            // Cortex-X1, X1C, X3, X4 and X925.
            | (ARM, 0xd44 | 0xd4c | 0xd4e | 0xd82 | 0xd85)
            // Cortex-A78C, A715, A720, A720AE and A725.
            | (ARM, 0xd4b | 0xd4d | 0xd81 | 0xd89 | 0xd87)
            // Olympus, and Cobalt 100, which is a Neoverse N2.
            | (NVIDIA, 0x010)
            | (MICROSOFT, 0xd49) => Self::Common,
            (AMPERE, 0xac4) => Self::AmpereOne,
            (HISILICON, 0xd06) => Self::Hip12,
            _ => Self::Unknown,
        }
    }

    /// For records that may be from any of these CPUs.
    pub fn of_all(cpu_ids: impl IntoIterator<Item = u64>) -> Self {
        let agreed = |so_far, next| if so_far == next { so_far } else { Self::Unknown };
        cpu_ids.into_iter().map(Self::of_cpu).reduce(agreed).unwrap_or_default()
    }

    /// What served a load, and whether another core had to give up the line.
    pub(super) fn meaning(self, code: u64) -> Option<(Level, bool)> {
        use Sources::{AmpereOne, Common, Hip12};
        Some(match (self, code) {
            (Common, 0) | (AmpereOne, 8) | (Hip12, 18) => (Level::L1, false),
            (Common, 8) | (AmpereOne, 9) | (Hip12, 16) => (Level::L2, false),
            (Common, 9) | (AmpereOne, 0) | (Hip12, 0 | 1 | 17) => (Level::L2, true),
            (Common, 11) | (AmpereOne, 3) | (Hip12, 2) => (Level::L3, false),
            (Common, 10 | 12) | (Hip12, 3..=5) => (Level::L3, true),
            (Common, 13) | (AmpereOne, 5) => (Level::Remote, true),
            (Common, 14) | (AmpereOne, 7) | (Hip12, 8) => (Level::LocalRam, false),
            (Hip12, 6 | 7) => (Level::RemoteCache, true),
            (Hip12, 9) => (Level::RemoteRam, false),
            (Hip12, 13) => (Level::Io, false),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_may_run_on_unlike_cpus_gets_no_codes() {
        let [a720, x4, a78] = [0x410f_d811, 0x410f_d821, 0x411f_d410];
        assert_eq!(Sources::of_all([a720, x4]), Sources::Common);
        assert_eq!(Sources::of_all([a720, a78, x4]), Sources::Unknown);
    }
}
