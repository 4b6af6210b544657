//! Compilers number closures as they come, so one that is added renumbers those after it.

use crate::catalog::identity::Known;

/// What comes before such a number, from GCC and rustc, from Clang, and from Go.
const MARKS: [&str; 5] = ["#", "$_", ".func", ".gowrap", ".deferwrap"];
/// Rust's older mangling has the number only in a hash.
const HASHED: &str = "{{closure}}";

/// The text with a star for each such number, and the numbers.
pub fn unnumbered(text: &str) -> (String, Vec<u64>) {
    let (mut plain, mut numbers) = (String::new(), Vec::new());
    for run in text.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit()) {
        let run = String::from_utf8_lossy(run);
        match run.parse().ok().filter(|_| MARKS.iter().any(|mark| plain.ends_with(mark))) {
            Some(number) => {
                numbers.push(number);
                plain.push('*');
            }
            None => plain += &run,
        }
    }
    (plain, numbers)
}

/// What it shares with the closures that may take its number, and its own numbers. `None` if it is
/// no closure, nor made for one.
pub fn family(known: &Known) -> Option<(String, Vec<u64>)> {
    let (path, arguments) = (&known.identity.path, &known.identity.arguments);
    let (plain, numbers) = unnumbered(&format!("{} {path}{arguments}", known.name));
    (!numbers.is_empty() || plain.contains(HASHED)).then_some((plain, numbers))
}
