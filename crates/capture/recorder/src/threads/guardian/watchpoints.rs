//! The watchpoints of one address space, in x86-64's debug registers.
//!
//! Each thread has its own registers, which outlast ptrace. So a thread gets the present ones whenever it is sent
//! on, and none when it is let go.

use std::io;

use coreglass_linux::ptrace::Tracee;

use crate::threads::Watch;

const STATUS: usize = 6;
const CONTROL: usize = 7;
const REGISTERS: usize = 4;

/// What a thread's registers watch: aligned parts of 1, 2, 4 or 8 bytes.
pub type Armed = Vec<Watch>;

#[derive(Default)]
pub struct Watchpoints {
    all: Vec<Watch>,
    pub were_ever_set: bool,
}

fn parts(&Watch { mut address, length, includes_reads }: &Watch) -> impl Iterator<Item = Watch> {
    let end = address.saturating_add(length);
    std::iter::from_fn(move || {
        let length = 1 << (end - address).checked_ilog2()?.min(address.trailing_zeros()).min(3);
        address += length;
        Some(Watch { address: address - length, length, includes_reads })
    })
}

impl Watchpoints {
    /// One more than fit, at most.
    pub fn armed(&self) -> Armed {
        let mut armed = Vec::new();
        for part in self.all.iter().flat_map(|watch| parts(watch).take(REGISTERS + 1)) {
            armed.extend((!armed.contains(&part)).then_some(part));
        }
        armed
    }

    pub fn set(&mut self, watch: Watch, is_set: bool) -> io::Result<()> {
        // The kernel refuses its own addresses only when a thread is sent on, which would be too late to say so.
        if watch.length == 0 || watch.address.saturating_add(watch.length) > (1 << 47) - 4096 {
            return Err(io::ErrorKind::InvalidInput.into());
        } else if !is_set {
            self.all.iter().position(|known| *known == watch).map(|index| self.all.remove(index));
            return Ok(());
        }
        self.all.push(watch);
        self.were_ever_set = true;
        if self.armed().len() > REGISTERS {
            self.all.pop();
            return Err(io::Error::other("the CPU watches at most four aligned words"));
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.all.clear();
    }
}

/// Changes a stopped thread's registers, which have what is `armed`.
pub fn arm(tracee: Tracee, armed: &mut Armed, wanted: Armed) -> io::Result<()> {
    if *armed == wanted {
        return Ok(());
    }
    tracee.set_debug_register(CONTROL, 0)?;
    armed.clear();
    let mut control = 0;
    for (index, &Watch { address, length, includes_reads }) in wanted.iter().enumerate() {
        tracee.set_debug_register(index, address)?;
        let size = [0b00, 0b01, 0b11, 0b10][length.ilog2() as usize];
        control |= 1 << (2 * index)
            | (size << 2 | if includes_reads { 0b11 } else { 0b01 }) << (16 + 4 * index);
    }
    tracee.set_debug_register(CONTROL, control).map(|()| *armed = wanted)
}

/// The address of the part that has raised a thread's SIGTRAP, if one has.
pub fn hit(tracee: Tracee, armed: &Armed) -> io::Result<Option<u64>> {
    if armed.is_empty() {
        return Ok(None);
    }
    let status = tracee.debug_register(STATUS)?;
    tracee.set_debug_register(STATUS, 0)?;
    Ok(armed
        .iter()
        .enumerate()
        .find(|(index, _)| status >> index & 1 == 1)
        .map(|(_, part)| part.address))
}
