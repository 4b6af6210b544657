//! The gate, where a translated thread asks for our help and waits for it.
//!
//! It talks through shared words and futexes, not through traps. The kernel answers a trap whose
//! signal is blocked by resetting that signal's handler, and a ptrace stop is ten times slower. If
//! nobody is left to answer, a thread in the gate goes on in the original code.
//!
//! The thread tells the server which CPU it is on. If the server has another CPU to itself, both spin.
//! Otherwise the thread yields its own rather than sleeping at once, as handing one CPU back and forth
//! is several times quicker than waking an idle one.

use coreglass_linux::shared::OWNER_DIED;

use super::assembler::Assembler;
use super::point::Held;
use super::{Emitted, Point, landing};
use crate::arena::{Arena, BELL, CODE, JumpTable, OWNER, PATIENCE, SPINS, bell, slot};
use crate::registers::SYSCALL;
use crate::registers::{R8, R10, R11, R14, RAX, RCX, RDI, RDX, RSI, RSP, Register};

const RDTSC: [u8; 2] = [0x0f, 0x31];
const SCHED_YIELD: u64 = 24;
const YIELDS: u64 = 2;
const FUTEX: u64 = 202;
const FUTEX_WAIT: u64 = 0;
const FUTEX_WAKE: u64 = 1;
/// Those that the gate uses, and those that the server reads.
pub const KEPT: [Register; 10] = [RAX, RCX, RDX, RSI, RDI, R8, R10, R11, R14, RSP];

/// Why a thread came to the gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Its next fragment is missing or out of date, or its log is full.
    Enter = 1,
    /// The same, after a computed branch.
    Land = 2,
    /// It is about to make a system call that is watched.
    SystemCall = 3,
}

/// The arena's offsets of the ways in.
#[derive(Clone, Copy, Debug)]
pub struct Gate {
    /// R11 is saved, and holds the original address.
    pub enter: usize,
    /// Likewise, and RCX is saved too.
    pub enter_without_rcx: usize,
    /// Like the one before.
    pub system_call: usize,
    /// R11, RCX and RAX are saved, and RAX holds the original address.
    pub miss: usize,
    /// Likewise. It goes through the large jump table, and is where the small one leads once that is in use.
    pub large_table: usize,
    /// Likewise. It goes through the small table, and so finds any landing.
    pub small_table: usize,
    /// Its last part, which takes the time and leaves. Those that are [`KEPT`] are saved.
    pub leave: usize,
}

/// The gate's code, for the start of the cache.
pub fn build(arena: &Arena, has_rdtscp: bool) -> (Gate, Emitted) {
    let mut code =
        Assembler::new(CODE, Point { held: Held::InR11, ..Point::at(0) }, &mut Emitted::default());
    let mut to_common = Vec::new();
    let mut entry = |code: &mut Assembler, request: Request| {
        let start = code.here();
        code.store_constant(slot::REQUEST, request as u32);
        to_common.push(code.forward(&[0xe9], 4));
        start
    };
    let enter = code.here();
    code.save(RCX);
    let enter_without_rcx = entry(&mut code, Request::Enter);
    let system_call = entry(&mut code, Request::SystemCall);
    let small_table = code.here();
    code.state = Point::landing();
    code.put(&[&landing::dispatch(JumpTable::Small, arena.address(0))]);
    let large_table = code.here();
    code.put(&[&landing::dispatch(JumpTable::Large, arena.address(0))]);
    let miss = code.here();
    code.put(&[&[0x49, 0x89, 0xc3]]); // mov r11, rax
    code.state.held = Held::InR11;
    code.restore(RAX);
    entry(&mut code, Request::Land);

    to_common.into_iter().for_each(|hole| code.land(hole));
    code.store(slot::ADDRESS, R11);
    code.state.held = Held::InGate;
    KEPT.into_iter().for_each(|register| code.save(register));
    // `rdtscp` gives the CPU's number too.
    code.set(RCX, u32::MAX.into());
    take_time(&mut code, if has_rdtscp { &[0x0f, 0x01, 0xf9] } else { &RDTSC }, slot::ENTERED);
    code.store(slot::CPU, RCX);
    ring(&mut code, arena);
    wait(&mut code, arena);
    let leave = code.here();
    take_time(&mut code, &RDTSC, slot::LEFT);
    KEPT.into_iter().filter(|&kept| kept != R11).for_each(|register| code.restore(register));
    code.load(R11, slot::POSITION);
    code.with_slot(false, 0xff, Register(4), slot::RESUME); // jmp
    (
        Gate { enter, enter_without_rcx, system_call, miss, large_table, small_table, leave },
        code.finish(Emitted::default()),
    )
}

