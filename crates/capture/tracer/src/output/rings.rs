//! Each thread's last stretches, and all those of a call that is being timed.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use coreglass_model::event::Packets;
use coreglass_model::order::ordered_map;
use coreglass_pt::stretch::Packer;

/// The rings of all threads together hold at most this many times what one does.
const RINGS: u64 = 64;
/// The most that is kept beyond the rings, once it is compressed.
const MOST_PINNED: usize = 512 << 20;

pub type Stretch = (Packets, Vec<u8>);

#[derive(Default)]
struct Ring {
    size: u64,
    stretches: VecDeque<Stretch>,
    /// Stretches from this one on are kept when the ring has no more room for them.
    pin: Option<u64>,
    pinned: Vec<Packets>,
}

#[derive(Default)]
pub struct Rings {
    threads: BTreeMap<u32, Ring>,
    size: u64,
    pinned_size: usize,
    packer: Option<Packer>,
}

fn cost((_, packets): &Stretch) -> u64 {
    (packets.len() + size_of::<Stretch>()) as u64
}

fn pack(packer: &mut Option<Packer>, (header, packets): &Stretch) -> io::Result<Packets> {
    let packer = match packer {
        Some(packer) => packer,
        None => packer.insert(Packer::new()?),
    };
    let mut packed = packer.pack(packets)?;
    packed.shrink_to_fit();
    Ok(Packets { packed, ..header.clone() })
}

impl Rings {
    pub fn add(&mut self, stretch: Stretch, ring_size: u64) {
        let ring = self.threads.entry(stretch.0.thread).or_default();
        (ring.size, self.size) = (ring.size + cost(&stretch), self.size + cost(&stretch));
        ring.stretches.push_back(stretch);
        while let Some(oldest) =
            ring.stretches.pop_front_if(|oldest| ring.size - cost(oldest) >= ring_size)
        {
            (ring.size, self.size) = (ring.size - cost(&oldest), self.size - cost(&oldest));
            // One that is dropped shows as a gap.
            if ring.pin.is_some_and(|pin| pin <= oldest.0.sequence)
                && self.pinned_size < MOST_PINNED
                && let Ok(packed) = pack(&mut self.packer, &oldest)
            {
                self.pinned_size += packed.packed.len() + size_of::<Packets>();
                ring.pinned.push(packed);
            }
        }
        // The threads that have been quiet for longest go first. Most of them have ended.
        while self.size > RINGS * ring_size.max(1 << 20) {
            let worth = |ring: &Ring| {
                (ring.pin.is_some(), ring.stretches.back().map(|(header, _)| header.end_ns))
            };
            let Some((&quietest, _)) = self.threads.iter().min_by_key(|(_, ring)| worth(ring))
            else {
                break;
            };
            self.empty(quietest);
        }
    }

    pub fn pin(&mut self, thread: u32, first: Option<u64>) {
        let ring = self.threads.entry(thread).or_default();
        ring.pin = first;
        let is_free = |stretch: &mut Packets| first.is_none_or(|first| stretch.sequence < first);
        let freed = ring.pinned.extract_if(.., is_free);
        self.pinned_size -=
            freed.map(|stretch| stretch.packed.len() + size_of::<Packets>()).sum::<usize>();
    }

    pub fn empty(&mut self, thread: u32) {
        self.pin(thread, None);
        self.size -= self.threads.remove(&thread).map_or(0, |ring| ring.size);
    }

    pub fn newest_first(&self, thread: u32) -> impl Iterator<Item = &Stretch> {
        self.threads.get(&thread).into_iter().flat_map(|ring| ring.stretches.iter().rev())
    }

    /// Those of a thread's stretches with these numbers that are still there, compressed.
    pub fn copy(&mut self, thread: u32, range: Range<u64>) -> io::Result<Vec<Packets>> {
        let Some(ring) = self.threads.get(&thread) else { return Ok(Vec::new()) };
        let pinned = ring.pinned.iter().filter(|stretch| range.contains(&stretch.sequence));
        let first = ring.stretches.partition_point(|(header, _)| header.sequence < range.start);
        let recent =
            ring.stretches.range(first..).take_while(|(header, _)| header.sequence < range.end);
        pinned
            .cloned()
            .map(Ok)
            .chain(recent.map(|stretch| pack(&mut self.packer, stretch)))
            .collect()
    }

    /// All that the rings hold and the stretches that were `kept` beside them, each once and in order.
    pub fn finish(mut self, kept: Vec<Packets>) -> io::Result<impl Iterator<Item = Packets>> {
        let mut all = ordered_map(
            kept.into_iter().map(|stretch| ((stretch.thread, stretch.sequence), stretch)),
        );
        for stretch in self.threads.into_values().flat_map(|ring| ring.stretches) {
            all.insert((stretch.0.thread, stretch.0.sequence), pack(&mut self.packer, &stretch)?);
        }
        Ok(all.into_values())
    }
}
