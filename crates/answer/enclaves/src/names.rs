//! Finds each enclave's EDL file, and gives every call a name.

use std::collections::BTreeMap;

use coreglass_model::caveat::Caveat;
use coreglass_model::crossing::Call;
use coreglass_model::event::{Bridge, CallKind};
use coreglass_model::interface::{Declared, Interface};
use coreglass_model::order::ordered_map;

use super::Enclaves;

pub const KINDS: [CallKind; 2] = [CallKind::Ecall, CallKind::Ocall];

pub fn declared(interface: &Interface, kind: CallKind) -> &[Declared] {
    if kind == CallKind::Ecall { &interface.ecalls } else { &interface.ocalls }
}

fn bridge_for(call: Call) -> Bridge {
    Bridge { enclave: call.enclave, kind: call.kind.into(), index: call.index, ..Bridge::default() }
}

impl Enclaves {
    pub(super) fn bridges(
        &self,
        enclave: u32,
        kind: CallKind,
    ) -> impl Iterator<Item = (&Call, &Bridge)> {
        let call = |index| Call { enclave, kind, index };
        self.definitions.bridges.range(call(0)..=call(u32::MAX))
    }

    pub(super) fn settle_names(&mut self, interfaces: &[Interface]) {
        let called = Vec::from_iter(
            self.threads.values().flat_map(|thread| &thread.calls).map(|entry| entry.0),
        );
        let mut called_counts: BTreeMap<(u32, CallKind), usize> = BTreeMap::new();
        for call in &called {
            let count = called_counts.entry((call.enclave, call.kind)).or_default();
            *count = (*count).max(call.index as usize + 1);
        }
        let ids = Vec::from_iter(self.definitions.enclaves.keys().copied());
        let mut causes = vec![String::from("the recording has none"); interfaces.len()];
        for &id in &ids {
            let mut fitting = Vec::new();
            for (place, interface) in interfaces.iter().enumerate() {
                let least = |kind| called_counts.get(&(id, kind)).copied().unwrap_or(0);
                match KINDS
                    .into_iter()
                    .find_map(|kind| self.misfit(id, kind, least(kind), interface))
                {
                    Some(cause) => causes[place] = cause,
                    None => fitting.push(place),
                }
            }
            if let [first, second, ..] = fitting[..] {
                let [first, second] = [first, second].map(|place| interfaces[place].path.clone());
                self.caveats.push(Caveat::InterfaceAmbiguous { first, second, enclave: id });
            }
            fitting.iter().for_each(|&place| causes[place] = "an earlier file fits too".into());
            if let Some(&place) = fitting.first() {
                self.interfaces.insert(id, place);
                self.adopt(id, &interfaces[place]);
            }
        }
        for (place, (interface, cause)) in interfaces.iter().zip(causes).enumerate() {
            if !self.interfaces.values().any(|&used| used == place) {
                self.caveats.push(Caveat::InterfaceUnused { path: interface.path.clone(), cause });
            }
        }
        self.find_originals(&ids);
        for call in called {
            self.definitions.bridges.entry(call).or_insert_with(|| bridge_for(call));
        }
        for (call, bridge) in
            self.definitions.bridges.iter_mut().filter(|(_, bridge)| bridge.name.is_empty())
        {
            self.unnamed.insert(*call);
            bridge.name = format!("[{} {}]", call.kind.name(), call.index);
        }
    }

    /// Why the file cannot be this enclave's, which has at `least` so many calls of the kind.
    fn misfit(
        &self,
        enclave: u32,
        kind: CallKind,
        least: usize,
        interface: &Interface,
    ) -> Option<String> {
        let (declared, known) = (declared(interface, kind), self.bridges(enclave, kind).count());
        if (known > 0 && known != declared.len()) || least > declared.len() {
            let actual = if known > 0 { known.to_string() } else { format!("at least {least}") };
            return Some(format!(
                "it has {} {}s, and enclave {enclave} has {actual}",
                declared.len(),
                kind.name()
            ));
        }
        let named = self
            .bridges(enclave, kind)
            .map(|pair| pair.1)
            .zip(declared)
            .filter(|(bridge, _)| !bridge.symbol.is_empty());
        let (same, other): (Vec<_>, Vec<_>) =
            named.partition(|(bridge, declared)| bridge.name.ends_with(&declared.name));
        // A linker that folds equal functions leaves a few with another's symbol.
        let (bridge, declared) = other.first().filter(|_| other.len() > same.len())?;
        Some(format!("where it has {}, enclave {enclave} has {}", declared.name, bridge.name))
    }

    fn adopt(&mut self, enclave: u32, interface: &Interface) {
        let numbers = ordered_map(interface.ecalls.iter().map(|ecall| &ecall.name).zip(0..));
        for kind in KINDS {
            for (declared, index) in declared(interface, kind).iter().zip(0..) {
                let call = Call { enclave, kind, index };
                let bridge =
                    self.definitions.bridges.entry(call).or_insert_with(|| bridge_for(call));
                bridge.name = declared.name.clone();
                bridge.is_private = kind == CallKind::Ecall && !declared.is_public;
                bridge.allowed =
                    declared.allowed.iter().filter_map(|name| numbers.get(name).copied()).collect();
            }
        }
        self.definitions.enclaves.entry(enclave).and_modify(|known| known.has_allow_lists = true);
    }

    /// Enclaves have one interface if they have one EDL file, else the same calls at the same
    /// addresses. Without symbols that takes the same file too.
    fn find_originals(&mut self, ids: &[u32]) {
        let (mut first, mut originals) = (BTreeMap::new(), BTreeMap::new());
        for &id in ids {
            let kind = if self.bridges(id, CallKind::Ecall).next().is_some() {
                CallKind::Ecall
            } else {
                CallKind::Ocall
            };
            let calls = Vec::from_iter(
                self.bridges(id, kind).map(|(_, bridge)| (&bridge.name, bridge.offset)),
            );
            let path = (kind == CallKind::Ocall).then_some(&self.definitions.enclaves[&id].path);
            let key = self.interfaces.get(&id).ok_or((calls, path));
            originals.insert(id, *first.entry(key).or_insert(id));
        }
        self.originals = originals;
    }
}
