//! Finds the shortest names that tell namesakes apart.
//!
//! Each way of saying more is tried in turn, and is used only if it splits the functions at hand:
//! more scopes, then arguments, then the file, the line and the column, and at last a number.

use std::collections::BTreeMap;

use coreglass_model::event::Identity;
use coreglass_model::units::grouped;

use super::Known;

/// A label lists the owners of folded code until it is this long.
const LONGEST_LIST: usize = 1000;
/// Scopes and folders beyond this many are given all at once.
const MOST_PARTS: usize = 6;

#[derive(Clone, Default)]
struct Label {
    path: String,
    arguments: String,
    file: String,
    position: String,
}

#[derive(Clone, Copy)]
enum Step {
    /// So many more scopes than the name has.
    Scopes(usize),
    /// Its types, without their own scopes.
    ShortArguments,
    Arguments,
    /// So many parts of the file's path.
    File(usize),
    Line,
    Column,
}

pub fn folded(owners: &[String]) -> String {
    let lengths = owners.iter().scan(0, |length, owner| {
        *length += owner.len();
        Some(*length)
    });
    let listed =
        lengths.take_while(|&length| length <= LONGEST_LIST).count().max(2).min(owners.len());
    let more = (listed < owners.len())
        .then(|| format!("{} more", grouped((owners.len() - listed) as u64)));
    Vec::from_iter(owners[..listed].iter().cloned().chain(more)).join(" | ")
}

/// They all have one name and one module.
pub fn assign(namesakes: &mut [Known]) {
    let mut labels = Vec::from_iter(
        namesakes.iter().map(|known| Label { path: telling_name(known), ..Label::default() }),
    );
    let parts = || (0..MOST_PARTS).chain([usize::MAX / 2]);
    let steps = (parts().map(Step::Scopes))
        .chain([Step::ShortArguments, Step::Arguments])
        .chain(parts().map(|parts| Step::File(parts + 1)))
        .chain([Step::Line, Step::Column]);
    let mut groups = vec![Vec::from_iter(0..namesakes.len())];
    for step in steps {
        groups.retain(|group| group.len() > 1);
        groups = groups
            .into_iter()
            .flat_map(|group| split(group, step, namesakes, &mut labels))
            .collect();
    }
    for (known, Label { path, arguments, file, position }) in namesakes.iter_mut().zip(labels) {
        known.label = match file.is_empty() {
            true => format!("{path}{arguments}"),
            false => format!("{path}{arguments} ({file}{position})"),
        };
    }
    for group in groups.into_iter().filter(|group| group.len() > 1) {
        (1..).zip(group).for_each(|(number, at)| namesakes[at].label += &format!(" #{number}"));
    }
}

/// Its name. One that says nothing by itself gets scopes up to the first that does.
fn telling_name(known: &Known) -> String {
    let is_mute = |scope: &str| scope.starts_with('{') || scope.starts_with("operator()");
    let all = scopes(&known.identity.path);
    match all.iter().rposition(|scope| !is_mute(scope)) {
        Some(first) if is_mute(&known.name) && scopes(&known.name).len() == 1 => {
            all[first..].join("::")
        }
        _ => known.name.clone(),
    }
}

fn split(
    group: Vec<usize>,
    step: Step,
    namesakes: &[Known],
    labels: &mut [Label],
) -> Vec<Vec<usize>> {
    let longer =
        Vec::from_iter(group.iter().map(|&at| step.apply(&namesakes[at], labels[at].clone())));
    let mut parts: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (&at, Label { path, arguments, file, position }) in group.iter().zip(&longer) {
        parts.entry((path, arguments, file, position)).or_default().push(at);
    }
    let parts = Vec::from_iter(parts.into_values());
    if parts.len() > 1 {
        group.into_iter().zip(longer).for_each(|(at, label)| labels[at] = label);
    }
    parts
}

impl Step {
    fn apply(self, known: &Known, label: Label) -> Label {
        let Identity { path, arguments, file, line, column, .. } = &known.identity;
        let last = |parts: &[&str], count: usize, separator| {
            parts[parts.len().saturating_sub(count)..].join(separator)
        };
        let file_end = |count| last(&Vec::from_iter(file.split('/')), count, "/");
        let with_file = |label: Label| Label {
            file: if label.file.is_empty() { file_end(1) } else { label.file.clone() },
            ..label
        };
        match self {
            // In C the path is just what DWARF calls it.
            Self::Scopes(_) if !path.contains("::") => label,
            Self::Scopes(more) => {
                let count = (scopes(&known.name).len() + more).max(scopes(&label.path).len());
                Label { path: last(&scopes(path), count, "::"), ..label }
            }
            // A name that has no linkage name behind it may have its type arguments already.
            Self::ShortArguments | Self::Arguments if label.path.ends_with(arguments) => label,
            Self::ShortArguments => Label { arguments: without_scopes(arguments), ..label },
            Self::Arguments => Label { arguments: arguments.clone(), ..label },
            Self::File(count) => Label { file: file_end(count), ..label },
            Self::Line | Self::Column if *line == 0 => label,
            Self::Line => with_file(Label { position: format!(":{line}"), ..label }),
            Self::Column => with_file(Label { position: format!(":{line}:{column}"), ..label }),
        }
    }
}

/// Splits a path at each `::` that is outside all brackets.
fn scopes(path: &str) -> Vec<&str> {
    let (mut all, mut start, mut depth) = (Vec::new(), 0, 0u32);
    for (at, character) in path.char_indices() {
        match character {
            '<' | '(' | '[' | '{' => depth += 1,
            '>' if path[..at].ends_with('-') => {}
            '>' | ')' | ']' | '}' => depth = depth.saturating_sub(1),
            ':' if depth == 0 && at >= start && path[at..].starts_with("::") => {
                all.push(&path[start..at]);
                start = at + 2;
            }
            _ => {}
        }
    }
    all.push(&path[start..]);
    all
}

/// `<alloc::vec::Vec<u8>>` as `<Vec<u8>>`.
fn without_scopes(arguments: &str) -> String {
    let mut pieces = Vec::from_iter(arguments.split("::"));
    let last = pieces.pop().unwrap_or_default();
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    let shorten = |piece: &str| match piece
        .strip_suffix("(anonymous namespace)")
        .unwrap_or(piece.trim_end_matches(is_word))
    {
        // A scope that is not a plain word stays.
        same if same == piece => format!("{piece}::"),
        shorter => shorter.into(),
    };
    String::from_iter(pieces.into_iter().map(shorten)) + last
}
