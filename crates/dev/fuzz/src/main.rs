//! Feeds bytes to the parser that `PARSER` names, in a folder that `scripts/fuzz` has prepared.
//!
//! With libFuzzer it looks for input that makes one panic, hang or take too much memory. Without, it
//! runs the files that it is given, or with `PARSER=unpack` makes a seed of a recording.
#![cfg_attr(feature = "libfuzzer", no_main)]
#![allow(clippy::unwrap_used)]

mod events;
mod mappings;
mod parsers;
mod typed;

fn parser() -> String {
    std::env::var("PARSER").unwrap()
}

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| parsers::feed(&parser(), bytes));

#[cfg(not(feature = "libfuzzer"))]
fn main() {
    std::env::args()
        .skip(1)
        .for_each(|path| parsers::feed(&parser(), &std::fs::read(path).unwrap()));
}
