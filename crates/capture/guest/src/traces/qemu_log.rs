//! What QEMU writes with `-d exec,nochain`, and better with `in_asm` too, which gives blocks' bounds.

use std::io::{self, BufRead};
use std::sync::Arc;

use coreglass_model::caveat::Caveat;
use coreglass_model::steps::{LONGEST_BLOCK, MAX_BLOCKS, MAX_CPUS, Step};
use coreglass_symbols::elf::Binary;
use foldhash::HashMap;

use super::assembler::Assembler;
use super::lines::{self, hex, units};
use super::{Reading, Summary, Write, program_of, refusal};

/// How far a block with no listing is taken to reach.
const USUAL_BLOCK_BYTES: u64 = 256;

/// A block that has been listed.
#[derive(Default)]
struct Listing {
    code: Vec<u8>,
    /// Of each instruction.
    addresses: Vec<u64>,
}

/// A block that a CPU has started. QEMU may yet take that back.
struct Started {
    cpu: u32,
    host: u64,
    address: u64,
    /// It ran only up to where the next block starts.
    is_rewound: bool,
}

pub struct Reader {
    pub assembler: Assembler,
    pub is_user_mode: bool,
    /// Where the code of a block is unknown, it is taken to run on to the next.
    pub lacks_listings: bool,
    listing: Option<Listing>,
    /// By the guest's address, those that have yet to run.
    listed: HashMap<u64, Listing>,
    /// By the address of the translation: the id, and the instructions' addresses.
    translations: HashMap<u64, (u32, Vec<u64>)>,
    started: Option<Started>,
}

/// `Trace 0: HOST [FLAGS/ADDRESS/...]`.
fn parse_step(line: &str) -> Option<Started> {
    let (cpu, rest) = line.split_once("Trace ")?.1.split_once(": ")?;
    let (host, fields) = rest.split_once(" [")?;
    let address = hex(fields.split_once(']')?.0.split('/').nth(1)?)?;
    Some(Started {
        cpu: cpu.parse().ok().filter(|&cpu| cpu < MAX_CPUS)?,
        host: hex(host)?,
        address,
        is_rewound: false,
    })
}

pub fn is_step(line: &str) -> bool {
    parse_step(line).is_some()
}

impl Reader {
    pub fn new(assembler: Assembler) -> Self {
        let (listing, listed, translations, started) = Default::default();
        Self {
            assembler,
            is_user_mode: false,
            lacks_listings: false,
            listing,
            listed,
            translations,
            started,
        }
    }

    pub fn take(&mut self, line: &str) -> io::Result<()> {
        if let Some(next) = parse_step(line) {
            self.end_listing();
            self.commit(Some(&next))?;
            if let Some(Listing { code, addresses }) = self.listed.remove(&next.address) {
                if self.translations.len() > MAX_BLOCKS as usize {
                    self.translations.clear();
                }
                let id = self.assembler.id_of(next.address, &code, None, addresses.len())?;
                self.translations.insert(next.host, (id, addresses));
            }
            self.started = Some(next);
        } else if line.starts_with("IN:") {
            self.end_listing();
            self.listing = Some(Listing::default());
        } else if let Some((address, rest)) =
            line.split_once(':').filter(|_| line.starts_with("0x"))
        {
            self.list(hex(address), rest);
        } else if let Some((_, rest)) = line.split_once("Stopped execution of TB chain before ") {
            let host = rest.split(' ').next().and_then(hex);
            self.started.take_if(|started| Some(started.host) == host);
        } else if let Some((_, address)) = line.split_once("rewound execution of TB to ") {
            match &mut self.started {
                // For some CPUs QEMU names the block, and not the instruction.
                Some(started) if Some(started.address) == hex(address) => started.is_rewound = true,
                _ => self.rewind(hex(address))?,
            }
        } else if let Some(start) = line.strip_prefix("start_code") {
            self.is_user_mode = true;
            hex(start.trim())
                .into_iter()
                .for_each(|address| self.assembler.program.load_first_at(address));
        } else if line.starts_with("Linking TBs") {
            return Err(refusal(
                "QEMU chained its blocks, so most are not in the log; log with -d in_asm,exec,nochain",
            ));
        }
        Ok(())
    }

