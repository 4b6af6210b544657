//! Waits for locks, by waiter and holder, by lock, or by kind.

use std::collections::BTreeMap;

use coreglass_model::event::{LockKind, WaitMethod};
use coreglass_model::order::Order;
use coreglass_model::table::Exactness::Estimated;
use coreglass_model::table::{Cell, Column, Jitter, KeyPart, Row, StackName, Table, Unit};
use coreglass_model::units::duration;

use super::{Holder, Share, is_library, shares};
use crate::Selection;
use crate::frames::{Frame, Named};

const WAITED: Column = Column::time("waited_ns", Estimated).shown("waited").compared_with(
    0,
    "time waited",
    Jitter::Waits,
);
const WAITS: Column = Column::count("waits", Estimated).shown("waits");
const WAITER: Column = Column::of("waiter", Unit::Stack).shown("waiter");
const HOLDER: Column = Column::of("holder", Unit::Stack).shown("holder");

/// What a row of the locks view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKey {
    /// A lock, a stack that waited for it, and one that held it meanwhile.
    Stack,
    /// A lock, with the largest of those.
    Lock,
    /// A kind of lock, or of thing that idle threads wait on.
    Kind,
}

/// The waits of one stack for one lock while one other held it.
struct Pair {
    name: String,
    key: KeyPart,
    kind: LockKind,
    stacks: [(KeyPart, Cell); 2],
    holder_thread: Option<String>,
    basis: &'static str,
    waited_ns: f64,
    waits: f64,
}

/// Largest first.
fn pairs<'a>(selection: &Selection<'a>, shares: &[Share<'a>]) -> Vec<Pair> {
    let (mut pairs, is_own) = (BTreeMap::new(), selection.catalog.own_code());
    let is_own = |frame: &Frame| is_own(frame) && !is_library(frame);
    let mut names = BTreeMap::new();
    let other = |name: &str| {
        (name.into(), Cell::Stack(vec![StackName { name: name.into(), is_own: false }]))
    };
    for Share { lock, kind, waiter, holder, waited_ns, waits } in
        shares.iter().filter(|share| share.kind.is_contention())
    {
        let (name, key) =
            names.entry(lock.id).or_insert_with(|| selection.lock_name(lock, waiter)).clone();
        let held = match holder {
            None => other("[unknown]"),
            Some(Holder { stack: 0, .. }) => other("[stack not caught]"),
            Some(holder) => Named::stack(&selection.stack_frames(holder.stack, holder.cut), is_own),
        };
        let basis = holder
            .map_or("unknown", |holder| if holder.is_inferred { "inferred" } else { "owner" });
        let holder_thread =
            holder.map(|holder| selection.catalog.thread_name(holder.thread).to_owned());
        let stacks = [Named::stack(waiter, is_own), held];
        let id =
            (name.clone(), stacks[0].0.clone(), stacks[1].0.clone(), basis, holder_thread.clone());
        let new = Pair {
            name,
            key,
            kind: *kind,
            stacks,
            holder_thread,
            basis,
            waited_ns: 0.0,
            waits: 0.0,
        };
        let pair = pairs.entry(id).or_insert(new);
        (pair.waited_ns, pair.waits) = (pair.waited_ns + waited_ns, pair.waits + waits);
    }
    largest_first(pairs.into_values())
}

fn largest_first(pairs: impl Iterator<Item = Pair>) -> Vec<Pair> {
    let mut pairs = Vec::from_iter(pairs);
    pairs.order_by(|a, b| b.waited_ns.total_cmp(&a.waited_ns));
    pairs
}

fn amounts(waited_ns: f64, waits: f64) -> [Cell; 2] {
    [Cell::Nanoseconds(waited_ns.round() as u64), Cell::Count(waits.round().max(1.0) as u64)]
}

/// From waits.
pub fn table(selection: &Selection, key: LockKey) -> Table {
    let shares = shares(selection);
    let mut kinds = BTreeMap::<LockKind, (f64, f64)>::new();
    for share in &shares {
        let (waited_ns, waits) = kinds.entry(share.kind).or_default();
        (*waited_ns, *waits) = (*waited_ns + share.waited_ns, *waits + share.waits);
    }
    let idle_ns =
        kinds.iter().filter(|(kind, _)| !kind.is_contention()).map(|(_, (ns, _))| ns).sum::<f64>();
    let mut method = String::from(match selection.profile.session.wait_method() {
        WaitMethod::NotMeasured => "not measured: the recording has no context switches",
        _ => "each wait is timed, and which lock it is for is sampled",
    });
    if key != LockKey::Kind && idle_ns > 0.0 {
        method += &format!(
            "; {} on condition variables and the like is idling, and is left out",
            duration(idle_ns as u64)
        );
    }
    let table = Table {
        view: "locks",
        title: "Locks".into(),
        unit: "time waited".into(),
        method,
        ..Table::default()
    };
    if key == LockKey::Kind {
        let mut kinds = Vec::from_iter(kinds);
        kinds.order_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
        let row = |(kind, (waited_ns, waits)): (LockKind, _)| {
            let cells = [kind.name().into()].into_iter().chain(amounts(waited_ns, waits));
            Row::keyed(
                [kind.name().into()],
                cells.chain([Cell::Flag(kind.is_contention())]).collect(),
            )
        };
        let columns = vec![
            Column::text("name").shown("kind"),
            WAITED,
            WAITS,
            Column::flag("contention").shown("contention"),
        ];
        return Table { columns, rows: kinds.into_iter().map(row).collect(), ..table };
    }
    let mut pairs = pairs(selection, &shares);
    if key == LockKey::Lock {
        let mut locks = BTreeMap::<String, Pair>::new();
        for pair in pairs {
            let (waited_ns, waits) = (pair.waited_ns, pair.waits);
            let lock = locks.entry(pair.name.clone()).or_insert(Pair {
                waited_ns: 0.0,
                waits: 0.0,
                ..pair
            });
            (lock.waited_ns, lock.waits) = (lock.waited_ns + waited_ns, lock.waits + waits);
        }
        pairs = largest_first(locks.into_values());
    }
    let is_doubtful = pairs.iter().any(|pair| pair.basis != "owner");
    let row = |Pair {
                   name,
                   key: lock,
                   kind,
                   stacks: [waiter, holder],
                   holder_thread,
                   basis,
                   waited_ns,
                   waits,
               }| {
        let cells = [Cell::Text(name)].into_iter().chain(amounts(waited_ns, waits));
        let cells = cells.chain([
            waiter.1,
            holder.1,
            basis.into(),
            holder_thread.map(Cell::Text).into(),
            kind.name().into(),
        ]);
        let stacks = [waiter.0, holder.0].into_iter().filter(|_| key == LockKey::Stack);
        Row::keyed(Vec::from_iter([lock].into_iter().chain(stacks)), cells.collect())
    };
    let columns = vec![
        Column::text("name").shown("lock"),
        WAITED,
        WAITS,
        WAITER,
        HOLDER,
        Column::text("basis").shown_if(is_doubtful, "holder is"),
        Column::text("holder_thread"),
        Column::text("kind"),
    ];
    Table { columns, rows: pairs.into_iter().map(row).collect(), ..table }
}
