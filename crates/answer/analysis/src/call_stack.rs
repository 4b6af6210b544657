//! The call-stack machine: from the blocks that a thread ran to the calls that it made.
//!
//! It knows no architecture and no stack pointer. All that it has is how each block was left and
//! where the next one starts, so each rule says what such a step most plausibly was.

use std::collections::VecDeque;

use coreglass_model::flow::{Exit, Gap, Moment};
use serde::{Deserialize, Serialize};

/// Deeper than any real stack. Frames pile up like this only if their ends are missed.
const MAX_DEPTH: usize = 1 << 20;
/// How far down a stack a jump is looked for, so that jumps that match nothing stay cheap.
const SEARCHED: usize = 1 << 16;
/// Stacks that were switched away from are remembered, and their top frames searched.
const MAX_PARKED: usize = 512;
const PARKED_SEARCHED: usize = 12;

/// A block, as far as calls are concerned. Addresses may be in any numbering, but are never 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    /// Its first address.
    pub start: u64,
    /// The address after it.
    pub end: u64,
    /// The function that it starts in.
    pub function: u32,
    /// Where in that function it starts.
    pub position: Position,
    /// How it is left.
    pub exit: Exit,
    /// It is left for the kernel, but not by a system call.
    pub is_interrupted: bool,
    /// Its function is known to switch stacks by a jump.
    pub switches: bool,
    /// What the frames of the calls that it makes remember it by.
    pub site: u32,
}

impl Place {
    /// Whether going from here to `next` leaves the stack as it is, whatever that holds.
    #[inline]
    pub fn runs_on_into(&self, next: &Self) -> bool {
        self.exit == Exit::Direct && self.function == next.function
    }

    /// What going from here to `next` does, if that depends on no frame but the top one.
    pub fn plain_transfer(&self, next: &Self) -> Option<Plain> {
        let is_start = next.position == Position::Start;
        match self.exit {
            Exit::Call => Some(Plain::Call { is_thunk: next.position == Position::Inside }),
            Exit::Return => Some(Plain::Return),
            Exit::Computed if self.switches && is_start => None,
            Exit::Kernel if next.start != self.end => None,
            _ if self.function == next.function => Some(Plain::Stay),
            Exit::Computed if !is_start => None,
            _ => Some(Plain::Jump { is_called: is_start }),
        }
    }
}

/// A transfer that needs no search of any stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plain {
    /// The stack stays as it is.
    Stay,
    /// A frame is pushed.
    Call {
        /// It is to the inside of a function, and counts as no call.
        is_thunk: bool,
    },
    /// The top frame is popped, provided that a call pushed it and that it returns to the next block.
    Return,
    /// Another function takes the top frame's place.
    Jump {
        /// It is to that function's start, and counts as a call.
        is_called: bool,
    },
}

/// Where in its function a block starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    /// At the first instruction.
    Start,
    /// At a later one.
    Inside,
    /// The function's bounds are unknown.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Call,
    /// A call to the inside of a function, which a retpoline makes in order to jump by returning.
    Thunk,
    /// A signal's or an interrupt's.
    Handler,
    /// What a handler returns to, which asks the kernel to resume the interrupted code.
    Restorer,
    /// What a restorer leads to instead: the handler of another signal, or a call that the handler has
    /// made the interrupted code seem to make. Only where it returns to tells which.
    Diverted,
}

/// A function that is running, or waiting for one that it called.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Frame {
    /// The function.
    pub function: u32,
    /// The [`Place::site`] that it was called from, if that is known.
    pub site: Option<u32>,
    /// What [`Observer::tail_callers`] gave for the frames whose place it took; 0 if none.
    pub tail_callers: u32,
    returns_to: u64,
    kind: Kind,
    /// When it was called, moved on by any time that its stack was parked.
    pub called: Option<Moment>,
}

impl Frame {
    /// The frame that a call at the end of `from` pushes. It has no time of its call.
    pub fn of_call(from: &Place, function: u32, is_thunk: bool) -> Self {
        let (site, kind) = (Some(from.site), if is_thunk { Kind::Thunk } else { Kind::Call });
        Self { function, site, tail_callers: 0, returns_to: from.end, kind, called: None }
    }
}

/// A caller that a stack has before its first block, as a later return shows.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// Its function.
    pub function: u32,
    /// Its call.
    pub site: u32,
    /// The address after that call.
    pub returns_to: u64,
}

