//! Puts names to addresses, and expands each into the functions that are inlined there.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use coreglass_model::event::Cut;
pub use coreglass_model::stacks::Frame;
use coreglass_model::stacks::FunctionId;
use coreglass_model::table::{Cell, KeyPart, StackName};
use foldhash::HashMap;

use crate::catalog::lines::Line;
use crate::catalog::{Address, Catalog};
use crate::listing::Listings;
use crate::samples::SampleKey;

/// A function as rows know it. Rows are in order of name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Named<'a> {
    pub name: &'a str,
    pub module: Option<&'a str>,
    pub id: FunctionId,
}

impl<'a> Named<'a> {
    /// What stands in the place of a function without being one.
    pub fn other(name: &'a str) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn key(&self) -> KeyPart {
        if self.module.is_some() { self.id.into() } else { self.name.into() }
    }

    /// What matches a stack of `frames`, which are innermost first, and its cell.
    pub fn stack(frames: &[Frame<'a>], is_own: impl Fn(&Frame) -> bool) -> (KeyPart, Cell) {
        let name = |frame: &Frame| StackName { name: frame.name.into(), is_own: is_own(frame) };
        let key = KeyPart::Stack(frames.iter().rev().map(|frame| frame.function).collect());
        (key, Cell::Stack(frames.iter().rev().map(name).collect()))
    }

    pub fn frame(self) -> Frame<'a> {
        Frame { function: self.id, name: self.name, module: self.module, ..Frame::default() }
    }
}

impl<'a> From<&Frame<'a>> for Named<'a> {
    fn from(frame: &Frame<'a>) -> Self {
        Self { name: frame.name, module: frame.module, id: frame.function }
    }
}

pub struct Frames<'a> {
    catalog: &'a Catalog,
    with_inlined: bool,
    /// The modules of interpreters whose frames give way to those of scripts.
    folded: Vec<u32>,
    pub listings: Listings<'a>,
    /// The frames at each address, innermost first.
    resolved: RefCell<HashMap<Address, Rc<[Frame<'a>]>>>,
    /// The latest that were looked up, with the addresses that have the same. Code is mostly gone
    /// through in order, so this spares most instructions a look-up and an entry.
    latest: RefCell<(Range<Address>, Rc<[Frame<'a>]>)>,
}

impl<'a> Frames<'a> {
    pub fn new(catalog: &'a Catalog, with_inlined: bool) -> Self {
        Self {
            catalog,
            with_inlined,
            folded: Vec::new(),
            listings: Listings::new(catalog),
            resolved: RefCell::default(),
            latest: RefCell::default(),
        }
    }

    /// The same, but with no frames of interpreters in stacks that have those of scripts.
    pub fn folding(self, is_wanted: bool) -> Self {
        let folded =
            self.catalog.modules.values().filter(|module| is_wanted && module.is_interpreter);
        Self { folded: folded.map(|module| module.id).collect(), ..self }
    }

    /// Replaces `out` with a sample's stack, innermost first.
    pub fn of_sample(&self, key: &SampleKey, out: &mut Vec<Frame<'a>>) {
        out.clear();
        let is_shown = self.filter_for(key.callers);
        if !is_shown(&key.leaf) {
            return self.add_stack(key.callers, key.cut, out);
        }
        // The line, and the inlined function, that held the CPU are those of the instruction before.
        let has_lines = || self.at(key.leaf)[0].line != Line::default();
        let before =
            (!key.exact && has_lines()).then(|| self.listings.straight_predecessor(key.leaf));
        out.extend_from_slice(&self.at(before.flatten().unwrap_or(key.leaf)));
        self.add_stack(key.callers, key.cut, out);
    }

    /// A test of whether an address is shown in the stack of a node.
    fn filter_for(&self, node: u32) -> impl Fn(&Address) -> bool {
        let folds = !self.folded.is_empty()
            && self.catalog.stack(node).any(|at| self.catalog.is_script(at));
        move |at| !folds || !self.folded.contains(&at.module)
    }

    /// The addresses of a stack that are shown, innermost first.
    pub fn shown(&self, node: u32) -> impl Iterator<Item = Address> {
        self.catalog.stack(node).filter(self.filter_for(node))
    }

    /// The innermost address of a sample that is shown.
    pub fn leaf(&self, key: &SampleKey) -> Address {
        let all = [key.leaf].into_iter().chain(self.catalog.stack(key.callers));
        { all }.find(self.filter_for(key.callers)).unwrap_or(key.leaf)
    }

    /// Appends the frames of a stack node and its callers, innermost first.
    pub fn add_stack(&self, node: u32, cut: Cut, out: &mut Vec<Frame<'a>>) {
        for address in self.shown(node) {
            out.extend_from_slice(&self.at(address));
        }
        out.extend(self.catalog.functions().marker(cut).map(|id| self.named(id).frame()));
    }

    /// The frames at an address, innermost first. There is at least one.
    pub fn at(&self, address: Address) -> Rc<[Frame<'a>]> {
        let mut latest = self.latest.borrow_mut();
        if latest.0.contains(&address) {
            return latest.1.clone();
        }
        let resolve = || {
            *latest = (address..self.catalog.end_of_likeness(address), self.resolve(address));
            latest.1.clone()
        };
        self.resolved.borrow_mut().entry(address).or_insert_with(resolve).clone()
    }

    /// The function that holds an address, whatever is inlined there.
    pub(crate) fn function_at(&self, address: Address) -> Named<'a> {
        self.at(address).last().map(Named::from).unwrap_or_default()
    }

    pub fn named(&self, id: FunctionId) -> Named<'a> {
        let known = self.catalog.functions().get(id);
        Named { name: &known.label, module: known.module.as_deref(), id }
    }

    fn resolve(&self, address: Address) -> Rc<[Frame<'a>]> {
        let (mut inlined, line) = self.catalog.lines.at(address);
        if !self.with_inlined {
            inlined.clear();
        }
        let inlined = inlined.into_iter().map(|(text, line)| {
            let id = self.catalog.functions().of_inlined(address.module, text);
            Frame { line, inlined: true, ..self.named(id).frame() }
        });
        inlined
            .chain([Frame { line, ..self.named(self.catalog.function_id(address)).frame() }])
            .collect()
    }
}
