//! The ways of naming groups of instructions, and the choice of groups to show.

pub mod process_watch;

use coreglass_analysis::mix::Grouping;
use coreglass_isa::{Category, Class, Instruction, Width, vocabulary};
use coreglass_model::event::Arch;
use coreglass_model::order::Order;
use foldhash::HashMap;
use process_watch::Field;

/// A way of naming groups of instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// That of `report --view mix`.
    Own(Grouping),
    /// Process Watch's.
    Peer(Field),
}

/// What the table calls our longer names, so that they fit a column and have no space.
const SHORT_NAMES: [(&str, &str); 15] = [
    ("scalar float", "float"),
    ("64-bit vector", "vec64"),
    ("128-bit vector", "vec128"),
    ("256-bit vector", "vec256"),
    ("512-bit vector", "vec512"),
    ("scalable vector", "sve"),
    ("vector mask", "mask"),
    ("arithmetic", "arith"),
    ("multiply-add", "mul-add"),
    ("divide or root", "divide"),
    ("bit manipulation", "bits"),
    ("gather or scatter", "gather"),
    ("cache control", "cache"),
    ("conditional branch", "cond"),
    ("scalable", "sve"),
];

impl Scheme {
    /// In the order in which the screen goes through them.
    pub const ALL: [Self; 8] = [
        Self::Own(Grouping::Class),
        Self::Own(Grouping::Width),
        Self::Own(Grouping::Category),
        Self::Own(Grouping::Extension),
        Self::Own(Grouping::Mnemonic),
        Self::Peer(Field::Category),
        Self::Peer(Field::Extension),
        Self::Peer(Field::Mnemonic),
    ];

    pub(crate) fn index(self) -> usize {
        Self::ALL.iter().position(|&other| other == self).unwrap_or(0)
    }

    /// Whether each mnemonic is a group.
    pub fn is_by_mnemonic(self) -> bool {
        matches!(self, Self::Own(Grouping::Mnemonic) | Self::Peer(Field::Mnemonic))
    }

    /// What one of its groups is.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Own(Grouping::Class) => "class",
            Self::Own(Grouping::Width) => "width",
            Self::Own(Grouping::Category) | Self::Peer(Field::Category) => "category",
            Self::Own(Grouping::Extension) | Self::Peer(Field::Extension) => "extension",
            Self::Own(Grouping::Mnemonic) | Self::Peer(Field::Mnemonic) => "mnemonic",
        }
    }

    pub(crate) fn title(self) -> String {
        let whose = if matches!(self, Self::Peer(_)) { "Process Watch " } else { "" };
        format!("{whose}{}", self.noun())
    }

    /// All its groups.
    pub fn names(self, arch: Arch) -> Vec<&'static str> {
        match self {
            Self::Own(Grouping::Class) => vocabulary::classes(),
            Self::Own(Grouping::Width) => vocabulary::widths(),
            Self::Own(Grouping::Category) => vocabulary::categories(),
            Self::Own(Grouping::Extension) => vocabulary::extensions(arch),
            Self::Own(Grouping::Mnemonic) => vocabulary::mnemonics(arch),
            Self::Peer(field) => field.names(arch),
        }
    }

    /// Whether a filter is the whole of one of its names.
    pub fn has_exactly(self, arch: Arch, filter: &str) -> bool {
        self.names(arch)
            .into_iter()
            .any(|name| [name, heading(name)].map(plain).contains(&plain(filter)))
    }

    /// The column that a filter asks for. An exact name wins over one that starts with it.
    pub fn find(self, names: &[&'static str], filter: &str) -> Result<Column, String> {
        let wanted = plain(filter);
        let spellings = |name| [plain(name), plain(heading(name))];
        let specials = [Column::Kernel, Column::Undecoded];
        let columns = names.iter().copied().map(Column::Group).chain(specials);
        let first = |matches: &dyn Fn(&String) -> bool| {
            columns.clone().find(|column| spellings(column.name()).iter().any(matches))
        };
        let found = first(&|spelling| *spelling == wanted)
            .or_else(|| first(&|spelling| spelling.starts_with(&wanted)));
        found.filter(|_| !wanted.is_empty()).ok_or_else(|| {
            let likeness =
                |name| spellings(name).map(|spelling| strsim::jaro_winkler(&spelling, &wanted));
            let scored =
                names.iter().map(|&name| (likeness(name).into_iter().fold(0.0, f64::max), name));
            let mut near = Vec::from_iter(scored.filter(|&(score, _)| score > 0.75));
            near.order_by(|a, b| b.0.total_cmp(&a.0));
            let near = Vec::from_iter(near.iter().take(4).map(|&(_, name)| name)).join(", ");
            let advice =
                if near.is_empty() { String::new() } else { format!("near it are {near}; ") };
            format!("no {} is called {filter:?}; {advice}--list shows them all", self.noun())
        })
    }
}

