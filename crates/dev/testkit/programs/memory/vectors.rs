//! Waits on one vector, which Rust's default allocator provides.

use std::hint::black_box;

#[inline(never)]
fn build() -> Vec<u64> {
    (0..1 << 19).collect() // site: vector
}

fn main() {
    let (words, mut state) = (black_box(build()), 1u64);
    for _ in 0..20_000_000 {
        let word = words[(state >> 45) as usize];
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(word | 1);
    }
    black_box(state);
}
