//! Serves counters to Prometheus.

mod counters;
mod server;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};

use coreglass_linux::procfs::Procfs;
use counters::Counters;

use crate::interval::Interval;
use crate::output::Choice;
use crate::{Manner, Viewer};

/// Reads `9464`, `:9464` or `HOST:9464`. Without a host it is the loopback address.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let found = text.to_socket_addrs().ok().and_then(|all| all.min());
    found.ok_or_else(|| {
        "write a port, or an address and a port, such as 9464 or 0.0.0.0:9464".into()
    })
}

/// Adds up intervals, for a server on another thread.
pub struct Exporter {
    counters: Counters,
    page: Arc<Mutex<Arc<str>>>,
}

impl Exporter {
    /// Starts to answer on `listener`.
    pub fn start(listener: TcpListener, choice: Choice, manner: &Manner) -> io::Result<Self> {
        let counters = Counters::new(choice, manner, &Procfs::default());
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
