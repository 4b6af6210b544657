//! Turns a thread's records into the packets that a CPU would have written.

use coreglass_pt::packet::{Address, Packet};
use coreglass_pt::stretch;

use super::{Content, Fragment, Piece, Ring};
use crate::registers::SYSCALL_LENGTH;
use crate::translate::{Path, StepKind};

/// A history can start at a sync point only, and those are so many bytes apart.
const SYNC_PERIOD: usize = 1024;

#[derive(Clone, Copy)]
enum State {
    /// No packet has been written.
    New,
    /// The thread has run up to whatever comes next, and perhaps by a computed branch.
    Going {
        is_computed: bool,
    },
    Stopped(u64),
    InKernel,
}

struct Writer {
    state: State,
    out: Vec<u8>,
    syncs: Vec<usize>,
}

impl Writer {
    fn put(&mut self, packets: impl IntoIterator<Item = Packet>) {
        packets.into_iter().for_each(|packet| packet.write(&mut self.out));
    }

    fn stop(&mut self, address: u64) {
        if let State::Going { is_computed } = self.state {
            self.put(is_computed.then(|| Packet::Tip(Address::whole(address))));
            self.state = State::Stopped(address);
        }
    }

    /// The thread goes on elsewhere than where it was stopped, or never.
    fn leave(&mut self, next: Option<u64>) {
        if let State::Stopped(address) = self.state {
            // Only a system call that is made in place moves a thread on by just so much.
            let is_call = next == Some(address.wrapping_add(SYSCALL_LENGTH));
            self.put(
                (!is_call)
                    .then(|| Packet::Fup(Address::whole(address)))
                    .into_iter()
                    .chain([Packet::Disable(Address::SUPPRESSED)]),
            );
            self.state = State::InKernel;
        }
    }

    fn run(&mut self, path: Path, ticks: u64) {
        let (Some(first), Some(last)) = (path.steps.first(), path.steps.last()) else { return };
        self.stop(first.address);
        if !matches!(self.state, State::Stopped(address) if address == first.address) {
            self.leave(Some(first.address));
        }
        if let State::InKernel = self.state {
            self.put([Packet::Mode(64), Packet::Enable(Address::whole(first.address))]);
        } else if self.syncs.last().is_none_or(|&last| self.out.len() >= last + SYNC_PERIOD) {
            self.syncs.push(self.out.len());
            stretch::begin(ticks, first.address, &mut self.out);
        }
        path.write_packets(None, &mut self.out);
        self.state = State::Going { is_computed: last.kind == StepKind::Computed };
        if last.kind == StepKind::SystemCall {
            self.put([Packet::Disable(Address::SUPPRESSED)]);
            self.state = State::InKernel;
        }
    }
}

fn write<'a>(
    pieces: impl Iterator<Item = &'a Piece>,
    fillings: &[Vec<Option<Fragment>>],
) -> Writer {
    let mut writer = Writer { state: State::New, out: Vec::new(), syncs: Vec::new() };
    for piece in pieces {
        match piece.content {
            Content::Stop(address, _) => writer.stop(address),
            Content::Begun(_) => {}
            Content::Records(_) => piece.records(fillings).for_each(|record| {
                let steps = &record.fragment.steps[..record.passed.steps.into()];
                writer.run(Path { steps, turned: record.passed.turned }, piece.ticks);
            }),
        }
    }
    writer.leave(None);
    writer
}

/// The end of a stopped thread's packets, from a sync point, in at most `size` bytes.
pub(super) fn tail(ring: &Ring, fillings: &[Vec<Option<Fragment>>], size: usize) -> Vec<u8> {
    let (most, mut count) = (ring.pieces.len() - ring.history_from.saturating_sub(ring.dropped), 4);
    loop {
        let Writer { mut out, syncs, .. } =
            write(ring.pieces.range(ring.pieces.len() - count.min(most)..), fillings);
        if out.len() >= size || count >= most {
            let start = syncs.into_iter().find(|start| out.len() - start <= size);
            return out.split_off(start.unwrap_or(out.len()));
        }
        count *= 2;
    }
}
