//! Who started each process, what it ran, and for how long.

use coreglass_model::event::LossCause;
use coreglass_recorder::Processes;
use foldhash::HashMap;

use super::Converter;
use super::tasks::TaskId;
use crate::record::Body;

#[derive(Default)]
struct Clocks {
    /// Each living thread, with when it came onto a CPU if it is on one.
    threads: HashMap<u32, Option<u64>>,
    cpu_ns: u64,
    /// A record of it may have been lost.
    is_doubtful: bool,
}

impl Clocks {
    fn stop(&mut self, tid: u32, now_ns: u64) {
        let since_ns = self.threads.insert(tid, None).flatten();
        self.cpu_ns += since_ns.map_or(0, |since_ns| now_ns.saturating_sub(since_ns));
    }

    fn stop_all(&mut self, now_ns: u64) {
        let running = self.threads.drain().filter_map(|(_, since_ns)| since_ns);
        self.cpu_ns += running.map(|since_ns| now_ns.saturating_sub(since_ns)).sum::<u64>();
    }
}

#[derive(Default)]
pub struct Lineage {
    processes: Processes,
    clocks: HashMap<u32, Clocks>,
}

impl Converter {
    /// Whether there is a record of every switch of the target's threads, and none after a thread's end.
    fn sees_all_switches(&self) -> bool {
        self.brief.is_some() && self.keeps_waits()
    }

    pub(super) fn trace_lineage(&mut self, time_ns: u64, TaskId { pid, tid }: TaskId, body: &Body) {
        let (now_ns, is_measured) = (self.output.elapsed(time_ns), self.sees_all_switches());
        let Lineage { processes, clocks } = &mut self.lineage;
        match (body, clocks.get_mut(&pid)) {
            (Body::Lost { cause: LossCause::RingFull | LossCause::Malformed, .. }, _) => {
                clocks.values_mut().for_each(|clocks| clocks.is_doubtful = true)
            }
            _ if pid == 0 => {}
            (&Body::Fork { parent_pid, .. }, known) => {
                if known.is_none() && parent_pid != pid && parent_pid != 0 {
                    processes.fork(pid, parent_pid, (time_ns > 0).then_some(now_ns));
                }
                clocks.entry(pid).or_default().threads.entry(tid).or_insert(None);
            }
            (Body::Name { name, exec: true }, known) => {
                let process = processes.get(pid);
                (process.name, process.command) = (name.clone(), None);
                process.start_ns = process.start_ns.or(known.is_none().then_some(now_ns));
                let clocks = clocks.entry(pid).or_default();
                clocks.stop_all(now_ns);
                clocks.threads.insert(tid, Some(now_ns));
            }
            (Body::Name { name, exec: false }, _) => {
                let process = processes.get(pid);
                if tid == pid && process.name.is_empty() {
                    process.name = name.clone();
                }
                clocks.entry(pid).or_default().threads.entry(tid).or_insert(Some(0));
            }
            (Body::Command(command), _) => processes.set_command(pid, command.clone()),
            (&Body::Status(status), _) => processes
                .set_status(pid, status)
                .into_iter()
                .for_each(|process| self.output.push(process)),
            (Body::SwitchIn, Some(clocks)) => {
                _ = clocks.threads.entry(tid).and_modify(|since_ns| *since_ns = Some(now_ns))
            }
            (Body::SwitchOut { .. } | Body::Pause, Some(clocks))
                if clocks.threads.contains_key(&tid) =>
            {
                clocks.stop(tid, now_ns)
            }
            (Body::Exit, Some(own)) if own.threads.contains_key(&tid) => {
                own.stop(tid, now_ns);
                own.threads.remove(&tid);
                if own.threads.is_empty() {
                    processes.get(pid).cpu_ns =
                        (is_measured && !own.is_doubtful).then_some(own.cpu_ns);
                    processes
                        .end(pid, now_ns)
                        .into_iter()
                        .for_each(|process| self.output.push(process));
                    clocks.remove(&pid);
                }
            }
            _ => {}
        }
    }

    pub(super) fn end_lineage(&mut self, end_ns: u64) {
        let (end_ns, is_measured) = (self.output.elapsed(end_ns), self.sees_all_switches());
        for mut process in self.lineage.processes.finish() {
            if let Some(mut clocks) = self.lineage.clocks.remove(&process.pid) {
                clocks.stop_all(end_ns);
                process.cpu_ns = (is_measured && !clocks.is_doubtful).then_some(clocks.cpu_ns);
            }
            self.output.push(process);
        }
    }
}