/// A name without its letter case and the marks between its words.
fn plain(name: &str) -> String {
    name.chars()
        .filter(|letter| !letter.is_whitespace() && !"_-".contains(*letter))
        .flat_map(char::to_lowercase)
        .collect()
}

/// What a table puts over a group's column.
pub(crate) fn heading(name: &'static str) -> &'static str {
    let short = SHORT_NAMES.iter().find(|(long, _)| *long == name).map(|&(_, short)| short);
    short.or(name.strip_prefix("Has")).unwrap_or(name)
}

/// A figure to show for each process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    /// A group's share of the user instructions that were decoded.
    Group(&'static str),
    /// The kernel's share of the CPU time.
    Kernel,
    /// The share of the samples that are of user code which could not be read or decoded.
    Undecoded,
}

impl Column {
    /// Its name in full.
    pub fn name(self) -> &'static str {
        match self {
            Self::Group(name) => name,
            Self::Kernel => "KERNEL",
            Self::Undecoded => "UNDECODED",
        }
    }
}

/// Instructions that no scheme tells apart, as their name in each.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Kind([&'static str; Scheme::ALL.len()]);

impl Kind {
    pub fn name(&self, scheme: Scheme) -> &'static str {
        self.0[scheme.index()]
    }
}

/// The strings are told apart by address, which is quicker and can at worst make a kind twice.
type Traits = (usize, usize, Category, Class, Width, bool);

/// Makes each kind once and for good. An instruction set has a few thousand.
#[derive(Default)]
pub(crate) struct Kinds(HashMap<Traits, &'static Kind>);

impl Kinds {
    pub fn of(&mut self, arch: Arch, it: &Instruction) -> &'static Kind {
        let [mnemonic, extension] = [it.mnemonic, it.extension].map(|name| name.as_ptr().addr());
        let traits =
            (mnemonic, extension, it.category, it.class, it.width, process_watch::is_wide_nop(it));
        self.0.entry(traits).or_insert_with(|| {
            Box::leak(Box::new(Kind(Scheme::ALL.map(|scheme| match scheme {
                Scheme::Own(grouping) => grouping.of(it),
                Scheme::Peer(field) => field.of(arch, it),
            }))))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(scheme: Scheme, arch: Arch, filter: &str) -> Result<&'static str, String> {
        scheme.find(&scheme.names(arch), filter).map(Column::name)
    }

    #[test]
    fn filters_are_read_as_people_type_them() {
        let [class, .., category, extension, mnemonic] = Scheme::ALL;
        for (scheme, filter, name) in [
            (category, "avx512", "AVX512"),
            (category, " Amx-Tile\r", "AMX_TILE"),
            (category, "cond", "COND_BR"),
            (category, "kernel", "KERNEL"),
            (extension, "avx512", "AVX512EVEX"),
            (mnemonic, "VPOR", "vpor"),
            (class, "vec256", "256-bit vector"),
            (class, "512", "512-bit vector"),
            (class, "scalar", "scalar"),
        ] {
            assert_eq!(find(scheme, Arch::X86_64, filter), Ok(name));
        }
        for filter in ["sve", "HasSVE"] {
            assert_eq!(find(category, Arch::Aarch64, filter), Ok("HasSVE"));
        }
        assert!(find(category, Arch::X86_64, "AXV512").unwrap_err().contains("near it are AVX512"));
        assert!(find(category, Arch::X86_64, "").is_err());
    }
}
