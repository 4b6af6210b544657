//! A model of caches: set-associative, least recently used, allocating on a store, with no
//! prefetching and no coherence.

use std::str::FromStr;

use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::topology;
use coreglass_model::event::{CacheLevel, Caches};
use coreglass_model::units::parse_size;

/// No machine has more.
pub const MAX_LEVELS: usize = 4;
const MAX_SIZE: u64 = 4 << 30;
const MAX_WAYS: u32 = 1024;
const USUAL_LINE: u32 = 64;
const USUAL_WAYS: u32 = 16;
/// For a machine that does not describe its own.
const USUAL_LEVELS: [(u64, u32); 3] = [(32 << 10, 8), (1 << 20, 16), (32 << 20, 16)];

/// The shape of the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    line_size: u32,
    /// Each level's bytes and ways.
    levels: [Option<(u64, u32)>; MAX_LEVELS],
    /// The same of the first level for instructions. They share the others.
    instructions: (u64, u32),
}

impl Geometry {
    fn new(line_size: u32, levels: impl IntoIterator<Item = (u64, u32)>) -> Self {
        let mut levels = levels.into_iter();
        Self {
            line_size,
            levels: std::array::from_fn(|_| levels.next()),
            instructions: USUAL_LEVELS[0],
        }
    }

    /// That of the first CPU, if sysfs has it.
    pub fn of_machine(sysfs: &Sysfs) -> Option<Self> {
        let caches = sysfs.caches();
        let line_size = caches.first()?.line_size.filter(|size| size.is_power_of_two());
        let shape = |cache: &topology::Cache| {
            let ways = cache.ways.unwrap_or(USUAL_WAYS).min(MAX_WAYS);
            (1..=MAX_SIZE).contains(&cache.size).then_some((cache.size, ways))
        };
        let instructions =
            sysfs.instruction_cache().as_ref().and_then(shape).unwrap_or(USUAL_LEVELS[0]);
        let data = Self::new(line_size.unwrap_or(USUAL_LINE), caches.iter().filter_map(shape));
        Some(Self { instructions, ..data }).filter(|caches| caches.depth() > 0)
    }

    /// A recent server's.
    pub fn usual() -> Self {
        Self::new(USUAL_LINE, USUAL_LEVELS)
    }

    /// How many levels there are.
    pub fn depth(&self) -> usize {
        self.levels.iter().flatten().count()
    }

    /// The bytes of a line, as a power of two.
    pub fn line_bits(&self) -> u32 {
        self.line_size.ilog2()
    }

    /// Empty caches for data, nearest first.
    pub fn build(&self) -> impl Iterator<Item = Cache> {
        self.levels.iter().flatten().map(|&shape| self.empty(shape))
    }

    /// An empty first level for instructions.
    pub fn build_for_instructions(&self) -> Cache {
        self.empty(self.instructions)
    }

    fn empty(&self, (size, ways): (u64, u32)) -> Cache {
        let sets = (size / u64::from(self.line_size) / u64::from(ways)).max(1);
        Cache { tags: vec![0; (sets * u64::from(ways)) as usize], sets, ways: ways as usize }
    }
}

/// Reads `32K:8,1M:16`, which may go on with `,i1=64K:4` and `,line=128`.
impl FromStr for Geometry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXAMPLE: &str =
            "write SIZE:WAYS for each level, such as 32K:8,1M:16,i1=32K:8,line=64";
        let (mut line_size, mut levels, mut instructions) = (USUAL_LINE, Vec::new(), None);
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            if let Some((name, bytes)) = part.split_once('=')
                && name.trim().eq_ignore_ascii_case("line")
            {
                let bytes = u32::try_from(parse_size(bytes)?).ok();
                line_size = bytes
                    .filter(|bytes| bytes.is_power_of_two() && (16..=4096).contains(bytes))
                    .ok_or("a line is a power of two from 16 to 4096 bytes")?;
                continue;
            }
            let of_instructions =
                part.split_once('=').filter(|(name, _)| name.trim().eq_ignore_ascii_case("i1"));
            let (size, ways) =
                of_instructions.map_or(part, |(_, shape)| shape).split_once(':').ok_or(EXAMPLE)?;
            let ways = ways.trim().parse().ok().filter(|ways| (1..=MAX_WAYS).contains(ways));
            let ways = ways.ok_or(format!("a level has 1 to {MAX_WAYS} ways; {EXAMPLE}"))?;
            match of_instructions {
                Some(_) => instructions = Some((parse_size(size)?, ways)),
                None => levels.push((parse_size(size)?, ways)),
            }
        }
        if !(1..=MAX_LEVELS).contains(&levels.len()) {
            return Err(format!("there are 1 to {MAX_LEVELS} levels; {EXAMPLE}"));
        }
        let named = (1..).zip(&levels).map(|(number, shape)| (format!("level {number}"), shape));
        for (name, &(size, ways)) in
            named.chain(instructions.iter().map(|shape| ("i1".into(), shape)))
        {
            let set = u64::from(ways * line_size);
            if size > MAX_SIZE {
                return Err(format!("{name} is larger than 4G"));
            } else if !size.is_multiple_of(set) {
                return Err(format!(
                    "{name} must be whole sets, and {ways} ways of {line_size}-byte lines make {set} bytes"
                ));
            }
        }
        Ok(Self {
            instructions: instructions.unwrap_or(USUAL_LEVELS[0]),
            ..Self::new(line_size, levels)
        })
    }
}

