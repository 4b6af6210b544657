//! Memory that is shared with another process, which may change any of it at any time.
//!
//! No reference to plain bytes is ever handed out. An offset outside the mapping panics.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::{MmapRaw, UncheckedAdvice};
use rustix::thread::futex::{self, Flags};

/// What the kernel writes into the word of [`SharedMemory::vouch_during`] if the thread dies.
pub const OWNER_DIED: u32 = libc::FUTEX_OWNER_DIED;

/// A file that lives in memory and has no path. Programs that we start do not inherit it.
pub fn memory_file(name: &str) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// A file, mapped for reading and writing.
pub struct SharedMemory(MmapRaw);

impl SharedMemory {
    /// Maps all of the file, which can then be closed.
    pub fn map(file: &File) -> io::Result<Self> {
        MmapRaw::map_raw(file).map(Self)
    }

    /// Zeroed memory, for code in this process that is as little trusted as another's.
    pub fn anonymous(length: usize) -> io::Result<Self> {
        Ok(Self(memmap2::MmapMut::map_anon(length)?.into()))
    }

    /// Its first byte.
    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    #[inline]
    fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset.checked_add(length).is_some_and(|end| end <= self.0.len()));
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    /// The aligned 32-bit word at `offset`.
    #[inline]
    pub fn half(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: it is aligned, inside the mapping, and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.pointer(offset, 4).cast()) }
    }

    /// The aligned 64-bit word at `offset`.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: it is aligned, inside the mapping, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, 8).cast()) }
    }

    /// Appends a copy of `range` to `out`.
    pub fn read(&self, range: Range<usize>, out: &mut Vec<u8>) {
        let length = range.len();
        out.reserve(length);
        // SAFETY: both ranges are valid and apart. Any byte is a valid `u8`, so a write by the
        // other process in mid-copy gives wrong data and nothing worse.
        unsafe {
            self.pointer(range.start, length).copy_to(out.as_mut_ptr().add(out.len()), length);
            out.set_len(out.len() + length);
        }
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the mapping, which `bytes` cannot be.
        unsafe { self.pointer(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Gives memory to the pages of `range` now, if the kernel can.
    pub fn populate(&self, range: Range<usize>) {
        let length = range.end.min(self.0.len()).saturating_sub(range.start);
        let _ = self.0.advise_range(memmap2::Advice::PopulateWrite, range.start, length);
    }

    /// Gives whole pages back to the system. They then read as zeros.
    pub fn release(&self, range: Range<usize>) -> io::Result<()> {
        // SAFETY: nothing here relies on the bytes staying as they are.
        unsafe { self.0.unchecked_advise_range(UncheckedAdvice::Remove, range.start, range.len()) }
    }

    /// Sleeps until [`Self::wake`], unless the word differs from `value`. It may return early.
    pub fn wait_while(&self, offset: usize, value: u32) {
        let _ = futex::wait(self.half(offset), Flags::empty(), value, None);
    }

    /// Wakes one thread, of any process, that sleeps on the word.
    pub fn wake(&self, offset: usize) {
        // It fails only for a bad address.
        let _ = futex::wake(self.half(offset), Flags::empty(), 1);
    }

    /// Runs `work`. The word becomes [`OWNER_DIED`] once that is over, even if this thread is killed.
    ///
    /// This takes over the thread's list of robust mutexes for good, so the thread must use none.
    pub fn vouch_during(&self, offset: usize, work: impl FnOnce()) {
        #[repr(C)]
        struct RobustList {
            first: *const Self,
            distance_to_word: isize,
            pending: *const AtomicU32,
        }
        struct Unregister<'a>(&'a AtomicU32);
        impl Drop for Unregister<'_> {
            fn drop(&mut self) {
                self.0.store(OWNER_DIED, Ordering::SeqCst);
                register(std::ptr::null());
            }
        }
        fn register(list: *const RobustList) {
            // SAFETY: the kernel only notes the address, and reads it when the thread ends.
            // `Unregister` withdraws it before the list goes out of scope.
            unsafe { libc::syscall(libc::SYS_set_robust_list, list, size_of::<RobustList>()) };
        }

        let word = self.half(offset);
        word.store(crate::system::thread_id(), Ordering::SeqCst);
        // An empty list points to itself. The kernel treats the pending entry like any other.
        let mut list = RobustList { first: std::ptr::null(), distance_to_word: 0, pending: word };
        list.first = &raw const list;
        let _unregister = Unregister(word);
        register(&raw const list);
        work();
    }
}
