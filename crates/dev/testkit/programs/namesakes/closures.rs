//! Functions that share a short name. Each is called a number of times that no other is.

use std::hint::black_box;
use std::task::{Context, Waker};

#[inline(never)]
fn repeat(times: u32, body: &dyn Fn(u32)) {
    (0..times).for_each(black_box(body));
}

#[inline(never)]
fn widen<T: Into<u64>>(value: T) -> u64 {
    value.into()
}

#[inline(never)]
fn finish(task: std::pin::Pin<&mut dyn Future<Output = u32>>) {
    black_box(black_box(task).poll(&mut Context::from_waker(Waker::noop())).is_ready());
}

async fn fetch(value: u32) -> u32 {
    value * 3
}

async fn store(value: u32) -> u32 {
    value / 7
}

fn main() {
    repeat(11, &|round| _ = black_box(widen(round as u8)));
    repeat(12, &|round| _ = black_box(widen(round)));
    repeat(13, &|round| finish(std::pin::pin!(fetch(round))));
    repeat(14, &|round| finish(std::pin::pin!(store(round))));
}
