//! A CPU's own packets: random ones beside libipt, and each erratum and odd packet by hand.
#![allow(clippy::unwrap_used)]

mod cpu;
#[path = "../programs/mod.rs"]
mod programs;

use std::fs;

use coreglass_model::event::{Event, Packets, Processor};
use coreglass_model::flow::{Flow, Gap};
use coreglass_pt::hardware::{Context, Keeper, Setting, follow};
use coreglass_pt::packet::{Address, PSB, Packet};
use coreglass_pt::stretch::Packer;
use coreglass_pt::{Image, Trace};
use coreglass_testkit::flow::Listing;
use coreglass_testkit::{Scratch, checker, need, seeded, stdout_of};
use programs::{BASE, assemble, load, program};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

const MTC_TICKS: u64 = 400;

struct Stretches(Vec<Event>);

impl Keeper for Stretches {
    fn context(&mut self, _: Option<u64>, _: u64) -> Option<Context> {
        Some(Context::default())
    }

    fn time_ns(&self, ticks: u64) -> u64 {
        ticks
    }

    fn filters(&self, _: u32) -> Vec<std::ops::Range<u64>> {
        std::iter::once(BASE..BASE + 16).collect()
    }

    fn keep(&mut self, stretch: Packets, packets: &[u8]) {
        let packed = Packer::new().unwrap().pack(packets).unwrap();
        self.0.push(Packets { sequence: self.0.len() as u64, packed, ..stretch }.into());
    }
}

/// The packets are given in pieces of `step` bytes.
fn decode(code: &[u8], model: u32, packets: &[u8], step: usize) -> Listing {
    let family = if model == 0 { 0 } else { 6 };
    let processor = Processor {
        family,
        model,
        counter_ticks: 100,
        crystal_ticks: 2,
        mtc_period: 3,
        nominal_ratio: 24,
        ..Processor::default()
    };
    let (mut image, mut listing) = (Image::default(), Listing::default());
    load(&mut image, 0, code);
    let setting = Setting { processor, compresses_returns: true, ..Setting::default() };
    let (mut stretches, _) = follow(&image, &setting, Stretches(Vec::new()), |follower| {
        let mut used = 0;
        (0..packets.len())
            .step_by(step)
            .for_each(|end| used += follower.feed(&packets[used..end], false));
        follower.feed(&packets[used..], true);
    });
    Trace::new(&mut stretches.0, &image, false).replay(&|_| true, &mut listing).unwrap();
    listing
}

#[test]
fn random_traces_from_libipts_encoder_decode_as_libipt_decodes_them() {
    let scratch = Scratch::default();
    scratch.build_with(need!(checker("bin/cc-libipt")), "libipt_encoder.c", &[]);
    let cases = (program(), vec(any::<[u64; 3]>(), 0..400), 1..500usize, any::<(u8, u32, u8)>());
    let outcome = TestRunner::new(seeded(300)).run(&cases, |(program, choices, step, damage)| {
        let code = assemble(&program);
        fs::write(scratch.path("code"), &code).unwrap();
        fs::write(scratch.path("listing"), cpu::run(&program, &choices)).unwrap();
        let theirs = stdout_of(
            &mut scratch.shell(&format!("./libipt_encoder packets code {BASE} < listing")),
        );
        let packets = fs::read(scratch.path("packets")).unwrap();
        let (ours, mut ran, mut gaps) = (decode(&code, 0, &packets, step), Vec::new(), Vec::new());
        let mut starts = Vec::new();
        for (kind, number) in theirs.lines().filter_map(|line| line.split_once(' ')) {
            let number = u64::from_str_radix(number, 16).unwrap();
            match kind {
                "ran" => ran.push(number),
                "on" => starts.push((ran.len(), number)),
                _ => gaps.push((ran.len(), Gap::Overflow)),
            }
        }
        let same = ours.addresses(0).iter().zip(&ran).take_while(|(a, b)| a == b).count();
        prop_assert_eq!((same, same, &ours.gaps), (ran.len(), ours.addresses(0).len(), &gaps));
        // After an overflow libipt forgets the core's speed, and so counts no cycles for a while.
        let exact_until = gaps.first().map_or(usize::MAX, |gap| gap.0);
        starts.retain(|&(place, time)| {
            let slack = if place < exact_until { 0 } else { MTC_TICKS };
            !ours.moments.iter().any(|moment| moment.0 == place && moment.1.abs_diff(time) <= slack)
        });
        prop_assert_eq!(starts, []);

        // After any damage, and from the middle of a packet, the next sync point is found.
        let mut damaged = packets[5..].to_vec();
        coreglass_testkit::damage(&mut damaged, damage);
        let after = decode(&code, 0, &[&damaged[..], &[0; 16], &[0xad], &packets].concat(), step);
        prop_assert!(after.addresses(0).ends_with(&ran) && !after.gaps.is_empty());
        Ok(())
    });
    outcome.unwrap();
}

