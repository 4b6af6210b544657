//! Numbers and layouts of `perf_event_open(2)`, which perf.data files use too.
// Each constant has the kernel's name less its prefix; the manual page documents them.
#![allow(missing_docs)]

use bytemuck::{Pod, Zeroable};

/// `perf_event_attr`, as of Linux 5.13. Older kernels take it while the fields they lack are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Attr {
    pub kind: u32,
    pub size: u32,
    pub config: u64,
    /// A frequency if [`flag::FREQ`] is set.
    pub period: u64,
    pub sample_type: u64,
    pub read_format: u64,
    pub flags: u64,
    pub wakeup: u32,
    pub bp_type: u32,
    pub config1: u64,
    pub config2: u64,
    pub branch_sample_type: u64,
    pub sample_regs_user: u64,
    pub sample_stack_user: u32,
    pub clockid: i32,
    pub sample_regs_intr: u64,
    pub aux_watermark: u32,
    pub sample_max_stack: u16,
    pub reserved_2: u16,
    pub aux_sample_size: u32,
    pub reserved_3: u32,
    pub sig_data: u64,
}

impl Attr {
    /// Reads a stored attribute of any version: missing fields are zero and newer ones ignored.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut attr = Self::default();
        let known = bytes.len().min(size_of::<Self>());
        bytemuck::bytes_of_mut(&mut attr)[..known].copy_from_slice(&bytes[..known]);
        attr
    }

    pub fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    /// The skid that is asked for, from 0 (any) to 3 (none).
    pub fn precision(&self) -> u64 {
        self.flags >> flag::PRECISE_SHIFT & 3
    }
}

pub mod kind {
    pub const HARDWARE: u32 = 0;
    pub const SOFTWARE: u32 = 1;
    pub const TRACEPOINT: u32 = 2;
    pub const BREAKPOINT: u32 = 5;
}

pub mod config {
    pub const HW_CPU_CYCLES: u64 = 0;
    pub const HW_INSTRUCTIONS: u64 = 1;
    pub const HW_REF_CPU_CYCLES: u64 = 9;
    pub const SW_CPU_CLOCK: u64 = 0;
    pub const SW_TASK_CLOCK: u64 = 1;
    pub const SW_CONTEXT_SWITCHES: u64 = 3;
    pub const SW_DUMMY: u64 = 9;
    /// On hybrid CPUs the upper half of a hardware event's config names its PMU.
    pub const PMU_TYPE_SHIFT: u32 = 32;
}

pub mod flag {
    pub const DISABLED: u64 = 1 << 0;
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const EXCLUDE_HV: u64 = 1 << 6;
    pub const EXCLUDE_IDLE: u64 = 1 << 7;
    pub const MMAP: u64 = 1 << 8;
    pub const COMM: u64 = 1 << 9;
    pub const FREQ: u64 = 1 << 10;
    pub const ENABLE_ON_EXEC: u64 = 1 << 12;
    pub const TASK: u64 = 1 << 13;
    pub const WATERMARK: u64 = 1 << 14;
    pub const PRECISE_SHIFT: u32 = 15;
    pub const MMAP_DATA: u64 = 1 << 17;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const EXCLUDE_GUEST: u64 = 1 << 20;
    pub const EXCLUDE_CALLCHAIN_KERNEL: u64 = 1 << 21;
    pub const EXCLUDE_CALLCHAIN_USER: u64 = 1 << 22;
    pub const MMAP2: u64 = 1 << 23;
    pub const COMM_EXEC: u64 = 1 << 24;
    pub const USE_CLOCKID: u64 = 1 << 25;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
    pub const BUILD_ID: u64 = 1 << 34;
    pub const REMOVE_ON_EXEC: u64 = 1 << 36;
}

pub mod sample {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const WEIGHT: u64 = 1 << 14;
    pub const DATA_SRC: u64 = 1 << 15;
    pub const IDENTIFIER: u64 = 1 << 16;
    pub const TRANSACTION: u64 = 1 << 17;
    pub const REGS_INTR: u64 = 1 << 18;
    pub const PHYS_ADDR: u64 = 1 << 19;
    pub const WEIGHT_STRUCT: u64 = 1 << 24;
}

pub mod branch {
    pub const CALL_STACK: u64 = 1 << 11;
    pub const HW_INDEX: u64 = 1 << 17;
    pub const COUNTERS: u64 = 1 << 19;
}

pub mod format {
    pub const TOTAL_TIME_ENABLED: u64 = 1 << 0;
    pub const TOTAL_TIME_RUNNING: u64 = 1 << 1;
    pub const ID: u64 = 1 << 2;
    pub const GROUP: u64 = 1 << 3;
    pub const LOST: u64 = 1 << 4;
}

pub mod record {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const THROTTLE: u32 = 5;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const AUX: u32 = 11;
    pub const ITRACE_START: u32 = 12;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    /// The highest kind that the kernel is known to write.
    pub const LAST_KNOWN: u32 = 21;
    pub const HEADER_SIZE: usize = 8;
}

pub mod misc {
    pub const CPUMODE_MASK: u16 = 7;
    pub const KERNEL: u16 = 1;
    pub const USER: u16 = 2;
    pub const MMAP_DATA: u16 = 1 << 13;
    pub const COMM_EXEC: u16 = 1 << 13;
    pub const FORK_EXEC: u16 = 1 << 13;
    pub const SWITCH_OUT: u16 = 1 << 13;
    pub const EXACT_IP: u16 = 1 << 14;
    pub const SWITCH_OUT_PREEMPT: u16 = 1 << 14;
    pub const MMAP_BUILD_ID: u16 = 1 << 14;
    pub const BUILD_ID_SIZE: u16 = 1 << 15;
}

/// Markers in a call chain, which say whose addresses follow.
pub mod context {
    pub const KERNEL: u64 = -128i64 as u64;
    pub const USER: u64 = -512i64 as u64;
    pub const MAX: u64 = -4095i64 as u64;
}

/// Flags of an AUX record.
pub mod aux {
    pub const TRUNCATED: u64 = 1;
    pub const PARTIAL: u64 = 4;
}

/// Offsets in a ring's first page, `perf_event_mmap_page`.
pub mod control {
    pub const CAPABILITIES: usize = 40;
    /// `pmc_width`, `time_shift` and `time_mult`.
    pub const TIME_SCALE: usize = 48;
    pub const TIME_ZERO: usize = 64;
    pub const DATA_HEAD: usize = 1024;
    pub const DATA_TAIL: usize = 1032;
    pub const DATA_OFFSET: usize = 1040;
    pub const DATA_SIZE: usize = 1048;
    pub const AUX_HEAD: usize = 1056;
    pub const AUX_TAIL: usize = 1064;
    pub const AUX_OFFSET: usize = 1072;
    pub const AUX_SIZE: usize = 1080;
}

pub const REGS_ABI_64: u64 = 2;
