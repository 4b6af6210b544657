//! The protocol numbers signals in its own way.

use super::Client;

/// Its number for each of Linux's first 32.
const NUMBERS: [u8; 33] = [
    0, 1, 2, 3, 4, 5, 6, 10, 8, 9, 30, 11, 31, 13, 14, 15, 143, 20, 19, 17, 18, 21, 22, 16, 24, 25,
    26, 27, 28, 23, 32, 12, 77,
];

impl Client {
    /// LLDB takes a server that knows its own requests to use Linux's numbers.
    pub(super) fn signal_number(&self, signal: i32) -> u8 {
        match signal {
            _ if self.is_lldb => signal as u8,
            0..=32 => NUMBERS[signal as usize],
            33..=63 => signal as u8 + 12,
            _ => 78,
        }
    }

    pub(super) fn parse_signal(&self, text: &str) -> Option<i32> {
        let number = u8::from_str_radix(text, 16).ok()?;
        (0..=64).find(|&signal| self.signal_number(signal) == number)
    }
}
