//! Decides whether learning transitions pays. All amounts are in instructions that would be listed.

/// Learning a path costs about as much as listing it so many times.
const COST_OF_LEARNING: i64 = 8;
/// What even the shortest episode costs.
const COST_OF_EPISODE: i64 = 100;
const FIRST_CREDIT: i64 = 64 << 20;
/// The most that can be saved up.
const MOST_CREDIT: i64 = 512 << 20;
/// With no credit left, so much is listed before learning is tried again. It doubles each time, and
/// the next try gets a quarter of it as credit.
const FIRST_REST: u64 = 32 << 20;
const LONGEST_REST: u64 = 1 << 30;

pub struct Thrift {
    credit: i64,
    /// What is left of the present rest.
    resting: u64,
    next_rest: u64,
}

impl Default for Thrift {
    fn default() -> Self {
        Self { credit: FIRST_CREDIT, resting: 0, next_rest: FIRST_REST }
    }
}

impl Thrift {
    /// So many instructions did not have to be listed.
    pub fn earn(&mut self, instructions: u64) {
        self.credit = self.credit.saturating_add_unsigned(instructions).min(MOST_CREDIT);
        if self.credit == MOST_CREDIT {
            self.next_rest = FIRST_REST;
        }
    }

    /// A path of so many instructions has been learnt. Gives whether to go on learning.
    pub fn spend_on_learning(&mut self, instructions: u32) -> bool {
        self.spend(COST_OF_LEARNING * i64::from(instructions.max(1)))
    }

    /// An episode has ended, whose distinct transitions have so many instructions.
    pub fn spend_on_episode(&mut self, instructions: u64) {
        self.spend(COST_OF_EPISODE + 2 * instructions as i64);
    }

    fn spend(&mut self, cost: i64) -> bool {
        self.credit -= cost;
        if self.credit < 0 {
            (self.credit, self.resting) = (self.next_rest as i64 / 4, self.next_rest);
            self.next_rest = (2 * self.next_rest).min(LONGEST_REST);
        }
        self.resting == 0
    }

    /// So many instructions have been listed. Gives whether the next are to be as well.
    pub fn rests(&mut self, instructions: u64) -> bool {
        self.resting = self.resting.saturating_sub(instructions);
        self.resting > 0
    }
}
