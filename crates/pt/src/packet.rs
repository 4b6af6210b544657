//! Single packets, read and written.

/// The sync point, which no other run of packets can spell.
pub const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
/// The first byte of a TIP with a whole 48-bit address, which six more bytes hold.
pub const WHOLE_TIP: u8 = SIGN_EXTENDED << 5 | TIP;
/// The first byte of a time stamp, which seven more bytes hold.
pub const TSC: u8 = 0x19;
/// The bits of the time-stamp counter that a packet holds.
pub const TSC_MASK: u64 = (1 << 56) - 1;

const TIP: u8 = 0x0d;
const PGE: u8 = 0x11;
const PGD: u8 = 0x01;
const FUP: u8 = 0x1d;
const SIGN_EXTENDED: u8 = 3;
const SHORT_TNT_BITS: u32 = 6;

/// Outcomes of conditional branches, the oldest in the highest bit, below a bit that marks the start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcomes(u64);

impl Outcomes {
    /// None yet. There is room for 63.
    pub const NONE: Self = Self(1);

    /// With one more.
    pub fn then(self, taken: bool) -> Self {
        Self(self.0 << 1 | u64::from(taken))
    }

    /// Whether each was taken, the oldest first.
    pub fn iter(self) -> impl Iterator<Item = bool> {
        (0..self.0.ilog2()).rev().map(move |bit| self.0 >> bit & 1 == 1)
    }
}

/// An address, of which a packet may hold only the part that differs from the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    form: u8,
    bits: u64,
}

impl Address {
    /// Left out.
    pub const SUPPRESSED: Self = Self { form: 0, bits: 0 };

    /// Needing no earlier address.
    pub fn whole(address: u64) -> Self {
        let short = Self { form: SIGN_EXTENDED, bits: address & 0xffff_ffff_ffff };
        if short.expand(&mut 0) == Some(address) { short } else { Self { form: 6, bits: address } }
    }

    /// As short as `last` allows, which is how hardware writes it.
    pub fn after(last: u64, address: u64) -> Self {
        match last ^ address {
            0..=0xffff => Self { form: 1, bits: address & 0xffff },
            0x1_0000..=0xffff_ffff => Self { form: 2, bits: address & 0xffff_ffff },
            _ => Self::whole(address),
        }
    }

    /// The address, which also becomes the `last` one.
    pub fn expand(self, last: &mut u64) -> Option<u64> {
        *last = match self.form {
            0 => return None,
            SIGN_EXTENDED => ((self.bits << 16) as i64 >> 16) as u64,
            6 => self.bits,
            form => *last & u64::MAX << (8 * Self::size(form)?) | self.bits,
        };
        Some(*last)
    }

    fn size(form: u8) -> Option<usize> {
        [Some(0), Some(2), Some(4), Some(6), Some(6), None, Some(8), None][usize::from(form)]
    }
}

/// One packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// A sync point. The state of the CPU follows, up to [`Self::PsbEnd`].
    Psb,
    /// The end of a sync point.
    PsbEnd,
    /// Conditional branches.
    Tnt(Outcomes),
    /// The target of a computed branch, or of an interrupt.
    Tip(Address),
    /// Tracing comes on here.
    Enable(Address),
    /// Tracing goes off, at the branch that goes here.
    Disable(Address),
    /// Where an interrupt came, before the instruction at the address; or where a sync point is.
    Fup(Address),
    /// The code is 64-bit.
    Mode64,
    /// The time-stamp counter.
    Tsc(u64),
    /// Packets were lost.
    Overflow,
    /// Padding, or something that has no bearing on flow.
    Other,
}

impl Packet {
    /// The first packet of `bytes` and its length, unless it is cut short or unknown.
    pub fn read(bytes: &[u8]) -> Option<(Self, usize)> {
        let number = |from: usize, size: usize| {
            let mut word = [0; 8];
            word[..size].copy_from_slice(bytes.get(from..from + size)?);
            Some(u64::from_le_bytes(word))
        };
        let with_address = |packet: fn(Address) -> Self| {
            let form = bytes[0] >> 5;
            let size = Address::size(form)?;
            Some((packet(Address { form, bits: number(1, size)? }), 1 + size))
        };
        let other = |length| (length <= bytes.len()).then_some((Self::Other, length));
        match *bytes {
            [] => None,
            [0, ..] => other(1),
            [2, 0x82, ..] => bytes.starts_with(&PSB).then_some((Self::Psb, PSB.len())),
            [2, 0x23, ..] => Some((Self::PsbEnd, 2)),
            [2, 0xf3, ..] => Some((Self::Overflow, 2)),
            [2, 0xa3, ..] => Some((Self::Tnt(Outcomes(number(2, 6).filter(|&n| n > 0)?)), 8)),
            // CBR, TMA, VMCS and PIP.
            [2, 0x03, ..] => other(4),
            [2, 0x73 | 0xc8, ..] => other(7),
            [2, 0x43, ..] => other(8),
            [2, ..] => None,
            [first, ..] if first & 1 == 0 => Some((Self::Tnt(Outcomes(u64::from(first >> 1))), 1)),
            [TSC, ..] => Some((Self::Tsc(number(1, 7)?), 8)),
            [0x99, mode, ..] if mode & 0xe3 == 1 => Some((Self::Mode64, 2)),
            // MODE.TSX outside a transaction, and MTC.
            [0x99, 0x20, ..] | [0x59, ..] => other(2),
            [first, ..] => match first & 0x1f {
                TIP => with_address(Self::Tip),
                PGE => with_address(Self::Enable),
                PGD => with_address(Self::Disable),
                FUP => with_address(Self::Fup),
                _ => None,
            },
        }
    }

    /// Appends the packet. Outcomes go into as many short packets as they need, perhaps none.
    pub fn write(self, out: &mut Vec<u8>) {
        let mut with_address = |kind: u8, Address { form, bits }| {
            out.push(form << 5 | kind);
            out.extend(&bits.to_le_bytes()[..Address::size(form).unwrap_or(0)]);
        };
        match self {
            Self::Tip(address) => with_address(TIP, address),
            Self::Enable(address) => with_address(PGE, address),
            Self::Disable(address) => with_address(PGD, address),
            Self::Fup(address) => with_address(FUP, address),
            Self::Psb => out.extend(PSB),
            Self::PsbEnd => out.extend([2, 0x23]),
            Self::Overflow => out.extend([2, 0xf3]),
            Self::Mode64 => out.extend([0x99, 1]),
            Self::Tsc(ticks) => out.extend((ticks << 8 | u64::from(TSC)).to_le_bytes()),
            Self::Other => out.push(0),
            Self::Tnt(Outcomes(bits)) => {
                let mut left = bits.ilog2();
                while left > 0 {
                    let count = left.min(SHORT_TNT_BITS);
                    left -= count;
                    let part = bits >> left & ((1 << count) - 1);
                    out.push(((1 << count | part) << 1) as u8);
                }
            }
        }
    }
}

/// Where the next sync point starts.
pub fn find_sync(bytes: &[u8]) -> Option<usize> {
    let first = bytes.windows(PSB.len()).position(|window| window == PSB)?;
    // The packet before may end in the same two bytes.
    let more = bytes[first + PSB.len()..].chunks_exact(2).take_while(|&pair| pair == &PSB[..2]);
    Some(first + 2 * more.count())
}
