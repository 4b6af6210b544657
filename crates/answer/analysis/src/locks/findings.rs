//! Findings on a lock that threads wait long for, and on threads that wait for each other.

use std::collections::BTreeMap;

use coreglass_model::event::{Cut, Holding};
use coreglass_model::stacks::Frame;
use coreglass_model::units::{MILLISECOND, duration, percent};

use super::{Share, is_library, shares};
use crate::Selection;
use crate::findings::{Finding, Rule, heaviest};

/// Waits for one lock stand out if they add up to this much of the time that has passed, and to this long.
const NOTABLE_SHARE: f64 = 0.2;
const LEAST_NS: f64 = (20 * MILLISECOND) as f64;
/// A stack's function is blamed if the lock was held under it for this much of the wait.
const MOST: f64 = 0.75;
/// Threads that have waited for each other so long are not just passing locks on.
const STUCK_NS: u64 = 100 * MILLISECOND;

/// Any deadlock, and the lock that was waited for longest.
pub fn findings(selection: &Selection) -> Vec<Finding> {
    match deadlock(selection) {
        Some(deadlock) => vec![deadlock],
        None => Vec::from_iter(contention(selection)),
    }
}

/// Those that are the user's own, innermost first, or else all.
fn own_frames<'a>(selection: &Selection<'a>, frames: &[Frame<'a>]) -> Vec<Frame<'a>> {
    let is_own = selection.catalog.own_code();
    let own =
        Vec::from_iter(frames.iter().filter(|frame| is_own(frame) && !is_library(frame)).copied());
    if own.is_empty() { frames.into() } else { own }
}

fn contention(selection: &Selection) -> Option<Finding> {
    let mut by_name = BTreeMap::<String, Vec<Share>>::new();
    for share in shares(selection).into_iter().filter(|share| share.kind.is_contention()) {
        by_name.entry(selection.lock_name(share.lock, &share.waiter).0).or_default().push(share);
    }
    let sum = |shares: &[Share]| shares.iter().map(|share| share.waited_ns).sum::<f64>();
    let (name, shares) = by_name.into_iter().max_by(|(_, a), (_, b)| sum(a).total_cmp(&sum(b)))?;
    let waited_ns = Some(sum(&shares))
        .filter(|&ns| ns >= LEAST_NS.max(NOTABLE_SHARE * selection.selected_ns() as f64))?;
    let waiter = heaviest(shares.iter().filter_map(|share| {
        Some((own_frames(selection, &share.waiter).first()?.name, share.waited_ns))
    }))?;
    // By function: the time under it, and the least depth at which it was found.
    let mut under = BTreeMap::<&str, (f64, usize, Frame)>::new();
    for (holder, share) in shares.iter().filter_map(|share| Some((share.holder?, share))) {
        let frames = own_frames(selection, &selection.stack_frames(holder.stack, holder.cut));
        for (depth, frame) in frames
            .iter()
            .enumerate()
            .filter(|&(depth, frame)| frames[..depth].iter().all(|inner| inner.name != frame.name))
        {
            let (ns, least, _) = under.entry(frame.name).or_insert((0.0, depth, *frame));
            (*ns, *least) = (*ns + share.waited_ns, depth.min(*least));
        }
    }
    let innermost =
        under.values().filter(|(_, depth, _)| *depth == 0).max_by(|a, b| a.0.total_cmp(&b.0));
    let blamed = under
        .values()
        .filter(|(ns, ..)| *ns >= MOST * waited_ns)
        .min_by_key(|(_, depth, _)| *depth);
    let blamed = innermost.filter(|(ns, ..)| 2.0 * ns >= waited_ns).or(blamed).or(innermost);
    let seems = if shares.iter().any(|share| share.holder.is_some_and(|holder| holder.is_inferred))
    {
        "seems to have "
    } else {
        ""
    };
    let held = blamed.map(|(ns, _, frame)| {
        format!(
            "; {} {seems}held it for {} of that",
            frame.name,
            percent((ns / waited_ns).min(1.0))
        )
    });
    Some(Finding {
        rule: Rule::ContendedLock,
        claim: format!(
            "Threads waited {} for {name}, most of all in {waiter}{}",
            duration(waited_ns as u64),
            held.unwrap_or_default()
        ),
        source: None,
        action: match blamed {
            Some(_) => "Do less while it is held, or split it. --view locks shows who waited and who held it.",
            None => "Its holder was not seen. Check that every path releases it, and do less while it is held. --view locks shows who waited.",
        }.into(),
    })
}

/// A thread that waits in this stack will give up by itself.
fn has_timeout(frames: &[Frame]) -> bool {
    let is_timed = |name: &str| {
        name.contains("pthread_")
            && (name.contains("_timed") || name.contains("_clock"))
            && name.contains("lock")
    };
    frames.iter().any(|frame| is_timed(frame.name))
}

fn deadlock(selection: &Selection) -> Option<Finding> {
    let locks = &selection.profile.locks;
    let blocker = |thread: u32| {
        let (span, holding) = locks.latest.get(&thread)?;
        let is_stuck = |holding: &Holding| {
            span.contains(&holding.time_ns)
                && span.end - span.start >= STUCK_NS
                && !holding.is_inferred
                && !has_timeout(&selection.stack_frames(holding.waiter_stack, Cut::Whole))
        };
        Some((holding.filter(is_stuck)?, span))
    };
    let cycle =
        locks.latest.keys().filter(|&&thread| selection.has_thread(thread)).find_map(|&first| {
            let chain =
                std::iter::successors(blocker(first), |(holding, _)| blocker(holding.holder));
            let mut chain = Vec::from_iter(chain.take(locks.latest.len().min(64)));
            chain.truncate(chain.iter().position(|(holding, _)| holding.holder == first)? + 1);
            let since_ns = chain.iter().map(|(_, span)| span.start).max()?;
            let is_mutual = chain.iter().all(|(holding, span)| {
                holding.time_ns >= since_ns && span.end >= since_ns.saturating_add(STUCK_NS)
            });
            is_mutual.then_some(chain)
        })?;
    let step = |(holding, _): &(Holding, _)| {
        let frames = selection.stack_frames(holding.waiter_stack, Cut::Whole);
        let place = own_frames(selection, &frames).first().map_or("[unknown]", |frame| frame.name);
        let (lock, _) = selection.lock_name(locks.all.get(&holding.lock)?, &frames);
        let [waiter, holder] = [holding.waiter, holding.holder].map(|thread| {
            selection
                .catalog
                .threads
                .get(&thread)
                .map_or(String::new(), |thread| format!("{} ({})", thread.name, thread.tid))
        });
        Some(format!("{waiter} waits in {place} for {lock}, which {holder} holds"))
    };
    Some(Finding {
        rule: Rule::Deadlock,
        claim: format!(
            "Deadlock: {}",
            cycle.iter().map(step).collect::<Option<Vec<_>>>()?.join("; ")
        ),
        source: None,
        action: match cycle.len() {
            1 => "It takes a lock that it already holds. Release that first, or make it recursive.",
            _ => "Take those locks in one order everywhere. --view locks shows the stacks.",
        }
        .into(),
    })
}
