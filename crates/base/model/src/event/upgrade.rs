//! Turns what a recording holds only in words into the values that everything else goes by.

use prost::Message;

use super::{Event, Malformed, ObjectKind};
use crate::caveat::Caveat;
use crate::units::parse_size;

/// The kind of a record that holds a caveat as a sentence.
pub const NOTICE: u64 = 13;

#[derive(Message)]
struct Notice {
    #[prost(string, tag = 1)]
    text: String,
}

pub fn notice(fields: &[u8]) -> Result<Caveat, Malformed> {
    Ok(Caveat::from_sentence(Notice::decode(fields)?.text))
}

/// An anonymous mapping may have its size only in its name, as in `anonymous 1.0 MiB at 0x7f00`.
#[inline]
pub fn complete(mut event: Event) -> Event {
    if let Event::Object(object) = &mut event
        && object.kind() == ObjectKind::Mapping
        && object.anonymous_bytes.is_none()
    {
        let parts = object.name.strip_prefix("anonymous ").and_then(|rest| rest.split_once(" at "));
        object.anonymous_bytes = parts.and_then(|(size, _)| parse_size(size).ok());
    }
    event
}
