//! Follows an emulator that says itself when tasks and interrupts start.

use super::Machine;
use crate::blocks::NONE;
use crate::context::NOBODY;
use crate::watcher::Watcher;

impl<W: Watcher> Machine<'_, W> {
    /// Within a handler, the task starts once all handlers are over.
    pub(super) fn told_task(&mut self, label: u32) {
        let function = self.blocks.get(label).function;
        let task = match self.told.get(&function) {
            Some(&task) => task,
            None => self.new_context(label, false),
        };
        self.told.insert(function, task);
        let is_handler = |context: u32| self.contexts[context as usize].identity.is_handler;
        let under = |&context: &u32| Some(self.contexts[context as usize].state.below);
        let handlers = std::iter::successors(Some(self.cpu.context), under);
        match handlers.take_while(|&context| is_handler(context)).take(self.contexts.len()).last() {
            Some(outermost) => self.contexts[outermost as usize].state.below = task,
            None if task != self.cpu.context => {
                self.give_way();
                self.run_as(task);
            }
            None => {}
        }
    }

    pub(super) fn told_interrupt(&mut self, label: u32) {
        if label != NONE {
            self.enter(label, self.cpu.context, false);
            self.entered(self.blocks.get(label).start);
        }
    }

    pub(super) fn told_resume(&mut self) {
        if self.cpu.context != NOBODY && self.identity().is_handler {
            let below = self.end_handler();
            self.run_as(below);
        }
    }
}
