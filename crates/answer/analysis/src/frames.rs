//! Puts names to addresses, and expands each into the functions that are inlined there.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use coreglass_model::event::Cut;
pub use coreglass_model::stacks::Frame;
use coreglass_model::stacks::FunctionId;
use coreglass_model::table::KeyPart;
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
            listings: Listings::new(catalog),
            resolved: RefCell::default(),
            latest: RefCell::default(),
        }
    }

    /// Replaces `out` with a sample's stack, innermost first.
    pub fn of_sample(&self, key: &SampleKey, out: &mut Vec<Frame<'a>>) {
        // The line, and the inlined function, that held the CPU are those of the instruction before.
        let has_lines = || self.at(key.leaf)[0].line != Line::default();
        let before =
            (!key.exact && has_lines()).then(|| self.listings.straight_predecessor(key.leaf));
        out.clear();
        out.extend_from_slice(&self.at(before.flatten().unwrap_or(key.leaf)));
        self.add_stack(key.callers, key.cut, out);
    }

    /// Appends the frames of a stack node and its callers, innermost first.
    pub fn add_stack(&self, node: u32, cut: Cut, out: &mut Vec<Frame<'a>>) {
        for address in self.catalog.stack(node) {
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
