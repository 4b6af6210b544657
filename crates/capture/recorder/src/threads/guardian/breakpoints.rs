//! The `int3` instructions that a debugger has planted in one address space.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use coreglass_linux::memory;
use coreglass_linux::procfs::Procfs;

const INT3: u8 = 0xcc;

/// It reaches code that the process itself may not write.
pub fn open_memory(procfs: &Procfs, tid: u32) -> io::Result<File> {
    File::options().read(true).write(true).open(procfs.path(tid, "mem"))
}

/// By address, the byte that each has replaced and whether it is still planted. One that has been
/// lifted is remembered, as a thread may have run into it just before.
#[derive(Default)]
pub struct Breakpoints(BTreeMap<u64, (u8, bool)>);

impl Breakpoints {
    pub fn were_ever_set(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn set(&mut self, memory: &File, address: u64, is_set: bool) -> io::Result<()> {
        match (self.0.get_mut(&address), is_set) {
            (Some((byte, is_planted @ true)), false) => {
                *is_planted = false;
                put_back(memory, address, *byte)
            }
            (None | Some((_, false)), true) => {
                let mut byte = [0];
                memory.read_exact_at(&mut byte, address)?;
                memory.write_all_at(&[INT3], address)?;
                self.0.insert(address, (byte[0], true));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn lift_all(&mut self, memory: &File) {
        for (&address, (byte, is_planted)) in &mut self.0 {
            *is_planted = *is_planted && put_back(memory, address, *byte).is_err();
        }
    }

    /// Takes them out of the copy of the memory that a forked child has.
    pub fn wipe(&self, memory: &File) {
        // A library may have been unloaded.
        self.0.iter().for_each(|(&address, &(byte, _))| drop(put_back(memory, address, byte)));
    }

    /// If an `int3` at `address` was ours, whether it is still planted.
    pub fn explains_trap(&self, tid: u32, address: u64) -> Option<bool> {
        let &(_, is_planted) = self.0.get(&address)?;
        (is_planted || memory::read(tid, address, 1) != [INT3]).then_some(is_planted)
    }
}

/// Code that has been replaced since is left alone.
fn put_back(memory: &File, address: u64, byte: u8) -> io::Result<()> {
    let mut found = [0];
    memory.read_exact_at(&mut found, address)?;
    if found == [INT3] { memory.write_all_at(&[byte], address) } else { Ok(()) }
}
