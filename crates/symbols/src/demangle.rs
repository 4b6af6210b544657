//! From the linker's names to the programmer's.

use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// Longer names are cut. Mangling is a form of compression, so a short one can expand hugely.
const MAX_NAME: usize = 4096;

/// What compilers append to name a part or a specialised copy of a function.
const CLONE_SUFFIXES: [&str; 8] =
    [".cold", ".part.", ".isra.", ".constprop.", ".lto_priv.", ".llvm.", ".localalias", ".__uniq."];

/// A function's name without its hash, parameters, symbol version or clone suffix.
pub fn readable_name(raw: &[u8]) -> String {
    let raw = String::from_utf8_lossy(raw);
    let is_suffix = |at: usize, suffix: &str| {
        // A Go function may well be called `pkg.coldStart`.
        suffix.ends_with('.') || !raw[at + suffix.len()..].starts_with(char::is_alphanumeric)
    };
    let suffixes = CLONE_SUFFIXES.iter().filter_map(|suffix| {
        raw.match_indices(suffix).map(|(at, _)| at).find(|&at| is_suffix(at, suffix))
    });
    let version = raw.find('@').filter(|_| !raw.contains('/'));
    let name = &raw[..suffixes.chain(version).filter(|&end| end > 0).min().unwrap_or(raw.len())];

    let mut readable = Bounded(String::new());
    // An error only means that the name was cut, or is not of that language.
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        let _ = write!(readable, "{rust:#}");
    } else if name.starts_with("_Z")
        && let Ok(cpp) = cpp_demangle::Symbol::new(name)
    {
        let options = DemangleOptions::new().no_params().no_return_type();
        let _ = cpp.structured_demangle(&mut readable, &options);
    }
    if readable.0.is_empty() { bounded_name(name.as_bytes()) } else { readable.0 }
}

/// A name as it stands, cut to the longest that is kept.
pub fn bounded_name(raw: &[u8]) -> String {
    String::from_utf8_lossy(&raw[..raw.len().min(MAX_NAME)]).into_owned()
}

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_NAME {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_bare() {
        for (raw, name) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
            ("_ZN3geo5Shape4areaEid", "geo::Shape::area"),
            ("_Z3maxIiET_S0_S0_.isra.0", "max<int>"),
            ("deflate.part.0.cold", "deflate"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("main.coldStart", "main.coldStart"),
            ("f", "f"),
        ] {
            assert_eq!(readable_name(raw.as_bytes()), name);
        }
    }
}
