//! Shows on a terminal that long work is going on. Short work shows nothing.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use coreglass_model::text::printable;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const PATIENCE: Duration = Duration::from_millis(700);
const TICK: Duration = Duration::from_millis(100);

/// It is wiped from the screen when dropped.
pub struct Progress {
    bar: ProgressBar,
    painter: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// `bytes` is how much there is to read, if that is known.
    pub fn start(what: &str, bytes: Option<u64>) -> Self {
        let template = if bytes.is_some() {
            "{wide_msg} [{bar:24}] {percent:>3}% {elapsed:>3}"
        } else {
            "{wide_msg} {elapsed}"
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(bytes, ProgressDrawTarget::hidden())
            .with_style(style.progress_chars("=> "))
            .with_message(format!("coreglass: {}", printable(what)));
        let paint = || {
            let ((stop, stopped), bar) = (mpsc::channel(), bar.clone());
            let goes_on = move |wait| stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            let painter = std::thread::Builder::new().spawn(move || {
                if goes_on(PATIENCE) {
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                    while goes_on(TICK) {
                        bar.tick();
                    }
                    bar.finish_and_clear();
                }
            });
            Some((stop, painter.ok()?))
        };
        Self { painter: io::stderr().is_terminal().then(paint).flatten(), bar }
    }

    /// Counts what is read through it.
    pub fn of<R: io::Read>(&self, input: R) -> impl io::Read + use<R> {
        self.bar.wrap_read(input)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, painter)) = self.painter.take() {
            drop(stop);
            let _ = painter.join();
        }
    }
}
