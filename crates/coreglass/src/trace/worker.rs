//! The thread that serves a traced process while its caller does other things.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;

use coreglass_control::{Engine, Event, Motion, Recorder, Session, Traces};
use coreglass_linux::signals;
use coreglass_linux::system::Waker;

use super::Error;

type Job = Box<dyn FnOnce(&mut Session) + Send>;

pub struct Worker {
    /// Both are taken when it is dropped.
    running: Option<(Sender<Job>, JoinHandle<()>)>,
    waker: Arc<Waker>,
}

fn stopped<T>(_: T) -> Error {
    Error::System(io::Error::other("the tracer's thread has failed"))
}

impl Worker {
    pub fn start(engine: Engine, pid: u32) -> Result<Self, Error> {
        let waker = Arc::new(Waker::new().map_err(Error::System)?);
        let ((jobs, inbox), (report, outcome), own_waker) =
            (mpsc::channel(), mpsc::channel(), waker.clone());
        let work = move || match seize(engine, pid) {
            Ok(session) => {
                let _ = report.send(Ok(()));
                serve(session, &inbox, &own_waker);
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let builder = std::thread::Builder::new().name("coreglass trace".into());
        let thread = signals::while_blocked(|| builder.spawn(work)).map_err(Error::System)?;
        outcome.recv().map_err(stopped)?.map_err(Error::of)?;
        Ok(Self { running: Some((jobs, thread)), waker })
    }

    /// Runs `job` while the process is halted.
    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Traces, &mut dyn Recorder) -> Result<T, coreglass_control::Error>
        + Send
        + 'static,
    ) -> Result<T, Error> {
        let (report, outcome) = mpsc::channel();
        let job = move |session: &mut Session| {
            let (traces, recorder) = session.tracing();
            let _ = report.send(job(traces, recorder));
        };
        self.running.as_ref().map(|worker| worker.0.send(Box::new(job)));
        self.waker.wake();
        outcome.recv().map_err(stopped)?.map_err(Error::of)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            self.waker.wake();
            let _ = thread.join();
        }
    }
}

fn seize(engine: Engine, pid: u32) -> Result<Session, coreglass_control::Error> {
    let mut session = Session::seize(engine, pid, false)?;
    session.passed_signals = (1..=64).collect();
    session.halt_all();
    session
        .end()
        .map(ToString::to_string)
        .map_or(Ok(session), |why| Err(coreglass_control::Error::Unsupported(why)))
}

fn serve(mut session: Session, inbox: &Receiver<Job>, waker: &Waker) {
    let run_all = |session: &mut Session| session.resume(|_| Some((Motion::Run, 0)), true);
    run_all(&mut session);
    loop {
        waker.clear();
        match inbox.try_recv() {
            Ok(job) => {
                session.pause();
                job(&mut session);
                session.go_on();
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => session.wait(&[waker.as_fd()]),
        }
        if let Some(Event::Halted(..)) = session.attend() {
            run_all(&mut session);
        }
    }
}
