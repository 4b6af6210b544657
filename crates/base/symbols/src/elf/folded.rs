//! Tells functions that were folded into one copy of their code from mere aliases of one function.

use std::borrow::Cow;
use std::collections::BTreeMap;

use coreglass_model::order::Order;

use crate::demangle::{cpp_signature, is_rust, readable_name};

/// The names of the functions that share some code, in order; none if it is a single one's.
///
/// `symbols` are all those of that address and size, each with whether it is weak. In C a function
/// is given further names by making them weak, versioned or reserved. A mangled name is always that
/// of a function of its own, but for the several that one constructor or destructor has.
pub fn owners<'a>(symbols: impl Iterator<Item = (Cow<'a, str>, bool)>) -> Vec<String> {
    let symbols = Vec::from_iter(symbols);
    if symbols.len() < 2 {
        return Vec::new();
    }
    let has_version = |plain: &str| {
        symbols.iter().any(|(raw, _)| raw.split_once('@').is_some_and(|(name, _)| name == plain))
    };
    // By name, with the parameters of each overload.
    let mut names: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (raw, is_weak) in &symbols {
        let parameters = cpp_signature(raw).map(|(_, parameters)| parameters);
        let is_alias = || *is_weak || raw.starts_with('_') || raw.contains('@') || has_version(raw);
        if parameters.is_some() || is_rust(raw) || !is_alias() {
            let overloads = names.entry(readable_name(raw.as_bytes())).or_default();
            overloads.extend(parameters.filter(|own| !overloads.contains(own)));
        }
    }
    let each = |(name, mut overloads): (String, Vec<String>)| match overloads.len() {
        0 | 1 => vec![name],
        _ => {
            overloads.order();
            overloads.iter().map(|parameters| format!("{name}{parameters}")).collect()
        }
    };
    Some(Vec::from_iter(names.into_iter().flat_map(each)))
        .filter(|all| all.len() > 1)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn folded_functions_are_owners_and_aliases_are_not() {
        let owners = |symbols: &[(&str, bool)]| {
            super::owners(symbols.iter().map(|&(name, is_weak)| (name.into(), is_weak)))
        };
        assert_eq!(owners(&[("hot", false), ("cold", false)]), ["cold", "hot"]);
        assert_eq!(
            owners(&[("_Z3puti", true), ("_Z3putj", true)]),
            ["put(int)", "put(unsigned int)"]
        );
        for aliases in [
            &[
                ("free", false),
                ("__libc_free", false),
                ("cfree", false),
                ("cfree@GLIBC_2.2.5", false),
            ][..],
            &[("strchr", false), ("index", true)],
            &[("_ZN3FooC1Ev", false), ("_ZN3FooC2Ev", false)],
            &[("step", false), ("step.localalias", false)],
        ] {
            assert!(owners(aliases).is_empty(), "{aliases:?}");
        }
    }
}
