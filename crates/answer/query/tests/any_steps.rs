//! A guest that does anything at all, as a damaged recording may claim.
#![allow(clippy::unwrap_used)]

mod support;

use coreglass_model::event::{Arch, Event, Function, Guest, GuestBlock, Module};
use coreglass_model::steps::{Packer, Step, TaskChange};
use coreglass_query::{GuestOptions, Options};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use support::{ask, folded_sum, questions};

const BLOCKS: u32 = 16;
/// `nop`, `jal` to the next function, `j` to it, `jalr`, `jr`, `ret`, `mret`, `ecall`, `wfi`, a load
/// of `sp`, a store through it, and the two that mask and unmask interrupts.
const RISCV: [u32; 13] = [
    0x13,
    0x0100_00ef,
    0x0100_006f,
    0x0005_00e7,
    0x0005_0067,
    0x8067,
    0x3020_0073,
    0x73,
    0x1050_0073,
    0x0005_2103,
    0x0011_2023,
    0x3004_7073,
    0x3004_6073,
];
/// The same in Thumb, and an `it` that makes the next instruction conditional.
const THUMB: [u32; 11] = [
    0xbf00_bf00,
    0xf806_f000,
    0xe006_bf00,
    0x4780_bf00,
    0x4700_bf00,
    0x4770_bf00,
    0xbd00_bf08,
    0xdf00_bf00,
    0xbf30_bf00,
    0x8809_f380,
    0xb662_b672,
];

fn step() -> impl Strategy<Value = Step> {
    let extreme = || select(vec![0, 0x2000, 0x2100, 1 << 40, u64::MAX]);
    prop_oneof![
        60 => (0..BLOCKS).prop_map(Step::Run),
        3 => (0..=BLOCKS, 1..4u32).prop_map(|(block, ran)| Step::Cut(block, ran)),
        3 => (0..3u32).prop_map(Step::Cpu),
        4 => (0..3u32, any::<bool>(), extreme())
            .prop_map(|(instruction, stores, address)| Step::Access { instruction, stores, address }),
        2 => extreme().prop_map(Step::Stack),
        1 => extreme().prop_map(Step::Slept),
        2 => (0..=BLOCKS).prop_map(Step::Task),
        2 => (0..=BLOCKS).prop_map(Step::Interrupt),
        6 => (select(vec![TaskChange::Runs, TaskChange::Ready, TaskChange::Waits, TaskChange::WaitsForMutex(0), TaskChange::WaitsForMutex(1), TaskChange::Priority(i32::MIN), TaskChange::Priority(1)]), 0..3u32)
            .prop_map(|(change, task)| Step::Kernel(change, task)),
        2 => (0..3u32, select(vec![0, 1, 2, u64::MAX])).prop_map(|(object, level)| Step::Level(object, level)),
        2 => select(vec![0, 1, 2, u32::MAX]).prop_map(Step::Ticks),
        3 => select(vec![Step::Gap, Step::End, Step::Resume]),
    ]
}

fn events(guest: Guest, thumb: bool, picks: &[(usize, usize)], steps: &[Step]) -> Vec<Event> {
    let (arch, words) = if thumb { (Arch::Thumb, &THUMB[..]) } else { (Arch::Riscv32, &RISCV[..]) };
    let mut events = vec![guest.into(), Module { id: 1, ..Module::default() }.into()];
    for (id, &(first, last)) in (0..).zip(picks) {
        let start = 0x100 + 8 * u64::from(id);
        let code = [first, last].map(|pick| words[pick % words.len()].to_le_bytes()).concat();
        let (address, arch) = (start, arch.into());
        events.push(GuestBlock { id, start, module: 1, address, arch, code, calls: None }.into());
        if id % 2 == 0 && id > 0 {
            let name = format!("f{id}");
            events
                .push(Function { module: 1, start, size: 16, name, ..Function::default() }.into());
        }
    }
    let mut packer = Packer::new().unwrap();
    steps.iter().for_each(|&step| packer.push(step));
    events.extend(packer.take().unwrap().map(Into::into));
    events
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(600))]

    #[test]
    fn any_steps_give_whole_tables_and_stacks_that_add_up(
        (kind, thumb, marks_cuts, has_accesses) in (0..3, any::<bool>(), any::<bool>(), any::<bool>()),
        kernel in select(vec!["", "any"]),
        has_deadline in prop::bool::weighted(0.3),
        instruction_ps in select(vec![0, 1, 32_000, u64::MAX]),
        max_nesting in prop::option::weighted(0.2, 0..3u32),
        picks in vec((0..143usize, 0..143usize), BLOCKS as usize),
        steps in vec(step(), 0..200),
    ) {
        let guest = Guest { kind, marks_cuts, has_accesses, instruction_ps, max_nesting, kernel: kernel.into(), ..Guest::default() };
        let mut events = events(guest, thumb, &picks, &steps);
        let guest = GuestOptions { deadlines: Vec::from_iter(has_deadline.then(|| ("f2".into(), 50))), ..GuestOptions::default() };
        let (options, mut totals) = (Options { guest, ..Options::default() }, Vec::new());
        for question in questions(&["summary", "tasks", "interrupts", "functions", "calls", "memory"]) {
            let report = match ask(&mut events, &options, question) {
                Ok(report) => report,
                // Steps with gaps cannot show that a deadline was met.
                Err(_) if has_deadline => return Ok(()),
                Err(error) => {
                    prop_assert!(question.view.name == "memory", "{error}");
                    continue;
                }
            };
            totals.extend(report.totals.instructions);
        }
        let folded = folded_sum(&mut events, &options);
        prop_assert!(totals.len() >= 10 && totals.iter().all(|&total| total == folded), "{totals:?}, {folded}");
    }
}
