//! Reading little-endian fields from input that may end anywhere.

/// The unread part of some bytes. Every read gives `None` rather than pass the end.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// The next `length` bytes.
    pub fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(usize::try_from(length).ok()?)?;
        self.0 = rest;
        Some(taken)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N as u64)?.try_into().ok()
    }

    /// The next byte.
    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    /// The next number of seven bits to a byte, lowest first.
    #[inline]
    pub fn varint(&mut self) -> Option<u64> {
        prost::encoding::decode_varint(&mut self.0).ok()
    }

    /// The next 16-bit number.
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    /// The next 32-bit number.
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// The next 64-bit number.
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The next `count` 64-bit numbers.
    pub fn u64s(&mut self, count: u64) -> Option<impl ExactSizeIterator<Item = u64> + use<'a>> {
        let (words, _) = self.take(count.checked_mul(8)?)?.as_chunks();
        Some(words.iter().copied().map(u64::from_le_bytes))
    }

    /// The bytes up to the next NUL, which is skipped, or up to the end.
    pub fn until_nul(&mut self) -> &'a [u8] {
        let length = self.0.iter().position(|&byte| byte == 0).unwrap_or(self.0.len());
        let (text, rest) = self.0.split_at(length);
        self.0 = rest.get(1..).unwrap_or_default();
        text
    }

    /// [`Self::until_nul`], as text.
    pub fn string(&mut self) -> String {
        String::from_utf8_lossy(self.until_nul()).into_owned()
    }
}

/// Lower-case hexadecimal, as build ids are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
