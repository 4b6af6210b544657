//! What each line of each function cost, and each of its calls, as Callgrind's and Cachegrind's files have that.

use std::collections::BTreeMap;

/// What is counted, under those tools' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Instructions, or the weight of samples.
    Ir,
    /// Reads.
    Dr,
    /// Writes.
    Dw,
    /// Fetches that missed the first level.
    I1mr,
    /// Reads that did.
    D1mr,
    /// Writes that did.
    D1mw,
    /// Fetches that missed the last level.
    ILmr,
    /// Reads that did.
    DLmr,
    /// Writes that did.
    DLmw,
    /// Conditional branches.
    Bc,
    /// Those that were mispredicted.
    Bcm,
    /// Computed jumps and calls.
    Bi,
    /// Those that were mispredicted.
    Bim,
}

impl Counter {
    /// Those of the caches, in Callgrind's order.
    pub const OF_CACHES: [Self; 8] = [
        Self::Dr,
        Self::Dw,
        Self::I1mr,
        Self::D1mr,
        Self::D1mw,
        Self::ILmr,
        Self::DLmr,
        Self::DLmw,
    ];
    /// Those of the predictor.
    pub const OF_BRANCHES: [Self; 4] = [Self::Bc, Self::Bcm, Self::Bi, Self::Bim];

    /// Those that count such an access, its miss of the first level, and of the last. A fetch neither reads nor writes.
    #[inline]
    pub fn of_access(reads: bool, writes: bool) -> [Option<Self>; 3] {
        match (reads, writes) {
            (false, false) => [None, Some(Self::I1mr), Some(Self::ILmr)],
            (true, false) => [Self::Dr, Self::D1mr, Self::DLmr].map(Some),
            (_, true) => [Self::Dw, Self::D1mw, Self::DLmw].map(Some),
        }
    }
}

/// A value for each [`Counter`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs([u64; 13]);

impl Costs {
    /// Those that are missing are 0.
    #[inline]
    pub fn from_values(values: &[u64]) -> Self {
        Self(std::array::from_fn(|index| values.get(index).copied().unwrap_or(0)))
    }

    /// In the order of the counters.
    pub fn values(self) -> [u64; 13] {
        self.0
    }

    /// Each value less the other's.
    #[inline]
    pub fn wrapping_sub(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].wrapping_sub(other.0[index])))
    }

    /// Each value plus the other's.
    #[inline]
    pub fn wrapping_add(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].wrapping_add(other.0[index])))
    }

    /// Adds to one.
    #[inline]
    pub fn add(&mut self, counter: Counter, amount: u64) {
        self.0[counter as usize] = self[counter].saturating_add(amount);
    }

    /// Adds to all.
    #[inline]
    pub fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, more)| *own = own.saturating_add(more));
    }
}

impl std::ops::Index<Counter> for Costs {
    type Output = u64;

    #[inline]
    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

/// A function. What is not known of it is empty, or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Routine<'a> {
    /// Its module's path.
    pub object: &'a str,
    /// Its source file.
    pub file: &'a str,
    /// Its name.
    pub name: &'a str,
    /// Where it is declared.
    pub line: u32,
}

/// A place in a function. That of inlined code has the file and line of that code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot<'a> {
    /// Its source file.
    pub file: &'a str,
    /// Its line, or 0.
    pub line: u32,
    /// Its address in the module, or 0.
    pub address: u64,
}

/// The calls from one place to one function.
#[derive(Clone, Copy, Debug, Default)]
pub struct Calls {
    /// How many they were, or how many samples fell in them.
    pub count: u64,
    /// Their costs, with all that they called.
    pub inclusive: Costs,
}

/// All that a function did.
#[derive(Clone, Debug, Default)]
pub struct Body<'a> {
    /// What it cost by itself.
    pub own: BTreeMap<Spot<'a>, Costs>,
    /// What it called.
    pub calls: BTreeMap<(Spot<'a>, Routine<'a>), Calls>,
}

/// The functions of some part of a run.
#[derive(Clone, Debug, Default)]
pub struct Sheet<'a>(pub BTreeMap<Routine<'a>, Body<'a>>);

impl<'a> Sheet<'a> {
    /// A function's own costs at a place.
    pub fn own(&mut self, routine: Routine<'a>, spot: Spot<'a>) -> &mut Costs {
        self.0.entry(routine).or_default().own.entry(spot).or_default()
    }

    /// Adds to the calls from a place.
    pub fn add_calls(
        &mut self,
        (caller, spot): (Routine<'a>, Spot<'a>),
        callee: Routine<'a>,
        more: Calls,
    ) {
        let calls = self.0.entry(caller).or_default().calls.entry((spot, callee)).or_default();
        calls.count = calls.count.saturating_add(more.count);
        calls.inclusive.merge(&more.inclusive);
    }

    /// Adds another, whose places become what `place` makes of them.
    pub fn merge(&mut self, other: &Self, place: impl Fn(Spot<'a>) -> Spot<'a>) {
        for (&routine, Body { own, calls }) in &other.0 {
            own.iter().for_each(|(&spot, costs)| self.own(routine, place(spot)).merge(costs));
            for (&(spot, callee), &more) in calls {
                self.add_calls((routine, place(spot)), callee, more);
            }
        }
    }

    /// The sum of all own costs.
    pub fn totals(&self) -> Costs {
        let mut totals = Costs::default();
        self.0.values().flat_map(|body| body.own.values()).for_each(|costs| totals.merge(costs));
        totals
    }
}
