//! Follows kernels that switch stacks in one function, as Linux and xv6 do, by where that stores and loads.
//!
//! A context is resumed from the addresses that it was saved at, so no guess is needed. Where handlers are
//! switched too, each process has a stack in the kernel. A handler then always returns to its own
//! process, even to a new program, and a new process returns to user code without ever having trapped.

use coreglass_analysis::call_stack::Position;
use coreglass_isa::system::Role;
use coreglass_model::flow::Exit;
use foldhash::HashMap;

use super::Machine;
use crate::blocks::NONE;
use crate::context::{Context, Fit, Identity, NOBODY};
use crate::watcher::{Access, Now, Watcher};

/// A switch saves and restores no more registers than this.
const MOST_ACCESSES: usize = 128;
const MOST_SLOTS: usize = 1 << 20;

/// The accesses of a CPU's last block that loaded the stack pointer.
#[derive(Clone, Default)]
pub struct Switch {
    stored: Vec<u64>,
    loaded: Vec<u64>,
}

impl Switch {
    pub fn add(&mut self, Access { stores, address, .. }: Access) {
        let addresses = if stores { &mut self.stored } else { &mut self.loaded };
        addresses.extend((addresses.len() < MOST_ACCESSES).then_some(address));
    }

    /// The block is over. Keeps its accesses only if they may be a switch's.
    pub fn close(&mut self) -> Option<Self> {
        Some(std::mem::take(self))
            .filter(|switch| !switch.stored.is_empty() && !switch.loaded.is_empty())
    }
}

/// By address, the context whose register is saved there, and which of its switches that was.
#[derive(Default)]
pub struct Slots {
    owners: HashMap<u64, (u32, u64)>,
    /// By context, its last switch.
    latest: HashMap<u32, u64>,
    count: u64,
}

impl<W: Watcher> Machine<'_, W> {
    /// Which of the waiting contexts the last switch has loaded, if that is known.
    pub(super) fn loaded_context(&mut self) -> Option<u32> {
        let Slots { owners, latest, .. } = &self.slots;
        let saved =
            self.cpu.last_switch.as_ref()?.loaded.iter().filter_map(|address| owners.get(address));
        let is_current = |&&(context, switch): &&(u32, u64)| {
            latest.get(&context) == Some(&switch) && self.waiting.contains(&context)
        };
        saved.filter(is_current).max_by_key(|saved| saved.1).map(|saved| saved.0)
    }

    /// The present context leaves its CPU by the last switch.
    pub(super) fn note_saved(&mut self) {
        self.state().left_ps = self.now().time_ps;
        let Some(switch) = self.cpu.last_switch.take() else { return };
        let Slots { owners, latest, count } = &mut self.slots;
        if owners.len() >= MOST_SLOTS {
            owners.clear();
        }
        *count += 1;
        latest.insert(self.cpu.context, *count);
        owners.extend(switch.stored.iter().map(|&address| (address, (self.cpu.context, *count))));
    }

    /// A handler has been resumed by where it was saved.
    pub(super) fn learn_kernel_stacks(&mut self) {
        self.inferred.is_void |= !std::mem::replace(&mut self.inferred.has_kernel_stacks, true);
    }

    /// The present handler has been switched back to. Its time away is none of its length, nor of that of
    /// the handlers under it, and the task under those has the CPU.
    pub(super) fn take_over(&mut self) {
        let away_ps = self.now().time_ps.saturating_sub(self.state().left_ps);
        let mut task = self.cpu.context;
        for _ in 0..self.contexts.len() {
            let Context { identity: Identity { is_handler: true, .. }, state } =
                &mut self.contexts[task as usize]
            else {
                break;
            };
            (state.idle_ps, task) = (state.idle_ps.saturating_add(away_ps), state.below);
        }
        let before = std::mem::replace(&mut self.cpu.task, task);
        if before != task && task != NOBODY {
            self.catch_up_with(before, task);
            self.watcher.scheduled(Now { context: task, ..self.now() }, before, None);
        }
    }

    /// A handler has returned to `block` of `below`, which it `fit`s so well.
    pub(super) fn return_to_own(&mut self, below: u32, fit: Fit, block: u32) {
        let context = &self.contexts[below as usize];
        let (last, to) = (self.blocks.get(context.state.last), self.blocks.get(block));
        let is_elsewhere =
            fit < Fit::Near || fit < Fit::Exact && last.block.module != to.block.module;
        // A new process may fault before it has run an instruction.
        if last.ending == Role::Resume && !context.identity.is_handler {
            self.wake(below);
            self.return_as_new(block);
        } else if context.identity.program.is_some() && is_elsewhere {
            self.wake(below);
            self.start_program(block);
        } else {
            self.resume(below, block);
        }
    }

    /// The present task returns from an exception that it has not taken.
    pub(super) fn return_as_new(&mut self, block: u32) {
        let (entry, is_first) = (self.identity().entry, self.identity().is_first);
        let (kernel, to) = (self.blocks.get(entry), self.blocks.get(block));
        if kernel.block.module != to.block.module && !is_first {
            self.start_program(block);
        } else if to.position == Position::Start {
            self.forget_calls();
        } else {
            self.amend(Exit::Computed);
        }
    }

    fn start_program(&mut self, block: u32) {
        self.identity().program = Some(block);
        self.forget_calls();
    }

    fn forget_calls(&mut self) {
        self.watcher.restarted(self.blocks, self.now());
        self.state().unwind_to(0);
        (self.state().last, self.state().switch_depth) = (NONE, None);
    }
}
