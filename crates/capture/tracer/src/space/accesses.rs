//! Keeps the simulator in step with an address space. All of it does nothing in other modes.

use super::thread_area::ThreadArea;
use super::{Need, Space, Translator};
use crate::calls::Call;
use crate::memory::{Feed, Inheritance};
use crate::registers::Registers;

impl Space {
    /// Sends what all threads have logged, so that a block is known before its first use by another.
    pub(super) fn drain_accesses(&mut self) {
        if let Translator { feed: Some(feed), code, .. } = &mut self.translator {
            if !self.areas.contains_key(&code.tid) {
                code.tid = self.areas.keys().copied().next().unwrap_or(code.tid);
            }
            let (logs, tid) = (self.areas.values_mut().filter_map(ThreadArea::accesses), code.tid);
            feed.drain(logs, tid, || code.mappings());
        }
    }

    /// For a thread that waits in the gate.
    pub(super) fn make_room_for_accesses(&mut self, tid: u32) {
        if self.area(tid).accesses().is_some_and(|log| log.is_full()) {
            self.drain_accesses();
            self.area(tid).accesses().into_iter().for_each(|log| log.rewind());
        }
    }

    /// For a thread that is about to go on from a stop.
    pub(super) fn note_resumption(&mut self, tid: u32, registers: &Registers) {
        self.drain_accesses();
        let log = self.areas.get_mut(&tid).and_then(ThreadArea::accesses);
        if let Some((feed, log)) = self.translator.feed.as_mut().zip(log) {
            feed.resumes(log, registers);
        }
    }

    /// For a watched call that a thread is about to make.
    pub(super) fn note_call(&mut self, tid: u32, call: &Call) -> Result<(), Need> {
        if self.translator.feed.is_some() && call.sets_thread_pointer() {
            // The stop afterwards gives the new value.
            return Err(Need::Supervision(*call));
        } else if call.changes_mappings() {
            self.drain_accesses();
            let log = self.areas.get_mut(&tid).and_then(ThreadArea::accesses);
            if let Some((feed, log)) = self.translator.feed.as_mut().zip(log) {
                feed.remaps(log, call.unmaps());
            }
        }
        Ok(())
    }

    /// For a process that has just been forked from this one.
    pub fn bequeath(&mut self) -> Option<Inheritance> {
        self.translator.feed.as_mut().map(Feed::bequeath)
    }
}
