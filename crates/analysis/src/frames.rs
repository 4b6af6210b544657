//! Puts names to addresses, and expands each into the functions that are inlined there.

use std::cell::RefCell;
use std::rc::Rc;

use coreglass_model::event::{Cut, ModuleKind};
pub use coreglass_model::stacks::Frame;
use foldhash::HashMap;

use crate::catalog::{Address, Catalog};
use crate::lines::Line;
use crate::mix::Listings;
use crate::profile::SampleKey;

pub struct Frames<'a> {
    catalog: &'a Catalog,
    with_inlined: bool,
    pub listings: Listings<'a>,
    /// The frames at each address, innermost first.
    resolved: RefCell<HashMap<Address, Rc<[Frame<'a>]>>>,
}

impl<'a> Frames<'a> {
    pub fn new(catalog: &'a Catalog, with_inlined: bool) -> Self {
        Self {
            catalog,
            with_inlined,
            listings: Listings::new(catalog),
            resolved: RefCell::default(),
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
        out.extend(cut.marker().map(|name| Frame {
            name,
            module: None,
            line: Line::default(),
            inlined: false,
        }));
    }

    /// The frames at an address, innermost first. There is at least one.
    pub fn at(&self, address: Address) -> Rc<[Frame<'a>]> {
        self.resolved.borrow_mut().entry(address).or_insert_with(|| self.resolve(address)).clone()
    }

    /// The name and module of the function that holds an address, whatever is inlined there.
    pub(crate) fn function_at(&self, address: Address) -> (&'a str, Option<&'a str>) {
        self.at(address).last().map(|frame| (frame.name, frame.module)).unwrap_or_default()
    }

    fn resolve(&self, address: Address) -> Rc<[Frame<'a>]> {
        let catalog = self.catalog;
        let module = Some(catalog.module_name(address.module));
        let name = match (catalog.function(address), catalog.modules.get(&address.module)) {
            (Some(function), _) => &function.name,
            (None, Some(module)) if module.kind() != ModuleKind::File => &module.path,
            (None, _) => "[unknown]",
        };
        let (mut inlined, line) = catalog.lines.at(address);
        if !self.with_inlined {
            inlined.clear();
        }
        let inlined =
            inlined.into_iter().map(|(name, line)| Frame { name, module, line, inlined: true });
        inlined.chain([Frame { name, module, line, inlined: false }]).collect()
    }
}
