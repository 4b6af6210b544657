//! The protocol's framing and encodings.

/// The most that a request may hold, which clients are told.
pub const MAX_PACKET: usize = 128 << 10;
const ESCAPE: u8 = b'}';

/// What a client has sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Incoming {
    /// With its escapes undone.
    Packet(Vec<u8>),
    /// Its checksum is wrong.
    Garbled,
    TooLong,
    /// Ctrl-C.
    Interrupt,
    /// It wants the last reply again.
    Repeat,
}

/// Finds packets in bytes that come in any pieces. It never holds more than one.
#[derive(Default)]
pub struct Unframer {
    /// `None` between packets.
    body: Option<Vec<u8>>,
    /// The checksum's digits so far, once the body has ended.
    digits: Option<Vec<u8>>,
}

impl Unframer {
    pub fn take(&mut self, byte: u8) -> Option<Incoming> {
        match (byte, &mut self.body, &mut self.digits) {
            // It is escaped within a packet, so the one before was cut short.
            (b'$', ..) => {
                self.digits = None;
                return self.body.replace(Vec::new()).map(|_| Incoming::Garbled);
            }
            (3, None, _) => return Some(Incoming::Interrupt),
            (b'-', None, _) => return Some(Incoming::Repeat),
            (_, None, _) => {}
            (b'#', _, None) => self.digits = Some(Vec::new()),
            (_, Some(body), None) => body.extend((body.len() <= MAX_PACKET).then_some(byte)),
            (_, _, Some(digits)) => digits.push(byte),
        }
        let digits = self.digits.take_if(|digits| digits.len() == 2)?;
        let body = self.body.take()?;
        Some(match from_hex(&digits) {
            _ if body.len() > MAX_PACKET => Incoming::TooLong,
            Some(sum) if sum == [checksum(&body)] => Incoming::Packet(unescape(&body)),
            _ => Incoming::Garbled,
        })
    }
}

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_add(byte))
}

/// An escape at the very end is kept, as people who type JSON by hand leave its last brace bare.
fn unescape(body: &[u8]) -> Vec<u8> {
    let mut rest = body.iter().copied();
    let next = || {
        rest.next().map(|byte| {
            if byte == ESCAPE { rest.next().map_or(ESCAPE, |escaped| escaped ^ 0x20) } else { byte }
        })
    };
    std::iter::from_fn(next).collect()
}

pub fn frame(reply: &[u8]) -> Vec<u8> {
    let mut out = vec![b'$'];
    for &byte in reply {
        match byte {
            b'$' | b'#' | b'*' | ESCAPE => out.extend([ESCAPE, byte ^ 0x20]),
            _ => out.push(byte),
        }
    }
    out.extend(format!("#{:02x}", checksum(&out[1..])).bytes());
    out
}

pub fn from_hex(text: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|value| value as u8);
    let (pairs, odd) = text.as_ref().as_chunks();
    pairs
        .iter()
        .map(|&[high, low]| Some(digit(high)? << 4 | digit(low)?))
        .collect::<Option<_>>()
        .filter(|_| odd.is_empty())
}

/// The hexadecimal numbers of a list with commas.
pub fn numbers<const N: usize>(text: &str) -> Option<[u64; N]> {
    let all: Option<Vec<_>> =
        text.split(',').map(|digits| u64::from_str_radix(digits, 16).ok()).collect();
    all?.try_into().ok()
}

/// Text that is safe in an attribute or an element.
pub fn xml(text: &str) -> String {
    let escape = |letter: char| {
        if "<>&\"'".contains(letter) || !letter.is_ascii() {
            format!("&#{};", u32::from(letter))
        } else {
            letter.into()
        }
    };
    coreglass_model::text::printable(text).chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(500))]

        #[test]
        fn a_packet_comes_through_after_any_noise(noise: Vec<u8>, body: Vec<u8>) {
            let mut unframer = Unframer::default();
            let last = [noise, frame(&body)].concat().into_iter().filter_map(|byte| unframer.take(byte)).last();
            prop_assert_eq!(last, Some(Incoming::Packet(body)));
        }
    }
}
