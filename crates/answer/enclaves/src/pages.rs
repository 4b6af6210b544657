//! The tables of enclaves' memory: paging, and the working set.

use std::cmp::Reverse;

use coreglass_model::caveat::{Caveat, Unmeasured};
use coreglass_model::event::{Bound, ENCLAVE_PAGE, EnclavePages};
use coreglass_model::table::Exactness::Measured;
use coreglass_model::table::{Cell, Column, Row, Table};

use super::Crossed;
use crate::Lacking;
use coreglass_analysis::tables::working_set::WorkingSetKey;

impl Crossed<'_, '_> {
    pub(super) fn by_page(&self) -> Result<Table, Lacking> {
        if let Some(first) = self
            .enclaves()
            .next()
            .filter(|_| !self.enclaves().any(|enclave| self.has_paging(enclave.id)))
        {
            return Err(Lacking::Because(Caveat::EnclaveUnmeasured {
                what: Unmeasured::Paging,
                cause: first.without_paging.clone(),
            }));
        }
        let mut pages = Vec::from_iter(&self.all.pages);
        pages
            .sort_by_cached_key(|&(key, page)| (Reverse((page.load_count(), page.evictions)), key));
        let rows = pages.into_iter().map(|(&(enclave, number), page)| {
            let call = page.loads.iter().max_by_key(|&(call, count)| (count, call));
            let offset = format!("{:#x}", number.wrapping_mul(ENCLAVE_PAGE));
            Row::keyed(
                [offset.as_str().into()],
                vec![
                    Cell::Text(offset),
                    call.map(|(&call, _)| self.name(call)).into(),
                    Cell::Count(page.load_count()),
                    Cell::Count(page.evictions),
                    Cell::Flag(page.load_count() > 1),
                    Cell::Id(enclave),
                ],
            )
        });
        Ok(Table {
            title: "EPC paging".into(),
            method: "by probes on the driver, for all threads; a page thrashes if it had to be loaded more than once".into(),
            columns: vec![
                Column::text("name").shown("offset"),
                Column::text("call").shown("loaded most by"),
                Column::count("page_ins", Measured).shown("page-ins").compared(0, "page ins"),
                Column::count("evictions", Measured).shown("evictions"),
                Column::flag("thrashing").shown("thrashing"),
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

    /// The pages that each enclave touched.
    pub fn working_set(&self, key: WorkingSetKey) -> Table {
        let mut counts = Vec::from_iter(self.all.working_sets.values());
        counts.retain(|&count| {
            key == WorkingSetKey::Interval || self.touched(count.enclave) == Some(count)
        });
        let row = |count: &&EnclavePages| {
            let (bytes, epc_bytes) =
                (count.touched.saturating_mul(ENCLAVE_PAGE), self.epc_bytes(count.enclave));
            let name = self.enclave_name(count.enclave);
            Row::keyed(
                [name.as_str().into()],
                vec![
                    Cell::Text(name),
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
                ],
            )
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
                Column::text("name").shown("file"),
                Column::count("pages", Measured).shown("pages").compared(0, "pages"),
                Column::bytes("bytes", Measured).shown("size"),
                Column::count("resident_pages", Measured),
                Column::bytes("epc_bytes", Measured).shown_if(has_epc, "EPC"),
                Column::share("epc_share", Measured).shown_if(has_epc, "filled"),
                Column::bytes("excess_bytes", Measured).shown_if(has_epc, "too much"),
                Column::flag("upper_bound")
                    .shown_if(any(&|count| count.bound() == Bound::AtMost), "upper bound"),
                Column::flag("lower_bound")
                    .shown_if(any(&|count| count.bound() == Bound::AtLeast), "lower bound"),
                Column::id("resets").shown_if(any(&|count| count.resets > 0), "resets"),
                self.enclave_column(),
                Column::time("end_ns", Measured),
                Column::bytes("mapped_bytes", Measured),
            ],
            rows: counts.iter().map(row).collect(),
            sampling: None,
        }
    }

    /// What is doubtful about those counts.
    pub fn working_set_caveats(&self) -> Vec<Caveat> {
        let any = |has: &dyn Fn(&EnclavePages) -> bool| self.all.working_sets.values().any(has);
        let caveats = [
            (any(&|count| self.epc_bytes(count.enclave).is_none()), Caveat::EpcUnknown),
            (any(&|count| count.bound() == Bound::AtMost), Caveat::EnclavePagesAtMost),
            (any(&|count| count.bound() == Bound::AtLeast), Caveat::EnclavePagesAtLeast),
        ];
        caveats.into_iter().filter_map(|(holds, caveat)| holds.then_some(caveat)).collect()
    }
}
