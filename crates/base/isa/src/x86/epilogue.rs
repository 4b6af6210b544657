//! Works out the frame of a function that has no unwind rule, from what it does on its way to `ret`.
//!
//! That needs no symbol to say where the function starts. A call may never return, and what follows it
//! is then another function. So the path with the fewest calls is taken, and the result must be checked.

use std::collections::{BTreeSet, VecDeque};

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

const MOST_INSTRUCTIONS: usize = 4000;
/// Start-up code halts within so many instructions of its call.
const LONGEST_ENDING: usize = 12;

/// An address on the stack, in terms of the registers as they were where the search began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackSlot {
    /// It counts from the frame pointer, and not from the stack pointer.
    pub is_from_frame_pointer: bool,
    /// In bytes.
    pub offset: i64,
}

impl StackSlot {
    fn plus(self, bytes: i64) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }
}

/// How a function leaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Epilogue {
    /// Where its return address is.
    pub return_address: StackSlot,
    /// The DWARF number of each register that it pops, and from where.
    pub popped: Vec<(u16, StackSlot)>,
    /// The path ended in a computed jump, or made a call with no frame, as a function seldom does.
    pub is_doubtful: bool,
}

#[derive(Clone)]
struct Path {
    address: u64,
    stack_pointer: Option<StackSlot>,
    frame_pointer: Option<StackSlot>,
    stack_pointer_at_call: Option<StackSlot>,
    /// The slots that the path itself has filled, which say nothing of the caller's registers.
    pushed: Vec<StackSlot>,
    popped: Vec<(u16, StackSlot)>,
}

/// That of the function which is about to run the instruction at `address`. `code_at` gives the bytes
/// from an address on.
pub fn epilogue<'a>(
    bitness: u32,
    address: u64,
    code_at: impl Fn(u64) -> &'a [u8],
) -> Option<Epilogue> {
    let [stack_pointer, frame_pointer] = [false, true]
        .map(|is_from_frame_pointer| Some(StackSlot { is_from_frame_pointer, offset: 0 }));
    let (stack_pointer_at_call, pushed, popped) = Default::default();
    let mut paths = VecDeque::from([Path {
        address,
        stack_pointer,
        frame_pointer,
        stack_pointer_at_call,
        pushed,
        popped,
    }]);
    let (mut seen, mut doubtful) = (BTreeSet::new(), None);
    while let Some(mut path) = paths.pop_front().filter(|_| seen.len() < MOST_INSTRUCTIONS) {
        while seen.len() < MOST_INSTRUCTIONS && seen.insert(path.address) {
            let raw = decode(bitness, path.address, code_at(path.address));
            path.address = raw.next_ip();
            match raw.flow_control() {
                _ if raw.is_invalid() || raw.mnemonic() == Mnemonic::Hlt => break,
                FlowControl::Return | FlowControl::IndirectBranch => {
                    match path.end(raw.flow_control() == FlowControl::IndirectBranch) {
                        Some(found) if !found.is_doubtful => return Some(found),
                        found => doubtful = doubtful.or(found),
                    }
                    break;
                }
                FlowControl::UnconditionalBranch => path.address = raw.near_branch_target(),
                FlowControl::ConditionalBranch => {
                    paths.push_front(Path { address: raw.near_branch_target(), ..path.clone() });
                }
                // 32-bit code calls the next instruction in order to learn its own address.
                FlowControl::Call if raw.near_branch_target() == raw.next_ip() => {
                    path.run(bitness, &raw)
                }
                FlowControl::Call | FlowControl::IndirectCall
                    if raw.mnemonic() == Mnemonic::Call =>
                {
                    paths.push_back(Path { stack_pointer_at_call: path.stack_pointer, ..path });
                    break;
                }
                FlowControl::Exception => break,
                FlowControl::Interrupt if raw.mnemonic() == Mnemonic::Int3 => break,
                FlowControl::Next => path.run(bitness, &raw),
                _ => {}
            }
        }
    }
    doubtful
}

impl Path {
    fn end(self, is_computed: bool) -> Option<Epilogue> {
        Some(Epilogue {
            return_address: self.stack_pointer?,
            is_doubtful: is_computed || self.stack_pointer_at_call == self.stack_pointer,
            popped: self.popped,
        })
    }

