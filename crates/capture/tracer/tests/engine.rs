//! The engine as a debugger drives it, on a busy threaded program that takes signals.
#![cfg(target_arch = "x86_64")]
#![allow(clippy::unwrap_used)]

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::{monotonic_ns, wait_readable};
use coreglass_model::event::{Event, Finish};
use coreglass_model::flow::{Flow, Gap};
use coreglass_model::recording::Reader;
use coreglass_pt::{Image, Trace};
use coreglass_recorder::Recording;
use coreglass_recorder::threads::Home;
use coreglass_symbols::elf::Binary;
use coreglass_testkit::Scratch;
use coreglass_tracer::{Engine, Geometry, Halt, HaltCause, Mode, Output, Register};

const RDI: Register = Register(7);
const R8: Register = Register(8);

struct Rig {
    scratch: Scratch,
    service: Child,
    said: BufReader<ChildStdout>,
    recording: Recording,
}

impl Rig {
    fn new() -> Self {
        let scratch = Scratch::default();
        scratch.build("service", &["-no-pie"]);
        let mut service = scratch
            .command("./service")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let said = BufReader::new(service.stdout.take().unwrap());
        let recording = Recording::create(File::create(scratch.path("trace")).unwrap()).unwrap();
        recording.start(monotonic_ns()).unwrap();
        let mut rig = Self { scratch, service, said, recording };
        assert_eq!(rig.line(), "ready\n");
        rig
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.said.read_line(&mut line).unwrap();
        line
    }

    fn attach(&self, mode: Mode) -> Engine {
        let mut engine = Engine::new(
            Home::Process,
            Output::new(self.recording.clone(), None),
            mode,
            Default::default(),
        )
        .unwrap();
        engine.attach(self.service.id()).unwrap();
        engine
    }

    fn address_of(&self, function: &str) -> u64 {
        Binary::open(&self.scratch.path("service")).unwrap().functions_named(function)[0]
    }

    /// Checks that the program is still right, and gives the events of the recording.
    fn finish(mut self) -> Vec<Event> {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.service.id())).unwrap();
        assert!(!maps.contains("memfd"), "{maps}");
        drop(self.service.stdin.take());
        assert_eq!(self.line(), "ok\n");
        self.recording.finish(Finish::default()).unwrap();
        let mut reader = Reader::new(File::open(self.scratch.path("trace")).unwrap()).unwrap();
        std::iter::from_fn(|| reader.next_event().unwrap()).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = self.service.kill();
    }
}

fn drive<T>(engine: &mut Engine, mut until: impl FnMut(&mut Engine) -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        engine.poll();
        if let Some(result) = until(engine) {
            return result;
        }
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
        wait_readable(&Vec::from_iter(engine.ptrace.descriptor()), 50_000).unwrap();
    }
}

fn run_for(engine: &mut Engine, time: Duration) {
    let started = Instant::now();
    drive(engine, |_| (started.elapsed() >= time).then_some(()));
}

/// Other threads that halt meanwhile are sent on.
fn halt_of(engine: &mut Engine, wanted: Option<u32>) -> Halt {
    drive(engine, |engine| {
        let mut halts = engine.take_halts();
        let found = halts
            .iter()
            .position(|halt| wanted.is_none_or(|tid| tid == halt.tid))
            .map(|at| halts.remove(at));
        halts.into_iter().for_each(|halt| engine.resume(halt.tid).unwrap());
        found
    })
}

fn leave(mut engine: Engine) {
    engine.leave();
    drive(&mut engine, |engine| engine.is_idle().then_some(()));
    engine.finish();
}

#[test]
fn a_thousand_cycles_of_attaching_and_detaching_leave_the_program_correct() {
    let rig = Rig::new();
    for cycle in 0..1000 {
        let modes = [Mode::Flow, Mode::Counts, Mode::TimedFlow, Mode::Memory(Geometry::usual())];
        let mut engine = rig.attach(modes[cycle % modes.len()]);
        run_for(&mut engine, Duration::from_micros(cycle as u64 % 50 * 150));
        leave(engine);
    }
    let events = rig.finish();
    assert!(events.iter().all(|event| !matches!(event, Event::Caveat(_))));
    assert!(events.iter().filter(|event| matches!(event, Event::Thread(_))).count() > 1000);
}

