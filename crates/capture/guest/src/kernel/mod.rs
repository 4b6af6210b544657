//! Follows a guest's kernel by the stores that it makes, with no help from the firmware.
//!
//! A [description](Description) names a few variables and fields, and the ELF file's DWARF says where
//! those are. The plugin reports each store by the kernel's code, with its value. From those we keep a
//! *shadow* of the kernel's memory, and put in their place the few steps that say which task runs, when
//! one becomes ready or waits, and how full each object is. Nothing else of the guest's memory reaches
//! the recording.

mod code;
mod description;
mod layout;
mod memory;
mod objects;
mod shadow;
mod tasks;
mod ticks;

use std::ops::Range;
use std::sync::Arc;

use coreglass_model::event::Event;
use coreglass_model::steps::{Decoder, Step};
use coreglass_symbols::elf::{Binary, LineReader};
pub use description::Description;
use layout::Layout;
use memory::{Memory, Store};
use objects::Objects;
use shadow::Shadow;
use tasks::{Follower, Tasks};
use ticks::Ticks;

/// What the stores so far call for.
#[derive(Default)]
pub struct News {
    steps: Vec<Step>,
    pub events: Vec<Event>,
}

pub struct Kernel {
    /// The code whose stores it needs, in order.
    pub code: Vec<Range<u64>>,
    memory: Memory,
    tasks: Tasks,
    objects: Objects,
    ticks: Ticks,
    pub news: News,
}

/// The first of these kernels that a file has in it, with that file.
pub fn find(
    descriptions: impl IntoIterator<Item = Description>,
    binaries: &[Arc<Binary>],
) -> Option<(Description, &Arc<Binary>)> {
    descriptions.into_iter().find_map(|description| {
        let binary = binaries.iter().find(|binary| Layout::applies(&description, binary))?;
        Some((description, binary))
    })
}

impl Kernel {
    /// An error says what the file lacks.
    pub fn new(description: &Description, binary: &Arc<Binary>) -> Result<Self, String> {
        let mut reader =
            LineReader::open(binary).ok_or("it has no debug information; build it with -g")?;
        let layout = Layout::resolve(description, binary, &reader.types())?;
        Ok(Self {
            code: code::watched(description, binary, &mut reader),
            objects: Objects::new(&layout),
            memory: Memory { binary: binary.clone(), layout, shadow: Shadow::default() },
            tasks: Tasks::default(),
            ticks: Ticks::default(),
            news: News::default(),
        })
    }

    /// Appends `steps` to `out`, with what each store means in place of the store.
    pub fn interpret(&mut self, steps: &[u8], out: &mut Vec<u8>) {
        let (mut decoder, mut copied) = (Decoder::new(steps), 0);
        loop {
            decoder.skip_blocks();
            let start = steps.len() - decoder.left();
            match decoder.next() {
                Some(Step::Stored { size, address, value }) => {
                    out.extend(&steps[copied..start]);
                    copied = steps.len() - decoder.left();
                    self.store(Store { address, size: size.into(), value });
                    self.news.steps.drain(..).for_each(|step| step.encode(out));
                }
                Some(_) => {}
                None => return out.extend(&steps[copied..]),
            }
        }
    }

    /// The steps that say how things stand, for a recording that starts late.
    pub fn restate(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let steps =
            [Step::Cpu(0)].into_iter().chain(self.objects.restate()).chain(self.tasks.restate());
        steps.for_each(|step| step.encode(&mut out));
        out
    }

    fn store(&mut self, store: Store) {
        let Self { memory, tasks, objects, ticks, news, .. } = self;
        memory.shadow.write(store.address, store.size, store.value);
        ticks.store(memory, store, &mut news.steps);
        objects.store(memory, store, &|task| tasks.id(task), news);
        Follower { memory, tasks, objects, news }.store(store);
    }
}