/// Words are packets: bytes in hexadecimal, or a name and an offset in the code.
fn packets(text: &str) -> Vec<u8> {
    let mut out = PSB.to_vec();
    for word in text.split_whitespace() {
        let Some((name, offset)) = word.split_once(':') else {
            out.extend(
                (0..word.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&word[at..at + 2], 16).unwrap()),
            );
            continue;
        };
        let address = offset.parse().map_or(Address::SUPPRESSED, |offset: i64| {
            Address::whole(BASE.wrapping_add_signed(offset))
        });
        let kinds = [
            ("tip", Packet::Tip(address)),
            ("pge", Packet::Enable(address)),
            ("pgd", Packet::Disable(address)),
            ("fup", Packet::Fup(address)),
        ];
        kinds.into_iter().find(|kind| kind.0 == name).unwrap().1.write(&mut out);
    }
    out
}

#[test]
fn errata_and_packets_of_other_features_leave_the_flow_right() {
    // 0: nop; 1: nop; 2: jmp rax; 4: nop; 5: jmp 32; 7: vmresume; 10: inc eax, if 32-bit; 11: nop; 12: nop
    let code = [&b"\x90\x90\xff\xe0\x90\xeb\x19\x0f\x01\xc3\x40\x90\x90"[..], &[0x90; 30]].concat();
    let (on, overflow) = ("9901 fup:0 0223", &[Gap::Overflow][..]);
    let bound =
        "0292aabbccdd fup:0 02e2 fup:1 02138100 fup:1 d98000 fup:1 026380 0411223344 02b3 fup:2";
    let unbound = "02430000000000aa 02c8000000aa00 02c20000000000000000 02220000 02a20000000000 0262 02530000000000000000ff";
    for (what, model, text, ran, gaps) in [
        ("BDM70", 0x3d, "9901 fup:0 0223 pge:4 fup:5 pgd:-", &[4][..], &[][..]),
        ("no BDM70", 0, "9901 fup:0 0223 pge:4 fup:5 pgd:-", &[4], &[Gap::Missing]),
        ("BDM64", 0x3d, &format!("{on} tip:7 9922 fup:1 tip:4 fup:5 pgd:-"), &[0, 1, 2, 4], &[]),
        ("SKD007", 0x4e, &format!("{on} f7 02f3 fup:4 fup:5 pgd:-"), &[4], overflow),
        ("SKD010", 0x4e, &format!("{on} 02f3 06 tip:4 fup:5 pgd:-"), &[4], overflow),
        ("SKD022", 0x4e, "9901 fup:7 0223 fup:7 pgd:-", &[7], &[]),
        ("SKL014", 0x4e, "9901 fup:4 0223 pgd:-", &[4, 5], &[]),
        ("SKZ84", 0x55, &format!("{on} 02730101010100ad fup:1 pgd:-"), &[0], &[]),
        ("APL11", 0x5c, &format!("{on} 02f3 pgd:1 pge:4 fup:5 pgd:-"), &[4], overflow),
        ("APL12", 0x5c, &format!("{on} 02f3 fup:1 pge:4 fup:5 pgd:-"), &[4], overflow),
        ("32-bit code", 0, &format!("{on} 9902 tip:10 fup:12 pgd:-"), &[0, 1, 2, 10, 11], &[]),
        (
            "events with addresses",
            0,
            &format!("{on} {bound} tip:4 fup:5 pgd:-"),
            &[0, 1, 2, 4],
            &[],
        ),
        (
            "events without",
            0,
            &format!("{on} {unbound} tip:4 fup:5 pgd:- 0283"),
            &[0, 1, 2, 4],
            &[],
        ),
        (
            "the kernel",
            0,
            &format!("{on} fup:1 6d00000081ffff 06 6d10000081ffff tip:1 fup:2 pgd:-"),
            &[0, 1],
            &[],
        ),
        (
            "unknown code",
            0,
            &format!("{on} tip:-900 06 tip:-800 06 tip:4 fup:5 pgd:-"),
            &[0, 1, 2, 4],
            &[Gap::NoCode],
        ),
        ("a filter", 0, "9901 fup:4 0223 pgd:32 pge:0 fup:1 pgd:-", &[4, 5, 0], &[Gap::Untraced]),
    ] {
        let listing = decode(&code, model, &packets(text), 1000);
        let offsets = Vec::from_iter(listing.addresses(0).iter().map(|address| address - BASE));
        assert_eq!(
            (&offsets[..], &Vec::from_iter(listing.gaps.iter().map(|gap| gap.1))[..]),
            (ran, gaps),
            "{what}"
        );
    }
}
