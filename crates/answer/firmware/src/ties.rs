//! Resumes that fitted several contexts. One is taken, and the returns that follow may prove it wrong.
//!
//! Two contexts that wait at one address could each have run all that the other ran since, for as
//! long as neither has returned to where their callers differ. So the mistake is mended by
//! exchanging the two from that resume on, and the next pass gets it right from the start.

use std::collections::VecDeque;

use super::context::{Context, Frame};

const MAX_OPEN: usize = 32;
/// Of more contexts than this, those that have waited longest are kept.
pub const MAX_RIVALS: usize = 64;
/// Stacks are compared to this depth.
const COMPARED: usize = 64;

struct Member {
    context: u32,
    /// How many frames it had then, and the top ones.
    depth: usize,
    top: Vec<Frame>,
    /// The fewest that it has had since.
    low: usize,
}

impl Member {
    /// The frames from then that it has returned through, innermost first.
    fn spent(&self) -> impl Iterator<Item = u64> {
        self.returns().take(self.depth - self.low)
    }

    fn returns(&self) -> impl Iterator<Item = u64> {
        self.top.iter().rev().map(|frame| frame.returns_to)
    }

    fn could_have_run(&self, other: &Self) -> bool {
        let spent = other.depth - other.low;
        spent <= other.top.len() && other.spent().eq(self.returns().take(spent))
    }

    fn could_swap_with(&self, other: &Self) -> bool {
        self.could_have_run(other) && other.could_have_run(self)
    }
}

struct Tie {
    /// Its place among the choices.
    choice: usize,
    /// The one that was taken comes first.
    members: Vec<Member>,
    /// Only the stacks can settle it, and they have yet to be asked.
    is_open: bool,
}

impl Tie {
    fn position(&self, context: u32) -> Option<usize> {
        self.members.iter().position(|member| member.context == context)
    }

    /// Whether it stays in doubt. It says so once.
    fn judge(&mut self) -> u64 {
        let (taken, rivals) = self.members.split_at(1);
        let is_unsettled = rivals.iter().any(|rival| rival.could_swap_with(&taken[0]));
        (std::mem::take(&mut self.is_open) && is_unsettled).into()
    }
}

#[derive(Default)]
pub struct Ties {
    open: VecDeque<Tie>,
    /// Resumes that nothing has settled.
    pub doubts: u64,
}

impl Ties {
    fn catch_up(&mut self, contexts: &mut [Context]) {
        for member in self.open.iter_mut().flat_map(|tie| &mut tie.members) {
            member.low = member.low.min(contexts[member.context as usize].state.low);
        }
        for member in self.open.iter().flat_map(|tie| &tie.members) {
            let state = &mut contexts[member.context as usize].state;
            state.low = state.frames.len();
        }
    }

    /// The first of `fitting` has been taken. Unless `is_open`, something other than stacks told.
    pub fn add(&mut self, contexts: &mut [Context], fitting: &[u32], choice: usize, is_open: bool) {
        self.catch_up(contexts);
        self.open.retain_mut(|tie| {
            let shared =
                fitting.iter().filter(|&&candidate| tie.position(candidate).is_some()).count();
            // From here on, what their stacks show speaks only of the later choice.
            if shared >= 2 {
                self.doubts += tie.judge();
            }
            shared < tie.members.len()
        });
        if self.open.len() == MAX_OPEN {
            self.doubts += self.open.pop_front().map_or(0, |mut tie| tie.judge());
        }
        let member = |&context: &u32| {
            let state = &mut contexts[context as usize].state;
            let depth = state.frames.len();
            state.low = depth;
            let top = state.frames[depth.saturating_sub(COMPARED)..].to_vec();
            Member { context, depth, top, low: depth }
        };
        self.open.push_back(Tie { choice, members: fitting.iter().map(member).collect(), is_open });
    }

    /// `running` returns to an address that is not its caller's. If that shows it to be another
    /// context, this exchanges what the two are doing, and gives that one and the choice that erred.
    pub fn mend(
        &mut self,
        contexts: &mut [Context],
        running: u32,
        address: u64,
    ) -> Option<(u32, usize)> {
        self.catch_up(contexts);
        let depth = contexts[running as usize].state.frames.len();
        let (index, own, rival) = self.open.iter().enumerate().rev().find_map(|(index, tie)| {
            let own = tie.position(running).filter(|&own| tie.members[own].low == depth)?;
            let mine = &tie.members[own];
            let fits = |member: &Member| {
                member.returns().nth(mine.depth - mine.low) == Some(address)
                    && member.could_swap_with(mine)
            };
            Some((index, own, tie.members.iter().position(fits).filter(|&member| member != own)?))
        })?;
        let mut tie = self.open.remove(index)?;
        let [mine, theirs] = tie.members.get_disjoint_mut([own, rival]).ok()?;
        let ids = [mine.context, theirs.context];
        let [one, other] = contexts.get_disjoint_mut(ids.map(|id| id as usize)).ok()?;
        let lows =
            [mine.depth - (theirs.depth - theirs.low), theirs.depth - (mine.depth - mine.low)];
        let stacks =
            [(&*mine, &*one, lows[0], &*theirs, &*other), (theirs, other, lows[1], mine, one)].map(
                |(member, context, low, giver, given)| {
                    let hidden = member.depth - member.top.len();
                    let bottom =
                        context.state.frames.iter().take(hidden).chain(&member.top).take(low);
                    Vec::from_iter(bottom.chain(given.state.frames.iter().skip(giver.low)).copied())
                },
            );
        std::mem::swap(&mut one.state, &mut other.state);
        for (Context { state, .. }, frames) in [one, other].into_iter().zip(stacks) {
            state.switch_depth = state.is_switching().then_some(frames.len());
            (state.low, state.frames) = (frames.len(), frames);
        }
        [mine.low, theirs.low] = lows;
        self.open.retain(|other| ids.iter().all(|&id| other.position(id).is_none()));
        let choice = tie.choice;
        self.open.push_back(tie);
        Some((ids[1], choice))
    }

    pub fn finish(mut self, contexts: &mut [Context]) -> u64 {
        self.catch_up(contexts);
        self.doubts + self.open.iter_mut().map(Tie::judge).sum::<u64>()
    }
}
