//! Numbers as people read and type them.

/// Nanoseconds in a second.
pub const SECOND: u64 = 1_000_000_000;
/// Nanoseconds in a millisecond.
pub const MILLISECOND: u64 = 1_000_000;
/// Likewise.
pub const MICROSECOND: u64 = 1000;

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// `1 sample`, `2,000 samples`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// A fraction as a percentage that never rounds something to nothing.
pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.0005 { "<0.1%".into() } else { format!("{:.1}%", share * 100.0) }
}

/// Nanoseconds in the unit that suits them.
pub fn duration(ns: u64) -> String {
    match ns {
        0 => "0 s".into(),
        1..1_000 => format!("{ns} ns"),
        1_000..999_950 => format!("{:.1} us", ns as f64 / 1e3),
        999_950..999_950_000 => format!("{:.1} ms", ns as f64 / 1e6),
        _ => format!("{:.2} s", ns as f64 / 1e9),
    }
}

/// Bytes in the unit that suits them.
pub fn size(bytes: u64) -> String {
    match bytes {
        0..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{:.0} KiB", bytes as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / 1_048_576.0),
        _ => format!("{:.1} GiB", bytes as f64 / 1_073_741_824.0),
    }
}

/// Reads `4096`, `64K`, `1.5 GiB` or `200mb` as bytes. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    const EXAMPLES: &str = "write a size such as 512K, 100M or 2G";
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let shift = match text[number.len()..].to_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        unit => return Err(format!("\"{unit}\" is not a unit of size; {EXAMPLES}")),
    };
    let value: f64 = number.trim().parse().map_err(|_| format!("not a number; {EXAMPLES}"))?;
    let bytes = (value * (1u64 << shift) as f64).round();
    if (1.0..(1u64 << 62) as f64).contains(&bytes) {
        Ok(bytes as u64)
    } else {
        Err(format!("out of range; {EXAMPLES}"))
    }
}

/// Reads `2%` or `0.5 %` as a fraction. A bare number could be either, and so is refused, but for 0.
pub fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().strip_suffix('%').or(Some("0").filter(|&zero| zero == text.trim()));
    let value = number
        .and_then(|value| value.trim().parse().ok())
        .filter(|value| (0.0..1e9).contains(value));
    value.map(|percent: f64| percent / 100.0).ok_or("write a percentage, such as 2% or 0.5%")
}

/// Reads `1.5`, `1.5s`, `200ms` or `2 min` as nanoseconds. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<u64, String> {
    const EXAMPLES: &str = "write a time such as 2.5s, 300ms or 1min";
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit_ns = match text[number.len()..].to_lowercase().as_str() {
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" => MILLISECOND,
        "" | "s" | "sec" => SECOND,
        "m" | "min" => 60 * SECOND,
        "h" => 3600 * SECOND,
        unit => return Err(format!("\"{unit}\" is not a unit of time; {EXAMPLES}")),
    };
    let value: f64 = number.trim().parse().map_err(|_| format!("not a number; {EXAMPLES}"))?;
    let ns = (value * unit_ns as f64).round();
    // Half the range leaves room to add two times to a clock reading.
    if (0.0..(1u64 << 62) as f64).contains(&ns) {
        Ok(ns as u64)
    } else {
        Err("a time must be between 0 and 100 years".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, ms) in [("2", 2000), ("1.5s", 1500), (" 30 MS ", 30), ("1min", 60_000)] {
            assert_eq!(parse_duration(text), Ok(ms * MILLISECOND), "{text}");
        }
        for text in ["", "s", "1,5", "-1", "1e30", "inf", "3 weeks"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn numbers_are_written_for_people() {
        assert_eq!([0, 999, 1000, 1_234_567].map(grouped), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!([0.0, 0.0001, 0.5].map(percent), ["0.0%", "<0.1%", "50.0%"]);
        assert_eq!([999, 1500, 2 * SECOND].map(duration), ["999 ns", "1.5 us", "2.00 s"]);
    }
}