    fn run(&mut self, bitness: u32, raw: &Instruction) {
        let target = raw.op0_register().full_register();
        let value_of = |register: Register| match register.full_register() {
            Register::RSP => self.stack_pointer,
            Register::RBP => self.frame_pointer,
            _ => None,
        };
        let constant = raw.try_immediate(1).ok().map(|value| i64::from(value as i32));
        let result = match (raw.mnemonic(), raw.op1_kind()) {
            (Mnemonic::Leave, _) => {
                self.stack_pointer = self.frame_pointer;
                return self.pop(bitness, Register::RBP);
            }
            (Mnemonic::Pop, _) => return self.pop(bitness, target),
            _ if raw.stack_pointer_increment() != 0 => {
                let change = raw.stack_pointer_increment().into();
                self.stack_pointer = self.stack_pointer.map(|top| top.plus(change));
                return self.pushed.extend(self.stack_pointer.filter(|_| change < 0));
            }
            (Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Bt, _) => return,
            (Mnemonic::Add, _) => {
                value_of(target).zip(constant).map(|(slot, more)| slot.plus(more))
            }
            (Mnemonic::Sub, _) => {
                value_of(target).zip(constant).map(|(slot, less)| slot.plus(-less))
            }
            (Mnemonic::Mov, OpKind::Register) => value_of(raw.op1_register()),
            (Mnemonic::Lea, _) if raw.memory_index() == Register::None => {
                value_of(raw.memory_base())
                    .map(|slot| slot.plus((raw.memory_displacement32() as i32).into()))
            }
            _ => None,
        };
        match target {
            Register::RSP => self.stack_pointer = result,
            Register::RBP => self.frame_pointer = result,
            _ => {}
        }
    }

    fn pop(&mut self, bitness: u32, register: Register) {
        let slot = self.stack_pointer;
        self.stack_pointer =
            slot.filter(|_| register != Register::RSP).map(|top| top.plus((bitness / 8).into()));
        if register == Register::RBP {
            self.frame_pointer = None;
        }
        if let Some(slot) = slot.filter(|slot| register.is_gpr() && !self.pushed.contains(slot)) {
            let number = super::dwarf_number(bitness, register);
            self.popped.retain(|&(other, _)| other != number);
            self.popped.push((number, slot));
        }
    }
}

/// Whether `code` runs straight on to `hlt`. No compiler emits that. It follows the call with which a C
/// library starts a program, a thread or a fiber, and which has no caller.
pub fn halts(bitness: u32, code: &[u8]) -> bool {
    let goes_on = |raw: &Instruction| {
        raw.is_jmp_short() && raw.near_branch_target().wrapping_sub(raw.next_ip()) < 8
            || !matches!(
                raw.flow_control(),
                FlowControl::Return
                    | FlowControl::UnconditionalBranch
                    | FlowControl::IndirectBranch
                    | FlowControl::Exception
            )
    };
    let ending = Decoder::new(bitness, code, DecoderOptions::NONE).into_iter().take(LONGEST_ENDING);
    ending.take_while(goes_on).any(|raw| raw.mnemonic() == Mnemonic::Hlt)
}

fn decode(bitness: u32, address: u64, code: &[u8]) -> Instruction {
    Decoder::with_ip(bitness, code, address, DecoderOptions::NONE).decode()
}

#[cfg(test)]
mod tests {
    use super::*;

    type Fields = (bool, i64, Vec<(u16, i64)>, bool);

    fn of(code: &[u8]) -> Option<Fields> {
        let found = epilogue(64, 0, |at| code.get(at as usize..).unwrap_or_default())?;
        let popped = found.popped.iter().map(|&(number, slot)| (number, slot.offset)).collect();
        let StackSlot { is_from_frame_pointer, offset } = found.return_address;
        Some((is_from_frame_pointer, offset, popped, found.is_doubtful))
    }

    #[test]
    fn the_path_with_no_call_wins_and_its_own_pushes_restore_nothing() {
        // jz over; call abort; ret; over: add rsp, 24; pop rbx; push rbp; pop rbp; ret
        let code = b"\x74\x06\xe8\x40\0\0\0\xc3\x48\x83\xc4\x18\x5b\x55\x5d\xc3";
        assert_eq!(of(code), Some((false, 32, vec![(3, 24)], false)));
        assert_eq!(of(&code[2..]), Some((false, 0, vec![], true)));
        // and rsp, -32; lea rsp, [rbp-8]; pop r12; pop rbp; ret
        let code = b"\x48\x83\xe4\xe0\x48\x8d\x65\xf8\x41\x5c\x5d\xc3";
        assert_eq!(of(code), Some((true, 8, vec![(12, -8), (6, 0)], false)));
        assert_eq!(of(b"\x48\x83\xe4\xe0\xc3"), None);
        assert_eq!(of(b"\xeb\xfe"), None);
    }
}
