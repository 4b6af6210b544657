//! As much of C's preprocessor as EDL files use, so that reading one needs no compiler.

use std::path::Path;
use std::rc::Rc;

use foldhash::HashMap;

use super::lexer::{self, Token, spell};
use super::{MAX_DEPTH, Place, Result, Setup, condition};

/// Tokens that one file, with its includes and macros, may come to.
const BUDGET: usize = 2_000_000;
/// What gcc defines for the one system that the SDK's generator runs it on.
const BUILT_IN: [&str; 4] = ["__linux__", "__unix__", "__x86_64__", "__GNUC__"];

struct Macro {
    parameters: Option<Vec<Rc<str>>>,
    body: Vec<Token>,
}

struct Branch {
    place: Place,
    is_active: bool,
    /// No later branch can be taken.
    is_settled: bool,
}

struct Preprocessor<'a> {
    setup: &'a Setup,
    macros: HashMap<Rc<str>, Rc<Macro>>,
    spent: usize,
}

/// Each file starts with the setup's macros alone, as it does in the generator.
pub fn preprocess(path: &Path, setup: &Setup) -> Result<Vec<Token>> {
    let mut preprocessor = Preprocessor { setup, macros: HashMap::default(), spent: 0 };
    for define in BUILT_IN.into_iter().chain(setup.defines.iter().map(String::as_str)) {
        let (name, value) = define.split_once('=').unwrap_or((define, "1"));
        let place = Place { file: Path::new("-D").into(), line: 1 };
        preprocessor
            .define(&lexer::split(&format!("{name} {value}"), place.file.clone())?, &place)?;
    }
    let mut out = Vec::new();
    preprocessor.file(path, 0, &mut out)?;
    Ok(out)
}

