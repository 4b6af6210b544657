//! Programs in languages that have a runtime.

mod java;
mod node;
mod python;

use coreglass_testkit::Scratch;

use crate::support::{Folded, Lab};

/// A folder with a copy of these of the runtimes' programs.
fn lab_with(names: &[&str]) -> Lab {
    let lab = Lab::with(&[]);
    for name in names {
        std::fs::copy(Scratch::source(&format!("runtimes/{name}")), lab.path(name)).unwrap();
    }
    lab
}

/// The share of the samples whose stack has this text.
fn share(folded: &Folded, text: &str) -> f64 {
    folded.count(|stack| stack.contains(text)) as f64 / folded.count(|_| true) as f64
}
