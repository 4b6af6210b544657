//! The tables of enclaves' memory: paging, and the working set.

use std::cmp::Reverse;

use coreglass_model::event::{Bound, ENCLAVE_PAGE, EnclavePages};
use coreglass_model::table::{Cell, Column, Table};

use super::Crossed;
use super::selected::shown_if;
use crate::{Unanswerable, WorkingSetKey};

impl Crossed<'_, '_> {
    pub(super) fn by_page(&self) -> Result<Table, Unanswerable> {
        if let Some(first) =
            self.enclaves().next().filter(|_| !self.enclaves().any(|it| self.has_paging(it.id)))
        {
            return Err(Unanswerable::Because(format!(
                "paging is not measured: {}",
                first.without_paging
            )));
        }
        let mut pages = Vec::from_iter(&self.all.pages);
        pages
            .sort_by_cached_key(|&(key, page)| (Reverse((page.load_count(), page.evictions)), key));
        let rows = pages.into_iter().map(|(&(enclave, number), page)| {
            let call = page.loads.iter().max_by_key(|&(call, count)| (count, call));
            vec![
                Cell::Text(format!("{:#x}", number.wrapping_mul(ENCLAVE_PAGE))),
                call.map(|(&call, _)| self.name(call)).into(),
                Cell::Count(page.load_count()),
                Cell::Count(page.evictions),
                Cell::Flag(page.load_count() > 1),
                Cell::Id(enclave),
            ]
        });
        Ok(Table {
            title: "EPC paging".into(),
            method: "by probes on the driver, for all threads; a page thrashes if it had to be loaded more than once".into(),
            columns: vec![
                Column::shown("name", "offset"),
                Column::shown("call", "loaded most by"),
                Column::shown("page_ins", "page-ins"),
                Column::shown("evictions", "evictions"),
                Column::shown("thrashing", "thrashing"),
                self.enclave_column(),
            ],
            rows: rows.collect(),
            ..Table::default()
        })
    }

    /// The count since the last reset.
    pub(super) fn touched(&self, enclave: u32) -> Option<&EnclavePages> {
        self.all
            .working_sets
            .range((enclave, 0)..=(enclave, u32::MAX))
            .next_back()
            .map(|(_, pages)| pages)
    }

    pub(crate) fn working_set(&self, key: WorkingSetKey) -> Table {
        let mut counts = Vec::from_iter(self.all.working_sets.values());
        counts.retain(|&it| key == WorkingSetKey::Interval || self.touched(it.enclave) == Some(it));
        let row = |count: &&EnclavePages| {
            let (bytes, epc_bytes) =
                (count.touched.saturating_mul(ENCLAVE_PAGE), self.epc_bytes(count.enclave));
            vec![
                Cell::Text(self.enclave_name(count.enclave)),
                Cell::Count(count.touched),
                Cell::Bytes(bytes),
                (count.resident > 0).then_some(Cell::Count(count.resident)).into(),
                epc_bytes.map(Cell::Bytes).into(),
                epc_bytes.map(|epc| Cell::share(bytes as f64, epc as f64)).into(),
                epc_bytes.map(|epc| Cell::Bytes(bytes.saturating_sub(epc))).into(),
                Cell::Flag(count.bound() == Bound::AtMost),
                Cell::Flag(count.bound() == Bound::AtLeast),
                Cell::Id(count.resets),
                Cell::Id(count.enclave),
                Cell::Nanoseconds(count.time_ns),
                self.enclave(count.enclave).map(|enclave| Cell::Bytes(enclave.size)).into(),
            ]
        };
        let any = |has: &dyn Fn(&EnclavePages) -> bool| counts.iter().any(|count| has(count));
        let has_epc = any(&|count| self.epc_bytes(count.enclave).is_some());
        Table {
            view: "working-set",
            title: "Working set of enclaves".into(),
            unit: "pages of 4 KiB touched since the enclave was made, or since the reset before"
                .into(),
            method: "by accessed bits in simulation, and by first page faults on hardware".into(),
            columns: vec![
                Column::shown("name", "file"),
                Column::shown("pages", "pages"),
                Column::shown("bytes", "size"),
                Column::detail("resident_pages"),
                shown_if(has_epc, "epc_bytes", "EPC"),
                shown_if(has_epc, "epc_share", "filled"),
                shown_if(has_epc, "excess_bytes", "too much"),
                shown_if(
                    any(&|count| count.bound() == Bound::AtMost),
                    "upper_bound",
                    "upper bound",
                ),
                shown_if(
                    any(&|count| count.bound() == Bound::AtLeast),
                    "lower_bound",
                    "lower bound",
                ),
                shown_if(any(&|count| count.resets > 0), "resets", "resets"),
                self.enclave_column(),
                Column::detail("end_ns"),
                Column::detail("mapped_bytes"),
            ],
            rows: counts.iter().map(row).collect(),
        }
    }

    pub(super) fn working_set_warnings(&self) -> Vec<String> {
        let any = |has: &dyn Fn(&EnclavePages) -> bool| self.all.working_sets.values().any(has);
        let notes = [
            (
                any(&|it| self.epc_bytes(it.enclave).is_none()),
                "the EPC's size is unknown; --epc SIZE sets the working set against one",
            ),
            (
                any(&|it| it.bound() == Bound::AtMost),
                "a count is an upper bound where the enclave has huge pages, or shares a mapping",
            ),
            (
                any(&|it| it.bound() == Bound::AtLeast),
                "a count is a lower bound after a reset on hardware, where only a page's first touch faults, or where faults were missed",
            ),
        ];
        notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into()).collect()
    }
}