impl Preprocessor<'_> {
    fn spend(&mut self, count: usize, place: &Place) -> Result<()> {
        self.spent += count;
        if self.spent > BUDGET {
            Err(place.error("it comes to more than two million tokens"))
        } else {
            Ok(())
        }
    }

    fn file(&mut self, path: &Path, depth: usize, out: &mut Vec<Token>) -> Result<()> {
        let (mut branches, mut plain) = (Vec::<Branch>::new(), Vec::new());
        for line in lexer::read(path)?.chunk_by(|_, next| !next.starts_line) {
            self.spend(line.len(), &line[0].place)?;
            let is_active = branches.last().is_none_or(|branch| branch.is_active);
            match line {
                [hash, word, rest @ ..] if hash.is("#") => {
                    self.expand(&std::mem::take(&mut plain), &mut Vec::new(), 0, out)?;
                    if !self.branch(word, rest, &mut branches)? && is_active {
                        self.directive(word, rest, depth, out)?;
                    }
                }
                [hash] if hash.is("#") => {}
                _ if is_active => plain.extend_from_slice(line),
                _ => {}
            }
        }
        match branches.pop() {
            Some(open) => Err(open.place.error("this #if has no #endif")),
            None => self.expand(&plain, &mut Vec::new(), 0, out),
        }
    }

    /// False if the directive is not one of a condition.
    fn branch(&mut self, word: &Token, rest: &[Token], branches: &mut Vec<Branch>) -> Result<bool> {
        match &*word.text {
            "if" | "ifdef" | "ifndef" => {
                let is_settled = branches.last().is_some_and(|outer| !outer.is_active);
                branches.push(Branch { place: word.place.clone(), is_active: false, is_settled });
            }
            "elif" | "else" | "endif" => {}
            _ => return Ok(false),
        }
        let Some(mut branch) = branches.pop() else {
            return Err(word.place.error(format!("this #{} has no #if", word.text)));
        };
        if !word.is("endif") {
            branch.is_active = !branch.is_settled && self.holds(word, rest)?;
            branch.is_settled |= branch.is_active;
            branches.push(branch);
        }
        Ok(true)
    }

    fn holds(&mut self, word: &Token, mut rest: &[Token]) -> Result<bool> {
        let unreadable =
            || word.place.error(format!("the condition of this #{} cannot be read", word.text));
        match &*word.text {
            "else" => return Ok(true),
            "ifdef" | "ifndef" => {
                let name = rest.first().ok_or_else(unreadable)?;
                return Ok(self.macros.contains_key(&name.text) == word.is("ifdef"));
            }
            _ => {}
        }
        let (mut decided, mut expanded) = (Vec::new(), Vec::new());
        while let Some(token) = rest.split_off_first() {
            let name;
            (name, rest) = match rest {
                _ if !token.is("defined") => (None, rest),
                [open, name, close, after @ ..] if open.is("(") && close.is(")") => {
                    (Some(name), after)
                }
                [name, after @ ..] => (Some(name), after),
                [] => return Err(unreadable()),
            };
            let digit =
                name.map(|name| if self.macros.contains_key(&name.text) { "1" } else { "0" });
            decided
                .push(Token { text: digit.map_or(token.text.clone(), Rc::from), ..token.clone() });
        }
        self.expand(&decided, &mut Vec::new(), 0, &mut expanded)?;
        condition::holds(&expanded).ok_or_else(unreadable)
    }

    fn directive(
        &mut self,
        word: &Token,
        rest: &[Token],
        depth: usize,
        out: &mut Vec<Token>,
    ) -> Result<()> {
        let place = &word.place;
        match &*word.text {
            "define" => self.define(rest, place)?,
            "undef" => drop(rest.first().map(|name| self.macros.remove(&name.text))),
            "include" if depth >= MAX_DEPTH => {
                return Err(place.error("#include goes round in a cycle, or more than 64 deep"));
            }
            "include" => {
                let path = self.setup.find(spell(rest).trim_matches(['"', '<', '>']), place)?;
                self.file(&path, depth + 1, out)?;
            }
            "error" => return Err(place.error(format!("#error {}", spell(rest)))),
            "pragma" | "warning" | "line" => {}
            // The line markers of a file that has been through cpp.
            _ if !word.is_name() => {}
            other => return Err(place.error(format!("#{other} is not a directive"))),
        }
        Ok(())
    }

    fn define(&mut self, tokens: &[Token], place: &Place) -> Result<()> {
        let (name, rest) = (tokens.split_first().filter(|(name, _)| name.is_name()))
            .ok_or_else(|| place.error("a macro needs a name"))?;
        let (mut parameters, mut body) = (None, rest);
        if rest.first().is_some_and(|open| open.is("(") && !open.follows_space) {
            let end = (rest.iter().position(|token| token.is(")")))
                .ok_or_else(|| place.error("the macro's parameters have no )"))?;
            let names = rest[1..end].split(|token| token.is(",")).filter_map(<[_]>::first);
            let name = |token: &Token| {
                if token.is(".") { "__VA_ARGS__".into() } else { token.text.clone() }
            };
            (parameters, body) = (Some(names.map(name).collect()), &rest[end + 1..]);
        }
        self.macros.insert(name.text.clone(), Rc::new(Macro { parameters, body: body.to_vec() }));
        Ok(())
    }

    /// A macro is not expanded within itself, so those in `hidden` stay as they are.
    fn expand(
        &mut self,
        mut rest: &[Token],
        hidden: &mut Vec<Rc<str>>,
        depth: usize,
        out: &mut Vec<Token>,
    ) -> Result<()> {
        while let Some(token) = rest.split_off_first() {
            let is_called = rest.first().is_some_and(|next| next.is("("));
            let found = self.macros.get(&token.text).filter(|found| {
                !hidden.contains(&token.text) && (found.parameters.is_none() || is_called)
            });
            let Some(found) = found.cloned() else {
                out.push(token.clone());
                continue;
            };
            if depth >= MAX_DEPTH {
                return Err(token.place.error("macros nest more than 64 deep"));
            }
            let names = found.parameters.as_deref().unwrap_or_default();
            let arguments = match found.parameters {
                Some(_) => take_arguments(&mut rest, names.len()).ok_or_else(|| {
                    token.place.error(format!("the arguments of {} have no )", token.text))
                })?,
                None => Vec::new(),
            };
            let mut body = Vec::new();
            for part in &found.body {
                let (before, parameter) =
                    (body.len(), names.iter().position(|name| *name == part.text));
                match parameter.map(|index| arguments.get(index).copied().unwrap_or_default()) {
                    Some(argument) => self.expand(argument, hidden, depth + 1, &mut body)?,
                    None => body.push(Token { place: token.place.clone(), ..part.clone() }),
                }
                if let Some(first) = body.get_mut(before) {
                    first.follows_space =
                        if before == 0 { token.follows_space } else { part.follows_space };
                }
                let length: usize =
                    body[before..].iter().map(|token| 1 + token.text.len() / 64).sum();
                self.spend(1 + length, &token.place)?;
            }
            hidden.push(token.text.clone());
            self.expand(&paste(body), hidden, depth + 1, out)?;
            hidden.pop();
        }
        Ok(())
    }
}

/// The last of `count` takes all that are left, as `...` does.
fn take_arguments<'a>(rest: &mut &'a [Token], count: usize) -> Option<Vec<&'a [Token]>> {
    let (mut arguments, mut depth, mut start, all) = (Vec::new(), 0, 1, *rest);
    for (index, token) in all.iter().enumerate() {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        if depth == 0 || (depth == 1 && token.is(",") && arguments.len() + 1 < count) {
            arguments.push(&all[start..index]);
            start = index + 1;
        }
        if depth == 0 {
            *rest = &all[start..];
            return Some(arguments);
        }
    }
    None
}

fn paste(body: Vec<Token>) -> Vec<Token> {
    let (mut pasted, mut joins) = (Vec::<Token>::new(), false);
    for token in body {
        let is_operator = token.is("##");
        match pasted.last_mut() {
            _ if is_operator => {}
            Some(last) if joins => last.text = format!("{}{}", last.text, token.text).into(),
            _ => pasted.push(token),
        }
        joins = is_operator;
    }
    pasted
}
