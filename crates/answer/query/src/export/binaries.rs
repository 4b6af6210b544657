//! The files that a trace's modules were, for the exports that need code which never ran.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coreglass_analysis::catalog::Catalog;
use coreglass_model::event::Module;
use coreglass_model::flow::Block;
use coreglass_model::text::base_name;
use coreglass_symbols::elf::Binary;

/// A file, with the ids of the modules that it was.
pub struct Program {
    pub binary: Arc<Binary>,
    pub modules: Vec<u32>,
}

/// The files of the modules with these `names`, or with none those of the user's own, the busiest first.
/// `ran` has each module's blocks and their runs, and `supplied` what `--elf` gave.
pub fn find<'b>(
    catalog: &Catalog,
    ran: impl Iterator<Item = (&'b Block, u64)>,
    names: &[String],
    supplied: &[Arc<Binary>],
) -> Result<Vec<Program>> {
    let mut by_module = BTreeMap::<u32, (Vec<&Block>, u64)>::new();
    for (block, times) in ran {
        let (blocks, instructions) = by_module.entry(block.module).or_default();
        blocks.push(block);
        *instructions =
            instructions.saturating_add(times.saturating_mul(block.instructions.into()));
    }
    let mut modules = Vec::from_iter(
        by_module.iter().filter_map(|(id, ran)| Some((catalog.modules.get(id)?, ran))),
    );
    modules.sort_by_key(|(_, (_, instructions))| std::cmp::Reverse(*instructions));
    let is_named =
        |module: &Module, name: &String| *name == module.path || name == base_name(&module.path);
    if let Some(name) =
        names.iter().find(|name| !modules.iter().any(|(module, _)| is_named(module, name)))
    {
        bail!("no module named {name} ran in it");
    }
    let mut programs = Vec::<(&str, Program)>::new();
    for (module, (blocks, _)) in modules {
        let is_wanted = match names {
            [] => !module.path.starts_with('[') && !Binary::is_system(module.path.as_ref()),
            _ => names.iter().any(|name| is_named(module, name)),
        };
        if let Some((_, program)) = programs
            .iter_mut()
            .find(|(path, known)| *path == module.path && is_it(&known.binary, module, blocks))
        {
            program.modules.push(module.id);
        } else if is_wanted && module.unreadable.is_none() {
            programs.push((
                &module.path,
                Program { binary: open(module, blocks, supplied)?, modules: vec![module.id] },
            ));
        }
    }
    ensure!(!programs.is_empty(), "only the system's own files ran in it; name one with --module");
    Ok(programs.into_iter().map(|(_, program)| program).collect())
}

/// Firmware often has no build id, so a file without one must have the code that ran.
fn is_it(binary: &Binary, module: &Module, blocks: &[&Block]) -> bool {
    let has_code = |block: &&&Block| binary.code(block.address..block.end()) == &*block.code;
    binary.build_id() == module.build_id
        && (!module.build_id.is_empty()
            || blocks.iter().filter(has_code).count() * 100 >= blocks.len() * 99)
}

fn open(module: &Module, blocks: &[&Block], supplied: &[Arc<Binary>]) -> Result<Arc<Binary>> {
    let recorded = [&module.read_from, &module.path]
        .into_iter()
        .filter_map(|path| Binary::open(path.as_ref()).ok());
    let has_code = |binary: &Binary| {
        blocks.iter().any(|block| !binary.code(block.address..block.end()).is_empty())
    };
    let mut all = supplied.iter().cloned().chain(recorded.map(Arc::new));
    all.find(|binary| is_it(binary, module, blocks) && has_code(binary)).with_context(|| {
        format!("{} is gone or has been rebuilt; give the file that ran with --elf", module.path)
    })
}
