//! Random programs are run by a model of the hardware, which writes packets as a CPU may.
#![allow(clippy::unwrap_used)]

mod programs;

use std::collections::BTreeMap;

use coreglass_model::event::{Event, Packets, TokenTable};
use coreglass_model::flow::{Block, Flow, Gap, Moment, Stretch, Visitor};
use coreglass_pt::packet::{Address, Outcomes, Packet};
use coreglass_pt::stretch::{Packer, begin};
use coreglass_pt::tokens::{token, write_plain};
use coreglass_pt::{Image, Trace};
use programs::{BASE, Branch, SIZE, assemble, load, program};
use proptest::collection::vec;
use proptest::prelude::*;

struct Cpu {
    packets: Vec<u8>,
    outcomes: Vec<bool>,
    /// It shortens addresses and compresses returns. The translator does neither.
    compresses: bool,
    last_address: u64,
}

impl Cpu {
    fn flush(&mut self) {
        for outcomes in std::mem::take(&mut self.outcomes).chunks(47) {
            Packet::Tnt(outcomes.iter().fold(Outcomes::NONE, |all, &taken| all.then(taken)))
                .write(&mut self.packets);
        }
    }

    fn write(&mut self, packet: fn(Address) -> Packet, to: u64) {
        self.flush();
        let last = std::mem::replace(&mut self.last_address, to);
        packet(if self.compresses { Address::after(last, to) } else { Address::whole(to) })
            .write(&mut self.packets);
    }
}

/// Gives the packets, the address of each block that ran, and where it stopped.
fn run(program: &[Branch], choices: &[u64], compresses: bool) -> (Vec<u8>, Vec<u64>, u64) {
    let address = |index: u64| BASE + index * SIZE;
    let mut cpu = Cpu { packets: Vec::new(), outcomes: Vec::new(), compresses, last_address: BASE };
    begin(0, BASE, &mut cpu.packets);
    let (mut at, mut calls, mut ran) = (0, Vec::new(), Vec::new());
    for &choice in choices {
        ran.push(address(at));
        let anywhere = choice / 4 % program.len() as u64;
        at = match program[at as usize] {
            Branch::Conditional(target) => {
                cpu.outcomes.push(choice % 2 == 1);
                if choice % 2 == 1 { target } else { at + 1 }
            }
            Branch::Jump(target) => target,
            Branch::Call(target) => {
                calls.push(at + 1);
                target
            }
            Branch::Return if compresses && choice % 4 > 0 && !calls.is_empty() => {
                cpu.outcomes.push(true);
                calls.pop().unwrap()
            }
            Branch::Return | Branch::Computed => {
                calls.pop_if(|_| matches!(program[at as usize], Branch::Return));
                cpu.write(Packet::Tip, address(anywhere));
                anywhere
            }
            Branch::SystemCall => {
                cpu.flush();
                [Packet::Disable(Address::SUPPRESSED), Packet::Other]
                    .iter()
                    .for_each(|packet| packet.write(&mut cpu.packets));
                cpu.write(Packet::Enable, address(at + 1));
                at + 1
            }
        };
    }
    cpu.flush();
    (cpu.packets, ran, address(at))
}

#[derive(Default)]
struct Seen {
    addresses: Vec<u64>,
    ran: Vec<u64>,
    paths: Vec<Vec<u32>>,
    gaps: Vec<Gap>,
    moments: Vec<Moment>,
}

impl Visitor for Seen {
    fn wants_time(&self, _: [u64; 2]) -> bool {
        true
    }

    fn define(&mut self, block: &Block) {
        self.addresses.push(block.address);
    }

    fn stretch(&mut self, stretch: Stretch) {
        self.moments.extend(stretch.moments);
    }

    fn run(&mut self, block: u32) {
        self.ran.push(self.addresses[block as usize]);
    }

    fn define_path(&mut self, blocks: &[u32]) -> u32 {
        self.paths.push(blocks.to_vec());
        self.paths.len() as u32 - 1
    }

    fn run_path(&mut self, path: u32) {
        self.paths[path as usize].clone().into_iter().for_each(|block| self.run(block));
    }

    fn gap(&mut self, gap: Gap) {
        self.gaps.push(gap);
    }
}

fn stretch(packets: &[u8], end: u64) -> Packets {
    Packets {
        packed: Packer::new().unwrap().pack(packets).unwrap(),
        end_address: Some(end),
        ..Packets::default()
    }
}

/// The stored form of `packets`. Each TNT becomes a token, and each TIP a token that ends in a computed branch
/// and one that starts at its target.
fn with_tokens(image: &mut Image, id: u32, mut packets: &[u8]) -> Vec<u8> {
    let (mut stored, mut paths) = (Vec::new(), Vec::new());
    while let Some((packet, length)) = Packet::read(packets) {
        let bytes = packets.split_off(..length).unwrap();
        let own = match packet {
            Packet::Tnt(_) => vec![(0, false, bytes)],
            Packet::Tip(address) => {
                vec![(0, true, &[][..]), (address.expand(&mut 0).unwrap(), false, &[])]
            }
            _ => Vec::new(),
        };
        write_plain(if own.is_empty() { bytes } else { &[] }, &mut stored);
        for path @ (start, ends_computed, packets) in own {
            let index = paths.iter().position(|known| *known == path).unwrap_or(paths.len());
            paths.extend((index == paths.len()).then_some(path));
            let number = (index + id as usize) + index % 2 * 0x10000;
            let (starts, ends_computed, packets) =
                (vec![start], vec![ends_computed], vec![packets.to_vec()]);
            image.take(
                TokenTable { id, first: number as u32, starts, ends_computed, packets }.into(),
            );
            let (words, size) = token(number);
            stored.extend(&words.to_le_bytes()[..size]);
        }
    }
    stored
}

