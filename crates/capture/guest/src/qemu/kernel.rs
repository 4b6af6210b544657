//! Decides whether a guest's kernel can be followed under this QEMU.

use std::path::Path;
use std::sync::Arc;

use coreglass_model::caveat::Caveat;
use coreglass_symbols::elf::Binary;

use super::command::Command;
use super::probe::Qemu;
use crate::kernel::{Description, Kernel};

/// The guest's kernel if it is a known one, or a caveat on why that cannot be followed. An error is
/// about the user's `own` description.
pub fn find(
    own: Option<&Path>,
    command: &Command,
    qemu: &Qemu,
    binaries: &[Arc<Binary>],
) -> Result<Option<Result<Kernel, Caveat>>, String> {
    let descriptions = match own {
        Some(path) => vec![Description::open(path)?],
        None => Description::built_in().collect(),
    };
    let (description, binary) = match Kernel::find(&descriptions, binaries)
        .filter(|_| qemu.is_system)
    {
        Some(found) => found,
        None if own.is_none() => return Ok(None),
        None => return Err("no ELF file of a machine has the variable that running names".into()),
    };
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
    Ok(Some(
        kernel.map_err(|cause| Caveat::KernelUnread { kernel: description.name().into(), cause }),
    ))
}
