//! Builds a program with an enclave, on the stand-in for Intel's runtime.

use std::path::Path;

use crate::{Scratch, stdout_of};

/// Leaves `./app`, `./enclave`, a stripped `./stand_in_urts` and the EDL files in the folder.
/// `headers` are Intel's, from the checker `sgx/include`.
pub fn build(scratch: &Scratch, headers: &Path) {
    let build = |name: &str, flags: &str| {
        let mut flags = Vec::from_iter(flags.split(' '));
        flags.extend(["-isystem", headers.to_str().unwrap()]);
        scratch.build(&format!("enclave/{name}"), &flags);
    };
    build("stand_in_urts", "-shared -fPIC -s -Wl,-soname,stand_in_urts");
    build(
        "enclave",
        "-shared -fPIC -nostdlib -fvisibility=hidden -fno-stack-protector -Wl,-e,enclave_entry",
    );
    build("app", "-Wl,--no-as-needed,-rpath,$ORIGIN ./stand_in_urts");
    stdout_of(scratch.shell("cp \"$0\"/*.edl .").arg(Scratch::source("enclave")));
}
