//! Follows imports. A file's own functions come first, then each import's, and none comes twice.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use coreglass_model::event::CallKind;
use coreglass_model::interface::{Declared, Import, Interface};
use foldhash::{HashMap, HashSet};

use super::parser::{ImportLine, Unit, parse};
use super::preprocessor::preprocess;
use super::{Error, MAX_DEPTH, Place, Result, Setup};

#[derive(Default)]
struct Reader {
    units: HashMap<PathBuf, Rc<Unit>>,
    /// The files whose imports are being followed, each as it was named and as it really is.
    chain: Vec<(PathBuf, PathBuf)>,
    /// Files that the current import has taken whole.
    taken: HashSet<PathBuf>,
    /// Each function's real file.
    homes: HashMap<String, (PathBuf, String)>,
    interface: Interface,
    current: Import,
}

/// A search for the functions that an import names.
struct Search {
    missing: Vec<String>,
    visited: HashSet<PathBuf>,
}

/// Reads a file and all that it imports.
pub fn read(path: &Path, setup: &Setup) -> Result<Interface> {
    let mut reader = Reader::default();
    let (real, unit) = reader.load(path, setup)?;
    let mut names = HashSet::default();
    if let Some((_, twice)) =
        unit.functions.iter().find(|(_, function)| !names.insert(&function.name))
    {
        let cause = format!("{} is declared twice", twice.name);
        return Err(Error { place: twice.place.clone(), cause });
    }
    unit.functions.iter().try_for_each(|function| reader.add(function, &real))?;
    reader.chain.push((path.into(), real));
    for line in &unit.imports {
        reader.taken.clear();
        reader.current = Import { statement: line.statement.clone(), ..Import::default() };
        reader.import(line, setup)?;
        reader.interface.imports.push(std::mem::take(&mut reader.current));
    }
    let (path, definitions) = (path.display().to_string(), unit.definitions.clone());
    Ok(Interface { path, definitions, ..reader.interface })
}

impl Reader {
    fn load(&mut self, path: &Path, setup: &Setup) -> Result<(PathBuf, Rc<Unit>)> {
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        if !self.units.contains_key(&real) {
            let unit = parse(&preprocess(path, setup)?, Place { file: path.into(), line: 1 })?;
            self.units.insert(real.clone(), Rc::new(unit));
        }
        Ok((real.clone(), self.units[&real].clone()))
    }

    fn add(&mut self, (kind, function): &(CallKind, Declared), file: &Path) -> Result<()> {
        self.current.functions.push(function.name.clone());
        match self.homes.get(&function.name) {
            // Projects keep copies of the SDK's files, which the generator takes for the same.
            Some((home, _)) if home.file_name() == file.file_name() => {}
            Some((_, first)) => {
                let cause = format!("{} is also declared at {first}", function.name);
                return Err(Error { place: function.place.clone(), cause });
            }
            None => {
                self.homes.insert(function.name.clone(), (file.into(), function.place.clone()));
                let Interface { ecalls, ocalls, .. } = &mut self.interface;
                if *kind == CallKind::Ecall { ecalls } else { ocalls }.push(function.clone());
            }
        }
        Ok(())
    }

    fn import(&mut self, line: &ImportLine, setup: &Setup) -> Result<()> {
        let Some(names) = &line.names else { return self.visit(line, setup, None) };
        let mut search = Search { missing: names.clone(), visited: HashSet::default() };
        self.visit(line, setup, Some(&mut search))?;
        let lacks = |name| Err(line.place.error(format!("{} declares no {name}", line.file)));
        search.missing.first().map_or(Ok(()), lacks)
    }

    /// Takes all of a file, or what a search still lacks from it and from all that it imports.
    fn visit(
        &mut self,
        line: &ImportLine,
        setup: &Setup,
        mut search: Option<&mut Search>,
    ) -> Result<()> {
        let path = setup.find(&line.file, &line.place)?;
        let (real, unit) = self.load(&path, setup)?;
        if let Some(first) = self.chain.iter().position(|(_, open)| *open == real) {
            let files = self.chain[first..].iter().map(|(named, _)| named).chain([&path]);
            let cycle =
                Vec::from_iter(files.map(|file| file.display().to_string())).join(" imports ");
            return Err(line.place.error(format!("the imports form a cycle: {cycle}")));
        } else if self.chain.len() >= MAX_DEPTH {
            return Err(line.place.error("imports nest more than 64 deep"));
        }
        if !search
            .as_mut()
            .map_or(&mut self.taken, |search| &mut search.visited)
            .insert(real.clone())
        {
            return Ok(());
        }
        for function in &unit.functions {
            let is_wanted = search.as_mut().is_none_or(|search| {
                search.missing.extract_if(.., |name| *name == function.1.name).count() > 0
            });
            if is_wanted {
                self.add(function, &real)?;
            }
        }
        self.current.definitions.extend(unit.definitions.iter().cloned());
        self.chain.push((path, real));
        for inner in &unit.imports {
            match &mut search {
                Some(search) => self.visit(inner, setup, Some(search))?,
                None => self.import(inner, setup)?,
            }
        }
        self.chain.pop();
        Ok(())
    }
}
