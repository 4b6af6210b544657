//! The exported functions that count the memory controllers' traffic, by node.

use std::ffi::c_int;
use std::io;

use coreglass_linux::error_text;
use coreglass_linux::sysfs::Sysfs;
use coreglass_memory::controllers;

use crate::error::{self, Failure};
use crate::measure::{Counting, MAX_NODES, key, with};
use crate::{Registry, entries};

static RUNNING: Registry<usize, Vec<controllers::Counting>> = Registry::new();

#[unsafe(no_mangle)]
extern "C" fn numap_counting_init_measure(measure: Option<&Counting>) -> c_int {
    with(measure, |measure| {
        entries(&RUNNING).remove(&key(measure));
        measure.started.set(0);
        measure.nb_nodes.set(0);
        measure.is_valid.iter().for_each(|is_valid| is_valid.set(0));
        measure.fd_reads.iter().chain(&measure.fd_writes).for_each(|descriptor| descriptor.set(-1));
        measure.reads_count.iter().chain(&measure.writes_count).for_each(|count| count.set(0));
        for (id, cpus) in Sysfs::default().nodes() {
            if let Some(is_valid) = measure.is_valid.get(id as usize) {
                is_valid.set((!cpus.is_empty()).into());
                measure.nb_nodes.set(id as c_int + 1);
            } else if !cpus.is_empty() {
                let cause =
                    format!("there is a node {id}, and the struct holds ids below {MAX_NODES}");
                return Err(Failure::new(error::NOT_NUMA, cause));
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn numap_counting_start(measure: Option<&Counting>) -> c_int {
    with(measure, |measure| {
        if measure.started.get() != 0 {
            return Err(error::ALREADY_STARTED.into());
        }
        let all = controllers::Counting::start_all(&Sysfs::default()).map_err(|error| {
            match (error.kind(), error.raw_os_error()) {
                (io::ErrorKind::NotFound, None) => {
                    Failure::new(error::NOT_SUPPORTED, format!("counting not supported: {error}"))
                }
                _ => {
                    Failure::refused("open the memory controllers with perf_event_open", &error, 0)
                }
            }
        })?;
        entries(&RUNNING).insert(key(measure), all);
        measure.started.set(1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn numap_counting_stop(measure: Option<&Counting>) -> c_int {
    with(measure, |measure| {
        if measure.started.replace(0) == 0 {
            return Err(error::STOP_BEFORE_START.into());
        }
        let (all, nodes) = (entries(&RUNNING).remove(&key(measure)), Sysfs::default().nodes());
        let mut totals = [None::<[u64; 2]>; MAX_NODES];
        for counting in all.unwrap_or_default() {
            let [reads, writes] = counting.read().map_err(|error| {
                Failure::new(error::READ, format!("cannot read a counter: {}", error_text(&error)))
            })?;
            let node = counting.controller.node(&nodes).unwrap_or(0);
            if let Some(total) = totals.get_mut(node as usize).map(Option::get_or_insert_default) {
                *total = [total[0] + reads, total[1] + writes];
            }
        }
        for (node, total) in totals.into_iter().enumerate() {
            // A socket that is split into nodes has all of its traffic on the first.
            measure.is_valid[node].set(total.is_some().into());
            measure.reads_count[node].set(total.unwrap_or_default()[0] as i64);
            measure.writes_count[node].set(total.unwrap_or_default()[1] as i64);
        }
        Ok(())
    })
}
