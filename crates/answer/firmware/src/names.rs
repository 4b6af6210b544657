//! Names tasks as their kernel does, and otherwise, like handlers, after the functions that they start in.

use coreglass_model::event::{GuestKind, KernelTask};
use coreglass_model::flow::Exit;
use coreglass_model::order::Order;
use foldhash::HashMap;

use super::blocks::{Blocks, NONE};
use super::context::Identity;
use coreglass_analysis::catalog::{Address, Catalog};

pub fn function_name(catalog: &Catalog, blocks: &Blocks, block: u32) -> String {
    let facts = blocks.get(block);
    catalog
        .known(facts.place())
        .map_or_else(|| format!("{:#x}", facts.start), |known| known.label.clone())
}

/// A table of vectors is often one symbol, whose entries each jump to their own function.
fn handler_name(catalog: &Catalog, blocks: &Blocks, entry: u32) -> String {
    let (facts, place) = (blocks.get(entry), blocks.get(entry).place());
    let target = Address {
        offset: place.offset.wrapping_add(facts.targets[0].wrapping_sub(facts.start)),
        ..place
    };
    let label = |at| catalog.functions().get(catalog.function_id(at)).label.clone();
    let is_own_function = catalog
        .function(place)
        .is_some_and(|function| function.size <= facts.block.code.len() as u64);
    let is_stub = facts.block.instructions == 1
        && facts.block.exit == Exit::Direct
        && !is_own_function
        && facts.targets[0] == facts.targets[1];
    match (
        catalog.function(target).filter(|function| is_stub && function.start == target.offset),
        catalog.function(place),
    ) {
        (Some(_), _) => label(target),
        (_, Some(own)) if own.start != place.offset => {
            format!("{}+{:#x}", label(place), place.offset - own.start)
        }
        _ => function_name(catalog, blocks, entry),
    }
}

/// By context. Tasks' names are distinct; a handler has one context for each level of nesting.
pub fn of(
    catalog: &Catalog,
    blocks: &Blocks,
    identities: &[Identity],
    kind: GuestKind,
    tasks: &HashMap<u32, KernelTask>,
) -> Vec<String> {
    let function = |block| blocks.get(block).function;
    // Some kernels start every task in one function, which calls the task's own.
    let mut delegates: HashMap<u32, Vec<u32>> = HashMap::default();
    for identity in
        identities.iter().filter(|candidate| !candidate.is_handler && candidate.delegate != NONE)
    {
        delegates.entry(function(identity.namesake)).or_default().push(function(identity.delegate));
    }
    let mut seen: HashMap<String, u32> = HashMap::default();
    let mut name = |identity: &Identity| {
        if identity.is_handler {
            return handler_name(catalog, blocks, identity.entry);
        }
        let differ = |all: &Vec<u32>| all.iter().any(|&one| one != all[0]);
        let given = identity.task.and_then(|task| tasks.get(&task)).map_or("", |task| &task.name);
        let program = identity.program.map(|block| blocks.get(block));
        let program = program.map(|start| {
            if start.is_in_file { catalog.module_name(start.block.module) } else { "process" }
        });
        let name = match delegates.get(&function(identity.namesake)) {
            _ if !given.is_empty() => given.into(),
            _ if program.is_some() => program.unwrap_or_default().into(),
            _ if kind == GuestKind::User && identity.is_first => "thread".into(),
            Some(all) if identity.delegate != NONE && differ(all) => {
                function_name(catalog, blocks, identity.delegate)
            }
            _ => function_name(catalog, blocks, identity.namesake),
        };
        let count = seen.entry(name.clone()).or_default();
        *count += 1;
        if *count == 1 { name } else { format!("{name} #{count}") }
    };
    // CPUs race to start, which must not decide their first tasks' numbers.
    let mut order = Vec::from_iter(1..identities.len());
    order.order_by_key(|&at| if identities[at].is_first { identities[at].cpu } else { u32::MAX });
    let mut names = vec![String::from("[idle]"); identities.len().max(1)];
    order.into_iter().for_each(|at| names[at] = name(&identities[at]));
    names
}
