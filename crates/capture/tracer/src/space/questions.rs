//! Answers the instructions by which a program asks about its CPU, or makes a client request of Valgrind's.
//!
//! A thread comes to the gate before each. The answer is left in its slots, from which the instruction's
//! translation only loads it.

use super::Space;
use super::requests::Seen;
use crate::arena::slot;
use crate::translate::Question;

/// After so many requests in a row that are of no concern, a place is taken to make no others. Programs that
/// describe their memory to Memcheck make millions.
pub const MOST_IDLE_REQUESTS: u32 = 64;

impl Space {
    /// Thread `tid` is at `address`.
    pub(super) fn answer_question(
        &mut self,
        tid: u32,
        address: u64,
        question: Question,
        seen: Seen,
    ) {
        // A signal may bring it here again before it has taken the answer, and a request must count once.
        let mark = address & u64::from(u32::MAX) | 1;
        let is_answered = self.area(tid).read(slot::ANSWERED) == mark;
        let level = self.shared.setup.cpu;
        let [rax, rbx, rcx, rdx] = match (question, level) {
            (Question::Cpuid, Some(level)) => {
                level.cpuid(seen.rax as u32, seen.rcx as u32).map(u64::from)
            }
            (Question::Xgetbv, Some(level)) => [level.saved_registers().into(), 0, 0, 0],
            (Question::StackLoad, _) => return self.note_stack_load(tid, address, seen.stack),
            _ if is_answered => return,
            _ => {
                let outcome = self.obey(tid, address, seen.rax);
                let idle = self.translator.idle_requests.entry(address).or_default();
                *idle = if outcome.is_some() { 0 } else { *idle + 1 };
                if *idle >= MOST_IDLE_REQUESTS {
                    self.translator.cache.retire(address..address + 1);
                }
                [0, 0, 0, outcome.flatten().unwrap_or(seen.rdx)]
            }
        };
        let slots = (slot::ANSWER..).step_by(8).zip([rax, rcx, rdx, rbx]);
        slots
            .chain([(slot::ANSWERED, mark)])
            .for_each(|(slot, value)| self.area(tid).write(slot, value));
    }
}
