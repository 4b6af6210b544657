//! Which symbols and inlined calls are one function, and what to call each function.
//!
//! One function may have many symbols (the parts that a compiler splits off, a copy for each object
//! file) and many inlined calls, while one name may belong to many functions. Where DWARF gives a
//! declaration, that decides. Otherwise the symbol's own facts do, and whatever has too few facts
//! joins the one function that it can be.

mod labels;

use std::collections::BTreeMap;

use coreglass_model::event::{Cut, Function, Identity, ModuleKind, NameOrigin};
use coreglass_model::order::{Order, ordered_map};
use coreglass_model::stacks::FunctionId;
use coreglass_model::text::base_name;
use foldhash::HashMap;

use crate::catalog::{Address, Catalog};

const UNKNOWN: &str = "[unknown]";

/// One function.
#[derive(Clone, Debug, Default)]
pub struct Known {
    /// As its symbol has it, or else its inlined calls.
    pub name: String,
    /// The shortest name that tells it from its namesakes.
    pub label: String,
    /// `None` for the root that marks a cut stack.
    pub module: Option<String>,
    pub identity: Identity,
    /// The functions that were folded into it, if any were.
    pub owners: Vec<String>,
    /// What its inlined calls are named, if it has any.
    pub inlined_as: Option<String>,
    /// Its name is only its address.
    pub is_unnamed: bool,
}

impl Known {
    /// Whether a user means it by this name, which may be any that it has had or could have.
    pub fn is_called(&self, wanted: &str) -> bool {
        let Identity { path, arguments, file, .. } = &self.identity;
        let head = [arguments.clone(), format!(" ({})", base_name(file))]
            .iter()
            .fold(wanted, |head, tail| head.strip_suffix(tail).unwrap_or(head));
        let is_qualified = !self.name.contains("::")
            && path.strip_suffix(head).is_some_and(|scopes| scopes.ends_with("::"))
            && head.contains("::");
        let mut names = [&self.name, path].into_iter().chain(&self.owners).chain(&self.inlined_as);
        self.label == wanted
            || is_qualified
            || !head.is_empty() && names.any(|name| name == head || name == wanted)
    }
}

/// Every function of a recording.
pub struct Functions {
    all: Vec<Known>,
    by_start: HashMap<Address, FunctionId>,
    /// By module and text.
    inlined: HashMap<(u32, u32), FunctionId>,
    /// What stands for the code of each module that is in no function.
    outside: HashMap<u32, FunctionId>,
    markers: HashMap<Cut, FunctionId>,
}

/// Where a mention of a function is.
#[derive(Clone, Copy)]
enum Site {
    Symbol(Address),
    Inlined(u32, u32),
}

struct Mention<'a> {
    site: Site,
    name: &'a str,
    identity: &'a Identity,
    function: Option<&'a Function>,
}

impl Functions {
    pub fn of(catalog: &Catalog) -> Self {
        let (all, by_start, inlined, outside, markers) = Default::default();
        let mut functions = Self { all, by_start, inlined, outside, markers };
        functions.add_placeholders(catalog);
        let none = Identity::default();
        for ((module, name), mut mentions) in by_name(catalog, &none) {
            // Those with most facts come first, so that the others have something to join.
            mentions.order_by_key(|mention| {
                (mention.identity.line == 0, mention.identity.instance == 0)
            });
            let mut namesakes = Namesakes::default();
            let places = Vec::from_iter(
                mentions.iter().map(|mention| namesakes.add(mention, &name, module)),
            );
            labels::assign(&mut namesakes.all);
            let first = functions.all.len();
            functions.all.extend(namesakes.all);
            for (mention, place) in mentions.iter().zip(places) {
                let id = FunctionId((first + place) as u32);
                match mention.site {
                    Site::Symbol(start) => functions.by_start.insert(start, id),
                    Site::Inlined(module, text) => functions.inlined.insert((module, text), id),
                };
            }
        }
        functions
    }

    /// The first is for code in no module, and so is the default id.
    fn add_placeholders(&mut self, catalog: &Catalog) {
        let mut ids = HashMap::default();
        let mut add = |name: &str, module: Option<&str>| {
            *ids.entry((name.to_owned(), module.map(str::to_owned))).or_insert_with(|| {
                let (name, label, module) = (name.into(), name.into(), module.map(Into::into));
                self.all.push(Known { name, label, module, ..Known::default() });
                FunctionId(self.all.len() as u32 - 1)
            })
        };
        add(UNKNOWN, Some(UNKNOWN));
        for (&id, module) in ordered_map(&catalog.modules) {
            let name = if module.kind() == ModuleKind::File { UNKNOWN } else { &module.path };
            self.outside.insert(id, add(name, Some(catalog.module_name(id))));
        }
        for (cut, cause) in Cut::SHORT.into_iter().filter_map(|cut| Some((cut, cut.cause()?))) {
            self.markers.insert(cut, add(&format!("[cut: {cause}]"), None));
        }
    }

    pub fn all(&self) -> &[Known] {
        &self.all
    }

    pub fn get(&self, FunctionId(id): FunctionId) -> &Known {
        &self.all[id as usize]
    }

