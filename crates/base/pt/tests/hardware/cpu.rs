//! A model of a CPU that runs a program, and lists the packets that it would write.

use std::fmt::Write;

use crate::programs::{BASE, Branch, SIZE};

const TICKS_A_CYCLE: u64 = 2;
const TICKS_A_CRYSTAL: u64 = 50;
const TICKS_AN_MTC: u64 = 8 * TICKS_A_CRYSTAL;

#[derive(Default)]
struct Cpu {
    listing: String,
    outcomes: Vec<bool>,
    /// Targets that wait for the outcomes to go out first.
    deferred: Vec<u64>,
    calls: Vec<u64>,
    last_address: u64,
    /// Now, and at the last CYC.
    ticks: (u64, u64),
    in_transaction: bool,
}

impl Cpu {
    fn put(&mut self, name: &str, a: u64, b: u64) {
        writeln!(self.listing, "{name} {a} {b}").unwrap();
    }

    fn put_address(&mut self, name: &str, address: u64) {
        let (form, bits) = match std::mem::replace(&mut self.last_address, address) ^ address {
            0..=0xffff => (1, 16),
            0x1_0000..=0xffff_ffff => (2, 32),
            _ => (3, 48),
        };
        self.put(name, address & ((1 << bits) - 1), form);
    }

    fn put_cycles(&mut self) {
        let passed = self.ticks.0 - std::mem::replace(&mut self.ticks.1, self.ticks.0);
        self.put("cyc", passed / TICKS_A_CYCLE, 0);
    }

    fn pass_time(&mut self, cycles: u64) {
        let end = self.ticks.0 + cycles * TICKS_A_CYCLE;
        for next in
            ((self.ticks.0 + 1).next_multiple_of(TICKS_AN_MTC)..=end).step_by(TICKS_AN_MTC as usize)
        {
            self.ticks.0 = next;
            self.put_cycles();
            self.put("mtc", next / TICKS_AN_MTC % 256, 0);
        }
        self.ticks.0 = end;
    }

    fn flush(&mut self) {
        if !self.outcomes.is_empty() {
            self.put_cycles();
            let outcomes = std::mem::take(&mut self.outcomes);
            self.put(
                "tnt",
                outcomes.iter().fold(0, |all, &it| all << 1 | u64::from(it)),
                outcomes.len() as u64,
            );
        }
        std::mem::take(&mut self.deferred)
            .into_iter()
            .for_each(|target| self.put_address("tip", target));
    }

    fn branch(&mut self, taken: bool) {
        self.outcomes.push(taken);
        if self.outcomes.len() == 47 {
            self.flush();
        }
    }

    fn put_now(&mut self, name: &str, address: u64) {
        self.flush();
        self.put_cycles();
        self.put_address(name, address);
    }

    fn sync(&mut self, address: u64) {
        self.flush();
        if !self.listing.is_empty() {
            self.put_cycles();
        }
        let ticks = self.ticks.0;
        for (name, a, b) in [
            ("psb", 0, 0),
            ("tsc", ticks, 0),
            ("tma", ticks / TICKS_A_CRYSTAL % 65536, ticks % TICKS_A_CRYSTAL),
            ("cbr", 12, 0),
            ("mode", 64, 0),
            ("tsx", self.in_transaction.into(), 0),
        ] {
            self.put(name, a, b);
        }
        (self.last_address, self.calls) = Default::default();
        self.put_address("fup", address);
        self.put("psbend", 0, 0);
    }

    fn enter_kernel(&mut self, back: u64, cycles: u64) {
        self.flush();
        self.put("pgd", 0, 0);
        self.pass_time(cycles);
        self.put_now("pge", back);
    }

    /// Something that comes before the instruction at `address`. Gives whether it leads to `other`.
    fn happen(&mut self, choice: u64, address: u64, other: u64) -> bool {
        match choice % 24 {
            0 => self.sync(address),
            1 => {
                self.put_now("fup", address);
                self.enter_kernel(address, choice / 24 % 3000);
            }
            2 => self.put(["pad", "mnt"][choice as usize / 24 % 2], 7, 0),
            3 => self.flush(),
            4 => {
                self.flush();
                self.in_transaction ^= true;
                self.put("tsx", self.in_transaction.into(), 0);
                self.put_address("fup", address);
            }
            5 => {
                self.flush();
                if std::mem::take(&mut self.in_transaction) {
                    self.put("tsx", 0, 1);
                }
                self.put_address("fup", address);
                self.put_address("tip", other);
                return true;
            }
            6 if (choice / 24).is_multiple_of(4) => {
                self.flush();
                self.put("ovf", 0, 0);
                (self.last_address, self.calls) = Default::default();
                self.put_address("fup", other);
                return true;
            }
            _ => {}
        }
        false
    }
}

/// A line for each packet, with its name and two numbers.
pub fn run(program: &[Branch], choices: &[[u64; 3]]) -> String {
    let address = |index: u64| BASE + index * SIZE;
    let (mut cpu, mut at) = (Cpu { ticks: (1 << 40, 1 << 40), ..Cpu::default() }, 0);
    cpu.sync(BASE);
    for &[event, choice, cycles] in choices {
        let anywhere = choice / 4 % program.len() as u64;
        cpu.pass_time(cycles % 90);
        // Each block starts with at least two no-ops.
        if cpu.happen(event, address(at) + cycles % 3, address(anywhere)) {
            at = anywhere;
            continue;
        }
        at = match program[at as usize] {
            Branch::Conditional(target) => {
                cpu.branch(choice % 2 == 1);
                if choice % 2 == 1 { target } else { at + 1 }
            }
            Branch::Jump(target) => target,
            Branch::Call(target) => {
                cpu.calls.push(at + 1);
                cpu.calls.drain(..cpu.calls.len().saturating_sub(60));
                target
            }
            Branch::Return if choice % 4 > 0 && !cpu.calls.is_empty() => {
                cpu.branch(true);
                cpu.calls.pop().unwrap()
            }
            Branch::Computed if choice % 2 == 0 && !cpu.outcomes.is_empty() => {
                cpu.deferred.push(address(anywhere));
                anywhere
            }
            Branch::Return | Branch::Computed => {
                cpu.calls.retain(|_| matches!(program[at as usize], Branch::Computed));
                cpu.put_now("tip", address(anywhere));
                anywhere
            }
            Branch::SystemCall => {
                cpu.enter_kernel(address(at + 1), choice % 3000);
                at + 1
            }
        };
    }
    cpu.put_now("fup", address(at));
    cpu.put("pgd", 0, 0);
    cpu.listing
}
