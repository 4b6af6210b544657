//! Runs the branches of fragments through a thread's predictor.

use coreglass_isa::predictor::Predictor;
use coreglass_model::event::Mispredicted;
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use crate::translate::{Step, StepKind};

/// A conditional branch on a fragment's path.
#[derive(Clone, Copy)]
struct Branch {
    /// The low bits of its address.
    address: u16,
    taken: bool,
    step: u8,
    /// How often the present thread has mispredicted it.
    wrong: u64,
}

/// Those of one fragment.
#[derive(Default)]
pub struct Branches {
    conditional: Box<[Branch]>,
    /// Each step's address in the terms of the recording.
    places: Box<[Frame]>,
    /// The run-time address of a computed jump or call at its end.
    computed: Option<u64>,
}

/// One thread's.
#[derive(Default)]
pub struct Predictions {
    predictor: Predictor,
    /// The computed branch that it has just run, whose target is the start of its next fragment.
    open: Option<(u64, Frame)>,
    /// Most mispredictions are of the same computed branch as the last one at its place here.
    recent: Vec<(Frame, u64)>,
    wrong: HashMap<Frame, u64>,
}

const RECENT: usize = 512;

impl Branches {
    /// With `is_predicted`, the last step is a computed jump or call.
    pub fn new(steps: &[Step], places: Vec<Frame>, is_predicted: bool) -> Self {
        let branch = |(index, step): (u8, &Step)| match step.kind {
            StepKind::Branch { taken } => {
                Some(Branch { address: step.address as u16, taken, step: index, wrong: 0 })
            }
            _ => None,
        };
        let computed = steps.last().filter(|_| is_predicted).map(|last| last.address);
        Self {
            conditional: (0..).zip(steps).filter_map(branch).collect(),
            places: places.into(),
            computed,
        }
    }
}

impl Predictions {
    /// The thread has entered a fragment at `start`, and has passed `count` of its conditional branches, the last
    /// perhaps the other way. With `is_whole` it has run all of the path. Gives how many of those
    /// it has mispredicted, and how many computed ones.
    #[inline(always)]
    pub fn run(
        &mut self,
        branches: &mut Branches,
        start: u64,
        (count, turned): (u8, bool),
        is_whole: bool,
    ) -> [u64; 2] {
        let mut wrong = [0, self.reach(start).into()];
        if let [earlier @ .., last] = &mut branches.conditional[..count.into()] {
            let mut pass = |branch: &mut Branch, turned: bool| {
                let is_wrong = self.predictor.branch(branch.address.into(), branch.taken != turned);
                branch.wrong += u64::from(is_wrong);
                wrong[0] += u64::from(is_wrong);
            };
            earlier.iter_mut().for_each(|branch| pass(branch, false));
            pass(last, turned);
        }
        if let Some(address) = branches.computed.filter(|_| is_whole) {
            self.open = branches.places.last().map(|&place| (address, place));
        }
        wrong
    }

    /// The thread has come to `target`. Gives whether that was by a computed branch which it has mispredicted.
    #[inline(always)]
    pub fn reach(&mut self, target: u64) -> bool {
        let wrong =
            self.open.take().filter(|&(address, _)| self.predictor.computed(address, target));
        wrong.map(|(address, place)| self.note_computed(address, place)).is_some()
    }

    fn note_computed(&mut self, address: u64, place: Frame) {
        self.recent.resize(RECENT, (place, 0));
        let recent = &mut self.recent[address as usize % RECENT];
        if recent.0 != place {
            let (other, times) = std::mem::replace(recent, (place, 0));
            *self.wrong.entry(other).or_default() += times;
        }
        recent.1 += 1;
    }

    /// Takes what a fragment has counted while this thread ran it.
    pub fn settle(&mut self, branches: &mut Branches) {
        for Branch { step, wrong, .. } in
            branches.conditional.iter_mut().filter(|branch| branch.wrong > 0)
        {
            *self.wrong.entry(branches.places[usize::from(*step)]).or_default() +=
                std::mem::take(wrong);
        }
    }

    /// The mispredictions since the last time.
    pub fn take(&mut self) -> Vec<Mispredicted> {
        let all = self.wrong.drain().chain(self.recent.drain(..)).filter(|&(_, times)| times > 0);
        all.map(|(Frame { module, address }, times)| Mispredicted { module, address, times })
            .collect()
    }
}
