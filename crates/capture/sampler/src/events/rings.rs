//! Maps rings for each CPU, as large as the limits on locked memory allow.

use std::io;

use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::{error_text, system};
use coreglass_model::units::size;

use super::plan::Planner;
use crate::Obstacle;

const LARGEST: usize = 4 << 20;
/// The kernel grants each user twice this on each CPU by default, whatever `ulimit -l` says.
pub const USUAL: usize = 256 << 10;
const SMALLEST: usize = 16 << 10;
const ALL_TOGETHER: usize = 32 << 20;

/// The rings of a recording, in the order of the planner's CPUs.
pub struct Rings {
    /// For samples of time. They have their own, so that they can overflow at no cost to other records.
    pub samples: Vec<Ring>,
    pub others: Vec<Ring>,
}

pub fn map(planner: &Planner) -> Result<Rings, Obstacle> {
    let size = (ALL_TOGETHER / planner.cpus().len().max(1)).clamp(2 * USUAL, LARGEST);
    shrink_until_mapped(size, |size| {
        let samples = map_each(planner, size)?;
        let others = map_each(planner, size)
            .or_else(|_| map_each(planner, (size / 2).max(system::page_size())))?;
        Ok(Rings { samples, others })
    })
}

/// One for each CPU, of at most `size` bytes.
pub fn map_up_to(planner: &Planner, size: usize) -> Result<Vec<Ring>, Obstacle> {
    shrink_until_mapped(size, |size| map_each(planner, size))
}

fn map_each(planner: &Planner, size: usize) -> io::Result<Vec<Ring>> {
    // Each belongs to an idle event on our own thread, which cannot end before we do.
    let idle = planner.idle_event();
    let attr = Attr { flags: idle.flags | flag::WATERMARK, wakeup: watermark(size), ..idle };
    let map_one = |&cpu: &u32| Ring::map(PerfEvent::open(&attr, Scope::Caller, Some(cpu))?, size);
    planner.cpus().iter().map(map_one).collect()
}

fn shrink_until_mapped<T>(
    size: usize,
    map: impl Fn(usize) -> io::Result<T>,
) -> Result<T, Obstacle> {
    system::raise_locked_memory_limit();
    let mut size = 1 << size.ilog2();
    loop {
        match map(size) {
            Ok(rings) => return Ok(rings),
            Err(_) if size > SMALLEST.max(system::page_size()) => size /= 2,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(locked_memory_obstacle());
            }
            Err(error) => {
                let cause = format!("no ring buffer can be set up ({})", error_text(&error));
                return Err(Obstacle::new(cause, "check ulimit -n and free memory"));
            }
        }
    }
}

/// How full a ring gets before it wakes the reader. A large one can afford fewer wake-ups.
fn watermark(ring_size: usize) -> u32 {
    (ring_size / 8 * if ring_size > 2 * USUAL { 3 } else { 2 }) as u32
}

pub fn locked_memory_obstacle() -> Obstacle {
    let limit = system::raise_locked_memory_limit().map_or("unlimited".into(), size);
    Obstacle::new(
        format!(
            "this user's locked memory is used up (kernel.perf_event_mlock_kb, then ulimit -l at {limit})"
        ),
        "stop this user's other profilers, or raise ulimit -l",
    )
}
