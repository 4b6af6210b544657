//! Compiles the QEMU plugin, which the crate embeds.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=plugin");
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let compiler = cc::Build::new().get_compiler();
    // A static coreglass still needs a shared plugin.
    let flags = compiler.args().iter().filter(|&flag| flag != "-static");
    let mut command = std::process::Command::new(compiler.path());
    command.args(flags).args(["-O2", "-g0", "-fPIC", "-shared", "-fvisibility=hidden", "-pthread"]);
    command.args(
        ["blocks.c", "instructions.c", "log.c", "mappings.c", "plugin.c", "stores.c"]
            .map(|name| format!("plugin/{name}")),
    );
    let status = command.arg("-o").arg(folder.join("plugin.so")).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "the C compiler could not build the QEMU plugin"
    );
}
