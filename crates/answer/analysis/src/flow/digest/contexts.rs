//! The tree of calling contexts above an episode's first frame, with what has run in each.

use foldhash::HashMap;

use super::{Digest, Visit};
use crate::flow::calls::Lengths;

/// The parent of the contexts that are an episode's first frame.
pub const BASE: u32 = 0;

/// A function, called from a kind of site in its parent.
#[derive(Default)]
pub struct Context {
    pub parent: u32,
    /// 1 for an episode's first frame.
    pub depth: usize,
    /// Its function.
    pub function: u32,
    /// What tells it from siblings of the same function.
    pub kind_of_site: u32,
    /// A span that calls from such a site.
    pub caller: Option<u32>,
    /// A span of its function.
    pub inside: u32,
}

/// What has been counted in a context, since the last walk.
#[derive(Default)]
struct Counts {
    is_listed: bool,
    calls: u64,
    lengths: Option<Box<Lengths>>,
    children: Vec<u32>,
    counters: Vec<u32>,
}

/// Counts the runs of a span in a context, or with no span the context's calls.
struct Counter {
    context: u32,
    span: Option<u32>,
    times: u64,
}

pub struct Contexts {
    all: Vec<(Context, Counts)>,
    ids: HashMap<[u32; 3], u32>,
    counters: Vec<Counter>,
    counter_ids: HashMap<(u32, Option<u32>), u32>,
}

impl Default for Contexts {
    fn default() -> Self {
        let (ids, counters, counter_ids) = Default::default();
        Self { all: vec![Default::default()], ids, counters, counter_ids }
    }
}

impl std::ops::Index<u32> for Contexts {
    type Output = Context;

    fn index(&self, id: u32) -> &Context {
        &self.all[id as usize].0
    }
}

impl Contexts {
    /// Its depth is filled in.
    pub fn id(&mut self, context: Context) -> u32 {
        let depth = self[context.parent].depth + 1;
        *self.ids.entry([context.parent, context.kind_of_site, context.function]).or_insert_with(
            || {
                self.all.push((Context { depth, ..context }, Counts::default()));
                self.all.len() as u32 - 1
            },
        )
    }

    pub fn counter(&mut self, context: u32, span: Option<u32>) -> u32 {
        *self.counter_ids.entry((context, span)).or_insert_with(|| {
            self.counters.push(Counter { context, span, times: 0 });
            self.counters.len() as u32 - 1
        })
    }

    pub fn count(&mut self, id: u32, more: u64) {
        let Counter { mut context, span, ref mut times } = self.counters[id as usize];
        let counts = &mut self.all[context as usize].1;
        match span {
            None => counts.calls += more,
            Some(_) if std::mem::replace(times, *times + more) > 0 => return,
            Some(_) => counts.counters.push(id),
        }
        while context != BASE
            && !std::mem::replace(&mut self.all[context as usize].1.is_listed, true)
        {
            let child = context;
            context = self[child].parent;
            self.all[context as usize].1.children.push(child);
        }
    }

    /// Of the calls that have ended in a context, in which something is counted too.
    pub fn lengths(&mut self, context: u32) -> &mut Lengths {
        self.all[context as usize].1.lengths.get_or_insert_default()
    }

    /// Appends a walk through all that has been counted under a context, and clears the counts.
    pub fn walk(&mut self, parent: u32, digest: &mut Digest) {
        while let Some(id) = self.all[parent as usize].1.children.pop() {
            let (Context { caller, inside, .. }, counts) = &mut self.all[id as usize];
            let (calls, visits) = (std::mem::take(&mut counts.calls), &mut digest.visits);
            visits.push(Visit::Enter { caller: *caller, inside: *inside, calls });
            for counter in counts.counters.drain(..) {
                let Counter { span, times, .. } = &mut self.counters[counter as usize];
                visits.extend(span.map(|span| Visit::Run { span, times: std::mem::take(times) }));
            }
            if let Some(lengths) = counts.lengths.take() {
                visits.push(Visit::Lengths);
                digest.lengths.push(*lengths);
            }
            counts.is_listed = false;
            self.walk(id, digest);
            digest.visits.push(Visit::Leave);
        }
    }
}
