//! Weights by thread, time and stack, which a page adds up for whatever its reader selects.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::table::Table;

/// All that is linked by one selection.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explorer {
    /// Each function's name and module, by its id. Ids after the recording's own are of what stands in a stack
    /// without being a function, such as a lock.
    pub functions: BTreeMap<u32, (String, Option<String>)>,
    /// The steps of time.
    pub grid: Grid,
    /// Empty if weights are not kept by thread.
    pub threads: Vec<Thread>,
    /// At least one. The first is what ran.
    pub measures: Vec<Measure>,
    /// The options of `report` that the page was made with, each with any value.
    pub filters: Vec<(&'static str, Option<String>)>,
    /// In a comparison: the weight of one sample, and the part by which times drift between runs.
    pub noise: Option<(f64, f64)>,
}

/// Steps of time. Their length is round, and they start at its multiples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// How many steps lie between the start of the recording and the first.
    pub first: u64,
    /// At least one.
    pub steps: u32,
    /// Not 0.
    pub step_ns: u64,
}

impl Default for Grid {
    fn default() -> Self {
        Self { first: 0, steps: 1, step_ns: u64::MAX }
    }
}

impl Grid {
    /// The finest that covers a span in about `most` steps or fewer, none shorter than `least_ns`.
    pub fn over(span_ns: Range<u64>, most: u64, least_ns: u64) -> Self {
        let least_ns =
            span_ns.end.saturating_sub(span_ns.start).div_ceil(most).max(least_ns).max(1);
        let round = [1, 2, 5, 10].map(|factor| 10u64.pow(least_ns.ilog10()).saturating_mul(factor));
        let step_ns = round.into_iter().find(|&ns| ns >= least_ns).unwrap_or(least_ns);
        let first = span_ns.start / step_ns;
        Self { first, steps: (span_ns.end / step_ns).saturating_sub(first) as u32 + 1, step_ns }
    }

    /// The step that holds a time, or else the nearest.
    pub fn step_at(&self, time_ns: u64) -> u32 {
        (time_ns / self.step_ns).saturating_sub(self.first).min(u64::from(self.steps - 1)) as u32
    }

    /// When a step starts.
    pub fn start_ns(&self, step: u32) -> u64 {
        self.first.saturating_add(step.into()).saturating_mul(self.step_ns)
    }

    /// The steps that a span reaches, each with its part of that.
    pub fn split(self, span_ns: Range<u64>) -> impl Iterator<Item = (u32, u64)> {
        (self.step_at(span_ns.start)..=self.step_at(span_ns.end)).map(move |step| {
            (
                step,
                span_ns
                    .end
                    .min(self.start_ns(step + 1))
                    .saturating_sub(span_ns.start.max(self.start_ns(step))),
            )
        })
    }
}

/// One row of the timeline.
#[derive(Clone, Debug, PartialEq)]
pub struct Thread {
    /// The kernel's process id.
    pub pid: u32,
    /// The kernel's thread id.
    pub tid: u32,
    /// The process's name.
    pub process: String,
    /// The thread's name.
    pub name: String,
    /// For each step, the time for which it was blocked, and preempted. Empty if it never waited.
    pub waits_ns: Vec<[u64; 2]>,
}

/// One thing that stacks are weighed by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measure {
    /// Its name in a URL.
    pub key: &'static str,
    /// In a few words.
    pub title: String,
    /// `nanoseconds`, `bytes`, or what is counted.
    pub unit: String,
    /// How it is known.
    pub method: String,
    /// Its cells have steps.
    pub is_timed: bool,
    /// Its functions have their callers.
    pub has_stacks: bool,
    /// What the second weight of each cell is.
    pub second: Option<Second>,
    /// The weights.
    pub stacks: Stacks,
    /// The code of its costliest functions.
    pub code: Code,
}

/// Source and assembly, with weights that follow a selection.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Code {
    /// By function, its source and then any assembly.
    pub listings: BTreeMap<u32, Vec<Listing>>,
    /// What the shares in those are of.
    pub method: String,
    /// The node of each is the number of a *series*: the weights of a line or an instruction, by thread and step.
    pub cells: Vec<Weighed>,
}

/// Some of a function's lines or instructions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    /// It has the figures of the whole page. A row with nothing in it stands for lines that are left out.
    pub table: Table,
    /// For each row, the series of its first two columns. Series 0 has no weights.
    pub series: Vec<[u32; 2]>,
    /// Its last row has the sums of all that is left out.
    pub has_rest: bool,
}

/// What a measure has beside its own weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Second {
    /// How often a stack's innermost function was called from there.
    Calls,
    /// The weights of the run that it is compared with.
    Before,
}

/// A tree of calls with its weights.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stacks {
    /// Each node's depth and function. The root is first, and each node's callees follow it in order of name.
    pub nodes: Vec<(u32, u32)>,
    /// In order, with no two of one place.
    pub cells: Vec<Weighed>,
    /// Unless it is 0, lighter cells were thinned: some stand for the rest, with this weight. Second weights are then lost.
    pub floor: u64,
    /// If so, each function with its own weight, its total and its second weight, as they were before that.
    pub unthinned: Vec<(u32, [u64; 3])>,
}

impl Stacks {
    /// Each node's caller. The root is its own.
    pub fn parents(&self) -> Vec<u32> {
        let mut path = Vec::new();
        let parent = |(node, &(depth, _)): (u32, &(u32, u32))| {
            path.splice(depth as usize.., [node]);
            path[depth.saturating_sub(1) as usize]
        };
        (0..).zip(&self.nodes).map(parent).collect()
    }
}

/// The weights of one stack, in one thread and step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weighed {
    /// An index of [`Explorer::threads`].
    pub thread: u32,
    /// Of the grid.
    pub step: u32,
    /// That of the innermost function.
    pub node: u32,
    /// The measure's own, and its second.
    pub weights: [u64; 2],
}
