//! The views about data, which are the same for samples and for a trace.

use coreglass_model::caveat::Caveat;
use coreglass_model::table::Table;

use super::summary::top;
use super::{
    MemoryKey, SharingKey, Unanswerable, View, WorkingSetKey, memory, sharing, working_set,
};
use crate::Selection;
use crate::findings::Finding;
use crate::memory::Evidence;

const TOP_OBJECTS: usize = 6;
const TOP_LINES: usize = 3;
const TOP_REGIONS: usize = 5;

impl Selection<'_> {
    fn has_accesses(&self) -> bool {
        self.profile.memory.is_recorded()
    }

    fn has_working_set(&self) -> bool {
        self.profile.working_set.page_size > 0
    }

    /// Whether a summary has any of these tables.
    pub(crate) fn is_about_data(&self) -> bool {
        self.has_accesses() || self.has_working_set()
    }

    /// The tables of one of these views, or their part of a summary.
    pub(crate) fn data_tables(&self, view: View) -> Result<Vec<Table>, Unanswerable> {
        let is_simulated = matches!(self.evidence(), Evidence::Simulated(_));
        Ok(match view {
            View::WorkingSet(_) if !self.has_working_set() => {
                return Err(Unanswerable::NoWorkingSet);
            }
            View::WorkingSet(key) => vec![working_set::table(self, key)],
            View::Memory(MemoryKey::Controller) if self.profile.memory.traffic.is_empty() => {
                return Err(Unanswerable::NoControllers);
            }
            View::Memory(_) | View::Sharing(_) if !self.has_accesses() => {
                return Err(Unanswerable::NoAccesses);
            }
            View::Memory(MemoryKey::Sample | MemoryKey::Node) | View::Sharing(_)
                if is_simulated =>
            {
                return Err(Unanswerable::OnlySimulated);
            }
            View::Memory(key) => vec![memory::table(self, key)],
            View::Sharing(key) => sharing::tables(self, key),
            _ => vec![
                top(memory::table(self, MemoryKey::Object), TOP_OBJECTS),
                top(sharing::tables(self, SharingKey::Line).swap_remove(0), TOP_LINES),
                top(working_set::table(self, WorkingSetKey::Region), TOP_REGIONS),
            ],
        })
    }

    pub(crate) fn data_findings(&self) -> Vec<Finding> {
        [sharing::findings(self), memory::findings(self)].concat()
    }

    pub(crate) fn data_caveats(&self, view: View) -> Vec<Caveat> {
        match view {
            View::Memory(MemoryKey::Controller) => Vec::new(),
            View::Memory(_) => memory::caveats(self),
            View::Sharing(_) => sharing::caveats(self),
            View::WorkingSet(_) => working_set::caveats(self),
            View::Summary if self.has_working_set() => {
                [memory::caveats(self), working_set::caveats(self)].concat()
            }
            View::Summary => memory::caveats(self),
            _ => Vec::new(),
        }
    }
}
