//! Holds samples of time until it is known what they weigh.

use std::collections::VecDeque;
use std::ops::Range;

use coreglass_model::event::{Cut, Sample, Thread};
use coreglass_model::units::{MILLISECOND, SECOND};
use foldhash::{HashMap, HashSet};

use super::Timing;
use super::account::{Account, Stay, Ticks};
use super::kin::{Families, Member, Relation};

/// A thread that dies within so many periods has lost a part of its samples that matters.
const YOUNG_PERIODS: u64 = 25;
/// Within so many, its ordinary samples also fall at too few points of its life to stand for it.
const BRIEF_PERIODS: u64 = 12;
/// Any script runs a command or two before the real work.
const LEAST_DEATHS: u64 = 4;
/// Bursts that have met fewer threads may all have met one part of a life. A thread's own samples are then better.
const LEAST_LENDERS: u64 = 24;
/// Weights are corrected while the young may have lost this share of all time.
const NOTABLE_SHARE: f64 = 0.02;
/// Weights are then settled this often.
const EPOCH_NS: u64 = 250 * MILLISECOND;
/// How long bursts go on after a death, and the dead wait for word of their kin.
const PATIENCE_NS: u64 = 5 * SECOND;
const MOST_WAITING: usize = 20_000;
/// A thread whose ordinary samples have this much of its time keeps them as they are.
const NEARLY_ALL: f64 = 0.95;
/// So many samples from bursts can stand for a thread without its ordinary ones.
const LEAST_HITS: usize = 24;
const PACES: usize = 31;

struct Dead {
    member: Member,
    died_ns: u64,
    account: Account,
}

/// What is ready for the recording.
#[derive(Default)]
pub struct Settled {
    /// Those that may not be in it yet.
    pub threads: Vec<Thread>,
    pub samples: Vec<Sample>,
    /// Time of which nothing is known but its thread.
    pub unsampled: Vec<Sample>,
}

/// Threads go by their tids, and times are the recording's.
pub struct Ledger {
    pub timing: Timing,
    /// The period of the ordinary timer that now runs, which is longer while interpreters are read.
    pub timer_ns: u64,
    accounts: HashMap<u32, Account>,
    stays: HashMap<u32, Stay>,
    /// Accounts with something to settle.
    open: HashSet<u32>,
    dead: Vec<Dead>,
    /// The samples of steady threads.
    steady: Vec<Sample>,
    families: Families,
    in_burst: bool,
    /// From the first burst of the latest series of them to the last.
    bursts_ns: Option<Range<u64>>,
    /// The last record told of a loss.
    is_losing: bool,
    /// Records were lost since weights were last settled.
    has_lost: bool,
    /// Samples were left out since then. A thread may have none, as others stand for its time.
    is_thinned: bool,
    /// The stays that the recorder has broken into, each with when.
    paused: HashMap<u32, (Stay, u64)>,
    settled_ns: u64,
    /// How many have died young, and when the last did.
    deaths: (u64, u64),
    /// The recent time on the CPU that those may have lost, and that of all threads.
    recent_ns: [f64; 2],
    /// In the whole recording: the time on the CPU, and the weight of all that has been released.
    total: (u64, f64),
    /// Cycles in a nanosecond, between recent pairs of samples.
    paces: VecDeque<f64>,
}

impl Ledger {
    pub fn new(timing: Timing) -> Self {
        let (accounts, stays, open, dead, families, deaths, recent_ns, paces) = Default::default();
        Self {
            timer_ns: timing.period_ns,
            timing,
            accounts,
            stays,
            open,
            dead,
            families,
            steady: Vec::new(),
            in_burst: false,
            is_losing: false,
            bursts_ns: None,
            has_lost: false,
            is_thinned: false,
            paused: HashMap::default(),
            settled_ns: 0,
            total: (0, 0.0),
            deaths,
            recent_ns,
            paces,
        }
    }

    pub fn begin(&mut self, time_ns: u64, tid: u32) {
        // Threads that were there before us are described as if born at the start.
        let born_ns = Some(time_ns).filter(|&time_ns| time_ns > 0);
        self.accounts.entry(tid).or_insert_with(|| Account { born_ns, ..Account::default() });
    }

