//! Compiles the hook, which the crate embeds.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=hook");
    println!("cargo::rerun-if-changed=../recorder/include");
    let library =
        PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it")).join("hook.so");
    // Not the compiler's whole command, which has `-static` in it if coreglass itself is static.
    let compiler = cc::Build::new().get_compiler();
    let arguments = compiler.args().iter().filter(|&argument| argument != "-static");
    let status = std::process::Command::new(compiler.path())
        .args(arguments)
        .args(["-O2", "-g0", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-builtin-malloc"])
        // Binding a symbol lazily would take the loader's lock inside malloc.
        .args(["-U_FORTIFY_SOURCE", "-Wl,-z,now", "hook/hook.c", "-ldl", "-pthread", "-o"])
        .arg(library)
        .status();
    assert!(status.is_ok_and(|status| status.success()), "the C compiler could not build the hook");
}
