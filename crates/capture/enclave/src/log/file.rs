//! The log that the hook writes by itself, when it is preloaded with no recorder.

use std::io::{self, Read};

use coreglass_model::bytes::Cursor;
use coreglass_model::caveat::Caveat;
use coreglass_model::crossing::Position;
use coreglass_model::event::{Event, Finish, Session};
use coreglass_model::units::SECOND;
use coreglass_recorder::chunks::{CHUNK_SIZE, chunk, header};

use super::decoder::Decoder;
use super::notes::Note;

/// Its first bytes.
pub const MAGIC: &[u8] = b"COREGLOG";

/// Turns the log into a recording's events.
pub fn import(
    mut file: impl Read,
    write: &mut dyn FnMut(&Event) -> io::Result<()>,
) -> io::Result<()> {
    let mut next_block = || {
        let mut bytes = Vec::with_capacity(CHUNK_SIZE);
        file.by_ref().take(CHUNK_SIZE as u64).read_to_end(&mut bytes).map(|_| bytes)
    };
    let (first, mut block) = (next_block()?, next_block()?);
    let process = contents(&block).and_then(|(_, bytes)| Note::read(&mut Cursor(bytes)));
    let Some(process) = process.filter(Note::is_process) else {
        return Err(io::Error::other("it is an enclave log that ends before its first entry"));
    };
    let mut decoder = Decoder::default();
    decoder.window_ns.start = process.time_ns;
    let session = Session {
        recorder: "coreglass's enclave hook".into(),
        started_unix_ns: process.number(1).checked_mul(SECOND),
        target: process.texts[0].clone(),
        ..Session::default()
    };
    write(&session.into())?;
    let mut is_cut = false;
    while let Some((stream, bytes)) = contents(&block) {
        decoder.read(stream, &mut Position::default(), bytes);
        decoder.take_events().iter().try_for_each(&mut *write)?;
        is_cut = block.len() < CHUNK_SIZE;
        block = next_block()?;
    }
    decoder.count_dropped(Cursor(&first[header::DROPPED..]).u64().unwrap_or(0));
    decoder.take_events().iter().try_for_each(&mut *write)?;
    if is_cut || !decoder.has_end() {
        write(&Caveat::EnclaveLogUnclosed.into())?;
    }
    write(&Finish { time_ns: decoder.latest_ns, ..Finish::default() }.into())
}

/// A chunk's stream, and its bytes as far as they are there.
fn contents(block: &[u8]) -> Option<(u32, &[u8])> {
    let field = |offset| Cursor(block.get(offset..)?).u32();
    let bytes = block.get(chunk::BYTES..)?;
    Some((field(chunk::STREAM)?, &bytes[..bytes.len().min(field(chunk::USED)? as usize)]))
}
