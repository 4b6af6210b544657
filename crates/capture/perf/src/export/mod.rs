//! A recorded trace in the terms of other tools: processes with files, and threads with streams.

pub(crate) mod elf;
pub mod perf_data;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{
    Event, Function, Mapped, Module, NameOrigin, Packets, Processor, Thread,
};
use coreglass_model::order::Order;
use coreglass_model::text::base_name;
use coreglass_pt::Image;
use coreglass_pt::joined::{Joiner, tail};
use coreglass_pt::stretch::Unpacker;
use coreglass_symbols::elf::Binary;
use foldhash::HashMap;

/// Recorded code that is further apart goes into files of its own.
const MAX_HOLE: u64 = 4 << 20;

/// A file that a process had loaded.
#[derive(Clone)]
pub struct Loaded {
    /// What the process knew it as.
    pub path: String,
    /// The file at that path if it is still the same, or else one made from the recorded code.
    pub binary: Arc<Binary>,
    /// Whether it is that very file.
    pub is_original: bool,
    /// What loading added to its addresses.
    pub bias: u64,
}

/// One program that one process ran.
pub struct Process {
    /// As in [`Packets`].
    pub space: u32,
    /// Each with its stretches, of which there is at least one.
    pub threads: Vec<(Thread, Vec<Packets>)>,
    /// Those that code ran from.
    pub files: Vec<Loaded>,
}

/// Gathers the events of a trace. The stretches stay in memory, in their packed form.
#[derive(Default)]
pub struct Gatherer {
    image: Image,
    modules: HashMap<u32, Module>,
    functions: HashMap<u32, Vec<Function>>,
    threads: BTreeMap<u32, Thread>,
    stretches: BTreeMap<(u32, u32), Vec<Packets>>,
    processor: Processor,
}

/// A trace that is ready to be written or served.
pub struct Exported {
    /// In the order in which they began.
    pub processes: Vec<Process>,
    /// The CPU that made it, with the conversion of the time stamps that the streams have.
    pub processor: Processor,
    /// The recorded code.
    pub image: Image,
    /// What the other tool will not show rightly.
    pub caveats: Vec<Caveat>,
}

impl Gatherer {
    /// Takes the next event. Only stretches that reach into `window_ns` are kept.
    pub fn add(&mut self, event: Event, window_ns: &Range<u64>) {
        match self.image.take(event) {
            Some(Event::Module(module)) => _ = self.modules.insert(module.id, module),
            Some(Event::Thread(thread)) => _ = self.threads.insert(thread.id, thread),
            Some(Event::Processor(processor)) => self.processor = processor,
            Some(Event::Function(it)) if it.origin() == NameOrigin::Symbol => {
                self.functions.entry(it.module).or_default().push(it)
            }
            Some(Event::Packets(it))
                if it.end_ns >= window_ns.start && it.start_ns < window_ns.end =>
            {
                let stretch =
                    Packets { moment_instructions: Vec::new(), moment_ns: Vec::new(), ..it };
                self.stretches.entry((stretch.space, stretch.thread)).or_default().push(stretch);
            }
            _ => {}
        }
    }

    /// With the threads that are `wanted`.
    pub fn finish(mut self, wanted: impl Fn(&Thread) -> bool) -> Exported {
        let processor = self.conversion();
        let mut threads: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        for ((space, id), stretches) in std::mem::take(&mut self.stretches) {
            let thread = self.threads.get(&id).filter(|thread| wanted(thread));
            thread.into_iter().for_each(|thread| {
                threads.entry(space).or_default().push((thread.clone(), stretches.clone()))
            });
        }
        let mut pages: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (mapped, bytes) in
            self.image.mappings().filter(|mapping| threads.contains_key(&mapping.0.space))
        {
            pages
                .entry((mapped.space, mapped.module, mapped.start.wrapping_sub(mapped.address)))
                .or_default()
                .push((mapped, bytes));
        }
        let was_replaced = pages.values().flatten().any(|page| page.0.epoch > 0);
        let mut files: HashMap<u32, Vec<Loaded>> = HashMap::default();
        for ((space, module, bias), pages) in pages {
            files.entry(space).or_default().extend(self.files_of(module, bias, pages));
        }
        let process = |(space, threads)| Process {
            space,
            threads,
            files: files.remove(&space).unwrap_or_default(),
        };
        Exported {
            processes: threads.into_iter().map(process).collect(),
            processor,
            image: self.image,
            caveats: Vec::from_iter(was_replaced.then_some(Caveat::CodeReplaced)),
        }
    }

