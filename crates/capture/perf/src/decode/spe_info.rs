//! What perf.data says about the SPE units that wrote its packets.

use coreglass_memory::spe::Sources;

/// The words of an `AUXTRACE_INFO` record of SPE's.
pub struct SpeInfo {
    /// The type of the PMU.
    pub kind: u32,
    /// Each CPU's number and `MIDR_EL1`. Older versions of perf list none.
    cpus: Vec<(u64, u64)>,
}

impl SpeInfo {
    /// The first layout has two words. The second has its version, its size, the type and a count
    /// of CPUs, each with a magic number, its own number, a count of further words, and those.
    pub fn read(words: &[u64]) -> Option<Self> {
        let (kind, mut rest) = match *words {
            [kind, _] => (kind, &[][..]),
            [_, size, kind, ..] => (kind, words.get(size as usize..).unwrap_or_default()),
            _ => return None,
        };
        let mut cpus = Vec::new();
        while let [_magic, cpu, count, cpu_id, ..] = *rest {
            cpus.push((cpu, cpu_id));
            rest = rest.get((count as usize).saturating_add(3)..).unwrap_or_default();
        }
        Some(Self { kind: kind as u32, cpus })
    }

    /// The codes of one CPU's packets, or of a thread's. `first_cpu_id` is from the file's header,
    /// and on a machine with several kinds of core may be that of one without SPE.
    pub fn sources(&self, cpu: Option<u32>, first_cpu_id: Option<u64>) -> Sources {
        if self.cpus.is_empty() {
            return Sources::of_all(first_cpu_id);
        }
        let is_meant = |&&(number, _): &&(u64, u64)| cpu.is_none_or(|cpu| number == u64::from(cpu));
        Sources::of_all(self.cpus.iter().filter(is_meant).map(|&(_, cpu_id)| cpu_id))
    }
}