/// Follows a thread's stack. Opens and closes always nest.
pub trait Observer {
    /// The thread's own clocks.
    fn now(&mut self) -> Moment;
    /// The thread is back from the kernel, so that any time it has spent there is past.
    fn resume(&mut self) {}
    /// A frame is now on top. Unless it is `called`, it was running already.
    fn open(&mut self, frame: &Frame, called: bool);
    /// The top frame is gone. `took` is the length of a call that was seen from start to end.
    fn close(&mut self, frame: &Frame, took: Option<Moment>);
    /// A stack starts to be known. Gives its callers, innermost first, if a replay has shown them.
    fn callers(&mut self, born: u64) -> Vec<Caller>;
    /// The stack that was `born` at that count of instructions has returned past its first frame.
    fn found_caller(&mut self, born: u64);
    /// The `old` frame is ending by a jump, from this site if that is its own. Gives a number for
    /// what the frame that takes its place should remember of it.
    fn tail_callers(&mut self, _old: &Frame, _site: Option<u32>) -> u32 {
        0
    }
    /// The last step fits more than one history, and one was chosen.
    fn guessed(&mut self);
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Stack {
    frames: Vec<Frame>,
    born: u64,
}

/// What a number in a [`Place`] or a [`Frame`] is of.
#[derive(Clone, Copy)]
pub enum Numbered {
    /// A function.
    Function,
    /// A site.
    Site,
}

/// One thread's calls.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CallStack {
    current: Stack,
    /// Each with when it was left, the oldest first.
    parked: VecDeque<(Stack, Moment)>,
    last: Option<Place>,
    /// Something ran untraced since the last block.
    skipped: bool,
    /// The site of the transfer at hand, unless that is a return.
    jumps_from: Option<u32>,
}

impl CallStack {
    /// The frames, outermost first.
    pub fn frames(&self) -> &[Frame] {
        &self.current.frames
    }

    /// How many frames it has, with those of the stacks that were switched away from.
    pub fn size(&self) -> u64 {
        let parked = self.parked.iter().map(|(stack, _)| stack);
        parked.chain([&self.current]).map(|stack| stack.frames.len() as u64).sum()
    }

    /// A copy in another numbering, which forgets tail callers.
    pub fn renumbered(&self, new: &mut dyn FnMut(Numbered, u32) -> u32) -> Self {
        let mut copy = Self { jumps_from: None, ..self.clone() };
        let parked = copy.parked.iter_mut().map(|(stack, _)| stack);
        for frame in parked.chain([&mut copy.current]).flat_map(|stack| &mut stack.frames) {
            (frame.function, frame.tail_callers) = (new(Numbered::Function, frame.function), 0);
            frame.site = frame.site.map(|site| new(Numbered::Site, site));
        }
        if let Some(Place { function, site, .. }) = &mut copy.last {
            (*function, *site) = (new(Numbered::Function, *function), new(Numbered::Site, *site));
        }
        copy
    }

    /// The thread is about to run `place`.
    #[inline]
    pub fn step(&mut self, place: &Place, observer: &mut impl Observer) {
        match self.last.replace(*place) {
            Some(last) if last.runs_on_into(place) => {}
            Some(last) => self.transfer(&last, place, observer),
            None => self.begin(place, observer),
        }
    }

    /// The frames, for one who has followed [`Plain`] transfers without it, as far as the block `last`.
    pub fn skip_to(&mut self, last: &Place) -> &mut Vec<Frame> {
        self.last = Some(*last);
        &mut self.current.frames
    }

    /// Something unknown ran. What was known before is given up, unless it was a brief pause.
    pub fn gap(&mut self, gap: Gap, observer: &mut impl Observer) {
        match &mut self.last {
            Some(last) if gap == Gap::Untraced => (last.exit, self.skipped) = (Exit::Kernel, true),
            _ => self.finish(observer),
        }
    }

    /// The last block was left in this way, whatever its place said.
    pub fn amend(&mut self, exit: Exit) {
        self.last.iter_mut().for_each(|last| last.exit = exit);
    }

    /// Every call has returned. The next block starts afresh.
    pub fn return_all(&mut self, observer: &mut impl Observer) {
        while self.pop(observer).is_some() {}
        self.last = None;
    }

    /// The trace ends, and its open frames with it.
    pub fn finish(&mut self, observer: &mut impl Observer) {
        self.current.frames.drain(..).rev().for_each(|frame| observer.close(&frame, None));
        (self.last, self.skipped) = (None, false);
    }