    pub fn run(&mut self, since_ns: u64, tid: u32) {
        let stay = match self.paused.remove(&tid) {
            // The samples on either side of a pause still give a pace.
            Some((stay, paused_ns)) => {
                let later = |time_ns: u64| time_ns + since_ns.saturating_sub(paused_ns);
                let sampled_ns = stay.sampled_ns.map(|sampled_ns| sampled_ns.map(later));
                Stay { since_ns, steady_ns: later(stay.steady_ns), sampled_ns, hits: 0 }
            }
            None => {
                let account = self.accounts.get(&tid).filter(|account| account.born_ns.is_some());
                let youth_ns = account.map_or(0, |account| {
                    (YOUNG_PERIODS * self.timer_ns).saturating_sub(account.life_ns)
                });
                // A timer that starts afresh then ticks in the middle of each period that follows.
                let steady_ns = since_ns + youth_ns.max(self.timer_ns) + self.timer_ns / 2;
                Stay { since_ns, steady_ns, ..Stay::default() }
            }
        };
        self.stays.insert(tid, stay);
    }

    pub fn pause(&mut self, time_ns: u64, tid: u32) {
        self.paused.extend(self.stays.get(&tid).map(|&stay| (tid, (stay, time_ns))));
        self.stop(time_ns, tid);
    }

    pub fn stop(&mut self, time_ns: u64, tid: u32) {
        if let Some(stay) = self.stays.remove(&tid) {
            let burst_period_ns = self.in_burst.then_some(self.timing.burst_period_ns);
            self.accounts.entry(tid).or_default().add(stay, time_ns, burst_period_ns);
            self.open.insert(tid);
            let length_ns = time_ns.saturating_sub(stay.since_ns);
            self.recent_ns[1] += length_ns as f64;
            self.total.0 += length_ns;
        }
    }

    fn cut_stays(&mut self, time_ns: u64) {
        for (tid, Stay { steady_ns, .. }) in self.stays.clone() {
            self.stop(time_ns, tid);
            self.stays.insert(tid, Stay { since_ns: time_ns, steady_ns, ..Stay::default() });
        }
    }

    pub fn burst(&mut self, time_ns: u64, is_on: bool) {
        self.cut_stays(time_ns);
        self.in_burst = is_on;
        let series = self.bursts_ns.take().filter(|series| time_ns < series.end + PATIENCE_NS);
        self.bursts_ns = Some(series.map_or(time_ns, |series| series.start)..time_ns);
    }

    /// Any stay may have ended unseen.
    pub fn lose(&mut self) {
        self.stays.clear();
        self.is_losing = true;
    }

    /// Comes before each record. Accounts are sound if none follows a loss, as at the end.
    pub fn resume_after_loss(&mut self) {
        if std::mem::take(&mut self.is_losing) {
            self.accounts.values_mut().for_each(|account| account.born_ns = None);
            self.has_lost = true;
        }
    }

    pub fn thin(&mut self) {
        self.is_thinned = true;
        // A burst that lacks samples would take that time to have been in the kernel.
        if self.in_burst {
            self.lose();
        }
    }

    pub fn end(&mut self, died_ns: u64, member: Member) {
        self.stop(died_ns, member.thread.tid);
        let Some(mut account) = self.accounts.remove(&member.thread.tid) else { return };
        let is_young = account.is_younger(YOUNG_PERIODS * self.timer_ns);
        if is_young {
            self.deaths = (self.deaths.0 + 1, died_ns);
            self.recent_ns[0] += self.timer_ns as f64;
        }
        // Bursts can have met only the end of a life that began before they did, as a crowd's lives do.
        let is_older = account.born_ns < self.bursts_ns.as_ref().map(|series| series.start);
        if is_young && is_older && !account.ordinary.is_empty() {
            account.from_bursts.clear();
        } else if self.is_brief(&account) && self.can_be_placed(&account) {
            self.families.add(&member, &account);
        }
        self.dead.push(Dead { member, died_ns, account });
    }

    /// Bursts see too little of a life that is shorter than their own period, and only its end.
    fn can_be_placed(&self, account: &Account) -> bool {
        account.life_ns >= self.timing.burst_period_ns
    }

    fn is_brief(&self, account: &Account) -> bool {
        account.is_younger(BRIEF_PERIODS * self.timer_ns)
    }

