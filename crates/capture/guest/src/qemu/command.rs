//! What an ordinary QEMU command says about its guest.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use coreglass_model::event::Arch;
use coreglass_recorder::Obstacle;

/// The options of user mode that take a value.
const WITH_VALUE: [&str; 20] = [
    "g",
    "L",
    "s",
    "cpu",
    "E",
    "U",
    "0",
    "r",
    "B",
    "R",
    "t",
    "d",
    "dfilter",
    "D",
    "p",
    "seed",
    "trace",
    "plugin",
    "tb-size",
    "xtensa-abi",
];

pub struct Command {
    words: Vec<OsString>,
    /// Where QEMU itself is among them, after any such wrapper as `nice`.
    program: usize,
}

/// What `-icount` asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counting {
    Off,
    Adaptive,
    /// An instruction takes 2 to this power of nanoseconds.
    Shift(u32),
}

fn name_of(word: &OsString) -> String {
    Path::new(word).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The value of `key` in `a,key=b`, where `,,` is a comma.
fn setting(list: &str, key: &str) -> Option<String> {
    let parts = list.replace(",,", "\0");
    let value = parts.split(',').find_map(|part| part.strip_prefix(key)?.strip_prefix('='));
    value.map(|value| value.replace('\0', ","))
}

impl Command {
    pub fn new(words: &[OsString]) -> Self {
        let program = words.iter().position(|word| name_of(word).starts_with("qemu-"));
        Self { words: words.to_vec(), program: program.unwrap_or(0) }
    }

    /// The words up to QEMU, then `ours`, and with `whole` the rest.
    pub fn with(&self, ours: &[&str], whole: bool) -> Vec<OsString> {
        let (start, rest) = self.words.split_at(self.program + 1);
        let rest = rest.iter().filter(|_| whole).cloned();
        start.iter().cloned().chain(ours.iter().map(Into::into)).chain(rest).collect()
    }

    pub fn name(&self) -> String {
        name_of(&self.words[self.program])
    }

    /// From a name such as `qemu-system-arm` or `qemu-riscv64-static`.
    pub fn arch(name: &str) -> Option<Arch> {
        name.split('-').find_map(|part| match part {
            "arm" => Some(Arch::Arm),
            "riscv32" => Some(Arch::Riscv32),
            "riscv64" => Some(Arch::Riscv64),
            other => Some(Arch::from_machine(other)).filter(|&arch| arch != Arch::Other),
        })
    }

    /// In user mode, the index of the guest's program.
    fn guest_program(&self) -> usize {
        let mut index = self.program + 1;
        while let Some(option) =
            self.words.get(index).and_then(|word| word.to_str()?.strip_prefix('-'))
        {
            index += if WITH_VALUE.contains(&option.trim_start_matches('-')) { 2 } else { 1 };
            if option == "-" {
                break;
            }
        }
        index.min(self.words.len())
    }

    /// What follows each use of an option of QEMU's own.
    fn values(&self, is_system: bool, option: &str) -> Vec<String> {
        let own = &self.words
            [self.program + 1..if is_system { self.words.len() } else { self.guest_program() }];
        let is_it = |word: &OsString| {
            word.to_str()
                .is_some_and(|word| word.starts_with('-') && word.trim_start_matches('-') == option)
        };
        let value =
            |index: usize| own.get(index + 1).map(|word| word.to_string_lossy().into_owned());
        (0..own.len())
            .filter(|&index| is_it(&own[index]))
            .map(|index| value(index).unwrap_or_default())
            .collect()
    }

    /// The files that it loads, some of which may be ELF files.
    pub fn images(&self, is_system: bool) -> Vec<PathBuf> {
        if !is_system {
            return self.words.get(self.guest_program()).map(Into::into).into_iter().collect();
        }
        let loaders = self
            .values(true, "device")
            .into_iter()
            .filter(|device| device.split(',').any(|driver| driver.ends_with("loader")));
        let loaded =
            loaders.filter_map(|loader| setting(&loader, "file").or(setting(&loader, "kernel")));
        let named = ["kernel", "bios"].into_iter().flat_map(|option| self.values(true, option));
        named.chain(loaded).map(Into::into).collect()
    }

    pub fn counting(&self, is_system: bool) -> Counting {
        let Some(list) = self.values(is_system, "icount").pop() else { return Counting::Off };
        let shift =
            setting(&list, "shift").unwrap_or_else(|| list.split(',').next().unwrap_or("").into());
        shift.parse().ok().filter(|&shift| shift <= 20).map_or(Counting::Adaptive, Counting::Shift)
    }

    pub fn has_one_cpu(&self) -> bool {
        self.values(true, "smp").iter().all(|list| ["1", "cpus=1"].contains(&list.as_str()))
    }

    pub fn has_one_thread(&self) -> bool {
        let is_single =
            |list: &String| setting(list, "thread").is_some_and(|mode| mode == "single");
        self.counting(true) != Counting::Off || self.values(true, "accel").iter().any(is_single)
    }

    /// What in the command rules profiling out.
    pub fn obstacle(&self, is_system: bool, needs_log: bool) -> Option<Obstacle> {
        let has = |option| !self.values(is_system, option).is_empty();
        let machines =
            ["M", "machine"].into_iter().flat_map(|option| self.values(is_system, option));
        let mut accelerators = self
            .values(is_system, "accel")
            .into_iter()
            .chain(machines.filter_map(|machine| setting(&machine, "accel")));
        if has("enable-kvm")
            || accelerators.next().is_some_and(|accelerator| {
                !accelerator.starts_with("tcg") && !accelerator.starts_with("accel=tcg")
            })
        {
            Some(Obstacle::new(
                "the guest would run on the real CPU, where QEMU does not see it",
                "use -accel tcg",
            ))
        } else if has("daemonize") {
            Some(Obstacle::new("QEMU would go on in another process", "leave out -daemonize"))
        } else if needs_log && (has("d") || has("D")) {
            Some(Obstacle::new(
                "this QEMU takes no plugins, so its log is needed",
                "leave out -d and -D",
            ))
        } else {
            None
        }
    }
}
