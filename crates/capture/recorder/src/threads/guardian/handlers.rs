//! Sends translated threads into their signal handlers without the owner.
//!
//! A signal takes two stops. At the first the thread gets its original registers, from which the kernel
//! builds the handler's frame. At the second it is at the handler's first instruction. The first is kept
//! from the owner until then, and if the thread can go straight back into translated code, neither is told.

use coreglass_linux::ptrace::RawRegisters;

use super::{Duty, Guardian};
use crate::threads::{Report, Stopped};

/// The first stop of a signal.
pub struct Delivery {
    pub stop: Stopped,
    /// The thread's registers in translated code.
    pub found: RawRegisters,
}

impl Guardian {
    /// The registers with which a thread that has made its second stop goes on, if it may.
    pub(super) fn enter_handler(&mut self, tid: u32, now: RawRegisters) -> Option<RawRegisters> {
        let thread = self.threads.get_mut(&tid)?;
        let found = thread.delivery.as_ref()?.found;
        let share = self.spaces[&thread.space].share.as_ref()?;
        (thread.duty == Duty::Report && thread.remainder.is_none()).then_some(())?;
        let entered = (self.translation?.enter_handler)(share.view(), found, now)?;
        thread.delivery = None;
        Some(entered)
    }

    /// Tells the owner of a first stop, and so of the second too when that comes.
    pub(super) fn report_delivery(&mut self, tid: u32) {
        if let Some(delivery) = self.threads.get_mut(&tid).and_then(|thread| thread.delivery.take())
        {
            self.report(Report::Stopped(Box::new(delivery.stop)));
        }
    }
}
