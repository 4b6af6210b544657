//! The exported functions that say what served an access. A `perf_mem_data_src` is passed as the
//! 64-bit word that it is.

use std::ffi::{CStr, c_char, c_int};

use coreglass_memory::DataSource;
use coreglass_memory::source::old::*;

const OPERATIONS: [&str; 5] = ["NA", "Load", "Store", "Prefetch", "Exec code"];
const NAMES: [(u64, &str); 11] = [
    (L1, "L1"),
    (FILL_BUFFER, "LFB"),
    (L2, "L2"),
    (L3, "L3"),
    (LOCAL_RAM, "Local_RAM"),
    (REMOTE_RAM, "Remote_RAM_1_hop"),
    (FAR_RAM, "Remote_RAM_2_hops"),
    (REMOTE_CACHE, "Remote_Cache_1_hop"),
    (FAR_CACHE, "Remote_Cache_2_hops"),
    (IO, "I/O_Memory"),
    (UNCACHED, "Uncached_Memory"),
];

/// Whether it has any of these old bits, once those say what the newer fields do.
fn has(source: u64, bits: u64) -> bool {
    DataSource(source).for_old_readers().0 & bits != 0
}

macro_rules! hits {
    ($($name:ident: $bits:expr,)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(source: u64) -> c_int {
            (has(source, HIT) && has(source, $bits)).into()
        }
    )*};
}

hits! {
    is_served_by_local_cache1: L1,
    is_served_by_local_cache2: L2,
    is_served_by_local_cache3: L3,
    is_served_by_local_lfb: FILL_BUFFER,
    is_served_by_local_cache: L1 | FILL_BUFFER | L2 | L3,
    is_served_by_local_memory: LOCAL_RAM,
    is_served_by_remote_cache_or_local_memory: REMOTE_CACHE | FAR_CACHE,
    is_served_by_remote_memory: REMOTE_RAM | FAR_RAM,
}

#[unsafe(no_mangle)]
pub extern "C" fn is_served_by_local_NA_miss(source: u64) -> c_int {
    (has(source, UNKNOWN) || (has(source, MISS) && has(source, L3))).into()
}

pub fn level_name(source: u64) -> String {
    let first = |names: &[(u64, &'static str)]| {
        names.iter().find(|(bit, _)| has(source, *bit)).map_or("", |(_, name)| name)
    };
    [first(&[(UNKNOWN, "NA")]), first(&NAMES), first(&[(HIT, "_Hit"), (MISS, "_Miss")])].concat()
}

/// A copy that the caller frees.
fn allocated(text: &[u8]) -> *mut c_char {
    // SAFETY: it reads no more than the bytes that are there.
    unsafe { libc::strndup([text, &[0]].concat().as_ptr().cast(), text.len()) }
}

#[unsafe(no_mangle)]
extern "C" fn get_data_src_level(source: u64) -> *mut c_char {
    allocated(level_name(source).as_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn get_data_src_opcode(source: u64) -> *mut c_char {
    let names = (0..).zip(OPERATIONS).filter(|(bit, _)| source >> bit & 1 == 1);
    allocated(names.map(|(_, name)| name).collect::<String>().as_bytes())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn concat(first: *const c_char, second: *const c_char) -> *mut c_char {
    let texts = [first, second].into_iter().filter(|text| !text.is_null());
    // SAFETY: the caller passes strings.
    allocated(
        &Vec::from_iter(texts.map(|text| unsafe { CStr::from_ptr(text) }.to_bytes())).concat(),
    )
}
