//! The thread that answers one address space's gate.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use coreglass_linux::system::monotonic_ns;
use coreglass_model::caveat::Caveat;

use super::Space;
use super::pace::{CLOSE_NS, Pace};
use crate::arena::{Arena, BELL, SPINS, bell};
use crate::memory::Inheritance;
use crate::{Shared, lock};

/// So many turns of a thread's spinning take 50 to 200 us.
const THREAD_SPINS: u32 = 3000;

struct Served {
    space: Mutex<Space>,
    arena: Arc<Arena>,
    closing: Arc<AtomicBool>,
    /// Another thread waits for the space, and would otherwise have to for as long as a trail lasts.
    is_wanted: AtomicBool,
}

struct Closer(Arc<Arena>, Arc<AtomicBool>);

/// An address space, and the thread that serves it until this is dropped.
pub struct Server {
    served: Arc<Served>,
    /// Dropped after `served`, so that it is the thread that frees the space, which is slow.
    _closer: Closer,
}

impl Server {
    /// `id` is the space's id in the recording, `tid` any of its threads, and `memory` its file in `/proc`.
    pub fn start(
        shared: Arc<Shared>,
        arena: Arena,
        memory: File,
        id: u32,
        tid: u32,
        inheritance: Option<Inheritance>,
    ) -> io::Result<Self> {
        let arena = Arc::new(arena);
        let space =
            Mutex::new(Space::new(shared.clone(), arena.clone(), memory, id, tid, inheritance)?);
        let served =
            Arc::new(Served { space, arena, closing: Arc::default(), is_wanted: false.into() });
        let own = served.clone();
        std::thread::Builder::new().name("gate".into()).spawn(move || {
            let serving = shared.serving.read();
            coreglass_linux::system::prefer_prompt_wakeups();
            own.arena.vouch_during(|| {
                if catch_unwind(AssertUnwindSafe(|| own.serve(Pace::new(shared.cpus)))).is_err() {
                    shared.remote.leave_all();
                    shared.output.write(Caveat::RecorderFailed);
                }
            });
            own.space().translator.leave_trails();
            drop(serving);
        })?;
        Ok(Self { _closer: Closer(served.arena.clone(), served.closing.clone()), served })
    }

    pub fn space(&self) -> MutexGuard<'_, Space> {
        self.served.is_wanted.store(true, Ordering::Relaxed);
        let space = self.served.space();
        self.served.is_wanted.store(false, Ordering::Relaxed);
        space
    }

    /// Where the target has the arena.
    pub fn mapped(&self) -> Range<u64> {
        self.served.arena.mapped.clone()
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let Self(arena, closing) = self;
        closing.store(true, Ordering::SeqCst);
        arena.half(BELL).store(bell::RUNG, Ordering::SeqCst);
        arena.wake(BELL);
    }
}

impl Served {
    fn space(&self) -> MutexGuard<'_, Space> {
        lock(&self.space)
    }

    fn serve(&self, mut pace: Pace) {
        let (word, spins) = (self.arena.half(BELL), self.arena.half(SPINS));
        let mut is_spinning = false;
        loop {
            word.swap(bell::QUIET, Ordering::SeqCst);
            if self.closing.load(Ordering::SeqCst) {
                return;
            }
            let asked_ns = monotonic_ns();
            let mut space = self.space();
            let (served, mut has_trail) = (space.serve(is_spinning), space.translator.has_trail());
            drop(space);
            let was_spinning = is_spinning;
            is_spinning =
                served.map_or(is_spinning, |cpu| pace.note_answer(cpu, asked_ns, has_trail));
            if is_spinning != was_spinning {
                spins.store(if is_spinning { THREAD_SPINS } else { 0 }, Ordering::Relaxed);
            }
            while is_spinning && has_trail && word.load(Ordering::Relaxed) == bell::QUIET {
                match self.is_wanted.load(Ordering::Relaxed) {
                    true => std::thread::yield_now(),
                    false => has_trail = self.space().follow_trail(),
                }
            }
            let until_ns = if is_spinning { monotonic_ns() + CLOSE_NS } else { 0 };
            while word.load(Ordering::Relaxed) == bell::QUIET && monotonic_ns() < until_ns {
                std::hint::spin_loop();
            }
            if word
                .compare_exchange(
                    bell::QUIET,
                    bell::SERVER_ASLEEP,
                    Ordering::SeqCst,
                    Ordering::SeqCst,
                )
                .is_ok()
            {
                self.arena.wait_while(BELL, bell::SERVER_ASLEEP);
            }
        }
    }
}
