//! The grammar of one EDL file, with Open Enclave's additions.

use coreglass_model::event::CallKind;
use coreglass_model::interface::Declared;

use super::lexer::{Token, spell};
use super::{Error, Place, Result};

const ATTRIBUTES: [&str; 11] = [
    "in",
    "out",
    "user_check",
    "size",
    "count",
    "string",
    "wstring",
    "isptr",
    "isary",
    "readonly",
    "sizefunc",
];
const SUFFIXES: [&str; 2] = ["transition_using_threads", "propagate_errno"];

#[derive(Default)]
pub struct Unit {
    pub definitions: Vec<String>,
    pub imports: Vec<ImportLine>,
    pub functions: Vec<(CallKind, Declared)>,
}

pub struct ImportLine {
    pub statement: String,
    pub file: String,
    /// `None` for all.
    pub names: Option<Vec<String>>,
    pub place: Place,
}

struct Parser<'a> {
    rest: &'a [Token],
    /// Of the last token taken.
    place: Place,
}

/// `start` is where an empty file is wrong.
pub fn parse(tokens: &[Token], start: Place) -> Result<Unit> {
    let (mut parser, mut unit) = (Parser { rest: tokens, place: start }, Unit::default());
    parser.expect("enclave")?;
    parser.expect("{")?;
    while !parser.take("}") {
        parser.item(&mut unit)?;
    }
    parser.take(";");
    if parser.rest.is_empty() { Ok(unit) } else { Err(parser.unexpected("the end of the file")) }
}

