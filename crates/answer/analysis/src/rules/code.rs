//! Findings in the instructions themselves.

use coreglass_isa::{Category, Flow};
use coreglass_model::event::Toolchain;
use coreglass_model::units::percent;

use crate::Selection;
use crate::findings::{Finding, NOTABLE, Place, Rule, heaviest};
use crate::hot_code::{Routine, Spot, share_of};
use crate::mix::Mix;

/// A loop is hot from this share.
const HOT_LOOP: f64 = 0.2;
/// With fewer rounds at a time, vectors gain little.
const MIN_ROUNDS: u64 = 8;
const LONGEST_LOOP: usize = 256;
/// The widest first, by the kernel's name for the feature.
const VECTORS: [(&str, &str); 4] =
    [("avx512f", "512-bit"), ("avx2", "256-bit"), ("sve", "scalable"), ("asimd", "128-bit")];

/// The loop that ends at this spot, if it is one block that goes round often enough.
fn loop_ending_at(spots: &[Spot], last: usize) -> Option<&[Spot]> {
    let Flow::Branch(head) = spots[last].instruction.flow else { return None };
    let mut before = (0..last).rev().take(LONGEST_LOOP);
    let first = before.find(|&index| spots[index].instruction.address == head)?;
    let is_straight = spots[first..=last].array_windows().all(|[one, next]| {
        one.instruction.flow == Flow::Next && one.instruction.end() == next.instruction.address
    });
    let exits = spots.get(last + 1).and_then(|after| after.runs);
    let is_short =
        spots[last].runs.zip(exits).is_some_and(|(rounds, exits)| rounds / MIN_ROUNDS < exits);
    (is_straight && !is_short).then(|| &spots[first..=last])
}

fn how_to_vectorise(toolchain: Toolchain) -> &'static str {
    match toolchain {
        Toolchain::Gcc => {
            "Build with -O3 -march=native. If it stays scalar, -fopt-info-vec-missed says why: often pointers that may overlap, or a sum of floats."
        }
        Toolchain::Clang => {
            "Build with -O3 -march=native. If it stays scalar, -Rpass-analysis=loop-vectorize says why: often pointers that may overlap, or a sum of floats."
        }
        Toolchain::Rust => {
            "Build with --release and RUSTFLAGS='-C target-cpu=native'. If it stays scalar, -C debuginfo=1 -C codegen-units=1 -C remark=loop-vectorize may say why: often a bounds check, or a sum of floats."
        }
        Toolchain::Go => {
            "Go's compiler does not vectorise loops, so use a library that has this one in assembly."
        }
        Toolchain::Java => {
            "The JIT vectorises counted loops over arrays with no calls in them, but not sums of floats. Simplify the loop, or use the Vector API."
        }
        Toolchain::Node => {
            "V8 does not vectorise loops, so move this one to WebAssembly with SIMD, or to a native module."
        }
        Toolchain::Unknown | Toolchain::Python => {
            "Have its compiler vectorise it for this CPU. What stops that is often pointers that may overlap, or a sum of floats."
        }
    }
}

/// `whole` is what the shares are of.
pub(crate) fn scalar_loops(
    selection: &Selection,
    routines: &[Routine],
    whole: &str,
) -> Vec<Finding> {
    let features = &selection.profile.session.features;
    let widest =
        VECTORS.iter().find(|(feature, _)| features.iter().any(|present| present == feature));
    let Some((_, width)) = widest.filter(|_| !selection.profile.is_emulated()) else {
        return Vec::new();
    };
    let finding = |routine: &Routine, body: &[Spot]| {
        let share = Some(share_of(body)).filter(|&share| share >= HOT_LOOP)?;
        let code = Vec::from_iter(body.iter().flat_map(|spot| &spot.code).copied());
        coreglass_isa::access::is_sweep(body[0].arch, &code, body[0].instruction.address).then(|| {
            let access = body.iter().find(|spot| spot.instruction.has_memory_operand);
let at = routine.address(access.unwrap_or(&body[0]));
            Finding {
                rule: Rule::ScalarLoop,
                claim: format!(
                    "A scalar loop over arrays holds {} of the {whole}, on a CPU with {width} vectors",
                    percent(share)
                ),
                source: Some(Place::from(&selection.frames.at(at)[0])),
action: how_to_vectorise(selection.catalog.toolchain(at)).into(),
            }
        })
    };
    let ends = routines
        .iter()
        .flat_map(|routine| (0..routine.spots.len()).map(move |last| (routine, last)));
    ends.filter_map(|(routine, last)| finding(routine, loop_ending_at(&routine.spots, last)?))
        .collect()
}

/// `mix` is by category.
pub(crate) fn slow_instructions(
    selection: &Selection,
    routines: &[Routine],
    mix: &Mix,
) -> Vec<Finding> {
    let rules = [
        (
            Category::Divide,
            Rule::Divide,
            "Divides and square roots",
            "Move it out of the loop, multiply by a reciprocal, or make the divisor a constant.",
        ),
        (
            Category::Atomic,
            Rule::Atomic,
            "Atomic operations",
            "Count in each thread and merge later, or take the lock less often. record --memory shows whether threads fight over the line.",
        ),
    ];
    let finding = |(category, rule, what, action): (Category, _, _, &str)| {
        let shares = mix.groups.get(category.name()).filter(|shares| shares.time >= NOTABLE)?;
        let spots = routines
            .iter()
            .flat_map(|routine| routine.spots.iter().map(|spot| (routine.address(spot), spot)));
        let of_category =
            spots.filter(|(_, spot)| spot.instruction.category == category && spot.share > 0.0);
        let hottest = heaviest(of_category.map(|(at, spot)| (at, spot.share)));
        Some(Finding {
            rule,
            claim: format!(
                "{what} are {} of the instructions but hold {} of the time",
                percent(shares.instructions.unwrap_or(0.0)),
                percent(shares.time)
            ),
            source: hottest.map(|at| Place::from(&selection.frames.at(at)[0])),
            action: action.into(),
        })
    };
    rules.into_iter().filter_map(finding).collect()
}
