//! The exported functions that set up, start, stop and end sampling.

use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coreglass_linux::system::{page_size, thread_id};
use coreglass_memory::events::Unit;
use coreglass_model::event::Arch;

use crate::error::{self, Failure};
use crate::measure::{Handler, MAX_THREADS, Sampling, key, with};
use crate::ring::Layout;
use crate::session::{Request, Session, method};
use crate::{Registry, entries};

const USUAL_REFRESH: c_int = 1000;
const USUAL_RATE: u64 = 1000;
const MAX_PAGES: u32 = 1 << 20;

static SESSIONS: Registry<usize, Arc<Session>> = Registry::new();

/// A forked child has none, whatever its copy of the struct says.
pub fn session_of(measure: &Sampling) -> Option<Arc<Session>> {
    entries(&SESSIONS).get(&key(measure)).cloned()
}

fn take_session(measure: &Sampling) -> Option<Arc<Session>> {
    let session = entries(&SESSIONS).remove(&key(measure));
    session.inspect(|session| session.close())
}

fn clear(measure: &Sampling) {
    measure.started.set(0);
    measure.fd_per_tid.iter().for_each(|descriptor| descriptor.set(0));
    measure.metadata_pages_per_tid.iter().for_each(|page| page.set(std::ptr::null_mut()));
}

/// The caller may have changed these since it gave them.
fn check(measure: &Sampling) -> Result<(), Failure> {
    let (threads, pages) = (measure.nb_threads.get(), measure.mmap_pages_count.get());
    let rate = measure.sampling_rate.get() as c_int;
    Err(Failure::invalid(if !(1..=MAX_THREADS).contains(&(threads as usize)) {
        format!("nb_threads is {}, and must be 1 to {MAX_THREADS}", threads as c_int)
    } else if !pages.is_power_of_two() || pages > MAX_PAGES {
        format!(
            "mmap_pages_count is {}, and must be a power of two up to {MAX_PAGES}",
            pages as c_int
        )
    } else if rate < 1 {
        format!("sampling_rate is {rate}, and must be at least 1")
    } else {
        return Ok(());
    }))
}

fn check_stopped(measure: &Sampling) -> Result<(), Failure> {
    if measure.started.get() == 0 { Ok(()) } else { Err(error::ALREADY_STARTED.into()) }
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_init_measure(
    measure: Option<&Sampling>,
    nb_threads: c_int,
    sampling_rate: c_int,
    mmap_pages_count: c_int,
) -> c_int {
    with(measure, |measure| {
        // Callers use a struct again without ending it, and may have kept pointers to its rings.
        std::mem::forget(take_session(measure).map(|session| session.outlets.clone()));
        clear(measure);
        measure.nb_threads.set(nb_threads as u32);
        measure.sampling_rate.set(sampling_rate as u32);
        measure.mmap_pages_count.set(mmap_pages_count as u32);
        measure.page_size.set(page_size());
        measure.mmap_len.set(page_size() * (1 + mmap_pages_count as u32 as usize));
        measure.handler.set(None);
        measure.total_samples.store(0, Ordering::Relaxed);
        measure.nb_refresh.set(USUAL_REFRESH);
        check(measure)
    })
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_set_measure_handler(
    measure: Option<&Sampling>,
    handler: Handler,
    nb_refresh: c_int,
) -> c_int {
    with(measure, |measure| {
        check_stopped(measure)?;
        if nb_refresh < 1 {
            return Err(Failure::invalid(format!(
                "nb_refresh is {nb_refresh}, and must be at least 1"
            )));
        }
        measure.handler.set(handler);
        measure.nb_refresh.set(nb_refresh);
        Ok(())
    })
}

fn start(measure: &Sampling, stores: bool, layout: Layout) -> Result<(), Failure> {
    check_stopped(measure)?;
    check(measure)?;
    if numap_sampling_read_supported() == 0 {
        return Err(if stores { error::NO_WRITE_SAMPLING } else { error::NO_READ_SAMPLING }.into());
    } else if let flags @ 1.. = layout.unsupported() {
        return Err(Failure::invalid(format!(
            "the flags {flags:#x} of sample_type are not supported"
        )));
    }
    let tid = |tid: &std::cell::Cell<_>| match u32::try_from(tid.get()) {
        Ok(0) => Ok(thread_id()),
        Ok(tid) => Ok(tid),
        Err(_) => Err(Failure::invalid(format!("{} is no thread id", tid.get()))),
    };
    let request = Request {
        stores,
        layout,
        rate: measure.sampling_rate.get().into(),
        pages: measure.mmap_pages_count.get() as usize,
        tids: measure.tids[..measure.nb_threads.get() as usize]
            .iter()
            .map(tid)
            .collect::<Result<_, _>>()?,
    };
    let earlier = session_of(measure);
    if earlier.as_ref().is_none_or(|earlier| earlier.request != request) {
        let session = Arc::new(Session::open(measure, request, earlier.as_deref())?);
        take_session(measure);
        entries(&SESSIONS).insert(key(measure), session);
    }
    resume(measure)
}

fn resume(measure: &Sampling) -> Result<(), Failure> {
    check_stopped(measure)?;
    let never = || Failure::new(error::STOP_BEFORE_START, "resume called before start".into());
    let session = session_of(measure).ok_or_else(never)?;
    measure.started.set(1);
    session.set_enabled(true).inspect_err(|_| measure.started.set(0))
}

fn stop(measure: &Sampling) -> Result<(), Failure> {
    if measure.started.replace(0) == 0 {
        return Err(error::STOP_BEFORE_START.into());
    }
    let Some(session) = session_of(measure) else { return Ok(()) };
    session.set_enabled(false).inspect(|()| session.hand_over_rest(measure))
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_read_supported() -> c_int {
    matches!(Arch::host(), Arch::X86_64 | Arch::Aarch64).into()
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_write_supported() -> c_int {
    numap_sampling_read_supported()
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_method() -> *const c_char {
    let name = match std::panic::catch_unwind(|| method(false, USUAL_RATE).unit) {
        Ok(Ok(Unit::Pebs)) => c"PEBS",
        Ok(Ok(Unit::Ibs)) => c"IBS",
        Ok(Ok(Unit::Spe)) => c"SPE",
        _ => c"timer",
    };
    name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_read_start(measure: Option<&Sampling>) -> c_int {
    with(measure, |measure| start(measure, false, Layout::USUAL))
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_write_start(measure: Option<&Sampling>) -> c_int {
    with(measure, |measure| start(measure, true, Layout::USUAL))
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_read_start_generic(measure: Option<&Sampling>, layout: u64) -> c_int {
    with(measure, |measure| start(measure, false, Layout(layout)))
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_write_start_generic(measure: Option<&Sampling>, layout: u64) -> c_int {
    with(measure, |measure| start(measure, true, Layout(layout)))
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_read_stop(measure: Option<&Sampling>) -> c_int {
    with(measure, stop)
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_write_stop(measure: Option<&Sampling>) -> c_int {
    with(measure, stop)
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_resume(measure: Option<&Sampling>) -> c_int {
    with(measure, resume)
}

#[unsafe(no_mangle)]
extern "C" fn numap_sampling_end(measure: Option<&Sampling>) -> c_int {
    with(measure, |measure| {
        take_session(measure);
        clear(measure);
        Ok(())
    })
}
