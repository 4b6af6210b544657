//! A cold fragment that is kept, so that other processes which run the same file need not translate it.
//!
//! Each process has the file and its arena at other addresses, and numbers its tokens and counters in its own
//! order. So the assembler notes each field of the code that depends on those, as an object file has
//! relocations, and a copy differs only in such fields.

#[cfg(test)]
mod tests;

use super::point::PackedPoint;
use super::{Counted, Emitted, Landing, Point, Step, Tier, landing};
use crate::arena::JumpTable;
use crate::tokens::{Kind, Meanings};

/// All that a fragment's code depends on, but for the original bytes and its tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    /// The original address of its first step.
    pub start: u64,
    /// The target's address of the arena's offset 0.
    pub arena: u64,
    pub table: JumpTable,
    /// The arena's offsets of its code and of its words of heat.
    pub base: usize,
    pub heat: usize,
    pub first_counter: usize,
}

/// What a field of the code holds.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    /// An address in the original code or its data.
    Original,
    NegatedOriginal,
    /// The distance to such an address.
    ToOriginal,
    ToGate,
    ToHeat,
    /// An address in the arena.
    InArena,
    /// All of a [`landing::dispatch`].
    Dispatch,
    Counter,
    /// A token that stands for at most one byte of packets.
    Token(Kind, Option<u8>),
    /// One whose packets may have addresses in them. Those are rare, and are not worth moving.
    LongToken,
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    /// How far into the code the field ends.
    pub end: u32,
    /// It has 8 bytes rather than 4.
    pub is_wide: bool,
    pub field: Field,
}

/// What a template has besides its lists.
struct Header {
    site: Site,
    entry: usize,
    around_call: [usize; 2],
    landing: Option<Landing>,
    /// Where its parts of the lists end.
    ends: [u32; 6],
}

/// Templates are copied in about the order in which they were made, and cache misses are most of that cost. So
/// their parts follow one another in a few lists.
#[derive(Default)]
pub struct Templates {
    headers: Vec<Header>,
    steps: Vec<Step>,
    bytes: Vec<u8>,
    relocations: Vec<Relocation>,
    points: Vec<PackedPoint>,
    links: Vec<(usize, u64)>,
    counters: Vec<Counted>,
}

pub struct Template<'a> {
    header: &'a Header,
    steps: &'a [Step],
    bytes: &'a [u8],
    relocations: &'a [Relocation],
    points: &'a [PackedPoint],
    links: &'a [(usize, u64)],
    counters: &'a [Counted],
}

impl Templates {
    /// Takes a cold fragment with no script and no guard. Gives its number and the bytes that it takes, unless its
    /// code cannot be moved.
    pub fn add(&mut self, code: &Emitted, steps: &[Step]) -> Option<(u32, usize)> {
        fn append<T: Copy>(list: &mut Vec<T>, part: &[T], size: &mut usize) -> u32 {
            list.extend_from_slice(part);
            *size += size_of_val(part);
            list.len() as u32
        }
        code.relocations.iter().all(|one| !matches!(one.field, Field::LongToken)).then_some(())?;
        let mut size = size_of::<Header>();
        let ends = [
            append(&mut self.steps, steps, &mut size),
            append(&mut self.bytes, &code.bytes, &mut size),
            append(&mut self.relocations, &code.relocations, &mut size),
            append(&mut self.points, &code.points, &mut size),
            append(&mut self.links, &code.links, &mut size),
            append(&mut self.counters, &code.counters, &mut size),
        ];
        let &Emitted { site, entry, around_call, landing, .. } = code;
        self.headers.push(Header { site, entry, around_call, landing, ends });
        Some((self.headers.len() as u32 - 1, size))
    }

