//! When each address was touched, thinned out evenly so that memory stays bounded.

use crate::samples::SampleKey;

const MOST: usize = 200_000;

pub(crate) struct Touch {
    pub time_ns: u64,
    pub address: u64,
    pub object: u32,
    pub thread: u32,
    /// `None` if it is simulated.
    pub sample: Option<SampleKey>,
    pub count: u64,
}

#[derive(Default)]
pub(crate) struct Touches {
    pub kept: Vec<Touch>,
    /// One in 2 to this power is kept.
    halvings: u32,
}

impl Touch {
    /// A hash, as every second one may be all of one thread's.
    fn survives(&self, halvings: u32) -> bool {
        let mixed =
            (self.time_ns ^ self.address.rotate_left(20)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed.leading_ones() >= halvings
    }
}

impl Touches {
    pub fn add(&mut self, touch: Touch) {
        if self.kept.len() == MOST {
            self.halvings += 1;
            self.kept.retain(|touch| touch.survives(self.halvings));
            self.kept.truncate(MOST * 3 / 4);
        }
        self.kept.extend(Some(touch).filter(|new| new.survives(self.halvings)));
    }
}
