//! An enclave's interface, as a recording has it and as its EDL file declares it.

use std::collections::BTreeMap;

use crate::crossing::Call;
use crate::event::{Bridge, Enclave, ThreadOrigin};

/// Ecalls that the SDK makes by itself, to run switchless calls.
pub const INTERNAL_ECALLS: [&str; 2] = ["sl_init_switchless", "sl_run_switchless_tworker"];

/// Ocalls that the SDK's own libraries make, and that a program therefore cannot change.
pub const LIBRARY_OCALLS: [&str; 9] = [
    "sgx_oc_cpuidex",
    "sgx_thread_wait_untrusted_event_ocall",
    "sgx_thread_set_untrusted_event_ocall",
    "sgx_thread_setwait_untrusted_events_ocall",
    "sgx_thread_set_multiple_untrusted_events_ocall",
    "sgx_thread_wait_untrusted_event_timeout_ocall",
    "pthread_wait_timeout_ocall",
    "pthread_create_ocall",
    "pthread_wakeup_ocall",
];

/// All that a recording's steps refer to.
#[derive(Clone, Debug, Default)]
pub struct Definitions {
    /// By id.
    pub enclaves: BTreeMap<u32, Enclave>,
    /// The ecalls and ocalls.
    pub bridges: BTreeMap<Call, Bridge>,
    /// By thread.
    pub origins: BTreeMap<u32, ThreadOrigin>,
}

/// An EDL file with all that it imports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The file.
    pub path: String,
    /// Its own `include` lines and types.
    pub definitions: Vec<String>,
    /// Its own imports.
    pub imports: Vec<Import>,
    /// In the order of their numbers.
    pub ecalls: Vec<Declared>,
    /// Likewise.
    pub ocalls: Vec<Declared>,
}

/// One import statement, with what it brings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Import {
    /// As it can be written again.
    pub statement: String,
    /// Names of ecalls and ocalls.
    pub functions: Vec<String>,
    /// `include` lines and types.
    pub definitions: Vec<String>,
}

/// An ecall or an ocall.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declared {
    /// Its name.
    pub name: String,
    /// From its return type to the end of its parameters.
    pub signature: String,
    /// An ecall can be made from anywhere.
    pub is_public: bool,
    /// The ecalls that an ocall may make.
    pub allowed: Vec<String>,
    /// Words such as `propagate_errno`.
    pub suffixes: Vec<String>,
    /// The parameters that are marked `user_check`.
    pub unchecked: Vec<String>,
    /// The `include` lines of its block.
    pub includes: Vec<String>,
    /// Its file and line.
    pub place: String,
}

impl Declared {
    /// Whether it asks for worker threads.
    pub fn is_switchless(&self) -> bool {
        self.suffixes.iter().any(|word| word == "transition_using_threads")
    }
}
