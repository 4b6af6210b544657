//! The header in front of each chunk.

use crate::bytes::Cursor;

/// Starts every chunk, so that a reader can find the next one after damage.
const MARKER: [u8; 4] = [0xc6, b'C', b'H', b'K'];

/// The most that a chunk may hold once unpacked.
pub const MAX_RAW_SIZE: usize = 8 << 20;

/// The most that a chunk may grow by unpacking, which keeps reading time in step with file size.
pub const MAX_RATIO: usize = 256;

pub struct Header {
    pub stored_size: usize,
    /// Equal to `stored_size` when the chunk is not compressed.
    pub raw_size: usize,
    pub checksum: u32,
}

impl Header {
    pub const SIZE: usize = 20;

    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(MARKER);
        out.extend((self.stored_size as u32).to_le_bytes());
        out.extend((self.raw_size as u32).to_le_bytes());
        out.extend(self.checksum.to_le_bytes());
        let own_checksum = crc32fast::hash(&out[start..]);
        out.extend(own_checksum.to_le_bytes());
    }

    /// Gives `None` unless the header is intact and its sizes are within the limits.
    pub fn decode(bytes: &[u8; Self::SIZE]) -> Option<Self> {
        let mut fields = Cursor(bytes.strip_prefix(&MARKER)?);
        let header = Self {
            stored_size: fields.u32()? as usize,
            raw_size: fields.u32()? as usize,
            checksum: fields.u32()?,
        };
        let intact = fields.u32()? == crc32fast::hash(&bytes[..Self::SIZE - 4]);
        let most = header.stored_size.saturating_mul(MAX_RATIO).min(MAX_RAW_SIZE);
        (intact && (header.stored_size..=most).contains(&header.raw_size)).then_some(header)
    }
}
