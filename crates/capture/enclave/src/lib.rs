//! SGX enclaves: the hook that logs their calls (`hook/`), its log, EDL files, and sgx-perf's
//! databases.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod edl;
pub mod log;
pub mod sgx_perf;

use std::io;

/// The name under which the hook and its log appear among a process's mappings.
pub const NAME: &str = "coreglass-enclave";
/// Through which the hook finds a recorder's log.
pub const LOG_VARIABLE: &str = "COREGLASS_ENCLAVE_LOG";
/// Lines that the hook reads after those of `.sgxperf`.
pub const SETTINGS_VARIABLE: &str = "COREGLASS_ENCLAVE";

/// The hook, as a shared library.
pub fn library() -> io::Result<&'static [u8]> {
    let library: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook.so"));
    if library.is_empty() {
        Err(io::Error::other("SGX exists only on x86-64"))
    } else {
        Ok(library)
    }
}
