//! Stretches of a trace: the sync point that starts one, and the form in which it is stored.

use std::io;

use coreglass_model::event::Packets;

use crate::Image;
use crate::packet::{Address, Packet};
use crate::rounds::Repetition;
use crate::tokens::{Part, Table};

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
        let mut expanded = std::mem::take(&mut self.expanded);
        let unpacked = self.open(image, stretch)?;
        if unpacked.table.is_none() {
            return Some(&self.frame);
        }
        expanded.clear();
        unpacked.expand(&mut expanded)?;
        self.expanded = expanded;
        Some(&self.expanded)
    }

    /// The same, with any tokens left as they are.
    pub(crate) fn open<'a>(
        &'a mut self,
        image: &'a Image,
        stretch: &Packets,
    ) -> Option<Unpacked<'a>> {
        self.frame.clear();
        let size = zstd::zstd_safe::get_frame_content_size(&stretch.packed).ok()??;
        self.frame.reserve_exact(usize::try_from(size).ok().filter(|&size| size <= MAX_SIZE)?);
        self.context.decompress_to_buffer(&stretch.packed, &mut self.frame).ok()?;
        let table = (stretch.token_table != 0)
            .then(|| image.token_tables.get(&stretch.token_table).unwrap_or(Table::EMPTY));
        Some(Unpacked { bytes: &self.frame, table })
    }
}

/// What a stretch holds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unpacked<'a> {
    pub bytes: &'a [u8],
    /// It has one if it is in the form with [tokens](crate::tokens).
    pub table: Option<&'a Table>,
}

impl<'a> Unpacked<'a> {
    pub fn parts(mut self) -> impl Iterator<Item = Part<'a>> {
        std::iter::from_fn(move || {
            (!self.bytes.is_empty()).then(|| match self.table {
                Some(table) => table.split_part(&mut self.bytes),
                None => Part::Packets(std::mem::take(&mut self.bytes).into()),
            })
        })
    }

    /// Appends its packets, unless there are too many.
    pub fn expand(self, out: &mut Vec<u8>) -> Option<()> {
        self.parts().try_for_each(|part| match part {
            Part::Packets(bytes) => (out.len() <= MAX_SIZE).then(|| out.extend_from_slice(&bytes)),
            Part::Tokens(table, tokens) => table.expand(tokens, false, out).map(drop),
        })
    }

    /// Visits the runs of its `rep` instructions, for which no token stands.
    pub fn repetitions(self, mut visit: impl FnMut(Repetition)) {
        for part in self.parts() {
            if let Part::Packets(bytes) = part {
                Repetition::all(&bytes).for_each(&mut visit);
            }
        }
    }
}
