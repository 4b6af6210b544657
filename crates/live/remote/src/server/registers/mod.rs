//! Requests that read and change registers.

mod layout;

use std::ops::Range;

use coreglass_control::Error;
use coreglass_model::bytes::hex;

pub use layout::description;
use layout::{FLOAT, Register, all};

use super::{Failure, Reply, Server, needed, ok};
use crate::Subject;
use crate::wire::from_hex;

const RIP: Range<usize> = 16 * 8..17 * 8;
const CALL_NUMBER: Range<usize> = 15 * 8..16 * 8;

/// Where the area of `xsave` says which of its parts are to be loaded.
const COMPONENTS: usize = FLOAT + 512;

type Bank = Vec<u8>;

/// The x87 unit's tags as instructions show them, from the bit that the kernel keeps for each register.
fn whole_tags(bank: &Bank) -> u16 {
    let (area, top) = (&bank[FLOAT..], usize::from(bank[FLOAT + 3] >> 3 & 7));
    let tag = |number: usize| {
        let value = &area[32 + 16 * ((number + 8 - top) % 8)..][..10];
        match (u16::from_le_bytes([value[8], value[9] & 0x7f]), value[7] >> 7) {
            _ if area[4] >> number & 1 == 0 => 3,
            (0, _) if value[..8] == [0; 8] => 1,
            (1..0x7fff, 1) => 0,
            _ => 2,
        }
    };
    (0..8).map(|number| tag(number) << (2 * number)).sum()
}

impl Server {
    pub(super) fn register_request(&mut self, text: &str) -> Reply {
        let (text, tid) = match text.split_once(";thread:") {
            Some((text, thread)) => (text, self.existing_thread(thread.trim_end_matches(';'))?),
            None => (text, self.selected.0),
        };
        let (kind, rest) = text.split_at(1);
        let (number, digits) = rest.split_once('=').unwrap_or((rest, rest));
        let all = all();
        let chosen = match kind {
            "g" | "G" => &all[..],
            _ => needed(
                usize::from_str_radix(number, 16).ok().and_then(|index| all.get(index..=index)),
            )?,
        };
        if let "g" | "p" = kind {
            return Ok(self.read_registers(tid, chosen)?.into());
        }
        let bytes = needed(from_hex(digits).filter(|bytes| {
            bytes.len() == chosen.iter().map(|register| register.size).sum::<usize>()
        }))?;
        let (mut bank, mut rest) = (self.bank(tid)?, &bytes[..]);
        let before = bank[RIP].to_vec();
        for register in chosen {
            bank[register.place.clone()].copy_from_slice(&rest[..register.place.len()]);
            if register.name == "ftag" {
                let tags = u16::from_le_bytes([rest[0], rest[1]]);
                bank[register.place.start] =
                    (0..8).map(|number| u8::from(tags >> (2 * number) & 3 != 3) << number).sum();
            }
            if let Some((components, own)) = bank.get_mut(COMPONENTS).zip(register.component) {
                *components |= 1 << own;
            }
            rest = &rest[register.size..];
        }
        // Or the kernel would step a thread that is in a system call back from its new place.
        if kind == "P" && bank[RIP] != before {
            bank[CALL_NUMBER].fill(0xff);
        }
        let session = self.subject.session()?;
        let mut general = session.registers(tid)?;
        general
            .0
            .0
            .iter_mut()
            .zip(bank.as_chunks().0)
            .for_each(|(word, &bytes)| *word = u64::from_le_bytes(bytes));
        session.set_registers(tid, general)?;
        Ok(session.float_registers(tid, Some(bank[FLOAT..].into())).map(|_| ok(()))?)
    }

    fn read_registers(&mut self, tid: u32, chosen: &[Register]) -> Result<String, Failure> {
        if let Subject::Recorded(replay, _) = &self.subject {
            let address = replay.last_address(tid).ok_or(Error::NoSuchThread(tid))?;
            let digits = |register: &Register| {
                if register.place == RIP {
                    hex(&address.to_le_bytes())
                } else {
                    "xx".repeat(register.size)
                }
            };
            return Ok(chosen.iter().map(digits).collect());
        }
        let bank = self.bank(tid)?;
        Ok(chosen
            .iter()
            .map(|register| match &*register.name {
                "ftag" => hex(&u32::from(whole_tags(&bank)).to_le_bytes()),
                _ => {
                    hex(&bank[register.place.clone()])
                        + &"00".repeat(register.size - register.place.len())
                }
            })
            .collect())
    }

    fn bank(&mut self, tid: u32) -> Result<Bank, Failure> {
        let session = self.subject.session()?;
        let general = session.registers(tid)?.0.0.into_iter().flat_map(u64::to_le_bytes);
        let bank = Bank::from_iter(general.chain(session.float_registers(tid, None)?));
        needed(all().iter().all(|register| register.place.end <= bank.len()).then_some(bank))
    }
}
