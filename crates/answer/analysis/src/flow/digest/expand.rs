//! The follower's end: it takes digests in order, on each thread's whole stack.

use coreglass_model::flow::{Block, Moment, Stretch, Visitor};
use foldhash::HashMap;

use super::{Digest, Episode, OpenFrame, Step, Visit, pace_ns};
use crate::call_stack::{Frame, Observer};
use crate::flow::calls::Lengths;
use crate::flow::follow::{Follower, Measure};

/// The follower's ids for what workers have numbered in their own ways.
#[derive(Default)]
pub struct Renumbering {
    blocks: HashMap<Block, u32>,
    /// By worker, its blocks and its spans.
    workers: HashMap<usize, (Vec<u32>, Vec<u32>)>,
}

impl<'a, M: Measure<'a>> Follower<'a, '_, M> {
    /// Takes the next digest, which this `worker` made.
    pub fn expand(&mut self, digest: Digest, worker: usize, ids: &mut Renumbering) {
        let (places, (blocks, spans)) =
            (&mut self.relay.context.places, ids.workers.entry(worker).or_default());
        for block in digest.blocks {
            blocks.push(
                *ids.blocks
                    .entry(block)
                    .or_insert_with_key(|block| self.spans.define_block(places, block)),
            );
        }
        for span in digest.spans {
            spans.push(self.spans.define_span(
                places,
                &Vec::from_iter(span.iter().map(|&block| blocks[block as usize])),
            ));
        }
        let (mut visits, mut listed) = (&digest.visits[..], digest.listed.iter());
        let mut lengths = digest.lengths.iter();
        for step in digest.steps {
            match step {
                Step::Stretch { thread, sequence, time_ns, ref moments } => {
                    self.stretch(Stretch { thread, sequence, time_ns, moments, rounds: &[] });
                }
                Step::Gap(gap) => self.gap(gap),
                Step::Amend(exit) => self.amend(exit),
                Step::ReturnAll => self.return_all(),
                Step::ChangeStack(stack) => self.change_stack(stack),
                Step::Spans(count) => listed
                    .by_ref()
                    .take(count)
                    .for_each(|&span| self.run_span(spans[span as usize])),
                Step::Episode(episode) => {
                    let own;
                    (own, visits) = visits.split_at(episode.visits);
                    self.expand_episode(&episode, own, &mut lengths, spans);
                }
            }
        }
    }

    fn expand_episode(
        &mut self,
        episode: &Episode,
        visits: &[Visit],
        lengths: &mut std::slice::Iter<Lengths>,
        ids: &[u32],
    ) {
        let Self { relay, spans, stack, .. } = self;
        let place = |span: u32| &spans[ids[span as usize]].place;
        let frames = stack.skip_to(place(episode.last));
        // An episode follows a span that the call stack has seen, which leaves it with a frame.
        let Some(&first) = frames.last() else { return };
        let start = relay.now();
        let pace_ns = pace_ns(relay.context.after(episode.instructions).since(start));
        let moment = |instructions| {
            start.after(Moment { instructions, time_ns: (instructions as f64 * pace_ns) as u64 })
        };
        let frame = |caller: Option<u32>, inside: u32, is_thunk| {
            let (mut frame, function) = (first, place(inside).function);
            frame.function = function;
            caller.map_or(frame, |caller| Frame::of_call(place(caller), function, is_thunk))
        };
        // The first frame stays open, unless a tail call replaces it.
        let stays = episode.left_at.is_none();
        if let Some(left_at) = episode.left_at {
            frames.pop();
            relay.close(&first, first.called.map(|called| moment(left_at).since(called)));
        }
        let below = frames.len();
        for &visit in visits {
            match visit {
                Visit::Enter { caller: None, .. } if stays => {}
                Visit::Enter { caller, inside, calls } => {
                    frames.push(frame(caller, inside, false));
                    relay.open_for(&frames[frames.len() - 1], calls);
                }
                Visit::Run { span, times } => {
                    let span = ids[span as usize];
                    relay.run(span, spans[span].instructions, times);
                }
                Visit::Lengths => {
                    let both = frames.last().zip(lengths.next());
                    both.into_iter()
                        .for_each(|(top, lengths)| relay.measure.add_lengths(top, lengths));
                }
                Visit::Leave if frames.len() == below => {}
                Visit::Leave => frames.pop().iter().for_each(|frame| relay.close(frame, None)),
            }
        }
        if visits.is_empty() {
            relay.skip(episode.instructions);
        }
        for &OpenFrame { caller, inside, is_thunk, called_at } in &episode.frames[stays.into()..] {
            let mut frame = frame(caller, inside, is_thunk);
            frame.called = called_at.map(moment);
            relay.open_for(&frame, 0);
            frames.push(frame);
        }
    }
}