impl<'a> Parser<'a> {
    fn take_if(&mut self, wanted: impl Fn(&Token) -> bool) -> Option<&'a Token> {
        self.place = self.rest.first().filter(|token| wanted(token))?.place.clone();
        self.rest.split_off_first()
    }

    fn take(&mut self, text: &str) -> bool {
        self.take_if(|token| token.is(text)).is_some()
    }

    fn unexpected(&self, wanted: &str) -> Error {
        match self.rest.first() {
            Some(token) => {
                // What is missing belongs at the end of the line before.
                let place = if wanted == "\";\"" { &self.place } else { &token.place };
                place.error(format!("expected {wanted} but found \"{:.40}\"", token.text))
            }
            None => self.place.error(format!("expected {wanted} but the file ends")),
        }
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.take(text) { Ok(()) } else { Err(self.unexpected(&format!("\"{text}\""))) }
    }

    fn name(&mut self) -> Result<String> {
        let name = self.take_if(Token::is_name).ok_or_else(|| self.unexpected("a name"))?;
        Ok(name.text.to_string())
    }

    fn names(&mut self) -> Result<Vec<String>> {
        let mut names = vec![self.name()?];
        while self.take(",") {
            names.push(self.name()?);
        }
        Ok(names)
    }

    fn file_name(&mut self) -> Result<String> {
        let name = self.take_if(|token| token.string().is_some()).and_then(Token::string);
        name.map(String::from).ok_or_else(|| self.unexpected("a file's name in straight quotes"))
    }

    /// Takes what follows an opening bracket, up to and with its `close`.
    fn skip_to(&mut self, close: &str, forbidden: &[&str]) -> Result<()> {
        while !self.take(close) {
            self.take_if(|token| !forbidden.contains(&&*token.text))
                .ok_or_else(|| self.unexpected(&format!("\"{close}\"")))?;
        }
        Ok(())
    }

    fn since(&self, start: &[Token]) -> String {
        spell(&start[..start.len() - self.rest.len()])
    }

    fn include(&mut self) -> Result<String> {
        let line = format!("include \"{}\"", self.file_name()?);
        self.take(";");
        Ok(line)
    }

    fn item(&mut self, unit: &mut Unit) -> Result<()> {
        let start = self.rest;
        if self.take("include") {
            unit.definitions.push(self.include()?);
        } else if self.take("from") || self.take("import") {
            let (place, file, mut names) = (self.place.clone(), self.file_name()?, None);
            if start[0].is("from") {
                self.expect("import")?;
                names = if self.take("*") { None } else { Some(self.names()?) };
            }
            self.expect(";")?;
            unit.imports.push(ImportLine { statement: self.since(start), file, names, place });
        } else if self.take("struct") || self.take("union") || self.take("enum") {
            self.take_if(Token::is_name);
            self.expect("{")?;
            self.skip_to("}", &["{"])?;
            self.expect(";")?;
            unit.definitions.push(self.since(start));
        } else if self.take("trusted") {
            self.block(CallKind::Ecall, unit)?;
        } else if self.take("untrusted") {
            self.block(CallKind::Ocall, unit)?;
        } else if !self.take(";") {
            return Err(self.unexpected("trusted, untrusted, from, include, a type or \"}\""));
        }
        Ok(())
    }

    fn block(&mut self, kind: CallKind, unit: &mut Unit) -> Result<()> {
        self.expect("{")?;
        let mut includes = Vec::new();
        while !self.take("}") {
            if self.take("include") {
                includes.push(self.include()?);
            } else if !self.take(";") {
                unit.functions
                    .push((kind, Declared { includes: includes.clone(), ..self.function(kind)? }));
            }
        }
        Ok(())
    }

    fn function(&mut self, kind: CallKind) -> Result<Declared> {
        let mut function = Declared { is_public: self.take("public"), ..Declared::default() };
        if function.is_public && kind == CallKind::Ocall {
            return Err(self.place.error("only an ecall can be public"));
        }
        let start = self.rest;
        if self.take("[") {
            self.skip_to("]", &["(", ";", "}"])?;
        }
        function.name = self.declarator("a function's type and name", 2)?;
        function.place = self.place.to_string();
        self.expect("(")?;
        let mut has_more = !self.take(")");
        while has_more {
            function.unchecked.extend(self.parameter()?);
            has_more = self.take(",");
            if !has_more {
                self.expect(")")?;
            }
        }
        function.signature = self.since(start);
        loop {
            if let Some(word) = self.take_if(|token| SUFFIXES.contains(&&*token.text)) {
                function.suffixes.push(word.text.to_string());
            } else if self.take("allow") {
                self.expect("(")?;
                if !self.take(")") {
                    function.allowed = self.names()?;
                    self.expect(")")?;
                }
            } else {
                return self.expect(";").map(|()| function);
            }
        }
    }

    /// Words and stars, of which the last word is the name.
    fn declarator(&mut self, wanted: &str, least_words: usize) -> Result<String> {
        let taken = std::iter::from_fn(|| self.take_if(|token| token.is_name() || token.is("*")));
        let words = Vec::from_iter(taken.filter(|token| token.is_name()));
        let name = words.last().filter(|_| words.len() >= least_words);
        name.map(|name| name.text.to_string()).ok_or_else(|| self.unexpected(wanted))
    }

    /// Gives its name if it is marked `user_check`.
    fn parameter(&mut self) -> Result<Option<String>> {
        let mut is_unchecked = false;
        if self.take("[") {
            while !self.take("]") {
                let attribute =
                    self.name().map_err(|_| self.unexpected("an attribute or \"]\""))?;
                if !ATTRIBUTES.contains(&attribute.as_str()) {
                    return Err(self.place.error(format!("{attribute} is not an attribute")));
                }
                is_unchecked |= attribute == "user_check";
                if self.take("=") {
                    let is_value = |token: &Token| {
                        token.text.starts_with(|letter: char| {
                            letter.is_ascii_alphanumeric() || letter == '_'
                        })
                    };
                    self.take_if(is_value).ok_or_else(|| self.unexpected("a name or a number"))?;
                }
                self.take(",");
            }
        }
        let name = self.declarator("a parameter", 1)?;
        while self.take("[") {
            self.skip_to("]", &[",", ";", "}"])?;
        }
        Ok(is_unchecked.then_some(name))
    }
}
