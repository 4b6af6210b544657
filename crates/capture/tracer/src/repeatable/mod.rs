//! Takes away what makes one run of a program differ from the next, other than time and other threads.

mod cpu;

use std::path::Path;

use coreglass_linux::memory;
use coreglass_linux::procfs::Procfs;
pub use cpu::Level;

use crate::calls::Call;

/// It is watched in a repeatable run.
pub const GETRANDOM: i64 = 318;
/// `read` and `pread`. They are watched once a process has opened a device of random bytes.
pub const READS: [i64; 2] = [0, 17];
pub const DEVICES: [&str; 2] = ["/dev/urandom", "/dev/random"];

/// Where a call will put random bytes, if it will.
pub fn random_buffer(call: &Call, procfs: &Procfs, tid: u32) -> Option<u64> {
    let [first, second, ..] = call.arguments;
    let is_device = || {
        let path = std::fs::read_link(procfs.path(tid, &format!("fd/{}", first as u32)));
        path.is_ok_and(|path| DEVICES.map(Path::new).contains(&&*path))
    };
    match call.number {
        GETRANDOM => Some(first),
        number => (READS.contains(&number) && is_device()).then_some(second),
    }
}

/// One process's stand-in for the kernel's random bytes. It is SplitMix64.
#[derive(Clone, Copy, Default)]
pub struct Dice(u64);

impl Dice {
    fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Those of a child or a new program, which must not draw the same names and ids.
    pub fn split(&mut self) -> Self {
        Self(self.roll())
    }

    /// Overwrites so many bytes of a stopped thread's memory.
    pub fn fill(&mut self, tid: u32, address: u64, length: usize) {
        let bytes = std::iter::repeat_with(|| self.roll().to_le_bytes()).flatten();
        memory::write(tid, address, &Vec::from_iter(bytes.take(length)));
    }

    /// For a program that has not run yet, whose `stack` pointer leads to its auxiliary vector. That loses its
    /// random bytes, and its vDSO, whose code differs between kernels and loops when it meets a clock tick.
    pub fn prepare_program(&mut self, tid: u32, stack: u64) -> Option<()> {
        const PAGE: usize = 4096;
        let pages = (stack..).step_by(PAGE).map(|at| memory::read(tid, at, PAGE));
        let words_of = |page: Vec<u8>| {
            Vec::from_iter(page.as_chunks().0.iter().copied().map(u64::from_le_bytes))
        };
        let words = pages.take_while(|page| !page.is_empty()).flat_map(words_of);
        let mut words = (stack..).step_by(8).zip(words).skip(1);
        // The arguments and then the environment each end in a null pointer.
        (0..2).try_for_each(|_| words.find(|&(_, word)| word == 0).map(drop))?;
        loop {
            match (words.next()?, words.next()?.1) {
                ((_, libc::AT_NULL), _) => return Some(()),
                ((_, libc::AT_RANDOM), address) => self.fill(tid, address, 16),
                ((at, libc::AT_SYSINFO_EHDR), _) => {
                    _ = memory::write(tid, at, &libc::AT_IGNORE.to_le_bytes())
                }
                _ => {}
            }
        }
    }
}
