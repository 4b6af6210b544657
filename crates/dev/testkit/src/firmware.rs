//! Builds the firmware in `programs/firmware`, and says how QEMU runs it.

use std::path::Path;
use std::process::Command;

use crate::{checker, installed, stdout_of};

/// A machine that QEMU emulates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // The names say what each is.
pub enum Board {
    CortexM3,
    CortexM4f,
    Riscv32,
    Riscv64,
    CortexA15,
    Aarch64,
    X86_64,
}

impl Board {
    fn compiler(self) -> Result<Command, String> {
        let (compiler, flags) = match self {
            Self::CortexM3 => (
                checker("bin/arm-none-eabi-gcc"),
                "-mcpu=cortex-m3 -Wl,--defsym=CODE=0,--defsym=DATA=0x20000000",
            ),
            Self::CortexM4f => (
                checker("bin/arm-none-eabi-gcc"),
                "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard -Wl,--defsym=CODE=0,--defsym=DATA=0x20000000",
            ),
            Self::CortexA15 => (
                checker("bin/arm-none-eabi-gcc"),
                "-mcpu=cortex-a15 -mthumb -Wl,--defsym=CODE=0x40100000",
            ),
            Self::Riscv32 => (
                checker("bin/riscv-cc"),
                "-march=rv32imac_zicsr -mabi=ilp32 -Wl,--defsym=CODE=0x80000000",
            ),
            Self::Riscv64 => (
                checker("bin/riscv-cc"),
                "-march=rv64imac_zicsr -mabi=lp64 -mcmodel=medany -Wl,--defsym=CODE=0x80000000",
            ),
            Self::Aarch64 => (
                checker("bin/aarch64-cc"),
                "-mgeneral-regs-only -mstrict-align -Wl,--defsym=CODE=0x40100000",
            ),
            Self::X86_64 => {
                (installed("cc"), "-mgeneral-regs-only -mno-red-zone -Wl,--defsym=CODE=0x100000")
            }
        };
        let mut command = Command::new(compiler?);
        command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("programs/firmware"));
        let common = "-O2 -g -Wall -Wextra -Werror -ffreestanding -nostdlib -static -fno-pie -Iinclude -I. -Tlayout.ld -Wl,--no-warn-rwx-segments,--build-id=none";
        command.args(flags.split(' ')).args(common.split(' '));
        Ok(command)
    }

    /// Builds `scenes.c` with FreeRTOS.
    pub fn build_tasks(self, flags: &str, output: &Path) -> Result<(), String> {
        self.build_with_freertos("scenes.c", flags, output)
    }

    /// Builds a program with FreeRTOS.
    pub fn build_with_freertos(
        self,
        source: &str,
        flags: &str,
        output: &Path,
    ) -> Result<(), String> {
        let kernel = checker("freertos/kernel")?;
        let (board, port, more): (_, _, &[_]) = match self {
            Self::CortexM3 => ("cortex_m.c", kernel.join("portable/GCC/ARM_CM3"), &["port.c"]),
            Self::CortexM4f => ("cortex_m.c", kernel.join("portable/GCC/ARM_CM4F"), &["port.c"]),
            _ => ("riscv.c", kernel.join("portable/GCC/RISC-V"), &["port.c", "portASM.S"]),
        };
        let chip = port.join("chip_specific_extensions/RISCV_MTIME_CLINT_no_extensions");
        let mut command = self.compiler()?;
        for folder in [&kernel.join("include"), &port, &chip] {
            command.arg("-I").arg(folder);
        }
        command.args(
            ["tasks.c", "list.c", "queue.c", "portable/MemMang/heap_4.c"]
                .map(|file| kernel.join(file)),
        );
        // The RISC-V port makes a pointer of a 64-bit number.
        command.arg("-Wno-int-to-pointer-cast");
        command.args(more.iter().map(|file| port.join(file))).args([source, board, "string.c"]);
        stdout_of(command.args(flags.split_whitespace()).arg("-o").arg(output));
        Ok(())
    }

    /// Builds `bare.c`. For x86 it also makes the flat image that QEMU loads, with `.bin` added.
    pub fn build_bare(self, cpus: u32, output: &Path) -> Result<(), String> {
        stdout_of(
            self.compiler()?.arg(format!("-DCPUS={cpus}")).args(["bare.c", "-o"]).arg(output),
        );
        if self == Self::X86_64 {
            let mut objcopy = Command::new(installed("objcopy")?);
            stdout_of(
                objcopy.args(["-O", "binary"]).arg(output).arg(output.with_added_extension("bin")),
            );
        }
        Ok(())
    }

    /// Builds a program of one file.
    pub fn build_alone(self, source: &str, flags: &str, output: &Path) -> Result<(), String> {
        stdout_of(
            self.compiler()?
                .args(flags.split_whitespace())
                .args([source, "-lgcc", "-o"])
                .arg(output),
        );
        Ok(())
    }

    /// A shell command that lacks only `-kernel`. `COREGLASS_QEMU` may name the checkers' folder of a newer QEMU.
    pub fn qemu(self) -> Result<String, String> {
        let (machine, flags) = match self {
            Self::CortexM3 => ("arm", "-M mps2-an385 -semihosting"),
            Self::CortexM4f => ("arm", "-M mps2-an386 -semihosting"),
            Self::CortexA15 => ("arm", "-M virt -cpu cortex-a15 -nic none"),
            Self::Riscv32 => ("riscv32", "-M virt -bios none"),
            Self::Riscv64 => ("riscv64", "-M virt -bios none"),
            Self::Aarch64 => ("aarch64", "-M virt -cpu cortex-a53 -nic none"),
            Self::X86_64 => ("x86_64", "-nic none -vga none"),
        };
        let folder = std::env::var("COREGLASS_QEMU").unwrap_or("bin".into());
        let qemu = checker(&format!("{folder}/qemu-system-{machine}"))?;
        Ok(format!("{} {flags} -display none -monitor none -serial none", qemu.display()))
    }
}
