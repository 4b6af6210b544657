//! Reads the fields of a kernel's structures, as far as they are known.

use std::sync::Arc;

use coreglass_symbols::elf::Binary;

use super::description::Test;
use super::layout::{Condition, Field, Layout};
use super::shadow::Shadow;

const LONGEST_NAME: u64 = 64;

/// A store by the kernel, which the shadow already has.
#[derive(Clone, Copy)]
pub struct Store {
    pub address: u64,
    pub size: u64,
    pub value: u64,
}

impl Store {
    /// Where each field of this size starts that it may have changed. One store may cover several
    /// fields, or a part of one.
    pub fn starts(self, size: u64) -> impl Iterator<Item = u64> {
        (self.address - self.address % size..self.address.saturating_add(self.size))
            .step_by(size as usize)
    }

    /// Where each structure would be, if it has changed this field of one.
    pub fn owners(self, field: Option<Field>) -> impl Iterator<Item = u64> {
        field.into_iter().flat_map(move |field| {
            self.starts(field.size).map(move |start| start.wrapping_sub(field.offset))
        })
    }
}

pub struct Memory {
    pub binary: Arc<Binary>,
    pub layout: Layout,
    pub shadow: Shadow,
}

impl Memory {
    /// The mutex that a task waits on, if what it waits on is one.
    pub fn awaited(&self, task: u64) -> Option<u64> {
        self.read(task, self.layout.waits_on?)
            .filter(|&address| address != 0)?
            .checked_sub(self.layout.in_mutex)
    }

    /// A field of the structure at `whole`, or of the mutex that this waits on.
    pub fn read(&self, whole: u64, field: Field) -> Option<u64> {
        let start = if field.is_of_mutex { self.awaited(whole)? } else { whole };
        self.shadow.read(start.wrapping_add(field.offset), field.size)
    }

    /// The same for a field that may have had its value from the start.
    pub fn read_constant(&self, whole: u64, field: Field) -> Option<u64> {
        let start = whole.wrapping_add(field.offset);
        let in_file = self.binary.code(start..start.saturating_add(field.size));
        let initial =
            in_file.iter().rev().map(|&byte| u64::from(byte)).reduce(|high, low| high << 8 | low);
        self.read(whole, field).or(initial)
    }

    pub fn read_number(&self, whole: u64, field: Field) -> Option<i64> {
        let spare = if field.is_signed { 64 - 8 * field.size } else { 0 };
        Some((self.read(whole, field)? << spare) as i64 >> spare)
    }

    pub fn holds(&self, whole: u64, Condition(field, test): &Condition) -> bool {
        self.read(whole, *field).is_some_and(|value| match *test {
            Test::Is(wanted) => value == wanted,
            Test::Has(bits) => value & bits != 0,
            Test::In(ref variable) => variable.contains(&value),
            Test::Equals(offset) => Some(value) == self.read(whole, Field { offset, ..*field }),
            Test::At(offset) => value == whole.wrapping_add(offset),
        })
    }

    /// The text that a field is, or points to. There is none unless all of it is known.
    pub fn text(&self, whole: u64, field: Field) -> Option<String> {
        let start = if field.is_array {
            whole.wrapping_add(field.offset)
        } else {
            self.read(whole, field)?
        };
        let mut text = Vec::new();
        for address in (0..LONGEST_NAME).map(|index| start.wrapping_add(index)) {
            // Only the stores say what an array holds, but a pointer is mostly to a constant.
            let constant = || self.binary.code(address..address.saturating_add(1)).first().copied();
            let stored = self.shadow.read(address, 1).map(|byte| byte as u8);
            match stored.or_else(|| constant().filter(|_| !field.is_array && start != 0))? {
                0 => break,
                byte => text.push(byte),
            }
        }
        Some(String::from_utf8_lossy(&text).trim().to_owned()).filter(|text| !text.is_empty())
    }
}
