//! Spins in a Rust function that is inlined into a method.

use std::hint::black_box;

struct Mesh;

impl Mesh {
    #[inline(never)]
    fn refine(&self, rounds: u64) -> u64 {
        mix(rounds)
    }
}

#[inline(always)]
fn mix(rounds: u64) -> u64 {
    (0..rounds).fold(1, |value: u64, step| value.wrapping_mul(value | step).rotate_left(7))
}

fn main() {
    black_box(Mesh.refine(black_box(200_000_000)));
}
