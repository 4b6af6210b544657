//! Runs a shell script as root in a QEMU guest, where sysctls and the whole machine are fair game.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::{Scratch, checker, stdout_of};

/// `show NAME COMMAND...` hands a command's output to the test, and `as_user` drops privileges.
const PROLOGUE: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /etc /tmp && chmod 777 /tmp && cd /tmp
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
echo user:x:1000:1000::/tmp:/bin/sh > /etc/passwd
show() { echo "<<<$1"; shift; "$@" 2>&1 | cat; echo ">>>"; }
as_user() { su user -c "$*"; }
"#;

/// A guest that is being put together.
pub struct Guest {
    scratch: Scratch,
    qemu: PathBuf,
    cpio: PathBuf,
    kernel: PathBuf,
    machine: &'static str,
    console: &'static str,
}

impl Guest {
    /// Two x86-64 CPUs with no PMU.
    pub fn x86_64() -> Result<Self, String> {
        Self::new("x86_64", "amd64", "-cpu max -smp 2", "ttyS0")
    }

    /// The same, with each CPU and half of the memory on a NUMA node of its own.
    pub fn two_nodes() -> Result<Self, String> {
        let machine = "-cpu max -smp 2,sockets=2 \
            -object memory-backend-ram,id=m0,size=512M -numa node,cpus=0,memdev=m0 \
            -object memory-backend-ram,id=m1,size=512M -numa node,cpus=1,memdev=m1";
        Self::new("x86_64", "amd64", machine, "ttyS0")
    }

    /// One AArch64 CPU with a PMU, on which a cycle is an instruction is a nanosecond.
    pub fn aarch64() -> Result<Self, String> {
        Self::new(
            "aarch64",
            "arm64",
            "-M virt -cpu cortex-a57 -icount shift=0,sleep=off",
            "ttyAMA0",
        )
    }

    fn new(
        arch: &str,
        debian: &str,
        machine: &'static str,
        console: &'static str,
    ) -> Result<Self, String> {
        let guest = Self {
            scratch: Scratch::default(),
            qemu: checker(&format!("bin/qemu-system-{arch}"))?,
            cpio: checker("bin/cpio")?,
            kernel: checker(&format!("guest-{debian}/kernel"))?,
            machine,
            console,
        };
        guest.install(&checker(&format!("guest-{debian}/busybox"))?);
        Ok(guest)
    }

    /// Puts a static program in the guest's `/bin`.
    pub fn install(&self, program: &Path) {
        self.copy(program, &Path::new("bin").join(program.file_name().unwrap()));
    }

    /// Puts a program of this machine in the guest's `/bin`, with the libraries that it needs.
    pub fn install_with_libraries(&self, program: &Path) {
        self.install(program);
        let listing =
            stdout_of(self.scratch.command("ldd").arg(program).env_remove("LD_LIBRARY_PATH"));
        for library in listing.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
            self.copy(&Path::new("/").join(library), Path::new(library));
        }
    }

    fn copy(&self, from: &Path, to: &Path) {
        let to = self.scratch.path("root").join(to);
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(from, to).unwrap();
    }

    /// Boots, runs the script and powers off. Gives what it passed to `show`, by name.
    pub fn run(&self, script: &str) -> BTreeMap<String, String> {
        self.run_under(&[], script)
    }

    /// The same, with QEMU's command following that of a `wrapper`.
    pub fn run_under(&self, wrapper: &[&OsStr], script: &str) -> BTreeMap<String, String> {
        let init = self.scratch.path("root/init");
        fs::write(&init, format!("{PROLOGUE}{script}\necho finished; poweroff -f\n")).unwrap();
        fs::set_permissions(&init, fs::Permissions::from_mode(0o755)).unwrap();
        stdout_of(
            self.scratch.shell("cd root && find . | \"$0\" -o -H newc > ../initrd").arg(&self.cpio),
        );

        let mut qemu = self.scratch.command("timeout");
        qemu.arg("240").args(wrapper).arg(&self.qemu).args(self.machine.split(' '));
        qemu.args(
            "-m 1024 -nodefaults -display none -serial stdio -no-reboot -initrd initrd".split(' '),
        );
        qemu.arg("-kernel").arg(&self.kernel).arg("-append");
        let output = qemu
            .arg(format!("console={} loglevel=1 panic=-1 cryptomgr.notests", self.console))
            .output()
            .unwrap();
        let console =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).replace('\r', "");
        println!("{console}");
        assert!(console.contains("finished\n"), "the guest's script did not finish");
        let shown = console
            .split("<<<")
            .skip(1)
            .filter_map(|part| part.split_once(">>>")?.0.split_once('\n'));
        shown.map(|(name, output)| (name.to_owned(), output.to_owned())).collect()
    }
}
