//! The call-stack machine on made-up flow, for an architecture that is not x86.
#![allow(clippy::unwrap_used)]

use std::io;

use coreglass_analysis::{
    Clock, Detail, Filter, FunctionKey, Profile, Selection, SliceLimits, Sum, Traced,
};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Arch, Engine, Finish, Function, Module, Packets, Thread, Tracing};
use coreglass_model::flow::{
    Block, Digest, Digesting, Exit, Flow, Gap, Moment, Sequences, Stretch, Tallies, Visitor,
    Wanted, Weigh,
};
use coreglass_model::stacks::Stack;
use coreglass_model::table::Cell;
use coreglass_model::timeline::{TimelineSink, Track};
use proptest::collection::vec;
use proptest::prelude::*;

const NOP: [u8; 4] = [0x1f, 0x20, 0x03, 0xd5];
const SVC: [u8; 4] = 0xd400_0001_u32.to_le_bytes();
const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "gogo"];

/// A block of one instruction, as a function's number and an instruction's in it; or a gap.
type Step = Result<(u64, u64, Exit), Gap>;

/// Each thread's steps, which take 10 ns each, and whether each path is a part of its own. A digest of
/// such a part only lists it, so that the call-stack machine sees every span.
#[derive(Default)]
struct Made {
    stretches: Vec<(u32, Vec<Step>)>,
    lists_all: bool,
    /// Each block counts as so many more instructions, which makes every stretch worth a checkpoint.
    padding: u32,
    narrowed_to: Option<Sequences>,
}

impl Made {
    fn of(stretches: &[(u32, Vec<Step>)]) -> Self {
        Self { stretches: stretches.into(), ..Self::default() }
    }

    /// Each with its steps.
    fn packets(&self) -> Vec<(Packets, &[Step])> {
        let (mut sequences, mut end_ns) = ([0; 3], 0);
        Vec::from_iter(self.stretches.iter().map(|(thread, steps)| {
            let (start_ns, sequence) = (end_ns, sequences[*thread as usize]);
            sequences[*thread as usize] += 1;
            end_ns += 10 * steps.iter().flatten().count() as u64;
            (
                Packets { thread: *thread, sequence, start_ns, end_ns, ..Packets::default() },
                &steps[..],
            )
        }))
    }

    fn play<V: Visitor + ?Sized>(
        &self,
        wanted: Wanted,
        visitor: &mut V,
        mut after_path: impl FnMut(&mut V),
    ) {
        let mut ids = std::collections::HashMap::new();
        for (Packets { thread, sequence, start_ns, end_ns, .. }, steps) in self.packets() {
            let has_it = |all: &Sequences| {
                all.get(&thread).into_iter().flatten().any(|range| range.contains(&sequence))
            };
            if !wanted(thread) || !self.narrowed_to.as_ref().is_none_or(has_it) {
                continue;
            }
            let instructions = (end_ns - start_ns) / 10 * u64::from(1 + self.padding);
            let moments = [
                Moment { instructions: 0, time_ns: start_ns },
                Moment { instructions, time_ns: end_ns },
            ];
            let time_ns = moments.map(|moment| moment.time_ns);
            let moments = if visitor.wants_time(time_ns) { &moments[..] } else { &[] };
            let stretch = Stretch { thread, sequence, time_ns, moments, rounds: &[] };
            visitor.stretch(stretch);
            // Paths of a few blocks, cut by their content so that they repeat.
            for part in steps
                .chunk_by(|one, next| one.is_ok() && next.is_ok_and(|(_, index, _)| index != 1))
            {
                if let [Err(gap)] = part {
                    visitor.gap(*gap);
                    continue;
                }
                let mut id = |&step @ (function, index, exit): &(u64, u64, Exit)| {
                    let (address, next) = (0x100 * function + 4 * index, ids.len() as u32);
                    *ids.entry(step).or_insert_with(|| {
                        visitor.define(&Block {
                            module: 1,
                            address,
                            arch: Arch::Aarch64,
                            code: if (index, exit) == (5, Exit::Kernel) { SVC } else { NOP }.into(),
                            instructions: 1 + self.padding,
                            exit,
                        });
                        next
                    })
                };
                let blocks = Vec::from_iter(part.iter().flatten().map(&mut id));
                let path = visitor.define_path(&blocks);
                visitor.run_path(path);
                after_path(visitor);
            }
        }
    }
}

impl Flow for Made {
    fn tally(&mut self, _: Wanted, _: Weigh) -> io::Result<Tallies> {
        Err(io::Error::other("these tests ask only what needs a replay"))
    }