/// Replays the stretches, and checks that counting them comes to the same.
fn decode(image: &Image, stretches: impl IntoIterator<Item = Packets>) -> Seen {
    let mut events: Vec<Event> = (0..)
        .zip(stretches)
        .map(|(sequence, stretch)| Packets { sequence, ..stretch }.into())
        .collect();
    let (mut trace, mut seen) = (Trace::new(&mut events, image, false), Seen::default());
    trace.replay(&|_| true, &mut seen).unwrap();
    let tallies = trace.tally(&|_| true, &|_| 1).unwrap();
    assert_eq!(tallies.threads.values().sum::<u64>(), seen.ran.len() as u64);
    let (mut counted, mut visited) = (BTreeMap::new(), BTreeMap::new());
    for (block, runs) in &tallies.runs {
        *counted.entry(block.address).or_insert(0) += runs.times;
    }
    seen.ran.iter().for_each(|&address| *visited.entry(address).or_insert(0) += 1);
    assert_eq!((counted, tallies.gaps.values().sum::<u64>()), (visited, seen.gaps.len() as u64));
    seen
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(300))]

    /// Each epoch has another program at the same addresses.
    #[test]
    fn what_ran_is_what_is_decoded(programs in vec(program(), 1..4), choices in vec(any::<u64>(), 0..60), compresses: bool) {
        let (mut image, mut stretches, mut expected) = (Image::default(), Vec::new(), Vec::new());
        (0..).zip(&programs).for_each(|(epoch, program)| load(&mut image, epoch, &assemble(program)));
        for (epoch, program) in (0..).zip(&programs).cycle().take(3 * programs.len()) {
            let (packets, ran, end) = run(program, &choices, compresses);
            stretches.push(Packets { epoch, compresses_returns: compresses, ..stretch(&packets, end) });
            expected.extend(ran);
        }
        let seen = decode(&image, stretches);
        prop_assert_eq!((seen.ran, seen.gaps), (expected, vec![]));
    }

    /// Each run comes often enough to be followed as phrases, and those must not outlive their epoch.
    #[test]
    fn what_repeats_is_decoded_as_it_was_the_first_time(programs in vec(program(), 1..3), choices in vec(any::<u64>(), 1..8), rounds in 5..40usize) {
        let (mut image, mut stretches, mut expected) = (Image::default(), Vec::new(), Vec::new());
        (0..).zip(&programs).for_each(|(epoch, program)| load(&mut image, epoch, &assemble(program)));
        for (epoch, program) in (0..).zip(&programs).cycle().take(2 * programs.len()) {
            let (packets, ran, end) = run(program, &choices.repeat(rounds), false);
            stretches.extend(std::iter::repeat_n(Packets { epoch, ..stretch(&packets, end) }, 30));
            expected.extend(ran.repeat(30));
        }
        let seen = decode(&image, stretches);
        prop_assert_eq!((seen.ran, seen.gaps), (expected, vec![]));
    }

    /// Tokens of both sizes stand for the short TNTs, and mean other ones in each of two tables.
    #[test]
    fn tokens_are_decoded_as_their_packets_are(program in program(), choices in vec(any::<u64>(), 1..8), rounds in 1..40usize) {
        let (mut image, (packets, ran, end)) = (Image::default(), run(&program, &choices.repeat(rounds), false));
        load(&mut image, 0, &assemble(&program));
        let stretches = [1, 2].map(|table| Packets { token_table: table, ..stretch(&with_tokens(&mut image, table, &packets), end) });
        let seen = decode(&image, stretches.into_iter().cycle().take(60));
        prop_assert_eq!((seen.ran, seen.gaps), (ran.repeat(60), vec![]));
    }

    #[test]
    fn decoding_resumes_at_the_sync_point_after_any_damage(
        program in program(), choices in vec(any::<u64>(), 1..200), damage in any::<(u8, u32, u8)>(), noise in vec(any::<u8>(), 0..64),
    ) {
        let (mut image, (whole, ran, end)) = (Image::default(), run(&program, &choices, false));
        load(&mut image, 0, &[assemble(&program), noise].concat());
        let mut packets = whole.clone();
        coreglass_testkit::damage(&mut packets, damage);
        // The padding ends whatever packet was cut short, and the next byte starts none.
        let seen = decode(&image, [stretch(&[&packets[..], &[0; 9], &[0xad], &whole].concat(), end)]);
        prop_assert!(seen.ran.ends_with(&ran) && !seen.gaps.is_empty());
    }
}

#[test]
fn a_system_call_lies_between_its_two_time_stamps() {
    let mut image = Image::default();
    load(&mut image, 0, &assemble(&[Branch::Jump(1), Branch::SystemCall, Branch::Return]));
    let mut packets = Vec::new();
    begin(1000, BASE, &mut packets);
    let back = Packet::Enable(Address::whole(BASE + 2 * SIZE));
    [Packet::Tsc(1100), Packet::Disable(Address::SUPPRESSED), Packet::Tsc(1900), back]
        .iter()
        .for_each(|packet| packet.write(&mut packets));
    let times = Packets {
        start_ns: 50,
        end_ns: 550,
        start_ticks: 1000,
        end_ticks: 2000,
        ..stretch(&packets, BASE + 2 * SIZE + 3)
    };
    let mut moments: Vec<_> = decode(&image, [times])
        .moments
        .iter()
        .map(|moment| (moment.instructions, moment.time_ns))
        .collect();
    moments.dedup();
    assert_eq!(moments, [(0, 50), (11, 100), (11, 500), (14, 550)]);
}
