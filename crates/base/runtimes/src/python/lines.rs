//! Decodes the table that gives a code object's line for each of its instructions.

/// For each stretch of instructions, the index past its last, and its line if it has one.
pub type Lines = Vec<(u32, Option<u32>)>;

/// Lays stretches end to end.
struct Builder {
    lines: Lines,
    end: u32,
    line: u32,
}

impl Builder {
    fn add(&mut self, instructions: u8, step: Option<i32>) {
        self.end = self.end.saturating_add(instructions.into());
        self.line = self.line.saturating_add_signed(step.unwrap_or(0));
        let line = step.map(|_| self.line).filter(|&line| line > 0);
        self.lines.pop_if(|(_, last)| *last == line);
        self.lines.push((self.end, line));
    }
}

pub fn decode(minor: u8, table: &[u8], first_line: u32) -> Lines {
    let mut builder = Builder { lines: Vec::new(), end: 0, line: first_line };
    if minor == 10 {
        // Pairs of a length in bytes and a step in lines.
        for &[bytes, step] in table.as_chunks().0 {
            let step = step.cast_signed();
            builder.add(bytes / 2, (step != i8::MIN).then_some(step.into()));
        }
        return builder.lines;
    }
    // Only an entry's first byte has its top bit set. It also has the entry's form and its length.
    for entry in table.chunk_by(|_, &next| next < 0x80) {
        let step = match entry[0] >> 3 & 15 {
            0..10 => Some(0),
            form @ 10..13 => Some(i32::from(form) - 10),
            13 | 14 => Some(signed_number(&entry[1..])),
            _ => None,
        };
        builder.add((entry[0] & 7) + 1, step);
    }
    builder.lines
}

/// Six bits to a byte, lowest first, with the sign in the lowest of all.
fn signed_number(bytes: &[u8]) -> i32 {
    let length = bytes.iter().take_while(|&byte| byte & 0x40 != 0).count() + 1;
    let digits = bytes.iter().take(length.min(5)).rev();
    let number = digits.fold(0, |number, &byte| number << 6 | i32::from(byte & 0x3f));
    if number & 1 == 1 { -(number >> 1) } else { number >> 1 }
}
