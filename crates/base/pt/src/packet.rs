//! Single packets, read and written.

/// The sync point, which no other run of packets can spell.
pub const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
/// The first byte of a TIP with a whole 48-bit address, which six more bytes hold.
pub const WHOLE_TIP: u8 = SIGN_EXTENDED << 5 | TIP;
/// The size of such a packet.
pub const WHOLE_TIP_SIZE: usize = 7;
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

    /// How many there are.
    pub fn count(self) -> u32 {
        self.0.ilog2()
    }

    /// Whether the oldest was taken, and the others.
    #[inline]
    pub fn split_first(self) -> Option<(bool, Self)> {
        let oldest = 1 << self.count().checked_sub(1)?;
        Some((self.0 & oldest != 0, Self(self.0 & (oldest - 1) | oldest)))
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
    /// The code at the next address has so many bits.
    Mode(u8),
    /// A transaction has begun or ended, or has been aborted if this is true.
    Transaction(bool),
    /// The time-stamp counter.
    Tsc(u64),
    /// At the last time stamp: the crystal's count, and the counter's ticks since that changed.
    /// It is `None` if bits are set that are reserved.
    Tma(Option<(u16, u16)>),
    /// Eight bits of the crystal's count.
    Mtc(u8),
    /// The core's cycles since the last such packet.
    Cyc(u64),
    /// The core's cycles for each of the bus.
    Cbr(u8),
    /// Packets were lost.
    Overflow,
    /// The operand of a `ptwrite`, its size in bytes, and whether a FUP follows for it.
    Written(u64, u8, bool),
    /// A block of PEBS items begins, each of so many bytes. They look like [`Self::Tnt`].
    Block(u8),
    /// Such a block ends. If true, a FUP follows for it.
    BlockEnd(bool),
    /// A FUP follows, only to say where some event was: an EXSTOP, a CFE or a TRIG.
    Placed,
    /// Padding, or something that has no bearing on flow or time.
    Other,
}

impl Packet {
    /// The first packet of `bytes` and its length, unless it is cut short or unknown.
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<(Self, usize)> {
        let with_address = |packet: fn(Address) -> Self| {
            let form = bytes[0] >> 5;
            let size = Address::size(form)?;
            Some((packet(Address { form, bits: number(bytes, 1, size)? }), 1 + size))
        };
        match *bytes {
            [] => None,
            [0, ..] => Some((Self::Other, 1)),
            [2, ..] => Self::read_extended(bytes),
            [first, ..] if first & 1 == 0 => Some((Self::Tnt(Outcomes(u64::from(first >> 1))), 1)),
            [first, ..] if first & 3 == 3 => Self::read_cycles(bytes),
            [TSC, ..] => Some((Self::Tsc(number(bytes, 1, 7)?), 8)),
            [0x59, count, ..] => Some((Self::Mtc(count), 2)),
            [0x99, mode @ 0..0x20, ..] => {
                Some((Self::Mode([16, 64, 32, 64][usize::from(mode & 3)]), 2))
            }
            [0x99, mode @ 0x20..0x40, ..] => Some((Self::Transaction(mode & 2 != 0), 2)),
            // TRIG, which may carry a count of instructions.
            [0xd9, flags, ..] => Self::event(bytes, flags, if flags & 0x40 != 0 { 5 } else { 3 }),
            [first, ..] => match first & 0x1f {
                TIP => with_address(Self::Tip),
                PGE => with_address(Self::Enable),
                PGD => with_address(Self::Disable),
                FUP => with_address(Self::Fup),
                _ => None,
            },
        }
    }

