//! Decides where in a native stack an interpreter's calls belong, if they belong to it at all.
//!
//! The calls are read after the stack was copied. Each group of them has an anchor, an address in the
//! native frame that runs it, so it goes just outside the frame that holds that address. The thread may
//! have run on between the copy and the reading. If it is then still in the same native calls, down to
//! the innermost return address, the chain that results is one that it really had.

use coreglass_model::event::Cut;

/// A native stack, innermost first.
pub struct Native<'a> {
    /// Where each frame starts, as far as that is known.
    pub stack_pointers: &'a [u64],
    /// How many frames there are.
    pub depth: usize,
    pub cut: Cut,
    /// Whether the frame with this index is the interpreter's.
    pub is_interpreter: &'a dyn Fn(usize) -> bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Places {
    /// For each group, how many native frames come before it.
    pub after: Vec<usize>,
    /// How many native frames to keep. The order of others among the calls is not known.
    pub depth: usize,
    pub cut: Cut,
}

/// `changed` has the addresses of the stack that had changed when the calls were read.
pub fn place(native: &Native, anchors: &[Option<u64>], changed: &[u64]) -> Option<Places> {
    let Native { stack_pointers, depth, cut, is_interpreter } = *native;
    let mut places = Places { after: Vec::new(), depth, cut };
    let located = stack_pointers.len();
    for &anchor in anchors {
        let inner = places.after.last().copied().unwrap_or(0);
        let after = match anchor
            .map(|anchor| stack_pointers.partition_point(|&start| start <= anchor))
        {
            None => {
                let evaluator = (inner..located).find(|&index| is_interpreter(index));
                (places.depth, places.cut) =
                    (evaluator.map_or(located, |index| index + 1), Cut::TooDeep);
                places.depth
            }
            // It is past the frames whose extent is known.
            Some(after) if after == located && (cut != Cut::Whole || located < depth) => {
                places.depth = located;
                places.cut = if cut == Cut::Whole { Cut::CopyTooSmall } else { cut };
                after
            }
            Some(after) if inner < after && after < located && is_interpreter(after - 1) => after,
            Some(_) => return None,
        };
        places.after.push(after);
    }
    // The innermost function's own variables may change, but not its return address.
    let start = stack_pointers.get(1).map_or(0, |caller| caller.saturating_sub(8));
    let end = match *places.after.first()? {
        0 => return None,
        1 if located > 1 => start,
        after => stack_pointers.get(after).copied().unwrap_or(u64::MAX),
    };
    (!changed.iter().any(|address| (start..end).contains(address))).then_some(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A C function, the evaluator, a callback's caller, the evaluator again, and two frames of start-up.
    const STACK_POINTERS: [u64; 6] = [100, 200, 300, 400, 500, 600];

    fn placed(
        located: usize,
        cut: Cut,
        anchors: &[Option<u64>],
        changed: &[u64],
    ) -> Option<Places> {
        let depth = if cut == Cut::Whole { STACK_POINTERS.len() } else { located };
        let is_interpreter = &|index| index == 1 || index == 3;
        place(
            &Native { stack_pointers: &STACK_POINTERS[..located], depth, cut, is_interpreter },
            anchors,
            changed,
        )
    }

    #[test]
    fn calls_go_outside_the_frame_that_holds_their_anchor() {
        let whole = Some(Places { after: vec![2, 4], depth: 6, cut: Cut::Whole });
        assert_eq!(placed(6, Cut::Whole, &[Some(250), Some(450)], &[]), whole);
        assert_eq!(placed(6, Cut::Whole, &[Some(250), Some(450)], &[104, 184, 304]), whole);
    }

    #[test]
    fn calls_of_another_moment_or_another_thread_are_refused() {
        for (anchor, changed) in
            [(50, &[][..]), (150, &[]), (350, &[]), (9000, &[]), (250, &[192]), (250, &[296])]
        {
            assert_eq!(placed(6, Cut::Whole, &[Some(anchor)], changed), None, "{anchor}");
        }
        assert_eq!(placed(6, Cut::Whole, &[Some(450), Some(250)], &[]), None);
    }

    #[test]
    fn calls_past_the_copy_are_kept_and_the_stack_is_cut() {
        let cut = |after: Vec<usize>, depth, cut| Some(Places { after, depth, cut });
        let anchors = [Some(250), Some(450)];
        assert_eq!(
            placed(3, Cut::NoUnwindInfo, &anchors, &[]),
            cut(vec![2, 3], 3, Cut::NoUnwindInfo)
        );
        assert_eq!(placed(3, Cut::Whole, &anchors, &[]), cut(vec![2, 3], 3, Cut::CopyTooSmall));
        assert_eq!(
            placed(6, Cut::Whole, &[Some(250), None], &[]),
            cut(vec![2, 4], 4, Cut::TooDeep)
        );
    }
}
