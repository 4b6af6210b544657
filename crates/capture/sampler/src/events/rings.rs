//! Maps one ring for each CPU, as large as the limits on locked memory allow.

use std::io;

use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::{error_text, system};
use coreglass_model::units::size;

use super::plan::Planner;
use crate::Obstacle;

const LARGEST: usize = 4 << 20;
/// What the kernel grants each user on each CPU by default, whatever `ulimit -l` says.
pub const USUAL: usize = 512 << 10;
const SMALLEST: usize = 16 << 10;
const ALL_TOGETHER: usize = 32 << 20;

/// Rings for samples with stacks, in the order of the planner's CPUs.
pub fn map(planner: &Planner) -> Result<Vec<Ring>, Obstacle> {
    map_up_to(planner, (ALL_TOGETHER / planner.cpus().len().max(1)).clamp(USUAL, LARGEST))
}

/// The same, each of at most `size` bytes.
pub fn map_up_to(planner: &Planner, size: usize) -> Result<Vec<Ring>, Obstacle> {
    system::raise_locked_memory_limit();
    let mut ring_size = 1 << size.ilog2();
    loop {
        // Each belongs to an idle event on our own thread, which cannot end before we do.
        let map_one = |&cpu: &u32| {
            let idle = planner.idle_event();
            let attr =
                Attr { flags: idle.flags | flag::WATERMARK, wakeup: watermark(ring_size), ..idle };
            Ring::map(PerfEvent::open(&attr, Scope::Caller, Some(cpu))?, ring_size)
        };
        match planner.cpus().iter().map(map_one).collect::<io::Result<_>>() {
            Ok(rings) => return Ok(rings),
            Err(_) if ring_size > SMALLEST.max(system::page_size()) => ring_size /= 2,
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
    (ring_size / 8 * if ring_size > USUAL { 3 } else { 2 }) as u32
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
