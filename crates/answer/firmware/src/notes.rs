//! What reports on a guest say beside their rows: the method and the caveats.

use coreglass_model::caveat::Caveat;
use coreglass_model::event::GuestKind;
use coreglass_model::units::{counted, duration};

use super::Schedule;
use super::machine::{Limit, MAX_CONTEXTS};

/// So few instructions before the guest's own are not worth a word.
const RESET_STUB: u64 = 100;

impl Schedule {
    pub(crate) fn method(&self) -> String {
        let mips = 1e6 / self.setting.instruction_ps as f64;
        format!(
            "exact, from {}: every instruction; virtual time at {} MIPS",
            self.setting.guest.source,
            (mips * 1e3).round() / 1e3
        )
    }

    /// In place of the count of threads.
    pub(crate) fn census(&self) -> String {
        let cpus = self.outcome.cpus.len() as u64;
        let tasks = self.tasks().count() as u64;
        match self.setting.guest.kind() {
            GuestKind::User => counted(tasks, "thread"),
            _ if cpus > 1 => format!("{} on {}", counted(tasks, "task"), counted(cpus, "CPU")),
            _ => counted(tasks, "task"),
        }
    }

    /// Whether the time of the row for sleep is more than a mark.
    pub(crate) fn times_sleep(&self) -> bool {
        self.outcome.sleeps_are_told || self.inferred.tick.is_some() || self.outcome.cpus.len() > 1
    }

    /// Whether a task has had a frame that its figure for the stack leaves out.
    pub(crate) fn may_be_deeper(&self, task: u32) -> bool {
        let stack = self.figures.stacks.as_ref().and_then(|stacks| stacks.all.get(&task));
        stack.is_some_and(|stack| self.setting.is_delayed || stack.may_be_deeper())
    }

    pub(crate) fn stack_method(&self) -> Option<String> {
        let names = self.tasks().filter(|&task| {
            self.may_be_deeper(task) && !self.outcome.identities[task as usize].is_first
        });
        match Vec::from_iter(names.map(|task| self.names[task as usize].as_str()))[..] {
            [] => None,
            _ if self.setting.is_delayed => {
                Some("stacks leave out the frames from before the delay".into())
            }
            [name] => Some(format!("the stack of {name} has a frame of unknown size")),
            [name, ..] => {
                Some(format!("the stacks of {name} and others have frames of unknown size"))
            }
        }
    }

    pub(crate) fn sleep_method(&self) -> Option<String> {
        Some(match self.inferred.tick {
            _ if self.outcome.sleeps_are_told && self.is_told() => {
                return None;
            }
            _ if self.outcome.sleeps_are_told => {
                "sleep is by the host's clock, so shares vary; -icount makes them repeat".into()
            }
            _ if self.outcome.sleeps == 0 => return None,
            Some(tick) => {
                format!("sleep is estimated from a tick every {}", duration(tick.period_ps / 1000))
            }
            None if self.times_sleep() => "sleep is estimated from the other CPUs' time".into(),
            None => "shares are of the time awake, as nothing shows how long it slept; --tick HANDLER=PERIOD would".into(),
        })
    }

    pub(crate) fn caveats(&self) -> Vec<Caveat> {
        let outcome = &self.outcome;
        let (end_ns, some) =
            (outcome.end_ps / 1000, |count: u64| Some(count).filter(|&count| count > 0));
        let limit = outcome.limit.map(|limit| match limit {
            Limit::Nesting => {
                Caveat::NestingLimit { end_ns, most: self.setting.max_nesting.unwrap_or(0).into() }
            }
            Limit::Contexts => Caveat::ContextLimit { end_ns, most: MAX_CONTEXTS as u64 },
        });
        let tick = self
            .options
            .tick
            .as_ref()
            .filter(|(name, _)| self.inferred.tick.is_none() || !self.names.contains(name));
        let caveats = [
            limit,
            some(outcome.doubts).map(|resumes| Caveat::ResumesDoubtful { resumes }),
            some(outcome.bare_returns).map(|returns| Caveat::BareReturns { returns }),
            some(outcome.omissions).map(|traps| Caveat::TrapsOmitted { traps }),
            (outcome.before_start > RESET_STUB)
                .then_some(Caveat::BootLeftOut { instructions: outcome.before_start }),
            tick.map(|(name, _)| Caveat::NoSuchHandler { wanted: name.clone() }),
        ];
        caveats.into_iter().flatten().collect()
    }
}
