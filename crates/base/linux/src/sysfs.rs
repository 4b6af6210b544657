//! What `/sys` says about CPUs and their performance monitoring units.

use std::fs;
use std::path::{Path, PathBuf};

use crate::perf::abi::Attr;

/// More than the kernel supports, which bounds the work that a wrong list can cause.
const MAX_CPUS: u32 = 1 << 16;

/// A mounted sys file system.
#[derive(Clone, Debug)]
pub struct Sysfs(pub PathBuf);

impl Default for Sysfs {
    fn default() -> Self {
        Self("/sys".into())
    }
}

impl Sysfs {
    /// The CPUs that are online. Where `/sys` is not mounted, those that we may run on.
    pub fn online_cpus(&self) -> Vec<u32> {
        read_cpu_list(&self.0.join("devices/system/cpu/online")).unwrap_or_else(|| {
            let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
            let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
            cpus.map(|cpu| cpu as u32).collect()
        })
    }

    /// Every source of perf events, in order of name.
    pub fn pmus(&self) -> Vec<Pmu> {
        let entries = fs::read_dir(self.0.join("bus/event_source/devices")).into_iter().flatten();
        let mut pmus: Vec<_> =
            entries.flatten().filter_map(|entry| Pmu::at(entry.path())).collect();
        pmus.sort_by(|a, b| a.name.cmp(&b.name));
        pmus
    }
}

/// A performance monitoring unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pmu {
    /// Such as `cpu`, `cpu_atom` or `ibs_op`.
    pub name: String,
    /// The `type` to open its events with.
    pub kind: u32,
    /// The CPUs that have it, where it says so, as one kind of core among several does.
    pub cpus: Option<Vec<u32>>,
    /// The CPUs to open it on, if it is not a core's own: one for each socket, or all that have it.
    pub cpumask: Option<Vec<u32>>,
    directory: PathBuf,
}

impl Pmu {
    fn at(directory: PathBuf) -> Option<Self> {
        Some(Self {
            name: directory.file_name()?.to_str()?.to_owned(),
            kind: read_trimmed(&directory.join("type"))?.parse().ok()?,
            cpus: read_cpu_list(&directory.join("cpus")),
            cpumask: read_cpu_list(&directory.join("cpumask")),
            directory,
        })
    }

    /// Whether it counts what CPU cores do, rather than caches, buses or software.
    pub fn is_core(&self) -> bool {
        self.name == "cpu" || self.cpus.is_some()
    }

    /// The highest `precise_ip` that it honours. Opening cannot tell, as Arm's PMUs ignore the field.
    pub fn max_precision(&self) -> u64 {
        self.capability("max_precise").unwrap_or(0)
    }

    /// A number in its `caps` folder.
    pub fn capability(&self, name: &str) -> Option<u64> {
        read_trimmed(&self.directory.join("caps").join(name))?.parse().ok()
    }

    /// One of its files, such as `caps/psb_periods`.
    pub fn text(&self, name: &str) -> Option<String> {
        read_trimmed(&self.directory.join(name))
    }

    /// The names of the events that it lists, in order.
    pub fn event_names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.directory.join("events")).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let describes_another = |name: &str| {
            [".scale", ".unit", ".per-pkg", ".snapshot"].iter().any(|suffix| name.ends_with(suffix))
        };
        names.retain(|name| !describes_another(name));
        names.sort();
        names
    }

    /// The terms of the event that it lists under `name`.
    pub fn terms(&self, name: &str) -> Option<String> {
        read_trimmed(&self.directory.join("events").join(name))
    }

    /// The event that it lists under `name`.
    pub fn event(&self, name: &str) -> Option<Attr> {
        self.encode(&self.terms(name)?)
    }

    /// The event for terms such as `event=0xc0,umask=1`, unless one is unknown or too large.
    /// Of two for one field, the later wins.
    pub fn encode(&self, terms: &str) -> Option<Attr> {
        let mut attr = Attr { kind: self.kind, ..Attr::default() };
        for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
            let (name, value) = term.split_once('=').unwrap_or((term, "1"));
            let value = match value.strip_prefix("0x") {
                Some(digits) => u64::from_str_radix(digits, 16).ok()?,
                None => value.parse().ok()?,
            };
            let format = read_trimmed(&self.directory.join("format").join(name))?;
            let (field, bits) = format.split_once(':')?;
            let positions = parse_list(bits)?;
            let word = match field {
                "config" => &mut attr.config,
                "config1" => &mut attr.config1,
                "config2" => &mut attr.config2,
                _ => return None,
            };
            let others = positions.iter().fold(*word, |word, &at| word & !1u64.wrapping_shl(at));
            *word = others | scatter(value, &positions)?;
        }
        Some(attr)
    }
}

/// Puts the bits of `value`, lowest first, at `positions`.
fn scatter(mut value: u64, positions: &[u32]) -> Option<u64> {
    let mut scattered = 0;
    for &position in positions {
        scattered |= (value & 1).checked_shl(position)?;
        value >>= 1;
    }
    (value == 0).then_some(scattered)
}

pub(crate) fn read_trimmed(path: &Path) -> Option<String> {
    // Some kernels end a list of CPUs with a zero byte.
    Some(fs::read_to_string(path).ok()?.trim_end_matches('\0').trim().to_owned())
}

pub(crate) fn read_cpu_list(path: &Path) -> Option<Vec<u32>> {
    parse_list(&read_trimmed(path)?)
}

/// Reads a list such as `0-3,8`.
pub fn parse_list(text: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in text.split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        if last >= MAX_CPUS || numbers.len() > MAX_CPUS as usize {
            return None;
        }
        numbers.extend(first..=last);
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_value_is_split_over_its_fields() {
        // AMD's event select is config:0-7,32-35.
        let positions = parse_list("0-7,32-35").unwrap();
        assert_eq!(scatter(0x1c2, &positions), Some(0x1_0000_00c2));
        assert_eq!(scatter(0x1000, &positions), None);
    }

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(256))]

        #[test]
        fn any_list_is_refused_or_bounded(text in "[0-9,-]{0,24}") {
            prop_assert!(parse_list(&text).unwrap_or_default().iter().all(|&cpu| cpu < MAX_CPUS));
        }
    }
}