    fn read_extended(bytes: &[u8]) -> Option<(Self, usize)> {
        let other = |length| Self::event(bytes, 0, length);
        match bytes[1..] {
            [0x82, ..] => bytes.starts_with(&PSB).then_some((Self::Psb, PSB.len())),
            [0x23, ..] => Some((Self::PsbEnd, 2)),
            [0xf3, ..] => Some((Self::Overflow, 2)),
            [0xa3, ..] => Some((Self::Tnt(Outcomes(number(bytes, 2, 6).filter(|&n| n > 0)?)), 8)),
            [0x03, ratio, _, ..] => Some((Self::Cbr(ratio), 4)),
            [0x73, low, high, reserved, fast, top, ..] => {
                let fields = (u16::from_le_bytes([low, high]), u16::from_le_bytes([fast, top]));
                Some((Self::Tma((reserved == 0 && top < 2).then_some(fields)), 7))
            }
            [kind @ (0x12 | 0x32 | 0x92 | 0xb2), ..] => {
                let size = if kind & 0x20 == 0 { 4 } else { 8 };
                Some((Self::Written(number(bytes, 2, size)?, size as u8, kind >= 0x80), 2 + size))
            }
            [0x63, flags, ..] => Some((Self::Block(if flags >= 0x80 { 4 } else { 8 }), 3)),
            [kind @ (0x33 | 0xb3), ..] => Some((Self::BlockEnd(kind >= 0x80), 2)),
            // EXSTOP and CFE.
            [kind @ (0x62 | 0xe2), ..] => Self::event(bytes, kind, 2),
            [0x13, flags, ..] => Self::event(bytes, flags, 4),
            // TraceStop; PWRE; PWRX and VMCS; PIP; MWAIT; EVD and MNT.
            [0x83, ..] => other(2),
            [0x22, ..] => other(4),
            [0xa2 | 0xc8, ..] => other(7),
            [0x43, ..] => other(8),
            [0xc2, ..] => other(10),
            [0x53, ..] | [0xc3, 0x88, ..] => other(11),
            _ => None,
        }
    }

    /// The highest bit of `flags` says that a FUP follows.
    fn event(bytes: &[u8], flags: u8, length: usize) -> Option<(Self, usize)> {
        (length <= bytes.len())
            .then_some((if flags >= 0x80 { Self::Placed } else { Self::Other }, length))
    }

    #[inline]
    fn read_cycles(bytes: &[u8]) -> Option<(Self, usize)> {
        let (mut cycles, mut has_more, mut length) =
            (u64::from(bytes[0] >> 3), bytes[0] & 4 != 0, 1);
        while has_more {
            let byte = *bytes.get(length)?;
            cycles |= u64::from(byte >> 1).checked_shl(7 * length as u32 - 2)?;
            (has_more, length) = (byte & 1 == 1, length + 1);
        }
        Some((Self::Cyc(cycles), length))
    }

    /// Appends the packet. Outcomes go into as many short packets as they need, perhaps none. A
    /// kind that no stretch holds becomes padding.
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
            Self::Mode(bits) => {
                out.extend([0x99, u8::from(bits == 64) | u8::from(bits == 32) << 1])
            }
            Self::Tsc(ticks) => out.extend((ticks << 8 | u64::from(TSC)).to_le_bytes()),
            Self::Written(value, size, _) => {
                out.extend([2, if size == 4 { 0x12 } else { 0x32 }]);
                out.extend(&value.to_le_bytes()[..size.into()]);
            }
            Self::Tnt(Outcomes(bits)) => {
                let mut left = bits.ilog2();
                while left > 0 {
                    let count = left.min(SHORT_TNT_BITS);
                    left -= count;
                    let part = bits >> left & ((1 << count) - 1);
                    out.push(((1 << count | part) << 1) as u8);
                }
            }
            _ => out.push(0),
        }
    }
}

#[inline]
fn number(bytes: &[u8], from: usize, size: usize) -> Option<u64> {
    if let Some(&word) = bytes.get(from..).and_then(<[u8]>::first_chunk) {
        return Some(u64::from_le_bytes(word) & u64::MAX.unbounded_shr(64 - 8 * size as u32));
    }
    let mut word = [0; 8];
    word[..size].copy_from_slice(bytes.get(from..from + size)?);
    Some(u64::from_le_bytes(word))
}

/// Where the next sync point starts.
pub fn find_sync(bytes: &[u8]) -> Option<usize> {
    let first = bytes.windows(PSB.len()).position(|window| window == PSB)?;
    // The packet before may end in the same two bytes.
    let more = bytes[first + PSB.len()..].chunks_exact(2).take_while(|&pair| pair == &PSB[..2]);
    Some(first + 2 * more.count())
}
