//! Reads the names of tracepoints from a file's *tracing data*, its copy of their formats.

use coreglass_model::bytes::Cursor;
use foldhash::HashMap;

const MAGIC: &[u8] = b"\x17\x08\x44tracing";

/// Each as `system:event`, by its number.
pub fn names(mut data: Cursor) -> Option<HashMap<u64, String>> {
    data.take(MAGIC.len() as u64).filter(|&magic| magic == MAGIC)?;
    let (_version, _byte_order_and_sizes) = (word(&mut data)?, data.take(6)?);
    // The formats of a ring's page and of an event's header.
    for _ in 0..2 {
        word(&mut data).and(sized(&mut data))?;
    }
    let mut names = HashMap::default();
    read_system("ftrace", &mut data, &mut names)?;
    for _ in 0..data.u32()? {
        read_system(&word(&mut data)?, &mut data, &mut names)?;
    }
    Some(names)
}

fn read_system(system: &str, data: &mut Cursor, names: &mut HashMap<u64, String>) -> Option<()> {
    for _ in 0..data.u32()? {
        let format = String::from_utf8_lossy(sized(data)?);
        let value = |key| format.lines().find_map(|line| line.strip_prefix(key));
        names.insert(value("ID: ")?.parse().ok()?, format!("{system}:{}", value("name: ")?));
    }
    Some(())
}

/// A short text that ends in a zero.
fn word(data: &mut Cursor) -> Option<String> {
    let length = data.0.iter().take(256).position(|&byte| byte == 0)?;
    Some(Cursor(data.take(length as u64 + 1)?).string())
}

fn sized<'a>(data: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let size = data.u64()?;
    data.take(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_is_named_after_its_system_and_a_cut_copy_gives_nothing() {
        let sized = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        let parts: [&[u8]; 9] = [
            MAGIC,
            b"0.6\0\0\x08\0\x10\0\0header_page\0",
            &sized("field: u64 timestamp;"),
            b"header_event\0",
            &sized(""),
            b"\0\0\0\0\x01\0\0\0sched\0",
            b"\x02\0\0\0",
            &sized("name: sched_switch\nID: 316\nformat:\n"),
            &sized("name: sched_waking\nID: 319\nformat:\n"),
        ];
        let data = parts.concat();
        let found = names(Cursor(&data)).unwrap();
        assert_eq!([&found[&316], &found[&319]], ["sched:sched_switch", "sched:sched_waking"]);
        assert!((0..data.len()).all(|length| names(Cursor(&data[..length])).is_none()));
    }
}