    fn narrow(&mut self, stretches: Option<Sequences>) {
        self.narrowed_to = stretches;
    }

    fn replay(&mut self, wanted: Wanted, visitor: &mut dyn Visitor) -> io::Result<()> {
        self.play(wanted, visitor, |_| {});
        Ok(())
    }

    fn replay_in_parts(
        &mut self,
        wanted: Wanted,
        work: Digesting,
        join: &mut dyn FnMut(usize, Digest),
    ) -> io::Result<()> {
        work(&mut |digester| {
            self.play(wanted, digester, |digester| {
                if self.lists_all {
                    join(0, digester.digest());
                }
            });
            join(0, digester.digest());
        });
        Ok(())
    }
}

/// The slices of a timeline, and its caveats.
fn slices_of(traced: Traced, limits: SliceLimits) -> (Nesting, Vec<Caveat>) {
    let mut nesting = Nesting::default();
    let caveats = traced.timeline(limits, &mut nesting).unwrap();
    (nesting, caveats)
}

fn profile(filter: Filter) -> Profile {
    let mut profile = Profile::new(filter, Detail::default());
    profile.add(Tracing::default().into());
    profile.add(Module { id: 1, ..Module::default() }.into());
    (1..=2).for_each(|id| profile.add(Thread { id, pid: 1, tid: id, name: "t".into() }.into()));
    for (index, name) in (0..).zip(NAMES) {
        profile.add(
            Function {
                module: 1,
                start: 0x100 * index,
                size: 0x100,
                name: name.into(),
                ..Function::default()
            }
            .into(),
        );
    }
    profile
}

/// Writes slices as `name(inner ...)`, and checks that time never goes back on a track.
#[derive(Default)]
struct Nesting {
    text: String,
    tracks: std::collections::HashMap<u32, (u64, usize)>,
    slices: u64,
    /// Each beginning and end, with its track and time.
    ends: Vec<(u32, u64, String)>,
}

impl Nesting {
    fn step(&mut self, track: u32, time_ns: u64, change: isize, text: &str) -> io::Result<()> {
        let (latest_ns, depth) = self.tracks.get_mut(&track).unwrap();
        assert!(time_ns >= *latest_ns);
        (*latest_ns, *depth) = (time_ns, depth.checked_add_signed(change).unwrap());
        self.text += text;
        self.ends.push((track, time_ns, text.into()));
        Ok(())
    }
}

impl TimelineSink for Nesting {
    fn track(&mut self, track: Track) -> io::Result<()> {
        assert!(self.tracks.insert(track.id, (0, 0)).is_none());
        Ok(())
    }

    fn begin(&mut self, track: u32, time_ns: u64, name: &str) -> io::Result<()> {
        self.slices += 1;
        self.step(track, time_ns, 1, &format!("{name}("))
    }

    fn end(&mut self, track: u32, time_ns: u64) -> io::Result<()> {
        self.step(track, time_ns, -1, ")")
    }
}

/// Each word is a function, an instruction in it, and how that is left: `>` by a call, `<` by a
/// return, `*` by a computed jump, `!` into the kernel, or else directly. `?` is a gap.
/// `5!` is a system call, and any other `!` an interrupt.
fn calls(words: &str) -> String {
    let step = |word: &str| {
        let [function, index, exit @ ..] = word.as_bytes() else { return Err(Gap::Damaged) };
        let exits = [
            (b">", Exit::Call),
            (b"<", Exit::Return),
            (b"*", Exit::Computed),
            (b"!", Exit::Kernel),
        ];
        let exit = exits
            .into_iter()
            .find(|(sign, _)| exit == *sign)
            .map_or(Exit::Direct, |(_, exit)| exit);
        Ok((u64::from(function - b'a'), u64::from(index - b'0'), exit))
    };
    let profile = profile(Filter::default());
    let selection = Selection::new(&profile, &[]).unwrap();
    let traced = Traced::new(
        &selection,
        Tracing::default(),
        Box::new(Made::of(&[(1, words.split(' ').map(step).collect())])),
    );
    let limits = SliceLimits { clock: Clock::Instructions, floor: Moment::default(), most: 1000 };
    slices_of(traced, limits).0.text.replace("()", "")
}

