//! Walks one thread's frames, and divides them among the native frames that run them.
//!
//! Each native call of the evaluator has a local variable that the interpreter links to: a `CFrame`, or
//! from 3.12 an entry frame. Its address is on the native stack, so it says which native frame that is.

use coreglass_symbols::unwind::MAX_FRAMES;

use super::Build;
use crate::memory::{Memory, Read, check};

/// In 3.10's thread state: the innermost `CFrame`, and the outermost, whose own link is never set.
const THREAD_CFRAME: u32 = 48;
const THREAD_ROOT_CFRAME: u64 = 264;
/// In 3.10's frame. It is negative while the evaluator has the frame.
const FRAME_STACK_DEPTH: u32 = 80;
/// In 3.10's frame.
const FRAME_GENERATOR: u32 = 88;
/// This owner and those after it are the interpreter itself.
const OWNED_BY_INTERPRETER: u8 = 3;

/// The frames that one native frame runs, innermost first, as in [`crate::Evaluation`].
pub struct Group {
    pub anchor: Option<u64>,
    pub frames: Vec<u64>,
}

/// Innermost first. None is empty.
pub fn groups(build: &Build, memory: &mut Memory, thread: u64) -> Read<Vec<Group>> {
    let first = memory.word(thread, build.thread_frame)?;
    let mut groups = match build.minor {
        10 => one_each(build, memory, thread, first)?,
        11 => between_cframes(build, memory, first)?,
        12 => memory.word(first, 0u32).and_then(|frame| between_entries(build, memory, frame))?,
        _ => between_entries(build, memory, first)?,
    };
    groups.retain(|group| !group.frames.is_empty());
    Ok(groups)
}

/// The links from `first` until a null pointer, or until there is one too many.
pub fn chain(memory: &mut Memory, first: u64, next: u32, most: usize) -> Read<Vec<u64>> {
    chain_until(memory, first, 0, next, most)
}

fn chain_until(
    memory: &mut Memory,
    first: u64,
    end: u64,
    next: u32,
    most: usize,
) -> Read<Vec<u64>> {
    let (mut links, mut link) = (Vec::new(), first);
    while link != 0 && link != end && links.len() <= most {
        links.push(link);
        link = memory.word(link, next)?;
    }
    // A circle comes back to its last link.
    check(links.split_last().is_none_or(|(last, others)| !others.contains(last))).map(|()| links)
}

/// In 3.10 each frame has its own native frame, but for the generators that pass a `throw` inwards.
fn one_each(build: &Build, memory: &mut Memory, thread: u64, first: u64) -> Read<Vec<Group>> {
    let frames = chain(memory, first, build.frame_previous, MAX_FRAMES)?;
    let (cframe, root) =
        (memory.word(thread, THREAD_CFRAME)?, thread.wrapping_add(THREAD_ROOT_CFRAME));
    let anchors = chain_until(memory, cframe, root, 8, MAX_FRAMES)?;
    if frames.len() > MAX_FRAMES {
        return Ok(vec![Group { anchor: None, frames }]);
    }
    let has_spare = frames.len() > anchors.len();
    let mut groups = Vec::<Group>::new();
    for frame in frames {
        let passes_on = has_spare
            && memory.word(frame, FRAME_GENERATOR)? != 0
            && memory.int(frame, FRAME_STACK_DEPTH)? >= 0;
        match groups.last_mut() {
            Some(inner) if passes_on => inner.frames.push(frame),
            _ => groups.push(Group { anchor: None, frames: vec![frame] }),
        }
    }
    // The first anchor may have been linked before its frame, or the other way round, so the two
    // chains are matched from the outside.
    check(anchors.len().abs_diff(groups.len()) <= 1)?;
    groups.drain(..groups.len().saturating_sub(anchors.len()));
    for (group, anchor) in groups.iter_mut().rev().zip(anchors.into_iter().rev()) {
        group.anchor = Some(anchor);
    }
    Ok(groups)
}

/// In 3.11 each `CFrame` points to the innermost of its frames.
fn between_cframes(build: &Build, memory: &mut Memory, mut cframe: u64) -> Read<Vec<Group>> {
    let (current, previous) = (8u32, 16u32);
    let first = memory.word(cframe, current)?;
    let frames = chain(memory, first, build.frame_previous, MAX_FRAMES)?;
    let (mut groups, mut rest) = (Vec::new(), &frames[..]);
    while !rest.is_empty() {
        let outer = memory.word(cframe, previous)?;
        let outer_frame = memory.word(outer, current)?;
        let end = rest.iter().position(|&frame| frame == outer_frame);
        let is_whole = end.is_some() || (outer_frame == 0 && frames.len() <= MAX_FRAMES);
        check(groups.len() <= MAX_FRAMES && (is_whole || frames.len() > MAX_FRAMES))?;
        let (own, others) = rest.split_at(end.unwrap_or(rest.len()));
        groups.push(Group { anchor: is_whole.then_some(cframe), frames: own.to_vec() });
        (cframe, rest) = (outer, others);
    }
    Ok(groups)
}

/// From 3.12 an entry frame comes after each group.
fn between_entries(build: &Build, memory: &mut Memory, first: u64) -> Read<Vec<Group>> {
    let (mut groups, mut frames) = (Vec::new(), Vec::new());
    let all = chain(memory, first, build.frame_previous, MAX_FRAMES)?;
    for &frame in &all {
        if memory.byte(frame, build.frame_owner)? >= OWNED_BY_INTERPRETER {
            groups.push(Group { anchor: Some(frame), frames: std::mem::take(&mut frames) });
        } else {
            frames.push(frame);
        }
    }
    check(frames.is_empty() || all.len() > MAX_FRAMES)?;
    groups.push(Group { anchor: None, frames });
    Ok(groups)
}
