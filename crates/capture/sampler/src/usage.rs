//! The CPU time and page faults of a target over a recording that is not its whole life.

use coreglass_linux::procfs::Stat;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::Finish;
use coreglass_model::units::MILLISECOND;
use coreglass_recorder::{Error, Run, Source};
use foldhash::HashMap;

use crate::session::Setting;

/// A process that no other member waits for takes its figures with it, so it is read this often.
const INTERVAL_NS: u64 = 250 * MILLISECOND;

/// Time in user mode and in the kernel, and page faults.
type Figures = [u64; 3];

/// A process's figures include those of the children that it has waited for.
pub struct Usage<'a> {
    setting: &'a Setting<'a>,
    /// It is unset until the delay is over.
    at_start: Option<Figures>,
    /// The members whose parents were not members, as they were last seen.
    roots: HashMap<u32, Figures>,
    next_ns: u64,
}

fn figures(stat: &Stat) -> Figures {
    [stat.user_ns + stat.children_ns[0], stat.system_ns + stat.children_ns[1], stat.page_faults]
}

fn sum(all: impl Iterator<Item = Figures>) -> Figures {
    all.fold([0; 3], |sum, one| std::array::from_fn(|index| sum[index] + one[index]))
}

fn members(Setting { target, child_pid, procfs, .. }: &Setting) -> HashMap<u32, Stat> {
    let pids =
        child_pid.map_or_else(|| target.members(procfs), |pid| procfs.with_descendants(&[pid]));
    pids.into_iter().filter_map(|pid| Some((pid, procfs.process_stat(pid)?))).collect()
}

impl<'a> Usage<'a> {
    pub fn new(setting: &'a Setting) -> Self {
        // A command that has yet to run need not wait for a search of all processes.
        let fresh = setting.child_pid.filter(|_| setting.options.delay_ns == 0);
        let roots = fresh.into_iter().map(|pid| (pid, [0; 3])).collect();
        Self { setting, at_start: fresh.map(|_| [0; 3]), roots, next_ns: 0 }
    }
}

impl Source for Usage<'_> {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        self.attend(run)
    }

    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        if self.at_start.is_none() && run.is_past_delay() {
            let members = members(self.setting);
            let roots = members.iter().filter(|(_, stat)| !members.contains_key(&stat.parent));
            self.roots = roots.map(|(&pid, stat)| (pid, figures(stat))).collect();
            self.at_start = Some(sum(members.values().map(figures)));
        } else if monotonic_ns() >= self.next_ns {
            self.next_ns = monotonic_ns() + INTERVAL_NS;
            for (&pid, last) in &mut self.roots {
                run.procfs.process_stat(pid).into_iter().for_each(|stat| *last = figures(&stat));
            }
        }
        Ok(())
    }

    /// `finish` has the figures of a command's whole life, if that has ended.
    fn finish(mut self: Box<Self>, _: &mut Run, finish: &mut Finish) {
        let at_end = match (finish.user_ns, finish.system_ns, finish.page_faults) {
            (Some(user_ns), Some(system_ns), Some(faults)) => Some([user_ns, system_ns, faults]),
            _ => {
                self.roots
                    .extend(members(self.setting).iter().map(|(&pid, stat)| (pid, figures(stat))));
                (!self.roots.is_empty()).then(|| sum(self.roots.values().copied()))
            }
        };
        [finish.user_ns, finish.system_ns, finish.page_faults] =
            std::array::from_fn(|index| Some(at_end?[index].saturating_sub(self.at_start?[index])));
    }
}

/// Puts `measured` times in place of those from `/proc` where they are far more. `/proc` loses a
/// child that ends just before its parent, and any that nobody waits for.
pub fn checked(finish: Finish, measured: Option<[u64; 2]>) -> Finish {
    let counted_ns =
        finish.user_ns.zip(finish.system_ns).map(|(user_ns, system_ns)| user_ns + system_ns);
    match measured.zip(counted_ns) {
        Some(([user_ns, system_ns], counted_ns))
            if user_ns + system_ns > counted_ns * 3 / 2 + INTERVAL_NS =>
        {
            Finish {
                user_ns: Some(user_ns),
                system_ns: Some(system_ns),
                page_faults: None,
                ..finish
            }
        }
        _ => finish,
    }
}
