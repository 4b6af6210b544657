//! Error codes, and the words for each thread's last failure.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use coreglass_linux::error_text;
use coreglass_linux::procfs::Procfs;

use crate::{Registry, entries};

pub const REFUSED: c_int = -3;
pub const NOT_NUMA: c_int = -4;
pub const ALREADY_STARTED: c_int = -5;
pub const STOP_BEFORE_START: c_int = -6;
pub const NOT_SUPPORTED: c_int = -7;
pub const NO_READ_SAMPLING: c_int = -9;
pub const NO_WRITE_SAMPLING: c_int = -10;
const PFM: c_int = -11;
pub const READ: c_int = -12;

thread_local! {
    static LAST: Cell<Option<(c_int, &'static CStr)>> = const { Cell::new(None) };
}

pub struct Failure {
    code: c_int,
    errno: Option<c_int>,
    cause: Option<String>,
}

impl From<c_int> for Failure {
    fn from(code: c_int) -> Self {
        Self { code, errno: None, cause: None }
    }
}

impl Failure {
    pub fn new(code: c_int, cause: String) -> Self {
        Self { code, errno: None, cause: Some(cause) }
    }

    /// The interface has no code for a wrong argument, so it gets that of the call which would fail.
    pub fn invalid(cause: String) -> Self {
        Self { errno: Some(libc::EINVAL), ..Self::new(REFUSED, cause) }
    }

    /// `most_paranoid` is the highest `perf_event_paranoid` that allows the action.
    pub fn refused(action: &str, error: &io::Error, most_paranoid: i64) -> Self {
        let paranoid = Procfs::default().sysctl("kernel/perf_event_paranoid");
        let hint = match (error.raw_os_error(), paranoid) {
            (Some(libc::EACCES), Some(level)) if level > most_paranoid => {
                format!("; kernel.perf_event_paranoid is {level}, and this needs {most_paranoid}")
            }
            (Some(libc::EPERM), _) => "; ulimit -l or a seccomp filter may be the cause".into(),
            _ => String::new(),
        };
        let cause = format!("cannot {action}: {}{hint}", error_text(error));
        Self { errno: error.raw_os_error(), ..Self::new(REFUSED, cause) }
    }
}

/// Callers keep messages and never free them, so each is stored once, for good.
fn lasting(cause: &str) -> Option<&'static CStr> {
    static MESSAGES: Registry<CString, &'static CStr> = Registry::new();
    let message = CString::new(format!("libnumap: {cause}")).ok()?;
    let leaked = |message: &CString| &*Box::leak(message.clone().into_boxed_c_str());
    Some(entries(&MESSAGES).entry(message).or_insert_with_key(leaked))
}

/// Runs the body of an exported function. A panic would otherwise abort the caller.
pub fn status(body: impl FnOnce() -> Result<(), Failure>) -> c_int {
    let failed = |_| Err(Failure::new(READ, "an internal error; please report it".into()));
    let Err(Failure { code, errno, cause }) =
        catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(failed)
    else {
        return 0;
    };
    LAST.set(cause.and_then(|cause| Some((code, lasting(&cause)?))));
    if let Some(errno) = errno {
        // SAFETY: the C library gives the address of this thread's own variable.
        unsafe { *libc::__errno_location() = errno };
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn numap_error_message(error: c_int) -> *const c_char {
    let message = match (error, LAST.get()) {
        (_, Some((code, message))) if code == error => message,
        (0, _) => c"libnumap: no error",
        (REFUSED, _) => c"libnumap: error when calling perf_event_open",
        (NOT_NUMA, _) => c"libnumap: the NUMA nodes cannot be described",
        (ALREADY_STARTED, _) => c"libnumap: start called again before stop",
        (STOP_BEFORE_START, _) => c"libnumap: stop called before start",
        (NOT_SUPPORTED, _) => c"libnumap: architecture not supported",
        (NO_READ_SAMPLING, _) => c"libnumap: read sampling not supported on this architecture",
        (NO_WRITE_SAMPLING, _) => c"libnumap: write sampling not supported on this architecture",
        (PFM, _) => c"libnumap: libpfm failed",
        (READ, _) => c"libnumap: a counter or a ring cannot be read",
        _ => c"libnumap: unknown error",
    };
    message.as_ptr()
}