    /// From time stamps to the recording's nanoseconds, a second later, as tools take 0 for none.
    fn conversion(&self) -> Processor {
        const SHIFT: u32 = 28;
        let all = || self.stretches.values().flatten();
        let (first_ticks, first_ns) =
            all().map(|stretch| (stretch.start_ticks, stretch.start_ns)).min().unwrap_or_default();
        let (last_ticks, last_ns) =
            all().map(|stretch| (stretch.end_ticks, stretch.end_ns)).max().unwrap_or_default();
        let ratio = (u128::from(last_ns.saturating_sub(first_ns)) << SHIFT)
            .checked_div(last_ticks.saturating_sub(first_ticks).into());
        let time_multiplier =
            ratio.and_then(|ratio| u32::try_from(ratio).ok()).unwrap_or(1 << SHIFT).max(1);
        let scaled =
            Processor { time_multiplier, time_shift: SHIFT, time_zero: 0, ..self.processor };
        let time_zero = first_ns
            .wrapping_add(coreglass_model::units::SECOND)
            .wrapping_sub(scaled.time_ns(first_ticks));
        Processor { time_zero, ..scaled }
    }

    fn files_of(&self, module: u32, bias: u64, mut pages: Vec<(&Mapped, &[u8])>) -> Vec<Loaded> {
        let Module { path, build_id, .. } = self.modules.get(&module).cloned().unwrap_or_default();
        let is_same = |binary: &Binary| {
            let has = |(mapped, bytes): &(&Mapped, &[u8])| {
                bytes.starts_with(
                    binary.code(mapped.address..mapped.address.saturating_add(bytes.len() as u64)),
                )
            };
            binary.build_id() == build_id && (!build_id.is_empty() || pages.iter().all(has))
        };
        if let Some(binary) = Some(&path)
            .filter(|path| path.starts_with('/'))
            .and_then(|path| Binary::open(Path::new(path)).ok())
            .filter(is_same)
        {
            return vec![Loaded { path, binary: Arc::new(binary), is_original: true, bias }];
        }
        pages.order_by_key(|(mapped, _)| (mapped.address / 4096, mapped.epoch));
        let functions = self.functions.get(&module).map_or(&[][..], Vec::as_slice);
        let made = |run: &[(&Mapped, &[u8])]| {
            let pieces = Vec::from_iter(run.iter().map(|&(mapped, bytes)| (mapped.address, bytes)));
            let binary = Binary::parse(
                elf::make(&pieces, functions).into(),
                path.clone().into(),
                Arc::default(),
            )
            .ok()?;
            Some(Loaded { path: path.clone(), binary: Arc::new(binary), is_original: false, bias })
        };
        pages
            .chunk_by(|a, b| a.0.address.abs_diff(b.0.address) <= MAX_HOLE)
            .filter_map(made)
            .collect()
    }
}

/// Copies of files, each made once, in a folder of its own and under its own name.
#[derive(Default)]
pub struct Copies {
    made: Vec<Arc<Binary>>,
}

impl Copies {
    /// The relative path of a file's copy. If there is none yet, `store` is asked to write it there.
    pub fn place(
        &mut self,
        file: &Loaded,
        store: impl FnOnce(&Path, &[u8]) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        let safe = |letter: char| {
            if letter.is_ascii_alphanumeric() || "+-._".contains(letter) { letter } else { '_' }
        };
        let name = String::from_iter(
            base_name(&file.path).trim_start_matches('.').chars().take(100).map(safe),
        );
        let known = self.made.iter().position(|known| {
            known.path() == file.binary.path() && known.bytes() == file.binary.bytes()
        });
        let own = PathBuf::from(known.unwrap_or(self.made.len()).to_string());
        let place = own.join(if name.is_empty() { "code" } else { &name });
        if known.is_none() {
            store(&place, file.binary.bytes())?;
            self.made.push(file.binary.clone());
        }
        Ok(place)
    }
}

/// Passes on a thread's stream, piece by piece.
pub fn stream(
    image: &Image,
    stretches: &[Packets],
    mut write: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut joiner, mut unpacker, mut bytes) =
        (Joiner::default(), Unpacker::default(), Vec::new());
    for stretch in stretches {
        if bytes.len() >= 1 << 20 {
            write(&std::mem::take(&mut bytes))?;
        }
        match unpacker.unpack(image, stretch) {
            Some(packets) => joiner.add(stretch, packets, &mut bytes),
            None => continue,
        }
    }
    joiner.finish(&mut bytes);
    write(&bytes)
}

impl Exported {
    /// The end of a thread's stream, in at most `size` bytes.
    pub fn tail(&self, stretches: &[Packets], size: usize) -> Vec<u8> {
        let mut unpacker = Unpacker::default();
        let unpack = |stretch: &Packets| {
            Some((stretch.clone(), unpacker.unpack(&self.image, stretch)?.to_vec()))
        };
        tail(&self.image, stretches.iter().rev().filter_map(unpack), size)
    }
}
