//! The rounds of `rep` instructions, which a CPU does not trace and the translator does.
//!
//! Each run of one is followed by two maintenance packets, which other decoders pass over. The first
//! has the instruction's address, and the second its rounds.

use crate::packet::Packet;

/// What a maintenance packet starts with. Eight bytes follow.
pub const MAINTENANCE: [u8; 3] = [0x02, 0xc3, 0x88];
/// Set in the address if a signal came before the last round, so that the instruction will run again.
const UNFINISHED: u64 = 1 << 63;

/// One run of a `rep` instruction, or the part of one that came before a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repetition {
    /// The instruction's run-time address.
    pub address: u64,
    /// How many rounds it made. A comparison that runs out has one more, which finds that none is left.
    pub rounds: u64,
    /// Whether that was all.
    pub is_finished: bool,
}

impl Repetition {
    /// Appends its packets.
    pub fn write(self, out: &mut Vec<u8>) {
        for payload in [self.address | if self.is_finished { 0 } else { UNFINISHED }, self.rounds] {
            out.extend(MAINTENANCE.into_iter().chain(payload.to_le_bytes()));
        }
    }

    /// Those among a stretch's packets, in order.
    pub fn all(mut packets: &[u8]) -> impl Iterator<Item = Self> {
        let mut next_payload = move || {
            loop {
                let packet = packets.split_off(..Packet::read(packets)?.1)?;
                if let Some(payload) = packet.strip_prefix(&MAINTENANCE) {
                    return payload.try_into().ok().map(u64::from_le_bytes);
                }
            }
        };
        std::iter::from_fn(move || {
            let (address, rounds) = (next_payload()?, next_payload()?);
            Some(Self {
                address: address & !UNFINISHED,
                rounds,
                is_finished: address & UNFINISHED == 0,
            })
        })
    }
}
