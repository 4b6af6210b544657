//! One of the threads that take full buffers of tokens, and compress stretches.

use std::io;

use coreglass_model::event::Packets;
use coreglass_pt::stretch;
use coreglass_recorder::Recording;

use super::{Job, Loan, SharedRings, Stretch};
use crate::tokens::{Cut, Reader};

pub struct Packer<'a> {
    recording: &'a Recording,
    rings: &'a SharedRings,
    zstd: stretch::Packer,
    log: Vec<u8>,
    stored: Vec<u8>,
}

impl<'a> Packer<'a> {
    pub fn new(recording: &'a Recording, rings: &'a SharedRings) -> io::Result<Self> {
        Ok(Self {
            recording,
            rings,
            zstd: stretch::Packer::new()?,
            log: Vec::new(),
            stored: Vec::new(),
        })
    }

    pub fn work_on(&mut self, ((header, packets), loan): Job) -> io::Result<()> {
        let Some(Loan { arena, range, meanings, between, since_ticks, returned }) = loan else {
            self.recording.write(Packets { packed: self.zstd.pack(&packets)?, ..header });
            return Ok(());
        };
        self.log.clear();
        arena.read(range, &mut self.log);
        let reader = Reader::new(&meanings, &self.log, between, since_ticks..header.end_ticks);
        // To send fails only if the thread is gone.
        if self.rings.size.is_some() {
            let _ = returned.send(fill_ring(self.rings, (header, packets), reader));
            return Ok(());
        }
        let _ = returned.send(header.sequence + 1);
        self.stored.clear();
        reader.store(packets, header.end_address.unwrap_or(0), &mut self.stored);
        meanings.news().for_each(|news| self.recording.write(news));
        let token_table = meanings.id;
        self.recording.write(Packets {
            packed: self.zstd.pack(&self.stored)?,
            token_table,
            ..header
        });
        Ok(())
    }
}

/// A ring keeps packets, in stretches that are short enough for it to keep to its size. Gives the number of the next.
fn fill_ring(rings: &SharedRings, (mut rest, mut packets): Stretch, mut reader: Reader) -> u64 {
    while let Some(Cut { address, ticks }) = reader.expand(&mut packets, |_, _| {}) {
        let [part, all] =
            [ticks, rest.end_ticks].map(|ticks| u128::from(ticks.saturating_sub(rest.start_ticks)));
        let time_ns = rest.start_ns
            + (u128::from(rest.end_ns.saturating_sub(rest.start_ns)) * part / all.max(1)) as u64;
        let header = Packets {
            end_ns: time_ns,
            end_ticks: ticks,
            end_address: Some(address),
            ..rest.clone()
        };
        let next = Vec::with_capacity(packets.len() + 256);
        rings.take((header, std::mem::replace(&mut packets, next)));
        rest =
            Packets { start_ns: time_ns, start_ticks: ticks, sequence: rest.sequence + 1, ..rest };
        stretch::begin(ticks, address, &mut packets);
    }
    reader.between.arrive(rest.end_address.unwrap_or(0), &mut packets);
    let next = rest.sequence + 1;
    rings.take((rest, packets));
    next
}
