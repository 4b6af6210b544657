//! What reports on a guest say in words: the method and the warnings.

use coreglass_model::event::GuestKind;
use coreglass_model::units::{counted, duration, grouped};

use super::machine::{Limit, MAX_CONTEXTS};
use super::{GuestOptions, Schedule};

/// So few instructions before the guest's own are not worth a word.
const RESET_STUB: u64 = 100;

impl Schedule {
    pub(crate) fn method(&self) -> String {
        let mips = 1e6 / self.instruction_ps as f64;
        format!(
            "exact, from {}: every instruction; virtual time at {} MIPS",
            self.guest.source,
            (mips * 1e3).round() / 1e3
        )
    }

    /// In place of the count of threads.
    pub(crate) fn census(&self) -> String {
        let cpus = self.outcome.cpus.len() as u64;
        let tasks = self.tasks().count() as u64;
        match self.guest.kind() {
            GuestKind::User => counted(tasks, "thread"),
            _ if cpus > 1 => format!("{} on {}", counted(tasks, "task"), counted(cpus, "CPU")),
            _ => counted(tasks, "task"),
        }
    }

    /// Whether the time of the row for sleep is more than a mark.
    pub(super) fn times_sleep(&self) -> bool {
        self.outcome.sleeps_are_told || self.lore.tick.is_some() || self.outcome.cpus.len() > 1
    }

    pub(super) fn sleep_method(&self) -> Option<String> {
        Some(match self.lore.tick {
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

    pub(super) fn warnings(&self, options: &GuestOptions) -> Vec<String> {
        let outcome = &self.outcome;
        let end = duration(outcome.end_ps / 1000);
        let limit = outcome.limit.map(|limit| match limit {
            Limit::Nesting => format!(
                "the profile ends at {end}, where more than {} nested; see --max-nesting",
                counted(self.max_nesting.unwrap_or(0).into(), "interrupt")
            ),
            Limit::Contexts => format!(
                "the profile ends at {end}, having reached the limit of {} tasks and handlers",
                grouped(MAX_CONTEXTS as u64)
            ),
        });
        let doubts = (outcome.doubts > 0).then(|| format!(
            "{} could be of more than one task, as addresses alone do not tell them apart; calls are counted exactly, but one task may have some of another's time",
            counted(outcome.doubts, "resume")
        ));
        let bare = (outcome.bare_returns > 0).then(|| format!(
            "{} found an empty stack, as when a trace begins after the call; the caller is inferred",
            counted(outcome.bare_returns, "return")
        ));
        let omissions = (outcome.omissions > 0).then(|| {
            format!(
                "the trace leaves out the last instructions before {}, so those are not counted",
                counted(outcome.omissions, "trap")
            )
        });
        let boot = (outcome.before_start > RESET_STUB).then(|| {
            format!(
                "{} ran before the first of an ELF file, as a boot ROM's do, and are left out",
                counted(outcome.before_start, "instruction")
            )
        });
        let tick = options
            .tick
            .as_ref()
            .filter(|(name, _)| self.lore.tick.is_none() || !self.names.contains(name));
        let tick = tick.map(|(name, _)| {
            format!(
                "no handler is named {name}, so --tick is not used; --view interrupts lists them"
            )
        });
        [limit, doubts, bare, omissions, boot, tick].into_iter().flatten().collect()
    }
}
