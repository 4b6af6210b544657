//! Follows how full each queue, heap and pool is, and who holds each mutex that has been waited for.

use coreglass_model::event::{KernelObject, KernelObjectKind};
use coreglass_model::steps::{MAX_TASKS, Step};
use foldhash::HashMap;

use super::News;
use super::description::Test;
use super::layout::{Condition, Field, Gauge, Layout, Size};
use super::memory::{Memory, Store};

#[derive(Default)]
struct Object {
    /// Its index in [`Layout::gauges`], unless it is a mutex.
    gauge: Option<usize>,
    address: u64,
    /// It has none until it is first used.
    id: u32,
    level: u64,
    peak: u64,
    most_free: u64,
    /// Another has been made in its memory, and has not been used yet.
    is_remade: bool,
    described: KernelObject,
}

#[derive(Default)]
pub struct Objects {
    /// By the address of the field that has the level.
    all: HashMap<u64, Object>,
    /// The sizes that those fields have.
    sizes: Vec<u64>,
    last_id: u32,
}

impl Objects {
    pub fn new(layout: &Layout) -> Self {
        let mut objects = Self::default();
        for (index, gauge) in layout.gauges.iter().enumerate() {
            gauge
                .fixed
                .iter()
                .for_each(|&address| _ = objects.add(Some(index), address, gauge.level));
        }
        objects
    }

    fn add(&mut self, gauge: Option<usize>, address: u64, level: Field) -> u64 {
        let key = address.wrapping_add(level.offset);
        self.sizes.extend(Some(level.size).filter(|size| !self.sizes.contains(size)));
        if self.all.get(&key).is_none_or(|known| (known.gauge, known.address) != (gauge, address)) {
            self.all.insert(key, Object { gauge, address, ..Object::default() });
        }
        key
    }

    /// The id of the mutex at `address`, which is followed from now on.
    pub fn mutex(
        &mut self,
        memory: &Memory,
        address: u64,
        task_id: &dyn Fn(u64) -> u32,
        news: &mut News,
    ) -> u32 {
        let Some(holder) = memory.layout.holder else { return 0 };
        let key = self.add(None, address, holder);
        self.update(memory, key, task_id, news);
        self.all.get(&key).map_or(0, |mutex| mutex.id)
    }

    pub fn store(
        &mut self,
        memory: &Memory,
        store: Store,
        task_id: &dyn Fn(u64) -> u32,
        news: &mut News,
    ) {
        for (index, gauge) in memory.layout.gauges.iter().enumerate() {
            let Some(Condition(field, test)) = gauge.marks.first() else { continue };
            let address = store.address.wrapping_sub(field.offset);
            // Most stores are ruled out here, with no look at the shadow.
            let may_be_mark = match *test {
                Test::Is(value) => store.value == value,
                Test::At(offset) => store.value == address.wrapping_add(offset),
                _ => true,
            };
            if store.size == field.size && !may_be_mark {
                continue;
            }
            for address in store.owners(Some(*field)) {
                if gauge.marks.iter().all(|mark| memory.holds(address, mark)) {
                    let key = self.add(Some(index), address, gauge.level);
                    self.all.entry(key).and_modify(|object| object.is_remade = object.id != 0);
                }
            }
        }
        for index in 0..self.sizes.len() {
            store.starts(self.sizes[index]).for_each(|key| self.update(memory, key, task_id, news));
        }
    }

    fn update(&mut self, memory: &Memory, key: u64, task_id: &dyn Fn(u64) -> u32, news: &mut News) {
        let Some(object) = self.all.get_mut(&key) else { return };
        let Layout { gauges, holder, mutex_name, .. } = &memory.layout;
        let own = |field: Option<Field>| field.map(|field| Field { is_of_mutex: false, ..field });
        let (kind, name, reading) = match object.gauge.map(|index| &gauges[index]) {
            Some(gauge) => (gauge.kind, gauge.name, object.measure(memory, gauge)),
            None => {
                let holder = own(*holder).and_then(|field| memory.read(object.address, field));
                (
                    KernelObjectKind::Mutex,
                    own(*mutex_name),
                    Some((holder.map_or(0, task_id).into(), 0)),
                )
            }
        };
        let Some((level, capacity)) =
            reading.filter(|&(level, _)| level != object.level || level > 0 && object.is_remade)
        else {
            return;
        };
        let is_remade = level > 0 && std::mem::take(&mut object.is_remade);
        // Its name may come after its first use.
        if is_remade || level > object.peak || level > 0 && capacity != object.described.capacity {
            let name = name.and_then(|field| memory.text(object.address, field));
            let name = name.unwrap_or_else(|| variable_name(memory, object.address));
            let is_other = is_remade
                && (&name, capacity) != (&object.described.name, object.described.capacity);
            if (object.id == 0 || is_other) && self.last_id + 1 < MAX_TASKS {
                news.steps.extend(is_other.then_some(Step::Level(object.id, 0)));
                self.last_id += 1;
                (object.id, object.peak) = (self.last_id, 0);
            }
            let described = KernelObject { id: object.id, kind: kind.into(), name, capacity };
            if described != object.described {
                news.events.push(described.clone().into());
                object.described = described;
            }
        }
        (object.level, object.peak) = (level, object.peak.max(level));
        news.steps.push(Step::Level(object.id, level));
    }

    /// The steps that say how things stand.
    pub fn restate(&self) -> impl Iterator<Item = Step> {
        self.all
            .values()
            .filter(|object| object.id != 0)
            .map(|object| Step::Level(object.id, object.level))
    }
}

impl Object {
    /// Its level and its capacity. It has none before it is set up, or once its memory has another use.
    fn measure(&mut self, memory: &Memory, gauge: &Gauge) -> Option<(u64, u64)> {
        let is_marked = gauge.marks.first().is_none_or(|mark| memory.holds(self.address, mark));
        let count = memory.read(self.address, gauge.level).filter(|_| is_marked)?;
        let had_room = self.most_free > 0 || !gauge.marks.is_empty();
        self.most_free = self.most_free.max(count);
        let capacity = match gauge.size {
            Size::Field(field) => memory.read_constant(self.address, field)?,
            Size::Bytes(bytes) => bytes,
            Size::Unknown => self.most_free,
        };
        let free = capacity.checked_sub(count)?;
        match gauge.counts_free {
            // Memory is cleared before an object is made in it.
            true => (count > 0 || had_room).then_some((free, capacity)),
            false => Some((count, capacity)),
        }
    }
}

/// That of the variable that is the object at `address`, or that points to it.
fn variable_name(memory: &Memory, address: u64) -> String {
    let Layout { objects, handles, running, .. } = &memory.layout;
    let own = objects.iter().find(|place| place.address == address);
    let handle = || {
        handles
            .iter()
            .find(|place| memory.shadow.read(place.address, running.size) == Some(address))
    };
    match own.or_else(handle) {
        _ if address == 0 => "heap".into(),
        Some(place) => place.name.clone(),
        None => format!("{address:#x}"),
    }
}
