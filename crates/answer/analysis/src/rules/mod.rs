//! The rules that find what stands out in code and waits. Those that rest on one table are beside that.

pub(crate) mod code;
pub(crate) mod system;

use crate::Selection;
use crate::findings::{Finding, MIN_SAMPLES};
use crate::hot_code::Reach;
use crate::mix::Grouping;

/// What stands out in the samples and the waits.
pub fn of_samples(selection: &Selection) -> Vec<Finding> {
    let mut found = Vec::from_iter(system::unsampled_kernel(selection));
    if selection.total.count >= MIN_SAMPLES && selection.measures_time() {
        let (routines, mix) =
            (selection.hot_code(Reach::Hottest), selection.mix(Grouping::Category));
        found.extend(code::slow_instructions(selection, &routines, &mix));
        found.extend(code::scalar_loops(selection, &routines, "time"));
        found.extend(system::kernel(selection));
    }
    [
        crate::locks::findings(selection),
        crate::heap::findings(selection),
        found,
        system::waits(selection),
    ]
    .concat()
}
