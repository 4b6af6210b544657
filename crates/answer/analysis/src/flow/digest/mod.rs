//! Replays one thread's flow on all CPUs, without walking any repeated path twice.
//!
//! Nearly all transfers are [plain](crate::call_stack::Plain): calls, the returns that match them,
//! and tail calls. Those can be followed without knowing what lies lower on the stack. So each worker
//! takes a part of the flow, and cuts it into *episodes*: runs of plain transfers, which never
//! return from the frame that they start in. Within an episode it only counts how often each path ran
//! in each calling context, which costs one look-up a path.
//!
//! A part's [`Digest`] has those counts as a tree for each episode. Between episodes it lists every
//! span: the return past the first frame, the `longjmp`, the signal, the switch of stacks.
//!
//! Where contexts hardly repeat, as in a compiler, counting them costs more than it saves. A worker
//! then lists every span for a while.
//!
//! One follower then takes the digests in order. It has the whole stack, so each episode's start is a
//! checkpoint, from which it shows the tree to its measure and moves on to the episode's last frames.
//! The measure must only add up, as it sees calls neither in order nor one by one.
//!
//! Outside the window of time an episode counts nothing, and only brings the stack up to date. Where there
//! is a grid of time, a path that crosses the end of a step is listed, so that each episode lies within one step.

mod contexts;
mod digester;
mod expand;
mod thrift;
mod transitions;

use coreglass_model::flow::{Block, Exit, Gap, Moment};
pub use digester::{Condenser, Detail};
pub use expand::Renumbering;

use super::calls::Lengths;

/// What a worker has made of a part. Blocks and spans have that worker's ids.
#[derive(Default)]
pub struct Digest {
    /// The blocks that are new since its last digest.
    blocks: Vec<Block>,
    /// The spans likewise, each as its blocks.
    spans: Vec<Box<[u32]>>,
    steps: Vec<Step>,
    /// The spans that are listed, one step's after another's.
    listed: Vec<u32>,
    /// The visits of all its episodes, one after another.
    visits: Vec<Visit>,
    /// One for each [`Visit::Lengths`].
    lengths: Vec<Lengths>,
}

enum Step {
    Stretch {
        thread: u32,
        sequence: u64,
        time_ns: [u64; 2],
        moments: Vec<Moment>,
    },
    Gap(Gap),
    Amend(Exit),
    ReturnAll,
    ChangeStack(u32),
    /// So many of the listed spans run, one by one.
    Spans(usize),
    Episode(Box<Episode>),
}

impl Digest {
    fn list(&mut self, spans: &[u32]) {
        self.listed.extend(spans);
        match self.steps.last_mut() {
            Some(Step::Spans(count)) => *count += spans.len(),
            _ => self.steps.push(Step::Spans(spans.len())),
        }
    }
}

/// Its moments count instructions from its start.
struct Episode {
    instructions: u64,
    /// How many visits its tree has. Outside the window of time it has none.
    visits: usize,
    /// When a tail call ended the function that it started in, if one did.
    left_at: Option<u64>,
    /// The frames that it leaves open. The first is the one that it started in.
    frames: Vec<OpenFrame>,
    /// The span that it ends with.
    last: u32,
}

struct OpenFrame {
    /// The span that called it. The first frame has none.
    caller: Option<u32>,
    /// A span of its function.
    inside: u32,
    is_thunk: bool,
    called_at: Option<u64>,
}

/// One move of a walk through an episode's tree, depth first.
#[derive(Clone, Copy)]
enum Visit {
    /// Its `caller` and `inside` are as for an [`OpenFrame`].
    Enter {
        caller: Option<u32>,
        inside: u32,
        calls: u64,
    },
    Run {
        span: u32,
        times: u64,
    },
    /// Only under a filter, as the follower alone knows which calls that selects.
    Lengths,
    Leave,
}

/// The time of one instruction, in a part of a stretch that is this long.
fn pace_ns(length: Moment) -> f64 {
    length.time_ns as f64 / length.instructions.max(1) as f64
}
