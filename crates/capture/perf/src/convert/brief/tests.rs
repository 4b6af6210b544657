//! A simulated CPU, on which the true time of each function is known.

use std::collections::BTreeMap;

use coreglass_model::event::{Sample, Thread};

use super::{Ledger, Member, Timing};

const STEP_NS: u64 = 5_000;
const KERNEL: u64 = 0;
const UNSAMPLED: u64 = 99;
const MAIN: u32 = 1;

struct Machine {
    ledger: Ledger,
    now_ns: u64,
    in_burst: bool,
    /// The weight of a nanosecond.
    pace: u64,
    /// By function.
    truth: BTreeMap<u64, u64>,
    weights: BTreeMap<u64, u64>,
    /// The time that the main thread's timers have run.
    timers: [u64; 2],
    last_tid: u32,
}

impl Machine {
    fn new(includes_kernel: bool, pace: u64) -> Self {
        let timing = Timing {
            sources: vec![1],
            counts_cycles: pace > 1,
            includes_kernel,
            period_ns: 1_000_000,
            burst_period_ns: 100_000,
            keeps_waits: true,
        };
        let (truth, weights, timers) = Default::default();
        Self {
            ledger: Ledger::new(timing),
            now_ns: 1,
            in_burst: false,
            pace,
            truth,
            weights,
            timers,
            last_tid: MAIN,
        }
    }

    /// Runs each function for so many microseconds.
    fn run(&mut self, tid: u32, timers: &mut [u64; 2], burst_period_ns: u64, work: &[(u64, u64)]) {
        self.ledger.run(self.now_ns, tid);
        for &(address, us) in work {
            let is_seen = address != KERNEL || self.ledger.timing.includes_kernel;
            for _ in 0..us * 1000 / STEP_NS {
                self.now_ns += STEP_NS;
                is_seen.then(|| *self.truth.entry(address).or_default() += STEP_NS * self.pace);
                let wanted =
                    self.now_ns % 19_000_000 < 2_000_000 && self.ledger.wants_bursts(self.now_ns);
                if std::mem::replace(&mut self.in_burst, wanted) != wanted {
                    self.ledger.burst(self.now_ns, wanted);
                }
                for (timer, period_ns) in [self.ledger.timer_ns, burst_period_ns]
                    .into_iter()
                    .enumerate()
                    .take(1 + usize::from(wanted))
                {
                    timers[timer] = (timers[timer] + STEP_NS) % period_ns;
                    if timers[timer] == 0 && is_seen {
                        let sample = Sample {
                            time_ns: self.now_ns,
                            thread: tid,
                            source: 1,
                            weight: period_ns * self.pace,
                            address,
                            ..Sample::default()
                        };
                        self.ledger.hold(tid, sample, timer == 1);
                    }
                }
            }
        }
        self.ledger.stop(self.now_ns, tid);
        self.settle(false);
    }

    fn main(&mut self, work: &[(u64, u64)]) {
        let mut timers = self.timers;
        self.run(MAIN, &mut timers, 100_000, work);
        self.timers = timers;
    }

    fn child(&mut self, name: &str, work: &[(u64, u64)]) {
        self.last_tid += 1;
        let tid = self.last_tid;
        self.ledger.begin(self.now_ns, tid);
        let burst_period_ns = 60_000 + self.now_ns / 19_000_000 * 7 % 17 * STEP_NS;
        self.run(tid, &mut [0; 2], burst_period_ns, work);
        let thread = Thread { id: tid, pid: 1, tid, name: name.into() };
        self.ledger.end(self.now_ns, Member { thread, program: "main".into() });
    }

    /// Starts a thread that takes the main thread's timers with it, and then does as much itself.
    fn lose_timers(&mut self) {
        self.child("worker", &[(1, 300)]);
        self.timers = [0; 2];
        // The ordinary timer fires only in a stay that is drawn out.
        let kernel_us = if self.last_tid.is_multiple_of(40) { 800 } else { 100 };
        self.main(&[(2, 250), (KERNEL, kernel_us)]);
    }

