//! The caller's structs.
//!
//! The caller's handler may use one while we do, so its fields are cells and we never hold `&mut`.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_long, c_longlong, c_uint};
use std::sync::atomic::AtomicI32;

use crate::error::{Failure, status};

pub const MAX_THREADS: usize = 24;
pub const MAX_NODES: usize = 16;

pub type Handler = Option<unsafe extern "C" fn(*const Sampling, c_int)>;

/// `struct numap_sampling_measure`.
#[repr(C)]
pub struct Sampling {
    pub nb_threads: Cell<c_uint>,
    pub sampling_rate: Cell<c_uint>,
    pub mmap_pages_count: Cell<c_uint>,
    pub tids: [Cell<libc::pid_t>; MAX_THREADS],
    pub metadata_pages_per_tid: [Cell<*mut u8>; MAX_THREADS],
    pub page_size: Cell<usize>,
    pub mmap_len: Cell<usize>,
    pub started: Cell<c_char>,
    pub fd_per_tid: [Cell<c_long>; MAX_THREADS],
    pub handler: Cell<Handler>,
    pub total_samples: AtomicI32,
    pub nb_refresh: Cell<c_int>,
}

/// `struct numap_counting_measure`.
#[repr(C)]
pub struct Counting {
    pub started: Cell<c_char>,
    pub nb_nodes: Cell<c_int>,
    pub is_valid: [Cell<c_int>; MAX_NODES],
    pub fd_reads: [Cell<c_long>; MAX_NODES],
    pub fd_writes: [Cell<c_long>; MAX_NODES],
    pub reads_count: [Cell<c_longlong>; MAX_NODES],
    pub writes_count: [Cell<c_longlong>; MAX_NODES],
}

/// What a struct is known by.
pub fn key<T>(measure: &T) -> usize {
    std::ptr::from_ref(measure).expose_provenance()
}

/// Runs the body of an exported function on its struct.
pub fn with<T>(measure: Option<&T>, body: impl FnOnce(&T) -> Result<(), Failure>) -> c_int {
    status(|| body(measure.ok_or_else(|| Failure::invalid("the measure is NULL".into()))?))
}