#[test]
fn a_thread_halts_at_a_breakpoint_steps_and_has_its_own_registers() {
    let rig = Rig::new();
    let (mut engine, first, mix) =
        (rig.attach(Mode::Flow), rig.service.id(), rig.address_of("mix"));
    run_for(&mut engine, Duration::from_millis(100));
    engine.halt(first).unwrap();
    assert_eq!(halt_of(&mut engine, Some(first)).cause, HaltCause::Asked);
    engine.set_breakpoint(first, mix, true).unwrap();
    let mut stepped = 0;
    for _ in 0..30 {
        let Halt { tid, cause } = halt_of(&mut engine, None);
        let mut registers = engine.registers(tid).unwrap();
        assert_eq!((cause, registers.rip(), registers[RDI]), (HaltCause::Breakpoint, mix, 2000));
        registers[R8] = 1;
        engine.ptrace.set_registers(tid, registers.0);
        engine.step(tid).unwrap();
        assert_eq!(halt_of(&mut engine, Some(tid)).cause, HaltCause::Stepped);
        // The instruction is `mov %rdi, %r8`, but a signal may come first.
        let after = engine.registers(tid).unwrap();
        if after.rip() != rig.address_of("on_signal") {
            assert_eq!((after.rip(), after[R8]), (mix + 3, 2000));
            stepped += 1;
        }
        engine.resume(tid).unwrap();
    }
    assert!(stepped > 0);
    engine.set_breakpoint(first, mix, false).unwrap();
    engine.resume(first).unwrap();
    leave(engine);
    rig.finish();
}

#[test]
fn threads_halt_anywhere_and_one_can_be_traced_alone() {
    let rig = Rig::new();
    let (mut engine, mix) = (rig.attach(Mode::Flow), rig.address_of("mix"));
    run_for(&mut engine, Duration::from_millis(50));
    let lasting = Procfs::default().threads(rig.service.id());
    // They are listed as they started: the first, one that starts others, and two that only compute.
    let (chosen, muted) = (lasting[2], lasting[3]);
    assert!(engine.threads().contains(&muted));
    let switch = |engine: &mut Engine, on| {
        engine.halt(muted).unwrap();
        halt_of(engine, Some(muted));
        engine.set_tracing(muted, on).unwrap();
        engine.resume(muted).unwrap();
    };
    switch(&mut engine, true);
    switch(&mut engine, false);
    let mut places = std::collections::BTreeSet::new();
    for round in 0..400 {
        run_for(&mut engine, Duration::from_micros(300));
        engine.halt(chosen).unwrap();
        halt_of(&mut engine, Some(chosen));
        places.insert(engine.registers(chosen).unwrap().rip());
        if round % 2 == 0 {
            engine.step(chosen).unwrap();
            halt_of(&mut engine, Some(chosen));
        }
        engine.resume(chosen).unwrap();
    }
    assert!(places.range(mix..mix + 200).count() > 5, "{places:x?}");
    let quiet_until_ns = rig.recording.now_ns();
    switch(&mut engine, true);
    run_for(&mut engine, Duration::from_millis(50));
    leave(engine);

    let mut image = Image::default();
    let mut events: Vec<_> =
        rig.finish().into_iter().filter_map(|event| image.take(event)).collect();
    let id = events.iter().find_map(|event| match event {
        Event::Thread(thread) if thread.tid == muted => Some(thread.id),
        _ => None,
    });
    let spans: Vec<_> = events
        .iter()
        .filter_map(|event| match event {
            Event::Packets(stretch) if Some(stretch.thread) == id => {
                Some(stretch.start_ns..stretch.end_ns)
            }
            _ => None,
        })
        .collect();
    assert!(
        spans.iter().all(|span| !span.contains(&quiet_until_ns))
            && spans.iter().any(|span| span.start > quiet_until_ns)
    );
    let tallies = Trace::new(&mut events, &image, false).tally(&|_| true, &|_| 0).unwrap();
    assert_eq!(Vec::from_iter(tallies.gaps), [(Gap::Untraced, 1)]);
}
