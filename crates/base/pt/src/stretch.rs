//! Stretches of a trace: the sync point that starts one, and the form in which it is stored.

use std::io;

use crate::packet::{Address, Packet};

/// The most that a stretch may hold once unpacked.
pub const MAX_SIZE: usize = 4 << 20;

/// Appends a sync point for a thread that is about to run the instruction at `address`.
pub fn begin(ticks: u64, address: u64, out: &mut Vec<u8>) {
    begin_in_mode(64, ticks, address, out);
}

pub(crate) fn begin_in_mode(bits: u8, ticks: u64, address: u64, out: &mut Vec<u8>) {
    let at = Packet::Fup(Address::whole(address));
    for packet in [Packet::Psb, Packet::Tsc(ticks), Packet::Mode(bits), at, Packet::PsbEnd] {
        packet.write(out);
    }
}

/// The last point at which packets alone tell where the thread is, as an offset and an address.
pub fn last_known_place(bytes: &[u8]) -> Option<(usize, u64)> {
    let (mut offset, mut last_address, mut found) = (0, 0, None);
    while let Some((packet, length)) = Packet::read(&bytes[offset..]) {
        offset += length;
        match packet {
            Packet::Tip(address) | Packet::Enable(address) => {
                found = address.expand(&mut last_address).map(|at| (offset, at)).or(found);
            }
            Packet::Fup(address) | Packet::Disable(address) => {
                address.expand(&mut last_address);
            }
            _ => {}
        }
    }
    found
}

/// Compresses stretches.
pub struct Packer(zstd::bulk::Compressor<'static>);

impl Packer {
    /// It is quick rather than thorough, as it has to keep up with a running thread.
    pub fn new() -> io::Result<Self> {
        zstd::bulk::Compressor::new(1).map(Self)
    }

    /// The stored form of `packets`.
    pub fn pack(&mut self, packets: &[u8]) -> io::Result<Vec<u8>> {
        self.0.compress(packets)
    }
}

/// Undoes what a [`Packer`] did.
#[derive(Default)]
pub struct Unpacker {
    context: zstd::bulk::Decompressor<'static>,
    packets: Vec<u8>,
}

impl Unpacker {
    /// The packets, unless the stored form is damaged or holds too much.
    pub fn unpack(&mut self, packed: &[u8]) -> Option<&[u8]> {
        self.packets.clear();
        self.packets.reserve_exact(MAX_SIZE);
        self.context.decompress_to_buffer(packed, &mut self.packets).ok()?;
        Some(&self.packets)
    }
}