    pub fn get(&self, number: u32) -> Template<'_> {
        let header = &self.headers[number as usize];
        let starts = self.headers[..number as usize].last().map_or([0; _], |before| before.ends);
        let part = |list: usize| starts[list] as usize..header.ends[list] as usize;
        Template {
            header,
            steps: &self.steps[part(0)],
            bytes: &self.bytes[part(1)],
            relocations: &self.relocations[part(2)],
            points: &self.points[part(3)],
            links: &self.links[part(4)],
            counters: &self.counters[part(5)],
        }
    }
}

impl Template<'_> {
    /// Its steps, where the first is at `start`.
    pub fn steps(&self, start: u64) -> impl Iterator<Item = Step> {
        let distance = start.wrapping_sub(self.header.site.start);
        self.steps
            .iter()
            .map(move |&step| Step { address: step.address.wrapping_add(distance), ..step })
    }

    /// The first offset from `end` on at which a copy can go, so that its links stay within aligned words.
    pub fn base_from(&self, end: usize) -> usize {
        end + self.header.site.base.wrapping_sub(end) % 8
    }

    /// Its code for another site. `None` if a field is too narrow there. It takes over the buffers of
    /// code that is `done` with.
    pub fn copy(&self, site: Site, meanings: &mut Meanings, done: &mut Emitted) -> Option<Emitted> {
        let (old, mut new) = (self.header, std::mem::take(done));
        let difference = |now: usize, before: usize| now.wrapping_sub(before) as i64;
        let original = site.start.wrapping_sub(old.site.start) as i64;
        let arena = site.arena.wrapping_sub(old.site.arena) as i64;
        let base = difference(site.base, old.site.base);
        self.bytes.clone_into(&mut new.bytes);
        for &Relocation { end, is_wide, field } in self.relocations {
            let before = &mut new.bytes[..end as usize];
            let (change, is_address) = match field {
                Field::Original => (original, true),
                Field::NegatedOriginal => (-original, true),
                Field::InArena => (arena, true),
                Field::ToOriginal => (original - arena - base, false),
                Field::ToGate => (-base, false),
                Field::ToHeat => (difference(site.heat, old.site.heat) - base, false),
                Field::Counter => {
                    (8 * difference(site.first_counter, old.site.first_counter), false)
                }
                Field::Token(kind, packet) => {
                    let write = |out: &mut Vec<u8>| out.extend(packet);
                    let (token, _) = meanings.add(site.start, kind, Tier::Cold, write);
                    *before.last_chunk_mut()? = token.to_le_bytes();
                    continue;
                }
                Field::Dispatch => {
                    *before.last_chunk_mut()? = landing::dispatch(site.table, site.arena);
                    continue;
                }
                Field::LongToken => return None,
            };
            if is_wide {
                let bytes = before.last_chunk_mut()?;
                *bytes = i64::from_le_bytes(*bytes).wrapping_add(change).to_le_bytes();
            } else if is_address && change != 0 {
                // Instructions differ in how they extend a narrow address, so it must stay as it is.
                return None;
            } else {
                let bytes = before.last_chunk_mut()?;
                let value = i64::from(i32::from_le_bytes(*bytes)) + change;
                *bytes = i32::try_from(value).ok()?.to_le_bytes();
            }
        }
        let moved = |offset: usize| offset.wrapping_add_signed(base as isize);
        let target = |address: u64| address.wrapping_add_signed(original);
        new.points.clear();
        new.points.extend(self.points.iter().map(|&point| Point::shift(point, original, base)));
        new.links.clear();
        new.links.extend(self.links.iter().map(|&(at, address)| (moved(at), target(address))));
        self.counters.clone_into(&mut new.counters);
        new.relocations.clear();
        (new.site, new.entry) = (site, moved(old.entry));
        new.around_call = old.around_call.map(|offset| if offset == 0 { 0 } else { moved(offset) });
        new.landing = old.landing.map(|landing| Landing {
            target: site.start,
            start: moved(landing.start),
            next_link: moved(landing.next_link),
        });
        Some(new)
    }
}