fn take_time(code: &mut Assembler, instruction: &[u8], slot: u32) {
    code.put(&[instruction]);
    code.with_slot(false, 0x89, RAX, slot);
    code.with_slot(false, 0x89, RDX, slot + 4);
}

fn ring(code: &mut Assembler, arena: &Arena) {
    code.store_constant(slot::WAITING, 1);
    code.set(RDI, arena.address(BELL));
    code.set(RCX, bell::RUNG.into());
    code.put(&[&[0x87, 0x0f]]); // xchg [rdi], ecx
    code.add(RCX, -(bell::SERVER_ASLEEP as i32));
    let asleep = code.if_rcx_is_zero();
    let awake = code.forward(&[0xeb], 1);
    code.land(asleep);
    futex(code, FUTEX_WAKE);
    code.land(awake);
}

/// Only a thread that has been answered comes out at its end.
fn wait(code: &mut Assembler, arena: &Arena) {
    code.set(RCX, arena.address(SPINS));
    code.put(&[&[0x8b, 0x11]]); // mov edx, [rcx]
    let spin = code.here();
    code.with_slot(false, 0x8b, RCX, slot::WAITING);
    let answered = code.if_rcx_is_zero();
    code.put(&[&[0x89, 0xd1]]); // mov ecx, edx
    let dizzy = code.if_rcx_is_zero();
    code.put(&[&[0x8d, 0x52, 0xff, 0xf3, 0x90]]); // lea edx, [rdx-1]; pause
    code.jump(spin);
    code.land(answered);
    code.land(dizzy);

    code.set(RDX, YIELDS + 1);
    let poll = code.here();
    code.with_slot(false, 0x8b, RCX, slot::WAITING);
    let is_answered = code.if_rcx_is_zero();
    let is_not = code.forward(&[0xeb], 1);
    code.land(is_answered);
    let answered = code.forward(&[0xe9], 4);
    code.land(is_not);
    code.put(&[&[0x8d, 0x52, 0xff, 0x89, 0xd1]]); // lea edx, [rdx-1]; mov ecx, edx
    let tired = code.if_rcx_is_zero();
    code.set(RAX, SCHED_YIELD);
    code.put(&[&SYSCALL]);
    code.jump(poll);

    code.land(tired);
    code.set(RCX, 1);
    code.with_slot(false, 0x87, RCX, slot::ASLEEP); // xchg, which orders it before the futex's read
    slot_address(code, slot::WAITING);
    code.set(R10, arena.address(PATIENCE));
    futex(code, FUTEX_WAIT);
    code.set(RCX, arena.address(OWNER));
    code.put(&[&[0x8b, 0x09]]); // mov ecx, [rcx]
    code.add(RCX, -(OWNER_DIED as i32));
    let orphaned = code.if_rcx_is_zero();
    code.set(RDX, 1);
    code.jump(poll);
    code.land(orphaned);
    let waiting = code.state;
    KEPT.into_iter().for_each(|register| code.restore(register));
    code.with_slot(false, 0xff, Register(4), slot::ADDRESS); // jmp
    code.state = waiting;
    code.land(answered);
}

/// On the word at RDI, with a value of 1.
fn futex(code: &mut Assembler, operation: u64) {
    code.set(RAX, FUTEX);
    code.set(RSI, operation);
    code.set(RDX, 1);
    code.put(&[&SYSCALL]);
}

/// Puts the address of a slot in RDI.
fn slot_address(code: &mut Assembler, slot: u32) {
    code.load(RDI, slot::AREA);
    code.put(&[&[0x48, 0x8d, 0xbf], &slot.to_le_bytes()]); // lea rdi, [rdi + slot]
}
