//! Serves counters to Prometheus.

mod counters;
mod server;

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, PoisonError};

use coreglass_linux::procfs::Procfs;
use counters::Counters;

use crate::interval::Interval;
use crate::output::Choice;
use crate::{Setup, Viewer};

/// Adds up intervals, for a server on another thread.
pub struct Exporter {
    counters: Counters,
    page: Arc<Mutex<Arc<str>>>,
}

impl Exporter {
    /// Starts to answer on `listener`.
    pub fn start(listener: TcpListener, choice: Choice, setup: &Setup) -> io::Result<Self> {
        let counters = Counters::new(choice, setup, &Procfs::default());
        let page = Arc::new(Mutex::new(counters.page().into()));
        let shared: Arc<Mutex<Arc<str>>> = page.clone();
        server::start(listener, move || {
            shared.lock().unwrap_or_else(PoisonError::into_inner).clone()
        })?;
        Ok(Self { counters, page })
    }
}

impl Viewer for Exporter {
    fn show(&mut self, interval: Interval) -> io::Result<()> {
        self.counters.add(&interval);
        let page = self.counters.page().into();
        *self.page.lock().unwrap_or_else(PoisonError::into_inner) = page;
        Ok(())
    }
}