#[test]
fn each_kind_of_transfer_gives_its_calls() {
    for (what, words, expected) in [
        ("calls", "a0> b0> b0< b1< a1> c0< a2", "a(b(b)c)"),
        ("a tail call", "a0> b0 c0* d0< a1", "a(bcd)"),
        ("a loop to the first instruction", "a0> b0 b0 b0< a1", "a(b)"),
        ("a start in the middle", "c5< b3> d0< b4< a7", "a(b(cd))"),
        ("longjmp", "a0> b0> c0> d0* a5> e0< a6", "a(b(c(d))e)"),
        ("an unwinder that returns", "a0> b0> c0< a5> e0< a6", "a(b(c)e)"),
        ("a handler", "a0> b0! c0> d0< c1< e5! b1< a1", "a(b(c(d)e))"),
        ("nested handlers", "a0! b0! c0< e5! b1< e5! a1", "a(b(ce)e)"),
        ("a call that a handler makes up", "a0! b0< e5! c0< a1", "a(bec)"),
        ("a handler straight after another", "a0! b0< e5! c0< e5! a1", "a(bece)"),
        ("a handler on top of a restorer", "a0! b0< e3! c0< e5! e4 e5! a1", "a(be(ce))"),
        ("a repeated system call", "a0 a1! a1! a2", "a"),
        ("a retpoline", "a0> b0> b4< c0< a1", "a(b(b)c)"),
        ("two stacks", "a0> b0< c0> d0< a1> e0< c1", "a(b)c(d)a(be)c(d)"),
        ("a stack that a jump starts", "a0> f0* c0> f0* a1", "a(gogo)c(gogo)a(gogo)"),
        ("a gap", "a0> b0 ? c3< a1", "a(b)[gap: the trace is damaged]a(c)"),
    ] {
        assert_eq!(calls(words), expected, "{what}");
    }
}

fn steps() -> impl Strategy<Value = Vec<(u32, Vec<Step>)>> {
    let exit = prop::sample::select(vec![
        Exit::Direct,
        Exit::Computed,
        Exit::Call,
        Exit::Call,
        Exit::Return,
        Exit::Return,
        Exit::Kernel,
    ]);
    let gap = prop::sample::select(vec![Gap::Untraced, Gap::Damaged]);
    let step = prop_oneof![20 => (0..7u64, 0..3u64, exit).prop_map(Ok), 1 => gap.prop_map(Err)];
    vec((1..3u32, vec(step, 0..40)), 0..5)
}

/// Mostly what a real program does, over and over: calls that return to where they were made.
fn orderly_steps() -> impl Strategy<Value = Vec<(u32, Vec<Step>)>> {
    let walk = |(choices, rounds): (Vec<(u8, u64)>, usize)| {
        let (mut steps, mut callers, mut at) = (Vec::new(), Vec::new(), (0, 0));
        for &(choice, other) in choices.iter().cycle().take(choices.len() * rounds) {
            let (here, on) = (at, (at.0, at.1 + 1));
            let exit;
            (exit, at) = match choice {
                0..8 => (Exit::Call, (other, u64::from(choice == 0))),
                8..17 => (Exit::Return, callers.pop().unwrap_or((other, 2))),
                17..19 => (Exit::Direct, (other, u64::from(choice % 2))),
                19 => (Exit::Computed, (other, 0)),
                20 => (Exit::Computed, (other, 2)),
                21 => (Exit::Kernel, (other, 0)),
                22 => (Exit::Kernel, on),
                _ => (Exit::Direct, (at.0, other % 3)),
            };
            callers.extend((exit == Exit::Call).then_some(on));
            steps.push(Ok((here.0, here.1, exit)));
            at.1 %= 60;
        }
        steps
    };
    vec((1..3u32, (vec((0..28u8, 0..7u64), 1..30), 1..8usize).prop_map(walk)), 1..4)
}

