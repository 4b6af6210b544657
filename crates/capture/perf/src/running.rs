//! Describes processes that were running before their events were opened.

use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::monotonic_ns;
use coreglass_recorder::moved_text::code_maps;

use crate::record::{Body, Record};

/// Records for the names, mappings and sleep of processes that are running already.
///
/// Call it once the context events run, so that nothing can fall between the two.
pub fn describe_running(
    procfs: &Procfs,
    pids: &[u32],
    off_cpu: bool,
    mut push: impl FnMut(Record),
) {
    for &pid in pids {
        let mut living = None;
        for tid in procfs.threads(pid) {
            let time_ns = monotonic_ns();
            let Some(stat) = procfs.stat(tid).filter(|stat| stat.state != 'Z') else { continue };
            living.get_or_insert(tid);
            push(Record {
                time_ns: 0,
                pid,
                tid,
                body: Body::Name { name: stat.name, exec: false },
            });
            if off_cpu && stat.state != 'R' {
                push(Record { time_ns, pid, tid, body: Body::SwitchOut { preempted: false } });
            }
        }
        let (Some(tid), time_ns) = (living, monotonic_ns()) else { continue };
        for mapping in code_maps(procfs, tid) {
            push(Record { time_ns, pid, tid, body: Body::Map(Box::new(mapping.into())) });
        }
    }
}