impl From<Geometry> for Caches {
    fn from(Geometry { line_size, levels, instructions }: Geometry) -> Self {
        let level = |(size, ways)| CacheLevel { size, ways };
        let levels = levels.into_iter().flatten().map(level);
        Self { line_size, levels: levels.collect(), instructions: Some(level(instructions)) }
    }
}

/// One level.
pub struct Cache {
    /// Each set's lines, the latest first. 0 is none.
    tags: Vec<u32>,
    sets: u64,
    ways: usize,
}

impl Cache {
    /// How many sets it has.
    pub fn sets(&self) -> u64 {
        self.sets
    }

    /// Uses a line, by its number, and gives whether it was there.
    #[inline(always)]
    pub fn touch(&mut self, line: u64) -> bool {
        let (set, rest) = match self.sets & (self.sets - 1) {
            0 => (line & (self.sets - 1), line >> self.sets.trailing_zeros()),
            _ => (line % self.sets, line / self.sets),
        };
        // Lines that are terabytes apart may get the same tag, if all their other bits agree.
        let tag = ((rest ^ rest >> 32 << 20) as u32).wrapping_add(1);
        let ways = &mut self.tags[set as usize * self.ways..][..self.ways];
        // Each length has an arm of its own, so that its loops are unrolled.
        #[cfg(target_arch = "x86_64")]
        match ways.as_chunks_mut() {
            (vectors @ [_, _], []) => return move_to_front(vectors, tag),
            (vectors @ [_, _, _], []) => return move_to_front(vectors, tag),
            (vectors @ [_, _, _, _], []) => return move_to_front(vectors, tag),
            _ => {}
        }
        let mut carried = tag;
        ways.iter_mut().any(|way| {
            carried = std::mem::replace(way, carried);
            carried == tag
        })
    }
}

/// In vectors and without branches, because no predictor can tell where the tag is.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn move_to_front(ways: &mut [[u32; 4]], tag: u32) -> bool {
    use safe_arch::{
        bitandnot_m128i, cast_to_m128_from_m128i, cmp_eq_mask_i32_m128i, cmp_gt_mask_i32_m128i,
        m128i, move_mask_m128,
    };
    let matches = |vector: &[u32; 4]| cmp_eq_mask_i32_m128i((*vector).into(), [tag; 4].into());
    let bits = |vector| move_mask_m128(cast_to_m128_from_m128i(matches(vector)));
    let found = ways.iter().rev().fold(0, |found, vector| found << 4 | bits(vector));
    let (end, mut carried) = (m128i::from([found.trailing_zeros(); 4]), tag);
    for (first, vector) in (0u32..).step_by(4).zip(ways) {
        let [a, b, c, d] = *vector;
        let stays = cmp_gt_mask_i32_m128i([first, first + 1, first + 2, first + 3].into(), end);
        let moved = m128i::from([std::mem::replace(&mut carried, d), a, b, c]);
        *vector = (stays & m128i::from(*vector) | bitandnot_m128i(stays, moved)).into();
    }
    found != 0
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(128))]

        #[test]
        fn a_line_stays_until_as_many_others_as_there_are_ways_have_used_its_set(
            sets in 1..7u64, ways in 1..17u32, lines in prop::collection::vec(1..60u64, 0..200)
        ) {
            let geometry = Geometry::new(64, [(sets * u64::from(ways) * 64, ways)]);
            let mut cache = geometry.build().next().expect("it has a level");
            for (now, &line) in lines.iter().enumerate() {
                let others_since = lines[..now].iter().rposition(|&earlier| earlier == line).map(|then| {
                    let since = lines[then + 1..now].iter().filter(|&other| other % sets == line % sets);
                    std::collections::BTreeSet::from_iter(since).len() as u32
                });
                prop_assert_eq!(cache.touch(line), others_since.is_some_and(|count| count < ways));
            }
        }
    }

    #[test]
    fn a_geometry_is_read_as_people_type_it_or_refused_with_the_cause() {
        let expected = Geometry {
            instructions: (64 << 10, 4),
            ..Geometry::new(128, [(48 << 10, 12), (2 << 20, 16)])
        };
        for text in
            ["48K:12,2M:16,i1=64K:4,line=128", " LINE = 128, I1 = 64k:4, 48 KiB : 12 , 2mb:16,"]
        {
            assert_eq!(text.parse(), Ok(expected));
        }
        for (text, cause) in [
            ("", "1 to 4 levels"),
            ("32K", "SIZE:WAYS"),
            ("32K:0", "1 to 1024 ways"),
            ("32K:12", "whole sets"),
            ("32K:8,8G:8", "level 2 is larger"),
            ("32K:8,i1=32K:12", "i1 must be whole sets"),
            ("32K:8,line=48", "power of two"),
        ] {
            assert!(text.parse::<Geometry>().is_err_and(|error| error.contains(cause)), "{text}");
        }
    }
}
