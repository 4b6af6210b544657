//! A global of which a forked child gets a fresh one.

use std::sync::OnceLock;

/// A child must not use its parent's: the threads are gone, and the locks may be held for good.
pub struct PerProcess<T>(OnceLock<Box<(u32, T, Self)>>);

impl<T> PerProcess<T> {
    /// None is made yet.
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// This process's. Threads that come together may each call `make`, and one's is kept.
    pub fn get<E>(&self, make: impl Fn() -> Result<T, E>) -> Result<&T, E> {
        let (pid, mut link) = (std::process::id(), self);
        loop {
            match link.0.get().map(Box::as_ref) {
                Some((owner, value, _)) if *owner == pid => return Ok(value),
                Some((.., next)) => link = next,
                None => drop(link.0.set(Box::new((pid, make()?, Self::new())))),
            }
        }
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}
