//! The buffer that the kernel writes an event's records into.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use super::PerfEvent;
use super::abi::control::{
    AUX_HEAD, AUX_OFFSET, AUX_SIZE, AUX_TAIL, CAPABILITIES, DATA_HEAD, DATA_TAIL, TIME_SCALE,
    TIME_ZERO,
};
use super::abi::record::HEADER_SIZE;

/// An event with its mapped ring. The kernel drops new records rather than overwrite unread ones.
pub struct Ring {
    event: PerfEvent,
    /// Where hardware writes a trace of its own.
    aux: Option<MmapRaw>,
    mapping: MmapRaw,
    size: usize,
    /// Holds a record that wraps round the end.
    joined: Vec<u8>,
}

impl Ring {
    /// Maps `size` bytes, which must be a power of two and at least a page.
    pub fn map(event: PerfEvent, size: usize) -> io::Result<Self> {
        let length = size + crate::system::page_size();
        let mapping = MmapOptions::new().len(length).map_raw(event.as_fd().as_raw_fd())?;
        Ok(Self { event, aux: None, mapping, size, joined: Vec::new() })
    }

    /// Adds an AUX area of `size` bytes, which must be a power of two and at least two pages.
    pub fn with_aux(self, size: usize) -> io::Result<Self> {
        self.add_aux(size, |options, descriptor| options.map_raw(descriptor))
    }

    /// Adds one that the hardware overwrites, for [`Self::copy_aux`]. A page is enough.
    pub fn with_overwritten_aux(self, size: usize) -> io::Result<Self> {
        self.add_aux(size, |options, descriptor| options.map_raw_read_only(descriptor))
    }

    fn add_aux(
        mut self,
        size: usize,
        map: impl Fn(&MmapOptions, RawFd) -> io::Result<MmapRaw>,
    ) -> io::Result<Self> {
        let offset = self.mapping.len() as u64;
        self.control(AUX_OFFSET).store(offset, Ordering::Release);
        self.control(AUX_SIZE).store(size as u64, Ordering::Release);
        self.aux =
            Some(map(MmapOptions::new().offset(offset).len(size), self.event.as_fd().as_raw_fd())?);
        Ok(self)
    }

    /// All that an overwritten AUX area holds, oldest byte first. Its events must be switched off.
    pub fn copy_aux(&self) -> Vec<u8> {
        let Some(aux) = &self.aux else { return Vec::new() };
        let head = self.control(AUX_HEAD).load(Ordering::Acquire) as usize % aux.len();
        // SAFETY: it is the whole area, which nothing writes to while the events are off.
        let (newer, older) =
            unsafe { std::slice::from_raw_parts(aux.as_ptr(), aux.len()) }.split_at(head);
        // The head does not count its rounds, but the area starts as zeros.
        let has_wrapped = older.iter().any(|&byte| byte != 0);
        [if has_wrapped { older } else { &[] }, newer].concat()
    }

    /// The zero, multiplier and shift that turn the time-stamp counter into the records' times.
    pub fn time_conversion(&self) -> Option<(u64, u32, u32)> {
        const HAS_TIME_ZERO: u64 = 1 << 4;
        let [capabilities, scale, zero] = [CAPABILITIES, TIME_SCALE, TIME_ZERO]
            .map(|offset| self.control(offset).load(Ordering::Acquire));
        (capabilities & HAS_TIME_ZERO != 0).then_some((
            zero,
            (scale >> 32) as u32,
            (scale >> 16) as u16 as u32,
        ))
    }

    /// The event that it belongs to.
    pub fn event(&self) -> &PerfEvent {
        &self.event
    }

    /// Takes what waits in the AUX area, if there is one.
    pub fn take_aux(&mut self) -> Vec<u8> {
        let Some(aux) = &self.aux else { return Vec::new() };
        let head = self.control(AUX_HEAD).load(Ordering::Acquire);
        let tail = self.control(AUX_TAIL).load(Ordering::Relaxed);
        let (offset, length) =
            (tail as usize % aux.len(), (head.wrapping_sub(tail) as usize).min(aux.len()));
        let before_end = length.min(aux.len() - offset);
        // SAFETY: both ranges are inside the area, and between the tail and the head, which the
        // hardware leaves alone until the tail has passed them.
        let bytes = unsafe {
            let first = std::slice::from_raw_parts(aux.as_ptr().add(offset), before_end);
            [first, std::slice::from_raw_parts(aux.as_ptr(), length - before_end)].concat()
        };
        self.control(AUX_TAIL).store(head, Ordering::Release);
        bytes
    }

    /// How many bytes of records it holds at most.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Passes on each waiting record, header included, and gives how many bytes were waiting.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u8])) -> usize {
        let mut joined = std::mem::take(&mut self.joined);
        let head = self.control(DATA_HEAD).load(Ordering::Acquire);
        let first = self.control(DATA_TAIL).load(Ordering::Relaxed);
        let mut tail = first;
        while tail < head {
            // Records are 8-byte aligned, so a header never wraps.
            let offset = tail as usize % self.size;
            let header = self.unread(offset, HEADER_SIZE);
            let length = usize::from(u16::from_ne_bytes([header[6], header[7]]));
            if length < HEADER_SIZE || length as u64 > head - tail {
                break;
            }
            let before_end = length.min(self.size - offset);
            if before_end == length {
                visit(self.unread(offset, length));
            } else {
                joined.clear();
                joined.extend_from_slice(self.unread(offset, before_end));
                joined.extend_from_slice(self.unread(0, length - before_end));
                visit(&joined);
            }
            tail += length as u64;
            // Freed one by one, because this thread may lose the CPU for long at any point.
            self.control(DATA_TAIL).store(tail, Ordering::Release);
        }
        self.control(DATA_TAIL).store(head, Ordering::Release);
        self.joined = joined;
        (head - first) as usize
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: all offsets are aligned and inside the control page, which lives as long as
        // `self`, and the kernel accesses these words atomically.
        unsafe { AtomicU64::from_ptr(self.mapping.as_mut_ptr().add(offset).cast()) }
    }

    fn unread(&self, offset: usize, length: usize) -> &[u8] {
        assert!(offset + length <= self.size, "a read past the ring's end");
        let data = self.mapping.len() - self.size;
        // SAFETY: the range is inside the mapping, and `drain` asks only for bytes between the tail
        // and the head, which the kernel leaves alone until the tail has passed them.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(data + offset), length) }
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
