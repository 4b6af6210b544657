//! A copy of this process that does one job, and that nothing aimed at this process reaches.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;

use rustix::process::{Pid, WaitOptions};

use crate::checked;
use crate::procfs::Procfs;

/// A child that runs a function of ours.
pub struct Offshoot(Pid);

impl Offshoot {
    /// Forks. The child runs `job` and exits. It has a session of its own, every signal blocked,
    /// and no descriptor of ours but `kept`, so that it holds no terminal, pipe or lock open.
    ///
    /// Only the calling thread is copied, so `job` must take no lock that another thread may hold,
    /// other than the allocator's, which the C library takes care of.
    pub fn start(name: &CStr, kept: RawFd, job: impl FnOnce()) -> io::Result<Self> {
        // SAFETY: the child never returns or unwinds into the code that it was copied from, so
        // nothing there is dropped twice or uses a descriptor that is closed here.
        let pid = crate::signals::while_blocked(|| unsafe {
            let pid = checked(libc::fork())?;
            if pid == 0 {
                libc::setsid();
                rename(name);
                let _ = replace_command_line(name);
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
                for descriptor in Procfs::default().own_descriptors() {
                    match descriptor as RawFd {
                        descriptor if descriptor == kept || descriptor == null => {}
                        standard @ ..3 => _ = libc::dup2(null, standard),
                        other => _ = libc::close(other),
                    }
                }
                libc::chdir(c"/".as_ptr());
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
                libc::_exit(outcome.is_err().into());
            }
            io::Result::Ok(pid)
        })?;
        Pid::from_raw(pid).map(Self).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Waits for its end.
    pub fn reap(self) {
        // It fails only if the program that we are part of has collected it.
        let _ = rustix::io::retry_on_intr(|| {
            rustix::process::waitpid(Some(self.0), WaitOptions::empty())
        });
    }
}

/// Sets the name that `ps` shows for the calling thread.
pub fn rename(name: &CStr) {
    // It fails only for a bad pointer.
    let _ = rustix::thread::set_name(name);
}

/// Overwrites the command line that a copy has from its parent, so that `pkill -f` tells them apart.
fn replace_command_line(name: &CStr) -> Option<()> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    // Fields 48 and 49 are where it starts and ends. The name in brackets is field 2.
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').skip(45).map(str::parse::<u64>);
    let (start, end) = (fields.next()?.ok()?, fields.next()?.ok()?);
    let length = (end - start) as usize;
    let mut line = Vec::from_iter(name.to_bytes().iter().copied().take(length.checked_sub(1)?));
    line.resize(length, 0);
    let memory = std::fs::File::options().write(true).open("/proc/self/mem").ok()?;
    std::os::unix::fs::FileExt::write_all_at(&memory, &line, start).ok()
}

/// Runs `helper` on a thread of its own during `job`, and then waits for it to end.
///
/// An offshoot cannot use the standard library's threads. Those take a lock as they start and
/// end, which is held for ever if another thread had it at the fork.
pub fn with_helper<F: FnOnce() + Send, T>(helper: F, job: impl FnOnce() -> T) -> io::Result<T> {
    extern "C" fn start<F: FnOnce()>(helper: *mut libc::c_void) -> *mut libc::c_void {
        // SAFETY: it is the option below, which nothing else touches until this thread is joined.
        if let Some(helper) = unsafe { &mut *helper.cast::<Option<F>>() }.take() {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(helper));
        }
        std::ptr::null_mut()
    }
    let mut helper = Some(helper);
    // SAFETY: all zeros is a valid value of both types, the attributes are initialised before they
    // are used, and the thread is joined before `helper` is dropped, also after a panic.
    unsafe {
        let (mut thread, mut attributes) = std::mem::zeroed();
        libc::pthread_attr_init(&raw mut attributes);
        libc::pthread_attr_setstacksize(&raw mut attributes, 256 << 10);
        let error = libc::pthread_create(
            &raw mut thread,
            &raw const attributes,
            start::<F>,
            (&raw mut helper).cast(),
        );
        libc::pthread_attr_destroy(&raw mut attributes);
        if error != 0 {
            return Err(io::Error::from_raw_os_error(error));
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
        libc::pthread_join(thread, std::ptr::null_mut());
        Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }
}
