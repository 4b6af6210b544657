//! Compiles the hook, which the crate embeds.

use std::path::PathBuf;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=hook");
    println!("cargo::rerun-if-changed=../recorder/include");
    let library = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("hook.so");
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch != "x86_64") {
        return fs::write(library, "");
    }
    let mut sources = Vec::from_iter(fs::read_dir("hook")?.flatten().map(|entry| entry.path()));
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "c"));
    sources.sort();
    let compiler = cc::Build::new().get_compiler();
    let status = std::process::Command::new(compiler.path())
        .args(compiler.args().iter().filter(|&argument| argument != "-static"))
        // A simulated enclave replaces the thread-local storage that holds the stack's guard.
        .args(["-O2", "-g0", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-stack-protector"])
        .args(sources)
        .args(["-Wl,-z,now", "-ldl", "-pthread", "-o"])
        .arg(library)
        .status()?;
    assert!(status.success(), "the C compiler could not build the enclave hook");
    Ok(())
}
