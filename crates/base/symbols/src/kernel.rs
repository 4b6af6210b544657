//! Names of a kernel's functions, from the running one or from its System.map.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use coreglass_linux::procfs::Procfs;
use coreglass_model::event::Function;

use crate::demangle::{identity, readable_name};

/// The list gives no sizes, and past this an address is more likely in unlisted code.
const MAX_FUNCTION_SIZE: u64 = 256 << 10;

/// The functions of `/proc/kallsyms`, or of a file like it.
#[derive(Default)]
pub struct KernelSymbols {
    /// Each function's address and where its name is in `names`, in order of address.
    functions: Vec<(u64, std::ops::Range<u32>)>,
    names: Vec<u8>,
}

impl KernelSymbols {
    /// Reads the list, which takes the kernel a tenth of a second or so to produce.
    pub fn load(procfs: &Procfs) -> io::Result<Self> {
        Self::read(kallsyms(procfs)?)
    }

    /// Reads lines of an address, a type and a name, as `nm` writes them.
    pub fn read(list: impl BufRead) -> io::Result<Self> {
        let mut symbols = Self::default();
        for_each_function(list, |address, name| {
            let start = symbols.names.len() as u32;
            symbols.names.extend_from_slice(name.as_bytes());
            symbols.functions.push((address, start..symbols.names.len() as u32));
            true
        })?;
        symbols.functions.sort_by_key(|&(address, _)| address);
        Ok(symbols)
    }

    /// Where the functions start, in order.
    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.functions.iter().map(|&(start, _)| start)
    }

    /// The function that holds `address`, in no module.
    pub fn find(&self, address: u64) -> Option<Function> {
        let next = self.functions.partition_point(|&(start, _)| start <= address);
        let (start, name) = self.functions.get(next.checked_sub(1)?)?;
        let gap = self.functions.get(next).map_or(u64::MAX, |(end, _)| end - start);
        let size = gap.min(MAX_FUNCTION_SIZE);
        let raw = &self.names[name.start as usize..name.end as usize];
        (address - start < size).then(|| Function {
            start: *start,
            size,
            name: readable_name(raw),
            identity: Some(identity(&String::from_utf8_lossy(raw), *start, true, None)),
            ..Function::default()
        })
    }
}

/// The address of one of the first symbols, such as `_text`, which differs from boot to boot.
pub fn address_of(procfs: &Procfs, wanted: &str) -> io::Result<Option<u64>> {
    let (mut found, mut seen) = (None, 0);
    for_each_function(kallsyms(procfs)?, |address, name| {
        found = (name == wanted).then_some(address);
        seen += 1;
        found.is_none() && seen < 100
    })?;
    Ok(found)
}

fn kallsyms(procfs: &Procfs) -> io::Result<impl BufRead> {
    File::open(procfs.0.join("kallsyms")).map(BufReader::new)
}

/// Goes on while `visit` gives true.
fn for_each_function(
    mut list: impl BufRead,
    mut visit: impl FnMut(u64, &str) -> bool,
) -> io::Result<()> {
    let mut line = String::new();
    while list.read_line(&mut line)? > 0 {
        let mut words = line.split_ascii_whitespace();
        if let (Some(address), Some("t" | "T" | "w" | "W"), Some(name)) =
            (words.next(), words.next(), words.next())
        {
            match u64::from_str_radix(address, 16) {
                Ok(0) => {
                    return Err(io::Error::other("kernel.kptr_restrict hides their addresses"));
                }
                Ok(address) if !visit(address, name) => break,
                _ => {}
            }
        }
        line.clear();
    }
    Ok(())
}