    #[inline(never)]
    fn transfer(&mut self, last: &Place, place: &Place, observer: &mut impl Observer) {
        let is_thunk = self.top().is_some_and(|top| top.kind == Kind::Thunk);
        self.jumps_from = (last.exit != Exit::Return || is_thunk).then_some(last.site);
        match last.exit {
            Exit::Call if place.position == Position::Inside => {
                self.call(last, place, Kind::Thunk, observer)
            }
            Exit::Call => self.call(last, place, Kind::Call, observer),
            Exit::Return => self.returned(place, observer),
            Exit::Direct => self.jump(place, observer),
            Exit::Computed if last.switches && place.position == Position::Start => {
                self.park(observer);
                self.begin(place, observer);
            }
            Exit::Computed if last.function == place.function => {}
            Exit::Computed => self.computed_jump(place, observer),
            Exit::Kernel => self.left_kernel(last, place, observer),
        }
    }

    fn begin(&mut self, place: &Place, observer: &mut impl Observer) {
        let now = observer.now();
        self.current.born = now.instructions;
        let mut frame = Frame {
            function: 0,
            site: None,
            tail_callers: 0,
            returns_to: 0,
            kind: Kind::Call,
            called: None,
        };
        for caller in observer.callers(now.instructions).into_iter().rev() {
            self.push(Frame { function: caller.function, ..frame }, observer);
            (frame.site, frame.returns_to) = (Some(caller.site), caller.returns_to);
        }
        let called = (place.position == Position::Start).then_some(now);
        self.push(Frame { function: place.function, called, ..frame }, observer);
    }

    fn call(&mut self, from: &Place, place: &Place, kind: Kind, observer: &mut impl Observer) {
        if self.current.frames.len() >= MAX_DEPTH {
            self.finish(observer);
            self.last = Some(*place);
            observer.guessed();
            return self.begin(place, observer);
        }
        let called = (kind != Kind::Thunk).then(|| observer.now());
        self.push(Frame { kind, called, ..Frame::of_call(from, place.function, false) }, observer);
    }

    /// A tail call ends its caller, whose place it takes. So does a jump into another function.
    fn jump(&mut self, place: &Place, observer: &mut impl Observer) {
        if self.top().is_some_and(|top| top.function != place.function)
            && let Some(old) = self.pop(observer)
        {
            let called = (place.position == Position::Start).then(|| observer.now());
            let tail_callers = observer.tail_callers(&old, self.jumps_from);
            self.push(Frame { function: place.function, called, tail_callers, ..old }, observer);
        }
    }

    /// To the inside of another function, it is a `longjmp`, an exception or a switch of stacks.
    fn computed_jump(&mut self, place: &Place, observer: &mut impl Observer) {
        let resolved = place.position != Position::Start
            && (self.resume_at(place, observer)
                || place.position == Position::Inside && self.unwind_to(place, observer));
        if !resolved {
            self.jump(place, observer);
        }
    }

    fn returned(&mut self, place: &Place, observer: &mut impl Observer) {
        let Some(&top) = self.top() else { return self.begin(place, observer) };
        if top.kind == Kind::Handler {
            self.end_handler(place, observer);
        } else if top.returns_to == place.start {
            self.pop(observer);
            // A call that never returns may be the last instruction of its function.
            self.jump(place, observer);
        } else if self.resume_at(place, observer) {
        } else if top.kind == Kind::Diverted {
            self.end_handler(place, observer);
        } else if top.kind == Kind::Thunk {
            self.pop(observer);
            self.computed_jump(place, observer);
        } else if top.returns_to == 0 && place.position != Position::Start {
            self.pop(observer);
            observer.found_caller(self.current.born);
            self.push(
                Frame { function: place.function, called: None, tail_callers: 0, ..top },
                observer,
            );
        } else if place.position != Position::Inside || !self.unwind_to(place, observer) {
            self.park(observer);
            self.begin(place, observer);
        }
    }

    fn end_handler(&mut self, restorer: &Place, observer: &mut impl Observer) {
        if let Some(handler) = self.pop(observer) {
            let (function, kind) = (restorer.function, Kind::Restorer);
            self.push(Frame { function, kind, called: None, ..handler }, observer);
        }
    }

