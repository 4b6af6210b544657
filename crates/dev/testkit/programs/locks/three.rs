//! The same as three.c, with Rust's locks, which keep no owner.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

static JOURNAL: Mutex<u64> = Mutex::new(0);
static CACHE: Mutex<u64> = Mutex::new(0);
static ROUTES: RwLock<u64> = RwLock::new(0);
static HOLDERS: AtomicU32 = AtomicU32::new(3);

#[inline(never)]
fn flush(hold: Duration) {
    let _held = JOURNAL.lock();
    sleep(hold);
}

#[inline(never)]
fn evict(hold: Duration) {
    let (_held, start) = (CACHE.lock(), Instant::now());
    while start.elapsed() < hold / 2 {}
}

#[inline(never)]
fn reload(hold: Duration) {
    let _held = ROUTES.write();
    sleep(hold / 3);
}

fn timed<T>(lock: impl FnOnce() -> T) -> Duration {
    let (start, _held) = (Instant::now(), black_box(lock()));
    start.elapsed()
}

#[inline(never)]
fn append() -> Duration {
    timed(|| JOURNAL.lock())
}

#[inline(never)]
fn look_up() -> Duration {
    timed(|| CACHE.lock())
}

#[inline(never)]
fn route() -> Duration {
    timed(|| ROUTES.read())
}

fn main() {
    let number = |index| std::env::args().nth(index).unwrap().parse().unwrap();
    let (hold, rounds) = (Duration::from_micros(number(1)), number(2));
    scope(|threads| {
        for job in [flush, evict, reload] {
            threads.spawn(move || {
                for _ in 0..rounds {
                    job(hold);
                    sleep(hold / 4);
                }
                HOLDERS.fetch_sub(1, Relaxed);
            });
        }
        for (name, job) in [("append", append as fn() -> _), ("look_up", look_up), ("route", route)]
        {
            threads.spawn(move || {
                let mut waited = Duration::ZERO;
                while HOLDERS.load(Relaxed) > 0 {
                    waited += job();
                    sleep(hold / 8 + hold / 64 * (waited.subsec_nanos() / 7 % 8));
                }
                println!("{name} {}", waited.as_nanos());
            });
        }
    });
}
