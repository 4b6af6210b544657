//! Stretches of a trace: the sync point that starts one, and the form in which it is stored.

use std::io;

use coreglass_model::event::Packets;

use crate::Image;
use crate::packet::{Address, Packet};
use crate::tokens::Table;

/// The most that a stretch may hold once unpacked.
pub const MAX_SIZE: usize = 64 << 20;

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
    frame: Vec<u8>,
    expanded: Vec<u8>,
}

impl Unpacker {
    /// The packets, unless the stored form is damaged or holds too much.
    pub fn unpack(&mut self, image: &Image, stretch: &Packets) -> Option<&[u8]> {
        self.frame.clear();
        let size = zstd::zstd_safe::get_frame_content_size(&stretch.packed).ok()??;
        self.frame.reserve_exact(usize::try_from(size).ok().filter(|&size| size <= MAX_SIZE)?);
        self.context.decompress_to_buffer(&stretch.packed, &mut self.frame).ok()?;
        if stretch.token_table == 0 {
            return Some(&self.frame);
        }
        let none = Table::default();
        let size = image
            .token_tables
            .get(&stretch.token_table)
            .unwrap_or(&none)
            .expand(&self.frame, &mut self.expanded)?;
        Some(&self.expanded[..size])
    }
}