    fn settle(&mut self, is_end: bool) {
        let settled = self.ledger.settle(self.now_ns, is_end);
        let unsampled =
            settled.unsampled.into_iter().map(|sample| Sample { address: UNSAMPLED, ..sample });
        for sample in settled.samples.into_iter().chain(unsampled) {
            *self.weights.entry(sample.address).or_default() += sample.weight;
        }
    }

    /// Each function's weight is within four points of the truth.
    #[track_caller]
    fn assert_true(mut self) {
        self.settle(true);
        let all = self.truth.values().sum::<u64>();
        for function in self.truth.keys().chain(self.weights.keys()) {
            let [truth, weight] =
                [&self.truth, &self.weights].map(|weights| *weights.get(function).unwrap_or(&0));
            assert!(
                truth.abs_diff(weight) * 25 < all,
                "{:?} are not {:?}",
                self.weights,
                self.truth
            );
        }
    }
}

#[test]
fn threads_of_any_length_get_their_share_with_or_without_the_kernel() {
    for us in [400, 900, 1100, 2500, 12_000] {
        for (includes_kernel, pace) in [(true, 1), (false, 1), (true, 3), (false, 3)] {
            let mut machine = Machine::new(includes_kernel, pace);
            while machine.now_ns < 3_000_000_000 {
                machine
                    .child("worker", &[(KERNEL, 20), (1, us / 2), (KERNEL, us / 4), (2, us / 4)]);
                machine.main(&[(3, us), (KERNEL, 50)]);
            }
            machine.assert_true();
        }
    }
}

#[test]
fn the_start_of_a_life_gets_its_share_under_the_slower_timer_of_an_interpreter() {
    for us in [13_000, 32_000, 92_000, 122_000] {
        let mut machine = Machine::new(true, 1);
        machine.ledger.timer_ns = 9_500_000;
        (0..150).for_each(|_| machine.child("worker", &[(1, 8_000), (2, us)]));
        machine.assert_true();
    }
}

#[test]
fn stacks_are_borrowed_only_from_threads_that_are_alike_and_in_proportion() {
    let mut machine = Machine::new(true, 1);
    for round in 0..700 {
        machine.child(&format!("pool-{round}"), &[(1, 300)]);
        machine.child("one", &[(2, 2400)]);
        machine.child("one", &[(4, 600)]);
        machine.child("other", &[(3, 300)]);
        // No timer fires this early in a life.
        (0..10).for_each(|_| machine.child("one", &[(UNSAMPLED, 50)]));
    }
    machine.assert_true();
}

#[test]
fn a_thread_whose_timers_its_children_take_gets_its_share_to_the_end() {
    for ending in ["exit", "loss"] {
        let mut machine = Machine::new(true, 1);
        machine.ledger.begin(1, MAIN);
        while machine.now_ns < 490_000_000 {
            machine.lose_timers();
        }
        let thread = Thread { id: MAIN, pid: 1, tid: MAIN, name: "main".into() };
        match ending {
            "exit" => machine.ledger.end(machine.now_ns, Member { thread, program: "main".into() }),
            _ => machine.ledger.lose(),
        }
        machine.assert_true();
    }
}

#[test]
fn long_stays_do_not_outweigh_those_in_which_the_timers_were_taken() {
    let mut machine = Machine::new(true, 1);
    for _ in 0..30 {
        (0..100).for_each(|_| machine.lose_timers());
        machine.main(&[(3, 40_000)]);
    }
    machine.assert_true();
}

#[test]
fn a_few_brief_threads_change_nothing() {
    let mut machine = Machine::new(true, 1);
    for _ in 0..10 {
        machine.main(&[(1, 100_000)]);
        machine.child("helper", &[(2, 500)]);
    }
    machine.settle(true);
    assert_eq!(machine.weights, [(1, 1_000_000_000)].into());
}
