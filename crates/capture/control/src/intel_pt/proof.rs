//! Has Intel PT trace a routine whose flow is known, before anything relies on it.

use std::io;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{self, thread_id};
use coreglass_linux::{error_text, memory, probe};
use coreglass_model::event::Event;
use coreglass_model::flow::{Block, Flow};
use coreglass_model::units::size;
use coreglass_perf::convert::{Buffers, Converter};
use coreglass_perf::{Occupancy, describe_running};
use coreglass_pt::{Image, Trace};
use coreglass_recorder::{Obstacle, Recording};

use super::streams::Streams;
use super::{Timing, Unit};

/// How often the routine goes round. That is enough for several sync points.
pub const ROUNDS: u64 = 100_000;
/// A CPU writes some hundred megabytes a second, and a buffer must last while we wait for one.
const LEAST_FOR_CPU: usize = 2 << 20;
const FOR_THREAD: usize = 256 << 10;

/// What came of tracing the routine.
pub struct Trial {
    /// The packets.
    pub buffers: Buffers,
    /// Who ran where.
    pub occupancy: Occupancy,
    /// The bytes of each CPU's buffer, and how many were asked for, if CPUs had buffers.
    pub sizes: Option<(usize, usize)>,
    /// The kernel has said that it could not switch tracing on.
    pub was_suppressed: bool,
}

impl Unit {
    /// Whether it gives the right flow here, with a buffer of `size_for_cpu` bytes for each CPU or
    /// else with one for each thread.
    pub fn prove(&self, size_for_cpu: Option<usize>) -> Result<(), Obstacle> {
        let failed = |error| format!("a trial of Intel PT failed ({})", error_text(&error));
        let trial = self.try_out(size_for_cpu).map_err(failed);
        trial.map_err(|cause| Obstacle::new(cause, "raise ulimit -l and ulimit -n"))?.judge()
    }

    fn try_out(&self, size_for_cpu: Option<usize>) -> io::Result<Trial> {
        let cpus = size_for_cpu.map(|_| Sysfs::default().online_cpus());
        let mut streams =
            Streams::new(self, Timing::Crystal, cpus, size_for_cpu.unwrap_or(FOR_THREAD), false)?;
        // A command must not inherit the higher limit.
        let limit = system::locked_memory_limit();
        size_for_cpu.iter().for_each(|_| _ = system::raise_locked_memory_limit());
        let opened = streams.open(thread_id(), None);
        system::set_locked_memory_limit(limit);
        opened?;
        streams.learn_time();
        streams.set_enabled(true)?;
        probe::run(ROUNDS);
        streams.set_enabled(false)?;
        streams.drain(false, drop)?;
        streams.close_all()?;
        Ok(Trial {
            occupancy: streams.decoder.take_occupancy(),
            sizes: size_for_cpu.map(|wanted| (streams.size, wanted)),
            was_suppressed: streams.decoder.was_suppressed(),
            buffers: streams.buffers,
        })
    }
}

impl Trial {
    /// Whether Intel PT can be relied on.
    pub fn judge(&self) -> Result<(), Obstacle> {
        match self.sizes {
            _ if self.was_suppressed => Err(Obstacle::new(
                "this CPU cannot run Intel PT while it hosts virtual machines",
                "stop them, and unload kvm_intel",
            )),
            Some(_) if self.buffers.setting.processor.time_multiplier == 0 => Err(Obstacle::new(
                "the kernel does not keep time by the TSC, as Intel PT needs",
                "use --buffers thread",
            )),
            Some((bytes, wanted)) if bytes < wanted.min(LEAST_FOR_CPU) => Err(Obstacle::new(
                format!(
                    "locked memory leaves Intel PT only {} a CPU, which would overflow",
                    size(bytes as u64)
                ),
                "raise ulimit -l",
            )),
            _ if self.rounds().is_ok_and(|rounds| rounds == Some(ROUNDS)) => Ok(()),
            _ => Err(Obstacle::new(
                "Intel PT gave the wrong flow for a known routine",
                "--engine pt uses it all the same",
            )),
        }
    }

    /// How often the packets say that the routine went round, unless they have gaps.
    fn rounds(&self) -> io::Result<Option<u64>> {
        let (procfs, recording, mut events) =
            (Procfs::default(), Recording::nameless(), Vec::new());
        let mut converter = Converter::live(&recording, procfs.clone());
        converter.expect_flow();
        describe_running(&procfs, &[std::process::id()], false, |record| converter.convert(record));
        converter.convert_flow(&self.buffers, &self.occupancy, false, &mut |event| {
            events.push(event.clone());
            Ok(())
        })?;
        let mut image = Image::default();
        let mut events: Vec<Event> =
            events.into_iter().filter_map(|event| image.take(event)).collect();
        let tallies = Trace::new(&mut events, &image, false).tally(&|_| true, &|_| 0)?;
        let call = memory::read(std::process::id(), probe::address(), 5);
        let is_round = |(block, _): &(&Block, _)| {
            *block.code == call && block.address % 4096 == probe::address() % 4096
        };
        let rounds = tallies.runs.iter().filter(is_round).map(|(_, runs)| runs.times).sum();
        Ok(tallies.gaps.is_empty().then_some(rounds))
    }
}
