//! Tells the functions that allocate on another's behalf from those that a block is named after.

/// Namespaces whose code only ever allocates for its caller.
const NAMESPACES: [&str; 9] = [
    "std::",
    "__gnu_cxx::",
    "alloc::",
    "core::",
    "hashbrown::",
    "__rustc::",
    "__rust_",
    "__rdl_",
    "operator new",
];

/// The last word of a wrapper's name, as in `xmalloc`, `g_strdup` and `PyMem_RawRealloc`.
const ENDINGS: [&str; 14] = [
    "malloc",
    "mallocx",
    "calloc",
    "realloc",
    "rallocx",
    "reallocarray",
    "zalloc",
    "valloc",
    "memalign",
    "aligned_alloc",
    "strdup",
    "strndup",
    "memdup",
    "asprintf",
];

/// Whether a function of this name hands out memory that it does not itself use.
pub fn is_wrapper(name: &str) -> bool {
    // Rust names a trait's method `<Type as Trait>::method`.
    let path = name.trim_start_matches('<');
    let is_own_trait = name.starts_with('<')
        && path.split_once(" as ").is_some_and(|(implementer, rest)| {
            let is_generic = !implementer.contains("::");
            rest.starts_with("core::alloc::")
                || is_generic && NAMESPACES.iter().any(|space| rest.starts_with(space))
        });
    let bare = name.split('<').next().unwrap_or(name).to_ascii_lowercase();
    let bare = bare.trim_end_matches("_internal").trim_end_matches("_n").trim_end_matches('0');
    is_own_trait
        || NAMESPACES.iter().any(|space| path.starts_with(space))
        || ENDINGS.iter().any(|ending| bare.ends_with(ending))
}

/// Whether a source file is the C++ or Rust standard library's. Inlined code may have no namespace.
pub fn is_library_source(path: &str) -> bool {
    ["/include/c++/", "/library/alloc/src/", "/library/core/src/", "/library/std/src/"]
        .iter()
        .any(|folder| path.contains(folder))
}

#[cfg(test)]
mod tests {
    use super::is_wrapper;

    #[test]
    fn wrappers_are_told_from_their_users() {
        for name in [
            "xmalloc",
            "g_malloc0_n",
            "_PyMem_RawRealloc",
            "__vasprintf_internal",
            "operator new[]",
            "std::vector<int, std::allocator<int> >::_M_realloc_insert<int>",
            "alloc::raw_vec::finish_grow",
            "<alloc::vec::Vec<T> as core::clone::Clone>::clone",
            "<T as alloc::vec::spec_from_elem::SpecFromElem>::from_elem",
            "<mine::Counting as core::alloc::global::GlobalAlloc>::alloc",
        ] {
            assert!(is_wrapper(name), "{name}");
        }
        for name in [
            "main",
            "allocate_nodes",
            "Pool<std::string>::grow",
            "mine::alloc::table",
            "<mine::Tree as core::clone::Clone>::clone",
            "malloc_test",
        ] {
            assert!(!is_wrapper(name), "{name}");
        }
    }
}