    fn list(&mut self, address: Option<u64>, rest: &str) {
        let (Some(Listing { code, addresses }), Some(address)) = (&mut self.listing, address)
        else {
            return;
        };
        let follows =
            addresses.first().is_none_or(|&first| first.wrapping_add(code.len() as u64) == address);
        if follows && addresses.len() < LONGEST_BLOCK && code.len() < LONGEST_BLOCK * 15 {
            units(rest).take(16).for_each(|(unit, size)| code.extend(&unit.to_le_bytes()[..size]));
            // The rest of a long instruction is on a line with no disassembly.
            if addresses.is_empty() || rest.trim().contains("  ") {
                addresses.push(address);
            }
        }
    }

    fn end_listing(&mut self) {
        if let Some(listing) = self.listing.take().filter(|listing| !listing.code.is_empty())
            && self.listed.len() < MAX_CPUS as usize
        {
            self.listed.insert(listing.addresses[0], listing);
        }
    }

    fn listed_as(&self, started: &Started) -> Option<&(u32, Vec<u64>)> {
        self.translations
            .get(&started.host)
            .filter(|(_, addresses)| addresses[0] == started.address)
    }

    /// The last block has run, and `next` follows it.
    fn commit(&mut self, next: Option<&Started>) -> io::Result<()> {
        if let Some(started) = self.started.as_ref().filter(|started| started.is_rewound) {
            let is_inside = |address: &u64| match self.listed_as(started) {
                Some((_, all)) => all.contains(address),
                None => address.wrapping_sub(started.address) < USUAL_BLOCK_BYTES,
            };
            return self.rewind(next.map(|next| next.address).filter(is_inside));
        }
        let Some(started) = self.started.take() else { return Ok(()) };
        self.assembler.turn_to(started.cpu)?;
        match self.listed_as(&started) {
            Some(&(id, _)) => self.assembler.run(Step::Run(id)),
            None => {
                self.lacks_listings = true;
                self.assembler.run_towards(started.address, next.map(|next| next.address))
            }
        }
    }

    /// The last block has run only up to `address`.
    fn rewind(&mut self, address: Option<u64>) -> io::Result<()> {
        let (Some(started), Some(address)) = (self.started.take(), address) else { return Ok(()) };
        self.assembler.turn_to(started.cpu)?;
        let cut = self
            .listed_as(&started)
            .map(|(id, all)| (*id, all.partition_point(|&start| start < address)));
        match cut {
            _ if address == started.address => Ok(()),
            Some((id, ran)) => self.assembler.run(Step::Cut(id, (ran % LONGEST_BLOCK) as u32)),
            None => self.assembler.run_towards(started.address, Some(address)),
        }
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.commit(None)
    }
}

pub(super) fn read(input: &mut impl BufRead, binaries: &[Arc<Binary>], write: Write) -> Reading {
    let mut reader = Reader::new(Assembler::new(program_of(None, binaries)?)?);
    let (rest, is_cut) = lines::for_each(input, &mut |line| {
        reader.take(line)?;
        reader.assembler.pass_on(write)
    })?;
    if is_step(&rest) {
        reader.take(&rest)?;
    }
    reader.finish()?;
    if reader.lacks_listings {
        write(&Caveat::BlockEndsUnknown.into())?;
    }
    let is_cut = is_cut || (rest.starts_with("Tra") || rest.starts_with("0x")) && !is_step(&rest);
    let is_user_mode = reader.is_user_mode
        || binaries.first().is_some_and(|binary| binary.has_section(".note.ABI-tag"));
    Ok((reader.assembler, Summary { is_user_mode, is_cut }))
}
