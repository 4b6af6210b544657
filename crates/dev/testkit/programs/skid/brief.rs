//! Functions of a few instructions each, so that any skid crosses calls and returns.

use std::hint::black_box;

trait Shape {
    fn area(&self) -> u64;
}

struct Square(u64);

impl Shape for Square {
    #[inline(never)]
    fn area(&self) -> u64 {
        black_box(product(self.0, self.0))
    }
}

#[inline(never)]
fn product(a: u64, b: u64) -> u64 {
    black_box(a) * black_box(b)
}

#[inline(never)]
fn factorial(n: u64) -> u64 {
    if n == 0 { 1 } else { product(n, black_box(factorial(n - 1))) }
}

#[inline(never)]
fn twice(step: impl Fn(u64) -> u64, n: u64) -> u64 {
    step(step(n))
}

#[inline(never)]
#[unsafe(no_mangle)]
fn work(rounds: u64) {
    for round in 0..rounds {
        black_box(black_box::<&dyn Shape>(&Square(round)).area());
        black_box(factorial(black_box(3)));
        black_box(twice(|n| product(n, 3), round));
    }
}

fn main() {
    work(black_box(2));
    black_box(());
}
