//! Tells from a thread's records where it goes from one function to another, and what it has done in between.

use coreglass_symbols::stacks::Frame;

use super::inclusive::Transfer;
use super::ports::Ports;
use crate::translate::{Deed, Line, Step, StepKind, Value};

/// What matters to calls in a fragment.
#[derive(Default)]
pub struct Outline {
    /// The stack pointer at its start, if that is a function's.
    begins_function: Option<Value>,
    start: Option<Frame>,
    /// For each step: its place, and the instructions, plain reads, plain writes and branches up to its end.
    steps: Box<[(Frame, [u16; 4])]>,
    is_predicted: bool,
}

impl Outline {
    /// With `is_predicted`, the last step is a computed jump or call.
    pub fn new(steps: &[Step], places: &[Frame], lines: &[Line], is_predicted: bool) -> Self {
        let (mut sums, mut begins_function) = ([0; 4], None);
        let sum = |((step, &place), line): ((&Step, &Frame), &Line)| {
            sums[0] += 1;
            sums[3] += u16::from(matches!(step.kind, StepKind::Branch { .. }));
            for deed in &line.deeds {
                match *deed {
                    Deed::Begin { stack } => begins_function = Some(stack),
                    Deed::Access(operand) if !operand.is_fetch() => {
                        sums[1 + usize::from(operand.writes)] += 1
                    }
                    _ => {}
                }
            }
            (place, sums)
        };
        let steps = steps.iter().zip(places).zip(lines).map(sum).collect();
        Self { begins_function, start: places.first().copied(), steps, is_predicted }
    }
}

/// One thread's.
#[derive(Default)]
pub struct Transfers {
    /// Its last instruction.
    last: Option<Frame>,
    /// Where that has put a return address, if it was a call.
    pub called: Option<u64>,
    /// The stack pointer, if it was a computed jump. The calls that it ends bear its misprediction, so they stay open until that is known.
    pub leapt: Option<u64>,
    /// No open call has its return address below this.
    floor: u64,
}

impl Transfers {
    /// Ends the calls whose return addresses lie below `stack`. Most computed jumps end none, and need no mark.
    #[inline(always)]
    pub fn leave(&mut self, ports: &mut Ports, stack: u64) {
        if stack > self.floor {
            self.floor = stack;
            ports.mark(Transfer::Return { slot: stack - 1 });
        }
    }

    pub fn leave_innermost(&mut self, ports: &mut Ports) {
        self.leave(ports, self.floor.saturating_add(1));
    }

    /// The thread has run so many `steps` of a fragment, whose record has these `word`s. It has mispredicted
    /// so many conditional branches there, and computed ones on its way there.
    #[inline(always)]
    pub fn run(
        &mut self,
        ports: &mut Ports,
        (outline, steps): (&Outline, usize),
        word: impl Fn(u16) -> u64,
        [conditional, computed]: [u64; 2],
    ) {
        ports.done.add_branches([0, 0, computed]);
        if let Some(stack) = self.leapt.take() {
            self.leave(ports, stack);
        }
        let Some(&(last, sums)) = outline.steps.get(steps.wrapping_sub(1)) else { return };
        let edge = self.last.replace(last).zip(outline.start);
        match (edge, self.called.take(), outline.begins_function) {
            (Some(edge), Some(slot), _) => {
                self.floor = slot;
                ports.mark(Transfer::Call { edge, slot })
            }
            (Some(edge), None, Some(stack)) => {
                self.floor = word(stack.word);
                ports.mark(Transfer::Jump { edge, slot: self.floor })
            }
            _ => {}
        }
        ports.done.add_steps(sums.map(u64::from));
        ports.done.add_branches([
            conditional,
            (outline.is_predicted && steps == outline.steps.len()).into(),
            0,
        ]);
    }
}
