//! Writes an EDL file again, with the advice on exposure taken.

use coreglass_model::crossing::Call;
use coreglass_model::event::CallKind;
use coreglass_model::interface::{Declared, Interface};
use foldhash::HashSet;

use super::Adviser;
use crate::names::{KINDS, declared};

const INDENT: &str = "    ";

/// A function as it was, and as it will be, if at all.
struct Change<'a> {
    kind: CallKind,
    before: &'a Declared,
    after: Option<Declared>,
}

impl<'a> Adviser<'a, '_> {
    /// The lines for each file that fits an enclave with enough calls.
    pub(super) fn narrowed(&self) -> Vec<(&'a Interface, Vec<String>)> {
        let narrow = |(place, interface)| {
            let (&enclave, _) =
                self.crossed.all.interfaces.iter().find(|&(_, &used)| used == place)?;
            self.enough_ecalls(enclave)?;
            Some((interface, write(interface, &self.changes(enclave, interface))))
        };
        self.crossed.options.interfaces.iter().enumerate().filter_map(narrow).collect()
    }

    fn changes(&self, enclave: u32, interface: &'a Interface) -> Vec<Change<'a>> {
        let (mut changes, mut removed) = (Vec::new(), HashSet::default());
        for kind in KINDS {
            for (before, index) in declared(interface, kind).iter().zip(0..) {
                let (call, mut after) = (Call { enclave, kind, index }, before.clone());
                if kind == CallKind::Ecall && self.is_unused(call) {
                    removed.insert(&before.name);
                } else if kind == CallKind::Ecall {
                    after.is_public &= !self.can_be_private(call);
                } else if let Some(needed) = self.needed_by(call) {
                    after
                        .allowed
                        .retain(|name| needed.iter().any(|&ecall| self.name(ecall) == name));
                }
                after.allowed.retain(|name| !removed.contains(name));
                changes.push(Change {
                    kind,
                    before,
                    after: (!removed.contains(&before.name)).then_some(after),
                });
            }
        }
        changes
    }
}

/// An import stays if nothing that it brings has changed. Otherwise that is spelled out.
fn write(interface: &Interface, changes: &[Change]) -> Vec<String> {
    let changed = changes.iter().filter(|change| change.after.as_ref() != Some(change.before));
    let changed = HashSet::from_iter(changed.map(|change| &change.before.name));
    let (kept, opened): (Vec<_>, Vec<_>) = interface
        .imports
        .iter()
        .partition(|import| !import.functions.iter().any(|name| changed.contains(name)));
    let imported = HashSet::from_iter(kept.iter().flat_map(|import| &import.functions));
    let mut defined = HashSet::from_iter(kept.iter().flat_map(|import| &import.definitions));
    let definitions =
        opened.iter().flat_map(|import| &import.definitions).chain(&interface.definitions);
    let opening = kept
        .iter()
        .map(|import| &import.statement)
        .chain(definitions.filter(|line| defined.insert(line)));
    let mut lines = vec!["enclave {".to_owned()];
    lines.extend(opening.map(|line| format!("{INDENT}{line}")));
    for (kind, block) in KINDS.into_iter().zip(["trusted", "untrusted"]) {
        let own = Vec::from_iter(
            changes
                .iter()
                .filter(|change| change.kind == kind && !imported.contains(&change.before.name)),
        );
        let mut seen = HashSet::default();
        let includes =
            own.iter().flat_map(|change| &change.before.includes).filter(|line| seen.insert(*line));
        lines.push(format!("{INDENT}{block} {{"));
        let body = includes.cloned().chain(own.iter().map(|change| declaration(change)));
        lines.extend(body.map(|line| format!("{INDENT}{INDENT}{line}")));
        lines.push(format!("{INDENT}}};"));
    }
    lines.push("};".into());
    lines
}

fn declaration(Change { before, after, .. }: &Change) -> String {
    let Some(after) = after else { return format!("/* {} was never called */", before.name) };
    let public = after.is_public.then(|| "public".to_owned());
    let allow = (!after.allowed.is_empty()).then(|| format!("allow({})", after.allowed.join(", ")));
    let words = public
        .into_iter()
        .chain([after.signature.clone()])
        .chain(allow)
        .chain(after.suffixes.clone());
    let remark = if after.is_public != before.is_public {
        " /* was public */".into()
    } else if after.allowed != before.allowed {
        let spare = before.allowed.iter().filter(|name| !after.allowed.contains(name));
        format!(" /* also allowed {} */", Vec::from_iter(spare.cloned()).join(", "))
    } else {
        String::new()
    };
    format!("{};{remark}", Vec::from_iter(words).join(" "))
}
