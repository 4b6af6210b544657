//! libnumap: numap's C interface, over coreglass's sampling. `include/numap.h` documents it.
//!
//! Every exported function trusts its pointers to be null, or else as that header says.
#![allow(unsafe_code)]

mod counting;
mod error;
mod levels;
mod measure;
mod print;
mod ring;
mod sampling;
mod session;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

use coreglass_memory::PerProcess;
use coreglass_memory::measurement::lock;

/// A global map. A caller's structs have no room for our state, so that goes by their addresses.
type Registry<K, V> = PerProcess<Mutex<BTreeMap<K, V>>>;

fn entries<K, V>(registry: &'static Registry<K, V>) -> MutexGuard<'static, BTreeMap<K, V>> {
    let Ok(entries) = registry.get(|| Ok::<_, Infallible>(Mutex::default()));
    lock(entries)
}

/// There is nothing to set up.
#[unsafe(no_mangle)]
extern "C" fn numap_init() -> c_int {
    0
}
