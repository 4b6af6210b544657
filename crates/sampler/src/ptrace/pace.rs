//! Decides when a thread may run without being stopped at each system call.
//!
//! Following calls is what makes an interrupt harmless, but it slows a burst of them many times
//! over. On x86-64 an interrupted call can be repeated afterwards, which mends all except a transfer
//! that was cut short. So a thread in a burst runs free for a moment, unless it has ever made such
//! a transfer.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::RawRegisters;
use coreglass_model::units::MILLISECOND;

/// So many calls, each this soon after the one before, are a burst.
const BURST_CALLS: u32 = 24;
const BURST_GAP_NS: u64 = MILLISECOND;
const FREE_NS: u64 = 60 * MILLISECOND;
/// A pipe takes this much whole or not at all.
const INDIVISIBLE_BYTES: u64 = 4096;
const DEV_NULL: u64 = 0x103;

#[derive(Default)]
pub struct Pace {
    burst: u32,
    last_call_ns: u64,
    always_follow: bool,
    /// Ticks keep finding it at a call, although its time goes elsewhere.
    pub starved: bool,
    free_until_ns: Option<u64>,
}

impl Pace {
    pub fn is_free(&self) -> bool {
        self.free_until_ns.is_some()
    }

    /// Takes each call that is seen; `None` is one whose registers are unknown.
    pub fn note_call(
        &mut self,
        entry: Option<&RawRegisters>,
        tid: u32,
        procfs: &Procfs,
        now_ns: u64,
    ) {
        self.always_follow =
            self.always_follow || entry.is_none_or(|entry| can_be_cut_short(entry, tid, procfs));
        self.burst = if now_ns - self.last_call_ns <= BURST_GAP_NS { self.burst + 1 } else { 0 };
        self.last_call_ns = now_ns;
    }

    /// A followed call has ended.
    pub fn consider_freeing(&mut self, now_ns: u64) {
        if cfg!(target_arch = "x86_64")
            && (self.burst >= BURST_CALLS || self.starved)
            && !self.always_follow
        {
            (self.burst, self.starved, self.free_until_ns) = (0, false, Some(now_ns + FREE_NS));
        }
    }

    /// A free thread has been interrupted, so it can be followed again.
    pub fn consider_following(&mut self, now_ns: u64) {
        self.free_until_ns.take_if(|until_ns| self.always_follow || now_ns >= *until_ns);
    }
}

/// Whether an interrupt could make the call transfer less where its caller need not expect that.
fn can_be_cut_short(entry: &RawRegisters, tid: u32, procfs: &Procfs) -> bool {
    let large = |argument| entry.argument(argument) > INDIVISIBLE_BYTES;
    let file = |argument| {
        procfs.path(tid, &format!("fd/{}", entry.argument(argument) as u32)).metadata().ok()
    };
    let blocking_stream = |argument| {
        file(argument).is_some_and(|file| !file.is_file() && file.rdev() != DEV_NULL)
            && procfs
                .descriptor_flags(tid, entry.argument(argument) as u32)
                .is_none_or(|flags| flags & libc::O_NONBLOCK == 0)
    };
    match entry.call_number() {
        libc::SYS_read | libc::SYS_pread64 => {
            large(2) && file(0).is_some_and(|file| file.file_type().is_char_device())
        }
        libc::SYS_write | libc::SYS_sendto => large(2) && blocking_stream(0),
        libc::SYS_writev | libc::SYS_sendmsg | libc::SYS_sendmmsg => blocking_stream(0),
        libc::SYS_recvfrom => entry.argument(3) & libc::MSG_WAITALL as u64 != 0,
        libc::SYS_recvmsg => entry.argument(2) & libc::MSG_WAITALL as u64 != 0,
        libc::SYS_getrandom => large(1),
        libc::SYS_splice | libc::SYS_vmsplice | libc::SYS_copy_file_range | SENDFILE => true,
        _ => false,
    }
}

/// The libc crate has no name for it on AArch64.
const SENDFILE: i64 = if cfg!(target_arch = "aarch64") { 71 } else { 40 };
