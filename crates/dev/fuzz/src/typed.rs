//! What people type: values of flags, QEMU commands and keys.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use coreglass_guest::qemu::command::Command;
use coreglass_memory::caches::Geometry;
use coreglass_model::units::{parse_duration, parse_percent, parse_size};
use coreglass_perf::convert::Filter;

pub fn values(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = (parse_duration(&text), parse_size(&text), parse_percent(&text));
    let _ = text.parse::<Geometry>();
    Filter::parse_all(&text).iter().for_each(|filter| drop(filter.to_string()));
    coreglass_watch::screen::keys::parse(bytes);
}

pub fn qemu_command(bytes: &[u8]) {
    let words = bytes.split(|&byte| byte == b' ').map(OsStr::from_bytes).map(OsString::from);
    let command = Command::new(&Vec::from_iter(words));
    let _ = (Command::arch(&command.name()), command.with(&[], true), command.has_one_thread());
    for is_system in [false, true] {
        command.images(is_system);
        command.counting(is_system);
        command.obstacle(is_system, true);
    }
}
