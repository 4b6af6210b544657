//! The limits that a comparison is held to, on exact counts alone.

use coreglass_model::table::Cell;
use coreglass_model::units::{grouped, percent};

use super::compare::by_name;
use super::{Mismatch, Side, WHOLE, endings, relative};

/// [`Gated::Functions`] leaves out those with less than this share of the instructions.
const MINOR: f64 = 0.01;

/// What a gate looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gated {
    /// All selected instructions, or those of each named function with what it calls.
    Instructions,
    /// Each function's own instructions.
    Functions,
    /// The share of vector instructions, in all or in each named function.
    Vector,
}

/// A limit.
pub struct Gate {
    /// The part by which a count may rise, and the points by which a share may fall.
    pub most: f64,
    /// What it holds for.
    pub gated: Vec<Gated>,
    /// The functions that the filter names.
    pub functions: Vec<String>,
}

impl Gate {
    pub(super) fn failures(&self, sides: [&Side; 2]) -> Result<Vec<String>, Mismatch> {
        let [Some(before), Some(after)] = sides.map(|side| side.exact.as_ref()) else {
            return Err(Mismatch::NotExact);
        };
        if let Some(cause) =
            sides.iter().find_map(|it| Some(format!("in {}: {}", it.name, it.shortfall.as_ref()?)))
        {
            return Err(Mismatch::NotWhole(cause));
        }
        if let Some(endings) = endings(sides) {
            return Err(Mismatch::Endings(endings));
        }
        let column = |table: usize, key| [before, after].map(|it| by_name(sides, &it[table], key));
        let (own, totals) = (column(0, "instructions"), column(0, "total_instructions"));
        let (wholes, shares) = (column(1, "instructions"), column(1, "vector_share"));
        let pair = |of: &[std::collections::BTreeMap<String, f64>; 2], name: &str| {
            Some([*of[0].get(name)?, *of[1].get(name)?])
        };
        // Counts have no stacks, so there a function is only itself and what is inlined into it.
        let count = |name: &String| {
            pair(&totals, name)
                .or(pair(&wholes, name))
                .ok_or_else(|| Mismatch::NoFunction(name.clone()))
        };
        let counts: Vec<_> = self.functions.iter().map(count).collect::<Result<_, _>>()?;
        let whole = pair(&wholes, WHOLE).ok_or(Mismatch::Empty)?;
        let mut named = Vec::from_iter(self.functions.iter().map(String::as_str).zip(counts));
        named.extend(named.is_empty().then_some((WHOLE, whole)));
        let (calls, mut failures) = (column(1, "calls_made"), Vec::new());
        for &(name, _) in &named {
            let hides_callees = |at: usize| sides[at].is_counts && calls[at].get(name) > Some(&0.0);
            if self.gated.contains(&Gated::Instructions)
                && name != WHOLE
                && (0..2).any(hides_callees)
            {
                return Err(Mismatch::NoStacks(name.into()));
            } else if self.gated.contains(&Gated::Vector)
                && pair(&shares, name).is_none_or(|it| it[0].max(it[1]) <= self.most)
            {
                return Err(Mismatch::NoVectors(name.into()));
            }
        }
        for gated in &self.gated {
            match gated {
                Gated::Instructions => {
                    failures.extend(named.iter().filter_map(|&(name, it)| self.rise(name, it)))
                }
                Gated::Functions => {
                    let major = own[1].iter().filter(|&(_, &count)| count >= MINOR * whole[1]);
                    let before = |name| own[0].get(name).copied().unwrap_or(0.0);
                    failures.extend(
                        major.filter_map(|(name, &after)| self.rise(name, [before(name), after])),
                    );
                }
                Gated::Vector => failures.extend(
                    named.iter().filter_map(|&(name, _)| self.fall(name, pair(&shares, name)?)),
                ),
            }
        }
        failures.dedup();
        Ok(failures)
    }

    fn limit(&self) -> String {
        format!("{}%", (self.most * 1e8).round() / 1e6)
    }

    fn rise(&self, name: &str, [before, after]: [f64; 2]) -> Option<String> {
        let by = Some(relative(before, after)).filter(|by| *by != Cell::Missing);
        (after - before > before * self.most).then(|| {
            format!(
                "instructions{} rose from {} to {} ({}), past the limit of {}",
                of(name),
                grouped(before as u64),
                grouped(after as u64),
                by.map_or("new".into(), |by| by.to_string()),
                self.limit()
            )
        })
    }

    fn fall(&self, name: &str, [before, after]: [f64; 2]) -> Option<String> {
        (before - after > self.most).then(|| {
            format!(
                "the vector share{} fell from {} to {}, past the limit of {}",
                of(name),
                percent(before),
                percent(after),
                self.limit()
            )
        })
    }
}

fn of(name: &str) -> String {
    if name == WHOLE { String::new() } else { format!(" of {name}") }
}