    fn left_kernel(&mut self, last: &Place, place: &Place, observer: &mut impl Observer) {
        let Some(&top) = self.top() else { return self.begin(place, observer) };
        if std::mem::take(&mut self.skipped) {
            if top.function != place.function {
                self.finish(observer);
                self.last = Some(*place);
                self.begin(place, observer);
            }
        } else if place.start == last.end {
            self.jump(place, observer);
        } else if top.kind == Kind::Restorer && !last.is_interrupted {
            observer.resume();
            self.pop(observer);
            if place.start != top.returns_to && place.position == Position::Start {
                // On top of a restorer, a handler would return just where a call would.
                let kind = match self.top() {
                    Some(Frame { kind: Kind::Restorer, .. }) => Kind::Handler,
                    _ => Kind::Diverted,
                };
                let called = Some(observer.now());
                self.push(Frame { function: place.function, kind, called, ..top }, observer);
            } else if self.top().is_some_and(|top| top.function != place.function) {
                self.computed_jump(place, observer);
            }
        } else if place.position == Position::Start
            || top.function != place.function && place.position == Position::Unknown
        {
            observer.resume();
            self.call(last, place, Kind::Handler, observer);
        } else if top.function != place.function {
            self.computed_jump(place, observer);
        }
    }

    /// Ends the call that returns to `place`, on this stack or a parked one, and all above it.
    fn resume_at(&mut self, place: &Place, observer: &mut impl Observer) -> bool {
        let depth_in = |stack: &Stack, most| {
            stack.frames.iter().rev().take(most).position(|frame| frame.returns_to == place.start)
        };
        let mut depth = depth_in(&self.current, SEARCHED);
        if depth.is_none() {
            let matches = self.parked.iter().enumerate();
            let matches: Vec<_> = matches
                .filter_map(|(index, (stack, _))| Some((depth_in(stack, PARKED_SEARCHED)?, index)))
                .collect();
            // Schedulers take turns, so of equals the one that has waited longest is likeliest.
            let Some(&(found, index)) = matches.iter().min() else { return false };
            if matches
                .iter()
                .any(|&(_, other)| !same_calls(&self.parked[other].0, &self.parked[index].0))
            {
                observer.guessed();
            }
            self.switch_to(index, observer);
            depth = Some(found);
        }
        depth.into_iter().flat_map(|depth| 0..=depth).for_each(|_| _ = self.pop(observer));
        self.jump(place, observer);
        true
    }

    /// Ends the calls above the innermost frame of `place`'s function, if it has one.
    fn unwind_to(&mut self, place: &Place, observer: &mut impl Observer) -> bool {
        let mut below = self.current.frames.iter().rev().take(SEARCHED).skip(1);
        let Some(depth) = below.position(|frame| frame.function == place.function) else {
            return false;
        };
        if below.any(|frame| frame.function == place.function) {
            observer.guessed();
        }
        (0..=depth).for_each(|_| _ = self.pop(observer));
        true
    }

    fn park(&mut self, observer: &mut impl Observer) {
        let stack = std::mem::take(&mut self.current);
        stack.frames.iter().rev().for_each(|frame| observer.close(frame, None));
        if stack.frames.len() > 1 {
            if self.parked.len() == MAX_PARKED {
                self.parked.pop_front();
            }
            self.parked.push_back((stack, observer.now()));
        }
    }

    fn switch_to(&mut self, index: usize, observer: &mut impl Observer) {
        let Some((mut stack, left)) = self.parked.remove(index) else { return };
        self.park(observer);
        let away = observer.now().since(left);
        for frame in &mut stack.frames {
            frame.called = frame.called.map(|called| called.after(away));
            observer.open(frame, false);
        }
        self.current = stack;
    }

    fn top(&self) -> Option<&Frame> {
        self.current.frames.last()
    }

    #[inline]
    fn push(&mut self, frame: Frame, observer: &mut impl Observer) {
        observer.open(&frame, frame.called.is_some());
        self.current.frames.push(frame);
    }

    #[inline]
    fn pop(&mut self, observer: &mut impl Observer) -> Option<Frame> {
        let frame = self.current.frames.pop()?;
        let took = frame.called.map(|called| observer.now().since(called));
        observer.close(&frame, took);
        Some(frame)
    }
}

fn same_calls(one: &Stack, other: &Stack) -> bool {
    let addresses =
        |stack: &'_ Stack| stack.frames.iter().map(|frame| frame.returns_to).collect::<Vec<_>>();
    one.frames.len() == other.frames.len() && addresses(one) == addresses(other)
}
