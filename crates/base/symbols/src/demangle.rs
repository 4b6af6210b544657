//! From the linker's names to the programmer's.

use coreglass_model::event::Identity;
use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// Longer names are cut. Mangling is a form of compression, so a short one can expand hugely.
const MAX_NAME: usize = 4096;

/// What compilers append to name a part or a specialised copy of a function.
const PART_SUFFIXES: [&str; 5] = [".cold", ".part.", ".isra.", ".constprop.", ".localalias"];
/// What they append to keep local functions of one name apart.
const UNIQUE_SUFFIXES: [&str; 3] = [".lto_priv.", ".llvm.", ".__uniq."];

/// Where the first of these suffixes starts.
fn suffix_at(raw: &str, suffixes: &[&str]) -> Option<usize> {
    let is_suffix = |at: usize, suffix: &str| {
        // A Go function may well be called `pkg.coldStart`.
        let is_end = |rest: &str| suffix.ends_with('.') || !rest.starts_with(char::is_alphanumeric);
        raw[at..].strip_prefix(suffix).is_some_and(is_end)
    };
    // Each starts with a dot, which few names have.
    let mut dots = raw.match_indices('.').map(|(at, _)| at);
    dots.find(|&at| at > 0 && suffixes.iter().any(|suffix| is_suffix(at, suffix)))
}

/// A piece of a function that a compiler has given a symbol of its own. Entering one is no further call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    /// Its unlikely paths.
    Cold,
    /// All but its first tests, which callers may have inlined.
    Body,
}

pub fn piece(raw: &str) -> Option<Piece> {
    let suffixes = [(".cold", Piece::Cold), (".part.", Piece::Body)];
    suffixes.into_iter().find_map(|(suffix, piece)| suffix_at(raw, &[suffix]).map(|_| piece))
}

/// A symbol without its version or suffixes.
pub fn stem(raw: &str) -> &str {
    let version = raw.find('@').filter(|&at| at > 0 && !raw.contains('/'));
    let ends = [suffix_at(raw, &PART_SUFFIXES), suffix_at(raw, &UNIQUE_SUFFIXES), version];
    &raw[..ends.into_iter().flatten().min().unwrap_or(raw.len())]
}

/// Whether it names a part or a specialised copy of a function.
pub fn is_part(raw: &str) -> bool {
    suffix_at(raw, &PART_SUFFIXES).is_some()
}

/// Whether it is Rust's.
pub fn is_rust(raw: &str) -> bool {
    rustc_demangle::try_demangle(stem(raw)).is_ok()
        && (raw.starts_with("_R") || raw.contains("17h"))
}

/// A C++ function's qualified name, and its parameters with any qualifiers after them.
pub fn cpp_signature(raw: &str) -> Option<(String, String)> {
    let symbol = Some(stem(raw)).filter(|stem| stem.starts_with("_Z") && !is_rust(raw))?;
    let mut whole = Bounded(String::new());
    let options = DemangleOptions::new().no_return_type();
    cpp_demangle::Symbol::new(symbol).ok()?.structured_demangle(&mut whole, &options).ok()?;
    let (mut path, mut depth) = (whole.0, 0);
    let (opening, _) = path[..=path.rfind(')')?].char_indices().rfind(|&(_, character)| {
        depth += i32::from(character == ')') - i32::from(character == '(');
        depth == 0
    })?;
    let parameters = path.split_off(opening);
    Some((path, parameters))
}

/// What a function's symbol alone tells of it. `unit` is the object file that it is local to, by
/// its place in the symbol table and its source's name.
pub fn identity(raw: &str, start: u64, is_local: bool, unit: Option<(u32, &str)>) -> Identity {
    let number = |text: &str| u64::from(crc32fast::hash(text.as_bytes())) | 1 << 63;
    if let Some(rust) = rustc_demangle::try_demangle(stem(raw)).ok().filter(|_| is_rust(raw)) {
        // In this form it has the hash of its types and its crate.
        let mut hashed = Bounded(String::new());
        let _ = write!(hashed, "{rust}");
        return Identity { instance: number(&hashed.0), ..Identity::default() };
    }
    let signature = cpp_signature(raw);
    // A constructor or a destructor has several symbols, so in C++ the address must not count.
    let instance = match (&signature, unit) {
        _ if is_part(raw) => 0,
        (Some(_), _) if !is_local => number(""),
        (Some(_), Some((index, _))) if suffix_at(raw, &UNIQUE_SUFFIXES).is_none() => {
            number(&index.to_string())
        }
        _ => start.max(1),
    };
    let (path, arguments) = signature.unwrap_or_default();
    let file = unit.map(|(_, file)| file.into()).unwrap_or_default();
    Identity { path, arguments, file, instance, ..Identity::default() }
}

/// A function's name without its hash, parameters, symbol version or clone suffix.
pub fn readable_name(raw: &[u8]) -> String {
    let raw = String::from_utf8_lossy(raw);
    let name = stem(&raw);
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

    #[test]
    fn a_signature_is_split_before_its_own_parameters() {
        for (raw, path, parameters) in [
            ("_ZNK3geo5Shape4areaEid", "geo::Shape::area", "(int, double) const"),
            ("_Z3runPFviE.cold", "run", "(void (*)(int))"),
            ("_ZN3AddclEi", "Add::operator()", "(int)"),
        ] {
            assert_eq!(cpp_signature(raw), Some((path.into(), parameters.into())));
        }
        assert_eq!(cpp_signature("_ZN4core3fmt5write17h0123456789abcdefE"), None);
    }
}