    pub fn hold(&mut self, tid: u32, mut sample: Sample, is_from_burst: bool) {
        if is_from_burst && !self.in_burst {
            return;
        }
        let pace = self.pace();
        if let Some(stay) = self.stays.get_mut(&tid) {
            let before_ns = stay.sampled_ns[usize::from(is_from_burst)].replace(sample.time_ns);
            if let Some(before_ns) = before_ns
                .filter(|&before_ns| self.timing.counts_cycles && before_ns < sample.time_ns)
            {
                self.paces.push_front(sample.weight as f64 / (sample.time_ns - before_ns) as f64);
                self.paces.truncate(PACES);
            }
            if sample.time_ns >= stay.steady_ns {
                self.steady.extend((!is_from_burst).then_some(sample));
                return;
            }
            stay.hits += usize::from(is_from_burst);
        }
        if is_from_burst {
            sample.weight = pace
                .map_or(self.timing.burst_period_ns, |pace| (sample.weight as f64 / pace) as u64);
        }
        self.open.insert(tid);
        let account = self.accounts.entry(tid).or_default();
        if is_from_burst { &mut account.from_bursts } else { &mut account.ordinary }.push(sample);
    }

    /// The weight of a nanosecond. The median passes over pairs with a system call between them.
    fn pace(&self) -> Option<f64> {
        if !self.timing.counts_cycles {
            return Some(1.0);
        }
        let mut paces = Vec::from(self.paces.clone());
        let middle = paces.len().checked_sub(1)? / 2;
        Some(*paces.select_nth_unstable_by(middle, f64::total_cmp).1)
    }

    fn is_churning(&self) -> bool {
        self.deaths.0 >= LEAST_DEATHS && self.recent_ns[0] >= NOTABLE_SHARE * self.recent_ns[1]
    }

    pub fn wants_bursts(&self, now_ns: u64) -> bool {
        self.is_churning() && now_ns < self.deaths.1 + PATIENCE_NS
    }

    pub fn settle(&mut self, now_ns: u64, is_end: bool) -> Settled {
        let (mut settled, passed_ns) = (Settled::default(), now_ns.saturating_sub(self.settled_ns));
        if self.is_churning() && passed_ns < EPOCH_NS && !is_end {
            return settled;
        }
        self.cut_stays(now_ns);
        settled.samples.append(&mut self.steady);
        let pace = self.pace().filter(|_| self.is_churning() && !self.has_lost);
        let own_pace = pace.filter(|_| !self.is_thinned);
        self.is_thinned = false;
        for tid in std::mem::take(&mut self.open) {
            let Some(mut account) = self.accounts.remove(&tid) else { continue };
            let is_new = account.born_ns.is_some_and(|born_ns| now_ns < born_ns + EPOCH_NS);
            if is_new && self.is_brief(&account) && !is_end {
                // It may yet turn out to be brief.
                self.open.insert(tid);
            } else {
                self.weigh_own(&mut account, own_pace, &mut settled);
            }
            self.accounts.insert(tid, account);
        }
        for mut dead in std::mem::take(&mut self.dead) {
            let Some(pace) = pace.filter(|_| self.is_brief(&dead.account)) else {
                self.weigh_own(&mut dead.account, own_pace, &mut settled);
                continue;
            };
            let can_be_placed = self.can_be_placed(&dead.account);
            let can_wait = can_be_placed
                && now_ns < dead.died_ns + PATIENCE_NS
                && self.dead.len() < MOST_WAITING
                && !is_end;
            let mut borrow =
                |relation| self.borrow_stacks(&mut dead, relation, pace, &mut settled).is_some();
            if can_be_placed
                && (borrow(Relation::Namesake) || !can_wait && borrow(Relation::Sibling))
            {
                continue;
            } else if can_wait {
                self.dead.push(dead);
                continue;
            }
            self.weigh_own(&mut dead.account, Some(pace), &mut settled);
            if dead.account.owed_ns > 0 {
                let (source, weight) =
                    (self.timing.sources[0], (dead.account.owed_ns as f64 * pace) as u64);
                let (time_ns, thread) = (dead.died_ns, dead.member.thread.id);
                settled.unsampled.push(Sample {
                    time_ns,
                    thread,
                    source,
                    weight,
                    inferred: true,
                    ..Sample::default()
                });
                settled.threads.push(dead.member.thread);
            }
        }
        self.total.1 += settled
            .samples
            .iter()
            .chain(&settled.unsampled)
            .map(|sample| sample.weight as f64)
            .sum::<f64>();
        let kept = 0.5f64.powf(passed_ns.min(SECOND) as f64 / SECOND as f64);
        (self.recent_ns, self.settled_ns, self.has_lost) =
            (self.recent_ns.map(|ns| ns * kept), now_ns, false);
        settled
    }

