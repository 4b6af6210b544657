//! Decides whether a guest's kernel can be followed under this QEMU.

use std::path::Path;
use std::sync::Arc;

use coreglass_model::caveat::Caveat;
use coreglass_symbols::elf::Binary;

use super::command::Command;
use super::probe::Qemu;
use crate::kernel::{self, Description, Kernel};

/// The guest's kernel, if it is a known one. An error is about the user's `own` description.
pub fn find<'a>(
    own: Option<&Path>,
    qemu: &Qemu,
    binaries: &'a [Arc<Binary>],
) -> Result<Option<(Description, &'a Arc<Binary>)>, String> {
    let binaries = if qemu.is_system { binaries } else { &[] };
    let Some(path) = own else { return Ok(kernel::find(Description::built_in(), binaries)) };
    let found = kernel::find([Description::open(path)?], binaries);
    found
        .map(Some)
        .ok_or_else(|| "no ELF file of a machine has the variable that running names".into())
}

/// An error says why it cannot be followed.
pub fn follow(
    description: &Description,
    binary: &Arc<Binary>,
    command: &Command,
    qemu: &Qemu,
) -> Result<Kernel, Caveat> {
    let kernel = if !qemu.gives_values() {
        Err(format!(
            "{} does not say what is stored; QEMU 6.0 to 8.1, and from 9.2, do",
            qemu.title
        ))
    } else if !command.has_one_cpu() {
        Err("the guest has several CPUs".into())
    } else {
        Kernel::new(description, binary)
    };
    kernel.map_err(|cause| Caveat::KernelUnread { kernel: description.name().into(), cause })
}
