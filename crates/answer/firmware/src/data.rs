//! Which object each of a guest's loads and stores was of.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::event::{Caches, Object, ObjectKind, Served, Simulated, Variable};
use coreglass_model::order::Order;
use foldhash::HashMap;

use super::blocks::Blocks;
use super::watcher::Access;
use coreglass_analysis::Profile;

const PAGE: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Owner {
    Stack(u32),
    Variable(u64),
    Page(u64),
}

#[derive(Default)]
pub struct Data {
    /// By start: the end and the context of each stack that an earlier pass has found.
    known_stacks: BTreeMap<u64, (u64, u32)>,
    /// By start, their ends.
    variables: BTreeMap<u64, u64>,
    by_page: bool,
    /// By context, block, instruction or page, owner and whether they store.
    counts: HashMap<(u32, u32, u64, Owner, bool), u64>,
}

impl Data {
    pub fn new(
        variables: &[Variable],
        stacks: impl Iterator<Item = (u32, Range<u64>)>,
        by_page: bool,
    ) -> Self {
        Self {
            known_stacks: stacks.map(|(task, range)| (range.start, (range.end, task))).collect(),
            variables: variables
                .iter()
                .map(|variable| (variable.start, variable.start.saturating_add(variable.size)))
                .collect(),
            by_page,
            ..Self::default()
        }
    }

    pub fn count(&mut self, context: u32, access: Access, is_on_stack: bool) {
        let Access { block, instruction, stores, address } = access;
        // Tasks' stacks are often inside a variable, such as a heap.
        let stack = self
            .known_stacks
            .range(..=address)
            .next_back()
            .filter(|(_, extent)| address < extent.0);
        let variable =
            || self.variables.range(..=address).next_back().filter(|(_, end)| address < **end);
        let owner = (stack.map(|(_, &(_, task))| Owner::Stack(task)))
            .or(is_on_stack.then_some(Owner::Stack(context)))
            .or_else(|| variable().map(|(&start, _)| Owner::Variable(start)))
            .unwrap_or(Owner::Page(address - address % PAGE));
        let (block, place) =
            if self.by_page { (0, address - address % PAGE) } else { (block, instruction.into()) };
        *self.counts.entry((context, block, place, owner, stores)).or_default() += 1;
    }

    /// Hands the counts to the memory view, as a simulation with no caches.
    pub fn give_to(&mut self, profile: &mut Profile, blocks: &Blocks, variables: &[Variable]) {
        profile.add(Caches::default().into());
        let variables: HashMap<_, _> =
            variables.iter().map(|variable| (variable.start, variable)).collect();
        let (mut objects, mut counts) = (HashMap::default(), Vec::from_iter(self.counts.drain()));
        counts.order();
        for ((thread, block, place, owner, writes), count) in counts {
            let id = objects.len() as u32 + 1;
            let object = *objects.entry(owner).or_insert_with(|| {
                let object = describe(owner, profile, &variables);
                profile.catalog.define(Object { id, ..object }.into());
                id
            });
            let facts = blocks.get(block);
            let offset = facts.instructions.get(place as usize).map_or(0, |&(offset, _)| offset);
            let address =
                if self.by_page { place } else { facts.block.address.wrapping_add(offset.into()) };
            let module = facts.block.module;
            let rows = vec![Served {
                module,
                address,
                object,
                reads: !writes,
                writes,
                counts: vec![count],
            }];
            let time_ns = profile.filter.window_ns.start;
            let simulated = Simulated {
                thread,
                time_ns,
                by_instruction: rows.clone(),
                by_page: rows,
                ..Simulated::default()
            };
            profile.add(simulated.into());
        }
    }
}

fn describe(owner: Owner, profile: &Profile, variables: &HashMap<u64, &Variable>) -> Object {
    let of_kind = |kind: ObjectKind| Object { kind: kind.into(), ..Object::default() };
    match owner {
        Owner::Stack(thread) => Object { thread, ..of_kind(ObjectKind::Stack) },
        Owner::Variable(start) => {
            let Variable { module, name, .. } = variables[&start];
            let path = profile.catalog.module_name(*module).into();
            Object { name: name.clone(), path, ..of_kind(ObjectKind::Global) }
        }
        Owner::Page(page) => {
            Object { name: format!("page {page:#x}"), ..of_kind(ObjectKind::Mapping) }
        }
    }
}
