//! Turns buffers of Intel PT packets into each thread's stretches, with the code that they ran.

mod buffers;
mod history;
mod library;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use buffers::Spool;
pub use buffers::{Buffers, Filter, Owner};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Ending, Engine, Event, Packets, Thread, Tracing};
use coreglass_model::order::Order;
use coreglass_pt::hardware::{Context, Keeper, Totals, follow};
use coreglass_pt::stretch::Packer;
pub(super) use history::History;
use library::Library;
use prost::Message;

use super::Converter;
use super::tasks::Region;
use crate::Occupancy;

/// Stretches wait here, as those of a thread come from several CPUs' buffers.
struct Shelf {
    spool: Spool,
    packer: Packer,
    /// Each stretch's start, end and place in the spool.
    stretches: BTreeMap<u32, Vec<(u64, u64, Range<u64>)>>,
    threads: BTreeMap<u32, Thread>,
    failure: io::Result<()>,
    /// How often tracing came on for a thread that nothing is known of.
    strangers: u64,
}

struct BufferKeeper<'a> {
    owner: Owner,
    buffers: &'a Buffers,
    history: &'a History,
    occupancy: &'a Occupancy,
    start_ns: u64,
    shelf: &'a mut Shelf,
}

impl Keeper for BufferKeeper<'_> {
    fn context(&mut self, ticks: Option<u64>, address: u64) -> Option<Context> {
        let processor = &self.buffers.setting.processor;
        let time_ns =
            ticks.filter(|_| processor.time_multiplier > 0).map(|ticks| processor.time_ns(ticks));
        if self.buffers.trigger.as_ref().is_some_and(|trigger| time_ns > Some(trigger.0)) {
            return None;
        }
        let runner = match self.owner {
            Owner::Thread(tid) => Some((0, (0, tid))),
            Owner::Cpu(cpu) => time_ns.and_then(|time_ns| self.occupancy.turn_at(cpu, time_ns)),
        };
        let found = runner.and_then(|(_, (_, tid))| self.history.context(tid, time_ns, address));
        self.shelf.strangers += u64::from(found.is_none() && address != 0);
        let (context, thread) = found?;
        self.shelf.threads.entry(thread.id).or_insert_with(|| thread.clone());
        Some(Context { turn: runner?.0, ..context })
    }

    fn time_ns(&self, ticks: u64) -> u64 {
        self.buffers.setting.processor.time_ns(ticks).saturating_sub(self.start_ns)
    }

    fn filters(&self, space: u32) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        for filter in &self.buffers.filters {
            for mapping in &self.history.spaces[space as usize].mappings {
                if let Region::File { module, to_offset } = &mapping.region
                    && filter.path == *module.description.path
                {
                    ranges.push(
                        filter.range.start.wrapping_sub(*to_offset)
                            ..filter.range.end.wrapping_sub(*to_offset),
                    );
                }
            }
        }
        ranges
    }

    fn keep(&mut self, mut stretch: Packets, packets: &[u8]) {
        let Shelf { spool, packer, stretches, failure, .. } = &mut *self.shelf;
        let stored = packer.pack(packets).and_then(|packed| {
            stretch.packed = packed;
            spool.add(&stretch.encode_to_vec())
        });
        match stored {
            Ok(place) => stretches.entry(stretch.thread).or_default().push((
                stretch.start_ns,
                stretch.end_ns,
                place,
            )),
            Err(error) => *failure = Err(error),
        }
    }
}

impl Converter {
    /// Readies it for [`Self::convert_flow`], from before the first record.
    pub fn expect_flow(&mut self) {
        self.history.get_or_insert_default();
    }

    /// Passes on the flow of `buffers`. All records must have been converted. With `has_samples`,
    /// buffers of which nothing can be decoded leave the recording one of samples.
    pub fn convert_flow(
        &mut self,
        buffers: &Buffers,
        occupancy: &Occupancy,
        has_samples: bool,
        write: &mut dyn FnMut(&Event) -> io::Result<()>,
    ) -> io::Result<()> {
        let history = &self.history.take().unwrap_or_default();
        let library = Library::new(history, self.context.is_live());
        let (spool, packer, (stretches, threads)) =
            (Spool::new()?, Packer::new()?, Default::default());
        let mut shelf = Shelf { spool, packer, stretches, threads, failure: Ok(()), strangers: 0 };
        let (start_ns, mut all) = (self.output.start_ns(), Vec::new());
        for owner in buffers.owners() {
            let keeper =
                BufferKeeper { owner, buffers, history, occupancy, start_ns, shelf: &mut shelf };
            let mut fed = Ok(());
            all.push(
                follow(&library, &buffers.setting, keeper, |reader| {
                    fed = buffers.feed(owner, reader)
                })
                .1,
            );
            fed?;
        }
        shelf.failure?;
        let any = |has: fn(&Totals) -> bool| all.iter().any(has);
        let missed = library.write(&mut self.output);
        let mut caveats =
            Vec::from_iter((!missed.is_empty()).then_some(Caveat::CodeMissing { files: missed }));
        if has_samples && !any(|outcome| outcome.instructions > 0) {
            self.output.push(Caveat::TraceUndecoded { bytes: buffers.size() });
            caveats.into_iter().for_each(|caveat| self.output.push(caveat));
            return Ok(());
        }
        let has_time =
            any(|outcome| outcome.has_time) && buffers.setting.processor.time_multiplier > 0;
        let remarks = [
            (!has_time, Caveat::NoTimes),
            (any(|outcome| outcome.kernel_entries > 0), Caveat::KernelFlowLeftOut),
            (shelf.strangers > 0, Caveat::UnknownThreads),
            (!buffers.filters.is_empty(), Caveat::AddressFiltered),
            (has_samples, Caveat::AlsoSamples),
        ];
        caveats.extend(remarks.into_iter().filter_map(|(holds, caveat)| holds.then_some(caveat)));
        let timed = has_time && any(|outcome| outcome.is_timed);
        self.output.push(Tracing {
            engine: Engine::IntelPt.into(),
            kept: buffers.kept.into(),
            timed,
            ..Tracing::default()
        });
        self.output.push(buffers.setting.processor);
        caveats.into_iter().for_each(|caveat| self.output.push(caveat));
        shelf.threads.into_values().for_each(|thread| self.output.push(thread));
        if let Some((time_ns, tid, what)) = buffers.trigger.clone()
            && let Some((Context { thread, .. }, _)) = history.context(tid, Some(time_ns), 0)
        {
            self.output.push(Ending { thread, what, after_slow_call: false });
        }
        // Stretches take the place of a journal.
        self.output.recording.rewind();
        self.take_events().iter().try_for_each(&mut *write)?;
        let is_shared = buffers.owners().any(|owner| matches!(owner, Owner::Cpu(_)));
        for mut stretches in shelf.stretches.into_values() {
            if is_shared {
                stretches.order_by_key(|stretch| (stretch.0, stretch.1));
            }
            for (sequence, (_, end_ns, place)) in (0..).zip(stretches) {
                let mut bytes = Vec::new();
                shelf.spool.read(place, &mut bytes)?;
                write(&Packets { sequence, ..Packets::decode(&bytes[..])? }.into())?;
                self.now_ns = self.now_ns.max(start_ns.saturating_add(end_ns));
            }
        }
        Ok(())
    }
}