    /// The time in user mode and in the kernel, if only the first is sampled.
    pub fn cpu_times(&self) -> Option<[u64; 2]> {
        let user_ns = (self.total.1 / self.pace().filter(|_| !self.timing.includes_kernel)?) as u64;
        Some([user_ns, self.total.0.saturating_sub(user_ns)])
    }

    fn share(&self, ticks: Ticks) -> Option<f64> {
        if self.timing.includes_kernel { Some(1.0) } else { ticks.share() }
    }

    /// Lets a thread's samples stand for its time, if there is a `pace` to correct them by. With no
    /// samples it goes on being owed that.
    fn weigh_own(&self, account: &mut Account, pace: Option<f64>, settled: &mut Settled) {
        if pace.is_some() && account.ordinary.is_empty() && account.from_bursts.is_empty() {
            return;
        }
        // A burst may copy less of the stack, and may not read an interpreter. To drop only the samples that
        // this cuts would favour the others.
        let cut = |why| account.from_bursts.iter().filter(|sample| sample.cut() == why).count();
        let is_unread = 4 * cut(Cut::CallsUnmatched) > account.from_bursts.len();
        if !account.ordinary.is_empty() && (cut(Cut::CopyTooSmall) > 0 || is_unread) {
            account.from_bursts.clear();
        }
        // Only bursts see the start of a life, which is much of a young one.
        let has_start =
            account.is_younger(YOUNG_PERIODS * self.timer_ns) && !account.from_bursts.is_empty();
        let sampled = account.ordinary.iter().map(|sample| sample.weight as f64).sum::<f64>();
        let owed = pace.map(|pace| account.owed_ns as f64 * pace);
        // Where relatives take its timer, the ticks that are left fall late in its longest stays.
        if owed.is_some_and(|owed| 2.0 * sampled < owed) && account.from_bursts.len() >= LEAST_HITS
        {
            account.ordinary.clear();
        }
        let is_off = |owed: &f64| {
            *owed > 0.0
                && (has_start || !(NEARLY_ALL..1.0 / NEARLY_ALL).contains(&(sampled / owed)))
        };
        match owed.filter(is_off).zip(self.share(account.ticks)) {
            Some((owed, share)) => {
                settled.samples.extend(account.spread(owed * share, self.timing.burst_period_ns))
            }
            None => settled.samples.extend(account.as_sampled()),
        }
    }

    /// Counts each of a brief thread's own samples as one of a burst, and fills in the rest of its time.
    fn borrow_stacks(
        &mut self,
        dead: &mut Dead,
        relation: Relation,
        pace: f64,
        settled: &mut Settled,
    ) -> Option<()> {
        let Dead { member, died_ns, account } = dead;
        let thread = &member.thread;
        let ticks = self.families.kin(member, relation)?.ticks;
        let owed_ns = account.owed_ns as f64 * self.share(ticks)?;
        let kin = self.families.kin(member, relation)?;
        (kin.lenders >= LEAST_LENDERS || account.ordinary.is_empty()).then_some(())?;
        let own = account.ordinary.len() + account.from_bursts.len();
        let own_ns = owed_ns.min(account.sampled_ns(self.timing.burst_period_ns) as f64);
        let pieces = ((owed_ns - own_ns) / self.timing.period_ns as f64).ceil() as u64;
        let born_ns = account.born_ns?;
        for piece in 1..=pieces {
            let lent = kin.lend()?;
            settled.samples.push(Sample {
                time_ns: born_ns + died_ns.saturating_sub(born_ns) * piece / (pieces + 1),
                thread: thread.id,
                weight: ((owed_ns - own_ns) * pace) as u64 / pieces,
                cpu: None,
                access: None,
                inferred: true,
                ..lent
            });
        }
        settled.samples.extend(account.spread(own_ns * pace, self.timing.burst_period_ns));
        settled.threads.extend((own == 0 && pieces > 0).then(|| thread.clone()));
        Some(())
    }
}
