//! Sets how the library is linked.

fn main() {
    // Its thread runs for as long as the process, so its code must outlast a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnumap.so,-z,nodelete");
}
