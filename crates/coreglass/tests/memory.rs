//! The library, used on the test's own threads.
#![allow(clippy::unwrap_used)]

use std::hint::black_box;
use std::io::ErrorKind;
use std::sync::mpsc;

use coreglass::memory::{Method, Options, Sample};
use coreglass_linux::system::{monotonic_ns, thread_cpu_ns};

fn table() -> Vec<u64> {
    (0..1 << 19).collect()
}

/// Waits on `words` for so much CPU time.
#[inline(never)]
fn gather(words: &[u64], ms: u64) {
    let (until_ns, mut sum) = (thread_cpu_ns() + ms * 1_000_000, 0u64);
    while thread_cpu_ns() < until_ns {
        let mut index = 0;
        for _ in 0..100_000 {
            index = (index * 5 + 4099) % (1 << 19);
            sum = sum.wrapping_add(words[index]);
        }
    }
    black_box(sum);
}

fn count_in(samples: &[Sample], words: &[u64]) -> usize {
    let range = words.as_ptr_range();
    samples
        .iter()
        .filter(|sample| (range.start as u64..range.end as u64).contains(&sample.address))
        .count()
}

#[test]
fn only_the_chosen_region_is_sampled() {
    let (outside, inside) = (table(), table());
    let (start_ns, sampler) = (monotonic_ns(), Options::new().rate_hz(4000).start().unwrap());
    gather(&inside, 100);
    sampler.pause().unwrap();
    gather(&outside, 100);
    let first = sampler.take();
    sampler.resume().unwrap();
    gather(&inside, 100);
    for profile in [first, sampler.stop().unwrap()] {
        assert!(count_in(&profile.samples, &inside) > 20, "{profile:?}");
        assert_eq!(count_in(&profile.samples, &outside), 0);
        for sample in &profile.samples {
            assert_eq!(sample.tid, coreglass::thread_id());
            assert!((start_ns..monotonic_ns()).contains(&sample.time_ns));
            assert!(!matches!(profile.method, Method::Timer { .. }) || sample.level.is_none());
        }
    }
}

#[test]
fn a_handler_gets_another_thread_s_samples_while_it_runs() {
    let (words, (introduce, introduced), (hand_over, handed)) =
        (table(), mpsc::channel(), mpsc::channel());
    std::thread::scope(|scope| {
        let (finish, finished) = mpsc::channel::<()>();
        let words = &words;
        scope.spawn(move || {
            introduce.send(coreglass::thread_id()).unwrap();
            while finished.try_recv() == Err(mpsc::TryRecvError::Empty) {
                gather(words, 10);
            }
        });
        let handler = move |samples: &[Sample]| drop(hand_over.send(samples.to_vec()));
        let sampler = Options::new().threads(introduced.recv()).start_with(handler).unwrap();
        let mut found = 0;
        while found < 20 {
            found +=
                count_in(&handed.recv_timeout(std::time::Duration::from_secs(60)).unwrap(), words);
        }
        drop(finish);
        assert_eq!(sampler.stop().unwrap().samples, []);
    });
}

#[test]
fn what_cannot_be_sampled_is_an_error() {
    let nothing = Options::new().loads(false).stores(false).start().unwrap_err();
    assert_eq!(nothing.kind(), ErrorKind::InvalidInput);
    let nobody = Options::new().threads([1 << 30]).start().unwrap_err();
    assert!(nobody.to_string().contains("[1073741824]: No such process"), "{nobody}");
}