    /// The function that has this symbol, or with none the rest of the module's code.
    pub fn of_symbol(&self, module: u32, symbol: Option<&Function>) -> FunctionId {
        let found = match symbol {
            Some(symbol) => self.by_start.get(&Address { module, offset: symbol.start }),
            None => self.outside.get(&module),
        };
        found.copied().unwrap_or_default()
    }

    pub fn of_inlined(&self, module: u32, text: u32) -> FunctionId {
        self.inlined.get(&(module, text)).copied().unwrap_or_else(|| self.of_symbol(module, None))
    }

    /// The root under which such stacks are grouped, if frames are missing.
    pub fn marker(&self, cut: Cut) -> Option<FunctionId> {
        self.markers.get(&cut).copied()
    }
}

fn declaration(
    Identity { path, arguments, file, line, column, .. }: &Identity,
) -> (&str, &str, &str, u32, u32) {
    (path, arguments, file, *line, *column)
}

/// By module and name. An inlined call goes by the name of its function's symbol, if that has just one.
fn by_name<'a>(
    catalog: &'a Catalog,
    none: &'a Identity,
) -> BTreeMap<(&'a str, String), Vec<Mention<'a>>> {
    let (mut groups, mut symbols) = (BTreeMap::<_, Vec<_>>::new(), HashMap::default());
    for (&start, function) in catalog.symbols() {
        let (module, identity) =
            (catalog.module_name(start.module), function.identity.as_ref().unwrap_or(none));
        let name = match &function.owners[..] {
            [] => function.name.clone(),
            owners => labels::folded(owners),
        };
        if identity.line > 0 && function.owners.is_empty() {
            let only =
                symbols.entry((module, declaration(identity))).or_insert(Some(&function.name));
            only.take_if(|only| **only != function.name);
        }
        let mention = Mention {
            site: Site::Symbol(start),
            name: &function.name,
            identity,
            function: Some(function),
        };
        groups.entry((module, name)).or_default().push(mention);
    }
    for (id, text) in catalog.lines.inlined().into_iter().filter(|(_, text)| !text.value.is_empty())
    {
        let (module, identity) = (catalog.module_name(id), text.identity.as_ref().unwrap_or(none));
        let name =
            symbols.get(&(module, declaration(identity))).copied().flatten().unwrap_or(&text.value);
        let mention = Mention {
            site: Site::Inlined(id, text.id),
            name: &text.value,
            identity,
            function: None,
        };
        groups.entry((module, name.clone())).or_default().push(mention);
    }
    groups
}

/// The functions of one name in one module.
#[derive(Default)]
struct Namesakes<'a> {
    all: Vec<Known>,
    /// The places among those of the identities that have been seen.
    places: HashMap<(&'a str, &'a str, &'a str, u32, u32, u64), usize>,
}

impl<'a> Namesakes<'a> {
    /// Gives the place of the mention's function.
    fn add(&mut self, mention: &Mention<'a>, name: &str, module: &str) -> usize {
        let (own @ &Identity { instance, .. }, (path, arguments, file, line, column)) =
            (mention.identity, declaration(mention.identity));
        let key = match (line, instance) {
            (1.., _) => (path, arguments, file, line, column, 0),
            (0, 1..) => ("", arguments, "", 0, 0, instance),
            (0, 0) => (path, arguments, file, 0, 0, 0),
        };
        let place = *self.places.entry(key).or_insert_with(|| {
            let candidates = || {
                (0..self.all.len()).filter(|&at| line == 0 && may_be(own, &self.all[at].identity))
            };
            let in_its_file = candidates().filter(|&at| !self.all[at].identity.file.is_empty());
            only(candidates())
                .or_else(|| only(in_its_file).filter(|_| !file.is_empty()))
                .unwrap_or_else(|| {
                    self.all.push(Known {
                        name: name.into(),
                        module: Some(module.into()),
                        identity: own.clone(),
                        owners: mention
                            .function
                            .map(|function| function.owners.clone())
                            .unwrap_or_default(),
                        is_unnamed: mention
                            .function
                            .is_some_and(|function| function.origin() == NameOrigin::Address),
                        ..Known::default()
                    });
                    self.all.len() - 1
                })
        });
        let known = &mut self.all[place];
        if known.identity.instance == 0 {
            known.identity.instance = instance;
        }
        if mention.function.is_none() {
            known.inlined_as.get_or_insert_with(|| mention.name.into());
        }
        place
    }
}

fn only(mut places: impl Iterator<Item = usize>) -> Option<usize> {
    places.next().filter(|_| places.next().is_none())
}

/// Whether nothing that is known of both tells them apart.
fn may_be(one: &Identity, other: &Identity) -> bool {
    let agree = |one: &str, other: &str| one.is_empty() || other.is_empty() || one == other;
    // A symbol table has only a file's name.
    let is_bare = [one, other].iter().any(|identity| !identity.file.contains('/'));
    let files = [one, other]
        .map(|identity| if is_bare { base_name(&identity.file) } else { &identity.file });
    match (one.instance, other.instance) {
        (1.., 1..) => one.instance == other.instance && agree(&one.arguments, &other.arguments),
        _ => agree(&one.arguments, &other.arguments) && agree(files[0], files[1]),
    }
}
