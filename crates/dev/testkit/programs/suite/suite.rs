//! Short and long benchmarks. With `SLOWER` set when it is built, the recursion does more work.

use std::collections::HashMap;
use std::hint::black_box;

use gungraun::{library_benchmark, library_benchmark_group, main};

fn fibonacci(depth: u64) -> u64 {
    if depth < 2 { depth } else { fibonacci(depth - 1) + fibonacci(depth - 2) }
}

#[library_benchmark]
#[bench::short(10)]
#[bench::long(36)]
fn recursion(depth: u64) -> u64 {
    black_box(fibonacci(black_box(depth + u64::from(option_env!("SLOWER").is_some()))))
}

#[library_benchmark]
#[bench::short(100)]
#[bench::long(2_000_000)]
fn sorting(count: u64) -> Vec<u64> {
    let mut all = Vec::from_iter((0..count).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    all.sort_unstable();
    black_box(all)
}

#[library_benchmark]
#[bench::short(100)]
#[bench::long(1_000_000)]
fn hashing(count: u64) -> usize {
    let mut words = HashMap::new();
    (0..count).for_each(|index| *words.entry(format!("w{}", index % 5003)).or_insert(0) += 1);
    black_box(words.len())
}

#[target_feature(enable = "avx512f")]
fn wide_sum(numbers: &[u32]) -> u32 {
    numbers.iter().fold(0, |sum, number| sum ^ number.wrapping_mul(3))
}

// Valgrind cannot run this one where the CPU has AVX-512.
#[library_benchmark]
fn vectors() -> u32 {
    let is_wide = std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|cpu| cpu.contains("avx512f"));
    let work = move || {
        let numbers = black_box(Vec::from_iter(0..100_000));
        // SAFETY: the CPU has AVX-512.
        if is_wide {
            unsafe { wide_sum(&numbers) }
        } else {
            numbers.iter().copied().max().unwrap_or(0)
        }
    };
    let threads = [(); 4].map(|()| std::thread::spawn(work));
    threads.into_iter().flat_map(|thread| thread.join()).fold(0, u32::wrapping_add)
}

library_benchmark_group!(name = plain; benchmarks = recursion, sorting, hashing);
library_benchmark_group!(name = wide; benchmarks = vectors);
main!(library_benchmark_groups = plain, wide);