/// Each with its instructions and its calls.
fn stacks_of(traced: &mut Traced) -> Vec<(Vec<String>, u64, u64)> {
    let mut stacks = Vec::new();
    let mut add = |stack: Stack, calls| {
        stacks.push((stack.names().skip(1).map(String::from).collect(), stack.weight, calls));
        Ok(())
    };
    traced.stacks("a test", &mut |stack, calls| add(stack, calls)).unwrap();
    stacks
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(3000))]

    #[test]
    fn digests_give_what_a_plain_replay_gives(steps in prop_oneof![1 => steps(), 3 => orderly_steps()], filtered: bool, tail_calls: bool, timed: bool, window in prop::option::weighted(0.3, (0..2000u64, 1..3000u64))) {
        let window_ns = window.map_or(0..u64::MAX, |(start, length)| start..start + length);
        let profile = profile(Filter { functions: filtered.then(|| "b".into()).into_iter().collect(), window_ns, tail_calls, ..Filter::default() });
        let selection = Selection::new(&profile, &[]).unwrap();
        let [digested, plain] = [false, true].map(|lists_all| {
            let mut traced = Traced::new(&selection, Tracing { engine: Engine::Emulator.into(), timed, ..Tracing::default() }, Box::new(Made { lists_all, ..Made::of(&steps) }));
            traced.foresee(&[Sum::Totals(FunctionKey::Function), Sum::Stacks, Sum::Calls]).unwrap();
            let rows = [FunctionKey::Function, FunctionKey::Thread].map(|key| traced.functions(key).unwrap().rows);
            (rows, stacks_of(&mut traced), traced.calls().unwrap().rows, traced.heading(true).totals, Vec::from_iter(traced.caveats().iter().map(|caveat| caveat.kind())))
        });
        prop_assert_eq!(digested, plain);
    }

    #[test]
    fn leaps_give_what_a_whole_replay_gives(steps in prop_oneof![1 => steps(), 3 => orderly_steps()], size in 2..12usize, filtered: bool, (start, length) in (0..2000u64, 1..300u64), wall: bool) {
        let pieces = steps.iter().flat_map(|(thread, steps)| steps.chunks(size).map(|piece| (*thread, piece.to_vec())));
        let pieces = Vec::from_iter(pieces);
        let made = || Made { lists_all: true, padding: (1 << 20) - 1, ..Made::of(&pieces) };
        let filter = Filter { functions: filtered.then(|| "b".into()).into_iter().collect(), window_ns: start..start + length, ..Filter::default() };
        // Only flow that is stored as packets gets checkpoints.
        let [whole, mut leaping] = [filter.clone(), filter].map(profile);
        made().packets().into_iter().for_each(|(packets, _)| leaping.add(packets.into()));
        let [whole, leaping] = [whole, leaping].map(|mut profile| {
            profile.add(Finish { time_ns: 10_000, ..Finish::default() }.into());
            let selection = Selection::new(&profile, &[]).unwrap();
            let traced = || Traced::new(&selection, Tracing::default(), Box::new(made()));
            let limits = SliceLimits { clock: if wall { Clock::Wall } else { Clock::Instructions }, floor: Moment::default(), most: 10_000 };
            let (Nesting { mut ends, .. }, caveats) = slices_of(traced(), limits);
            ends.sort_by_key(|&(track, ..)| track);
            let mut traced = traced();
            let rows = [traced.functions(FunctionKey::Function).unwrap().rows, traced.calls().unwrap().rows];
            (ends, caveats, rows, stacks_of(&mut traced), traced.heading(true).totals, Vec::from_iter(traced.caveats().iter().map(|caveat| caveat.kind())))
        });
        prop_assert_eq!(leaping, whole);
    }

    #[test]
    fn any_flow_adds_up_and_nests(steps in steps(), filtered: bool, window in prop::option::of((0..500u64, 1..500u64)), most in 10..60u64, wall: bool) {
        let window_ns = window.map_or(0..u64::MAX, |(start, length)| start..start + length);
        let profile = profile(Filter { functions: filtered.then(|| "b".into()).into_iter().collect(), window_ns, ..Filter::default() });
        let selection = Selection::new(&profile, &[]).unwrap();
        let traced = || Traced::new(&selection, Tracing::default(), Box::new(Made::of(&steps)));
        let stacks = stacks_of(&mut traced());
        let mut counted = traced();
        let table = counted.functions(FunctionKey::Function).unwrap();
        let column = |key| table.columns.iter().position(|column| column.key == key).unwrap();
        for row in &table.rows {
            let Cell::Text(name) = &row[0] else { unreachable!() };
            let sum = |wanted: &dyn Fn(&[String]) -> bool| Cell::Count(stacks.iter().filter(|(stack, ..)| wanted(stack)).map(|(_, count, _)| count).sum());
            prop_assert_eq!(&row[column("instructions")], &sum(&|stack| stack.last() == Some(name)));
            prop_assert_eq!(&row[column("total_instructions")], &sum(&|stack| stack.contains(name)));
        }
        for table in [traced().calls().unwrap(), traced().callers().unwrap()].into_iter().chain(counted.last_calls().unwrap()) {
            prop_assert!(table.rows.iter().all(|row| row.len() == table.columns.len()));
        }
        let limits = SliceLimits { clock: if wall { Clock::Wall } else { Clock::Instructions }, floor: Moment::default(), most };
        let (nesting, _) = slices_of(traced(), limits);
        prop_assert!(nesting.tracks.values().all(|&(_, depth)| depth == 0));
        prop_assert!(nesting.slices <= most, "{} slices: {}", nesting.slices, nesting.text);
    }
}
